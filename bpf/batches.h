/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * Follows the memory of a memcg from the kernel's batch points, and so does not run on most page faults.
 *
 * A memcg has counters for each CPU. A look reads one CPU's, and passes on how they have moved since the last look at
 * them. Looks come when the kernel charges or uncharges a batch, before it unmaps, and when a task leaves a CPU, so a
 * CPU is never more than a batch ahead of what was passed on. A look that is skipped is made up by the next.
 */

#define MOST_MEMCGS 32768
#define MOST_MEMCG_CPUS 131072
#define EVERY_CPU (-1)

/* The serial number tells a memcg from the next at its address. */
struct memcg_key {
	uint64_t memcg;
	uint64_t serial;
	int64_t cpu;
};

/* One CPU's counters as last seen. With no entry, they were 0. */
struct seen {
	uint64_t counters;
	int64_t anon_pages;
	int64_t shmem_pages;
	int64_t lazy_pages;
};

/* The sum of those, which a watch that comes late starts from. */
struct tally {
	int64_t anon_pages;
	int64_t shmem_pages;
	uint64_t state;
	uint32_t generation; /* of the watches when the chain was found, which is never 0 */
	struct chain chain;
};

enum { TALLY_READY, TALLY_IN_HAND, TALLY_NEW, TALLY_DEAD };

struct glance {
	uint64_t stranger; /* the last memcg that was found to have no watch */
	uint64_t stranger_serial;
	uint64_t generation;
	uint64_t counter;     /* the page counter that was last looked at */
	uint64_t freed_pages; /* from that, since */
	uint64_t growing;     /* a charge found its memcg growing, and no look has come before an unmap since */
};

POOLED_MAP(tallies, struct memcg_key, struct tally, MOST_MEMCGS)
POOLED_MAP(sightings, struct memcg_key, struct seen, MOST_MEMCG_CPUS)
PER_CPU_VALUE(glances, struct glance)
MAPPED_ARRAY(layouts, struct layout, 1)

INLINE uint64_t memcg_of(uint64_t task)
{
	return read_u64(READ64(task, task_struct, cgroups) + OFFSET(css_set, subsys) + 8 * MEMORY_CONTROLLER);
}

/* No helper gives a CPU's offset, but a per-CPU map of ours has the same one. 0 for a CPU that does not exist. */
INLINE uint64_t counters_of(uint64_t memcg, uint32_t cpu)
{
	uint32_t zero = 0;
	void *ours = bpf_map_lookup_percpu_elem(&glances, &zero, cpu);

	return ours ? READ64(memcg, mem_cgroup, vmstats_percpu) + number(ours) - READ64(number(&glances), bpf_array, pptrs) : 0;
}

/* Looks from two CPUs can meet, and only one may pass a movement on. */
INLINE int64_t movement(int64_t *seen, uint64_t address)
{
	int64_t before = FRESH(*seen), now = read_u64(address);

	return now != before && __sync_val_compare_and_swap(seen, before, now) == before ? now - before : 0;
}

enum { STILL, MOVED, NO_ROOM, NO_CPU };

FUNCTION int add_seen(struct memcg_key *key)
{
	uint32_t zero = 0;
	struct layout *layout = LOOKUP(layouts, &zero);
	struct seen seen = {};
	struct memcg_key copy;
	int error;

	if (!key || !layout || !(seen.counters = counters_of(key->memcg, key->cpu)))
		return NO_CPU;
	copy = *key;
	if (!read_u64(seen.counters + layout->anon_at) && !read_u64(seen.counters + layout->shmem_at) &&
	    !read_u64(seen.counters + layout->lazy_at))
		return STILL;
	error = POOLED_INSERT(sightings, &copy, &seen);
	return error && error != ALREADY_THERE ? NO_ROOM : MOVED;
}

/* Add how one CPU's counters have moved to `change`. */
FUNCTION int take_movement(struct memcg_key *key, struct change *change)
{
	uint32_t zero = 0;
	struct layout *layout = LOOKUP(layouts, &zero);
	struct memcg_key copy; /* Linux 6.1 takes no key from a caller's memory */
	struct seen *seen;
	int outcome;

	if (!key || !change || !layout)
		return STILL;
	copy = *key;
	if (!(seen = POOLED_LOOKUP(sightings, &copy))) {
		if ((outcome = add_seen(key)) != MOVED)
			return outcome;
		if (!(seen = POOLED_LOOKUP(sightings, &copy)))
			return NO_ROOM;
	}
	change->anon_pages += movement(&seen->anon_pages, seen->counters + layout->anon_at);
	change->shmem_pages += movement(&seen->shmem_pages, seen->counters + layout->shmem_at);
	change->lazy_pages += movement(&seen->lazy_pages, seen->counters + layout->lazy_at);
	return MOVED;
}

/* 64 CPUs from `key->cpu` on, leaving it at the next. */
FUNCTION int take_some_movements(struct memcg_key *key, struct change *change)
{
	int outcome = STILL;

	if (!key)
		return NO_CPU;
	LOOP for (int i = 0; i < 64 && outcome < NO_ROOM; i++, key->cpu++)
		outcome = take_movement(key, change);
	return outcome;
}

