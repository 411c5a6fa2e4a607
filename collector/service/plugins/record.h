/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * One of Slurm's accounting records. Its struct is private, so Slurm packs it for us and unpacks what we make of that
 * (docs/slurm-compatibility.md has the layout). It does not check what it unpacks, so only numbers are ever changed.
 */
#pragma once

#include "client.h"

enum tres { TRES_CPU = 0, TRES_MEM = 1, TRES_ENERGY = 2, TRES_DISK = 5, TRES_VMEM = 6, TRES_PAGES = 7 };
enum direction { IN, OUT };

struct record {
	void *slurms;
	unsigned char *frame;	/* with no list of names */
	uint32_t tres_count;
};

/* What a record's total of memory is. slurmd holds it against the limits of OverMemoryKill and VSizeFactor. */
enum level { OUR_LEVEL, STOCK_LEVEL, PEAK_LEVEL };

/* A file to pass frames through, or -1. The caller closes it. */
int open_frame_file(void);

/* If it returns true, follow it with `store_record` or `drop_record`. */
bool load_record(int file, void *slurms, struct record *record);
void store_record(int file, struct record *record);
void drop_record(struct record *record);

struct times get_times(const struct record *record);
void set_times(struct record *record, struct times times);
uint64_t get_rank(const struct record *record);

/* Complete figures replace the record's. Others are lower bounds, and only raise them. */
void put_usage(struct record *record, const struct reading *reading, enum level level);
/* Leave it out of every maximum and sum, apart from its CPU times. Its figures first raise `heir`, if that is given. */
void clear_usage(struct record *record, struct reading *heir, enum level level);

/* Whether Slurm accounts gres/gpumem or gres/gpuutil and the reading lacks it. Known from the first `load_record`. */
bool lacks_gpu_tres(const struct reading *reading);
/* A peak only raises the record's. Without `is_final`, the totals are the current values. */
void put_gpu_tres(struct record *record, const struct reading *reading, bool is_final);
/* Those that `heir` has figures for, which they first raise. */
void clear_gpu_tres(struct record *record, struct reading *heir);

void put_energy(struct record *record, const struct energy *energy);
/* Another record has the node's energy or, if `unknown`, none has. */
void clear_energy(struct record *record, bool unknown);
