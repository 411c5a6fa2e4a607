"""Which steps and tasks a process on a GPU belongs to."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jobacct.cgroup.group import CgroupError
from jobacct.cgroup.hierarchy import Hierarchy, find_hierarchy
from jobacct.collector.gpu.folder import StepEntry
from jobacct.collector.host import procfs

_SLACK_S = 0.02  # /proc rounds a start to a tick
_REMEMBERED_S = 3.0  # the driver's last sample of a process can come after its end


class Owner(NamedTuple):
    start_ticks: int
    seen_s: float
    tasks: dict[str, str | None]  # by step. A process of a step inside another is in both


class Owners:
    def __init__(self) -> None:
        self._known: dict[int, Owner] = {}
        self._hierarchy: Hierarchy | None = None
        with contextlib.suppress(CgroupError, OSError):
            self._hierarchy = find_hierarchy()

    def find(self, now: float, pids: Mapping[int, bool], steps: Mapping[str, StepEntry]) -> dict[int, Owner]:
        """`pids` says of each whether it is still on a device. Those that were never seen alive are left out."""
        known = {pid: one for pid, one in self._known.items() if pid in pids or now - one.seen_s < _REMEMBERED_S}
        for pid, is_there in pids.items():
            if not (found := procfs.status(pid)):
                continue
            last = known.get(pid)
            is_same = last is not None and last.start_ticks == found.start_ticks
            if last and (found.exiting if is_same else not is_there):
                continue  # its cgroup may be gone already; or what was used was used by the pid's earlier holder
            folder = self._hierarchy and self._hierarchy.folder_of(pid)
            tasks = dict(_places(found, folder, steps))
            if last and is_same:  # with no cgroup, an orphan stays where it was
                tasks = {
                    key: task for key, task in last.tasks.items() if key in steps and not steps[key].cgroup
                } | tasks
            known[pid] = Owner(found.start_ticks, now, tasks)
        self._known = known
        return {pid: known[pid] for pid in pids if pid in known}


def _places(
    process: procfs.Stat, folder: str | None, steps: Mapping[str, StepEntry]
) -> Iterator[tuple[str, str | None]]:
    parts = (folder or "").split("/")
    around = ["/".join(parts[:length]) for length in range(len(parts), 1, -1)]
    line = procfs.line_of(process) if any(entry.processes for entry in steps.values()) else []
    for key, entry in steps.items():
        elders = (
            known
            for one in line
            if (known := entry.processes.get(str(one.pid)))
            and one.start_ticks / procfs.TICKS_PER_S <= known.born_by_s + _SLACK_S
        )
        elder = next(elders, None)
        if entry.cgroup in around if entry.cgroup else elder:
            yield key, next(filter(None, map(entry.task_cgroups.get, around)), elder.task if elder else None)
