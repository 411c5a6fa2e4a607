// SPDX-License-Identifier: MIT OR GPL-2.0-only
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "record.h"
#include "stock.h"

/* Exported by libslurmfull, but in no installed header. */
int jobacctinfo_setinfo(void *record, enum jobacct_data_type kind, void *data, uint16_t protocol);
int jobacctinfo_getinfo(void *record, enum jobacct_data_type kind, void *data, uint16_t protocol);

#define MOST_TRES 4096
#define LARGEST_FRAME (1 << 20)
#define PROTOCOL ((uint16_t)(slurm_api_version() >> 16 << 8))

enum offset { USER_TIME = 1, SYSTEM_TIME = 13, FREQUENCY = 25, JOULES = 29, TRES_IDS = 37 };
enum array { MOST, MOST_NODE, MOST_TASK, LEAST, LEAST_NODE, LEAST_TASK, TOTAL, ARRAYS };

static struct gpu_tres {
	const char *name;
	enum figure now, peak;
	enum tres position; /* 0 unless the cluster accounts it */
} gpu_tres[] = {{"gpumem", GPU_MEMORY, GPU_MEMORY_PEAK, 0}, {"gpuutil", GPU_BUSY, GPU_BUSY_PEAK, 0}};

#define FOR_EACH_GPU_TRES(one) for (struct gpu_tres *one = gpu_tres; one < gpu_tres + 2; one++)

static uint64_t get(const unsigned char *at, int bytes)
{
	uint64_t value = 0;

	while (bytes--)
		value = value << 8 | *at++;
	return value;
}

static void put(unsigned char *at, int bytes, uint64_t value)
{
	for (; bytes--; value >>= 8)
		at[bytes] = value;
}

static size_t head_size(uint32_t count)
{
	return TRES_IDS + 4 + 4 * count;
}

static size_t array_size(uint32_t count)
{
	return 4 + 8 * count;
}

static size_t frame_size(uint32_t count)
{
	return head_size(count) + 4 + 2 * ARRAYS * array_size(count);
}

/* Where an array begins, with its count. */
static unsigned char *array_at(const struct record *record, int index)
{
	return record->frame + head_size(record->tres_count) + 4 + index * array_size(record->tres_count);
}

static unsigned char *slot(const struct record *record, enum direction direction, enum array array, enum tres tres)
{
	return array_at(record, direction * ARRAYS + array) + 4 + 8 * tres;
}

int open_frame_file(void)
{
	return memfd_create("jobacct", MFD_CLOEXEC);
}

/* An entry of the list ends with its id, its name and its type. Each string has its length before it. */
static void find_gpu_tres(const struct record *record, const unsigned char *names, size_t size)
{
	FOR_EACH_GPU_TRES(one) {
		size_t length = strlen(one->name) + 1;
		unsigned char tail[32];
		const unsigned char *found;

		put(tail, 4, length);
		memcpy(tail + 4, one->name, length);
		put(tail + 4 + length, 4, sizeof("gres"));
		memcpy(tail + 8 + length, "gres", sizeof("gres"));
		if (!(found = memmem(names + 4, size - 4, tail, 8 + length + sizeof("gres"))))
			continue;
		for (uint32_t i = TRES_PAGES + 1; i < record->tres_count; i++)
			if (get(record->frame + TRES_IDS + 4 + 4 * i, 4) == get(found - 4, 4))
				one->position = i;
	}
}

/* Drops the list of names, which lies between the head and the arrays. False for a layout that we do not know. */
static bool take_frame(struct record *record, size_t length)
{
	unsigned char *frame = record->frame, *names;
	size_t names_size;
	uint32_t count;

	if (length < head_size(0) || frame[0] != 1)
		return false;
	count = record->tres_count = get(frame + TRES_IDS, 4);
	if (count <= TRES_PAGES || count > MOST_TRES || length < frame_size(count))
		return false;
	names = frame + head_size(count);
	names_size = length - frame_size(count) + 4;
	if (accounts_gpus())
		find_gpu_tres(record, names, names_size);
	memmove(names + 4, names + names_size, 2 * ARRAYS * array_size(count));
	put(names, 4, NO_VAL);
	for (int i = 0; i < 2 * ARRAYS; i++)
		if (get(array_at(record, i), 4) != count)
			return false;
	for (int i = 0; i <= TRES_PAGES; i++)
		if (get(frame + TRES_IDS + 4 + 4 * i, 4) != i + 1u)
			return false;
	return true;
}

