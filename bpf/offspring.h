/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The offspring tree. Totals go to the watches; the ring buffers carry only detail.
 *
 * A process ends when its last thread exits, but its entry stays until its last thread is freed: at the exit
 * tracepoint a thread's run time is up to a tick out of date and leaves out the tearing down of its memory, which
 * for a brief process is most of what it cost.
 */

#define ALREADY_THERE (-17) /* -EEXIST */
#define MOST_THREADS 262144
#define MOST_PROCESSES 131072
#define LEAST_HELD_PAGES 1024 /* more than a launcher holds between fork and exec */
#define FORK_SLACK_PAGES 256 /* what a child may touch between fork and exec without it counting as its own peak */

struct process {
	uint64_t id;
	uint64_t parent;
	uint64_t cpu_ns; /* these three: of the threads that have exited */
	uint64_t rchar;
	uint64_t wchar;
	uint64_t peak_rss_pages;
	uint64_t inherited_rss_pages; /* signal->maxrss says nothing of this process until it passes this */
	uint32_t file_pages;          /* these two: as it exited */
	uint32_t swap_pages;
	uint32_t hugetlb_pages;       /* the most */
	uint64_t pass;                /* the iterator pass that last counted it */
	int64_t running_threads;
	int64_t unfreed_threads;
	uint8_t threaded;
	uint8_t execed;
	uint8_t ended;
	uint8_t at_own_peak; /* as it exited, so `file_pages` is of its peak too */
	struct chain chain;
};

/* See traffic.h. */
struct run {
	uint64_t start; /* the thread's rchar or wchar */
	uint64_t type;
	uint64_t device;
};

struct thread {
	uint64_t process;
	uint64_t seen_ns;    /* its run time at the last pass of the iterator */
	uint64_t counted_ns; /* its run time as added to the process at exit */
	uint64_t exited;
#ifdef WITH_ITERATOR
	struct run run[2];
	uint64_t socket_bytes[2];
#endif
};

POOLED_MAP(processes, uint64_t, struct process, MOST_PROCESSES)
POOLED_MAP(threads, uint64_t, struct thread, MOST_THREADS) /* by the address of the task_struct */
PER_CPU_VALUE(exec_events, struct exec_event)

/* Most are 0 for a brief process, and a test costs less than an atomic addition. */
INLINE void add_counters(struct counters *total, struct counters *more)
{
	ADD_ANY(total->rchar, more->rchar);
	ADD_ANY(total->wchar, more->wchar);
	ADD_ANY(total->read_bytes, more->read_bytes);
	ADD_ANY(total->write_bytes, more->write_bytes);
	ADD_ANY(total->cancelled_write_bytes, more->cancelled_write_bytes);
	ADD_ANY(total->maj_flt, more->maj_flt);
	ADD(total->runtime_ns, more->runtime_ns);
	ADD_ANY(total->user_ns, more->user_ns);
	ADD_ANY(total->system_ns, more->system_ns);
}

INLINE struct process *process_of(uint64_t task)
{
	uint64_t id = process_id_of(task);

	return POOLED_LOOKUP(processes, &id);
}

#ifdef WITH_ITERATOR
#include "families.h"
#include "traffic.h"

/* The last cgroup in which this CPU forked. Only the fork hook uses it, since that cannot interrupt itself. */
struct last_fork {
	uint64_t cgroup_id;
	uint32_t generation;
	struct chain chain;
};

PER_CPU_VALUE(last_forks, struct last_fork)

