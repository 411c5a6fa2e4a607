"""What the SPANK plugin says, and where.

A message is one packet of `key=value` fields, each ended by a NUL. Unknown keys are ignored. `task=RANK,PID,STATUS`
(a wait status, or -1) and `arg=` repeat. The answer is one byte, after which Slurm goes on. If an `end` gets no answer,
the plugin leaves `left/CGROUP_ID/`, which holds the message and copies of the cgroup's files. Format version 1.
"""

import contextlib
import fcntl
import os
import shutil
import socket
from typing import NamedTuple

from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.ending import Exits, TaskEnd
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Exit
from jobacct.collector.host.folders import make_own_dir, runtime_dir
from jobacct.collector.step.account import cgroup_figures
from jobacct.collector.step.control_server import peer_uid, short_address

LARGEST = 256 << 10


class TaskFacts(NamedTuple):
    rank: int
    pid: int
    exit: Exit | None = None


class Facts(NamedTuple):
    """Whose a step is and what it runs: the plugin's word, or what /proc showed."""

    job: str
    uid: int
    start_unix_s: float
    node_id: int = 0
    tasks: tuple[TaskFacts, ...] = ()
    argv: tuple[str, ...] = ()
    cpus: int | None = None
    mem_bytes: int | None = None

    def command(self, with_arguments: bool) -> list[str]:
        return list(self.argv if with_arguments else self.argv[:1])


class Message(NamedTuple):
    event: str  # "start" or "end"
    cgroup: str
    cgroup_id: int
    sent_unix_s: float
    facts: Facts

    def exits(self) -> Exits:
        tasks = [TaskEnd(task.rank, self.facts.node_id, task.pid, task.exit) for task in self.facts.tasks]
        return Exits(self.sent_unix_s, tasks)


def parse(data: bytes) -> Message:
    pairs = [field.partition("=")[::2] for field in os.fsdecode(data).split("\0")]
    fields = dict(pairs)
    if fields.get("version") != "1":
        raise InputError("a message is not of version 1; rebuild the plugin with this release's 'jobacct spank-plugin'")
    try:
        job, uid, start_us, sent_us, node_id, cpus, mem_mib, cgroup_id = numbers = [
            int(fields[key]) for key in ("job", "uid", "start_us", "sent_us", "node_id", "cpus", "mem_mib", "cgroup_id")
        ]
        if not all(0 <= number < 2**64 for number in numbers) or fields["event"] not in ("start", "end"):
            raise ValueError("out of range")
        tasks = tuple(_task(value) for key, value in pairs if key == "task")
        argv = tuple(value for key, value in pairs if key == "arg")
        mem_bytes = mem_mib << 20 if 0 < mem_mib < 2**40 else None
        facts = Facts(str(job), uid, start_us / 1e6, node_id, tasks, argv, cpus or None, mem_bytes)
        return Message(fields["event"], fields["cgroup"], cgroup_id, sent_us / 1e6, facts)
    except (KeyError, ValueError) as error:
        raise InputError(f"a message from the plugin is malformed ({error})") from None


def _task(text: str) -> TaskFacts:
    rank, pid, status = map(int, text.split(","))
    return TaskFacts(rank, pid, None if status < 0 else Exit.from_wait_status(status))


class Call(NamedTuple):
    """A message whose sender may still be waiting."""

    message: Message
    connection: socket.socket

    def answer(self) -> bool:
        """False if the plugin had stopped waiting, or has had its answer."""
        with self.connection, contextlib.suppress(OSError):
            return bool(self.connection.send(b"\n", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT))
        return False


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
        path = os.path.join(folder, "socket")
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with short_address(path) as address:
            self.socket.bind(address)
        os.chmod(path, 0o600)
        self.socket.listen(4096)

    def accept(self) -> socket.socket | None:
        try:
            connection, _ = self.socket.accept()
        except (BlockingIOError, ConnectionError):
            return None
        if peer_uid(connection) == 0:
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
                return message, cgroup_figures(copy, with_pressure=True)
        except FileNotFoundError:
            return None

    def discard_left(self, cgroup_id: int) -> None:
        shutil.rmtree(f"{self.left_folder}/{cgroup_id}", ignore_errors=True)
