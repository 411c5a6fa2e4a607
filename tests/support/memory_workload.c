/* Uses of memory whose truth is known. Each caps its own size, and none outlives its alarm. The modes are in main.
 * Status 99 is a failed call or check, and 98 is `mapped` giving up because it thrashes. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1024L * 1024)
#define MOST_MIB 1100
#define LIFETIME_S 280
#define READ_WRITE (PROT_READ | PROT_WRITE)

typedef volatile uint8_t *bytes;

static long page;
static uint8_t block[64 * 1024];

static void abandon_mix(void);

static void need(int condition, const char *what)
{
	if (!condition) {
		perror(what);
		abandon_mix();
		_exit(99);
	}
}

static void check(int condition, const char *what)
{
	if (!condition)
		errno = EINVAL;
	need(condition, what);
}

static pid_t child(void)
{
	pid_t pid = fork();

	need(pid >= 0, "fork");
	if (!pid)
		alarm(LIFETIME_S);
	return pid;
}

static void reap_all(void)
{
	int status;

	while (wait(&status) > 0)
		check(!status, "a child failed");
}

static void sleep_ms(long ms)
{
	nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000}, NULL);
}

static double now_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

/* SplitMix64, so that a seed means the same with every C library. */
static long random_below(uint64_t *state, long end)
{
	uint64_t z = *state += 0x9e3779b97f4a7c15;

	z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
	z = (z ^ z >> 27) * 0x94d049bb133111eb;
	return (z ^ z >> 31) % end;
}

static void allow_huge_pages(int allowed)
{
	need(!prctl(PR_SET_THP_DISABLE, !allowed, 0, 0, 0), "prctl");
}

static void *map(long size, int flags)
{
	check(size > 0 && size <= MOST_MIB * MIB, "the size");
	void *memory = mmap(NULL, size, READ_WRITE, MAP_ANONYMOUS | flags, -1, 0);

	need(memory != MAP_FAILED, "mmap");
	return memory;
}

static void *fill(void *memory, long size, uint8_t value)
{
	for (long at = 0; at < size; at += page)
		((bytes)memory)[at] = value;
	return memory;
}

static void *touched(long size)
{
	return fill(map(size, MAP_PRIVATE), size, 1);
}

static void verify(bytes memory, long size, uint8_t value)
{
	for (long at = 0; at < size; at += page)
		check(memory[at] == value, "the data changed");
}

static void unmap(void *memory, long size)
{
	need(!munmap(memory, size), "munmap");
}

/* The number after `key` in a file, or after nothing if it is empty. */
static long number_in(const char *path, const char *key)
{
	int fd = open(path, O_RDONLY);
	long size = read(fd, block, sizeof(block) - 1);

	need(size > 0 && !close(fd), path);
	block[size] = 0;
	const char *found = strstr((char *)block, key);

	check(!!found, key);
	return atol(found + strlen(key));
}

/* The mix. Its processes act one at a time, and each action only adds pages or only frees them, so the model's count
 * after each one gives the exact peak. Most of the run stays under USUAL_MIB. The peak is a single climb above that,
 * ended by whichever kind of freeing the seed picks, so a tracker has one chance to see it. */

#define PROCESSES 6
#define SLOTS 6 /* of a process; slot 0 is its brk heap */
#define OBJECTS 6 /* of shared memory; the first FILES are in tmpfs */
#define FILES 3
#define SLOT_BYTES (24 * MIB)
#define SLOT_PAGES (SLOT_BYTES / 4096)
#define USUAL_MIB 100
#define ARENA ((uint8_t *)(16L << 30)) /* far from where the kernel puts stacks, so that nothing fills our holes */
#define HOLE 255 /* as a page's value: unmapped */

struct slot {
	long pages;
	int object; /* 0 if private */
	uint8_t value[SLOT_PAGES]; /* a private page's first byte, or HOLE */
	uint8_t sharers[SLOT_PAGES]; /* a bit for each process that maps this same private page */
};

