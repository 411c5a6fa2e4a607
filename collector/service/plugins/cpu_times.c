// SPDX-License-Identifier: MIT OR GPL-2.0-only
#include "cpu_times.h"

#define SECOND 1000000
#define BEFORE_CGROUP_US 100000 /* more than a task uses between its fork and its move to its cgroup */

int64_t nearest_seconds(int64_t us)
{
	return us > 0 ? (us + SECOND / 2) / SECOND : 0;
}

static uint64_t raised(uint64_t reaped_us, int64_t seconds)
{
	return seconds ? (reaped_us / SECOND + seconds) * SECOND : 0;
}

struct bill make_bill(struct times reaped, struct times used, int64_t owed_user_us, int64_t owed_system_us)
{
	int64_t user_s, system_s, lacking_s;

	if (reaped.user_us + reaped.system_us > used.user_us + used.system_us + BEFORE_CGROUP_US)
		return (struct bill){.for_record = used};
	lacking_s = nearest_seconds(owed_user_us + owed_system_us - (int64_t)(reaped.user_us + reaped.system_us));
	system_s = nearest_seconds(owed_system_us - (int64_t)reaped.system_us);
	system_s = system_s < lacking_s ? system_s : lacking_s;
	user_s = lacking_s - system_s;
	return (struct bill){
		true,
		{raised(reaped.user_us, user_s), raised(reaped.system_us, system_s)},
		{reaped.user_us + user_s * SECOND, reaped.system_us + system_s * SECOND},
	};
}
