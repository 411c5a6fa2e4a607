/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * When Slurm has reaped a task, it takes the larger of our whole seconds and wait3's, but always wait3's microseconds.
 * wait3 is right unless orphans ran, and our own whole seconds beside its fraction could be wrong by a second either
 * way. So we add to wait3's times the nearest whole number of seconds that they lack, and carry the rest to the next
 * task. A node's total is then within half a second, and is wait3's own where that lacks nothing.
 */
#pragma once

#include "record.h"

struct bill {
	struct times for_record;	/* what to write */
	struct times shown;		/* what Slurm will make of that */
};

/* What has been reaped since the last call. A TaskEpilog that ran meanwhile is in it too. */
struct times reaped_times(void);

/* `used` is the task's own time, and `owed_us` that with what is carried, by user and system. */
struct bill make_bill(struct times reaped, struct times used, int64_t owed_user_us, int64_t owed_system_us);

int64_t nearest_seconds(int64_t us);
