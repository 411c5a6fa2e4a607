/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Tells the service that a step's tasks are about to run, and that it has ended. */
#pragma once

#include "client.h"

#define MOST_TASKS 4096

struct announcement {
	/* Adds the fields that say whose step it is. A copy that is left on disk gets no arguments. */
	void (*describe)(struct request *request, bool with_arguments);
	long long start_us;
	uint32_t count;
	struct {
		uint32_t rank;
		pid_t pid;
		int status; /* a wait status, or -1 */
	} tasks[MOST_TASKS];
};

/* Does not wait: the service gets ready while Slurm does. */
void announce_launch(struct announcement *step);
void announce_start(struct announcement *step);
/* With no start before it, this says that the tasks could not be launched. */
void announce_end(struct announcement *step);
