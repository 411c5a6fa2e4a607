"""A step that the node service measures for an ordinary user's `run`. It loads nothing that measuring needs."""

import _socket as socket
import contextlib
import math
import os
import resource
import select
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from jobacct.cgroup import linux
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.packets import END, LARGEST, Pair, pack_fields, unpack_fields
from jobacct.collector.host.folders import service_socket
from jobacct.collector.host.sockets import peer_of, short_address
from jobacct.collector.step.lock_file import next_step_number, return_step_number
from jobacct.collector.step.outcome import Outcome
from jobacct.collector.step.plan import Plan, new_mark

if TYPE_CHECKING:
    from jobacct.collector.core.record import StepRecord
    from jobacct.collector.launch.news import NewsReader
    from jobacct.collector.step.tasks import Spawn

_PATIENCE_S = 5
_TO_STORE_S = 60
_WAITING_TURN_S = 0.1  # the connection carries one request at a time, and a signal may need it
_SWITCHES = ("oom_kill_step", "kill_on_bad_exit", "history", "filesystems")
_TASKS_A_REQUEST = 128
_LONGEST_COMMAND = 64 << 10


class NotServedError(UnavailableError):
    """The service refused, went away or does not answer."""


def may_be_served(plan: Plan) -> bool:
    """Root measures better in its own process, with a cgroup, and only a cgroup can hold the last three limits."""
    settings = plan.settings
    needs_cgroup = settings.swap is not None or settings.cpus or settings.pids
    by_kernel = settings.tracker != "proc"
    return bool(os.geteuid() and plan.published and by_kernel and not needs_cgroup and os.path.exists(service_socket()))


