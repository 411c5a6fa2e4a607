"""The way to a profile's file. The thread that samples also enforces limits, so it must never wait for a disk.

A process does the writing. A thread would not do: one that is stuck in the kernel keeps the collector from exiting,
and what it had yet to write would die with a killed collector.
"""

import contextlib
import errno
import fcntl
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO, cast

MOST_BACKLOG = 8 << 20
PIPE_BYTES = 1 << 20
PATIENCE_S = 30.0
# Closing the pipe is not enough, since a child that the launcher forked may have it open too.
_END = b"\0\n"


class WriterProcess:
    """Feeds a writer, which takes whole lines until `_END` or the end of its input, and prints why it gave up.

    Methods raise OSError, with the reason as its `strerror`.
    """

    def __init__(self, program: Sequence[str], file: int) -> None:
        """`program` is Python's arguments, to which the number of `file` is added. That stays the caller's."""
        # A batch system signals every process of a job, and the collector then still has rows to write.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._writer = subprocess.Popen(
                [sys.executable, *program, str(file)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[file],
                cwd="/",
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._input, self._output = cast(IO[bytes], self._writer.stdin), cast(IO[bytes], self._writer.stdout)
        with contextlib.suppress(OSError):  # what is in the pipe outlives a killed collector, and the backlog does not
            fcntl.fcntl(self._input, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        for pipe in (self._input, self._output):
            os.set_blocking(pipe.fileno(), False)
        self._backlog = bytearray()
        self._lock = threading.Lock()
        self._pump: threading.Thread | None = None

    def write(self, data: bytes) -> None:
        """Never waits."""
        if self._writer.poll() is not None:
            raise self._failure() or OSError(errno.EPIPE, "its writer died")
        with self._lock:
            if len(self._backlog) > MOST_BACKLOG:
                raise _too_slow()
            self._backlog += data
            if self._push() and not self._pump:  # or the rest would wait for the next sample
                pump = threading.Thread(target=self._drain, name="jobacct-profile", daemon=True)
                pump.start()
                self._pump = pump

    def _push(self) -> bool:
        """Under the lock. True if some is left."""
        try:
            while self._backlog:
                del self._backlog[: os.write(self._input.fileno(), self._backlog)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # the writer's status will say why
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
                room.register(self._input, select.POLLOUT)
            room.poll(1000)

    def finish(self) -> None:
        """Wait, but not for ever, until all is in the file. A writer that is stuck is left to finish when it can."""
        deadline = time.monotonic() + PATIENCE_S
        try:
            self.write(_END)
            if pump := self._pump:
                pump.join(PATIENCE_S)
            self._writer.wait(max(deadline - time.monotonic(), 0))
            if failure := self._failure():
                raise failure
        except subprocess.TimeoutExpired:
            raise _too_slow() from None
        finally:
            self.close()

    def _failure(self) -> OSError | None:
        complaint = (self._output.read(4096) or b"").decode(errors="replace").strip()
        return OSError(errno.EIO, complaint or "its writer died") if complaint or self._writer.returncode else None

    def close(self) -> None:
        with self._lock:
            self._backlog.clear()
            self._input.close()
        self._output.close()


def _too_slow() -> OSError:
    return OSError(errno.ENOBUFS, "its file system or its reader does not keep up")
