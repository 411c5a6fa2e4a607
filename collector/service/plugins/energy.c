// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* acct_gather_energy/jobacct: the node's energy in slurmd, and the step's in slurmstepd. Slurm calls under one lock. */
#define _GNU_SOURCE
#include <time.h>

#include <slurm/slurm.h>

#include "client.h"

EXPORT const char plugin_name[] = "jobacct's energy plugin";
EXPORT const char plugin_type[] = "acct_gather_energy/jobacct";

/* Exported by libslurmfull, but in no installed header. */
struct profile_field {
	const char *name;
	enum { END_OF_FIELDS, WHOLE_NUMBER } type;
};

bool acct_gather_profile_g_is_active(uint32_t kind);
int acct_gather_profile_g_create_dataset(const char *name, int64_t parent, struct profile_field *fields);
int acct_gather_profile_g_add_sample_data(int dataset, void *data, time_t time);

#define NO_PARENT (-1)
#define STEP_CACHE_MS 100 /* the stock plugin asks at each task's end */

static bool in_stepd;
static acct_gather_energy_t node = {.current_watts = NO_VAL};

/* The service counts from its own start, and slurmd's total must not fall when it is restarted. */
static void update_node(void)
{
	static uint64_t total_mj, total_ms, last_mj, last_ms;
	struct reading reading;
	uint64_t mj, ms;

	node.current_watts = NO_VAL;
	if (!read_node(&reading) || (mj = reading.of[NODE_MJ]) == UNKNOWN || (ms = reading.of[METERED_MS]) == UNKNOWN)
		return;
	if (mj < last_mj || ms < last_ms)
		last_mj = last_ms = 0;
	total_mj += mj - last_mj;
	total_ms += ms - last_ms;
	last_mj = mj;
	last_ms = ms;
	node.previous_consumed_energy = node.consumed_energy;
	node.consumed_energy = total_mj / 1000;
	node.ave_watts = total_ms ? (total_mj + total_ms / 2) / total_ms : 0;
	node.current_watts = reading.of[NODE_WATTS] == UNKNOWN ? NO_VAL : reading.of[NODE_WATTS];
	node.poll_time = time(NULL);
}

/* If the service does not answer, the last figures stand. */
static void get_step(acct_gather_energy_t *result)
{
	struct reading reading;

	if (!shared.gather_reads_energy && find_step() && read_step(STEP_CACHE_MS, &reading, NULL, 0, NULL))
		energy_of(&reading, &shared.energy);
	*result = (acct_gather_energy_t){
		.consumed_energy = shared.energy.joules,
		.current_watts = shared.energy.watts,
		.ave_watts = shared.energy.mean_watts,
		.poll_time = time(NULL),
	};
}

static void add_to_profile(void)
{
	static struct profile_field fields[] = {{"Power", WHOLE_NUMBER}, {NULL, END_OF_FIELDS}};
	static int dataset = -1;
	uint64_t watts;

	if (!acct_gather_profile_g_is_active(ACCT_GATHER_PROFILE_ENERGY))
		return;
	update_node();
	if ((watts = node.current_watts) == NO_VAL)
		return;
	if (dataset >= 0 || (dataset = acct_gather_profile_g_create_dataset("Energy", NO_PARENT, fields)) >= 0)
		acct_gather_profile_g_add_sample_data(dataset, &watts, node.poll_time);
}

EXPORT int acct_gather_energy_p_update_node_energy(void)
{
	configure();
	update_node();
	return SLURM_SUCCESS;
}

EXPORT int acct_gather_energy_p_get_data(enum acct_energy_type kind, void *data)
{
	configure();
	switch (kind) {
	case ENERGY_DATA_JOULES_TASK:
	case ENERGY_DATA_NODE_ENERGY_UP:
	case ENERGY_DATA_STRUCT:
	case ENERGY_DATA_NODE_ENERGY:
		if (in_stepd) {
			get_step(data);
			break;
		}
		if (kind == ENERGY_DATA_JOULES_TASK || kind == ENERGY_DATA_NODE_ENERGY_UP)
			update_node();
		*(acct_gather_energy_t *)data = node;
		break;
	case ENERGY_DATA_LAST_POLL:
		*(time_t *)data = node.poll_time;
		break;
	case ENERGY_DATA_SENSOR_CNT:
		*(uint16_t *)data = 1;
		break;
	default:
		return SLURM_ERROR;
	}
	return SLURM_SUCCESS;
}

EXPORT int acct_gather_energy_p_set_data(enum acct_energy_type kind, void *data __attribute__((unused)))
{
	shared.configured &= kind != ENERGY_DATA_RECONFIG;
	configure();
	if (kind == ENERGY_DATA_STEP_PTR)
		in_stepd = true;
	else if (kind == ENERGY_DATA_PROFILE)
		add_to_profile();
	return SLURM_SUCCESS;
}

/* We have no options in acct_gather.conf: the sensors are the service's business. */

EXPORT void acct_gather_energy_p_conf_options(void *options __attribute__((unused)), int *count __attribute__((unused)))
{
}

EXPORT void acct_gather_energy_p_conf_set(int context __attribute__((unused)), void *table __attribute__((unused)))
{
}

EXPORT void acct_gather_energy_p_conf_values(void *values __attribute__((unused)))
{
}