class ServedStep:
    """It has those methods of a `RunningStep` that a `Launcher` uses. Any thread may call them."""

    def __init__(self, plan: Plan, on_loss: Callable[["ServedStep"], object]) -> None:
        """`on_loss` is called, on a thread of its own, if the service goes while the step runs."""
        self.lock = threading.RLock()
        self.ranks: dict[int, int] = {}  # by pid
        self.statuses: dict[int, int] = {}  # of those that have been reaped
        self.marks: dict[int, str] = {}  # by rank, for polling to find their orphans by if the service goes
        self.is_frozen = False  # by `frozen`
        self.start_unix_s: float | None = None
        self.node: str | None = None
        self._plan, self._on_loss = plan, on_loss
        self._outcome: Outcome | None = None
        self._news: NewsReader | None = None
        self._number = None if plan.step else _next_number(plan.job)
        self.id = plan.step or str(self._number)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._fds: list[int] = []  # that came with the last reply
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        try:
            self._socket.settimeout(_PATIENCE_S)
            with short_address(service_socket()) as address:
                self._socket.connect(address)
        except OSError as error:
            raise NotServedError(f"it cannot be reached: {error.strerror}") from error
        if peer_of(self._socket).uid:
            raise NotServedError(f"it is not root that listens on {service_socket()}")
        self._send("open", _opening(self._plan, self.id), ())

    def _hear_opened(self) -> None:
        """The tasks are made meanwhile."""
        reply = self._reply(_PATIENCE_S)
        self.node = reply.get("node")
        if reply.get("tracker") == "proc":  # we can do better: we mark the tasks, and see their rusage
            raise NotServedError("it can only poll")

    def _ask(
        self, event: str, fields: Iterable[Pair] = (), fds: Sequence[int] = (), patience_s: float = _PATIENCE_S
    ) -> dict[str, str]:
        with self.lock:
            self._send(event, fields, fds)
            return self._reply(patience_s)

    @contextlib.contextmanager
    def _faults_explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._hang_up()
            raise NotServedError("it does not answer" if isinstance(error, TimeoutError) else "it has gone") from error

    def _send(self, event: str, fields: Iterable[Pair], fds: Sequence[int]) -> None:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds)
        with self._faults_explained(), contextlib.suppress(ConnectionError):  # a refusal may have come before it
            self._socket.sendmsg([pack_fields([("event", event), *fields])], [rights] if fds else [])

    def _reply(self, patience_s: float) -> dict[str, str]:
        data = b""
        with self._faults_explained():
            self._socket.settimeout(patience_s)
            while not data.endswith(END):
                data += self._receive()
        reply = dict(unpack_fields(data))
        if reply.get("status") != "ok":
            message = reply.get("message", "it gave no reason")
            raise InputError(message) if reply.get("error") == "exists" else NotServedError(message)
        return reply

    def _receive(self) -> bytes:
        try:
            packet, rights, _, _ = self._socket.recvmsg(LARGEST, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        except ConnectionResetError:  # reported once, ahead of a refusal that left our request unread
            packet, rights = self._socket.recv(LARGEST), []
        self._fds += [struct.unpack("i", data)[0] for _, _, data in rights]
        if not packet:
            raise ConnectionResetError
        return packet

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def start_tasks(self, ranks: Iterable[int], node_id: int, spawn: "Spawn") -> None:
        self.marks = {rank: new_mark() for rank in ranks}
        tasks = [(spawn(rank, None, {mark: "1"}), rank) for rank, mark in self.marks.items()]
        self._hear_opened()
        for first in range(0, len(tasks), _TASKS_A_REQUEST):
            with contextlib.ExitStack() as held:
                fds, fields = list[int](), list[Pair]([("node_id", node_id)])
                for pid, rank in tasks[first : first + _TASKS_A_REQUEST]:
                    fds.append(_pidfd_of(pid))
                    held.callback(os.close, fds[-1])
                    fields.append(("task", rank))
                reply = self._ask("add", [*fields, ("more", int(first + _TASKS_A_REQUEST < len(tasks)))], fds)
        self.start_unix_s = int(reply["start_us"]) / 1e6
        self.ranks, self._number = dict(tasks), None
        if self._fds:
            from jobacct.collector.launch.news import NewsReader

            self._news = NewsReader(self._fds.pop(), self._plan.observers)
        threading.Thread(target=self._watch, name="jobacct-service", daemon=True).start()

    def _watch(self) -> None:
        (hang_up := select.poll()).register(self._socket.fileno(), select.POLLRDHUP)
        hang_up.poll()
        with contextlib.suppress(Exception), self.lock:  # the next request meets the same fault
            if not self._outcome:
                self._on_loss(self)

    def open_leaf(self) -> None:
        """The tasks stay in our own cgroup."""

    def set_interval(self, interval_s: float) -> None:
        """The service has had it since the step was opened."""

    def reap(self, pid: int) -> resource.struct_rusage | None:
        with self.lock, contextlib.suppress(ChildProcessError):
            if (status := wait_status_of(pid)) is not None:
                self._ask("exit", [("task", self.ranks[pid]), ("wait_status", status)])
                self.statuses[pid] = status
                return os.wait4(pid, 0)[2]
        return None

    def signal(self, number: int) -> None:
        self._ask_while_running("signal", [("number", int(number))])

    def asked_to_end(self, number: int, group: int | None = None) -> None:
        """The service knows our process group, by its own numbers."""
        self._ask_while_running("signalled", [("number", int(number)), ("group", group and 1)])

    def cancel(self, reason: str) -> None:
        self._ask_while_running("cancel", [("reason", reason)])

    def stop(self) -> None:
        self.signal(signal.SIGKILL)

    def _ask_while_running(self, event: str, fields: Iterable[Pair] = ()) -> dict[str, str]:
        with self.lock:
            return {} if self._outcome else self._ask(event, fields)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        with self.lock:
            self.is_frozen = True
            self.is_frozen = self._ask_while_running("suspend").get("was") == "RUNNING"
            yield
            if self.is_frozen:
                self._ask_while_running("resume")
                self.is_frozen = False

    def wind_down(self, patience_s: float = math.inf) -> bool:
        deadline = time.monotonic() + patience_s
        while not self._finish(("wait_ms", round(1000 * min(patience_s, _WAITING_TURN_S)))):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        return True

    def finish(self) -> Outcome:
        self._finish(("kill", 1))
        assert self._outcome
        if self._news:
            self._news.finish(self._outcome.record)
        return self._outcome

    def _finish(self, how: Pair) -> bool:
        with self.lock:
            if self._outcome:
                return True
            spent = "collector_cpu_us", round(time.process_time() * 1e6) if self._plan.owns_process else None
            wanted = ("summary", 1), ("record", int(self._plan.wants_record))
            reply = self._ask("finish", [how, spent, *wanted], patience_s=_TO_STORE_S)
            if reply["state"] in ("RUNNING", "SUSPENDED"):
                return False
            code, number = (int(reply[key]) if key in reply else None for key in ("exit.code", "exit.signal"))
            texts = (reply.get(key) for key in ("not_stored", "killed", "summary"))
            self._outcome = Outcome(reply["state"], code, number, lambda: _parsed(reply["record"]), *texts)
            self._hang_up()
            return True

    def hand_over(self) -> list[str]:
        """The service moves the record on by itself."""
        self.close()
        return []

    def close(self) -> None:
        """A step that has begun goes on at the service, until its tasks have ended."""
        self._hang_up()
        if self._news:
            self._news.wait()
        if self._number is not None:
            return_step_number(self._plan.job, self._number)
        while self._fds:
            os.close(self._fds.pop())
        self._number = None
        self._socket.close()


def wait_status_of(pid: int) -> int | None:
    """Of a child that has exited, which is left unreaped."""
    if not (info := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)):
        return None
    return info.si_status << 8 if info.si_code == os.CLD_EXITED else info.si_status


