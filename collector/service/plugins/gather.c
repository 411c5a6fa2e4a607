// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * jobacct_gather/jobacct: the stock cgroup plugin, with the node service's figures written over its own.
 *
 * The stock plugin gets every call but the polls. It gets the first poll, at which it learns the tasks, any poll that
 * the service cannot answer in full, and all of them where the site needs something that only it does.
 * Slurm calls `add_task` and `poll_data` under one lock.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "announce.h"
#include "polls.h"

#define SSTAT_CACHE_US 250000 /* 22.05 polls once for each task */

EXPORT const char plugin_name[] = "jobacct's accounting gather plugin";
EXPORT const char plugin_type[] = "jobacct_gather/jobacct";

struct task_id {
	uint32_t rank, node_id;
};

static enum { LAUNCHING, SERVED, STOCK_ONLY } state;

/* Without the SPANK plugin, it falls to us to announce the step. */
static struct announcement step;
static uint32_t node_id;
static uid_t owner;

/* slurmstepd forks the tasks with their owner's effective uid. */
static void notice_owner(void)
{
	if (geteuid())
		owner = geteuid();
}

static void describe(struct request *request, bool with_arguments __attribute__((unused)))
{
	char title[64] = "";
	unsigned job;

	/* A cgroup that is named by SLUID does not tell the job's number. */
	if (read_file("/proc/self/cmdline", title, sizeof(title) - 1) > 0 && sscanf(title, "slurmstepd: [%9u.", &job) == 1)
		FIELD(request, "job=%u", job);
	FIELD(request, "uid=%u", (unsigned)owner);
	FIELD(request, "node_id=%u", node_id);
}

EXPORT int init(void)
{
	if (!load_stock()) {
		slurm_error("jobacct: cannot load jobacct_gather/cgroup; PluginDir must also list Slurm's own folder");
		return SLURM_ERROR;
	}
	configure();
	shared.gather_reads_energy = energy_is_ours();
	step.describe = describe;
	pthread_atfork(notice_owner, NULL, NULL);
	return SLURM_SUCCESS;
}

/* By now Slurm has killed what the tasks left running. */
EXPORT int fini(void)
{
	if (step.start_us)
		announce_end(&step);
	step.start_us = 0;
	unload_stock();
	return SLURM_SUCCESS;
}

EXPORT int jobacct_gather_p_add_task(pid_t pid, struct task_id *id)
{
	int result = stock.add_task(pid, id);

	if (state != LAUNCHING || !find_step() || is_extern_step())
		return result;
	add_task(pid, id->rank);
	node_id = id->node_id;
	if (step.count < MOST_TASKS) {
		step.tasks[step.count].rank = id->rank;
		step.tasks[step.count].pid = pid;
		step.tasks[step.count++].status = -1;
	}
	return result;
}

/* Whether we can read and write Slurm's records here. */
static bool begin(const struct poll *poll, int file)
{
	void *walk = slurm_list_iterator_create(poll->list), *first = slurm_list_next(walk);
	struct record record;

	slurm_list_iterator_destroy(walk);
	if (!shared.has_spank && step.count)
		announce_start(&step);
	if (!find_step() || !load_record(file, first, &record))
		return false;
	drop_record(&record);
	return is_extern_step() || match_tasks(poll, file);
}

static void poll_service(const struct poll *poll, int file)
{
	static long long sstat_us;

	if (!poll->profile && sstat_us && microseconds(CLOCK_MONOTONIC) - sstat_us < SSTAT_CACHE_US)
		return;
	(is_extern_step() ? poll_extern_step : poll_tasks)(poll, file, needs_stock_poll());
	sstat_us = poll->profile ? 0 : microseconds(CLOCK_MONOTONIC);
}

EXPORT void jobacct_gather_p_poll_data(void *list, uint64_t container, bool profile)
{
	struct poll poll = {list, container, profile};
	int file = state == STOCK_ONLY ? -1 : open_frame_file();

	if (state == SERVED && file >= 0)
		poll_service(&poll, file);
	else
		poll_stock(&poll);
	/* A timer may poll before the last task has been added. The launcher's first poll comes after that. */
	if (state == LAUNCHING && in_foreground() && slurm_list_count(list)) {
		state = file >= 0 && begin(&poll, file) ? SERVED : STOCK_ONLY;
		shared.gather_reads_energy &= state == SERVED;
		if (state == STOCK_ONLY)
			slurm_info("jobacct: this step gets jobacct_gather/cgroup's figures, since %s",
				   shared.cgroup_id ? "its records cannot be read" : "it is not in a cgroup v2 of its own");
	}
	if (file >= 0)
		close(file);
}

EXPORT int jobacct_gather_p_endpoll(void)
{
	state = STOCK_ONLY;
	forget_tasks();
	return stock.endpoll();
}

/* The job's memory as its limit counts it, which --mem-update acts on. */
EXPORT void jobacct_gather_p_stat_job(void *record)
{
	if (stock.stat_job)
		stock.stat_job(record);
}
