/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Finding the watches that a cgroup counts towards, and sending events to their collectors. */

#ifndef CGROUP_DEPTH
#define CGROUP_DEPTH 256 /* how far below a watched cgroup a job may go */
#endif
#define RING_CHECK_BYTES 2048 /* sent between two looks at how full a ring is */
#ifndef FORGET
#define FORGET(pointer) /* for a loader without global functions, whose arguments the verifier knows nothing of */
#endif

/* The watches on a cgroup and its ancestors, nearest first, and then those of the process's families. */
struct chain {
	uint32_t length;
	uint32_t handle[CHAIN_LENGTH];
};

MAPPED_ARRAY(watches, struct watch, WATCH_SLOTS)
HASH_MAP(cgroups, uint64_t, struct watchers, WATCH_SLOTS)
RING_ARRAY(rings, WATCH_SLOTS)

#define EACH_HANDLE(index, chain) \
	LOOP for (uint32_t index = 0; index < CHAIN_LENGTH && index < (chain)->length; index++)

INLINE struct watch *node_watch(void)
{
	uint32_t slot = 0;

	return LOOKUP(watches, &slot);
}

/* Null if the watch has gone: chains outlive watches, and slots are used again. */
INLINE struct watch *watch_of(uint32_t handle)
{
	uint32_t slot = handle & (WATCH_SLOTS - 1);
	struct watch *watch = LOOKUP(watches, &slot);

	watch = watch && watch->handle == handle ? watch : 0;
	asm volatile("" : "+r"(watch)); /* or callers may compare the handles again, which old verifiers cannot follow */
	return watch;
}

BY_ADDRESS(chain_has)(struct chain *chain, uint32_t handle)
{
	if (!chain)
		return 0;
	EACH_HANDLE(i, chain)
		if (chain->handle[i] == handle)
			return 1;
	return 0;
}

INLINE void finds_no_room(struct watch *watch)
{
	ADD(watch->untracked, 1);
	watch->crowded = 1;
}

INLINE void append_watch(struct chain *chain, uint32_t handle, uint32_t mask, uint32_t wanted)
{
	struct watch *watch = handle ? watch_of(handle) : 0;

	if (!watch || (watch->flags & mask) != wanted)
		return;
	if (FRESH(chain->length) < CHAIN_LENGTH) {
		chain->handle[FRESH(chain->length) & (CHAIN_LENGTH - 1)] = handle;
		chain->length++;
		FORGET(chain);
	} else {
		finds_no_room(watch);
	}
}

/* A cgroup starts with its own css, so the css's parent is the parent cgroup. */
INLINE uint64_t parent_cgroup_of(uint64_t cgroup)
{
	return READ64(cgroup, cgroup, self.parent);
}

#ifndef SCALAR_ARGUMENTS /* scalar.h has another extend_chain */
BY_POINTER int append_watchers(struct chain *chain, uint64_t cgroup, uint32_t mask, uint32_t wanted)
{
	uint64_t id = cgroup_id_of(cgroup);
	struct watchers *watchers = LOOKUP(cgroups, &id);

	FORGET(chain);
	if (!chain || !watchers)
		return 0;
	LOOP for (int i = 0; i < WATCHES_PER_CGROUP; i++)
		append_watch(chain, watchers->handle[i], mask, wanted);
	return 0;
}

/* Sixteen levels from `*cgroup` up, leaving it at the next. Two short loops cost the verifier less than one long. */
BY_POINTER int climb(struct chain *chain, uint64_t *cgroup, uint32_t mask, uint32_t wanted)
{
	if (!cgroup)
		return 0;
	LOOP for (int level = 0; level < 16 && *cgroup; level++) {
		append_watchers(chain, *cgroup, mask, wanted);
		*cgroup = parent_cgroup_of(*cgroup);
	}
	return *cgroup != 0;
}

/* Append the watches, on `cgroup` and above, whose flags under `mask` equal `wanted`. */
INLINE void extend_chain(struct chain *chain, uint64_t cgroup, uint32_t mask, uint32_t wanted)
{
	LOOP for (int turn = 0; turn < CGROUP_DEPTH / 16; turn++)
		if (!climb(chain, &cgroup, mask, wanted))
			break;
}
#endif

/* The handle of the task, of this step, that the chain runs through; or 0. */
BY_ADDRESS(task_in_step)(struct chain *chain, uint32_t step)
{
	if (!chain)
		return 0;
	EACH_HANDLE(i, chain) {
		struct watch *watch = watch_of(chain->handle[i]);

		if (watch && watch->step == step)
			return watch->handle;
	}
	return 0;
}

/*
 * The collector sleeps until an eighth of its ring is used, unless the event is urgent. It is woken once: a wake-up is
 * an interrupt, which costs the job more than the whole hook, and on a busy node the collector may be long in coming.
 */
INLINE int send(struct watch *watch, void *event, uint64_t size, int urgent)
{
	enum { USED = 0, CAPACITY = 1, NO_WAKEUP = 1, FORCE_WAKEUP = 2 };
	uint32_t slot = watch->handle & (WATCH_SLOTS - 1);
	void *ring = LOOKUP(rings, &slot);

	if (ring) {
		if ((watch->unchecked_bytes += size) >= RING_CHECK_BYTES) {
			watch->unchecked_bytes = 0;
			if (bpf_ringbuf_query(ring, USED) > bpf_ringbuf_query(ring, CAPACITY) / 8 && !watch->woken)
				urgent = watch->woken = 1;
		}
		if (!bpf_ringbuf_output(ring, event, size, urgent ? FORCE_WAKEUP : NO_WAKEUP))
			return 1;
		watch->woken = 0;
	}
	ADD(watch->lost, 1);
	return 0;
}
