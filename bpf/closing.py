"""Letting go of BPF objects."""

import contextlib
import os
import socket
import threading
import time
import weakref


def close_all(fds: dict[str, int]) -> None:
    while fds:
        os.close(fds.popitem()[1])


def close_in_background(links: list[int]) -> None:
    """Whoever closes a link's last descriptor waits while it is detached.

    So they are sent to a socket together with that socket, and a kernel thread collects the lot as garbage.
    """
    with contextlib.ExitStack() as opened:
        with contextlib.suppress(OSError):
            if links:
                sender, receiver = map(opened.enter_context, socket.socketpair())
                socket.send_fds(sender, [b"."], [*links, receiver.fileno()])
        for fd in links:
            os.close(fd)


class Loaded:
    """The maps, programs and lasting links that a process's steps share. They close with the last reference."""

    def __init__(self, fds: dict[str, int], slow: list[str]) -> None:
        self.fds = fds
        weakref.finalize(self, _let_go, fds, slow)


def _let_go(fds: dict[str, int], slow: list[str]) -> None:
    close_in_background([fds.pop(name) for name in slow])
    close_all(fds)


class Lingerer:
    """Keeps the last links that it was given for a while, so that steps in a row need not attach them each time."""

    def __init__(self, linger_s: float) -> None:
        self._linger_s, self._lock = linger_s, threading.Lock()
        self._links: list[int] = []
        self._until_s = 0.0

    def keep(self, links: list[int]) -> None:
        with self._lock:
            older, self._links, self._until_s = self._links, links, time.monotonic() + self._linger_s
        for fd in older:
            os.close(fd)
        if not older:
            threading.Thread(target=self._wait, name="jobacct-linger", daemon=True).start()

    def _wait(self) -> None:
        while True:
            with self._lock:
                if (left_s := self._until_s - time.monotonic()) <= 0:
                    links, self._links = self._links, []
                    break
            time.sleep(left_s)
        close_in_background(links)
