"""Our end of start-task (start_task.c), which holds a new process before exec until it is released."""

import _socket as socket  # the module around it would add a twentieth to a launch
import contextlib
import errno
import fcntl
import os
import signal
import struct
from collections.abc import Iterable, Mapping

from jobacct.collector.core.errors import InputError, UnavailableError

PROGRAM = os.path.join(os.path.dirname(__file__), "start-task")
STARTED, SETTING_UP, BECOMING_USER, ENTERING_FOLDER, EXECUTING = range(5)
ALL_SIGNALS = signal.valid_signals()
_MESSAGE = struct.Struct("ii")

Fields = list[tuple[str, str | bytes | int]]


def encode(fields: Fields) -> bytes:
    words = [b"%b=%b" % (key.encode(), os.fsencode(str(v) if isinstance(v, int) else v)) for key, v in fields]
    if any(b"\0" in word for word in words):
        raise InputError("the command and its environment cannot hold a NUL character")
    body = b"".join(word + b"\0" for word in words)
    return struct.pack("I", len(body)) + body


def inheritable_fds() -> list[int]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            found += [fd] * os.get_inheritable(fd)
    return found


class Held:
    """If we die, or `close` it, before `release`, the process exits without running anything."""

    def __init__(self, fields: Fields) -> None:
        self.pid = 0
        self._request = encode(fields)
        self._channel, theirs = socket.socketpair()
        with contextlib.closing(theirs):
            self.their_fd = _above_streams(theirs.fileno())

    def arguments(self, role: str, cgroup_fd: int = -1) -> list[str]:
        """For a caller who spawns start-task in its own way, with `their_fd` open, and then calls `greet`."""
        return [PROGRAM, role, str(self.their_fd), str(cgroup_fd)]

    def spawn(self, role: str, cgroup_fd: int | None = None, fds: Mapping[int, int | None] = {}) -> None:
        """With all signals blocked. `fds` says which of our descriptors it gets at a number, or None to close that."""
        with contextlib.ExitStack() as copies:
            copies.callback(self._close_theirs)

            def copy(fd: int) -> int:
                copies.callback(os.close, fd := _above_streams(fd))
                return fd

            # It gets the channel and the cgroup at numbers that we hold meanwhile, so they replace none of the job's.
            cgroup = -1 if cgroup_fd is None else copy(cgroup_fd)
            given = {self.their_fd: self.their_fd, **({cgroup: cgroup} if cgroup >= 0 else {}), **fds}
            actions = [
                (os.POSIX_SPAWN_CLOSE, n) if fd is None else (os.POSIX_SPAWN_DUP2, copy(fd), n)
                for n, fd in given.items()
            ]
            arguments = ["start-task", *self.arguments(role, cgroup)[1:]]
            try:
                starter = os.posix_spawn(PROGRAM, arguments, {}, file_actions=actions, setsigmask=ALL_SIGNALS)
            except (FileNotFoundError, PermissionError) as error:
                raise UnavailableError(f"cannot run {PROGRAM}: {error.strerror}", "reinstall jobacct") from error
        try:
            self.greet()
        finally:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(starter, 0)

    def greet(self) -> None:
        """Send the request, and learn the pid."""
        self._close_theirs()
        try:
            self.send(self._request)
            stage, value = self.receive() or (SETTING_UP, errno.ECHILD)
            if stage != STARTED:
                raise OSError(value, os.strerror(value))
        except BaseException:
            self.close()
            raise
        self.pid = value

    def send(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # it may have been killed already
            self._channel.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self, patience_s: float | None = None) -> tuple[int, int] | None:
        """After `release`: None once it has run its program, or else the stage at which it failed, and errno."""
        self._channel.settimeout(patience_s)
        try:
            message = self._channel.recv(_MESSAGE.size)
        except ConnectionError:
            return None
        return _MESSAGE.unpack(message) if message else None

    def release(self) -> None:
        self.send(b"!")

    def _close_theirs(self) -> None:
        fd, self.their_fd = self.their_fd, -1
        if fd >= 0:
            os.close(fd)

    def close(self) -> None:
        self._close_theirs()
        with contextlib.suppress(OSError):  # a child that the launcher has forked may have a copy
            self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()


def _above_streams(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)


def mask_of(signals: Iterable[int]) -> int:
    return sum(1 << number - 1 for number in set(signals))
