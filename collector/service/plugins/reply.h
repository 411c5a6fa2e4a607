/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Checks a reply of the service. No byte of one reaches Slurm: only numbers that have passed here. */
#pragma once

#include "client.h"

struct wanted {
	unsigned long long cgroup_id;	/* that the reply must name, or 0 */
	long long age_us;		/* of what is measured, which bounds its CPU time and its energy */
	struct reading *whole;
	const pid_t *pids;		/* the tasks that it must have, in this order */
	size_t count;
	struct reading *tasks;
};

/* The readings may be changed even if it returns false. */
bool parse_reply(const char *data, size_t length, struct wanted *wanted);
