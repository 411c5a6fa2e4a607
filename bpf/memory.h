/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The memory peak: follows every change of the kernel's NR_ANON_MAPPED and NR_SHMEM, which count a page once however
 * many map it, and never count page cache.
 *
 * This runs on every page fault of the node, so each CPU remembers whose pages it saw last and gathers a few before it
 * touches a shared counter. Gains are passed on before the first loss, so batching hides no peak that one CPU made.
 */

struct batch {
	uint64_t owner;      /* the memcg, or its lruvec */
	uint64_t cgroup_id;  /* of the task that made the change */
	uint32_t generation; /* of the watches when the chain was found */
	uint32_t pid;        /* of that task, if the node has families */
	int anon_pages;
	int shmem_pages;
	struct chain chain;
};

PER_CPU_VALUE(batches, struct batch)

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

FUNCTION int change_pages(uint32_t handle, int64_t anon_change, int64_t shmem_change)
{
	struct watch *watch = watch_of(handle);
	int64_t anon, shmem, highest;

	if (!watch)
		return 0;
	if (anon_change)
		ADD(watch->anon_pages, anon_change);
	if (shmem_change)
		ADD(watch->shmem_pages, shmem_change);
	anon = FRESH(watch->anon_pages) + watch->anon_bias;
	shmem = FRESH(watch->shmem_pages) + watch->shmem_bias;
	highest = anon + shmem;
	if (anon_change + shmem_change < 0)
		highest -= anon_change + shmem_change; /* mends a peak that two CPUs raised at once */
	else if (watch->alarm_pages && highest > watch->alarm_pages && !watch->alarm_sent)
		sound_alarm(handle);
	RAISE(watch->peak_pages, highest);
	RAISE(watch->interval_peak_pages, highest);

	/* Without a memcg of its own, a job that frees what others made must not earn credit by it. */
	if (!(watch->flags & WATCH_OWN_MEMCG)) {
		if (anon < 0 && anon_change < 0)
			ADD(watch->anon_pages, -(anon > anon_change ? anon : anon_change));
		if (shmem < 0 && shmem_change < 0)
			ADD(watch->shmem_pages, -(shmem > shmem_change ? shmem : shmem_change));
	}
	return 0;
}

FUNCTION int pass_on(struct batch *batch)
{
	if (!batch)
		return 0;
	if (batch->anon_pages || batch->shmem_pages)
		EACH_HANDLE(i, &batch->chain)
			change_pages(batch->chain.handle[i], batch->anon_pages, batch->shmem_pages);
	batch->anon_pages = batch->shmem_pages = 0;
	return 0;
}

/* A watch with its own memcg gets the pages charged to that; any other gets the changes that its tasks make. */
FUNCTION int find_payers(struct batch *batch, uint64_t memcg)
{
	uint64_t cgroup = READ64(memcg, mem_cgroup, css.cgroup);
	const uint32_t both = WATCH_MEMORY | WATCH_OWN_MEMCG;

	if (!batch)
		return 0;
	batch->chain.length = 0;
	if (!READ32(READ64(cgroup, cgroup, root), cgroup_root, hierarchy_id)) /* v1's ids are another series */
		extend_chain(&batch->chain, cgroup, both, both);
	extend_chain(&batch->chain, cgroup_of(bpf_get_current_task()), both, WATCH_MEMORY);
	inherit(&batch->chain, bpf_get_current_task(), WATCH_FAMILY | WATCH_MEMORY);
	return 0;
}

INLINE void memory_changes(uint64_t owner, int owner_is_lruvec, int item, int pages)
{
	uint32_t zero = 0, pid;
	struct watch *node;
	struct batch *batch;
	uint64_t cgroup_id;
	int pending;

	if (item != STAT_ITEM(NR_ANON_MAPPED) && item != STAT_ITEM(NR_SHMEM))
		return;
	batch = LOOKUP(batches, &zero);
	node = node_watch();
	if (!batch || !node)
		return;
	cgroup_id = bpf_get_current_cgroup_id();
	pid = node->flags & WATCH_FAMILY ? bpf_get_current_pid_tgid() >> 32 : 0;
	if (batch->owner != owner || batch->cgroup_id != cgroup_id || batch->generation != node->handle || batch->pid != pid) {
		pass_on(batch);
		batch->pid = pid;
		batch->owner = owner;
		batch->cgroup_id = cgroup_id;
		batch->generation = node->handle;
		owner = read_u64((uint64_t)&batch->owner); /* now a number, not a pointer, to the verifier */
		if (owner_is_lruvec)
			owner = READ64(owner - OFFSET(mem_cgroup_per_node, lruvec), mem_cgroup_per_node, memcg);
		find_payers(batch, owner);
	}
	if (!batch->chain.length)
		return;
	if (pages < 0 && batch->anon_pages + batch->shmem_pages > 0)
		pass_on(batch);
	if (item == STAT_ITEM(NR_SHMEM))
		pending = batch->shmem_pages += pages;
	else
		pending = batch->anon_pages += pages;
	if (pending >= MEMORY_BATCH_PAGES || pending <= -MEMORY_BATCH_PAGES)
		pass_on(batch);
}
