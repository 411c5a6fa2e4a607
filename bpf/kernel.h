/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Reading the kernel's structures. Kernel objects are passed as plain addresses, which suits both loaders and lets a
 * global function take them. They are read by helper or, from Linux 6.2, directly. A failed read gives 0.
 */

#define TASK_IS_EXITING 0x4  /* PF_EXITING */
#define GROUP_IS_EXITING 0x4 /* SIGNAL_GROUP_EXIT */
#define TASK_IS_KERNELS 0x200000 /* PF_KTHREAD */
#define PID_NS_DEPTH 8

enum { RSS_FILE = 0, RSS_ANON = 1, RSS_SWAP = 2, RSS_SHMEM = 3 };

#ifdef DIRECT_READS
/* The verifier turns the call into a move, and lets the load fault. Any structure that starts with a number would do. */
#define READ_AS(size, address) ({ \
	uint64_t value_; \
	void *place_ = bpf_rdonly_cast((void *)(address), TYPE_ID(struct timespec64)); \
	asm volatile("%0 = *(" #size " *)(%1 + 0)" : "=r"(value_) : "r"(place_)); /* so that no other load shares it */ \
	value_; })
#define read_u64(address) READ_AS(u64, address)
#define read_u32(address) ((uint32_t)READ_AS(u32, address))
#else
INLINE uint64_t read_u64(uint64_t address)
{
	uint64_t value;

	bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
	return value;
}

INLINE uint32_t read_u32(uint64_t address)
{
	uint32_t value;

	bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
	return value;
}
#endif

#define READ64(address, type, field) read_u64((address) + OFFSET(type, field))
#define READ32(address, type, field) read_u32((address) + OFFSET(type, field))
/* Stops the compiler from reasoning its way to code in which the verifier can no longer see a bound. */
#define OPAQUE(variable) asm volatile("" : "+r"(variable))
/* If it can see that the amount is 0, the compiler makes an atomic OR of it, which kernels before 5.12 refuse. */
#define ADD(field, amount) ({ int64_t added_ = (amount); OPAQUE(added_); (void)__sync_fetch_and_add(&(field), added_); })
#define FRESH(field) (*(volatile typeof(field) *)&(field))
#define RAISE(field, value) do { typeof(field) raised_ = (value); if (raised_ > FRESH(field)) (field) = raised_; } while (0)

INLINE int in_kernel_thread(void)
{
	return READ32(bpf_get_current_task(), task_struct, flags) & TASK_IS_KERNELS;
}

INLINE uint64_t leader_of(uint64_t task)
{
	return READ64(task, task_struct, group_leader);
}

INLINE uint64_t start_ns_of(uint64_t task)
{
	return read_u64(leader_of(task) + START_TIME_OFFSET);
}

/* Survives pid reuse, and exec from a thread, which hands on both the pid and the start time. */
INLINE uint64_t process_id_of(uint64_t task)
{
	return start_ns_of(task) ^ (uint64_t)READ32(task, task_struct, tgid) << 42;
}

INLINE uint64_t cgroup_of(uint64_t task)
{
	return READ64(READ64(task, task_struct, cgroups), css_set, dfl_cgrp);
}

INLINE uint64_t cgroup_id_of(uint64_t cgroup)
{
	return READ64(READ64(cgroup, cgroup, kn), kernfs_node, id);
}

INLINE uint64_t runtime_ns_of(uint64_t task)
{
	return READ64(task, task_struct, se.sum_exec_runtime);
}

/* The namespace's inode number, then the id that it gives: `level` must not pass the pid's own. */
INLINE uint64_t numbered_at(uint64_t pid, uint32_t level)
{
	uint64_t entry = pid + OFFSET(pid, numbers) + (uint64_t)level * SIZE(upid);

	return (uint64_t)READ32(READ64(entry, upid, ns), pid_namespace, ns.inum) << 32 | READ32(entry, upid, nr);
}

/* 0 if the process is not visible from that namespace. */
FUNCTION int pid_in_namespace(uint64_t leader, uint32_t pid_ns)
{
	uint64_t pid = READ64(leader, task_struct, thread_pid);
	uint32_t deepest = READ32(pid, pid, level);

	LOOP for (uint32_t level = 0; level < PID_NS_DEPTH; level++) {
		uint64_t number = numbered_at(pid, level);

		OPAQUE(deepest);
		if (level > deepest)
			break;
		if (number >> 32 == pid_ns)
			return (uint32_t)number;
	}
	return 0;
}

INLINE uint64_t rss_pages_of(uint64_t mm, int kind)
{
	int64_t pages = read_u64(mm + RSS_OFFSET(kind));

	return pages & ~(pages >> 63); /* the cheap reading of a per-CPU counter can be negative */
}

INLINE uint64_t total_rss_pages_of(uint64_t mm)
{
	return rss_pages_of(mm, RSS_FILE) + rss_pages_of(mm, RSS_ANON) + rss_pages_of(mm, RSS_SHMEM);
}

/* The kernel raises hiwater_rss only just before RSS falls. */
INLINE uint64_t peak_rss_pages_of(uint64_t mm)
{
	uint64_t now = total_rss_pages_of(mm), earlier = READ64(mm, mm_struct, hiwater_rss);

	return now > earlier ? now : earlier;
}

INLINE uint64_t maxrss_of(uint64_t task)
{
	return READ64(READ64(task, task_struct, signal), signal_struct, maxrss);
}

/* A thread's own counters: unlike /proc/PID/io, without those of reaped children. */
INLINE void read_counters(uint64_t task, struct counters *counters)
{
	counters->rchar = READ64(task, task_struct, ioac.rchar);
	counters->wchar = READ64(task, task_struct, ioac.wchar);
	counters->read_bytes = READ64(task, task_struct, ioac.read_bytes);
	counters->write_bytes = READ64(task, task_struct, ioac.write_bytes);
	counters->cancelled_write_bytes = READ64(task, task_struct, ioac.cancelled_write_bytes);
	counters->maj_flt = READ64(task, task_struct, maj_flt);
	counters->runtime_ns = runtime_ns_of(task);
	counters->user_ns = READ64(task, task_struct, utime);
	counters->system_ns = READ64(task, task_struct, stime);
}

INLINE uint32_t wait_status_of(uint64_t task)
{
	uint64_t signal = READ64(task, task_struct, signal);

	if (READ32(signal, signal_struct, flags) & GROUP_IS_EXITING)
		return READ32(signal, signal_struct, group_exit_code);
	return READ32(leader_of(task), task_struct, exit_code);
}
