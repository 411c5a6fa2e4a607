"""The memory of one watch: what the hooks counted, mended where they are blind, and how sure it is (docs/memory.md)."""

import contextlib
import os
from typing import Any

from jobacct.bpf.hooks import Hooks
from jobacct.bpf.libbpf import library
from jobacct.cgroup import readers
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Source
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.shares import Known, shares_of
from jobacct.collector.trackers.bpf_events import PAGE
from jobacct.collector.trackers.table import ProcessTable, Scope

_DRIFT_PROOF_S = 5.0
_CPUS = os.cpu_count() or 1
# How far below the truth the kernel's cheap reading of one process's RSS can be.
RSS_ERROR_PAGES = _CPUS * max(32, 2 * _CPUS)
_SHMEM_ERROR_PAGES = _CPUS * 256  # the same for the node's Shmem
_STAT_LAG_PAGES = 32  # what each CPU may hold back from memory.stat
_FEW_MIB_PAGES = (4 << 20) // PAGE


def tolerance_pages(peak_pages: int) -> int:
    """How far off a peak may be, and still be called exact."""
    return max(peak_pages // 100, _FEW_MIB_PAGES)


class WatchedMemory:
    def __init__(self, hooks: Hooks, watch: Any, scope: Scope, table: ProcessTable) -> None:
        lib = library()
        self._hooks, self._watch, self._scope, self._table = hooks, watch, scope, table
        self._by_batches, self._own_memcg = (
            bool(watch.flags & lib.WATCH_BATCHES),
            bool(watch.flags & lib.WATCH_OWN_MEMCG),
        )
        self.is_followed = self._by_batches or bool(watch.flags & lib.WATCH_CHANGES)
        self._excess: tuple[float, int] | None = None  # since when, and the least that it has been
        self._frees_lazily = False
        self._seed_error_pages = 0
        self._counts_swap = bool(self._own_memcg and scope.cgroup and scope.cgroup.has("memory.swap.current"))
        if scope.cgroup and self._by_batches:  # so that what the idle hold counts too
            for name in scope.cgroup.subtree():
                with contextlib.suppress(OSError):
                    hooks.memory.sweep(fd := os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=scope.cgroup.fd))
                    os.close(fd)
            self.sweep()
        self._charged_pages = watch.charged_peak_pages  # before we came

    def hold_shared(self, least_bytes: int) -> None:
        """With no memcg, only an earlier collector knows what the scope has put in tmpfs files."""
        if not self._own_memcg:
            self._watch.shmem_bias += max(least_bytes // PAGE - self.shmem_pages(), 0)

    def seed(self) -> None:
        """Start from what the cgroup already holds, if the hooks report only changes."""
        cgroup, watch = self._scope.cgroup, self._watch
        if self._by_batches or not cgroup:
            return
        stat = readers.read_memory_stat(cgroup)
        if held := stat if stat.anon is not None else shares_of(cgroup.pids()):
            watch.anon_bias = (held.anon or 0) // PAGE - watch.anon_pages
            watch.shmem_bias = (held.shmem or 0) // PAGE - watch.shmem_pages
            if held.anon or held.shmem:
                self._seed_error_pages = _CPUS * _STAT_LAG_PAGES

    def sweep(self) -> None:
        if self._own_memcg and self._scope.cgroup:
            self._hooks.memory.sweep(self._scope.cgroup.fd, self._watch.handle)

    @property
    def level_pages(self) -> int:
        watch = self._watch
        return int(max(watch.anon_pages + watch.anon_bias - max(watch.lazy_pages, 0), 0) + max(self.shmem_pages(), 0))

    def figures(self, anon_before: int, new_interval: bool, known: Known) -> Figures:
        """After `sweep`. `anon_before` is the watch's count from before its `living` was filled."""
        watch, figures = self._watch, Figures()
        if watch.charged_peak_pages:  # the kernel keeps these even where it has no file for them
            figures["memory.charged_peak_bytes"] = watch.charged_peak_pages * PAGE, "exact"
            if self._counts_swap:
                figures["memory.swap_peak_bytes"] = watch.swap_peak_pages * PAGE, "exact"
        if self._by_batches and self.is_followed:
            self.is_followed = watch.charged_peak_pages <= self._charged_pages or self._hooks.memory.sees_charges()
        if not self.is_followed or watch.crowded:
            return figures
        self.mend_drift(min(anon_before, watch.anon_pages))
        self._check_lazy_pages(known)
        shmem, now, interval_peak = max(self.shmem_pages(), 0), self.level_pages, watch.interval_peak_pages
        if new_interval:
            watch.interval_peak_pages = 0
        if now - now // 128 > watch.dated_pages:  # a correction of ours has raised it
            watch.dated_pages, watch.peak_shmem_pages, watch.peak_ns = now, shmem, int(now_s() * 1e9)
        if now > watch.peak_pages:
            watch.peak_pages = now
        peak = watch.peak_pages
        bound = max(watch.gross_peak_pages, peak) + self._error_pages()
        is_near = bound - peak <= tolerance_pages(peak)
        source: Source = "exact" if self._own_memcg and is_near else "attributed"
        pages = {"current": now, "peak": peak, "interval_peak": max(interval_peak, now), "shared": shmem}
        pages |= {} if is_near else {"peak_bound": bound}
        pages |= {"peak_shared": max(watch.peak_shmem_pages, 0)} if watch.peak_ns else {}
        figures |= {f"memory.{name}_bytes": (count * PAGE, source) for name, count in pages.items()}
        figures["memory.followed_peak_bytes"] = peak * PAGE, source  # these two are not in the record
        figures["memory.gross_peak_bytes"] = bound * PAGE, source
        if watch.peak_ns:
            figures["memory.peak_at_s"] = self._table.since_start_s(watch.peak_ns / 1e9), source
        return figures

    def job_peak(self) -> Figures:
        """Of a watch on a whole job. Nothing checks its lazily freed pages, so they count."""
        self.sweep()
        peak = self._watch.gross_peak_pages
        source: Source = "exact" if self._error_pages() <= tolerance_pages(peak) else "attributed"
        return {} if self._watch.crowded else {"memory.job_peak_bytes": (peak * PAGE, source)}

    def _error_pages(self) -> int:
        """What can have been waiting on the CPUs, not yet passed on, at the peak."""
        watch = self._watch
        if not self._by_batches:
            return _CPUS * (self._hooks.memory.gathered_pages - 1) + self._seed_error_pages
        at_once = min(_CPUS, watch.most_running + watch.threads) if watch.started else _CPUS
        return int(at_once * max(library().CHARGE_BATCH_PAGES, watch.largest_unseen_pages))

    def _check_lazy_pages(self, known: Known) -> None:
        """A write takes a lazily freed page back with no fault, so only the page tables know how many are left."""
        watch = self._watch
        before = watch.lazy_pages
        notable = tolerance_pages(watch.peak_pages) // 2
        self._frees_lazily |= before > notable
        if self._frees_lazily and (shares := shares_of(self._table.pids_of(self._scope), known)):
            self.sweep()
            found, now = shares.lazy // PAGE, watch.lazy_pages
            watch.lazy_pages = found if now == before else now - max(min(before, now) - found, 0)
            self._frees_lazily = found > notable

    def shmem_pages(self) -> int:
        """Without a memcg, tmpfs files that an outsider removes stay on the bill. Only the node's total bounds it."""
        watch = self._watch
        pages: int = watch.shmem_pages + watch.shmem_bias
        if pages > _SHMEM_ERROR_PAGES and not self._own_memcg:
            node_bytes = procfs.node_shmem_bytes()
            if node_bytes is not None and pages > (most := node_bytes // PAGE + _SHMEM_ERROR_PAGES):
                watch.shmem_bias -= pages - most
                return most
        return pages

    def mend_drift(self, anon_pages: int) -> None:
        """Without a memcg, pages that an outsider frees stay on the bill. The living's RSS bounds what can be true.

        Memory that is being torn down looks the same for a moment, so only an excess that lasts is written off.
        """
        watch = self._watch
        if self._own_memcg or watch.untracked:
            return
        excess = anon_pages + watch.anon_bias - watch.living.anon_pages - watch.living.processes * RSS_ERROR_PAGES
        (since, least), self._excess = self._excess or (now_s(), excess), None
        if excess > 0 and now_s() - since >= _DRIFT_PROOF_S:
            watch.anon_bias -= min(least, excess)
        elif excess > 0:
            self._excess = since, min(least, excess)
