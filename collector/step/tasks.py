"""How processes become a step's tasks, and cease to be. Not thread-safe: `RunningStep` holds the lock."""

import contextlib
import os
import resource
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import Cgroup, CgroupError
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.record import Exit, Usage
from jobacct.collector.host import procfs
from jobacct.collector.step.account import Task
from jobacct.collector.step.measurement import Measurement

MOST_FOUND = 4096
_WRAPPER_BYTES = 8 << 20
_CARRIED = ("io.read_bytes", "io.write_bytes", "io.block_read_bytes", "io.block_write_bytes", "memory.major_faults")

# Given a rank, the descriptor of its cgroup and variables for its environment; returns the pid.
Spawn = Callable[[int, int | None, dict[str, str]], int]
Beginning = contextlib.AbstractContextManager[None]


class FoundTask(NamedTuple):
    """One that already runs in a borrowed cgroup."""

    rank: int
    node_id: int
    pid: int
    folder: str | None = None  # of a cgroup that it has to itself


class Tasks:
    def __init__(self, step: Measurement, write_down: Callable[..., None]) -> None:
        self._step, self._cgroups, self._write_down = step, step.cgroups, write_down
        self._by_pid: dict[int, Task] = {}  # until they are removed
        self._placed = 0

    def start(self, ranks: Iterable[int], node_id: int, spawn: Spawn, beginning: Beginning) -> None:
        for task in [self._new(rank, node_id) for rank in ranks]:
            scope = task.scope
            if not scope.cgroup:
                scope.mark = f"JOBACCT_TASK_{os.urandom(8).hex()}"
            pid = spawn(task.rank, scope.cgroup.fd if scope.cgroup else None, {scope.mark: "1"} if scope.mark else {})
            self._by_pid[pid] = task
            self._cgroups.children.add(pid)
        with beginning:
            for pid, task in self._by_pid.items():
                self._place(task, pid, fresh=True)

    def add(self, pid: int, rank: int, node_id: int, with_offspring: bool, beginning: Beginning) -> None:
        if pid in self._by_pid:
            raise InputError(f"process {pid} is already a task of this step", "remove it first")
        task = self._new(rank, node_id, None if self._cgroups.own else self._cgroups.find_task(pid))
        with beginning:
            try:
                self._place(task, pid, fresh=False, with_offspring=with_offspring)
            except BaseException:
                self._retire(task)
                self._step.tasks.remove(task)
                raise
        self._by_pid[pid] = task

    def add_found(self, found: Iterable[FoundTask], beginning: Beginning) -> None:
        known = self._step.tasks
        ranks, pids, new = {task.rank for task in known}, {task.scope.pid for task in known}, []
        for rank, node_id, pid, folder in found:
            if rank not in ranks and pid not in pids and len(known) < MOST_FOUND:
                cgroup = None
                with contextlib.suppress(FileNotFoundError):
                    cgroup = self._cgroups.open_task(folder) if folder else None
                new.append((self._new(rank, node_id, cgroup), pid))
        with beginning:
            for task, pid in new:
                self._place(task, pid, fresh=False)
                self._by_pid[pid] = task

    def _new(self, rank: int, node_id: int, cgroup: Cgroup | None = None) -> Task:
        """Watched from now on, so that a process made inside its cgroup is followed from its first instruction."""
        task = Task(cgroup or self._cgroups.make_task(rank), rank, node_id)
        task.gap = self._step.account.gap
        self._step.tracker.add_task(task.scope)
        self._step.tasks.append(task)
        return task

    def _place(self, task: Task, pid: int, fresh: bool, with_offspring: bool = False) -> None:
        """Make `pid` the task's main process. A fresh one is held before exec, and has used nothing."""
        cgroup, account, tracker = task.scope.cgroup, self._step.account, self._step.tracker
        from_outside = not fresh and not self._cgroups.holds(self._cgroups.cgroup, pid, or_below=True)
        if isinstance(cgroup, OwnCgroup):
            self._move_in(cgroup, pid, with_offspring)
        task.scope.pid = pid
        tracker.task_began(task.scope, may_have_run=not fresh)
        if not fresh and isinstance(cgroup, OwnCgroup):
            brought = tracker.read(new_interval=False)[task.scope].figures
            for key in brought.keys() & _CARRIED:
                task.baseline[key] = brought[key][0]
                if from_outside:
                    account.baseline[key] = account.baseline.get(key, 0) + brought[key][0]
            if with_offspring or _brings_memory(pid):
                task.adopted = True
                account.adopted |= from_outside
        self._placed += 1
        place = [task.rank, task.node_id, pid, cgroup and (cgroup.path, cgroup.id)]
        found = procfs.status(pid)
        self._write_down(**{f"task {pid}": found and found.start_ticks, f"place {self._placed}": place})

    def _move_in(self, cgroup: OwnCgroup, pid: int, with_offspring: bool) -> None:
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
        return rusage

    def remove(self, pid: int, exit: Exit | None, read: Callable[[], None], may_retire: bool) -> Usage | None:
        """It stays in the record, and what it left running goes on being counted there."""
        if not (task := self._by_pid.pop(pid, None)):
            return None
        task.scope.exit = exit or task.scope.exit
        empty = may_retire and task.scope.cgroup is not None and not task.scope.cgroup.populated()
        read()
        if empty:
            self._retire(task)
        return self._step.usage(task)

    def _retire(self, task: Task) -> None:
        task.retired = True
        self._step.tracker.remove_task(task.scope)
        if task.scope.cgroup:
            self._cgroups.drop_task(task.scope.cgroup)


def _brings_memory(pid: int) -> bool:
    """What a task holds between fork and exec is its launcher's, and a wrapper script holds little."""
    found = procfs.status(pid)
    return bool(found and found.has_execed and sum(procfs.anon_and_shmem_bytes([pid]) or ()) > _WRAPPER_BYTES)


def check_pid(pid: int) -> None:
    found = procfs.status(pid) if isinstance(pid, int) and pid > 0 else None
    if not found or not procfs.is_running(pid, found.start_ticks):
        raise InputError(f"there is no process {pid!r}; give the pid of a running process")
    if (process := procfs.process_of(pid)) not in (pid, None):
        raise InputError(f"{pid} is a thread of process {process}; give the pid of the process")
    if pid == os.getpid():
        raise InputError("a launcher cannot be its own task, since the step's end kills its tasks; fork one")