struct object {
	long pages;
	int users; /* a bit for each process that maps it */
	uint8_t value[SLOT_PAGES]; /* 0 if absent */
};

static struct model {
	uint64_t random;
	long pages, peak, ceiling;
	enum { ANYTHING, GROW, SHRINK, LEAVE } order;
	sem_t done;
	struct {
		pid_t pid;
		int parent;
		sem_t turn;
		struct slot slots[SLOTS];
	} processes[PROCESSES];
	struct object objects[OBJECTS];
} *model;

static int me;
static uint8_t *heap;
static cpu_set_t allowed_cpus;
static char paths[FILES][PATH_MAX];

static void abandon_mix(void)
{
	for (int i = 0; model && i < FILES; i++)
		unlink(paths[i]);
	for (int i = PROCESSES - 1; model && i >= 0; i--)
		if (i != me && model->processes[i].pid > 0)
			kill(model->processes[i].pid, SIGKILL);
}

static void on_alarm(int number)
{
	abandon_mix();
	_exit(128 + number);
}

static long below(long end)
{
	return random_below(&model->random, end);
}

static void count(long pages)
{
	model->pages += pages;
	if (model->pages > model->peak)
		model->peak = model->pages;
}

static struct slot *slot_of(int process, int index)
{
	return &model->processes[process].slots[index];
}

static uint8_t *address(int index, long at)
{
	return (index ? ARENA + index * 2 * SLOT_BYTES : heap) + at * page;
}

static long some_size(void)
{
	return 1 + below(below(4) ? SLOT_BYTES / page : 200);
}

struct range {
	long from, to;
};

static struct range some_part(long pages)
{
	long from = below(2) ? 0 : below(pages);

	return (struct range){from, below(2) ? pages : from + 1 + below(pages - from)};
}

static int fits(struct range range)
{
	return model->pages + range.to - range.from <= model->ceiling;
}

/* The model's side of a process losing its private pages. */
static void forget(int process, int index, struct range range)
{
	struct slot *slot = slot_of(process, index);

	for (long at = range.from; at < range.to; at++) {
		int sharers = slot->sharers[at];

		count(-(sharers == 1 << process));
		for (int other = 0; sharers >> other; other++)
			if (sharers >> other & 1)
				slot_of(other, index)->sharers[at] &= ~(1 << process);
		slot->sharers[at] = 0;
		if (slot->value[at] != HOLE)
			slot->value[at] = 0;
	}
}

static void forget_shared(struct object *object, struct range range)
{
	for (long at = range.from; at < range.to; at++) {
		count(-!!object->value[at]);
		object->value[at] = 0;
	}
}

static void forget_slot(int process, int index)
{
	struct slot *slot = slot_of(process, index);
	struct object *object = &model->objects[slot->object];

	forget(process, index, (struct range){0, slot->pages});
	if (slot->object && !(object->users &= ~(1 << process)))
		forget_shared(object, (struct range){0, slot->pages});
	memset(slot, 0, sizeof(*slot));
}

static void hop(void)
{
	int nth = below(CPU_SETSIZE) % CPU_COUNT(&allowed_cpus), cpu = 0;
	cpu_set_t one;

	while (!CPU_ISSET(cpu, &allowed_cpus) || nth--)
		cpu++;
	CPU_ZERO(&one);
	CPU_SET(cpu, &one);
	need(!sched_setaffinity(0, sizeof(one), &one), "sched_setaffinity");
}

struct stroke {
	int index;
	struct range range;
	uint8_t value;
};

static void *write_pages(void *argument)
{
	struct stroke *stroke = argument;
	struct slot *slot = slot_of(me, stroke->index);
	uint8_t *known = slot->object ? model->objects[slot->object].value : slot->value;

	for (long at = stroke->range.from; at < stroke->range.to; at++)
		if (slot->value[at] != HOLE) {
			bytes memory = address(stroke->index, at);

			/* Written before it is read, or each new page would take two faults. */
			memory[1] = 1;
			check(memory[0] == known[at], "a page differs from the model");
			memory[0] = stroke->value;
		}
	return NULL;
}

