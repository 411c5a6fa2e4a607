"""A cgroup that we only read."""

import errno
import os
from collections.abc import Iterator
from typing import Self

_ABSENT = (errno.ENOENT, errno.ENODEV, errno.EOPNOTSUPP, errno.EACCES)


class CgroupError(Exception):
    """A cgroup cannot be found, made or changed."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.fix = cause, fix


class Cgroup:
    """Held open by its folder, so that a later cgroup of the same name is never mistaken for it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self.id = os.fstat(self.fd).st_ino

    @classmethod
    def reopen(cls, path: str, cgroup_id: int) -> Self | None:
        """The cgroup that an earlier collector had, if the folder still is that very one."""
        try:
            cgroup = cls(path)
        except OSError:
            return None
        if cgroup.id == cgroup_id and cgroup.has("cgroup.events"):
            return cgroup
        cgroup.close()
        return None

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def exists(self) -> bool:
        try:
            return os.stat(self.path).st_ino == self.id
        except FileNotFoundError:
            return False

    def has(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.fd)

    def read(self, name: str) -> str | None:
        """None if the controller is off, or the cgroup has gone."""
        try:
            fd = os.open(name, os.O_RDONLY, dir_fd=self.fd)
            try:
                return b"".join(iter(lambda: os.read(fd, 1 << 16), b"")).decode(errors="replace")
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise

    def subtree(self) -> Iterator[str]:
        """Relative paths, "." for this one, parents first."""
        waiting = ["."]
        while waiting:
            name = waiting.pop()
            try:
                fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.fd)
            except OSError:
                continue
            try:
                with os.scandir(fd) as entries:
                    waiting += [f"{name}/{entry.name}" for entry in entries if entry.is_dir(follow_symlinks=False)]
            except OSError:
                continue
            finally:
                os.close(fd)
            yield name

    def pids(self) -> list[int]:
        """The subtree's processes. Those outside our pid namespace read as 0, and are left out."""
        listings = (self.read(f"{name}/cgroup.procs") or "" for name in self.subtree())
        return [pid for listing in listings for pid in map(int, listing.split()) if pid > 0]

    def populated(self) -> bool:
        return "populated 1" in (self.read("cgroup.events") or "")

    def frozen(self) -> bool:
        return "frozen 1" in (self.read("cgroup.events") or "")


def read_file(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def write_file(name: str, value: object, dir_fd: int | None = None) -> None:
    fd = os.open(name, os.O_WRONLY, dir_fd=dir_fd)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)
