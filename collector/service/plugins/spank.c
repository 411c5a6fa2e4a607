// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The SPANK plugin: tells the node service whose step is about to run, and how its tasks ended.
 *
 * Slurm holds every task before exec until the last task_post_fork has returned, and keeps the step's cgroups until
 * exit has. So a start and an end are enough, however many tasks it has. Every hook returns 0.
 *
 * With SlurmdParameters=contain_spank, the task hooks run in clones that share our memory and have other pids.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "announce.h"

#pragma GCC visibility push(default)
SPANK_PLUGIN(jobacct, 1)
#pragma GCC visibility pop

#define MOST_ARGV_BYTES 8192
#define ENFORCES_ASSOCIATIONS 1 /* a bit of accounting_storage_enforce */

static struct announcement step;
static spank_t spank; /* valid during a hook */
static pid_t stepd;
static uint32_t forks;

static void add_variable(struct request *request, const char *key, const char *variable)
{
	char value[1024];

	if (!spank_getenv(spank, variable, value, sizeof(value)))
		FIELD(request, "%s=%s", key, value);
}

/*
 * An srun step's environment is the user's. In the batch step's, Slurm overwrites what the job has, and only where
 * associations are enforced does every job have an account and a QOS.
 */
static void describe_batch_job(struct request *request, const slurm_conf_t *conf)
{
	uint32_t array_job = 0, array_task = NO_VAL;

	add_variable(request, "name", "SLURM_JOB_NAME");
	add_variable(request, "partition", "SLURM_JOB_PARTITION");
	add_variable(request, "nodes", "SLURM_JOB_NUM_NODES");
	if (conf && conf->accounting_storage_enforce & ENFORCES_ASSOCIATIONS) {
		add_variable(request, "account", "SLURM_JOB_ACCOUNT");
		add_variable(request, "qos", "SLURM_JOB_QOS");
	}
	spank_get_item(spank, S_JOB_ARRAY_ID, &array_job);
	spank_get_item(spank, S_JOB_ARRAY_TASK_ID, &array_task);
	if (array_job && array_job != NO_VAL && array_task != NO_VAL) {
		FIELD(request, "array_job=%u", array_job);
		FIELD(request, "array_task=%u", array_task);
	}
}

/* Before any hook runs, Slurm sets or removes the variable for this kind of step. The other kind's may be the user's. */
static void describe_gpus(struct request *request, uint32_t step_id)
{
	bool has_the_jobs = step_id == SLURM_BATCH_SCRIPT || step_id == SLURM_INTERACTIVE_STEP;
	char value[4096];
	spank_err_t error = spank_getenv(spank, has_the_jobs ? "SLURM_JOB_GPUS" : "SLURM_STEP_GPUS", value, sizeof(value));

	if (step_id == SLURM_EXTERN_CONT || (error && error != ESPANK_ENV_NOEXIST))
		return;
	FIELD(request, "gpus=%s", error ? "" : value);
	if (!error && !spank_getenv(spank, "CUDA_VISIBLE_DEVICES", value, sizeof(value)))
		FIELD(request, "visible_gpus=%s", value);
}

static void describe(struct request *request, bool with_arguments)
{
	const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
	uint32_t job = 0, step_id = 0, node_id = 0, nodes = 0;
	uint64_t mem_mib = 0;
	uint16_t cpus = 0;
	uid_t uid = 0;
	int argc = 0;
	char **argv = NULL;
	size_t room = MOST_ARGV_BYTES;

	if (!spank_get_item(spank, S_JOB_ID, &job))
		FIELD(request, "job=%u", job);
	if (!spank_get_item(spank, S_JOB_UID, &uid))
		FIELD(request, "uid=%u", (unsigned)uid);
	spank_get_item(spank, S_JOB_STEPID, &step_id);
	spank_get_item(spank, S_JOB_NODEID, &node_id);
	spank_get_item(spank, S_JOB_NCPUS, &cpus);
	if (spank_get_item(spank, S_STEP_ALLOC_MEM, &mem_mib) || !mem_mib)
		spank_get_item(spank, S_JOB_ALLOC_MEM, &mem_mib);
	FIELD(request, "node_id=%u", node_id);
	FIELD(request, "cpus=%u", (unsigned)cpus);
	FIELD(request, "mem_mib=%llu", (unsigned long long)mem_mib);
	if (conf && conf->cluster_name)
		FIELD(request, "cluster=%s", conf->cluster_name);
	/* No attempt: S_SLURM_RESTART_COUNT is always 0, and a first run can inherit SLURM_RESTART_COUNT from its submitter. */
	if (step_id == SLURM_BATCH_SCRIPT)
		describe_batch_job(request, conf);
	else if (!spank_get_item(spank, S_JOB_NNODES, &nodes))
		FIELD(request, "nodes=%u", nodes);
	describe_gpus(request, step_id);
	spank_get_item(spank, S_JOB_ARGV, &argc, &argv);
	for (int i = 0; argv && i < argc && argv[i] && (with_arguments || !i) && strlen(argv[i]) + 5 <= room; i++)
		room -= FIELD(request, "arg=%s", argv[i]);
}

EXPORT int slurm_spank_init(spank_t handle, int argc, char **argv)
{
	if (spank_context() != S_CTX_REMOTE)
		return 0;
	configure();
	for (int i = 0; i < argc; i++)
		if (!set_option(argv[i]))
			slurm_info("jobacct: ignoring '%s' in plugstack.conf; write wait_ms=N or dir=/PATH", argv[i]);
	shared.has_spank = true;
	step.describe = describe;
	stepd = getpid();
	spank = handle;
	if (find_step())
		announce_launch(&step);
	return 0;
}

EXPORT int slurm_spank_task_post_fork(spank_t handle, int argc __attribute__((unused)),
				      char **argv __attribute__((unused)))
{
	uint32_t local_tasks = 0, rank;
	pid_t pid;

	if (!stepd || !find_step())
		return 0;
	spank = handle;
	/* The extern step has no task to ask about. */
	if (!spank_get_item(spank, S_TASK_GLOBAL_ID, &rank) && !spank_get_item(spank, S_TASK_PID, &pid) &&
	    step.count < MOST_TASKS) {
		step.tasks[step.count].rank = rank;
		step.tasks[step.count].pid = pid;
		step.tasks[step.count++].status = -1;
	}
	spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &local_tasks);
	if (!step.start_us && (++forks >= local_tasks || !step.count))
		announce_start(&step);
	return 0;
}

EXPORT int slurm_spank_task_exit(spank_t handle, int argc __attribute__((unused)), char **argv __attribute__((unused)))
{
	int local_id, status;

	if (!spank_get_item(handle, S_TASK_ID, &local_id) && !spank_get_item(handle, S_TASK_EXIT_STATUS, &status) &&
	    (uint32_t)local_id < step.count)
		step.tasks[local_id].status = status;
	if (stepd == getpid()) /* so that the gather plugin does not take a TaskEpilog's CPU time for the next task's */
		reaped_times();
	return 0;
}

EXPORT int slurm_spank_exit(spank_t handle, int argc __attribute__((unused)), char **argv __attribute__((unused)))
{
	spank = handle;
	if (stepd == getpid() && shared.cgroup_id)
		announce_end(&step);
	return 0;
}
