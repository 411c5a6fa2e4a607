/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* Where libbpf attaches the logic. loader.py chooses among those after the iterator. */

#include "core_shim.h"
#include "records.h"

#include "kernel.h"
#include "watches.h"

#include "offspring.h"

#include "living.h"

#include "level.h"

#include "changes.h"

#ifdef SCALAR_ARGUMENTS
#include "scalar.h"
#endif

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define ARGUMENT(index) number((void *)context[index])

/* Not sched_process_fork, which io_uring's workers skip. places.py may choose another with the same first argument. */
SEC("tp_btf/task_newtask") int jobacct_fork(uint64_t *context)
{
	thread_is_made(ARGUMENT(0));
	return 0;
}

SEC("tp_btf/cgroup_attach_task") int jobacct_move(uint64_t *context)
{
	uint64_t task = ARGUMENT(2);

	/* Threads that move alone stay within their process's subtree. */
	if ((uint8_t)ARGUMENT(3) && !(READ32(task, task_struct, flags) & TASK_IS_EXITING)) {
		settle_process(task);
		enrol(task, READ64(task, task_struct, real_parent), 0, 0);
	}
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
	memory_changes(ARGUMENT(0), 0, context[1], context[2]);
	return 0;
}

/* For kernels without that tracepoint. */
SEC("fentry/__mod_memcg_lruvec_state") int jobacct_mem_fn(uint64_t *context)
{
	memory_changes(ARGUMENT(0), 1, context[1], context[2]);
	return 0;
}

SEC("tp_btf/mm_collapse_huge_page_isolate") int jobacct_isolate(uint64_t *context)
{
	collapse_begins(context[1]);
	return 0;
}

SEC("tp_btf/mm_collapse_huge_page") int jobacct_collapse(uint64_t *context)
{
	collapse_ends(ARGUMENT(0), context[1]);
	return 0;
}

/* The kernels that need scalar arguments lack the helpers of batches.h, and libbpf 0.3 could not even open it. */
#ifndef SCALAR_ARGUMENTS
#include "batches.h"

SEC("fentry/page_counter_try_charge") int jobacct_charge(uint64_t *context)
{
	pages_are_charged(ARGUMENT(0));
	return 0;
}

SEC("fentry/page_counter_uncharge") int jobacct_uncharge(uint64_t *context)
{
	pages_are_uncharged(ARGUMENT(0), context[1]);
	return 0;
}

SEC("fentry/tlb_gather_mmu") int jobacct_unmap(uint64_t *context)
{
	pages_will_be_unmapped();
	return 0;
}

SEC("fentry/tlb_gather_mmu_fullmm") int jobacct_teardown(uint64_t *context)
{
	look_at_own(LOOK_UNSEEN);
	return 0;
}

/* MADV_FREE uncharges nothing, and nor does MADV_DONTNEED on a part of a huge page. */
SEC("fexit/do_madvise") int jobacct_advise(uint64_t *context)
{
	look_at_own(0);
	return 0;
}

/* Nor does munmap on a part of one, which leaves it to be split later. The function had the second name until 6.3. */
SEC("fentry/deferred_split_folio") int jobacct_split(uint64_t *context)
{
	look_at_own(0);
	return 0;
}

SEC("fentry/deferred_split_huge_page") int jobacct_split_old(uint64_t *context)
{
	look_at_own(0);
	return 0;
}

/* A huge page is charged before it is counted, and is too large to wait for the next look. */
SEC("fexit/do_huge_pmd_anonymous_page") int jobacct_thp(uint64_t *context)
{
	look_at_own(0);
	return 0;
}

SEC("tp_btf/sched_migrate_task") int jobacct_migrate(uint64_t *context)
{
	task_migrates(ARGUMENT(0));
	return 0;
}

/* These three are attached to nothing: Python runs them. */
SEC("raw_tp/sweep") int jobacct_sweep(uint64_t *context)
{
	sweep(context[0], context[1]);
	return 0;
}

SEC("raw_tp/copy") int jobacct_copy(uint64_t *context)
{
	copy_counters();
	return 0;
}

SEC("raw_tp/tidy") int jobacct_tidy(uint64_t *context)
{
	tidy();
	return 0;
}
#endif

/* In place of the sweep, where there are no batch points. It must use no hash map: see HASH_FLAGS in bcc_shim.h. */
SEC("raw_tp/marks") int jobacct_marks(uint64_t *context)
{
	take_watermarks(memcg_at(context[0]), context[1]);
	return 0;
}

/* A process's count of hugetlb pages has no high-water mark. */
SEC("fexit/hugetlb_fault") int jobacct_hugetlb(uint64_t *context)
{
	uint64_t task = bpf_get_current_task();

	note_peaks(process_of(task), task);
	return 0;
}

/* Until 3ca55ca225d7 "exit: move and extend sched_process_exit() tracepoint" (6.16), exit fires with the memory gone. */
SEC("fentry/taskstats_exit") int jobacct_peaks(uint64_t *context)
{
	uint64_t task = bpf_get_current_task();

	note_peaks(process_of(task), task);
	return 0;
}

/* rw_verify_area comes before every call that adds to rchar or wchar, but may be inlined. This is its last step. */
SEC("fentry/security_file_permission") int jobacct_file(uint64_t *context)
{
	file_is_used((struct file *)context[0], context[1] >> 1 & 1); /* MAY_WRITE */
	return 0;
}

SEC("fexit/do_splice") int jobacct_splice(uint64_t *context)
{
	bytes_are_spliced(ARGUMENT(0), ARGUMENT(2), context[6]);
	return 0;
}

SEC("fexit/vfs_copy_file_range") int jobacct_range(uint64_t *context)
{
	range_is_copied(ARGUMENT(0), context[6]);
	return 0;
}

SEC("fexit/lookup_ioctx") int jobacct_aio_start(uint64_t *context)
{
	aio_context_is_found(ARGUMENT(1));
	return 0;
}

SEC("fentry/aio_complete_rw") int jobacct_aio_end(uint64_t *context)
{
	aio_completes(ARGUMENT(0), context[1]);
	return 0;
}

SEC("tp_btf/io_uring_create") int jobacct_ring(uint64_t *context)
{
	ring_is_made();
	return 0;
}

SEC("tp_btf/io_uring_complete") int jobacct_ring_end(uint64_t *context)
{
	ring_completes(ARGUMENT(1));
	return 0;
}

SEC("tp_btf/sock_send_length") int jobacct_sent(uint64_t *context)
{
	socket_is_used((struct sock *)context[0], WRITING, context[1], 0);
	return 0;
}

SEC("tp_btf/sock_recv_length") int jobacct_received(uint64_t *context)
{
	socket_is_used((struct sock *)context[0], READING, context[1], context[2]);
	return 0;
}

/* Those two came with 6.3. Until 6.5, sendfile and splice went round them, by sendpage. */
#define SOCKET_CALL(name, function, direction, result, flags) \
	SEC("fexit/" function) int jobacct_##name(uint64_t *context) \
	{ \
		socket_is_used(((struct socket *)context[0])->sk, direction, context[result], flags); \
		return 0; \
	}
SOCKET_CALL(send4, "inet_sendmsg", WRITING, 3, 0)
SOCKET_CALL(send6, "inet6_sendmsg", WRITING, 3, 0)
SOCKET_CALL(receive4, "inet_recvmsg", READING, 4, context[3])
SOCKET_CALL(receive6, "inet6_recvmsg", READING, 4, context[3])
SOCKET_CALL(send_page, "inet_sendpage", WRITING, 5, 0)