def _pidfd_of(pid: int) -> int:
    try:
        return linux.pidfd_open(pid)
    except OSError as error:
        raise NotServedError(f"it needs a pidfd, and there is none to be had: {error.strerror}") from error


def _next_number(job: str) -> int:
    try:
        return next_step_number(job)
    except (OSError, UnavailableError) as error:
        raise NotServedError(f"the step cannot be numbered: {error}") from error


def _parsed(text: str) -> "StepRecord":
    import json

    from jobacct.collector.core.record import StepRecord

    return StepRecord.from_dict(json.loads(text))


def _opening(plan: Plan, step_id: str) -> Iterator[Pair]:
    settings = plan.settings
    yield from {"job": plan.job, "step": step_id, "node": plan.node, "instance": plan.instance or None}.items()
    yield "takes_over", 1
    room = _LONGEST_COMMAND
    for word in plan.command:
        if (room := room - len(os.fsencode(word)) - 5) < 0:
            yield "arg", f"{word[:200]}..."
            break
        yield "arg", word
    for key, value in plan.identity:
        if isinstance(value, dict):
            yield from (("tag", f"{name}={text}") for name, text in value.items())
        else:
            yield key, int(value) if isinstance(value, bool) else value
    yield from {"mem_bytes": settings.mem, "request.mem_bytes": settings.mem_asked}.items()
    yield "vsize_percent", settings.vsize_factor and math.ceil(settings.vsize_factor)
    times = {"time": settings.time, "cpu_time": settings.cpu_time, "grace": settings.grace, "freq": settings.freq.task}
    yield from ((f"{key}_ms", math.ceil(round(value * 1000, 3))) for key, value in times.items() if value is not None)
    yield from ((key, int(getattr(settings, key))) for key in _SWITCHES)
    yield from {"spool": settings.spool, "energy": int(settings.energy != "none")}.items()
    yield from {"tracker": None if settings.tracker == "auto" else settings.tracker}.items()
    yield from {
        "gpu": None if settings.gpu == "auto" else settings.gpu,
        "gpus": None if plan.gpus is None else ",".join(plan.gpus),
    }.items()
    yield "news", int(bool(plan.observers))