static void touch_slot(int index)
{
	struct slot *slot = slot_of(me, index);
	struct range range = some_part(slot->pages);
	long threads = below(4) ? 1 : 2 + below(3), size = range.to - range.from;
	uint8_t value = 1 + below(HOLE - 1);
	struct stroke strokes[4];
	pthread_t ids[4];

	if (!fits(range))
		return;
	for (int i = 0; i < threads; i++) {
		struct range part = {range.from + size * i / threads, range.from + size * (i + 1) / threads};

		strokes[i] = (struct stroke){index, part, value};
		if (i) {
			check(!pthread_create(&ids[i], NULL, write_pages, &strokes[i]), "pthread_create");
			hop();
		}
	}
	write_pages(&strokes[0]);
	for (int i = 1; i < threads; i++)
		pthread_join(ids[i], NULL);
	for (long at = range.from; at < range.to; at++) {
		if (slot->value[at] == HOLE)
			continue;
		if (slot->object) {
			count(!model->objects[slot->object].value[at]);
			model->objects[slot->object].value[at] = value;
		} else {
			forget(me, index, (struct range){at, at + 1});
			count(1);
			slot->sharers[at] = 1 << me;
			slot->value[at] = value;
		}
	}
}

static void grow_slot(void)
{
	int index = below(SLOTS);
	struct slot *slot = slot_of(me, index);
	long pages = some_size();

	if (!index && pages > slot->pages) {
		need(!brk(address(0, slot->pages = pages)), "brk");
	} else if (!slot->pages) {
		int object = FILES + below(3 * (OBJECTS - FILES));

		if (object < OBJECTS && !model->objects[object].users)
			model->objects[slot->object = object].users = 1 << me;
		int flags = MAP_ANONYMOUS | MAP_FIXED_NOREPLACE | (slot->object ? MAP_SHARED : MAP_PRIVATE);

		need(mmap(address(index, 0), pages * page, READ_WRITE, flags, -1, 0) == address(index, 0), "mmap");
		slot->pages = pages;
	}
	touch_slot(index);
}

static void shrink_slot(void)
{
	int index = below(SLOTS), how = below(3);
	struct slot *slot = slot_of(me, index);

	if (!slot->pages)
		return;
	struct range range = some_part(slot->pages);
	long size = (range.to - range.from) * page;

	if (!how) { /* Holes give ENOMEM, but the rest is done. Shared pages stay in their object. */
		need(!madvise(address(index, range.from), size, MADV_DONTNEED) || errno == ENOMEM, "madvise");
		forget(me, index, range);
	} else if (!index) {
		need(!brk(address(0, range.from)), "brk");
		forget(me, index, (struct range){range.from, slot->pages});
		slot->pages = range.from;
	} else {
		if (how == 1)
			range = (struct range){0, slot->pages};
		unmap(address(index, range.from), (range.to - range.from) * page);
		forget(me, index, range);
		memset(slot->value + range.from, HOLE, range.to - range.from);
		for (long at = 0; at < slot->pages; at++)
			if (slot->value[at] != HOLE)
				return;
		forget_slot(me, index);
	}
}

static void grow_file(void)
{
	int index = below(FILES), fd;
	struct object *file = &model->objects[index];
	struct range range = some_part(some_size());
	long size = (range.to - range.from) * page;

	if (!fits(range))
		return;
	need((fd = open(paths[index], O_RDWR | O_CREAT, 0600)) >= 0, paths[index]);
	if (range.to > file->pages)
		need(!ftruncate(fd, (file->pages = range.to) * page), "ftruncate");
	if (below(2)) {
		void *memory = mmap(NULL, size, READ_WRITE, MAP_SHARED, fd, range.from * page);

		need(memory != MAP_FAILED, "mmap");
		unmap(fill(memory, size, 1), size);
	} else {
		for (long at = 0, piece; at < size; at += piece) {
			piece = size - at < (long)sizeof(block) ? size - at : (long)sizeof(block);
			need(pwrite(fd, block, piece, range.from * page + at) == piece, "pwrite");
		}
	}
	long present = 0;
	struct stat status;

	for (long at = range.from; at < range.to; at++) {
		count(!file->value[at]);
		file->value[at] = 1;
	}
	for (long at = 0; at < file->pages; at++)
		present += file->value[at];
	need(!fstat(fd, &status) && !close(fd), "fstat");
	check(status.st_blocks * 512 == present * page, "a file differs from the model; has this tmpfs huge pages?");
}

