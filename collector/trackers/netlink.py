"""Every fork and exit without BPF: the connector says whose they are, and taskstats what each thread used."""

import os
import time
from collections.abc import Iterable
from operator import add
from resource import struct_rusage
from typing import TYPE_CHECKING, NamedTuple

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Source
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.procfs import TICKS_PER_S, Stat
from jobacct.collector.trackers import procstat
from jobacct.collector.trackers.base import SHORT_OF_ASYNC_IO, Living, ScopeReading, Setup
from jobacct.collector.trackers.proc_scan import ScanningTracker, Sighting
from jobacct.collector.trackers.table import Node, Scope

if TYPE_CHECKING:
    from jobacct.collector.trackers.netlink_sockets import ThreadExit

_BATCH = 2048
_LAST_EVENTS_S = 1.0
_BUSY_CPUS = 4
_NAP_S = 0.05
_WAKEUPS_BEFORE_A_NAP = 16
_BUFFER_PER_RING = 8  # the kernel charges a socket about that much more for an event than a ring buffer needs
_KEYS = ("cpu.user_s", "cpu.system_s", "memory.major_faults", *(f"io.{name}" for name in procstat.IoCounters._fields))


class _Use(NamedTuple):
    user_s: float = 0
    system_s: float = 0
    major_faults: float = 0
    read_bytes: float = 0
    write_bytes: float = 0
    block_read_bytes: float = 0
    block_write_bytes: float = 0


_NOTHING = _Use()


def _sum(uses: Iterable[_Use]) -> _Use:
    return _Use(*map(sum, zip(_NOTHING, *uses, strict=True)))


def _use_at_exit(exit: "ThreadExit") -> _Use:
    """The ticks only give the split, as in the kernel's own figures."""
    ticked_s = exit.user_s + exit.system_s
    run_s = exit.run_s or ticked_s
    system_s = run_s * exit.system_s / ticked_s if ticked_s else 0
    return _Use(run_s - system_s, system_s, exit.major_faults, *exit[-4:])


class _EventProcess:
    __slots__ = ("born_s", "busy_cpu", "displaced", "ended", "key", "memory", "node", "status", "threads")

    def __init__(self, key: object, node: Node, born_s: float, threads: Iterable[int]) -> None:
        self.key, self.node = key, node
        self.born_s = born_s  # it existed by then
        self.threads = dict.fromkeys(threads, _NOTHING)  # those still running, with what they had used when last seen
        self.ended: _Use | None = None
        self.status = 0
        self.displaced = False  # a thread's exec may have ended the leader, whose exit is yet to be announced
        self.memory: procstat.MemorySizes | None = None
        self.busy_cpu: int | None = None

    def is_same(self, stat: Stat) -> bool:
        known = self.node.start_ticks
        return stat.start_ticks <= self.born_s * TICKS_PER_S if known is None else stat.start_ticks == known


class _EventTotals:
    def __init__(self) -> None:
        self.ended = _NOTHING
        self.waited_user_s = self.waited_system_s = 0.0
        self.running = self.most_running = self.left = self.virtual_peak_bytes = 0

    def arrive(self) -> None:
        self.running += 1
        self.most_running = max(self.most_running, self.running)