FUNCTION int take_all_movements(struct memcg_key *key, struct change *change)
{
	int outcome = STILL;

	if (!key)
		return NO_CPU;
	key->cpu = 0;
	LOOP for (int i = 0; i < 128 && outcome < NO_ROOM; i++)
		outcome = take_some_movements(key, change);
	return outcome;
}

/* The maps are full, so its watches can no longer be sure. */
FUNCTION int give_up(uint64_t memcg)
{
	struct chain owners = {};

	find_owners(&owners, memcg, WATCH_BATCHES);
	EACH_HANDLE(i, &owners) {
		struct watch *watch = watch_of(owners.handle[i]);

		if (watch)
			watch->crowded = 1;
	}
	return 0;
}

/* Whether this call made one. */
FUNCTION int add_tally(uint64_t memcg, uint64_t serial)
{
	struct memcg_key key = {memcg, serial, EVERY_CPU};
	struct tally fresh = {.state = TALLY_NEW};
	int error;

	/* Page counters also lie in other structures, and elsewhere in this one. */
	if (READ64(memcg, mem_cgroup, css.ss) != READ64(memcg_of(bpf_get_current_task()), mem_cgroup, css.ss))
		return 0;
	find_owners(&fresh.chain, memcg, WATCH_BATCHES);
	if (!fresh.chain.length && !is_proving(WATCH_BATCHES))
		return 0;
	fresh.chain.length = 0;
	error = POOLED_INSERT(tallies, &key, &fresh);
	if (error && error != ALREADY_THERE)
		give_up(memcg);
	return !error;
}

/* Find its watches again, and give the new ones what the memcg holds. */
FUNCTION int renew_chain(struct tally *tally, uint64_t memcg, uint32_t generation)
{
	struct change held = {};
	struct chain chain = {};

	if (!tally || __sync_val_compare_and_swap(&tally->state, TALLY_READY, TALLY_IN_HAND) != TALLY_READY)
		return 0;
	find_owners(&chain, memcg, WATCH_BATCHES);
	held.anon_pages = tally->anon_pages;
	held.shmem_pages = tally->shmem_pages;
	EACH_HANDLE(i, &chain)
		if (!chain_has(&tally->chain, chain.handle[i]))
			change_pages(chain.handle[i], &held);
	tally->chain = chain;
	tally->generation = generation;
	FRESH(tally->state) = TALLY_READY;
	return 0;
}

enum look_flag {
	LOOK_UNSEEN = 1, /* nothing ran when the counters last rose */
	LOOK_KNOWN = 2   /* only at a memcg that has a tally */
};

enum { STRANGER, STEADY, GROWING };

FUNCTION int look(uint64_t memcg, uint64_t serial, int64_t cpu, uint32_t flags)
{
	struct memcg_key key = {memcg, serial, EVERY_CPU};
	struct tally *tally = POOLED_LOOKUP(tallies, &key);
	struct watch *node = node_watch();
	struct change change = {};
	int is_first = 0;

	if (!tally && !(flags & LOOK_KNOWN)) {
		is_first = add_tally(memcg, serial);
		tally = POOLED_LOOKUP(tallies, &key);
	}
	if (!tally || !node)
		return STRANGER;
	if (!is_first && FRESH(tally->state) >= TALLY_NEW)
		return STEADY;
	if (!is_first && tally->generation != node->handle)
		renew_chain(tally, memcg, node->handle);
	/* The first sum is over all CPUs, since one CPU's counter alone can be anything. */
	key.cpu = cpu;
	if ((is_first || cpu == EVERY_CPU ? take_all_movements(&key, &change) : take_movement(&key, &change)) == NO_ROOM)
		give_up(memcg);
	if (is_first) {
		tally->anon_pages = change.anon_pages;
		tally->shmem_pages = change.shmem_pages;
		FRESH(tally->state) = TALLY_READY;
		renew_chain(tally, memcg, node->handle);
		return GROWING;
	}
	if (!change.anon_pages && !change.shmem_pages && !change.lazy_pages)
		return STEADY;
	if (flags & LOOK_UNSEEN && change.anon_pages + change.shmem_pages > CHARGE_BATCH_PAGES)
		change.unseen = !in_kernel_thread(); /* khugepaged's are seen at once, and it is on one CPU at a time */
	ADD_ANY(tally->anon_pages, change.anon_pages);
	ADD_ANY(tally->shmem_pages, change.shmem_pages);
	EACH_HANDLE(i, &tally->chain)
		change_pages(tally->chain.handle[i], &change);
	if (is_proving(WATCH_BATCHES))
		change_pages(PROOF, &change);
	return change.anon_pages + change.shmem_pages > CHARGE_BATCH_PAGES / 4 ? GROWING : STEADY;
}

