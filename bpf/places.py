"""Where each optional program attaches, and which of them suit a kernel."""

import re
from collections.abc import Callable, Collection

# The programs that a kernel may lack the place for, each with its place.
TRACEPOINTS = {
    "mem": "mod_memcg_lruvec_state",
    "isolate": "mm_collapse_huge_page_isolate",
    "collapse": "mm_collapse_huge_page",
    "migrate": "sched_migrate_task",
    "ring": "io_uring_create",
    "ring_end": "io_uring_complete",
    "sent": "sock_send_length",
    "received": "sock_recv_length",
}
FUNCTIONS = {
    "mem_fn": "__mod_memcg_lruvec_state",
    "charge": "page_counter_try_charge",
    "uncharge": "page_counter_uncharge",
    "unmap": "tlb_gather_mmu",
    "teardown": "tlb_gather_mmu_fullmm",
    "advise": "do_madvise",
    "thp": "do_huge_pmd_anonymous_page",
    "split": "deferred_split_folio",
    "split_old": "deferred_split_huge_page",
    "hugetlb": "hugetlb_fault",
    "peaks": "taskstats_exit",
    "file": "security_file_permission",
    "splice": "do_splice",
    "range": "vfs_copy_file_range",
    "aio_start": "lookup_ioctx",
    "aio_end": "aio_complete_rw",
    "send4": "inet_sendmsg",
    "send6": "inet6_sendmsg",
    "receive4": "inet_recvmsg",
    "receive6": "inet6_recvmsg",
    "send_page": "inet_sendpage",
}
_BATCH_POINTS = ("charge", "uncharge", "unmap", "teardown", "advise", "migrate")
_HUGE_PAGE_POINTS = ("thp", "split", "split_old")
_SOCKET_CALLS = ("send4", "send6", "receive4", "receive6")
_BATCH_CALLS = ("sweep", "copy", "tidy")
CALLED = (*_BATCH_CALLS, "marks")
GROUPS = {
    "batches": (*_BATCH_POINTS, *_HUGE_PAGE_POINTS),
    "changes": ("mem", "mem_fn", "isolate", "collapse"),
    "hugetlb": ("hugetlb",),
    "files": ("file",),
    "calls": ("splice", "range", "aio_start", "aio_end"),
    "rings": ("ring", "ring_end"),
    "sockets": ("sent", "received", *_SOCKET_CALLS, "send_page"),
}
TRAFFIC_GROUPS = ("files", "calls", "rings", "sockets")

# Names in the kernel's BTF, each of which came with a feature.
DIRECT_READS = "bpf_rdonly_cast"
CALLBACKS = "BPF_FUNC_for_each_map_elem"  # 5.13, so global functions take pointers too
_ALLOCATOR = "bpf_mem_alloc"  # see HASH_FLAGS in bcc_shim.h
_EARLY_EXIT = "trace_event_raw_sched_process_exit"  # see jobacct_peaks
SIGNS = (DIRECT_READS, CALLBACKS, _ALLOCATOR, _EARLY_EXIT, FUNCTIONS["send_page"])


def has_hugetlb_pool() -> bool:
    with open("/proc/meminfo", "rb") as file:
        return re.search(rb"^Hugetlb: +[1-9]", file.read(), re.MULTILINE) is not None


def wanted_here(signs: Collection[str], allows_fentry: bool) -> set[str]:
    """Each program adds to the time of a load, so those that would serve nothing here are left out."""
    wanted = {"marks", *TRACEPOINTS, *(FUNCTIONS if allows_fentry else ())}
    with open("/proc/self/cgroup", "rb") as file:
        if re.search(rb"^\d+:[^:]*\bmemory\b", file.read(), re.MULTILINE):  # cgroup v1 has the controller
            wanted -= {"marks", *GROUPS["batches"], *(() if has_hugetlb_pool() else ["hugetlb"])}
    if _ALLOCATOR not in signs:  # the programs that Python runs would raise a kernel warning, even if they were refused
        wanted -= set(GROUPS["batches"])
    if _EARLY_EXIT in signs:
        wanted.discard("peaks")
    if FUNCTIONS["send_page"] not in signs:  # libbpf would search every module for it
        wanted.discard("send_page")
    return wanted


def outside_modules(wanted: set[str], names_among: Callable[..., set[str]]) -> set[str]:
    """Without the programs whose places the kernel's own BTF does not name."""
    names = FUNCTIONS | {program: f"btf_trace_{place}" for program, place in TRACEPOINTS.items()}
    known = names_among(*names.values())
    return wanted - {program for program, name in names.items() if name not in known}


def fork_tracepoint(signs: Collection[str]) -> str:
    """From 7.0 a program can be preempted, and the kernel then skips it for that CPU's other tasks.

    The first of these fires under the scheduler's lock, where that cannot happen, but where only BPF's own allocator is
    safe. Both fire in the parent, before the child runs.
    """
    return "sched_wakeup_new" if _ALLOCATOR in signs else "task_newtask"


def choose(wanted: Collection[str], exists: Callable[[str], bool]) -> set[str]:
    def found(*names: str) -> set[str]:
        return {name for name in names if name in wanted and exists(name)}

    def every(*names: str) -> set[str]:
        return set(names) if len(found(*names)) == len(names) else set()

    chosen = found("hugetlb", "peaks", "file") | every(*GROUPS["calls"]) | every(*GROUPS["rings"])
    if sockets := every("sent", "received") or every(*_SOCKET_CALLS):
        chosen |= sockets | found("send_page")
    if changes := found("mem") or found("mem_fn"):
        chosen |= changes | found("isolate", "collapse")
    if every(*_BATCH_POINTS):
        chosen |= {*_BATCH_POINTS, *_BATCH_CALLS, *found(*_HUGE_PAGE_POINTS)}
    elif "marks" in wanted:
        chosen.add("marks")
    return chosen
