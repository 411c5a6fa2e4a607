"""The folder that the plugins know: the service's socket, and the ends that they left while it was away.

If an `end` gets no answer, a plugin leaves `left/CGROUP_ID/`, which holds the message and copies of the cgroup's files.
"""

import contextlib
import fcntl
import os
import shutil
import socket

from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.packets import LARGEST
from jobacct.collector.host.folders import make_own_dir, runtime_dir
from jobacct.collector.host.sockets import listen_at, peer_of
from jobacct.collector.service.messages import Message, parse
from jobacct.collector.step.account import cgroup_figures


class Mailbox:
    """The folder that the plugin knows. Only root can enter it, and only one service holds it."""

    def __init__(self) -> None:
        folder = make_own_dir(os.path.join(make_own_dir(runtime_dir()), "slurm"), 0o700)
        self.left_folder = make_own_dir(os.path.join(folder, "left"), 0o700)
        self._lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise UnavailableError(f"another jobacct daemon holds {folder}; stop it first") from None
        self.socket = listen_at(f"{folder}/socket", socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK, 0o600, 4096)

    def accept(self) -> socket.socket | None:
        try:
            connection, _ = self.socket.accept()
        except (BlockingIOError, ConnectionError):
            return None
        if peer_of(connection).uid == 0:
            return connection
        connection.close()
        return None

    def left_ids(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(self.left_folder) if name.isdecimal())

    def read_left(self, cgroup_id: int) -> tuple[Message, Figures] | None:
        try:
            with contextlib.closing(Cgroup(f"{self.left_folder}/{cgroup_id}")) as copy:
                with open(f"{copy.path}/message", "rb") as file:
                    message = parse(file.read(LARGEST))
                if not isinstance(message, Message):
                    raise InputError(f"{copy.path} does not hold a step's end")
                return message, cgroup_figures(copy, with_pressure=True)
        except FileNotFoundError:
            return None

    def discard_left(self, cgroup_id: int) -> None:
        shutil.rmtree(f"{self.left_folder}/{cgroup_id}", ignore_errors=True)
