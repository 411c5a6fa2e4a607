/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* The gather plugin's polls after the first: tasks.c for a step with tasks, extern_step.c for the extern step. */
#pragma once

#include "record.h"
#include "stock.h"

void add_task(pid_t pid, uint32_t rank);
/* At the first poll. False if Slurm's records are not those of the tasks that were added. */
bool match_tasks(const struct poll *poll, int file);
void poll_tasks(const struct poll *poll, int file, bool with_stock);
void forget_tasks(void);

void poll_extern_step(const struct poll *poll, int file, bool with_stock);
