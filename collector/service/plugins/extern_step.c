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

static struct reading last = {{[0 ... FIGURES - 1] = UNKNOWN}};
static struct times given;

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

static void get_all_times(const struct poll *poll, int file, struct times *times)
{
	void *walk = slurm_list_iterator_create(poll->list), *next;
	struct record record;

	for (; (next = slurm_list_next(walk)); times++)
		if (load_record(file, next, &record)) {
			*times = get_times(&record);
			drop_record(&record);
		}
	slurm_list_iterator_destroy(walk);
}

/* All that the step has adopted is in one cgroup, whose times the stock poll gives to the latest record. */
static void take_stock_times(const struct poll *poll, int file, struct times *scratch)
{
	get_all_times(poll, file, scratch);
	if (last.of[USER_US] == UNKNOWN || scratch->user_us + scratch->system_us > last.of[USER_US] + last.of[SYSTEM_US]) {
		last.of[USER_US] = scratch->user_us;
		last.of[SYSTEM_US] = scratch->system_us;
	}
}

void poll_extern_step(const struct poll *poll, int file, bool with_stock)
{
	int count = slurm_list_count(poll->list);
	bool answered, complete, has_energy;
	struct record record;
	struct times *times;
	void *walk;

	if (!count || !(times = calloc(2 * count, sizeof(*times))))
		return;
	/* A login's last poll looks like a timer's, so no old reading will do while there is one. */
	if (!(answered = read_step(count > 1 ? 0 : max_age_ms(poll), &last, NULL, 0, NULL)))
		last.of[COMPLETE] = 0;
	if (!(complete = last.of[COMPLETE] == 1) && in_foreground())
		tell_of_fallback(answered);
	shared.energy = (struct energy){0};
	has_energy = energy_is_ours() && energy_of(answered ? &last : NULL, &shared.energy);
	if (count > 1)
		shared.energy.mean_watts = 0;

	get_all_times(poll, file, times);
	if (with_stock || !complete || lacks_gpu_tres(&last) || (has_energy && in_foreground()))
		poll_stock(poll);
	if (!complete)
		take_stock_times(poll, file, times + count);
	add_new_times(&times[0]);

	walk = slurm_list_iterator_create(poll->list);
	for (int i = 0; i < count; i++) {
		bool lasting = i == count - 1;

		if (!load_record(file, slurm_list_next(walk), &record))
			continue;
		set_times(&record, times[i]);
		if (lasting) {
			put_usage(&record, &last, in_foreground() ? PEAK_LEVEL : live_level());
			put_gpu_tres(&record, &last, in_foreground());
		} else {
			clear_usage(&record, complete ? NULL : &last, live_level());
			clear_gpu_tres(&record, &last);
		}
		if (lasting && has_energy)
			put_energy(&record, &shared.energy);
		else if (energy_is_ours())
			clear_energy(&record, lasting);
		store_record(file, &record);
	}
	slurm_list_iterator_destroy(walk);
	free(times);
}
