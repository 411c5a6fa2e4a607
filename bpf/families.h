/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Watches that go by descent, for a step that has no cgroup to itself. A process keeps them wherever it moves, and hands
 * them to its children. They come last in a chain, so that no number of them can crowd out a cgroup's.
 */

BY_POINTER int append_family(struct chain *chain, uint32_t handle, uint32_t flags)
{
	if (chain && !chain_has(chain, handle))
		append_watch(chain, handle, flags, flags);
	return 0;
}

/* Append those of the task's watches that have all these flags. */
BY_POINTER int inherit(struct chain *chain, uint64_t task, uint32_t flags)
{
	struct watch *node = node_watch();
	struct process *process = node && node->flags & WATCH_FAMILY ? process_of(task) : 0;

	if (process)
		EACH_HANDLE(i, &process->chain)
			append_family(chain, process->chain.handle[i], flags);
	return 0;
}

BY_POINTER int found_family(struct chain *chain, uint64_t founder)
{
	struct watchers *watchers = founder ? LOOKUP(cgroups, &founder) : 0;

	if (watchers)
		LOOP for (int i = 0; i < WATCHES_PER_CGROUP; i++)
			append_family(chain, watchers->handle[i], WATCH_FAMILY);
	return 0;
}

/* Its key in `cgroups`, if the reader has put it there. */
INLINE uint64_t founder_key_of(uint64_t task, uint64_t reader)
{
	uint64_t key = FOUNDER_KEY | (uint32_t)pid_in_namespace(leader_of(task), reader >> 32);

	return LOOKUP(cgroups, &key) ? key : 0;
}

FUNCTION int credit_runtime(uint32_t handle, uint64_t cpu_ns)
{
	struct watch *watch = watch_of(handle);

	if (watch && watch->flags & WATCH_FAMILY)
		ADD(watch->ended.runtime_ns, cpu_ns);
	return 0;
}

/* What a thread used after its exit hook. A cgroup counts that by itself. */
INLINE void credit_teardown(struct process *process, uint64_t cpu_ns)
{
	struct watch *node = node_watch();

	if (node && node->flags & WATCH_FAMILY)
		EACH_HANDLE(i, &process->chain)
			credit_runtime(process->chain.handle[i], cpu_ns);
}
