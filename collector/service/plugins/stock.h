/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Slurm's own jobacct_gather/cgroup, which makes the tasks' cgroups and stands in whenever the service cannot answer. */
#pragma once

#include "record.h"

struct poll {
	void *list;	/* of Slurm's records, the latest task first */
	uint64_t container;
	bool profile;	/* false for sstat */
};

extern struct stock {
	void (*poll_data)(void *list, uint64_t container, bool profile);
	int (*endpoll)(void);
	int (*add_task)(pid_t pid, void *id);
	void (*stat_job)(void *record); /* from 26.05 */
} stock;

bool load_stock(void);
void unload_stock(void);
void poll_stock(const struct poll *poll);

/* Whether the site's settings ask for something that only the stock poll does. */
bool needs_stock_poll(void);
bool accounts_gpus(void);
bool energy_is_ours(void);
/* A running task's total of memory stays the stock plugin's where Slurm kills by it. */
enum level live_level(void);

/* Says in Slurm's log, once, that a final record is not wholly ours. */
void tell_of_fallback(bool answered);

/* How old a reading may be. What a timer's poll writes is read only if the service has failed by the next one. */
long max_age_ms(const struct poll *poll);
