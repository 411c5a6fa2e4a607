"""Unix sockets: who is at the other end, and paths of any length."""

import _socket
import contextlib
import os
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import socket


class Peer(NamedTuple):
    pid: int  # 0 if it is outside our pid namespace
    uid: int


def peer_of(connection: _socket.socket) -> Peer:
    return Peer(*struct.unpack("iII", connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))[:2])


@contextlib.contextmanager
def short_address(path: str) -> Iterator[str]:
    folder, name = os.path.split(path)
    fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{name}"
    finally:
        os.close(fd)


def listen_at(path: str, kind: int, mode: int, backlog: int) -> "socket.socket":
    """In a folder that only we can write. It takes the place of any earlier socket."""
    import socket

    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX, kind))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with short_address(path) as address:
            listener.bind(address)
        os.chmod(path, mode)
        listener.listen(backlog)
        undo.pop_all()
    return listener
