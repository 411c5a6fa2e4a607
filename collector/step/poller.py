"""The poll thread. It sleeps until a descriptor or a deadline needs it."""

import contextlib
import math
import os
import select
import threading
from collections.abc import Callable, Collection, Sequence

from jobacct.collector.host.clock import now_s

# Given the descriptors that are ready; returns those to wait on, and when to be called anyway.
Turn = Callable[[Collection[int]], tuple[Sequence[int], float | None]]

_LONGEST_SLEEP_S = 3600


class Poller:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._stopping = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._bell_lock = threading.Lock()
        self._thread = threading.Thread(target=self._loop, name="jobacct-poll", daemon=True)
        self._thread.start()

    def _loop(self) -> None:
        ready: set[int] = set()
        try:
            while not self._stopping:
                fds, deadline = self._turn(ready)
                waiting = select.poll()
                for fd in (self._bell, *fds):
                    waiting.register(fd, select.POLLIN)
                sleep_s = _LONGEST_SLEEP_S if deadline is None else min(max(deadline - now_s(), 0), _LONGEST_SLEEP_S)
                ready = {fd for fd, _ in waiting.poll(math.ceil(sleep_s * 1000))}
                if self._bell in ready:
                    os.eventfd_read(self._bell)
        finally:
            with self._bell_lock:
                self.close_after_fork()

    def wake(self) -> None:
        with self._bell_lock:
            if self._bell >= 0:
                os.eventfd_write(self._bell, 1)

    def stop(self) -> None:
        """Call without the lock that a turn takes. A turn's own callback may call it."""
        self._stopping = True
        self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def close_after_fork(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._bell)
        self._bell = -1
