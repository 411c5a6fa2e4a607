/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The plugins' side of the service's protocol (docs/protocol.md). Nothing here blocks but one poll() a request. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#define EXPORT __attribute__((visibility("default")))
#define UNKNOWN UINT64_MAX
#define MOST_ASKED 128 /* tasks in one request */

enum figure {
	USER_US, SYSTEM_US, FREQUENCY_KHZ, MEMORY, MEMORY_PEAK, VIRTUAL, VIRTUAL_PEAK, FAULTS, READ, WRITTEN, PROCESSES,
	COMPLETE, SHARE_MJ, JOB_MJ, NODE_MJ, NODE_WATTS, METERED_MS,
	GPU_MEMORY, GPU_MEMORY_PEAK, GPU_BUSY, GPU_BUSY_PEAK, FIGURES,
};

struct reading {
	uint64_t of[FIGURES];
};

struct energy {
	uint64_t joules;
	uint32_t watts, mean_watts;
};

struct times {
	uint64_t user_us, system_us;
};

/* What the three plugins of one process have in common. */
struct shared {
	char folder[PATH_MAX];	/* the service's, with any %n */
	long wait_ms;
	long long lost_us;	/* waited in vain */
	long long recent_us;	/* waited for answers, and slowly forgiven */
	long long forgiven_at_us;
	bool configured, whole_node_energy;
	bool has_spank, gather_reads_energy;
	struct energy energy;	/* the step's, as of the gather plugin's last reading */
	struct times reaped;	/* slurmstepd's children's, at the last call of reaped_times() */
	char cgroup[PATH_MAX];	/* .../step_S/user */
	unsigned long long cgroup_id;
	long long found_us;
};

extern struct shared shared __asm__("jobacct_shared_2") EXPORT;

struct request {
	FILE *out;
	char *data;
	size_t length;
};

/* The part of the step's remaining patience that a request may use, in sixths. */
enum share { FOR_NOTICE = 0, FOR_TASKS = 2, FOR_READING = 3, FOR_START = 4, FOR_END = 6 };

#define FIELD(request, format, ...) fprintf((request)->out, format "%c", __VA_ARGS__, 0)

long long microseconds(clockid_t clock);
ssize_t read_file(const char *path, char *data, size_t size);

/* The CPU time of the children that have been reaped since the last call. */
struct times reaped_times(void);

/* Whether the job waits for this thread: it launches and reaps the tasks. Timers and sstat have other threads. */
bool in_foreground(void);

/* Takes the settings from JobAcctGatherParams, once. */
void configure(void);
/*
 * Any thread of slurmstepd may take the user's id for a moment, and so changes ours. Slurm 24.11 does so just as it tells
 * us of the extern step's end.
 */
void await_root(void);

/* `wait_ms=N`, `dir=PATH` or `energy=share|node`. False if it is none of them. */
bool set_option(const char *text);
/* The service's folder. */
bool folder_path(char path[PATH_MAX], const char *name);

/* Fills the `cgroup` of `shared`, if this is slurmstepd and it has entered its step. */
bool find_step(void);
bool is_extern_step(void);

bool open_request(struct request *request, const char *event);
/* Returns false and frees the text if it could not be made. Otherwise the caller frees `data`. */
bool close_request(struct request *request);
/* Closes, sends and frees it. Returns whether the service said in time that it had done what was asked. */
bool tell(struct request *request, enum share share);

#define ONLY_TASKS (-1)

/* `step` and `tasks` are changed only if the whole reply is sound. `max_age_ms` may be ONLY_TASKS. */
bool read_step(long max_age_ms, struct reading *step, const pid_t *pids, size_t count, struct reading *tasks);
bool read_node(struct reading *node);
/* Why this plugin's last request that failed did so, or NULL. */
extern const char *last_failure;

/* The step's energy as Slurm is to have it. False if it is unknown. `step` is NULL if it could not be read. */
bool energy_of(const struct reading *step, struct energy *energy);
