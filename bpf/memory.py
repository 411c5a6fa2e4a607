"""The hooks that follow memory: attached only while somebody needs them, and trusted only once they are proved."""

import contextlib
import mmap
import os
import resource
from collections.abc import Callable, Iterator
from typing import Any

from jobacct.bpf import commands
from jobacct.bpf.libbpf import ffi, library
from jobacct.bpf.links import Links

_TRIES = 8
_MADV_FREE = 8  # a Python that was built against old headers lacks it
# The known allocations, in pages. They differ enough that no counter which moves with two of them passes for one.
_ANON, _LAZY, _SHMEM = 300, 150, 700
_SLACK = 40  # the kernel's own batches, and what Python allocates meanwhile


class MemoryHooks:
    """A method is WATCH_BATCHES or WATCH_CHANGES. Call `follow` with the registry's mutex held."""

    gathered_pages = max((64 << 10) // mmap.PAGESIZE, 1)  # by each CPU, before changes.h passes them on

    def __init__(self, fds: dict[str, int], links: Links, node: Any, as_prover: Callable[[int], Any]) -> None:
        self._lib, self._fds, self._links, self._node, self._as_prover = library(), fds, links, node, as_prover

    def follow(self, method: int) -> bool:
        """Whether the method works here. The first collector to ask finds out for all."""
        node, group = self._node, _group(method)
        self.tidy()  # what was left while no hook was attached is out of date
        if node.tried & method:
            return bool(node.proven & method) and self._links.attach(group)
        node.gathered_pages, works = self.gathered_pages, False
        with contextlib.suppress(OSError):  # after a passing fault, the next collector tries again
            is_ready = group == "changes" or ("prog:copy" in self._fds and _tried(self._find_layout))
            works = is_ready and self._links.attach(group) and _tried(lambda: self._sees_a_spike(method))
            node.proven |= method * works
            node.tried |= method
        if not works:
            self._links.detach(group)
        return works

    def has_failed(self, method: int) -> bool:
        """Whether this kernel has its programs, and they could not be attached or proved."""
        return not self._node.proven & method and bool(self._links.programs(_group(method)))

    def sees_charges(self) -> bool:
        """Ask once a memcg has been charged. A collector in the root memcg could not prove this hook."""
        if not self._node.has_seen_a_charge:
            self._node.proven &= ~self._lib.WATCH_BATCHES
        return bool(self._node.has_seen_a_charge)

    def sweep(self, cgroup_fd: int, handle: int = 0) -> None:
        """Bring a memcg's watches up to date with all its CPUs. The watch named also gets the kernel's own peaks."""
        self._run("sweep" if "prog:sweep" in self._fds else "marks", cgroup_fd, handle)

    def tidy(self) -> None:
        self._run("tidy")

    def _run(self, name: str, *arguments: int) -> None:
        if f"prog:{name}" in self._fds:
            commands.run(self._fds[f"prog:{name}"], arguments)

    def _copy_counters(self) -> Any:
        layout = ffi.new("struct layout *")
        self._run("copy")
        self._lib.bpf_map_lookup_elem(self._fds["map:layouts"], ffi.new("uint32_t *"), layout)
        return layout

    def _find_layout(self) -> bool:
        """Counters that move alike, as the page cache's does with shared memory, come before the one we want."""
        before = self._copy_counters()
        with _touched(_ANON, mmap.MAP_PRIVATE) as pages, _touched(_SHMEM, mmap.MAP_SHARED) as shared:
            shared.madvise(mmap.MADV_DONTNEED)  # or they would count as mapped too
            pages.madvise(_MADV_FREE, 0, _LAZY * mmap.PAGESIZE)
            layout = self._copy_counters()
        moved = [(8 * at, now - then) for at, (now, then) in enumerate(zip(layout.copy, before.copy, strict=True))]
        for name, amount, is_event in ("anon_at", _ANON, False), ("shmem_at", _SHMEM, False), ("lazy_at", _LAZY, True):
            found = [
                at for at, change in moved if abs(change - amount) < _SLACK and (at >= layout.events_at) == is_event
            ]
            if not found:
                return False
            setattr(layout, name, found[-1])
        return bool(self._lib.bpf_map_update_elem(self._fds["map:layouts"], ffi.new("uint32_t *"), layout, 0) == 0)

    def _sees_a_spike(self, method: int) -> bool:
        node = self._node
        with self._as_prover(method):
            with _touched(1, mmap.MAP_PRIVATE):  # so that what came before is seen first
                pass
            node.anon_pages = node.shmem_pages = node.lazy_pages = node.peak_pages = 0
            with _touched(_ANON, mmap.MAP_PRIVATE):
                pass
            return bool(abs(node.peak_pages - _ANON) < _SLACK)


def _group(method: int) -> str:
    return "batches" if method == library().WATCH_BATCHES else "changes"


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """This thread keeps to its CPU and, if it may, has it to itself. That lasts a few milliseconds."""
    with contextlib.ExitStack() as restore:
        restore.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, {library().sched_getcpu()})
        with contextlib.suppress(OSError):
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield


@_undisturbed()
def _tried(trial: Callable[[], bool]) -> bool:
    """Another process of our memcg can come between, so a failure counts only if nothing did."""
    failures = 0
    for _ in range(_TRIES):
        before = resource.getrusage(resource.RUSAGE_THREAD)[-2:]
        if trial():
            return True
        failures += resource.getrusage(resource.RUSAGE_THREAD)[-2:] == before
        if failures > 1:
            return False
    raise InterruptedError


def _touched(pages: int, sharing: int) -> mmap.mmap:
    block = mmap.mmap(-1, pages * mmap.PAGESIZE, sharing)
    with contextlib.suppress(OSError):  # the kernel has none
        block.madvise(mmap.MADV_NOHUGEPAGE)
    block[:: mmap.PAGESIZE] = b"x" * pages
    return block
