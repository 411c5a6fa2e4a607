"""The polling tracker. It needs no privilege and no cgroup, and sees only what is there when it looks."""

import os
from collections import defaultdict
from collections.abc import Hashable
from resource import struct_rusage

from jobacct.collector.core.figures import Figures
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.procfs import Stat
from jobacct.collector.trackers import procstat
from jobacct.collector.trackers.base import Living, ScopeReading, Setup
from jobacct.collector.trackers.counter_sum import Count, CounterSum
from jobacct.collector.trackers.proc_scan import ScanningTracker, Sighting
from jobacct.collector.trackers.table import Node, Scope

_IO = tuple(f"io.{name}" for name in procstat.IoCounters._fields)
_BUSY_CPUS = 4


class _PolledProcess:
    """A process from when we first see it until it has been reaped."""

    def __init__(self, stat: Stat, node: Node) -> None:
        self.stat, self.node = stat, node
        self.parent: Hashable = None  # who would reap it now
        self.counters: dict[str, tuple[float, float]] = {}  # its own, and its reaped children's
        self.memory_bytes: int | None = None  # by one of Slurm's measures
        self.rss_bytes = self.virtual_bytes = self.table_bytes = 0
        self.busy = self.ended = self.has_rusage = self.io_is_fresh = self.traceable = False

    def is_same(self, stat: Stat) -> bool:
        return stat.start_ticks == self.stat.start_ticks


class _PolledTotals:
    def __init__(self) -> None:
        self.counter_sums: dict[str, CounterSum] = defaultdict(CounterSum)
        self.sums: dict[str, float] = {}
        self.members: list[_PolledProcess] = []
        self.left = self.most_running = 0

    def add_up(self) -> None:
        self.most_running = max(self.most_running, sum(not member.ended for member in self.members))
        for key in self.counter_sums.keys() | {key for member in self.members for key in member.counters}:
            entries: dict[Hashable, Count] = {
                member.stat.key: Count(member.parent, *member.counters.get(key, (0, 0))) for member in self.members
            }
            self.sums[key] = max(self.counter_sums[key].update(entries), 0)


def _counters_of(rusage: struct_rusage, with_io: bool) -> dict[str, float]:
    counters = {"cpu.user_s": rusage.ru_utime, "cpu.system_s": rusage.ru_stime, "memory.major_faults": rusage.ru_majflt}
    if with_io:
        counters |= {"io.block_read_bytes": rusage.ru_inblock * 512, "io.block_write_bytes": rusage.ru_oublock * 512}
    return counters