static void shrink_file(void)
{
	int index = below(FILES);
	struct object *file = &model->objects[index];

	if (!file->pages)
		return;
	long kept = below(2) ? below(file->pages) : 0;

	need(!(kept ? truncate(paths[index], kept * page) : unlink(paths[index])), paths[index]);
	forget_shared(file, (struct range){kept, file->pages});
	file->pages = kept;
}

static void serve(void);

static void add_process(void)
{
	int new = below(PROCESSES);

	if (model->processes[new].pid)
		return;
	for (int index = 0; index < SLOTS; index++) {
		struct slot *slot = slot_of(me, index);

		*slot_of(new, index) = *slot;
		if (slot->object)
			model->objects[slot->object].users |= 1 << new;
		for (long at = 0; at < slot->pages; at++)
			for (int other = 0, sharers = slot->sharers[at] | !!slot->sharers[at] << new; sharers >> other; other++)
				if (sharers >> other & 1)
					slot_of(other, index)->sharers[at] = sharers;
	}
	pid_t pid = child();

	if (!pid) {
		me = new;
		serve();
	}
	model->processes[new].pid = pid;
	model->processes[new].parent = me;
}

/* Its memory has gone by the time that it can be reaped. The first process inherits its children. */
static void end_process(int which)
{
	pid_t pid = model->processes[which].pid;
	int killed = !below(4), status;

	model->order = LEAVE;
	need(!(killed ? kill(pid, SIGKILL) : sem_post(&model->processes[which].turn)), "ending a child");
	need(waitpid(pid, &status, 0) == pid, "waitpid");
	model->processes[which].pid = 0;
	check(status == (killed ? SIGKILL : 0), "a child failed");
	sem_init(&model->processes[which].turn, 1, 0);
	for (int index = 0; index < SLOTS; index++)
		forget_slot(which, index);
	for (int other = 0; other < PROCESSES; other++)
		if (model->processes[other].parent == which)
			model->processes[other].parent = 0;
}

static void end_some_child(void)
{
	for (int i = 0, first = below(PROCESSES); i < PROCESSES; i++) {
		int which = (first + i) % PROCESSES;

		if (which && model->processes[which].pid && model->processes[which].parent == me)
			return end_process(which);
	}
}

static void *in_thread(void *action)
{
	hop();
	((void (*)(void))action)();
	return NULL;
}

static void act(void)
{
	static void (*const growing[])(void) = {grow_slot, grow_slot, grow_slot, grow_slot, grow_file, add_process};
	static void (*const shrinking[])(void) = {shrink_slot, shrink_slot, shrink_slot, shrink_file, end_some_child};
	int grows = model->order == ANYTHING ? below(2) : model->order == GROW;
	void (*action)(void) = grows ? growing[below(6)] : shrinking[below(5)];
	pthread_t thread;

	if (below(2))
		hop();
	if (action == add_process || below(5))
		action();
	else
		check(!pthread_create(&thread, NULL, in_thread, action) && !pthread_join(thread, NULL), "a thread");
}

static void await(sem_t *semaphore)
{
	while (sem_wait(semaphore))
		need(errno == EINTR, "sem_wait");
}

static void serve(void)
{
	for (;;) {
		await(&model->processes[me].turn);
		if (model->order == LEAVE)
			_exit(0);
		act();
		sem_post(&model->done);
	}
}

