/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * A watch's level of memory, and its peak. changes.h and batches.h are two ways to learn how the kernel's
 * NR_ANON_MAPPED and NR_SHMEM move, which count a page once however many map it, and never count page cache.
 */

#define PROOF 0 /* in place of a handle: the node's own watch, in which a collector proves the hooks */

struct change {
	int64_t anon_pages;
	int64_t shmem_pages;
	int64_t lazy_pages; /* given up by MADV_FREE. They stay among the anonymous until the kernel takes them */
	uint64_t unseen;    /* they gathered while no hook ran, so as many may be missing at any time */
};

INLINE int is_proving(uint32_t method)
{
	struct watch *node = node_watch();

	return node && node->prover && node->flags & method && is_reader(node->prover);
}

/* Its process may have been reported as ended, so the last few pages that it brings do not move the peak's time. */
INLINE int is_exiting(void)
{
	return READ32(bpf_get_current_task(), task_struct, flags) & TASK_IS_EXITING;
}

FUNCTION int sound_alarm(uint32_t handle)
{
	uint64_t task = bpf_get_current_task();
	struct watch *watch = watch_of(handle);
	struct event event = {.kind = EVENT_ALARM};

	if (!watch)
		return 0;
	event.id = process_id_of(task);
	event.anon_pages = rss_pages_of(READ64(task, task_struct, mm), RSS_ANON);
	watch->alarm_sent = 1;
	if (!send(watch, &event, sizeof(event), 1))
		watch->alarm_sent = 0;
	return 0;
}

BY_ADDRESS(change_pages)(uint32_t handle, struct change *change)
{
	struct watch *watch = handle == PROOF ? node_watch() : watch_of(handle);
	int64_t anon, shmem, lazy, rise, highest;

	if (!watch || !change)
		return 0;
	ADD_ANY(watch->anon_pages, change->anon_pages);
	ADD_ANY(watch->shmem_pages, change->shmem_pages);
	anon = FRESH(watch->anon_pages) + watch->anon_bias;
	shmem = FRESH(watch->shmem_pages) + watch->shmem_bias;
	rise = change->anon_pages + change->shmem_pages;
	highest = anon + shmem - (rise < 0 ? rise : 0); /* the level before a fall mends a peak that two CPUs raised at once */
	RAISE(watch->gross_peak_pages, highest);

	/* Nothing tells which pages a fall took. To think that they were the lazily freed errs upward. */
	lazy = FRESH(watch->lazy_pages);
	if (change->lazy_pages > 0) {
		ADD(watch->lazy_pages, change->lazy_pages);
		lazy += change->lazy_pages;
	}
	if (lazy > 0) {
		highest -= lazy;
		if (change->anon_pages < 0)
			ADD(watch->lazy_pages, change->anon_pages > -lazy ? change->anon_pages : -lazy);
	}

	RAISE(watch->interval_peak_pages, highest);
	RAISE(watch->peak_pages, highest);
	if (highest - (highest >> 7) > watch->dated_pages && !(watch->peak_ns && is_exiting())) {
		watch->dated_pages = highest;
		watch->peak_shmem_pages = shmem;
		watch->peak_ns = bpf_ktime_get_boot_ns();
	}
	if (change->unseen)
		RAISE(watch->largest_unseen_pages, rise);
	if (rise > 0 && watch->alarm_pages && highest > watch->alarm_pages && !watch->alarm_sent)
		sound_alarm(handle);

	/* Without a memcg of its own, a job that frees what others made must not earn credit by it. */
	if (handle != PROOF && !(watch->flags & WATCH_OWN_MEMCG)) {
		if (anon < 0 && change->anon_pages < 0)
			ADD(watch->anon_pages, -(anon > change->anon_pages ? anon : change->anon_pages));
		if (shmem < 0 && change->shmem_pages < 0)
			ADD(watch->shmem_pages, -(shmem > change->shmem_pages ? shmem : change->shmem_pages));
	}
	return 0;
}

/* Append the watches of this method that the memcg's pages are charged to. */
INLINE void find_owners(struct chain *chain, uint64_t memcg, uint32_t method)
{
	uint64_t cgroup = READ64(memcg, mem_cgroup, css.cgroup);

	if (!READ32(READ64(cgroup, cgroup, root), cgroup_root, hierarchy_id)) /* v1's ids are another series */
		extend_chain(chain, cgroup, method | WATCH_OWN_MEMCG, method | WATCH_OWN_MEMCG);
}

#define MEMORY_CONTROLLER ENUM(cgroup_subsys_id, memory_cgrp_id)

/* Of the cgroup whose folder the caller has open, or 0. */
INLINE uint64_t memcg_at(uint64_t fd)
{
	uint64_t table = READ64(READ64(bpf_get_current_task(), task_struct, files), files_struct, fdt);
	uint64_t inode = READ64(read_u64(READ64(table, fdtable, fd) + 8 * fd), file, f_inode);
	uint64_t cgroup = READ64(READ64(inode, inode, i_private), kernfs_node, priv);

	return read_u64(cgroup + OFFSET(cgroup, subsys) + 8 * MEMORY_CONTROLLER);
}

/* The kernel keeps these even where it has no memory.peak. */
INLINE void take_watermarks(uint64_t memcg, uint32_t handle)
{
	struct watch *watch = memcg && handle ? watch_of(handle) : 0;

	if (watch) {
		watch->charged_peak_pages = READ64(memcg, mem_cgroup, memory.watermark);
		watch->swap_peak_pages = READ64(memcg, mem_cgroup, swap.watermark);
	}
}
