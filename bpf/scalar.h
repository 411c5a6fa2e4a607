/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The functions that scalar_calls.h declares. A helper can read a caller's stack, where the verifier allows no load. */

#define COPY_OF(type, address) \
	struct type copy; \
	bpf_probe_read_kernel(&copy, sizeof(copy), (void *)(address))

FUNCTION int chain_has_at(uint64_t chain, uint32_t handle)
{
	COPY_OF(chain, chain);
	return chain_has_by_pointer(&copy, handle);
}

/* This ends the deepest calls, which leave no stack for a copy. */
FUNCTION int task_in_step_at(uint64_t chain, uint32_t step)
{
	LOOP for (uint32_t i = 0; i < CHAIN_LENGTH && i < read_u32(chain); i++) {
		struct watch *watch = watch_of(read_u32(chain + __builtin_offsetof(struct chain, handle) + 4 * i));

		if (watch && watch->step == step)
			return watch->handle;
	}
	return 0;
}

FUNCTION int announce_by_id(uint64_t id, uint64_t task, uint32_t handle, int kind)
{
	return announce_by_pointer(POOLED_LOOKUP(processes, &id), task, handle, kind);
}

FUNCTION int credit_at(uint32_t handle, uint64_t counters, int untracked)
{
	COPY_OF(counters, counters);
	return credit_by_pointer(handle, &copy, untracked);
}

FUNCTION int bill_at(uint32_t handle, uint64_t run, uint64_t task, int direction, uint64_t bytes)
{
	COPY_OF(run, run);
	return bill_by_pointer(handle, &copy, task, direction, bytes);
}

FUNCTION int show_own_run(uint32_t handle, uint64_t task, int direction, uint64_t pass)
{
	struct thread *thread = POOLED_LOOKUP(threads, &task);

	OPAQUE(direction);
	return thread ? show_run_by_pointer(handle, &thread->run[direction & 1], task, direction, pass) : 0;
}

FUNCTION int change_pages_at(uint32_t handle, uint64_t change)
{
	COPY_OF(change, change);
	return change_pages_by_pointer(handle, &copy);
}

/* A place is the address of a watched cgroup plus an index among its watches, or 0 past the outermost. */
#define INDEX_MASK (WATCHES_PER_CGROUP - 1ull)
#define MOST_PLACES (32 * WATCHES_PER_CGROUP)

FUNCTION uint64_t first_place(uint64_t cgroup)
{
	LOOP for (int level = 0; level < CGROUP_DEPTH && cgroup; level++) {
		uint64_t id = cgroup_id_of(cgroup);

		if (LOOKUP(cgroups, &id))
			return cgroup;
		cgroup = parent_cgroup_of(cgroup);
	}
	return 0;
}

FUNCTION uint64_t next_place(uint64_t place)
{
	return (place & INDEX_MASK) < INDEX_MASK ? place + 1 : first_place(parent_cgroup_of(place & ~INDEX_MASK));
}

/* 0 unless the watch's flags under `mask` equal `wanted`. */
FUNCTION uint32_t handle_at(uint64_t place, uint32_t mask, uint32_t wanted)
{
	uint64_t id = cgroup_id_of(place & ~INDEX_MASK);
	struct watchers *watchers = LOOKUP(cgroups, &id);
	uint32_t handle = watchers ? watchers->handle[place & INDEX_MASK] : 0;
	struct watch *watch = handle ? watch_of(handle) : 0;

	return watch && (watch->flags & mask) == wanted ? handle : 0;
}

FUNCTION uint64_t wanted_place(uint64_t place, uint32_t mask, uint32_t wanted)
{
	LOOP for (int turn = 0; turn < MOST_PLACES && place && !handle_at(place, mask, wanted); turn++)
		place = next_place(place);
	return place;
}

FUNCTION uint64_t crowd_out(uint64_t place, uint32_t mask, uint32_t wanted)
{
	uint32_t handle = handle_at(place, mask, wanted);
	struct watch *watch = handle ? watch_of(handle) : 0;

	if (watch)
		finds_no_room(watch);
	return next_place(place);
}

FUNCTION int crowd_out_rest(uint64_t place, uint32_t mask, uint32_t wanted)
{
	LOOP for (int turn = 0; turn < MOST_PLACES && place; turn++)
		place = crowd_out(place, mask, wanted);
	return 0;
}

INLINE void extend_chain(struct chain *chain, uint64_t cgroup, uint32_t mask, uint32_t wanted)
{
	uint64_t place = first_place(cgroup);

	LOOP for (int turn = 0; turn < CHAIN_LENGTH && (place = wanted_place(place, mask, wanted)); turn++) {
		append_watch(chain, handle_at(place, mask, wanted), mask, wanted);
		place = next_place(place);
	}
	crowd_out_rest(place, mask, wanted);
}