static void step(int order)
{
	int actor;

	do
		actor = below(PROCESSES);
	while (!model->processes[actor].pid);
	model->order = order;
	if (!actor)
		return act();
	sem_post(&model->processes[actor].turn);
	await(&model->done);
}

static void mix(long seed, long steps, const char *folder)
{
	struct statfs mount;

	check(steps >= 2 && steps <= 100000, "the steps");
	need(!statfs(folder, &mount), folder);
	check(mount.f_type == TMPFS_MAGIC, "the folder is not in tmpfs");
	for (int i = 0; i < FILES; i++)
		snprintf(paths[i], PATH_MAX, "%s/mix-%d-%d", folder, getpid(), i);
	need(!sched_getaffinity(0, sizeof(allowed_cpus), &allowed_cpus), "sched_getaffinity");
	need(!prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl");
	mallopt(M_MMAP_THRESHOLD, 0); /* the break is ours */
	heap = (uint8_t *)(((uintptr_t)sbrk(0) + page - 1) & -page);
	model = fill(map(sizeof(*model), MAP_SHARED), sizeof(*model), 0);
	count((sizeof(*model) + page - 1) / page);
	long own_pages = model->pages;

	model->random = seed;
	model->processes[0].pid = getpid();
	signal(SIGALRM, on_alarm);
	sem_init(&model->done, 1, 0);
	for (int i = 0; i < PROCESSES; i++)
		sem_init(&model->processes[i].turn, 1, 0);

	long climb_at = steps / 2 + below(steps / 2), summit = (120 + below(55)) * MIB / page;

	for (long i = 0; i < steps; i++) {
		if (i == climb_at) {
			model->ceiling = summit + SLOT_BYTES / page;
			for (int tries = 0; model->pages < summit && tries < 5000; tries++)
				step(GROW);
			for (long top = model->pages; model->pages == top;)
				step(SHRINK);
		}
		model->ceiling = USUAL_MIB * MIB / page;
		step(model->pages > model->ceiling * 7 / 8 ? SHRINK : ANYTHING);
	}

	for (int round = 0; round < PROCESSES; round++)
		end_some_child();
	for (int i = 0; i < FILES; i++) {
		need(!model->objects[i].pages || !unlink(paths[i]), paths[i]);
		forget_shared(&model->objects[i], (struct range){0, model->objects[i].pages});
	}
	for (int index = 0; index < SLOTS; index++)
		forget_slot(0, index);
	check(model->pages == own_pages, "the model lost count");
	printf("peak_bytes=%ld\n", model->peak * page);
}

/* The other modes. */

static uint8_t *freed_lazily(long size, long blocks)
{
	check(blocks > 0 && blocks <= MOST_MIB, "the blocks");
	uint8_t *memory = map(size * blocks, MAP_PRIVATE);

	for (long i = 0; i < blocks; i++)
		need(!madvise(fill(memory + i * size, size, 1), size, MADV_FREE), "madvise");
	sleep_ms(300);
	return memory;
}

static void read_mapped(const char *path, long rounds)
{
	int fd = open(path, O_RDONLY);
	struct stat status;
	struct rusage usage = {0};
	uint64_t random = 1;

	need(fd >= 0 && !fstat(fd, &status), path);
	check(status.st_size >= page && status.st_size <= MOST_MIB * MIB, "the size");
	long pages = status.st_size / page;
	bytes file = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, fd, 0);
	uint32_t *order = map(pages * sizeof(*order), MAP_PRIVATE);
	int thrashes = 0;

	need(file != MAP_FAILED, "mmap");
	for (long i = 0; i < pages; i++)
		order[i] = i;
	for (long round = 0; round < rounds && !thrashes; round++)
		for (long i = 0; i < pages && !thrashes; i++) {
			long other = i + random_below(&random, pages - i), at = order[other];

			order[other] = order[i];
			order[i] = at;
			block[0] += file[at * page];
			if (i % 64 == 0 && !getrusage(RUSAGE_SELF, &usage))
				thrashes = usage.ru_inblock * 512 > 3 * status.st_size;
		}
	unmap((void *)file, status.st_size);
	getrusage(RUSAGE_SELF, &usage);
	printf("major_faults=%ld\nread_bytes=%ld\n", usage.ru_majflt, usage.ru_inblock * 512);
	exit(thrashes ? 98 : 0);
}

