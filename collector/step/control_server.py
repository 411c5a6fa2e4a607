"""A step's control socket. A request is one word and a newline.

The reply is a line of JSON with "error", or with "record" and, for `stat`, the "pids" of the living processes.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host.closer import Closer
from jobacct.collector.host.sockets import listen_at, peer_of

REQUESTS = ("stat", "suspend", "resume", "cancel")
_PATIENCE_S = 5
_MOST_AT_ONCE = 8


class Answer(NamedTuple):
    record: StepRecord
    pids: Sequence[int] = ()


class ControlServer:
    def __init__(self, path: str, owner: int, handle: Callable[[str, int], Answer]) -> None:
        self._path, self._owner, self._handle = path, owner, handle
        # The owner has a share of their own, so that they cannot crowd out root.
        self._room = {uid: threading.Semaphore(_MOST_AT_ONCE) for uid in (0, owner)}
        self._socket: socket.socket | None = None
        self._closer = Closer()
        self._answering: set[threading.Thread] = set()

    def listen(self) -> None:
        """Until `close`. At other times a client is turned away at once."""
        if self._socket:
            return
        self._socket = listen_at(self._path, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0o600, 64)
        try:
            if self._owner != os.geteuid():
                os.chown(self._path, self._owner, -1)
        except OSError:
            self.close()
            raise

    def fileno(self) -> int | None:
        """None also while refused connections pile up."""
        return self._socket.fileno() if self._socket and not self._closer.is_behind else None

    def accept(self) -> None:
        """Never waits: each client gets a thread, so a slow one cannot hold up a limit."""
        assert self._socket
        try:
            connection, _ = self._socket.accept()
        except (BlockingIOError, ConnectionError):
            return
        uid = peer_of(connection).uid
        if uid in self._room and self._room[uid].acquire(blocking=False):
            threading.Thread(target=self._serve, args=(connection, uid), name="jobacct-control", daemon=True).start()
            return
        refusal = "too many requests at once; try again" if uid in self._room else "only root and its owner may do that"
        with contextlib.suppress(OSError):
            connection.send(_line({"error": refusal}), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        self._closer.close(connection)

    def _serve(self, connection: socket.socket, uid: int) -> None:
        reply: dict[str, object]
        try:
            with connection, contextlib.suppress(OSError):
                connection.settimeout(_PATIENCE_S)
                request = connection.recv(64).decode(errors="replace").strip()
                self._answering.add(threading.current_thread())
                try:
                    if request not in REQUESTS:
                        raise JobacctError(f"the request must be one of {', '.join(REQUESTS)}")
                    answer = self._handle(request, uid)
                    reply = {"record": answer.record.to_dict(), "pids": answer.pids}
                except Exception as error:  # a traceback would go to the job's stderr
                    reply = {"error": str(error)}
                connection.sendall(_line(reply), socket.MSG_NOSIGNAL)
        finally:
            self._answering.discard(threading.current_thread())
            self._room[uid].release()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def finish_replies(self) -> None:
        """Before the process exits: a `cancel` that ended the step must hear that it did."""
        deadline = time.monotonic() + _PATIENCE_S
        for thread in self._answering.copy():
            thread.join(max(deadline - time.monotonic(), 0))


def _line(reply: dict[str, object]) -> bytes:
    return json.dumps(reply).encode() + b"\n"
