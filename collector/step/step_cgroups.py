"""The cgroups of one step: ours to make, kill and remove, somebody else's to read, or none."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any

from jobacct.cgroup import placement, readers
from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import Cgroup, CgroupError
from jobacct.cgroup.hierarchy import Hierarchy, find_hierarchy
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.host import procfs
from jobacct.collector.step.plan import Plan
from jobacct.collector.trackers.base import Living

_KILL_PATIENCE_S = 30
_ROUNDS = 20  # of stopping what was forked during the last round

Identity = tuple[int, int | None]  # a pid and its start


class StepCgroups:
    """With no cgroup, the step's processes are those that the tracker knows."""

    cgroup: Cgroup | None = None
    own: OwnCgroup | None = None  # the same cgroup, if we made it
    hierarchy: Hierarchy | None = None
    why_none: CgroupError | None = None  # if it should have had one

    def __init__(self, steerable: bool, signaller: int = 0) -> None:
        self._signaller = signaller  # we signal only what this user could
        self._stopped: set[Identity] = set()  # by us, for want of a freezer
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
        cgroups = cls(plan.steerable, plan.uid if plan.served else os.geteuid())
        if plan.lock:
            cgroups._take_over(plan.lock.facts())
            return cgroups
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

    def _take_over(self, facts: dict[str, Any]) -> None:
        if facts.get("id"):
            self.cgroup = self.own = OwnCgroup.reopen(facts["path"], facts["id"])
            if not self.own:
                raise UnavailableError(f"the step's cgroup {facts['path']} has gone")
            self.hierarchy = find_hierarchy()

    @classmethod
    def _borrow(cls, path: str) -> "StepCgroups":
        cgroups = cls(steerable=False)
        cgroups.cgroup, cgroups.hierarchy = Cgroup(folder_of(path)), find_hierarchy()
        return cgroups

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

    def open_job(self, folder: str | None) -> Cgroup | None:
        with contextlib.suppress(OSError):
            return self.open_task(folder) if folder else None
        return None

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
            # Parents first, or one that waits for its child could exit before it hears of the signal.
            for pid, start_ticks in sorted(self._reachable(), key=lambda one: (one[1] or 0, one[0])):
                if wanted is None or pid in wanted:
                    procfs.send_signal(pid, start_ticks, number)

    def _signal_strays(self, number: int) -> None:
        for pid in self.children:
            with contextlib.suppress(OSError):
                if not self.holds(self.cgroup, pid, or_below=True):
                    os.kill(pid, number)

    def pids(self) -> list[int]:
        return self.cgroup.pids() if self.cgroup else [pid for pid, _ in self._identities()]

    def _identities(self) -> set[Identity]:
        return {(node.process.pid, node.start_ticks) for node, _ in self.living() if node.process.pid}

    def _reachable(self) -> set[Identity]:
        """As kill(2) has it, which leaves out what has become another user for good, as sudo does."""
        uid = self._signaller
        return {one for one in self._identities() if not uid or uid in procfs.user_ids(one[0])[::2]}

    def reachable(self) -> list[int]:
        """The processes that we could end."""
        if self.own:
            return sorted({*(self.own.pids() if self.own.populated() else ()), *filter(procfs.is_alive, self.children)})
        return sorted(pid for pid, _ in self._reachable()) if self.steerable else []

    def wake(self) -> None:
        """Continue the processes that are stopped, so that they see the signal that they were sent."""
        self.signal(signal.SIGCONT, filter(procfs.is_stopped, self.reachable()))

    def enclosing_peak(self) -> int | None:
        """The most that the nearest memory cgroup around the step, or else around this process, has ever held."""
        with contextlib.suppress(CgroupError, OSError):
            hierarchy = self.hierarchy or find_hierarchy()
            folder = self.cgroup.path if self.cgroup else hierarchy.folder_of() or hierarchy.mount_point
            for path in (folder, *hierarchy.ancestors(folder)):
                with contextlib.closing(Cgroup(path)) as cgroup:
                    if peak := readers.read_number(cgroup, "memory.peak"):
                        return peak
        return None

    def require_steerable(self) -> None:
        if not self.steerable:
            raise UnavailableError("jobacct only reads this step's cgroup; ask whatever launched it")

    def frozen(self) -> bool:
        return bool(self.cgroup and self.cgroup.frozen())

    def claim_stopped(self) -> None:
        """Where there is no freezer: an earlier collector stopped them, and we are to continue them."""
        self._stopped |= {one for one in self._reachable() if procfs.is_stopped(one[0])}

    def freeze(self, frozen: bool) -> None:
        self.require_steerable()
        if self.own and self.own.has("cgroup.freeze"):
            self.own.freeze(frozen, patience_s=2)
        elif frozen:
            for _ in range(_ROUNDS):
                running = {one for one in self._reachable() - self._stopped if not procfs.is_stopped(one[0])}
                if not running:
                    break
                self._stopped |= running
                for identity in running:
                    procfs.send_signal(*identity, signal.SIGSTOP)
        else:
            for identity in self._stopped:
                procfs.send_signal(*identity, signal.SIGCONT)
            self._stopped = set()

    def kill(self) -> list[int]:
        """Kill what is left, and return the survivors."""
        self._signal_strays(signal.SIGKILL)
        if self.own:
            return self.own.kill()
        stopped: set[Identity] = set()
        deadline = time.monotonic() + _KILL_PATIENCE_S
        while self.steerable and time.monotonic() < deadline and (running := self._reachable() - stopped):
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


def folder_of(path: str) -> str:
    """`path` is a folder of the v2 hierarchy, or a cgroup as /proc/PID/cgroup names it."""
    try:
        hierarchy = find_hierarchy()
    except CgroupError as error:
        raise UnavailableError(error.cause, error.fix) from error
    for folder in (os.path.realpath(path), hierarchy.folder(path)):
        if folder and os.path.exists(f"{folder}/cgroup.controllers"):
            return folder
    raise InputError(f"{path!r} is not a v2 cgroup; give a folder below {hierarchy.mount_point}")
