// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The extern step has one record that lasts as long as it does, last in the list, and one for each adopted process,
 * such as a login. Slurm adds them all up, so the lasting one gets the whole step's figures and the others none.
 *
 * From 25.05 Slurm drops the lasting record's CPU times. So each poll adds the newly used time to the latest record,
 * which takes it along whenever it goes. It is whole seconds, since Slurm may overwrite the fraction.
 */
#define _GNU_SOURCE
#include <stdlib.h>
#include <time.h>

#include <slurm/slurm.h>

#include "cpu_times.h"
#include "polls.h"

#define SSTAT_CACHE_US 250000 /* 22.05 polls once for each process */

static struct reading last = {{[0 ... FIGURES - 1] = UNKNOWN}};
static struct times given;
static bool stock_has_times; /* the service failed once, so `given` says nothing of what the records hold */
static long long sstat_us;

static void add_new_times(struct times *times)
{
	int64_t system_s = nearest_seconds(last.of[SYSTEM_US] - given.system_us);
	int64_t all_s = nearest_seconds(last.of[USER_US] + last.of[SYSTEM_US] - given.user_us - given.system_us);

	system_s = system_s < all_s ? system_s : all_s;
	times->user_us += (all_s - system_s) * 1000000;
	given.user_us += (all_s - system_s) * 1000000;
	times->system_us += system_s * 1000000;
	given.system_us += system_s * 1000000;
}

void poll_extern_step(const struct poll *poll, int file, bool with_stock)
{
	int count = slurm_list_count(poll->list);
	bool answered, has_energy;
	struct record record;
	struct times *times;
	void *walk;

	if (!count || (!poll->profile && sstat_us && microseconds(CLOCK_MONOTONIC) - sstat_us < SSTAT_CACHE_US))
		return;
	if (!(times = calloc(count, sizeof(*times)))) {
		stock_has_times = true;
		poll_stock(poll);
		return;
	}
	/* A login's last poll looks like a timer's, so no old reading will do while there is one. */
	if (!(answered = read_step(count > 1 ? 0 : max_age_ms(poll), &last, NULL, 0, NULL)))
		last.of[COMPLETE] = 0;
	/* The lasting record alone has no times to lose. */
	stock_has_times |= count > 1 && (!answered || last.of[USER_US] == UNKNOWN);
	shared.energy = (struct energy){0};
	has_energy = answered && energy_is_ours() && energy_of(&last, &shared.energy);
	if (count > 1)
		shared.energy.mean_watts = 0;

	walk = slurm_list_iterator_create(poll->list);
	for (int i = 0; i < count; i++)
		if (load_record(file, slurm_list_next(walk), &record)) {
			times[i] = get_times(&record);
			drop_record(&record);
		}
	if (with_stock || last.of[COMPLETE] != 1 || (has_energy && in_foreground()))
		poll_stock(poll);
	if (answered && last.of[USER_US] != UNKNOWN)
		add_new_times(&times[0]);

	slurm_list_iterator_reset(walk);
	for (int i = 0; i < count; i++) {
		bool lasting = i == count - 1;

		if (!load_record(file, slurm_list_next(walk), &record))
			continue;
		if (!stock_has_times)
			set_times(&record, times[i]);
		if (lasting)
			put_usage(&record, &last, in_foreground());
		else if (last.of[COMPLETE] == 1)
			clear_usage(&record);
		if (lasting && has_energy)
			put_energy(&record, &shared.energy);
		else if (energy_is_ours())
			clear_energy(&record, lasting);
		store_record(file, &record);
	}
	slurm_list_iterator_destroy(walk);
	free(times);
	sstat_us = poll->profile ? 0 : microseconds(CLOCK_MONOTONIC);
}
