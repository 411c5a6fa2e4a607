"""Finds a step's processes in /proc: those in its cgroup or, with none, its tasks' offspring. Linear in time."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from jobacct.collector.host import procfs, subreaper
from jobacct.collector.host.procfs import Stat
from jobacct.collector.trackers.base import Setup, Tracker
from jobacct.collector.trackers.oom_witness import OomWitness
from jobacct.collector.trackers.procstat import read_environment
from jobacct.collector.trackers.table import Node, Scope

_EXEC_PATIENCE_S = 1.0

Key = tuple[int, int]  # pid and start ticks
Totals = TypeVar("Totals")


class Sighting(NamedTuple):
    stat: Stat
    task: Scope | None
    left: bool = False  # alive, but no longer in the step's cgroup


class ProcScan:
    def __init__(self, step: Scope, with_zombies: bool = False) -> None:
        """A cgroup does not list its zombies. `with_zombies` finds them, by reading each new pid of the node once."""
        self._step, self._with_zombies = step, with_zombies
        self._strangers: set[int] = set()
        self.tasks: list[Scope] = []
        self._roots: dict[Key, Scope] = {}
        self._starts: dict[Scope, int] = {}  # unknown for a task whose main process ended before we came
        self._groups: dict[int, tuple[int, Scope | None]] = {}  # by the pid of a member that led one: its start, task
        self._unmarked: set[Key] = set()
        self._stuck: set[Key] = set()

    def add_root(self, task: Scope) -> Stat | None:
        stat = procfs.status(task.pid) if task.pid else None
        if stat:
            self._roots[stat.key], self._starts[task] = task, stat.start_ticks
        return stat

    def remove_task(self, task: Scope) -> None:
        self.tasks.remove(task)
        self._starts.pop(task, None)
        self._roots = {key: owner for key, owner in self._roots.items() if owner is not task}

    def take(
        self, known: Mapping[int, Callable[[Stat], bool]], task_of: Callable[[int], Scope | None]
    ) -> list[Sighting]:
        """The step's processes and unreaped zombies, parents first.

        `known` has the pids found before, each with a test of whether this is still that process. They stay in the
        step, and in `task_of(pid)`, whoever their parent has become.
        """
        cgroup = self._step.cgroup
        listed = self._listing() if cgroup else {}
        pids = listed.keys() | known.keys() if cgroup else set(procfs.all_pids())
        if cgroup and self._with_zombies:
            everyone = set(procfs.all_pids())
            self._strangers &= everyone
            pids |= everyone - self._strangers
        stats = sorted(filter(None, map(procfs.status, pids)), key=lambda stat: stat.start_ticks)
        found: dict[int, Sighting] = {}
        for stat in _parents_first(stats):
            pid, parent = stat.pid, found.get(stat.parent)
            if pid in known and known[pid](stat):
                task = task_of(pid) or (parent.task if parent else None)
            elif stat.key in self._roots or pid in listed or (parent and self._inherits(stat)):
                task = parent.task if parent else None
            elif cgroup or not (stray := self._stray(stat)):
                if cgroup and self._with_zombies and not parent:
                    self._strangers.add(pid)
                continue
            else:
                task = stray.task
            found[pid] = Sighting(stat, self._roots.get(stat.key) or listed.get(pid) or task)
            if not cgroup and pid in (stat.group, stat.session):
                self._groups[pid] = stat.start_ticks, found[pid].task
        if cgroup:
            self._mark_leavers(found, listed)
        else:
            self._forget(stats)
        return list(found.values())

    def _inherits(self, stat: Stat) -> bool:
        """Whether a member's child that no cgroup lists is a member."""
        return stat.exiting and stat.pid not in self._strangers if self._step.cgroup else stat.pid != os.getpid()

    def _listing(self) -> dict[int, Scope | None]:
        assert self._step.cgroup
        listed: dict[int, Scope | None] = dict.fromkeys(self._step.cgroup.pids())
        for task in self.tasks:
            if task.cgroup:
                listed |= dict.fromkeys(task.cgroup.pids(), task)
        return listed

    def _mark_leavers(self, found: dict[int, Sighting], listed: Mapping[int, object]) -> None:
        """A listing omits the dying, and can miss a process that moves within the subtree; so look twice."""
        if missing := [pid for pid, one in found.items() if pid not in listed and not one.stat.exiting]:
            listed = self._listing()
            for pid in missing:
                if pid not in listed and (stat := procfs.status(pid)) and not stat.exiting:
                    found[pid] = found[pid]._replace(left=True)
                    if self._with_zombies:
                        self._strangers.add(pid)

    def _stray(self, stat: Stat) -> Sighting | None:
        """An orphan that we never saw with its parent shows itself by its group, session, environment or reaper."""
        if stat.pid == os.getpid():
            return None
        for leader in (stat.group, stat.session):
            if leader in self._groups and leader != stat.pid and self._still_ours(leader):
                return Sighting(stat, self._groups[leader][1])
        marked = [task for task in self.tasks if task.mark and self._starts.get(task, 0) <= stat.start_ticks]
        if marked and stat.key not in self._unmarked and (environment := self._environment(stat)):
            names = {entry.partition(b"=")[0] for entry in environment.split(b"\0")}
            for task in marked:
                if (task.mark or "").encode() in names:
                    return Sighting(stat, task)
            self._unmarked.add(stat.key)
        return Sighting(stat, self.only_task) if subreaper.has_inherited(stat) else None

    @property
    def only_task(self) -> Scope | None:
        return self.tasks[0] if len(self.tasks) == 1 else None

    def _environment(self, stat: Stat) -> bytes:
        """A daemon often execs just as its step ends. One that is stuck in that is waited for only once."""
        deadline = time.monotonic() + (0 if stat.key in self._stuck else _EXEC_PATIENCE_S)
        while not (environment := read_environment(stat.pid)):
            if not (now := procfs.status(stat.pid)) or now.is_loaded or not now.has_memory:
                return read_environment(stat.pid)
            if time.monotonic() >= deadline:
                self._stuck.add(stat.key)
                break
            time.sleep(0.001)
        return environment

    def _still_ours(self, leader: int) -> bool:
        """The kernel gives out no pid that still names a group, so a newcomer with it means that ours has gone."""
        stat = procfs.status(leader)
        return stat is None or stat.start_ticks == self._groups[leader][0]

    def _forget(self, stats: list[Stat]) -> None:
        in_use = {number for stat in stats for number in (stat.group, stat.session)}
        self._groups = {pid: group for pid, group in self._groups.items() if pid in in_use and self._still_ours(pid)}
        for keys in (self._unmarked, self._stuck):
            keys.intersection_update(stat.key for stat in stats)


