// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Slurm polls with all the remaining records whenever it reaps a task, and does not say which. We ask about, and
 * write, only the tasks that have newly exited, so that each costs the same however many there are. A record is final
 * once Slurm has taken it off its list.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "cpu_times.h"
#include "polls.h"

struct task {
	pid_t pid;
	uint32_t rank;
	int pidfd;
	void *record;		/* NULL once Slurm has taken it */
	bool exited, reaped;
	bool asked, answered;	/* in this poll; when it was last asked */
	bool has_last_reading;	/* one that the reaper took after its exit */
	struct reading reading;
	struct times reaped_times;
	struct bill bill;
};

static struct task *tasks;
static size_t count, room, listed;
static bool short_of_memory;
static int exits = -1;			/* an epoll set of the tasks' pidfds */
static struct times used, shown;	/* by the tasks that have gone: the truth, and what Slurm has */
static bool shown_is_known = true;

/* The stock plugin needs no descriptor for a task, so ours leave Slurm at least half of its own. */
static int watch_exit(pid_t pid, size_t index)
{
	struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data.u64 = index};
	struct rlimit most;
	int fd = -1;

#ifdef SYS_pidfd_open
	if (exits >= 0 || (exits = epoll_create1(EPOLL_CLOEXEC)) >= 0)
		fd = syscall(SYS_pidfd_open, pid, 0);
#endif
	if (fd < 0 || (!getrlimit(RLIMIT_NOFILE, &most) && (rlim_t)fd < most.rlim_cur / 2 &&
		       !epoll_ctl(exits, EPOLL_CTL_ADD, fd, &event)))
		return fd;
	close(fd);
	return -1;
}

void add_task(pid_t pid, uint32_t rank)
{
	if (count == room) {
		struct task *more = realloc(tasks, (2 * room + 1) * sizeof(*tasks));

		if (!more) {
			short_of_memory = true;
			return;
		}
		tasks = more;
		room = 2 * room + 1;
	}
	tasks[count] = (struct task){.pid = pid, .rank = rank, .pidfd = watch_exit(pid, count)};
	memset(&tasks[count++].reading, 0xff, sizeof(struct reading));
}

bool match_tasks(const struct poll *poll, int file)
{
	void *walk = slurm_list_iterator_create(poll->list);
	bool matches = !short_of_memory && (size_t)slurm_list_count(poll->list) == count;
	struct record record;

	for (size_t i = count; matches && i--;) {
		matches = load_record(file, tasks[i].record = slurm_list_next(walk), &record) &&
			  get_rank(&record) == tasks[i].rank;
		drop_record(&record);
	}
	slurm_list_iterator_destroy(walk);
	reaped_times();
	return matches;
}

static void close_pidfd(struct task *task)
{
	if (task->pidfd >= 0)
		close(task->pidfd);
	task->pidfd = -1;
}

void forget_tasks(void)
{
	for (size_t i = 0; i < count; i++)
		close_pidfd(&tasks[i]);
	if (exits >= 0)
		close(exits);
	free(tasks);
	tasks = NULL;
	count = room = 0;
	exits = -1;
}

static struct times times_of(const struct reading *reading)
{
	return (struct times){reading->of[USER_US], reading->of[SYSTEM_US]};
}

static bool has_times(const struct task *task)
{
	return task->answered && task->reading.of[USER_US] != UNKNOWN;
}

static void add_times(struct times *sum, struct times more)
{
	sum->user_us += more.user_us;
	sum->system_us += more.system_us;
}

/* The list keeps its order, and only shrinks. */
static void notice_removals(const struct poll *poll)
{
	void *walk = slurm_list_iterator_create(poll->list), *next = slurm_list_next(walk);

	listed = 0;
	for (struct task *task = tasks + count; task-- > tasks;) {
		task->asked = false;
		if (task->record && task->record == next) {
			next = slurm_list_next(walk);
			listed++;
		} else if (task->record) {
			task->record = NULL;
			if (task->bill.known && has_times(task)) {
				add_times(&used, times_of(&task->reading));
				add_times(&shown, task->bill.shown);
			} else {
				shown_is_known = false;
			}
		}
	}
	slurm_list_iterator_destroy(walk);
}

/*
 * wait3 takes the eldest zombie, so the search for the reaped task ends at the next. With --wait-for-children, Slurm
 * reaps many between two polls, and then their times cannot be told apart.
 */