class ProcTracker(ScanningTracker[_PolledTotals]):
    name = "proc"
    polls = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, _PolledTotals, with_zombies=True)
        self._measure = setup.settings.proc_memory
        self._members: dict[int, _PolledProcess] = {}  # by pid, parents first
        self._reaped: dict[Scope, _PolledProcess] = {}  # tasks whose rusage is about to come
        if setup.step.cgroup is None:
            self.blind_spot = "measured by polling alone: what orphans used since they were last seen may be missing"

    def task_began(self, task: Scope, may_have_run: bool) -> None:
        stat = self._scan.add_root(task)
        if may_have_run:
            self._poll(adopting=task)
        elif stat:
            self._members[stat.pid] = self._admit(Sighting(stat, task), None)
            totals = self._totals[self._step]
            totals.most_running = max(totals.most_running, len(self._table.living))

    def adopt_step(self) -> None:
        self._poll(adopting=self._step)

    def before_reaping(self, task: Scope) -> None:
        if member := self._last_look(task.pid or 0):
            self._reaped[task] = member

    def after_reaping(self, task: Scope, wait_status: int, rusage: struct_rusage) -> None:
        if member := self._reaped.pop(task, None):
            self._take_rusage(member, wait_status, rusage)

    def reap_orphan(self, pid: int) -> None:
        """One that no poll saw costs no reading of /proc, since a job can make them fast."""
        member = self._last_look(pid)
        _, wait_status, rusage = os.wait4(pid, 0)
        if member:
            member.parent = None
            self._take_rusage(member, wait_status, rusage)
            return
        task = self._scan.only_task
        for scope in filter(None, (self._step, task)):
            for key, total in _counters_of(rusage, with_io=True).items():
                self._totals[scope].counter_sums[key].add(total)
        self._table.weigh_unknown(task or self._step, rusage.ru_maxrss * 1024)

    def _last_look(self, pid: int) -> _PolledProcess | None:
        member = self._members.get(pid)
        if not (member and (stat := procfs.status(pid)) and member.is_same(stat)):
            return None
        self._look(member, stat)
        return member

    def _take_rusage(self, member: _PolledProcess, wait_status: int, rusage: struct_rusage) -> None:
        counters, process, member.has_rusage = member.counters, member.node.process, True
        # Most kernels let only root read a zombie's I/O.
        for key, total in _counters_of(rusage, with_io=not member.io_is_fresh).items():
            own = min(counters.get(key, (0, 0))[0], total)
            counters[key] = own, total - own
        if not member.stat.has_reaped:
            procstat.raise_peak(process, rusage.ru_maxrss * 1024)
            self._table.weigh(member.node)
        else:
            self._table.weigh_unknown(member.node.task or self._step, rusage.ru_maxrss * 1024)
        self._end(member, now_s(), wait_status)

    def _admit(self, sighting: Sighting, parent: _PolledProcess | None) -> _PolledProcess:
        node = self._table.start_from(sighting.stat, parent and parent.stat.key, sighting.task)
        node.process.argv = None
        return _PolledProcess(sighting.stat, node)

    def _poll(self, adopting: Scope | None = None) -> None:
        before, members = self._members, dict[int, _PolledProcess]()
        known = {pid: member.is_same for pid, member in before.items()}
        for sighting in self._scan.take(known, lambda pid: before[pid].node.task):
            pid, parent = sighting.stat.pid, members.get(sighting.stat.parent)
            # Again, and parents first: a child that is reaped meanwhile is then missed for once, never doubled.
            if not (stat := procfs.status(pid)) or stat.key != sighting.stat.key:
                continue
            new = pid not in before or not before[pid].is_same(stat)
            if new and sighting.left:
                continue
            member = self._admit(sighting, parent) if new else before[pid]
            member.parent = parent and parent.stat.key
            if sighting.left:
                member.node.process.left = True
                for totals in self._totals_of(member.node):
                    totals.left += 1
                continue
            joins = sighting.task is not None and member.node.task is not sighting.task
            if sighting.task and joins:
                self._table.assign(member.node, sighting.task)
            self._look(member, stat)
            if adopting and (new or joins):  # the children that it reaped before it came are not the step's
                for totals in self._totals_of(member.node)[0 if new else 1 :]:
                    for key, (_, reaped) in member.counters.items():
                        totals.counter_sums[key].add(-reaped)
            if stat.ended:
                self._end(member, None, stat.wait_status or (0 if member.traceable else None))
            members[pid] = member
        gone = [member for pid, member in before.items() if members.get(pid) is not member]
        for member in gone:
            self._end(member, None, None)
        self._members = members
        self._add_up([*(member for member in gone if member.has_rusage), *members.values()])
        self._oom.polled()

    def _add_up(self, members: list[_PolledProcess]) -> None:
        for totals in self._totals.values():
            totals.members = []
        for member in members:
            for totals in self._totals_of(member.node):
                totals.members.append(member)
        for totals in self._totals.values():
            totals.add_up()

    def _look(self, member: _PolledProcess, stat: Stat) -> None:
        process, counters = member.node.process, member.counters
        member.stat = stat
        counters["cpu.user_s"] = stat.user_s, stat.reaped_user_s
        counters["cpu.system_s"] = stat.system_s, stat.reaped_system_s
        counters["memory.major_faults"] = stat.major_faults, stat.reaped_major_faults
        if member.ended:
            return
        cpu_s = procstat.cpu_clock_s(stat.pid) or process.cpu_s
        member.busy, process.cpu_s = cpu_s != process.cpu_s, cpu_s
        tid = procfs.living_thread(stat)
        if member.busy or not cpu_s or not member.io_is_fresh:  # these cannot change while it sleeps
            self._look_at_io(member)
            argv, truncated = procstat.read_argv(tid) if self._table.keep_argv else (None, False)
            if stat.comm != process.comm or argv:
                self._table.execed(stat.key, stat.comm, argv, truncated)
        member.memory_bytes, member.rss_bytes, member.virtual_bytes, member.table_bytes = None, 0, 0, 0
        if procfs.is_in_parents_memory(stat):
            return
        if memory := procstat.read_memory(tid):
            procstat.weigh(self._table, member.node, memory)
            member.rss_bytes, member.virtual_bytes = memory.rss_bytes, memory.virtual_bytes
            member.table_bytes = memory.table_bytes
            member.memory_bytes = memory.anon_bytes if self._measure == "noshared" else memory.rss_bytes

    def _look_at_io(self, member: _PolledProcess) -> None:
        stat, process = member.stat, member.node.process
        alone = procstat.own_io(stat)
        whole = procstat.read_io(stat.pid) if stat.has_reaped else alone
        member.io_is_fresh = whole is not None
        member.traceable |= member.io_is_fresh
        if not whole or not alone:
            return
        own = [max(now, int(member.counters.get(key, (0, 0))[0])) for key, now in zip(_IO, alone, strict=True)]
        for key, mine, total in zip(_IO, own, whole, strict=True):
            member.counters[key] = mine, total - mine
        process.read_bytes, process.write_bytes = own[:2]

    def _end(self, member: _PolledProcess, end_s: float | None, wait_status: int | None) -> None:
        if not member.ended:
            member.ended = True
            self._oom.examine(member.node.process, wait_status)
            self._table.end(member.stat.key, end_s, wait_status)

    def read(self, new_interval: bool) -> dict[Scope, ScopeReading]:
        self._poll()
        return {scope: self._reading(scope, totals) for scope, totals in self._totals.items()}

    def _reading(self, scope: Scope, totals: _PolledTotals) -> ScopeReading:
        running = [member for member in totals.members if not member.ended]
        known: dict[str, float] = {key: round(v, 6) if key.endswith("_s") else int(v) for key, v in totals.sums.items()}
        if "cpu.user_s" in known:
            known["cpu.total_s"] = round(known["cpu.user_s"] + known["cpu.system_s"], 6)
        known["processes.count"] = self._table.count if scope is self._step else scope.started
        known["processes.running"] = len(running)
        if known["processes.count"]:
            known["processes.peak"] = max(totals.most_running, 1)
        if totals.left:
            known["processes.left"] = totals.left
        sizes = [member.memory_bytes for member in running if member.memory_bytes is not None]
        if sizes or not running:
            known["memory.kernel_bytes"] = sum(member.table_bytes for member in running)
            known["memory.virtual_bytes"] = sum(member.virtual_bytes for member in running)
            if self._measure != "pss":
                known["memory.current_bytes"] = sum(sizes)
        if self._measure != "pss" and scope.largest.rss_bytes:
            known["memory.peak_bytes"] = scope.largest.rss_bytes if self._measure == "rss" else sum(sizes)
        figures: Figures = {key: (value, "sampled") for key, value in known.items()}
        return ScopeReading(figures, tuple(member.stat.cpu for member in running if member.busy)[:_BUSY_CPUS])

    def living(self) -> list[Living]:
        self._poll()
        return self.last_living()

    def last_living(self) -> list[Living]:
        return [Living(member.node, member.rss_bytes) for member in self._members.values() if not member.ended]

    def close(self, forked: bool = False) -> None:
        self._members.clear()
