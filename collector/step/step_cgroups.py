"""The cgroups of one step: ours to make, kill and remove, somebody else's to read, or none."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable

from jobacct.cgroup import placement
from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import Cgroup, CgroupError
from jobacct.cgroup.hierarchy import Hierarchy, find_hierarchy
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.host import procfs
from jobacct.collector.step.plan import Plan
from jobacct.collector.trackers.base import Living

_KILL_PATIENCE_S = 30


class StepCgroups:
    """With no cgroup, the step's processes are those that the tracker knows."""

    cgroup: Cgroup | None = None
    own: OwnCgroup | None = None  # the same cgroup, if we made it
    hierarchy: Hierarchy | None = None
    why_none: CgroupError | None = None  # if it should have had one

    def __init__(self, steerable: bool) -> None:
        self.steerable = steerable  # whether we may signal its processes
        self.living: Callable[[], list[Living]] = list
        self.children: set[int] = set()  # tasks that we have not reaped: ours to signal, even if they move out
        self._opened: list[Cgroup] = []

    @classmethod
    def open(cls, plan: Plan, step_id: str, write_down: Callable[..., None]) -> "StepCgroups":
        if plan.borrowed is not None:
            cgroups = cls._borrow(plan.borrowed)
            write_down(borrowed=cgroups.cgroup and cgroups.cgroup.path, id=cgroups.cgroup and cgroups.cgroup.id)
            return cgroups
        cgroups = cls(steerable=plan.contained)
        name = step = "-".join(filter(None, (step_id, plan.instance)))
        while plan.contained and not cgroups.own and not cgroups.why_none:
            try:
                hierarchy = find_hierarchy()
                own = placement.make_step(hierarchy, plan.job, name, lambda path: write_down(path=path))
                cgroups.hierarchy, cgroups.cgroup, cgroups.own = hierarchy, own, own
                write_down(id=own.id)
            except FileExistsError:  # of a collector with another state folder, alive or dead, so not ours to remove
                name = f"{step}-{os.urandom(3).hex()}"
            except CgroupError as error:  # this host, or this user, cannot have one
                cgroups.why_none = error
        return cgroups

    @classmethod
    def _borrow(cls, path: str) -> "StepCgroups":
        """`path` is a folder of the v2 hierarchy, or a cgroup as /proc/PID/cgroup names it."""
        cgroups = cls(steerable=False)
        try:
            cgroups.hierarchy = find_hierarchy()
        except CgroupError as error:
            raise UnavailableError(error.cause, error.fix) from error
        for folder in (os.path.realpath(path), cgroups.hierarchy.folder(path)):
            if folder and os.path.exists(f"{folder}/cgroup.controllers"):
                cgroups.cgroup = Cgroup(folder)
                return cgroups
        raise InputError(f"{path!r} is not a v2 cgroup; give a folder below {cgroups.hierarchy.mount_point}")

    def make_task(self, rank: int) -> OwnCgroup | None:
        if not self.own:
            return None
        name, copy = f"task_{rank}", 0
        while self.own.has(name):
            copy += 1
            name = f"task_{rank}_{copy}"
        try:
            task = self.own.make_child(name)
        except OSError as error:
            raise UnavailableError(f"cannot make {self.own.path}/{name}: {error.strerror}") from error
        self._opened.append(task)
        return task

    def find_task(self, pid: int) -> Cgroup | None:
        """In a borrowed cgroup: the process's own, if that is further down and no other task's."""
        if not self.cgroup or not self.hierarchy:
            return None
        folder = self.hierarchy.folder_of(pid) or ""
        if not f"{folder}/".startswith(f"{self.cgroup.path}/"):
            raise InputError(f"process {pid} is not in {self.cgroup.path}; put it there first")
        return None if folder == self.cgroup.path else self.open_task(folder)

    def open_task(self, folder: str) -> Cgroup | None:
        if any(task.path == folder for task in self._opened):
            return None
        self._opened.append(Cgroup(folder))
        return self._opened[-1]

    def holds(self, cgroup: Cgroup | None, pid: int, or_below: bool = False) -> bool:
        if not cgroup or not self.hierarchy:
            return False
        folder = self.hierarchy.folder_of(pid) or ""
        return folder == cgroup.path or (or_below and folder.startswith(f"{cgroup.path}/"))

    def drop_task(self, task: Cgroup) -> None:
        if isinstance(task, OwnCgroup):
            task.remove(patience_s=0)
        task.close()
        self._opened.remove(task)

    def signal(self, number: int, pids: Iterable[int] | None = None) -> None:
        """Signal the step's processes, or those of them named."""
        if self.own:
            self.own.signal(number) if pids is None else self.own.signal_some(list(pids), number)
            if pids is None:
                self._signal_strays(number)
        elif self.steerable:
            wanted = None if pids is None else set(pids)
            for pid, start_ticks in self._identities():
                if wanted is None or pid in wanted:
                    procfs.send_signal(pid, start_ticks, number)

    def signal_children(self, number: int, skip_group: int | None) -> None:
        for pid in self.children:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.getpgid(pid) != skip_group:
                    os.kill(pid, number)

    def _signal_strays(self, number: int) -> None:
        for pid in self.children:
            with contextlib.suppress(OSError):
                if not self.holds(self.cgroup, pid, or_below=True):
                    os.kill(pid, number)

    def pids(self) -> list[int]:
        return self.cgroup.pids() if self.cgroup else [pid for pid, _ in self._identities()]

    def _identities(self) -> set[tuple[int, int | None]]:
        return {(node.process.pid, node.start_ticks) for node, _ in self.living() if node.process.pid}

    def require_steerable(self) -> None:
        if not self.steerable:
            raise UnavailableError("jobacct only reads this step's cgroup; ask whatever launched it")

    def frozen(self) -> bool:
        return bool(self.cgroup and self.cgroup.frozen())

    def freeze(self, frozen: bool) -> None:
        self.require_steerable()
        if self.own and self.own.has("cgroup.freeze"):
            self.own.freeze(frozen, patience_s=2)
        else:
            self.signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def kill(self) -> list[int]:
        """Kill what is left, and return the survivors."""
        self._signal_strays(signal.SIGKILL)
        if self.own:
            return self.own.kill()
        stopped: set[tuple[int, int | None]] = set()
        deadline = time.monotonic() + _KILL_PATIENCE_S
        while self.steerable and time.monotonic() < deadline and (running := self._identities() - stopped):
            for identity in running:  # stopped first, so that none forks a child that we would never find
                procfs.send_signal(*identity, signal.SIGSTOP)
            stopped |= running
        dying = [identity for identity in stopped if procfs.send_signal(*identity, signal.SIGKILL)]
        deadline = time.monotonic() + _KILL_PATIENCE_S
        while (dying := [one for one in dying if procfs.is_running(*one)]) and time.monotonic() < deadline:
            time.sleep(0.005)
        return sorted(pid for pid, start_ticks in stopped if procfs.is_running(pid, start_ticks))

    def remove(self) -> bool:
        if not self.own:
            return True
        removed = self.own.remove()
        placement.remove_parents(self.own.path)
        return removed

    def close(self) -> None:
        for cgroup in (*self._opened, self.cgroup):
            if cgroup:
                cgroup.close()
