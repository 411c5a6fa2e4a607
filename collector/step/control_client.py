"""Asks running steps over their control sockets. What comes back is checked: any user can run a collector."""

import json
import operator
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.collector.core.errors import JobacctError, UnavailableError
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host.folders import users_since_boot
from jobacct.collector.host.sockets import peer_of, short_address
from jobacct.collector.host.users import user_name
from jobacct.collector.step.control_server import Answer
from jobacct.collector.step.lock_file import lock_paths, socket_name

_PATIENCE_S = 30
_LARGEST_REPLY = 16 << 20


class NotYoursError(UnavailableError):
    pass


class NoCollectorError(UnavailableError):
    pass


class Address(NamedTuple):
    job: str
    step: str
    lock_path: str
    collector_uid: int

    def __str__(self) -> str:
        return f"{self.job}.{self.step}"


def live_steps(job: str | None = None, step: str | None = None) -> Iterator[Address]:
    """Root's collectors run anybody's jobs; root also looks at the collectors that users run."""
    for uid in sorted({0, os.geteuid()} if os.geteuid() else {0, *users_since_boot()}):
        for path in lock_paths(uid):
            its_job, its_step, *_ = (*os.path.basename(path).split("."), "")
            if job in (None, its_job) and step in (None, its_step):
                yield Address(its_job, its_step, path, uid)


def ask(step: Address, request: str) -> Answer:
    try:
        reply = json.loads(_exchange(step, request))
        if "error" in reply:
            raise JobacctError(f"step {step}: {reply['error']}")
        record = StepRecord.from_dict(reply["record"])
        pids = [operator.index(pid) for pid in reply.get("pids", ())]
    except PermissionError:
        raise NotYoursError(f"step {step} is another user's; only they and root may read or steer it") from None
    except (FileNotFoundError, ConnectionError) as error:
        raise NoCollectorError(f"step {step} has no collector to ask: it is starting, or has just ended") from error
    except TimeoutError:
        raise UnavailableError(f"the collector of step {step} does not answer; it may be stopped") from None
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise UnavailableError(f"the collector of step {step} gave an answer that cannot be read") from error
    if step.collector_uid:  # a user's collector can speak only for that user
        record.uid, record.user = step.collector_uid, user_name(step.collector_uid)
    return Answer(record, pids)


def _exchange(step: Address, request: str) -> bytes:
    path = os.path.join(os.path.dirname(step.lock_path), socket_name(os.lstat(step.lock_path).st_ino))
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_PATIENCE_S)
        with short_address(path) as address:
            connection.connect(address)
        if peer_of(connection).uid != step.collector_uid:
            raise ValueError("somebody else is listening")
        reply = bytearray()
        try:
            connection.sendall(f"{request}\n".encode(), socket.MSG_NOSIGNAL)
        except BrokenPipeError:  # a refusal is sent without waiting for the request
            return connection.recv(4096)
        while not reply.endswith(b"\n") and (chunk := connection.recv(1 << 16)):
            reply += chunk
            if len(reply) > _LARGEST_REPLY:
                raise ValueError("too long")
        if not reply:
            raise ConnectionResetError
        return bytes(reply)
