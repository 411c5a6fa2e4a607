/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Where libbpf attaches the logic. loader.py chooses among the last three. */

#include "core_shim.h"
#include "records.h"

#include "kernel.h"
#include "watches.h"

#include "offspring.h"

#include "living.h"
#include "memory.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* A hook's argument as a plain number, which the verifier no longer knows for a pointer. */
#define ARGUMENT(index) read_u64((uint64_t)&context[index])

/* Not sched_process_fork, which io_uring's workers skip. */
SEC("tp_btf/task_newtask") int jobacct_fork(uint64_t *context)
{
	thread_is_made(ARGUMENT(0));
	return 0;
}

SEC("tp_btf/cgroup_attach_task") int jobacct_move(uint64_t *context)
{
	uint64_t task = ARGUMENT(2);

	/* Threads that move alone stay within their process's subtree. */
	if ((uint8_t)ARGUMENT(3) && !(READ32(task, task_struct, flags) & TASK_IS_EXITING))
		enrol(task, READ64(task, task_struct, real_parent), 0);
	return 0;
}

SEC("tp_btf/sched_process_exec") int jobacct_exec(uint64_t *context)
{
	process_execs(bpf_get_current_task());
	return 0;
}

SEC("tp_btf/sched_process_exit") int jobacct_exit(uint64_t *context)
{
	thread_exits(bpf_get_current_task());
	return 0;
}

SEC("tp_btf/sched_process_free") int jobacct_free(uint64_t *context)
{
	thread_is_freed(ARGUMENT(0));
	return 0;
}

SEC("iter/task") int jobacct_living(struct bpf_iter__task *context)
{
	struct task_struct *task = context->task;

	if (task)
		visit_thread(task, context->meta->session_id, context->meta->seq);
	return 0;
}

SEC("tp_btf/mod_memcg_lruvec_state") int jobacct_mem(uint64_t *context)
{
	memory_changes(context[0], 0, context[1], context[2]);
	return 0;
}

/* For kernels without that tracepoint. */
SEC("fentry/__mod_memcg_lruvec_state") int jobacct_mem_fn(uint64_t *context)
{
	memory_changes(context[0], 1, context[1], context[2]);
	return 0;
}

/* Until 3ca55ca225d7 "exit: move and extend sched_process_exit() tracepoint" (6.16), exit fires with the memory gone. */
SEC("fentry/taskstats_exit") int jobacct_peaks(uint64_t *context)
{
	uint64_t task = bpf_get_current_task();

	note_peaks(process_of(task), task);
	return 0;
}
