"""Where a file system is mounted."""

import functools
import os
from itertools import islice

from jobacct.cgroup.hierarchy import mounts_in

_MOST_OF_A_JOBS_BYTES = 256 << 10  # it may fill a mount namespace of its own
_MOST_MOUNTS = 256  # of one file system
_LONGEST_NAME = 255


class MountNames:
    """For one moment: it reads our own table once."""

    @functools.cached_property
    def _ours(self) -> list[str]:
        return _table("self", -1)

    def find(self, device: str, pid: int | None) -> tuple[str, str] | None:
        """The place and the type of MAJOR:MINOR, as we see it or, failing that, as this process does."""
        return _place(self._ours, device) or (_place(_table(pid, _MOST_OF_A_JOBS_BYTES), device) if pid else None)


def _table(viewer: int | str, most_bytes: int) -> list[str]:
    try:
        with open(f"/proc/{viewer}/mountinfo", "rb") as file:
            return os.fsdecode(file.read(most_bytes)).split("\n")[:-1]
    except OSError:
        return []


def _place(table: list[str], device: str) -> tuple[str, str] | None:
    lines = islice((line for line in table if f" {device} " in line), _MOST_MOUNTS)
    if not (mounts := [mount for mount in mounts_in(lines) if mount.device == device]):
        return None
    widest = min(mounts, key=lambda mount: (len(mount.root), len(mount.point)))
    point = widest.point
    if len({mount.source for mount in mounts}) > 1:  # NFS makes one of the exports of a server's disk
        point = os.path.commonpath([mount.point for mount in mounts]).rstrip("/") or point
    return point[:_LONGEST_NAME], widest.type[:_LONGEST_NAME]