class NetlinkTracker(ScanningTracker[_EventTotals]):
    name = "netlink"
    polls = True  # for memory

    def __init__(self, setup: Setup) -> None:
        if os.geteuid() != 0:
            raise UnavailableError("it needs root")
        from jobacct.collector.trackers import netlink_sockets  # after that test, because pyroute2 is slow to import

        self._wire = netlink_sockets
        super().__init__(setup, _EventTotals)
        self._members: dict[int, _EventProcess] = {}  # by pid
        self._borrowed = False
        self._suspended_s = 0.0  # what the connector's clock leaves out
        self._unreadable = self._mended = self._wakeups = 0
        self._window_s = 0.0
        self.lost_events = 0
        self._listener = netlink_sockets.Listener(setup.ring_bytes * _BUFFER_PER_RING)

    def task_began(self, task: Scope, may_have_run: bool) -> None:
        stat = self._scan.add_root(task)
        self._catch_up()
        if may_have_run:
            self._look()
        elif stat:
            self._adopt(Sighting(stat, task))

    def adopt_step(self) -> None:
        self._borrowed = True
        self._listener.start_afresh()  # nobody has read the node's events since we opened, and none was the step's
        self._look()

    def after_reaping(self, task: Scope, wait_status: int, rusage: struct_rusage) -> None:
        for totals in (self._totals[self._step], self._totals[task]):
            totals.waited_user_s += rusage.ru_utime
            totals.waited_system_s += rusage.ru_stime

    # Events

    def fileno(self) -> int | None:
        if self.next_drain_s and now_s() >= self.next_drain_s:
            self.next_drain_s = None
        return None if self.next_drain_s else self._listener.fileno()

    def _pace(self) -> None:
        """A wake-up costs more than an event, so in a storm take them in batches."""
        now = now_s()
        if now - self._window_s > _NAP_S:
            self._window_s, self._wakeups = now, 0
        self._wakeups += 1
        if self._wakeups > _WAKEUPS_BEFORE_A_NAP:
            self.next_drain_s = self._window_s + _NAP_S

    def drain(self) -> bool:
        self._pace()
        wire, members = self._wire, self._members
        # In this order no event seems earlier than it was, and the least of three has no preemption in it.
        self._suspended_s = min(-time.monotonic() + now_s() for _ in range(3))
        for _ in range(_BATCH):
            if not (event := self._listener.next_event()):
                return False
            (kind, time_ns, first, second, third, fourth), message = event
            if kind == wire.FORK:
                self._forked(time_ns / 1e9 + self._suspended_s, parent_pid=second, tid=third, pid=fourth)
            elif kind == wire.EXIT:
                self._exited(time_ns / 1e9 + self._suspended_s, tid=first, pid=second, status=third)
            elif kind == wire.EXEC and second in members:
                self._execed(members[second], second)
            elif kind == wire.COMM and first == second and second in members:
                members[second].node.process.comm, members[second].node.lineage = wire.new_comm(message), None
        return True

    def _catch_up(self) -> None:
        for _ in range(64):  # more than a full buffer
            if not self.drain():
                break
            self._table.flush(now_s())

    def _forked(self, when_s: float, parent_pid: int, tid: int, pid: int) -> None:
        member = self._members.get(pid)
        if tid != pid:
            if member:
                member.threads.setdefault(tid, _NOTHING)
            return
        if member:
            if when_s <= member.born_s:  # /proc showed it first, perhaps as an orphan already
                if (elder := self._members.get(parent_pid)) and member.node.process.parent is None:
                    self._table.set_parent(member.node, elder.node)
                return
            self._end(pid, None, None)  # its pid has a new owner, so we lost its exit
        if parent := self._members.get(parent_pid):
            key = pid, when_s
            node = self._table.start(key, parent.key, pid, parent.node.process.comm, when_s)
            member = self._members[pid] = _EventProcess(key, node, when_s, (pid,))
            for totals in self._totals_of(member.node):
                totals.arrive()

    def _execed(self, member: _EventProcess, pid: int) -> None:
        """Whichever thread it was now leads, alone. A brief program is gone before its arguments can be read."""
        member.displaced = len(member.threads) > 1
        member.threads, member.status = {pid: member.threads.get(pid, _NOTHING)}, 0
        argv, stat = procstat.read_argv(pid), procfs.status(pid)
        if stat and member.is_same(stat):
            self._table.execed(member.key, stat.comm, *argv)
        else:
            self._table.execed(member.key, member.node.process.comm, None)

    def _exited(self, when_s: float, tid: int, pid: int, status: int) -> None:
        member, stats, owner = self._members.get(pid), self._listener.record_of(tid), tid
        if stats is None and tid != pid and not self._listener.dropped():
            stats, owner = self._listener.record_of(pid), pid  # a leader that an exec displaced has swapped ids since
        if not member:
            return
        if member.displaced and owner == pid:
            member.displaced = False
            if tid == pid and (later := self._listener.record_of(pid)):  # the new program has overtaken that leader
                self._add_thread(member, pid, stats, _NOTHING)
                stats = later
        exit = self._add_thread(member, owner, stats, member.threads.pop(tid, _NOTHING))
        if exit and tid == pid:
            member.node.process.comm = exit.comm
        member.status = status or member.status
        if not member.threads:
            self._end(pid, when_s, member.status)

    def _add_thread(self, member: _EventProcess, tid: int, stats: bytes | None, last_seen: _Use) -> "ThreadExit | None":
        exit = self._wire.parse_stats(tid, stats) if stats else None
        use = _use_at_exit(exit) if exit else last_seen
        if exit:
            procstat.raise_peak(member.node.process, exit.peak_rss_bytes)
            self._table.weigh(member.node)
        elif stats:
            self._unreadable += 1
        if use is not _NOTHING:
            member.ended = _Use(*map(add, member.ended, use)) if member.ended else use
            for totals in self._totals_of(member.node):
                totals.ended = _Use(*map(add, totals.ended, use))
                totals.virtual_peak_bytes = max(totals.virtual_peak_bytes, exit.virtual_peak_bytes if exit else 0)
        return exit

    def _end(self, pid: int, end_s: float | None, wait_status: int | None) -> None:
        member = self._members.pop(pid)
        process, last_seen = member.node.process, _sum(member.threads.values()) if member.threads else None
        if member.ended:
            process.cpu_s = max(round(member.ended.user_s + member.ended.system_s, 6), process.cpu_s or 0) or None
            process.read_bytes = max(int(member.ended.read_bytes), process.read_bytes or 0)
            process.write_bytes = max(int(member.ended.write_bytes), process.write_bytes or 0)
        for totals in self._totals_of(member.node):
            totals.running -= 1
            totals.left += process.left
            if last_seen:
                totals.ended = _sum((totals.ended, last_seen))
        self._oom.examine(process, wait_status)
        self._table.end(member.key, end_s, wait_status)

    def finish(self) -> None:
        """An exit is announced just after the parent is woken, so the last may still be on its way."""
        deadline = time.monotonic() + _LAST_EVENTS_S
        self._catch_up()
        while time.monotonic() < deadline and not self._listener.dropped() and any(map(self._is_dying, self._members)):
            time.sleep(0.002)
            self._catch_up()

    def _is_dying(self, pid: int) -> bool:
        return not procstat.running_threads(pid)

    # The living

    def _adopt(self, sighting: Sighting) -> _EventProcess | None:
        stat, parent = sighting.stat, self._members.get(sighting.stat.parent)
        if not (threads := procstat.running_threads(stat.pid)):  # its exit may have gone by already
            return None
        node = self._table.start_from(stat, parent and parent.key, sighting.task)
        self._table.execed(stat.key, stat.comm, *procstat.read_argv(next(iter(threads))))
        member = self._members[stat.pid] = _EventProcess(stat.key, node, now_s(), threads)
        for totals in self._totals_of(member.node):
            totals.arrive()
        return member

    def _look(self) -> None:
        """Read the living; and find those that events cannot tell of, which joined, left, or fell in an overflow."""
        self._catch_up()
        members, dropped = self._members, self._listener.dropped()
        overflowed, self._mended = dropped > self._mended, dropped
        self.lost_events = dropped + self._unreadable
        known, unseen = {pid: member.is_same for pid, member in members.items()}, dict(members)
        for sighting in self._scan.take(known, lambda pid: members[pid].node.task):
            stat, member = sighting.stat, members.get(sighting.stat.pid)
            if member and not member.is_same(stat):
                continue  # the events that explain it are on their way
            if member and sighting.left:
                member.node.process.left = True
                self._end(stat.pid, None, None)
                continue
            if member := member or self._adopt(sighting):
                if sighting.task and member.node.task is not sighting.task:
                    if member.node.task in self._totals:
                        self._totals[member.node.task].running -= 1
                    self._table.assign(member.node, sighting.task)
                    self._totals[sighting.task].arrive()
                if self._read(member, stat, overflowed):
                    unseen.pop(stat.pid, None)
        if dropped and (unseen := {pid: one for pid, one in unseen.items() if members.get(pid) is one}):
            self._catch_up()
            for pid, member in unseen.items():
                if members.get(pid) is member:
                    self._end(pid, None, None)
            self._listener.forget_records()

    def _read(self, member: _EventProcess, stat: Stat, overflowed: bool) -> bool:
        """False if no thread of it is running."""
        process, threads = member.node.process, procstat.running_threads(stat.pid)
        member.node.start_ticks, cpu_before = stat.start_ticks, process.cpu_s
        member.memory = procstat.refresh(self._table, member.node, stat)
        member.busy_cpu = stat.cpu if process.cpu_s != cpu_before else None
        for tid, (thread, io) in threads.items():
            if tid in member.threads or overflowed:
                member.threads[tid] = _Use(thread.user_s, thread.system_s, thread.major_faults, *io)
        return bool(threads)

    def read(self, new_interval: bool) -> dict[Scope, ScopeReading]:
        self._look()
        families: dict[Scope | None, list[_EventProcess]] = {self._step: list(self._members.values())}
        for member in self._members.values():
            families.setdefault(member.node.task, []).append(member)
        return {scope: self._reading(scope, totals, families.get(scope, [])) for scope, totals in self._totals.items()}

    def _reading(self, scope: Scope, totals: _EventTotals, members: list[_EventProcess]) -> ScopeReading:
        use = _sum((totals.ended, *(use for member in members for use in member.threads.values())))
        if totals.waited_user_s + totals.waited_system_s > use.user_s + use.system_s:  # records miss the last tick
            use = use._replace(user_s=totals.waited_user_s, system_s=totals.waited_system_s)
        near: Source = "sampled" if self.lost_events else "attributed"
        whole: Source = near if self.lost_events or self._borrowed else "exact"
        is_step = scope is self._step
        figures: Figures = {
            key: (round(value, 6) if key.endswith("_s") else max(int(value), 0), near)
            for key, value in zip(_KEYS, use, strict=True)
        }
        figures |= {key: (figures[key][0], "sampled") for key in SHORT_OF_ASYNC_IO}
        sizes = [member.memory for member in members if member.memory]
        figures |= {
            "cpu.total_s": (round(use.user_s + use.system_s, 6), near),
            "memory.virtual_bytes": (sum(size.virtual_bytes for size in sizes), "sampled"),
            "memory.kernel_bytes": (sum(size.table_bytes for size in sizes), "sampled"),
            "processes.count": (self._table.count if is_step else scope.started, whole),
            "processes.running": (len(members), whole),
            "processes.peak": (totals.most_running, near),
        }
        if totals.left:
            figures["processes.left"] = totals.left, "sampled"
        if totals.virtual_peak_bytes:
            figures["memory.virtual_peak_bytes"] = totals.virtual_peak_bytes, "sampled"
        busy = tuple(member.busy_cpu for member in members if member.busy_cpu is not None)
        return ScopeReading(figures, busy[:_BUSY_CPUS])

    def living(self) -> list[Living]:
        self._look()
        return self.last_living()

    def last_living(self) -> list[Living]:
        return [Living(one.node, one.memory.rss_bytes if one.memory else 0) for one in self._members.values()]

    def close(self, forked: bool = False) -> None:
        self._listener.close(forked)