INLINE void find_watches(struct chain *chain, uint64_t cgroup, int at_fork)
{
	uint32_t zero = 0, generation;
	struct last_fork *last = at_fork ? LOOKUP(last_forks, &zero) : 0;
	struct watch *node = node_watch();
	uint64_t id = cgroup_id_of(cgroup);

	generation = node ? node->handle : 0;
	if (last && last->cgroup_id == id && last->generation == generation) {
		*chain = last->chain;
		return;
	}
	extend_chain(chain, cgroup, WATCH_MEMORY_ONLY, 0);
	if (last && chain->length < CHAIN_LENGTH) { /* a full one counts each process that it has no room for */
		last->cgroup_id = id;
		last->generation = generation;
		last->chain = *chain;
	}
}
#else
#define forget_marks(task)
#define settle(thread, process, task)
#define inherit(chain, task, flags)
#define found_family(chain, founder) (void)0
#define credit_teardown(process, cpu_ns)
#define find_watches(chain, cgroup, at_fork) extend_chain(chain, cgroup, WATCH_MEMORY_ONLY, 0)
#endif

/* Fill in the event as the watch's collector should see it. */
BY_POINTER int describe(struct event *event, struct process *process, uint64_t task, uint32_t handle)
{
	struct watch *watch = watch_of(handle);
	uint64_t leader = leader_of(task);

	if (!event || !process || !watch)
		return 0;
	event->id = process->id;
	event->parent = process->parent;
	event->pid = pid_in_namespace(leader, watch->pid_ns);
	event->task = task_in_step(&process->chain, handle);
	event->start_ns = read_u64(leader + START_TIME_OFFSET);
	if (event->kind != EVENT_START)
		event->time_ns = bpf_ktime_get_boot_ns();
	event->cpu_ns = process->cpu_ns;
	event->rchar = process->rchar;
	event->wchar = process->wchar;
	event->peak_rss_pages = process->peak_rss_pages;
	event->file_pages = process->file_pages;
	event->swap_pages = process->swap_pages;
	event->hugetlb_pages = process->hugetlb_pages;
	if (event->kind == EVENT_END) {
		event->peak_ns = watch->peak_ns;
		event->flags = process->at_own_peak ? EVENT_AT_OWN_PEAK : 0;
		event->status = wait_status_of(task);
		if ((event->status & 0x7f) == 9 && READ64(READ64(task, task_struct, signal), signal_struct, oom_mm))
			event->flags |= EVENT_OOM_VICTIM;
	}
	((uint64_t *)event->comm)[0] = read_u64(leader + OFFSET(task_struct, comm));
	((uint64_t *)event->comm)[1] = read_u64(leader + OFFSET(task_struct, comm) + 8);
	return 0;
}

BY_ADDRESS(announce)(struct process *process, uint64_t task, uint32_t handle, int kind)
{
	struct watch *watch = watch_of(handle);
	struct event event = {.kind = kind};

	if (!process || !watch || !(watch->flags & WATCH_EVENTS))
		return 0;
	describe(&event, process, task, handle);
	if (kind == EVENT_LEFT) {
		event.cpu_ns += runtime_ns_of(task);
		event.rchar += READ64(task, task_struct, ioac.rchar);
		event.wchar += READ64(task, task_struct, ioac.wchar);
	}
	return send(watch, &event, sizeof(event), event.flags & EVENT_OOM_VICTIM);
}

/* A process arrives (+1) or goes (-1); 0 says that one could not be followed. */
FUNCTION int count_process(uint32_t handle, int change)
{
	struct watch *watch = watch_of(handle);

	if (!watch)
		return 0;
	if (change >= 0)
		ADD(watch->started, 1);
	if (!change)
		ADD(watch->untracked, 1);
	ADD(watch->running, change);
	RAISE(watch->most_running, FRESH(watch->running));
	return 0;
}

FUNCTION int count_thread_start(uint32_t handle)
{
	struct watch *watch = watch_of(handle);

	if (watch)
		ADD(watch->threads, 1);
	return 0;
}

BY_ADDRESS(credit)(uint32_t handle, struct counters *counters, int untracked)
{
	struct watch *watch = watch_of(handle);

	if (!watch || !counters)
		return 0;
	add_counters(&watch->ended, counters);
	if (untracked)
		ADD(watch->untracked, 1);
	return 0;
}

