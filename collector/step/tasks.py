"""How processes become a step's tasks, and cease to be. Not thread-safe: `RunningStep` holds the lock."""

import contextlib
import os
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import Cgroup, CgroupError
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.record import Exit, Usage
from jobacct.collector.host import procfs
from jobacct.collector.host.shares import shares_of
from jobacct.collector.step.account import Task
from jobacct.collector.step.measurement import Measurement
from jobacct.collector.step.plan import new_mark

MOST_FOUND = 4096
_WRAPPER_BYTES, _WRAPPER_S = 8 << 20, 0.1
_CARRIED = ("io.read_bytes", "io.write_bytes", "io.block_read_bytes", "io.block_write_bytes", "memory.major_faults")
_LATE = "task {} had begun before it was added, so what it did until then is missing; start it with Gather.popen"
_NOT_HELD = "task {} had begun before it was added, so its earlier memory and children are missing; hold it before exec"

# Given a rank, the descriptor of its cgroup and variables for its environment; returns the pid.
Spawn = Callable[[int, int | None, dict[str, str]], int]
# "held" is by start-task, so it has no offspring. One that is "added" should have none, and is late if it has.
Arrival = Literal["held", "added", "adopted"]
Beginning = contextlib.AbstractContextManager[None]


class FoundTask(NamedTuple):
    """One that already runs: in a borrowed cgroup, or since a previous collector started it."""

    rank: int
    node_id: int
    pid: int
    folder: str | None = None  # of a cgroup that it has to itself
    ended: Exit | None = None  # if its main process has
    mark: str | None = None
    is_child: bool = False  # ours, and not yet reaped, so all that it has used is the step's
    strays: Sequence[int] = ()  # where there is no cgroup: other living processes of it, which may have lost it