INLINE int look_here(struct glance *glance, uint64_t memcg, uint32_t flags)
{
	uint64_t serial = READ64(memcg, mem_cgroup, css.serial_nr), generation;
	struct watch *node = node_watch();
	int found;

	if (!glance || !node)
		return STRANGER;
	generation = node->handle;
	if (glance->stranger == memcg && glance->stranger_serial == serial && glance->generation == generation)
		return STRANGER;
	found = look(memcg, serial, bpf_get_smp_processor_id(), flags);
	if (found == STRANGER && !node->prover) {
		glance->stranger = memcg;
		glance->stranger_serial = serial;
		glance->generation = generation;
	}
	return found;
}

INLINE struct glance *this_glance(void)
{
	uint32_t zero = 0;

	return LOOKUP(glances, &zero);
}

INLINE void look_at_own(uint32_t flags)
{
	look_here(this_glance(), memcg_of(bpf_get_current_task()), flags);
}

INLINE void pages_are_charged(uint64_t counter)
{
	struct glance *glance = this_glance();
	struct watch *node = node_watch();

	if (!glance || !node)
		return;
	if (!node->has_seen_a_charge)
		node->has_seen_a_charge = 1;
	glance->counter = counter;
	glance->freed_pages = 0;
	if (look_here(glance, counter - OFFSET(mem_cgroup, memory), LOOK_UNSEEN) == GROWING)
		glance->growing = 1;
}

INLINE int is_in_root_memcg(void)
{
	return !READ64(memcg_of(bpf_get_current_task()), mem_cgroup, css.parent);
}

/* This brings in the last batch of a spike. A loop of small maps is spared it. */
INLINE void pages_will_be_unmapped(void)
{
	struct glance *glance = this_glance();
	struct watch *node = node_watch();

	if (!glance || !node || !(glance->growing || (node->prover && is_in_root_memcg()))) /* which charges nothing */
		return;
	glance->growing = 0;
	look_here(glance, memcg_of(bpf_get_current_task()), LOOK_UNSEEN);
}

INLINE void pages_are_uncharged(uint64_t counter, uint64_t pages)
{
	struct glance *glance = this_glance();

	if (!glance || (glance->counter == counter && (glance->freed_pages += pages) <= CHARGE_BATCH_PAGES))
		return;
	glance->counter = counter;
	glance->freed_pages = 0;
	look_here(glance, counter - OFFSET(mem_cgroup, memory), 0);
}

/* It may have been stopped between unmapping pages and uncharging them, which it will do on another CPU. */
INLINE void task_migrates(uint64_t task)
{
	uint64_t memcg = memcg_of(task);

	look(memcg, READ64(memcg, mem_cgroup, css.serial_nr), READ32(task, task_struct, thread_info.cpu), LOOK_KNOWN);
}

/* What Python calls. */

/* Look at all the CPUs of the cgroup whose folder the caller has open. Its watch, if given, gets the kernel's peaks. */
INLINE void sweep(uint64_t fd, uint32_t handle)
{
	uint64_t memcg = memcg_at(fd);

	if (!memcg)
		return;
	look(memcg, READ64(memcg, mem_cgroup, css.serial_nr), EVERY_CPU, 0);
	take_watermarks(memcg, handle);
}

/* Copy this CPU's counters of the caller's memcg, among which Python finds the three by how they move. */
INLINE void copy_counters(void)
{
	uint32_t zero = 0;
	struct layout *layout = LOOKUP(layouts, &zero);
	uint64_t counters = counters_of(memcg_of(bpf_get_current_task()), bpf_get_smp_processor_id());
	uint64_t size = OFFSET(memcg_vmstats_percpu, state_prev);

	if (!layout || size > sizeof(layout->copy))
		return;
	layout->events_at = OFFSET(memcg_vmstats_percpu, events);
	bpf_probe_read_kernel(layout->copy, size, (void *)counters);
}

FUNCTION int is_watched(struct chain *chain)
{
	if (chain)
		EACH_HANDLE(i, chain)
			if (watch_of(chain->handle[i]))
				return 1;
	return 0;
}

static long condemn_tally(void *map, struct memcg_key *key, struct tally *tally, void *unused)
{
	if (__sync_val_compare_and_swap(&tally->state, TALLY_READY, TALLY_IN_HAND) == TALLY_READY)
		FRESH(tally->state) = is_watched(&tally->chain) ? TALLY_READY : TALLY_DEAD;
	return 0;
}

static long drop_seen(void *map, struct memcg_key *key, struct seen *seen, void *unused)
{
	struct memcg_key copy = {key->memcg, key->serial, EVERY_CPU};
	struct tally *tally = POOLED_LOOKUP(tallies, &copy);

	copy.cpu = key->cpu;
	if (!tally || tally->state == TALLY_DEAD)
		POOLED_DELETE(sightings, &copy);
	return 0;
}

static long drop_tally(void *map, struct memcg_key *key, struct tally *tally, void *unused)
{
	struct memcg_key copy = *key;

	if (tally->state == TALLY_DEAD)
		POOLED_DELETE(tallies, &copy);
	return 0;
}

/* Forget the memcgs that have no watch left. A tally outlasts its CPUs' entries, or a new one would take them for 0. */
INLINE void tidy(void)
{
	POOLED_EACH(tallies, condemn_tally);
	POOLED_EACH(sightings, drop_seen);
	POOLED_EACH(tallies, drop_tally);
}
