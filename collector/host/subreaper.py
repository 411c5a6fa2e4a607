"""Inherits the job's orphans in place of init, so that a tracker with no cgroup and no hooks loses none of them."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from jobacct.cgroup import linux
from jobacct.collector.host import procfs

_spawning = threading.Lock()
_helpers: set[int] | None = None  # jobacct's own processes, once we are a subreaper


def become() -> None:
    """Before the tasks start. Not if the orphans of others would come to us too, as they do to a container's init."""
    global _helpers
    if os.getpid() != 1 and not _has_children():
        with contextlib.suppress(OSError, ImportError):
            linux.set_subreaper(True)
            _helpers = set()


def resign() -> None:
    """Before an exec, which would make the new program a subreaper."""
    if _helpers is not None:
        linux.set_subreaper(False)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


@contextlib.contextmanager
def starting_helper() -> Iterator[Callable[[int], None]]:
    """Gives what to call with its pid."""
    if _helpers is None:
        yield lambda _: None
        return
    with _spawning:
        yield _helpers.add


def is_of_the_job(child: int) -> bool:
    """Whether this child of ours is a task or an orphan of one."""
    if _helpers is None:
        return False
    with _spawning:
        return child not in _helpers


def has_inherited(stat: procfs.Stat) -> bool:
    """The last test leaves out the go-between of a helper that was starting when `stat` was read."""
    is_ours = stat.parent == os.getpid() and is_of_the_job(stat.pid) and is_of_the_job(stat.session)
    return is_ours and procfs.status(stat.pid) is not None
