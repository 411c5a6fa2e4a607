/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Where BCC attaches the logic: raw tracepoints, which need no BTF. bcc_child.py says which goes where. */

#define BPF_LICENSE Dual MIT/GPL

#include "bcc_shim.h"
#include "records.h"

#include "kernel.h"
#include "watches.h"

#include "offspring.h"

INLINE void *lookup_watches(void *key) { return watches.lookup(key); }
INLINE void *lookup_cgroups(void *key) { return cgroups.lookup(key); }
INLINE void *lookup_rings(void *key) { return rings.lookup(key); }
INLINE void *lookup_exec_events(void *key) { return exec_events.lookup(key); }
INLINE void *lookup_processes(void *key) { return processes.lookup(key); }
INLINE long insert_processes(void *key, void *value) { return processes.insert(key, value); }
INLINE long delete_processes(void *key) { return processes.delete(key); }
INLINE void *lookup_threads(void *key) { return threads.lookup(key); }
INLINE long insert_threads(void *key, void *value) { return threads.insert(key, value); }
INLINE long delete_threads(void *key) { return threads.delete(key); }

/*
 * With no iterator to enrol a process that was there before its watch, this does so the first time that it forks,
 * execs or loses a thread. It is the leader that is enrolled, because the process's entry goes with its last enrolled
 * thread.
 */
int jobacct_adopt(struct bpf_raw_tracepoint_args *context)
{
	uint64_t leader = leader_of(bpf_get_current_task());

	if (!LOOKUP(threads, &leader))
		enrol(leader, READ64(leader, task_struct, real_parent), 0, 0);
	return 0;
}

int jobacct_fork(struct bpf_raw_tracepoint_args *context)
{
	thread_is_made(context->args[0]);
	return 0;
}

int jobacct_move(struct bpf_raw_tracepoint_args *context)
{
	uint64_t task = context->args[2];

	if ((uint8_t)context->args[3] && !(READ32(task, task_struct, flags) & TASK_IS_EXITING))
		enrol(task, READ64(task, task_struct, real_parent), 0, 0);
	return 0;
}

int jobacct_exec(struct bpf_raw_tracepoint_args *context)
{
	process_execs(bpf_get_current_task());
	return 0;
}

int jobacct_exit(struct bpf_raw_tracepoint_args *context)
{
	thread_exits(bpf_get_current_task());
	return 0;
}

int jobacct_free(struct bpf_raw_tracepoint_args *context)
{
	thread_is_freed(context->args[0]);
	return 0;
}
