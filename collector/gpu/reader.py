"""A step's hold on the reader process: it starts one if none runs, and never waits for one that is stuck."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable

from jobacct.collector.gpu.folder import STATE, GpuFolder
from jobacct.collector.host import procfs
from jobacct.collector.host.helper import Helper

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 120.0
_NESTED_S = 3.0
_SLOW_CALL_S = 0.25
_PATIENCE_S = 2.0


def keep_running(folder: GpuFolder) -> bool:
    """False during the pause that follows a reader's death. Raises OSError or JobacctError if none can be started."""
    if folder.reader().is_running():  # one that is stuck as it exits may have lost its lock already
        return True
    with contextlib.ExitStack() as held:
        held.callback(os.close, lock := os.open(folder.path, os.O_RDONLY | os.O_DIRECTORY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        now, last = time.monotonic(), folder.reader()
        # One that we started from inside another step would be billed to that step, so its collector goes first.
        if last.pause_s and 0 <= now - last.started_s < last.pause_s + _NESTED_S * ("JOBACCT_JOB" in os.environ):
            return False
        keeps_dying = last.pause_s and 0 <= now - last.started_s < 2 * _LONGEST_PAUSE_S
        pause_s = min(2 * last.pause_s, _LONGEST_PAUSE_S) if keeps_dying else _FIRST_PAUSE_S
        held.callback(os.close, state := os.open(f"{folder.path}/reader", os.O_WRONLY | os.O_CREAT, 0o600))
        os.pwrite(state, STATE.pack(0, 0, 0, now, pause_s), 0)
        with contextlib.closing(Helper(["-m", f"{__package__}.reader_main", folder.path, str(lock)], [lock])) as reader:
            found = procfs.status(reader.pid)
            os.pwrite(state, STATE.pack(0, reader.pid, found.start_ticks if found else 0, now, pause_s), 0)
            reader.stdin.write(b"!")
    return True


def is_stuck(folder: GpuFolder) -> bool:
    calling_s = folder.reader().calling_s
    return bool(calling_s) and time.monotonic() - calling_s > _SLOW_CALL_S


def wait_while_healthy(folder: GpuFolder, is_over: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not is_over() and time.monotonic() < deadline and not is_stuck(folder):
        time.sleep(0.002)