static pthread_barrier_t *together;
static long member_bytes, member_ms;

static void *member(void *unused)
{
	pthread_barrier_wait(together);
	void *memory = touched(member_bytes);

	pthread_barrier_wait(together);
	if (member_ms)
		sleep_ms(member_ms);
	unmap(memory, member_bytes);
	return unused;
}

/* Processes or threads that all hold their memory at one instant. */
static void team(long members, long mib, long hold_ms, int threads)
{
	pthread_barrierattr_t shared;
	pthread_t ids[256];

	check(members > 0 && members <= 256 && members * mib <= MOST_MIB, "the size");
	member_bytes = mib * MIB;
	member_ms = hold_ms;
	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(together = map(page, MAP_SHARED), &shared, members);
	for (int i = 0; i < members; i++)
		if (threads) {
			check(!pthread_create(&ids[i], NULL, member, NULL), "pthread_create");
		} else if (!child()) {
			prctl(PR_SET_PDEATHSIG, SIGKILL); /* or the rest would wait for one that a limit has killed */
			prctl(PR_SET_NAME, members > 1 ? "worker" : "loner");
			member(NULL);
			_exit(0);
		}
	for (int i = 0; threads && i < members; i++)
		pthread_join(ids[i], NULL);
	reap_all();
}

static long huge_page_bytes(void)
{
	return number_in("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size", "");
}

static long transparent_bytes(void)
{
	return number_in("/proc/self/smaps_rollup", "AnonHugePages:") * 1024;
}

static uint8_t *aligned(long size)
{
	long huge = huge_page_bytes();

	check(size > 0 && size % huge == 0, "the size is not whole huge pages");
	return (uint8_t *)(((uintptr_t)map(size + huge, MAP_PRIVATE) + huge - 1) & -huge);
}

static void want_huge_pages(void *memory, long size)
{
	allow_huge_pages(1);
	need(!madvise(memory, size, MADV_HUGEPAGE), "madvise");
}

