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
	bool known;			/* if not, the cgroup's whole seconds are the best there is */
	struct times for_record;	/* what to write */
	struct times shown;		/* what Slurm will make of that */
};

/* `reaped` is what wait3 seems to have said, `used` the cgroup's time, and what is owed has the carry in it too. */
struct bill make_bill(struct times reaped, struct times used, int64_t owed_user_us, int64_t owed_system_us);

int64_t nearest_seconds(int64_t us);
