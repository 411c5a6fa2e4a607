/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows memory by every change of the kernel's counters, which needs no memcg of the step's own.
 *
 * This runs on every page fault of the node, so each CPU remembers whose pages it saw last and gathers a few before it
 * touches a shared counter. Gains are passed on before the first loss, so gathering hides no peak that one CPU made.
 */

struct gathered {
	uint64_t owner;      /* the memcg, or its lruvec */
	uint64_t memcg;
	uint64_t cgroup_id;  /* of the task that made the change */
	uint32_t generation; /* of the watches when the chain was found */
	uint32_t pid;        /* of that task, if the node has families */
	int64_t unlisted;    /* pages that the last change took off an anonymous LRU list */
	struct change change;
	struct chain chain;
};

PER_CPU_VALUE(gatherings, struct gathered)

BY_POINTER int pass_on(struct gathered *gathered)
{
	if (!gathered)
		return 0;
	if (gathered->change.anon_pages || gathered->change.shmem_pages || gathered->change.lazy_pages)
		EACH_HANDLE(i, &gathered->chain)
			change_pages(gathered->chain.handle[i], &gathered->change);
	gathered->change = (struct change){};
	return 0;
}

/* A watch with no memcg of its own gets the changes that its tasks make. */
BY_POINTER int find_makers(struct chain *chain, uint64_t task)
{
	extend_chain(chain, cgroup_of(task), WATCH_CHANGES | WATCH_OWN_MEMCG, WATCH_CHANGES);
	inherit(chain, task, WATCH_FAMILY | WATCH_CHANGES);
	return 0;
}

BY_POINTER int find_payers(struct gathered *gathered)
{
	if (!gathered)
		return 0;
	gathered->chain.length = 0;
	if (is_proving(WATCH_CHANGES)) {
		gathered->chain.handle[0] = PROOF;
		gathered->chain.length = 1;
	}
	find_owners(&gathered->chain, gathered->memcg, WATCH_CHANGES);
	return find_makers(&gathered->chain, bpf_get_current_task());
}

INLINE void memory_changes(uint64_t owner, int owner_is_lruvec, int item, int pages)
{
	int is_anon = item == STAT_ITEM(NR_ANON_MAPPED), is_shmem = item == STAT_ITEM(NR_SHMEM);
	int unlists = pages < 0 && (item == STAT_ITEM(NR_INACTIVE_ANON) || item == STAT_ITEM(NR_ACTIVE_ANON));
	struct gathered *gathered;
	struct watch *node;
	uint64_t cgroup_id, memcg;
	uint32_t zero = 0, pid;
	int64_t pending;

	if (!is_anon && !is_shmem && !unlists && item != STAT_ITEM(NR_INACTIVE_FILE))
		return;
	gathered = LOOKUP(gatherings, &zero);
	if (!gathered)
		return;
	/* MADV_FREE shows only as pages that leave an anonymous list and at once join the inactive file list. */
	pending = gathered->unlisted;
	gathered->unlisted = unlists ? -pages : 0;
	node = node_watch();
	if (!node || (!is_anon && !is_shmem && pages != pending))
		return;
	cgroup_id = bpf_get_current_cgroup_id();
	pid = node->flags & WATCH_FAMILY || node->prover ? bpf_get_current_pid_tgid() : 0;
	memcg = gathered->memcg;
	if (gathered->owner != owner) /* a memcg has a lruvec for each NUMA node, and pages may come from each in turn */
		memcg = owner_is_lruvec ? READ64(owner - OFFSET(mem_cgroup_per_node, lruvec), mem_cgroup_per_node, memcg) : owner;
	gathered->owner = owner;
	if (gathered->memcg != memcg || gathered->cgroup_id != cgroup_id || gathered->generation != node->handle ||
	    gathered->pid != pid) {
		pass_on(gathered);
		gathered->pid = pid;
		gathered->memcg = memcg;
		gathered->cgroup_id = cgroup_id;
		gathered->generation = node->handle;
		find_payers(gathered);
	}
	if (!gathered->chain.length)
		return;
	if ((pages < 0 || (!is_anon && !is_shmem)) && gathered->change.anon_pages + gathered->change.shmem_pages > 0)
		pass_on(gathered);
	if (is_anon)
		pending = gathered->change.anon_pages += pages;
	else if (is_shmem)
		pending = gathered->change.shmem_pages += pages;
	else
		pending = gathered->change.lazy_pages += pages;
	if (pending >= node->gathered_pages || pending <= -node->gathered_pages)
		pass_on(gathered);
}

/* khugepaged, of which there is one, fills the gaps of a huge page on its owner's behalf. */
static int64_t gaps_to_fill;

INLINE void collapse_begins(int gaps)
{
	if (in_kernel_thread())
		gaps_to_fill = gaps;
}

INLINE void collapse_ends(uint64_t mm, int succeeded)
{
	struct change change = {.anon_pages = gaps_to_fill};
	struct chain chain = {};

	if (!succeeded || !in_kernel_thread())
		return;
	find_makers(&chain, READ64(mm, mm_struct, owner));
	EACH_HANDLE(i, &chain)
		change_pages(chain.handle[i], &change);
}
