"""A running step's entry in the runtime folder.

The file is named JOB.STEP[.INSTANCE] and locked for as long as the collector lives, so an unlocked one marks an orphan.
It holds lines of JSON, each adding to those before; a torn line is ignored, and the sticky bit says that one could not
be written. Whatever is about to be made is written down first, so that a collector killed at any moment leaves nothing
that cannot be found. Format version 1.
"""

import contextlib
import errno
import fcntl
import os
import stat
import time
from typing import Any, Self

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.host.folders import is_dir_of, make_own_dir, names_in, runtime_dir, runtime_dirs

VERSION = 1
_FORGET_JOBS_S = 30 * 86400


def socket_name(lock_inode: int) -> str:
    """Short whatever the ids are, because a socket's path ends at 107 bytes."""
    return f".{lock_inode}"


def lock_paths(uid: int) -> list[str]:
    """Of one user's collectors, in folders that nobody else could have prepared."""
    folders = [f"{folder}/live" for folder in runtime_dirs(uid) if is_dir_of(folder, uid)]
    names = ((folder, name) for folder in folders if is_dir_of(folder, uid) for name in sorted(names_in(folder)))
    return [f"{folder}/{name}" for folder, name in names if not name.startswith(".")]


class LockFile:
    def __init__(self, path: str, fd: int) -> None:
        self.path, self._fd = path, fd
        self.socket_path = os.path.join(os.path.dirname(path), socket_name(os.fstat(fd).st_ino))

    @classmethod
    def take(cls, name: str, **facts: object) -> Self:
        """Raises FileExistsError, with its path, if the step is running, with or without its collector."""
        first, spare = runtime_dirs()
        if is_dir_of(spare, os.geteuid()) and os.path.lexists(path := f"{spare}/live/{name}"):
            raise FileExistsError(errno.EEXIST, "the step is running", path)
        try:
            return cls._create(first, name, facts)
        except FileExistsError:
            raise
        except (OSError, UnavailableError):
            with contextlib.suppress(OSError, UnavailableError):
                return cls._create(spare, name, facts)
            raise

    @classmethod
    def _create(cls, folder: str, name: str, facts: dict[str, object]) -> Self:
        path = os.path.join(make_own_dir(f"{make_own_dir(folder)}/live"), name)
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
            fcntl.flock(fd, fcntl.LOCK_EX)
            if os.fstat(fd).st_nlink:
                break
            os.close(fd)  # somebody took it for an orphan's before we had the lock
        lock = cls(path, fd)
        lock.add(**facts)
        if lock.torn:
            lock.release()
            raise UnavailableError(f"{folder} is full")
        return lock

    @classmethod
    def of_orphan(cls, path: str) -> Self | None:
        """The file, now locked by us, if it is this user's and its collector has died."""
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
        import json  # a run that is served only lists these files

        line = b"\n" + json.dumps(facts).encode()
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            if os.write(self._fd, line) == len(line):
                return
        with contextlib.suppress(OSError):
            os.fchmod(self._fd, 0o600 | stat.S_ISVTX)

    @property
    def torn(self) -> bool:
        return bool(os.fstat(self._fd).st_mode & stat.S_ISVTX)

    def facts(self) -> dict[str, Any]:
        import json

        known: dict[str, Any] = {}
        for line in os.pread(self._fd, os.fstat(self._fd).st_size, 0).splitlines():
            with contextlib.suppress(ValueError, TypeError):
                if "version" in (facts := json.loads(line)):  # a collector took over, and says these anew
                    known = {
                        key: value
                        for key, value in known.items()
                        if not key.startswith(("place ", "exit ", "concluded"))
                    }
                known |= facts
        return known

    def moved(self) -> "LockFile":
        """For a new holder. Closing this one then does nothing."""
        fd, self._fd = self._fd, -1
        return LockFile(self.path, fd)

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
    """0, then 1, and so on: the size of a file to which each of the job's steps adds a byte that takes no room."""
    make_own_dir(runtime_dir())
    folder = make_own_dir(os.path.join(runtime_dir(), "steps"), 0o700)
    with open(os.path.join(folder, job), "ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        number = file.truncate(file.seek(0, os.SEEK_END) + 1) - 1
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