bool load_record(int file, void *slurms, struct record *record)
{
	int length;

	*record = (struct record){.slurms = slurms};
	if (lseek(file, 0, SEEK_SET) || jobacctinfo_setinfo(slurms, JOBACCT_DATA_PIPE, &file, PROTOCOL) ||
	    pread(file, &length, sizeof(length), 0) != sizeof(length) || length <= 0 || length > LARGEST_FRAME)
		return false;
	if ((record->frame = malloc(length)) && pread(file, record->frame, length, sizeof(length)) == length &&
	    take_frame(record, length))
		return true;
	drop_record(record);
	return false;
}

void store_record(int file, struct record *record)
{
	int length = frame_size(record->tres_count);

	if (pwrite(file, &length, sizeof(length), 0) == sizeof(length) &&
	    pwrite(file, record->frame, length, sizeof(length)) == length && !lseek(file, 0, SEEK_SET))
		jobacctinfo_getinfo(record->slurms, JOBACCT_DATA_PIPE, &file, PROTOCOL);
	drop_record(record);
}

void drop_record(struct record *record)
{
	free(record->frame);
	record->frame = NULL;
}

struct times get_times(const struct record *record)
{
	const unsigned char *user = record->frame + USER_TIME, *system = record->frame + SYSTEM_TIME;

	return (struct times){get(user, 8) * 1000000 + get(user + 8, 4), get(system, 8) * 1000000 + get(system + 8, 4)};
}

void set_times(struct record *record, struct times times)
{
	put(record->frame + USER_TIME, 8, times.user_us / 1000000);
	put(record->frame + USER_TIME + 8, 4, times.user_us % 1000000);
	put(record->frame + SYSTEM_TIME, 8, times.system_us / 1000000);
	put(record->frame + SYSTEM_TIME + 8, 4, times.system_us % 1000000);
}

uint64_t get_rank(const struct record *record)
{
	return get(slot(record, IN, MOST_TASK, TRES_CPU), 8);
}

/* A task's least is its most: it means something only among tasks. */
static void set_tres(struct record *record, enum direction direction, enum tres tres, uint64_t total, uint64_t most)
{
	put(slot(record, direction, TOTAL, tres), 8, total);
	put(slot(record, direction, MOST, tres), 8, most);
	put(slot(record, direction, LEAST, tres), 8, most);
}

static uint64_t larger(uint64_t one, uint64_t other)
{
	return one == UNKNOWN || (other != UNKNOWN && other > one) ? other : one;
}

static void put_counter(struct record *record, enum direction direction, enum tres tres, uint64_t value, bool complete)
{
	if (!complete || value == UNKNOWN)
		value = larger(value, get(slot(record, direction, MOST, tres), 8));
	set_tres(record, direction, tres, value, value);
}

static void put_level(struct record *record, enum tres tres, uint64_t now, uint64_t peak, bool complete,
		      enum level level)
{
	uint64_t stock = get(slot(record, IN, TOTAL, tres), 8);

	if (!complete || peak == UNKNOWN)
		peak = larger(peak, get(slot(record, IN, MOST, tres), 8));
	if (level == STOCK_LEVEL || now == UNKNOWN || (!complete && stock != UNKNOWN))
		now = stock;
	set_tres(record, IN, tres, level == PEAK_LEVEL ? peak : now, peak);
}