static void notice_exits(void)
{
	struct times times = reaped_times();
	struct epoll_event events[64];
	struct task *first = NULL;
	int ready;

	while ((ready = epoll_wait(exits, events, 64, 0)) > 0)
		while (ready--) {
			tasks[events[ready].data.u64].exited = true;
			close_pidfd(&tasks[events[ready].data.u64]);
		}
	for (struct task *task = tasks; task < tasks + count; task++) {
		if (!task->record || task->reaped || task->pidfd >= 0)
			continue;
		if (!kill(task->pid, 0) || errno != ESRCH) {
			if (first)
				return;
			continue;
		}
		task->exited = task->reaped = true;
		task->reaped_times = times;
		if (first)
			first->reaped_times = task->reaped_times = (struct times){.user_us = INT64_MAX};
		else
			first = task;
	}
}

/* An exited task's figures change only while it has orphans, and are needed only once it has been reaped. */
static bool needs_last_reading(const struct task *task)
{
	return task->exited &&
	       (!task->has_last_reading || (task->reaped && (!task->answered || task->reading.of[PROCESSES])));
}

static bool is_complete(const struct task *task)
{
	return task->answered && task->reading.of[COMPLETE] == 1;
}

/* Asks about the tasks that are marked, a page at a time. Returns whether `step` was filled. */
static bool ask(long age_ms, struct reading *step)
{
	struct reading readings[MOST_ASKED];
	struct task *page[MOST_ASKED], *task = tasks;
	pid_t pids[MOST_ASKED];
	bool answering = true;

	for (size_t size = MOST_ASKED; size == MOST_ASKED;) {
		for (size = 0; size < MOST_ASKED && task < tasks + count; task++)
			if (task->asked) {
				page[size] = task;
				pids[size++] = task->pid;
			}
		answering = answering && (!size || read_step(age_ms, step, pids, size, readings));
		for (size_t i = 0; i < size; i++) {
			if ((page[i]->answered = answering))
				page[i]->reading = readings[i];
			else /* what it had used is still a lower bound */
				page[i]->reading.of[COMPLETE] = 0;
			page[i]->has_last_reading = page[i]->exited && in_foreground();
		}
		age_ms = age_ms == ONLY_TASKS ? age_ms : 30000; /* the same reading serves the other pages */
	}
	return answering && age_ms != ONLY_TASKS;
}

/* The last task also takes what the others' orphans used after they had gone. */
static struct times times_for(struct task *task, const struct reading *step)
{
	struct times own = times_of(&task->reading), all = used;

	if (!task->reaped)
		return own;
	add_times(&all, own);
	if (listed == 1 && step && shown_is_known && step->of[USER_US] != UNKNOWN)
		all = times_of(step);
	task->bill = make_bill(task->reaped_times, own, all.user_us - shown.user_us, all.system_us - shown.system_us);
	return task->bill.for_record;
}

/* `step` is NULL if it was not read. `has_energy` marks the one record that stands for the node. */
static void write_task(int file, struct task *task, const struct reading *step, bool has_energy)
{
	struct record record;
	struct energy energy;

	if (!load_record(file, task->record, &record))
		return;
	put_usage(&record, &task->reading, live_level());
	put_gpu_tres(&record, &task->reading, task->reaped);
	if (has_times(task))
		set_times(&record, times_for(task, step));
	if (energy_is_ours() && has_energy && energy_of(step, &energy))
		put_energy(&record, &energy);
	else if (energy_is_ours())
		clear_energy(&record, has_energy);
	store_record(file, &record);
}

void poll_tasks(const struct poll *poll, int file, bool with_stock)
{
	bool reaping = in_foreground() && poll->profile, whole, asking = false, has_energy;
	struct reading reading, *step = NULL;

	notice_removals(poll);
	if (reaping)
		notice_exits();
	has_energy = whole = !reaping || listed == 1;
	for (struct task *task = tasks; task < tasks + count; task++)
		asking |= task->asked = task->record && (whole || needs_last_reading(task));
	if (asking && ask(whole ? max_age_ms(poll) : ONLY_TASKS, &reading))
		step = &reading;

	shared.energy = (struct energy){0};
	/* Mean watts are not in a frame. The stock poll gets them from our energy plugin, and now has little to scan. */
	if (reaping && whole && energy_is_ours() && energy_of(step, &shared.energy))
		with_stock = true;
	for (struct task *task = tasks; task < tasks + count; task++) {
		with_stock |= task->asked && (!is_complete(task) || lacks_gpu_tres(&task->reading));
		if (task->asked && task->reaped && !is_complete(task))
			tell_of_fallback(task->answered);
	}
	if ((with_stock &= asking))
		poll_stock(poll);

	for (struct task *task = tasks + count; task-- > tasks;)
		if (task->record && (task->asked || task->reaped || (with_stock && task->exited && task->answered))) {
			write_task(file, task, step, has_energy);
			has_energy = false;
		}
}
