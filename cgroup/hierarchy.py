"""Where the v2 hierarchy is mounted, and where a process sits in it."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jobacct.cgroup.group import CgroupError, read_file


class Hierarchy(NamedTuple):
    mount_point: str
    root: str  # the cgroup at the mount point, as /proc/PID/cgroup would name it
    hybrid: bool  # v1 hierarchies hold some of the controllers

    def folder(self, name: str) -> str | None:
        """The folder of a cgroup as /proc/PID/cgroup names it, or None if this mount does not reach it."""
        root, parts = [p for p in self.root.split("/") if p], [p for p in name.split("/") if p]
        below = parts[len(root) :]
        return os.path.join(self.mount_point, *below) if parts[: len(root)] == root and ".." not in below else None

    def folder_of(self, pid: int | str = "self") -> str | None:
        """None also if the process has gone."""
        try:
            return self.folder(cgroup_name(read_file(f"/proc/{pid}/cgroup")))
        except (FileNotFoundError, ProcessLookupError):
            return None

    def ancestors(self, folder: str) -> list[str]:
        """The folders above one, nearest first, up to the mount point."""
        above = []
        while folder.startswith(self.mount_point + "/"):
            folder = os.path.dirname(folder)
            above.append(folder)
        return above


def cgroup_name(membership: str) -> str:
    """The v2 line of /proc/PID/cgroup."""
    for line in membership.split("\n"):
        if line.startswith("0::"):
            return line[3:].removesuffix(" (deleted)")
    raise CgroupError("cgroup v2 is not mounted", "boot with systemd.unified_cgroup_hierarchy=1")


class Mount(NamedTuple):
    device: str
    root: str
    point: str
    type: str
    source: str


def mounts_in(mountinfo: Iterable[str]) -> Iterator[Mount]:
    for line in mountinfo:
        mount, _, filesystem = line.partition(" - ")
        if len(fields := mount.split(" ")) > 4:
            yield Mount(*map(_unescape, (*fields[2:5], *f"{filesystem} ".split(" ")[:2])))


def choose_hierarchy(mountinfo: str, membership: str) -> Hierarchy:
    """The widest cgroup2 mount that reaches our own cgroup."""
    visible = {one.point: (one.root, one.type) for one in mounts_in(mountinfo.split("\n"))}  # later hides earlier
    hybrid = any(kind == "cgroup" for _, kind in visible.values())
    mounts = [Hierarchy(point, root, hybrid) for point, (root, kind) in visible.items() if kind == "cgroup2"]
    if not mounts:
        found = "this host has only cgroup v1" if hybrid else "no cgroup2 file system is mounted"
        raise CgroupError(found, "mount cgroup2, or boot with systemd.unified_cgroup_hierarchy=1")
    own = cgroup_name(membership)
    reaching = [mount for mount in mounts if mount.folder(own)]
    if not reaching:
        raise CgroupError(
            f"the cgroup2 mount at {mounts[0].mount_point} does not reach our cgroup {own}",
            "mount cgroup2 again inside this cgroup namespace",
        )
    return min(reaching, key=lambda mount: len(mount.root))


def find_hierarchy() -> Hierarchy:
    return choose_hierarchy(read_file("/proc/self/mountinfo"), read_file("/proc/self/cgroup"))


def charges_hugetlb() -> bool:
    """Whether hugetlb pages count towards memory.max."""
    return re.search(r" cgroup2 \S+ \S*\bmemory_hugetlb_accounting\b", read_file("/proc/self/mountinfo")) is not None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field) if "\\" in field else field