class ScanningTracker(Tracker, Generic[Totals]):
    """Finds processes in /proc, and keeps each scope's totals itself, since the kernel keeps none for it."""

    def __init__(self, setup: Setup, new_totals: Callable[[], Totals], with_zombies: bool = False) -> None:
        self._step, self._table = setup.step, setup.table
        self._scan = ProcScan(setup.step, with_zombies)
        self._oom = OomWitness(setup.step.cgroup)
        self._new_totals, self._totals = new_totals, {setup.step: new_totals()}

    def add_task(self, task: Scope) -> None:
        self._scan.tasks.append(task)
        self._totals[task] = self._new_totals()

    def remove_task(self, task: Scope) -> None:
        self._scan.remove_task(task)
        del self._totals[task]

    def _totals_of(self, node: Node) -> list[Totals]:
        return [self._totals[scope] for scope in (self._step, node.task) if scope and scope in self._totals]


def _parents_first(stats: list[Stat]) -> list[Stat]:
    """Start times tie within a tick and pids wrap, so neither gives the order."""
    starts = {stat.pid: stat.start_ticks for stat in stats}
    children: dict[int, list[Stat]] = {}
    eldest = []
    for stat in stats:
        if starts.get(stat.parent, stat.start_ticks + 1) <= stat.start_ticks:
            children.setdefault(stat.parent, []).append(stat)
        else:
            eldest.append(stat)
    ordered, waiting = [], eldest[::-1]
    while waiting:
        ordered.append(stat := waiting.pop())
        waiting += reversed(children.pop(stat.pid, ()))
    return ordered
