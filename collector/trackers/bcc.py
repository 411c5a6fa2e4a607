"""The eBPF tracker for kernels without BTF: the same events, but the living and their memory come from /proc."""

from collections.abc import Collection
from typing import Any

from jobacct.bpf.bcc_loader import BccLoader
from jobacct.bpf.libbpf import ffi
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.procfs import TICKS_PER_S
from jobacct.collector.trackers import procstat
from jobacct.collector.trackers.base import Living, ScopeReading, Setup
from jobacct.collector.trackers.bpf import BpfTracker
from jobacct.collector.trackers.bpf_events import PAGE, EventReader
from jobacct.collector.trackers.proc_scan import ProcScan
from jobacct.collector.trackers.table import Node, Scope


class _Events(EventReader):
    """A process that was there before its watch is keyed by pid and start, until its first event gives the real id."""

    def _start(self, event: Any) -> Node:
        if found := self._table.living.pop(self._listed_as(event), None):
            self._table.living[event.id] = found
        return super()._start(event)

    def _listed_as(self, event: Any) -> object:
        return event.pid, event.start_ns * TICKS_PER_S // 10**9


class BccTracker(BpfTracker):
    name = "bcc"
    _loader, _event_reader = BccLoader, _Events

    def __init__(self, setup: Setup) -> None:
        if setup.step.cgroup is None:
            raise UnavailableError("it needs a cgroup for the step")
        self._scan = ProcScan(setup.step)
        self._cpu_s: dict[int, float | None] = {}  # by pid, at the last reading
        super().__init__(setup)
        self._opened_ticks = now_s() * TICKS_PER_S  # the hooks count every later process, even if its event is lost

    def add_task(self, task: Scope) -> None:
        super().add_task(task)
        self._scan.tasks.append(task)

    def remove_task(self, task: Scope) -> None:
        super().remove_task(task)
        self._scan.remove_task(task)

    def _adopt(self) -> None:
        self._list()

    def _visit(self, watches: Collection[Any]) -> None:
        seen: dict[int, tuple[Any, procstat.MemorySizes | None]] = {}
        cpu_before, self._cpu_s = self._cpu_s, {}
        for scope, watch in self._watches.items():
            watch.living = ffi.new("struct living *")[0]
            living, counters = watch.living, watch.living.counters
            for pid in scope.cgroup.pids() if scope.cgroup else ():
                if pid not in seen:
                    threads = procstat.running_threads(pid)
                    seen[pid] = list(threads.values()), procstat.read_memory(next(iter(threads), pid))
                    self._cpu_s[pid] = procstat.cpu_clock_s(pid)
                readings, memory = seen[pid]
                for stat, io in readings:
                    counters.rchar += io.read_bytes
                    counters.wchar += io.write_bytes
                    counters.read_bytes += io.block_read_bytes
                    counters.write_bytes += max(io.block_write_bytes, 0)
                    counters.cancelled_write_bytes += max(-io.block_write_bytes, 0)
                    counters.maj_flt += stat.major_faults
                if readings and self._cpu_s[pid] != cpu_before.get(pid) and living.busy_threads < len(living.busy_cpu):
                    living.busy_cpu[living.busy_threads] = readings[0][0].cpu
                    living.busy_threads += 1
                if memory:
                    living.processes += 1
                    living.vm_pages += memory.virtual_bytes // PAGE
                    living.table_kib += memory.table_bytes >> 10
                    living.resident_pages += (memory.peak_rss_bytes + memory.beside_bytes) // PAGE

    def read(self, new_interval: bool) -> dict[Scope, ScopeReading]:
        if self._unenrolled():
            self._list()
        readings = super().read(new_interval)
        unenrolled = [node for node in self._unenrolled() if (node.start_ticks or 0) <= self._opened_ticks]
        for scope in self._watches:
            figures, is_step = readings[scope].figures, scope is self._step
            more = sum(1 for node in unenrolled if is_step or node.task is scope)
            for key in ("processes.count", "processes.running"):
                figures[key] = figures[key][0] + more, figures[key][1]
        return readings

    def _unenrolled(self) -> list[Node]:
        return [node for key, node in self._table.living.items() if isinstance(key, tuple)]

    def _list(self) -> dict[int, tuple[Living, int]]:
        table, found = self._table, {}
        self._catch_up()
        known, sightings = set(table.living), self._scan.take({}, lambda pid: None)
        with self._events.noting_ends() as ended:  # one may leave the cgroup just after the scan
            self._catch_up()
        keys = {(node.process.pid, node.start_ticks): key for key, node in table.living.items()}
        by_pid = {pid: key for (pid, _), key in keys.items()}
        for stat, task, _ in sightings:
            if stat.key not in keys:
                if stat.key in ended or not procstat.running_threads(stat.pid):  # or its end is about to be told
                    continue
                table.start_from(stat, by_pid.get(stat.parent), task)
                table.execed(stat.key, stat.comm, *procstat.read_argv(procfs.living_thread(stat)))
                keys[stat.key] = by_pid[stat.pid] = stat.key
            node = table.living[keys[stat.key]]
            node.start_ticks = stat.start_ticks
            memory = procstat.refresh(table, node, stat)
            found[stat.pid] = Living(node, memory.rss_bytes if memory else 0), 0
        if self._watches[self._step].lost or self._unenrolled():
            self._end_the_missing(known - {keys[one.stat.key] for one in sightings if one.stat.key in keys})
        return found

    def _end_the_missing(self, keys: set[Any]) -> None:
        """No event will come for one whose end was lost, nor for one that moved away before it was enrolled."""
        living = self._table.living
        nodes = {key: living[key] for key in keys & living.keys()}
        running = {key: procfs.is_running(node.process.pid or 0, node.start_ticks) for key, node in nodes.items()}
        self._catch_up()
        for key in nodes.keys() & living.keys():
            if not running[key] or (isinstance(key, tuple) and procstat.running_threads(key[0])):
                nodes[key].process.left = running[key]
                self._table.end(key, None, None)