FUNCTION int leave(uint64_t task, uint32_t handle)
{
	struct watch *watch = watch_of(handle);
	struct counters counters;

	if (!watch)
		return 0;
	read_counters(task, &counters);
	credit(handle, &counters, 0);
	ADD(watch->left, 1);
	return count_process(handle, -1);
}

/* Make the process count towards exactly the watches in `chain`. One just created has them, but is not yet counted. */
BY_POINTER int move_process(struct process *process, uint64_t task, struct chain *chain, int created)
{
	uint32_t changed = 0;

	if (!process || !chain)
		return 0;
	EACH_HANDLE(i, &process->chain)
		if (!chain_has(chain, process->chain.handle[i])) {
			leave(task, process->chain.handle[i]);
			announce(process, task, process->chain.handle[i], EVENT_LEFT);
		}
	EACH_HANDLE(i, chain)
		if (created || !chain_has(&process->chain, chain->handle[i]))
			changed |= count_process(chain->handle[i], 1) + 1;
	process->chain = *chain;
	if (changed)
		EACH_HANDLE(i, chain)
			announce(process, task, chain->handle[i], EVENT_START);
	return 0;
}

/* The entry appears with its chain, so that the iterator, if it meets a task in mid-fork, finds nothing to change. */
BY_POINTER int add_process(uint64_t id, uint64_t task, uint64_t parent, struct chain *chain)
{
	struct process process = {};
	uint64_t maxrss;

	if (!chain)
		return -1;
	process.chain = *chain;
	process.id = id;
	process.parent = process_id_of(parent);
	process.inherited_rss_pages = peak_rss_pages_of(READ64(task, task_struct, mm)) + FORK_SLACK_PAGES;
	if ((maxrss = maxrss_of(task))) { /* it is adopted, and its last exec may have left its parent's size there */
		RAISE(process.inherited_rss_pages, maxrss);
		process.execed = 1;
	}
	return POOLED_INSERT(processes, &id, &process);
}

/* Apart from `enrol`, whose deepest calls use all the 512 bytes of stack that Linux 6.1 allows. */
FUNCTION int add_thread(uint64_t task, uint64_t id)
{
	struct thread thread = {.process = id};
	int error = POOLED_INSERT(threads, &task, &thread);

	forget_marks(task);
	return error;
}

/* Start to follow a thread if it is watched, or bring its process up to date. `founder` is its key, if it is one. */
FUNCTION int enrol(uint64_t task, uint64_t parent, uint64_t founder, int at_fork)
{
	uint64_t id = process_id_of(task);
	struct process *process = POOLED_LOOKUP(processes, &id);
	struct chain chain = {};
	int created = 0, error;

	find_watches(&chain, cgroup_of(task), at_fork);
	inherit(&chain, process ? task : parent, WATCH_FAMILY);
	if (founder)
		found_family(&chain, founder);
	if (!process) {
		if (!chain.length)
			return 0;
		created = !add_process(id, task, parent, &chain);
		process = POOLED_LOOKUP(processes, &id);
	}
	error = process ? add_thread(task, id) : -1;
	if (!process || (error && error != ALREADY_THERE)) {
		if (created)
			POOLED_DELETE(processes, &id);
		if (task == leader_of(task))
			EACH_HANDLE(i, &chain)
				count_process(chain.handle[i], 0);
		return 0;
	}
	if (!error) {
		if (task != leader_of(task)) {
			process->threaded = 1;
			EACH_HANDLE(i, &chain)
				count_thread_start(chain.handle[i]);
		}
		ADD(process->running_threads, 1);
		ADD(process->unfreed_threads, 1);
	}
	return process->ended && !created ? 0 : move_process(process, task, &chain, created);
}

FUNCTION int raise_vm_peak(uint32_t handle, uint64_t pages)
{
	struct watch *watch = watch_of(handle);

	if (watch)
		RAISE(watch->vm_peak_pages, pages);
	return 0;
}

