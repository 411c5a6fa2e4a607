"""The way to a profile's file. The thread that samples also enforces limits, so it must never wait for a disk.

A process does the writing, so that what it has yet to write does not die with a killed collector.
"""

import contextlib
import errno
import fcntl
import os
import select
import signal
import threading
import time
from collections.abc import Sequence

from jobacct.collector.host.helper import Helper

MOST_BACKLOG = 8 << 20
PIPE_BYTES = 1 << 20
PATIENCE_S = 30.0
# Closing the pipe is not enough, since a child that the launcher forked may have it open too.
_END = b"\0\n"
_TOO_SLOW = "its file system or its reader does not keep up"


class WriterProcess:
    """Feeds a writer, which takes lines until `_END` or the end of its input, and prints "done" or why it gave up.

    Methods raise OSError, with the reason as its `strerror`.
    """

    def __init__(self, program: Sequence[str], file: int) -> None:
        """`program` is Python's arguments, to which the number of `file` is added. That stays the caller's."""
        self._writer = Helper([*program, str(file)], [file], OPENBLAS_NUM_THREADS="1")
        with contextlib.suppress(OSError):  # what is in the pipe outlives a killed collector, and the backlog does not
            fcntl.fcntl(self._writer.stdin, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        for pipe in (self._writer.stdin, self._writer.stdout):
            os.set_blocking(pipe.fileno(), False)
        self._hang_up = select.poll()  # as the writer exits
        self._hang_up.register(self._writer.stdout, select.POLLHUP)
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self._pump: threading.Thread | None = None

    def write(self, data: bytes) -> None:
        """Never waits."""
        if self._hang_up.poll(0):
            raise self._failure() or OSError(errno.EPIPE, "its writer died")
        with self._lock:
            if len(self._backlog) > MOST_BACKLOG:
                raise OSError(errno.ENOBUFS, _TOO_SLOW)
            self._backlog += data
            if self._push() and not self._pump:  # or the rest would wait for the next sample
                pump = threading.Thread(target=self._drain, name="jobacct-profile", daemon=True)
                pump.start()
                self._pump = pump

    def _push(self) -> bool:
        """Under the lock. True if some is left."""
        try:
            while self._backlog:
                del self._backlog[: os.write(self._writer.stdin.fileno(), self._backlog)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # the writer will say why
            self._backlog.clear()
        return bool(self._backlog)

    def _drain(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the launcher's threads
        room = select.poll()
        while True:
            with self._lock:
                if not self._push():
                    self._pump = None
                    return
                room.register(self._writer.stdin, select.POLLOUT)
            room.poll(1000)

    def finish(self) -> None:
        """Wait, but not for ever, until all is in the file. A writer that is stuck is left to finish when it can."""
        deadline = time.monotonic() + PATIENCE_S
        try:
            self.write(_END)
            if pump := self._pump:
                pump.join(PATIENCE_S)
            if not self._writer.wait(deadline - time.monotonic()):
                raise OSError(errno.ENOBUFS, _TOO_SLOW)
            if failure := self._failure():
                raise failure
        finally:
            self.close()

    def _failure(self) -> OSError | None:
        complaint = (self._writer.stdout.read(4096) or b"").decode(errors="replace").strip()
        return None if complaint == "done" else OSError(errno.EIO, complaint or "its writer died")

    def close(self) -> None:
        with self._lock:
            self._backlog.clear()
            self._writer.close()
