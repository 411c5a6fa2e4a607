"""A running step's entry in the runtime folder.

The file is named JOB.STEP[.INSTANCE] and locked for as long as the collector lives, so an unlocked one marks an orphan.
It holds lines of JSON, each adding to those before; a torn last line is ignored. Whatever is about to be made is
written down first, so that a collector killed at any moment leaves nothing that cannot be found. Format version 1.
"""

import contextlib
import fcntl
import json
import os
import time
from typing import Any, Self

from jobacct.collector.host.folders import make_own_dir, runtime_dir

VERSION = 1
_FORGET_JOBS_S = 30 * 86400


def live_dir(uid: int | None = None) -> str:
    return os.path.join(runtime_dir(uid), "live")


def socket_name(claim_inode: int) -> str:
    """Short whatever the ids are, because a socket's path ends at 107 bytes."""
    return f".{claim_inode}"


def claim_names(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


class LockFile:
    def __init__(self, path: str, fd: int) -> None:
        self.path, self._fd = path, fd
        self.socket_path = os.path.join(os.path.dirname(path), socket_name(os.fstat(fd).st_ino))

    @classmethod
    def take(cls, name: str) -> Self:
        """Raises FileExistsError if the step is running, with or without its collector."""
        make_own_dir(runtime_dir())
        path = os.path.join(make_own_dir(live_dir()), name)
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
            fcntl.flock(fd, fcntl.LOCK_EX)
            if os.fstat(fd).st_nlink:
                return cls(path, fd)
            os.close(fd)  # somebody took it for an orphan's before we had the lock

    @classmethod
    def of_orphan(cls, path: str) -> Self | None:
        """The claim, now locked by us, if it is this user's and its collector has died."""
        try:
            fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return None
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (info := os.fstat(fd)).st_nlink and info.st_uid == os.geteuid():
                return cls(path, fd)
        os.close(fd)
        return None

    def add(self, **facts: object) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            os.write(self._fd, json.dumps(facts).encode() + b"\n")

    def facts(self) -> dict[str, Any]:
        known: dict[str, Any] = {}
        for line in os.pread(self._fd, os.fstat(self._fd).st_size, 0).splitlines():
            with contextlib.suppress(ValueError, TypeError):
                known |= json.loads(line)
        return known

    def release(self) -> None:
        for path in (self.socket_path, self.path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        self.close()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def next_step_number(job: str) -> int:
    """0, then 1, and so on: the size of a file to which each of the job's steps adds a byte."""
    make_own_dir(runtime_dir())
    folder = make_own_dir(os.path.join(runtime_dir(), "steps"), 0o700)
    with open(os.path.join(folder, job), "ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(b".")
        number = file.tell() - 1
        fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has just forked
    if number == 0 and os.urandom(1)[0] < 4:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.stat().st_mtime < time.time() - _FORGET_JOBS_S:
                    os.unlink(entry.path)
    return number


def return_step_number(job: str, number: int) -> None:
    """For a step that never began. If a later number has been given out meanwhile, the gap stays."""
    with contextlib.suppress(OSError), open(os.path.join(runtime_dir(), "steps", job), "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if file.seek(0, os.SEEK_END) == number + 1:
            file.truncate(number)
        fcntl.flock(file, fcntl.LOCK_UN)