/* Take the peaks of the task's address space, if it still has one. */
BY_POINTER int note_peaks(struct process *process, uint64_t task)
{
	uint64_t mm = READ64(task, task_struct, mm), vm_pages = READ64(mm, mm_struct, total_vm), rss_pages;

	if (!process || !mm)
		return 0;
	rss_pages = total_rss_pages_of(mm);
	RAISE(process->peak_rss_pages, READ64(mm, mm_struct, hiwater_rss));
	RAISE(process->peak_rss_pages, rss_pages);
	process->at_own_peak = rss_pages + (rss_pages >> 4) >= process->peak_rss_pages;
	RAISE(process->hugetlb_pages, HUGETLB_PAGES(mm));
	process->file_pages = rss_pages_of(mm, RSS_FILE);
	process->swap_pages = rss_pages_of(mm, RSS_SWAP);
	RAISE(vm_pages, READ64(mm, mm_struct, hiwater_vm));
	EACH_HANDLE(i, &process->chain)
		raise_vm_peak(process->chain.handle[i], vm_pages);
	return 0;
}

BY_POINTER int end_process(struct process *process, uint64_t task)
{
	struct thread claim = {};
	uint64_t maxrss = maxrss_of(task), id;

	if (!process || process->ended)
		return 0;
	/* Threads that exit together can each think itself the last. Only one can add this key. */
	id = process->id;
	if (process->threaded && INSERT(threads, &id, &claim) == ALREADY_THERE)
		return 0;
	process->ended = 1;
	if (maxrss > process->inherited_rss_pages || !process->execed)
		RAISE(process->peak_rss_pages, maxrss);
	EACH_HANDLE(i, &process->chain) {
		announce(process, task, process->chain.handle[i], EVENT_END);
		count_process(process->chain.handle[i], -1);
	}
	return 0;
}

/* The maps were full at its fork, or it was already exiting when its cgroup was adopted. */
FUNCTION int stranger_exits(uint64_t task)
{
	struct chain chain = {};
	struct counters counters;

	extend_chain(&chain, cgroup_of(task), WATCH_MEMORY_ONLY, 0);
	if (!chain.length)
		return 0;
	read_counters(task, &counters);
	EACH_HANDLE(i, &chain)
		credit(chain.handle[i], &counters, 1);
	return 0;
}

FUNCTION int thread_exits(uint64_t task)
{
	struct thread *thread = POOLED_LOOKUP(threads, &task);
	uint64_t id = thread ? thread->process : process_id_of(task), runtime_ns;
	struct process *process = POOLED_LOOKUP(processes, &id);
	struct counters counters;

	if (!process)
		return stranger_exits(task);
	read_counters(task, &counters);
	runtime_ns = counters.runtime_ns;
	note_peaks(process, task);
	settle(thread, process, task);
	ADD(process->cpu_ns, runtime_ns);
	ADD_ANY(process->rchar, counters.rchar);
	ADD_ANY(process->wchar, counters.wchar);
	if (thread) {
		/* Before the totals rise, or a pass of the iterator could count this thread a second time. */
		thread->counted_ns = runtime_ns;
		thread->exited = 1;
	}
	EACH_HANDLE(i, &process->chain)
		credit(process->chain.handle[i], &counters, 0);
	if (thread)
		ADD(process->running_threads, -1);
	if (FRESH(process->running_threads) <= 0 && !READ32(READ64(task, task_struct, signal), signal_struct, live))
		end_process(process, task);
	return 0;
}

FUNCTION int send_freed(uint32_t handle, uint64_t id, uint64_t cpu_ns)
{
	struct watch *watch = watch_of(handle);
	struct event event = {.kind = EVENT_FREED, .id = id, .cpu_ns = cpu_ns};

	return watch && watch->flags & WATCH_EVENTS ? send(watch, &event, __builtin_offsetof(struct event, comm), 0) : 0;
}

