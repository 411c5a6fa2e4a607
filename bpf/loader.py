"""Loads and attaches the CO-RE object with libbpf."""

import errno
import functools
import os
import re
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from jobacct.bpf.closing import close_all
from jobacct.bpf.libbpf import BpfError, check, ffi, library

_KERNEL_TYPES = "/sys/kernel/btf/vmlinux"
_TRACING, _TRACE_FENTRY, _TRACE_ITER = 26, 24, 28
_RETURN = bytes([0x95]) + bytes(7)
_TREE_HOOKS = ("free", "exit", "exec", "move", "fork")
# The programs that a kernel may lack the place for, each with its place.
_TRACEPOINTS = {
    "mem": "mod_memcg_lruvec_state",
    "isolate": "mm_collapse_huge_page_isolate",
    "collapse": "mm_collapse_huge_page",
    "migrate": "sched_migrate_task",
    "ring": "io_uring_create",
    "ring_end": "io_uring_complete",
    "sent": "sock_send_length",
    "received": "sock_recv_length",
}
_FUNCTIONS = {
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
_CALLED = ("sweep", "copy", "tidy")
_GROUPS = {
    "batches": (*_BATCH_POINTS, *_HUGE_PAGE_POINTS),
    "changes": ("mem", "mem_fn", "isolate", "collapse"),
    "hugetlb": ("hugetlb",),
    "files": ("file",),
    "calls": ("splice", "range", "aio_start", "aio_end"),
    "rings": ("ring", "ring_end"),
    "sockets": ("sent", "received", *_SOCKET_CALLS, "send_page"),
}
TRAFFIC_GROUPS = ("files", "calls", "rings", "sockets")
_NEEDLESS_FROM = {"peaks": (6, 16), "send_page": (6, 5)}


class Loader(Protocol):
    def build_name(self) -> str:
        """Differs between builds whose programs or maps differ: only equal builds share hooks."""

    def load(self) -> dict[str, int]:
        """Load and attach, and return close-on-exec descriptors that the caller owns, by "kind:name".

        There must be "map:watches", "map:cgroups" and "map:rings", and a "link:..." for each hook. The rest may be
        missing: "link:living" is the iterator, each "prog:GROUP.NAME" is for memory.py to attach, and each other
        program for it to run.
        """


@functools.cache
def _compiled(name: str) -> bytes:
    """Read once, so that a service goes on with its own programs when an upgrade replaces the file."""
    with open(os.path.join(os.path.dirname(__file__), f"{name}.bpf.o"), "rb") as file:
        return file.read()


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def is_on_demand(name: str) -> bool:
    """Such a link may have gone while the rest stays."""
    return name.startswith("link:") and "." in name


def is_slow_link(name: str) -> bool:
    """To detach from a function, unlike from a tracepoint, takes a tenth of a second."""
    return name.startswith("link:") and re.split("[:.]", name)[-1] in _FUNCTIONS


def has_hugetlb_pool() -> bool:
    with open("/proc/meminfo", "rb") as file:
        return re.search(rb"^Hugetlb: +[1-9]", file.read(), re.MULTILINE) is not None


def _forbids_fentry() -> bool:
    """Asked with a program that has no place, which other kernels find invalid. A refused load would take 0.1 s."""
    options = ffi.new("struct bpf_prog_load_opts *", {"expected_attach_type": _TRACE_FENTRY})
    options.sz = ffi.sizeof(options[0])
    library().bpf_prog_load(_TRACING, ffi.NULL, b"Dual MIT/GPL", _RETURN, 1, options)
    return bool(ffi.errno == errno.EPERM)


def _wanted() -> set[str]:
    """Each program adds to the time of a load, so those that would serve nothing here are left out."""
    wanted = {*_TRACEPOINTS, *(() if _forbids_fentry() else _FUNCTIONS)}
    with open("/proc/self/cgroup", "rb") as file:
        if re.search(rb"^\d+:[^:]*\bmemory\b", file.read(), re.MULTILINE):  # cgroup v1 has the controller
            wanted -= {*_GROUPS["batches"], *(() if has_hugetlb_pool() else ["hugetlb"])}
    return wanted - {name for name, release in _NEEDLESS_FROM.items() if _release() >= release}


def _choose(wanted: set[str], exists: Callable[[str], bool]) -> set[str]:
    def found(*names: str) -> set[str]:
        return {name for name in names if name in wanted and exists(name)}

    def every(*names: str) -> set[str]:
        return set(names) if len(found(*names)) == len(names) else set()

    chosen = found("hugetlb", "peaks", "file") | every(*_GROUPS["calls"]) | every(*_GROUPS["rings"])
    if sockets := every("sent", "received") or every(*_SOCKET_CALLS):
        chosen |= sockets | found("send_page")
    if changes := found("mem") or found("mem_fn"):
        chosen |= changes | found("isolate", "collapse")
    if every(*_BATCH_POINTS):
        chosen |= {*_BATCH_POINTS, *_CALLED, *found(*_HUGE_PAGE_POINTS)}
    return chosen


class LibbpfLoader:
    def __init__(self) -> None:
        if not os.path.exists(_KERNEL_TYPES):
            raise BpfError(f"this kernel has no BTF ({_KERNEL_TYPES})", "use one built with CONFIG_DEBUG_INFO_BTF")
        self._objects = [_compiled(name) for name in ("direct", "tracker")[_release() < (6, 2) :]]

    def build_name(self) -> str:
        return f"libbpf-{zlib.crc32(self._objects[-1]):08x}"

    def load(self) -> dict[str, int]:
        """A kernel may have the functions and still refuse a helper, or fentry, so each try asks for less."""
        wanted, plain = _wanted(), self._objects[-1]
        lesser = wanted - set(_GROUPS["batches"])
        traffic = {name for group in TRAFFIC_GROUPS for name in _GROUPS[group]}
        tries = [(code, wanted) for code in self._objects] + [(plain, wanted - traffic)]
        tries += [(plain, lesser - more) for more in (set(), traffic, set(_FUNCTIONS), traffic.union(_FUNCTIONS))]
        for code, names in dict.fromkeys((code, frozenset(names)) for code, names in tries):
            with suppress(BpfError):
                return self._load(code, set(names))
        return self._load(plain, set())

    def _load(self, code: bytes, wanted: set[str]) -> dict[str, int]:
        lib = library()
        opened = lib.bpf_object__open_mem(code, len(code), ffi.NULL)
        if not opened:
            check(-1, "read the BPF object")
        fds: dict[str, int] = {}

        def program(name: str) -> Any:
            return lib.bpf_object__find_program_by_name(opened, f"jobacct_{name}".encode())

        def map_named(name: str) -> Any:
            return lib.bpf_object__find_map_by_name(opened, name.encode())

        def exists(name: str) -> bool:
            place = (_TRACEPOINTS | _FUNCTIONS)[name]
            return bool(lib.bpf_program__set_attach_target(program(name), 0, place.encode()) == 0)

        with ExitStack() as undo:
            undo.callback(close_all, fds)
            try:
                chosen = _choose(wanted, exists)
                for name in (*_TRACEPOINTS, *_FUNCTIONS, *_CALLED):
                    lib.bpf_program__set_autoload(program(name), name in chosen)
                for name in () if "sweep" in chosen else ("tallies", "tallies_pool", "sightings", "sightings_pool"):
                    lib.bpf_map__set_max_entries(map_named(name), 1)
                if lib.bpf_object__load(opened) < 0:
                    raise _refusal(ffi.errno)
                for name in ("watches", "cgroups", "rings", "layouts", "filesystems"):
                    fds[f"map:{name}"] = os.dup(lib.bpf_map__fd(map_named(name)))
                for name in _TREE_HOOKS:
                    link = lib.bpf_raw_tracepoint_open(ffi.NULL, lib.bpf_program__fd(program(name)))
                    fds[f"link:{name}"] = check(link, f"attach the {name} hook")
                for name in sorted(chosen):
                    fd = lib.bpf_program__fd(program(name))
                    if name != "peaks":
                        group = next((f"{group}." for group, names in _GROUPS.items() if name in names), "")
                        fds[f"prog:{group}{name}"] = os.dup(fd)
                    elif (link := lib.bpf_raw_tracepoint_open(ffi.NULL, fd)) >= 0:
                        fds["link:peaks"] = link
                iterator = lib.bpf_link_create(lib.bpf_program__fd(program("living")), 0, _TRACE_ITER, ffi.NULL)
                fds["link:living"] = check(iterator, "attach the task iterator")
            finally:
                lib.bpf_object__close(opened)
            undo.pop_all()
        return fds


def _refusal(number: int) -> BpfError:
    if number == errno.EPERM:
        fix = "run as root, outside a user namespace or seccomp filter"
        return BpfError("the kernel does not let this process load BPF", fix)
    return BpfError(
        f"the kernel refused the BPF programs ({os.strerror(number)})", "JOBACCT_BPF_LOG=1 shows its reasons"
    )
