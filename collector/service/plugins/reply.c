// SPDX-License-Identifier: MIT OR GPL-2.0-only
#define _GNU_SOURCE
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "reply.h"

#define MOST_WATTS 1000000
#define MOST_GPUS 1024ULL
#define SLACK_US 60000000 /* a cgroup is a little older than our first look at it */

static const char *const keys[FIGURES] = {
	[USER_US] = "cpu.user_us",
	[SYSTEM_US] = "cpu.system_us",
	[FREQUENCY_KHZ] = "cpu.frequency_khz",
	[MEMORY] = "memory.current_bytes",
	[MEMORY_PEAK] = "memory.peak_bytes",
	[VIRTUAL] = "memory.virtual_bytes",
	[VIRTUAL_PEAK] = "memory.virtual_peak_bytes",
	[FAULTS] = "memory.major_faults",
	[READ] = "io.read_bytes",
	[WRITTEN] = "io.write_bytes",
	[PROCESSES] = "processes.running",
	[COMPLETE] = "complete",
	[SHARE_MJ] = "energy.mj",
	[JOB_MJ] = "energy.job_mj",
	[NODE_MJ] = "energy.node_mj",
	[NODE_WATTS] = "energy.node_watts",
	[METERED_MS] = "energy.metered_ms",
	[GPU_MEMORY] = "gpu.memory_bytes",
	[GPU_MEMORY_PEAK] = "gpu.memory_peak_bytes",
	[GPU_BUSY] = "gpu.busy_percent",
	[GPU_BUSY_PEAK] = "gpu.busy_peak_percent",
};

/* At most 18 digits, so that no sum of a few overflows, and none is one of Slurm's marks for "unset". */
static uint64_t number(const char *text)
{
	size_t digits = strspn(text, "0123456789");
	uint64_t value = 0;

	if (!digits || digits > 18 || text[digits])
		return UNKNOWN;
	while (*text)
		value = value * 10 + (*text++ - '0');
	return value;
}

static bool within(uint64_t value, uint64_t most)
{
	return value == UNKNOWN || value <= most;
}

/* Whether this node could have given such figures. */
static bool is_possible(const struct reading *reading, long long age_us)
{
	static uint64_t memory, cpus;
	const uint64_t *of = reading->of;
	uint64_t most_us = age_us + SLACK_US, most_mj = most_us / 1000 * MOST_WATTS;
	struct sysinfo node;

	if (!memory && !sysinfo(&node)) {
		cpus = sysconf(_SC_NPROCESSORS_CONF);
		memory = ((uint64_t)node.totalram + node.totalswap) * node.mem_unit;
	}
	if (of[COMPLETE] == 1 && (of[USER_US] == UNKNOWN || of[MEMORY] == UNKNOWN || of[MEMORY_PEAK] == UNKNOWN ||
			       of[READ] == UNKNOWN || of[WRITTEN] == UNKNOWN || of[PROCESSES] == UNKNOWN))
		return false;
	return (of[USER_US] == UNKNOWN) == (of[SYSTEM_US] == UNKNOWN) &&
	       within(of[USER_US], most_us * cpus) && within(of[SYSTEM_US], most_us * cpus) &&
	       within(of[FREQUENCY_KHZ], 100000000) && within(of[COMPLETE], 1) &&
	       within(of[MEMORY_PEAK], memory) && within(of[MEMORY], memory) &&
	       within(of[MEMORY], of[MEMORY_PEAK]) && within(of[VIRTUAL], of[VIRTUAL_PEAK]) &&
	       within(of[SHARE_MJ], most_mj) && within(of[JOB_MJ], most_mj) && within(of[NODE_MJ], most_mj) &&
	       within(of[NODE_WATTS], MOST_WATTS) &&
	       within(of[GPU_MEMORY], MOST_GPUS << 40) && within(of[GPU_MEMORY_PEAK], MOST_GPUS << 40) &&
	       within(of[GPU_BUSY], MOST_GPUS * 100) && within(of[GPU_BUSY_PEAK], MOST_GPUS * 100);
}

static const char *value_of(const char *field, const char *key)
{
	size_t length = strlen(key);

	return !strncmp(field, key, length) && field[length] == '=' ? field + length + 1 : NULL;
}

bool parse_reply(const char *data, size_t length, struct wanted *wanted)
{
	static const char head[] = "version=1\0status=ok", tail[] = "\0end=";
	struct reading *reading = wanted->whole;
	bool named = !wanted->cgroup_id;
	size_t tasks = 0;

	if (length < sizeof(head) + sizeof(tail) - 1 || memcmp(data, head, sizeof(head)) ||
	    memcmp(data + length - sizeof(tail), tail, sizeof(tail)))
		return false;
	memset(reading, 0xff, sizeof(*reading));
	for (const char *field = data + sizeof(head), *value; field < data + length; field += strlen(field) + 1) {
		if (!strchr(field, '='))
			return false;
		if ((value = value_of(field, "cgroup_id"))) {
			if (number(value) != wanted->cgroup_id)
				return false;
			named = true;
		} else if ((value = value_of(field, "task"))) {
			if (!is_possible(reading, wanted->age_us) || tasks == wanted->count ||
			    number(value) != (uint64_t)wanted->pids[tasks])
				return false;
			reading = &wanted->tasks[tasks++];
			memset(reading, 0xff, sizeof(*reading));
		}
		for (int figure = 0; figure < FIGURES; figure++)
			if ((value = value_of(field, keys[figure])) &&
			    (reading->of[figure] != UNKNOWN || (reading->of[figure] = number(value)) == UNKNOWN))
				return false;
	}
	return named && tasks == wanted->count && is_possible(reading, wanted->age_us);
}
