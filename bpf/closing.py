"""Letting go of BPF objects."""

import contextlib
import os
import socket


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