class Tasks:
    def __init__(self, step: Measurement, write_down: Callable[..., None], on_exit: Callable[[Task], None]) -> None:
        self._step, self._cgroups, self._write_down, self.on_exit = step, step.cgroups, write_down, on_exit
        self._by_pid: dict[int, Task] = {}  # until they are removed
        self._starts: dict[int, int | None] = {}  # of their main processes, until those are known to have ended
        self._found: set[tuple[int, int]] = set()  # ranks and pids that a launcher may yet add once more
        self._carried_joules = 0.0

    def start(self, ranks: Iterable[int], node_id: int, spawn: Spawn, beginning: Beginning) -> None:
        self._step.launched = True
        for task in [self._new(rank, node_id) for rank in ranks]:
            scope = task.scope
            if not scope.cgroup:
                scope.mark = new_mark()
            pid = spawn(task.rank, scope.cgroup.fd if scope.cgroup else None, {scope.mark: "1"} if scope.mark else {})
            self._by_pid[pid] = task
            self._cgroups.children.add(pid)
        with beginning:
            for pid, task in self._by_pid.items():
                self._place(task, pid, fresh=True)

    def add_held(self, tasks: Sequence[FoundTask], check: Callable[[], None], beginning: Beginning) -> None:
        """Somebody else's children, in a step with no cgroup. `check` raises if a pid has been reused meanwhile."""
        self._refuse_twice([task.pid for task in tasks])
        new = [(self._new(task.rank, task.node_id), task.pid) for task in tasks]
        for task, pid in new:
            task.scope.pid = pid
        with beginning:
            for task, pid in new:
                self._place(task, pid, fresh=True)
                self._by_pid[pid] = task
                if _has_begun(pid) or _brings_memory(pid) or _has_forked(pid):
                    self._step.note_gap(_NOT_HELD.format(task.rank))
            check()

    def _refuse_twice(self, pids: list[int]) -> None:
        if twice := [pid for pid, count in Counter(pids).items() if count > 1 or pid in self._by_pid]:
            raise InputError(f"process {twice[0]} is already a task of this step", "remove it first")

    def add(self, pid: int, rank: int, node_id: int, arrival: Arrival, mark: str | None, beginning: Beginning) -> None:
        if (rank, pid) in self._found and pid in self._by_pid:
            self._found.remove((rank, pid))
            return
        self._refuse_twice([pid])
        task = self._new(rank, node_id, None if self._cgroups.own else self._cgroups.find_task(pid))
        task.scope.mark = mark
        with beginning:
            try:
                self._place(task, pid, fresh=arrival == "held" and not self._step.plan.borrowed, arrival=arrival)
            except BaseException:
                self._retire(task)
                self._step.tasks.remove(task)
                raise
        self._by_pid[pid] = task

    def add_found(self, found: Iterable[FoundTask], beginning: Beginning) -> None:
        known = self._step.tasks
        ranks, pids, new = {task.rank for task in known}, {task.scope.pid for task in known}, []
        for one in found:
            if one.rank not in ranks and one.pid not in pids and len(known) < MOST_FOUND:
                cgroup = None
                with contextlib.suppress(FileNotFoundError):
                    cgroup = self._cgroups.open_task(one.folder) if one.folder else None
                new.append((self._new(one.rank, one.node_id, cgroup), one))
        for task, one in new if not self._cgroups.cgroup else ():
            task.scope.pid, task.scope.roots = one.pid, [*[one.pid] * (not one.ended), *one.strays]
        with beginning:
            for task, one in new:
                task.scope.mark = one.mark
                if one.ended:  # its pid may be another's by now
                    task.scope.pid, task.scope.exit = one.pid, one.ended
                else:
                    self._place(task, one.pid, fresh=one.is_child)
                    self._cgroups.children |= {one.pid} if one.is_child else set()
                self._by_pid[one.pid] = task
                self._found.add((one.rank, one.pid))

    def _new(self, rank: int, node_id: int, cgroup: Cgroup | None = None) -> Task:
        """Watched from now on, so that a process made inside its cgroup is followed from its first instruction."""
        task = Task(cgroup or self._cgroups.make_task(rank), rank, node_id)
        task.gap = self._step.account.gap
        self._step.tracker.add_task(task.scope)
        self._step.tasks.append(task)
        return task

    def _place(self, task: Task, pid: int, fresh: bool, arrival: Arrival = "added") -> None:
        """Make `pid` the task's main process. A fresh one is held before exec, and has used nothing."""
        step, cgroup, account = self._step, task.scope.cgroup, self._step.account
        from_outside = not fresh and not self._cgroups.holds(self._cgroups.cgroup, pid, or_below=True)
        found = procfs.status(pid)
        self._starts[pid] = found.start_ticks if found else None
        marked = {f"mark {pid}": task.scope.mark} if task.scope.mark else {}
        place = [task.rank, task.node_id, pid, cgroup and (cgroup.path, cgroup.id)]
        self._write_down(**{f"task {pid}": self._starts[pid], f"place {pid} {self._starts[pid]}": place, **marked})
        if isinstance(cgroup, OwnCgroup):
            try:
                brought = self._move_in(cgroup, pid, with_offspring=not fresh)
            except BaseException:
                self._write_down(**{f"task {pid}": None, f"place {pid} {self._starts.pop(pid)}": None})
                raise
        task.scope.pid = pid
        step.tracker.task_began(task.scope, may_have_run=not fresh)
        if fresh or not isinstance(cgroup, OwnCgroup):
            return
        task.has_past = True
        account.has_past |= from_outside
        figures = step.tracker.read(new_interval=False)[task.scope].figures
        for key in figures.keys() & _CARRIED:
            task.baseline[key] = figures[key][0]
            if from_outside:
                account.baseline[key] = account.baseline.get(key, 0) + figures[key][0]
        if arrival == "adopted" or brought or _brings_memory(pid):
            task.adopted = True
            account.adopted |= from_outside
            step.read()  # it may end before the first sample, and no hook has seen what it holds
        if arrival == "added" and from_outside and (task.adopted or _has_begun(pid)):
            step.note(_LATE.format(task.rank), incomplete=True)

    def _move_in(self, cgroup: OwnCgroup, pid: int, with_offspring: bool) -> int:
        """Returns how many descendants came with it."""
        try:
            if not self._cgroups.holds(cgroup, pid):
                cgroup.join(pid)
        except (OSError, CgroupError) as error:
            raise UnavailableError(f"cannot move process {pid} into {cgroup.path}: {error}") from error
        moved = {pid, os.getpid()}
        # Until no more turn up: a child that we had not yet moved may have forked.
        while with_offspring and (outside := set(procfs.offspring(pid)) - moved - set(cgroup.pids())):
            for member in outside:
                try:
                    cgroup.join(member)
                except ProcessLookupError:
                    continue
                except OSError as error:
                    self._step.note(f"process {member} could not be adopted: {error.strerror}", incomplete=True)
            moved |= outside
        return len(moved) - 2

    def running(self) -> list[int]:
        """The main processes that have yet to end."""
        return [pid for pid, start in self._starts.items() if procfs.is_running(pid, start)]

    def write_down_members(self) -> None:
        """For the next collector of a step that has no cgroup to find them in."""
        nodes = (node for node, _ in self._step.tracker.living() if node.task and node.process.pid)
        members = [[node.task and node.task.pid, node.process.pid, node.start_ticks] for node in nodes]
        self._write_down(members=members[:MOST_FOUND])

    def failed(self) -> Task | None:
        return next((task for task in self._step.tasks if task.scope.exit.failed), None)

    def any_running(self) -> bool:
        return any(procfs.is_running(*one) for one in self._starts.items())

    def usages(self, tasks: list[Task], node_joules: float | None, carrier: Task | None) -> list[Usage]:
        """As in Slurm, one task carries the node's energy, so that the tasks' records add up to it."""
        usages = [self._step.usage(task) for task in tasks]
        for task, usage in zip(tasks, usages, strict=True) if node_joules is not None else ():
            usage.node_joules = max(round(node_joules or 0) - self._carried_joules, 0) if task is carrier else 0
        return usages

    def by_rank(self, pid: int | None) -> list[Task]:
        if pid is None:
            return sorted(self._by_pid.values(), key=lambda task: task.rank)
        return [self._by_pid[pid]] if pid in self._by_pid else []

    def reap(self, pid: int) -> resource.struct_rusage | None:
        scope, tracker, rusage = self._by_pid[pid].scope, self._step.tracker, None
        # The host program may ignore SIGCHLD, or reap everything. The tracker may then know the exit.
        with contextlib.suppress(ChildProcessError):
            if not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
                return None
            tracker.before_reaping(scope)
            _, status, rusage = os.wait4(pid, 0)
        self._cgroups.children.remove(pid)
        if rusage:
            scope.exit = Exit.from_wait_status(status)
            tracker.after_reaping(scope, status, rusage)
        self._ended(self._by_pid[pid], pid)
        return rusage

    def note_exit(self, pid: int, exit: Exit) -> None:
        """From the task's parent, if it can before it reaps it. What the tracker saw stands."""
        if task := self._by_pid.get(pid):
            self._step.tracker.before_reaping(task.scope)
            self._step.drain()
            task.scope.exit = exit if task.scope.exit == Exit() else task.scope.exit
            self._ended(task, pid)

    def _ended(self, task: Task, pid: int) -> None:
        self._starts.pop(pid, None)
        exit, usage = task.scope.exit, self._step.usage(task).to_dict() if task.retired else None
        self._write_down(**{f"exit {pid}": [exit.code, exit.signal, time.time(), usage]})
        self.on_exit(task)

    def remove(self, pid: int, exit: Exit | None, read: Callable[[], None], may_retire: bool) -> Usage | None:
        """It stays in the record, and what it left running goes on being counted there."""
        if not (task := self._by_pid.pop(pid, None)):
            return None
        empty = may_retire and task.scope.cgroup is not None and not task.scope.cgroup.populated()
        read()
        if exit and task.scope.exit == Exit():
            task.scope.exit = exit
        task.retired = empty
        if not procfs.is_running(pid, self._starts.get(pid)):
            self._ended(task, pid)
        if empty:
            self._retire(task)
        (usage,) = self.usages([task], self._step.node_joules(), task)
        self._carried_joules += usage.node_joules or 0
        return usage

    def _retire(self, task: Task) -> None:
        task.retired = True
        self._step.tracker.remove_task(task.scope)
        if task.scope.cgroup:
            self._cgroups.drop_task(task.scope.cgroup)


def _brings_memory(pid: int) -> bool:
    """What a task holds between fork and exec is its launcher's, and a wrapper script holds little."""
    found = procfs.status(pid)
    shares = shares_of([pid]) if found and found.has_execed else None
    return bool(shares and shares.held > _WRAPPER_BYTES)


def _has_begun(pid: int) -> bool:
    """One that is held has no child to reap, and waits."""
    found = procfs.status(pid)
    return bool(found and found.has_execed and (found.has_reaped or found.user_s + found.system_s > _WRAPPER_S))


def _has_forked(pid: int) -> bool:
    found = procfs.status(pid)
    return bool(found and found.has_execed and len(procfs.offspring(pid)) > 1)


def check_pid(pid: int) -> None:
    found = procfs.status(pid) if isinstance(pid, int) and pid > 0 else None
    if not found or not procfs.is_running(pid, found.start_ticks):
        raise InputError(f"there is no process {pid!r}; give the pid of a running process")
    if (process := procfs.process_of(pid)) not in (pid, None):
        raise InputError(f"{pid} is a thread of process {process}; give the pid of the process")
    if pid == os.getpid():
        raise InputError("a launcher cannot be its own task, since the step's end kills its tasks; fork one")
