/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * For kernels before e5069b9c23b3 "bpf: Support pointers in global func args" (5.12).
 *
 * There a function that takes a pointer must be static, and the verifier walks it at every call. That will do for those
 * marked BY_POINTER. Those marked BY_ADDRESS are called in loops, and would take seconds to verify, so their calls go to
 * the global functions of scalar.h, which take an address or a key in place of each pointer.
 */

#define BY_POINTER static FUNCTION
#define BY_ADDRESS(name) INLINE __attribute__((unused)) int name##_by_pointer
#define FORGET(pointer) bpf_probe_read_kernel(pointer, sizeof(*(pointer)), pointer) /* see bcc_shim.h */

int chain_has_at(uint64_t chain, uint32_t handle);
int task_in_step_at(uint64_t chain, uint32_t step);
int announce_by_id(uint64_t id, uint64_t task, uint32_t handle, int kind);
int credit_at(uint32_t handle, uint64_t counters, int untracked);
int bill_at(uint32_t handle, uint64_t run, uint64_t task, int direction, uint64_t bytes);
int show_own_run(uint32_t handle, uint64_t task, int direction, uint64_t pass);
int change_pages_at(uint32_t handle, uint64_t change);

#define chain_has(chain, handle) chain_has_at(number(chain), handle)
#define task_in_step(chain, step) task_in_step_at(number(chain), step)
#define announce(process, task, handle, kind) announce_by_id((process)->id, task, handle, kind)
#define credit(handle, counters, untracked) credit_at(handle, number(counters), untracked)
#define bill(handle, run, task, direction, bytes) bill_at(handle, number(run), task, direction, bytes)
#define show_run(handle, run, task, direction, pass) show_own_run(handle, task, direction, pass)
#define change_pages(handle, change) change_pages_at(handle, number(change))

struct chain;
INLINE void extend_chain(struct chain *chain, uint64_t cgroup, uint32_t mask, uint32_t wanted);