/* Drop a thread's entry, and with the last its process's. */
FUNCTION int forget_thread(uint64_t task, uint64_t id, uint64_t last_cpu_ns)
{
	struct process *process = POOLED_LOOKUP(processes, &id);
	struct chain chain;
	uint64_t cpu_ns;

	if (POOLED_DELETE(threads, &task) || !process)
		return 0;
	ADD(process->cpu_ns, last_cpu_ns);
	credit_teardown(process, last_cpu_ns);
	ADD(process->unfreed_threads, -1);
	if (FRESH(process->unfreed_threads) > 0)
		return 0;
	chain = process->chain;
	cpu_ns = process->cpu_ns;
	if (!process->ended) { /* it lives on in threads that were never enrolled */
		process->ended = 1;
		EACH_HANDLE(i, &chain)
			count_process(chain.handle[i], -1);
	}
	if (process->threaded)
		DELETE(threads, &id);
	if (!POOLED_DELETE(processes, &id))
		EACH_HANDLE(i, &chain)
			send_freed(chain.handle[i], id, cpu_ns);
	return 0;
}

/* Runs from an RCU callback, so the current task is a stranger. */
INLINE void thread_is_freed(uint64_t task)
{
	struct thread *thread = POOLED_LOOKUP(threads, &task);

	if (!thread)
		return;
	if (!thread->exited) /* a preemptible kernel skips a program that is already running on this CPU */
		thread_exits(task);
	forget_thread(task, thread->process, runtime_ns_of(task) - thread->counted_ns);
}

INLINE void thread_is_made(uint64_t task)
{
	struct thread *known = POOLED_LOOKUP(threads, &task);

	/*
	 * Either the iterator has just adopted this task, or the address's last owner was freed unseen: that hook is
	 * skipped too, about once in 10,000.
	 */
	if (known && (known->exited || known->process != process_id_of(task)))
		forget_thread(task, known->process, 0);
	enrol(task, bpf_get_current_task(), 0, 1);
}

FUNCTION int send_exec(uint32_t handle)
{
	uint32_t zero = 0;
	struct exec_event *event = LOOKUP(exec_events, &zero);
	struct watch *watch = watch_of(handle);
	uint64_t size;

	if (!event || !watch || !(watch->flags & WATCH_EVENTS))
		return 0;
	event->peak_ns = watch->dated_pages > LEAST_HELD_PAGES ? watch->peak_ns : 0;
	size = FRESH(event->argv_bytes);
	return size > ARGV_BYTES ? 0 : send(watch, event, __builtin_offsetof(struct exec_event, argv) + size, 0);
}

INLINE void process_execs(uint64_t task)
{
	uint32_t zero = 0;
	struct process *process = process_of(task);
	struct exec_event *event = LOOKUP(exec_events, &zero);
	uint64_t mm, start, size, maxrss;

	if (!process || !event)
		return;
	/* maxrss has just been raised from the outgoing address space, which may be no more than the parent's. */
	maxrss = maxrss_of(task);
	if (maxrss > process->inherited_rss_pages)
		RAISE(process->peak_rss_pages, maxrss);
	process->inherited_rss_pages = maxrss;
	process->execed = 1;

	mm = READ64(task, task_struct, mm);
	start = READ64(mm, mm_struct, arg_start);
	size = READ64(mm, mm_struct, arg_end) - start;
	event->kind = EVENT_EXEC;
	event->flags = size > ARGV_BYTES ? EVENT_ARGV_TRUNCATED : 0;
	event->id = process->id;
	OPAQUE(size);
	if (size > ARGV_BYTES)
		size = ARGV_BYTES;
	event->argv_bytes = bpf_probe_read_user(event->argv, size, (void *)start) ? 0 : size;
	bpf_probe_read_kernel(event->comm, sizeof(event->comm), (void *)(task + OFFSET(task_struct, comm)));
	EACH_HANDLE(i, &process->chain)
		send_exec(process->chain.handle[i]);
}