int main(int argc, char **argv)
{
	long a = argc > 2 ? atol(argv[2]) : 0, b = argc > 3 ? atol(argv[3]) : 0, c = argc > 4 ? atol(argv[4]) : 0;

	check(argc > 1, "usage");
	alarm(LIFETIME_S);
	page = getpagesize();
	allow_huge_pages(0);
#define IS(name, arguments) (!strcmp(argv[1], name) && argc >= 2 + arguments)
	if (IS("mix", 3)) { /* SEED STEPS FOLDER: prints the most anonymous and shared memory that it held */
		mix(a, b, argv[4]);
	} else if (IS("lazy", 2)) { /* MIB BLOCKS: each is touched and freed lazily, so it needs only one */
		freed_lazily(a * MIB, b);
	} else if (IS("lazy-reused", 3)) { /* MIB BLOCKS HOLD_MS: the same, and then it needs them all */
		uint8_t *memory = fill(freed_lazily(a * MIB, b), a * MIB * b, 2);

		sleep_ms(c);
		verify(memory, a * MIB * b, 2);
	} else if (IS("mapped", 2)) { /* PATH ROUNDS: every page in random order; gives up once it has read it thrice */
		read_mapped(argv[2], b);
	} else if (IS("stream", 2)) { /* PATH ROUNDS: with read */
		int fd = open(argv[2], O_RDONLY);
		long size;

		while (b-- > 0) {
			need(!lseek(fd, 0, SEEK_SET), argv[2]);
			while ((size = read(fd, block, sizeof(block))))
				need(size > 0, "read");
		}
	} else if (IS("write", 2)) { /* PATH MIB: left behind, and never mapped */
		int fd = open(argv[2], O_WRONLY | O_CREAT | O_TRUNC, 0644);

		check(b <= MOST_MIB, "the size");
		for (long left = b * MIB; left > 0; left -= sizeof(block))
			need(write(fd, block, sizeof(block)) == sizeof(block), argv[2]);
	} else if (IS("keep", 2)) { /* MIB HOLD_MS: still mapped at its exit */
		touched(a * MIB);
		sleep_ms(b);
	} else if (IS("pool", 2)) { /* WORKERS MIB [HOLD_MS]: that much each */
		team(a, b, c, 0);
	} else if (IS("threads", 2)) { /* COUNT MIB [HOLD_MS]: that much each */
		team(a, b, c, 1);
	} else if (IS("phases", 0)) { /* [HOLD_MS]: "loner" holds 300 MiB and exits, then four "worker" hold 150 each */
		team(1, 300, argc > 2 ? a : 500, 0);
		team(4, 150, argc > 2 ? a : 500, 0);
	} else if (IS("huge", 1)) { /* MIB [ORDINARY_MIB [HOLD_MS]]: from the hugetlb pool */
		void *memory = fill(map(a * MIB, MAP_PRIVATE | MAP_HUGETLB), a * MIB, 1);

		if (b)
			touched(b * MIB);
		sleep_ms(c);
		unmap(memory, a * MIB);
	} else if (IS("thp", 1)) { /* MIB [HOLD_MS]: fails unless most of it is in transparent huge pages */
		uint8_t *memory = aligned(a * MIB);

		want_huge_pages(memory, a * MIB);
		fill(memory, a * MIB, 1);
		check(transparent_bytes() >= a * MIB / 2, "too few huge pages");
		sleep_ms(b);
		unmap(memory, a * MIB);
	} else if (IS("collapse", 1)) { /* MIB [HOLD_MS]: one small page in each huge one; khugepaged has 60 s to fill them */
		uint8_t *memory = aligned(a * MIB);

		for (long at = 0, huge = huge_page_bytes(); at < a * MIB; at += huge)
			((bytes)memory)[at] = 1;
		want_huge_pages(memory, a * MIB);
		for (double end = now_s() + 60; transparent_bytes() < a * MIB; sleep_ms(50))
			check(now_s() < end, "khugepaged did not come; shorten its scan_sleep_millisecs");
		sleep_ms(b);
		unmap(memory, a * MIB);
	} else if (IS("sleepy", 3)) { /* IDLE_MS MIB HOLD_MS */
		sleep_ms(a);
		void *memory = touched(b * MIB);

		sleep_ms(c);
		unmap(memory, b * MIB);
		sleep_ms(300);
	} else if (IS("forks", 2)) { /* MIB CHILDREN: which touch nothing, and cost only their page tables */
		check(b <= 300, "too many");
		touched(a * MIB);
		int ends[2];

		need(!pipe(ends), "pipe");
		for (long i = 0; i < b; i++)
			if (!child()) {
				close(ends[1]);
				_exit(read(ends[0], block, 1));
			}
		close(ends[1]);
		reap_all();
	} else if (IS("punched", 1)) { /* MIB: huge pages, each unmapped but for one small page; then it holds */
		uint8_t *memory = aligned(a * MIB);

		want_huge_pages(memory, a * MIB);
		fill(memory, a * MIB, 1);
		for (long at = 0; at < a * MIB; at += 2 * MIB)
			unmap(memory + at + page, 2 * MIB - page);
		need(write(1, "ready\n", 6) == 6 && read(0, block, 1) >= 0, "hold");
	} else if (IS("smallmaps", 1)) { /* COUNT: of four pages each */
		double start = now_s();

		for (long i = 0; i < a; i++)
			unmap(touched(4 * page), 4 * page);
		printf("elapsed_s=%.6f\n", now_s() - start);
	} else {
		check(0, "no such workload, or too few arguments");
	}
	return 0;
}
