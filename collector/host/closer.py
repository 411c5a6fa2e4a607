"""Closes strangers' connections on a thread of its own.

A connection may hold descriptors that were never read, such as a TCP socket with SO_LINGER. To close it then takes as
long as their sender likes.
"""

import signal
import socket
import threading
from collections import deque

from jobacct.collector.host.worker import Worker

_MOST_WAITING = 64


class Closer:
    def __init__(self) -> None:
        self._waiting: deque[socket.socket] = deque()
        self._worker = Worker("closer", lambda _: None)
        self._closing = threading.Lock()  # so that the thread cannot end while it is signalled
        self._thread_id: int | None = None

    @property
    def is_behind(self) -> bool:
        return len(self._waiting) > _MOST_WAITING

    def close(self, connection: socket.socket) -> None:
        self._waiting.append(connection)
        self._worker.submit(self._close_all)

    def interrupt(self, number: int) -> None:
        """Cut the present wait short, by a signal that this process handles."""
        with self._closing:
            if self._thread_id:
                signal.pthread_kill(self._thread_id, number)

    def _close_all(self) -> None:
        self._thread_id = threading.get_ident()
        try:
            while self._waiting:
                self._waiting.popleft().close()
        finally:
            with self._closing:
                self._thread_id = None
