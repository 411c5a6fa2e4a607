"""Where a file system is mounted."""

import contextlib
import os

from jobacct.cgroup.hierarchy import mounts_in

_MOST_BYTES = 4 << 20  # a job may fill a mount namespace of its own
_LONGEST_NAME = 255


class MountNames:
    """For one moment: it reads each table once."""

    def __init__(self) -> None:
        self._tables: dict[int | str, list[str]] = {}

    def find(self, major: int, minor: int, pid: int) -> tuple[str, str] | None:
        """The place and the type: as we see it or, failing that, as this process does."""
        device = f"{major}:{minor}"
        for viewer in ("self", pid):
            lines = (line for line in self._table(viewer) if f" {device} " in line)
            if mounts := [mount for mount in mounts_in(lines) if mount.device == device]:
                widest = min(mounts, key=lambda mount: (len(mount.root), len(mount.point)))
                point = widest.point
                if len({mount.source for mount in mounts}) > 1:  # NFS makes one of the exports of a server's disk
                    point = os.path.commonpath(mount.point for mount in mounts).rstrip("/") or point
                return point[:_LONGEST_NAME], widest.type[:_LONGEST_NAME]
        return None

    def _table(self, viewer: int | str) -> list[str]:
        if viewer not in self._tables:
            self._tables[viewer] = []
            with contextlib.suppress(OSError), open(f"/proc/{viewer}/mountinfo", "rb") as file:
                self._tables[viewer] = os.fsdecode(file.read(_MOST_BYTES)).split("\n")[:-1]
        return self._tables[viewer]
