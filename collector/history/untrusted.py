"""Reading a user's own store as root: in a child that has become that user, within limits of time and size.

The store can be anything: a link to root's files, a FIFO, a database built to break SQLite. The child can do only what
its user could, and what it sends back is checked like any other input.
"""

import contextlib
import json
import os
import pwd
import resource
import select
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.history.journal import to_json

DEADLINE_S = 20.0
_REAPING_S = 1.0
_MOST_BYTES = 256 << 20
_MOST_MEMORY = 4 << 30
_NO_GROUP = 65534


def call_as_user(uid: int, function: Callable[[], object], patience_s: float = DEADLINE_S) -> Any:
    """The plain value that `function` returns. It should import nothing: the user may be unable to read our code."""
    try:
        gid = pwd.getpwuid(uid).pw_gid
    except KeyError:
        gid = _NO_GROUP
    reading, writing = os.pipe()
    try:
        try:
            if (pid := os.fork()) == 0:
                _child(uid, gid, function, writing)
        finally:
            os.close(writing)
        try:
            return json.loads(_receive(reading, patience_s))
        except (ValueError, RecursionError) as error:
            raise UnavailableError("it is not a readable store") from error
        finally:
            _end(pid)
    finally:
        os.close(reading)


def _end(pid: int) -> None:
    """A child that waits for a hung file system, which a user can mount with FUSE, may outlive SIGKILL."""
    deadline = time.monotonic() + _REAPING_S
    with contextlib.suppress(ChildProcessError, ProcessLookupError):  # our parent left SIGCHLD ignored
        os.kill(pid, signal.SIGKILL)
        while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.001)


def _child(uid: int, gid: int, function: Callable[[], object], pipe: int) -> NoReturn:
    try:
        os.setsid()  # leaves root's terminal
        os.closerange(0, pipe)
        os.closerange(pipe + 1, 1 << 20)
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
        os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        with open(pipe, "wb") as stream:
            stream.write(to_json(function()))
    finally:
        os._exit(0)


def _receive(pipe: int, patience_s: float) -> bytearray:
    deadline, data = time.monotonic() + patience_s, bytearray()
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    while len(data) <= _MOST_BYTES:
        if not poll.poll(max(0, deadline - time.monotonic()) * 1000):
            raise UnavailableError(f"it took more than {DEADLINE_S:g} s")
        if not (piece := os.read(pipe, 1 << 20)):
            return data
        data += piece
    raise UnavailableError(f"its answer is over {_MOST_BYTES >> 20} MiB; ask for fewer steps")
