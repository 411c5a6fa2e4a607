"""Watches a step as Slurm's jobacct_gather/linux would, and gathers the evidence that explains what it got wrong.

At each poll it sums /proc over the tasks' descendants by parent pid. A process that has gone keeps the CPU time last
seen, without its children's; of memory, I/O and faults, the largest sum stands.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Process, StepRecord
from jobacct.collector.host import procfs
from jobacct.collector.host.procfs import Stat
from jobacct.collector.host.shares import shares_of

_MOST_REMEMBERED = 200_000


class PeakPoll(NamedTuple):
    """What the largest sum of RSS was made of."""

    rss_bytes: int
    file_bytes: int
    held_bytes: int | None  # anonymous and shared memory, each page once


class Life(NamedTuple):
    parent: int | None
    end_s: float | None
    cpu_s: float


@dataclass
class Missed:
    count: int = 0
    cpu_s: float = 0


class PollingWitness(Observer):
    def __init__(self) -> None:
        self.polls = 0
        self.figures: dict[str, float] = {}
        self.peak: PeakPoll | None = None
        self.never_seen = Missed()
        self.cpu_after_last_poll_s = 0.0
        self.lives: dict[int, Life] | None = {}  # by id; None if there were too many to keep
        self._cpu_s: dict[int, tuple[int, float]] = {}  # by pid, until it ends: its start, and its CPU time last seen

    def sampled(self, record: StepRecord) -> None:
        self.polls += 1
        family = list(_descendants(record))
        sums: dict[str, float] = {}
        file_bytes = 0
        for stat in family:
            start, before_s = self._cpu_s.get(stat.pid, (None, 0))
            self._cpu_s[stat.pid] = stat.start_ticks, stat.user_s + stat.system_s
            new = start != stat.start_ticks
            self._add("processes.count", new)
            self._add("cpu.total_s", stat.user_s + stat.system_s - (0 if new else before_s))
            readings = {"memory.major_faults": stat.major_faults}
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(stat.pid)
                readings["memory.peak_bytes"] = process.memory_info().rss
                file_bytes += _rss_file_bytes(stat.pid)
                io = process.io_counters()
                readings |= {"io.read_bytes": io.read_chars, "io.write_bytes": io.write_chars}
            for key, value in readings.items():
                sums[key] = sums.get(key, 0) + value
        rss_bytes = int(sums.get("memory.peak_bytes", 0))
        if rss_bytes > self.figures.get("memory.peak_bytes", 0):
            held = shares_of(stat.pid for stat in family)
            self.peak = PeakPoll(rss_bytes, file_bytes, held.held if held else None)
        for key, total in sums.items():
            self.figures[key] = max(self.figures.get(key, 0), total)

    def _add(self, key: str, amount: float) -> None:
        self.figures[key] = round(self.figures.get(key, 0) + amount, 6)

    def processes_ended(self, processes: Sequence[Process]) -> None:
        for process in processes:
            cpu_s = process.cpu_s or 0
            if seen := self._cpu_s.pop(process.pid or 0, None):
                self.cpu_after_last_poll_s += max(cpu_s - seen[1], 0)
            else:
                self.never_seen.count += 1
                self.never_seen.cpu_s += cpu_s
            if self.lives is not None:
                self.lives[process.id] = Life(process.parent, process.end_s, cpu_s)
                if len(self.lives) > _MOST_REMEMBERED:
                    self.lives = None

    def unwaited(self) -> Missed:
        """The processes that outlived their parents, and their offspring: no wait4 of ours hears of them."""
        missed, lost, lives = Missed(), set(), self.lives or {}
        for number, life in sorted(lives.items()):  # parents first
            parent = lives.get(life.parent or 0)
            if parent and (life.parent in lost or (parent.end_s and life.end_s and life.end_s > parent.end_s)):
                lost.add(number)
                missed.count += 1
                missed.cpu_s += life.cpu_s
        return missed


def _descendants(record: StepRecord) -> Iterator[Stat]:
    cgroup = Cgroup.reopen(record.container.path, record.container.id or 0) if record.container.path else None
    if cgroup:
        with contextlib.closing(cgroup):
            pids = cgroup.pids()
    else:
        pids = procfs.all_pids()
    tasks = {task.pid for task in record.tasks if task.exit.code is None and task.exit.signal is None}
    children: dict[int, list[Stat]] = {}
    family = []
    for stat in filter(None, map(procfs.status, pids)):
        if stat.pid in tasks and stat.parent == os.getpid():
            family.append(stat)
        else:
            children.setdefault(stat.parent, []).append(stat)
    for stat in family:
        family += children.pop(stat.pid, ())
        if not stat.ended:
            yield stat


def _rss_file_bytes(pid: int) -> int:
    """psutil's `shared` adds shared memory to this."""
    return sum(procfs.sizes(procfs.read(pid, "status"), b"RssFile") or ())