void put_usage(struct record *record, const struct reading *reading, enum level level)
{
	const uint64_t *of = reading->of;
	bool complete = of[COMPLETE] == 1;

	put_counter(record, IN, TRES_CPU, of[USER_US] == UNKNOWN ? UNKNOWN : (of[USER_US] + of[SYSTEM_US]) / 1000, complete);
	put_counter(record, IN, TRES_DISK, of[READ], complete);
	put_counter(record, OUT, TRES_DISK, of[WRITTEN], complete);
	put_counter(record, IN, TRES_PAGES, of[FAULTS], complete);
	put_level(record, TRES_MEM, of[MEMORY], of[MEMORY_PEAK], complete, level);
	put_level(record, TRES_VMEM, of[VIRTUAL], of[VIRTUAL_PEAK], complete, level);
	if (of[FREQUENCY_KHZ] != UNKNOWN)
		put(record->frame + FREQUENCY, 4, of[FREQUENCY_KHZ]);
}

void clear_usage(struct record *record, struct reading *heir, enum level level)
{
	static const struct {
		enum direction direction;
		enum tres tres;
		enum figure figure;
	} ours[] = {
		{IN, TRES_MEM, MEMORY_PEAK}, {IN, TRES_VMEM, VIRTUAL_PEAK}, {IN, TRES_PAGES, FAULTS},
		{IN, TRES_DISK, READ}, {OUT, TRES_DISK, WRITTEN},
	};

	for (size_t i = 0; i < sizeof(ours) / sizeof(*ours); i++) {
		uint64_t most = get(slot(record, ours[i].direction, MOST, ours[i].tres), 8);
		uint64_t total = get(slot(record, ours[i].direction, TOTAL, ours[i].tres), 8);
		bool is_level = ours[i].tres == TRES_MEM || ours[i].tres == TRES_VMEM;

		if (heir)
			heir->of[ours[i].figure] = larger(heir->of[ours[i].figure], most);
		set_tres(record, ours[i].direction, ours[i].tres, is_level && level == STOCK_LEVEL ? total : UNKNOWN, UNKNOWN);
	}
	set_tres(record, IN, TRES_CPU, UNKNOWN, UNKNOWN);
}

bool lacks_gpu_tres(const struct reading *reading)
{
	FOR_EACH_GPU_TRES(one)
		if (one->position && (reading->of[one->now] == UNKNOWN || reading->of[one->peak] == UNKNOWN))
			return true;
	return false;
}

void put_gpu_tres(struct record *record, const struct reading *reading, bool is_final)
{
	FOR_EACH_GPU_TRES(one) {
		uint64_t now = reading->of[one->now], peak = larger(reading->of[one->peak], now);

		if (!one->position || peak == UNKNOWN)
			continue;
		peak = larger(peak, get(slot(record, IN, MOST, one->position), 8));
		if (now == UNKNOWN)
			now = get(slot(record, IN, TOTAL, one->position), 8);
		set_tres(record, IN, one->position, is_final ? peak : now, peak);
	}
}

void clear_gpu_tres(struct record *record, struct reading *heir)
{
	FOR_EACH_GPU_TRES(one)
		if (one->position && heir->of[one->peak] != UNKNOWN) {
			heir->of[one->peak] = larger(heir->of[one->peak], get(slot(record, IN, MOST, one->position), 8));
			set_tres(record, IN, one->position, UNKNOWN, UNKNOWN);
		}
}

void put_energy(struct record *record, const struct energy *energy)
{
	put(record->frame + JOULES, 8, energy->joules);
	set_tres(record, IN, TRES_ENERGY, energy->joules, energy->joules);
	set_tres(record, OUT, TRES_ENERGY, energy->watts, larger(energy->watts, get(slot(record, OUT, MOST, TRES_ENERGY), 8)));
}

void clear_energy(struct record *record, bool unknown)
{
	put(record->frame + JOULES, 8, unknown ? NO_VAL64 : 0);
	set_tres(record, IN, TRES_ENERGY, UNKNOWN, UNKNOWN);
	set_tres(record, OUT, TRES_ENERGY, UNKNOWN, UNKNOWN);
}
