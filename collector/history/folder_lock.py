"""One writer at a time in a folder that many nodes may share.

The lock is a symbolic link that names its holder. Every network file system makes one atomically, whereas flock may be
local to each node, as under Lustre's `localflock`, or missing.
"""

import contextlib
import os
import time
import zlib
from collections.abc import Callable, Iterator

from jobacct.collector.host import procfs

_ABANDONED_S = 600  # for a holder on another node, of whom nothing else can be known


@contextlib.contextmanager
def locked(path: str, patience_s: float = 0) -> Iterator[Callable[[], None]]:
    """Raises BlockingIOError if another holds it, as does the function that it yields once we have lost it."""
    me, deadline = procfs.status(os.getpid()), time.monotonic() + patience_s
    token = f"{_pid_space()} {os.getpid()} {me and me.start_ticks} {os.urandom(4).hex()}"
    while not _take(path, token):
        if time.monotonic() >= deadline:
            raise BlockingIOError(f"{path} is held")
        time.sleep(0.01)

    def check() -> None:
        if os.readlink(path) != token:
            raise BlockingIOError(f"{path} was taken over")

    try:
        yield check
    finally:
        with contextlib.suppress(OSError):
            check()
            os.unlink(path)


def _take(path: str, token: str) -> bool:
    with contextlib.suppress(FileNotFoundError, BlockingIOError):
        if _is_abandoned(path):
            with locked(path + "~"):  # or the second of two who saw it so would remove the first one's lock
                if _is_abandoned(path):
                    os.unlink(path)
    try:
        os.symlink(token, path)
    except FileExistsError:
        return False
    return True


def _is_abandoned(path: str) -> bool:
    match os.readlink(path).split() if os.path.islink(path) else ():
        case [space, pid, start_ticks, _] if space == _pid_space() and (pid + start_ticks).isdecimal():
            return not procfs.is_running(int(pid), int(start_ticks))
    return os.lstat(path).st_mtime < time.time() - _ABANDONED_S


def _pid_space() -> str:
    return f"{zlib.crc32(procfs.boot_id().encode()):08x}{procfs.pid_namespace():x}"
