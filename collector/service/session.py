"""One launcher's connection, which is one step, on a thread of its own. docs/protocol.md defines its requests."""

import contextlib
import json
import os
import select
import signal
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.config.load import to_written
from jobacct.collector.core.errors import InputError, JobacctError, UnavailableError
from jobacct.collector.core.packets import LARGEST, VERSION, Pair, unpack_fields
from jobacct.collector.core.record import Exit, StepRecord
from jobacct.collector.history.sender import Sender
from jobacct.collector.host import procfs
from jobacct.collector.host.sockets import Peer
from jobacct.collector.reports.summary import summary
from jobacct.collector.service import replies
from jobacct.collector.service.allowance import Allowance, OverLimitError, Resource, samples_a_second
from jobacct.collector.service.claims import Claims, NotAllowedError, bounded, check_alive, pid_of, plan_of
from jobacct.collector.service.messages import VersionError
from jobacct.collector.service.news import NewsWriter
from jobacct.collector.service.unattended import admit, see_out
from jobacct.collector.step.outcome import ENDING_SIGNALS
from jobacct.collector.step.registration import AlreadyRunningError
from jobacct.collector.step.running import RunningStep
from jobacct.collector.step.tasks import FoundTask

_MOST_TASKS_A_REQUEST = 128
_SILENCE_S = 10  # before `open`, and for a reply to be taken
_LONGEST_REASON = 200
_RANKS = 0xFFFFFFFE
# The rest are needed to end a step, so past a user's rate they wait.
_REFUSABLE = ("open", "add", "limit", "read")
_REFUSALS: dict[type[Exception], replies.Refusal] = {
    VersionError: "version",
    AlreadyRunningError: "exists",
    InputError: "malformed",
    NotAllowedError: "denied",
    OverLimitError: "limit",
    JobacctError: "unavailable",
}


class Hosting(NamedTuple):
    """What all sessions share."""

    settings: Settings
    allowance: Allowance
    sender: Sender | None
    owner_of: Callable[[str], int | None]  # of a Slurm job on this node
    warn: Callable[[str], None]
    faulted: Callable[[Exception], None]
    opening: contextlib.AbstractContextManager[object]  # a lock: a Slurm step's start competes with one at most


class Session:
    def __init__(self, connection: socket.socket, peer: Peer, hosting: Hosting) -> None:
        self.step: RunningStep | None = None
        self._connection, self._peer, self._hosting = connection, peer, hosting
        self._pids: dict[int, int] = {}  # by rank
        self._pidfds: list[int] = []
        self._coming: dict[int, FoundTask] = {}  # by pidfd, until an `add` says that no more follow
        self._news: NewsWriter | None = None
        self._given: list[int] = []  # descriptors for the next reply
        self._held = contextlib.ExitStack()
        self._is_over = self._has_suspended = False

    def run(self) -> None:
        """A step outlives its launcher: it is followed, and held to its limits, until its tasks have ended."""
        with self._held:
            try:
                with self._connection, contextlib.suppress(OSError):
                    while not self._is_over and self._answer():
                        pass
            finally:
                if self.step:
                    pidfds = None if self._is_over else self._pidfds
                    see_out(self.step, pidfds, self._peer.uid if self._has_suspended else None, self._hosting.warn)

    def _answer(self) -> bool:
        self._connection.settimeout(None if self.step else _SILENCE_S)
        data, fds, flags, _ = socket.recv_fds(self._connection, LARGEST, _MOST_TASKS_A_REQUEST)
        with contextlib.ExitStack() as received:
            for fd in fds:
                received.callback(os.close, fd)
                os.set_inheritable(fd, False)
            if not data or _has_hung_up(self._connection):  # its launcher may have given up on us, and done it itself
                return False
            self._connection.settimeout(_SILENCE_S)
            try:
                fields = [("status", "ok"), *self._obey(data, fds, flags)]
            except JobacctError as error:
                kind = next(kind for cls, kind in _REFUSALS.items() if isinstance(error, cls))
                fields = replies.refusal(kind, str(error))
            except Exception as error:
                self._hosting.faulted(error)
                fields = replies.refusal("unavailable", "the service met a fault; its log names it")
        replies.stream(self._connection, fields, self._given)
        if self._given and self._news:
            self._news.their_end.close()
            self._given = []
        return self.step is not None

    def _obey(self, data: bytes, fds: list[int], flags: int) -> Iterable[Pair]:
        claims = Claims(unpack_fields(data))
        event = claims.texts.get("event", "")
        self._hosting.allowance.admit(self._peer.uid, may_refuse=event in _REFUSABLE)
        if claims.texts.get("version") != VERSION:
            raise VersionError(f"a request is not of version {VERSION}")
        if flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
            raise InputError(f"a request may have {LARGEST >> 10} KiB and {_MOST_TASKS_A_REQUEST} descriptors")
        if (event == "open") != (self.step is None):
            raise InputError("a connection carries one step", "begin it with one `open`")
        if not (step := self.step):
            return self._open(claims)
        match event:
            case "add":
                return self._add(step, claims, fds)
            case "limit":
                step.change_limits(claims.limits())
            case "read":
                return self._reading(step, step.read(), claims)
            case "exit":
                exit = Exit.from_wait_status(claims.number("wait_status", below=1 << 16))
                step.note_exit(self._pid_of(claims.number("task")), exit)
            case "signal":
                step.signal(_signal_of(claims), to_offspring=bool(claims.number("offspring", 1)))
            case "signalled":
                self._signalled(step, claims)
            case "cancel":
                step.cancel(claims.texts.get("reason", "")[:_LONGEST_REASON] or "cancelled by its launcher")
            case "suspend" | "resume":
                was = "SUSPENDED" if step.suspended else "RUNNING"
                step.steer(event, self._peer.uid)
                self._has_suspended = event == "suspend" and (self._has_suspended or was == "RUNNING")
                step.write_down(launcher_suspended=self._has_suspended)
                return [("was", was)]
            case "finish":
                return self._finish(step, claims)
            case _:
                raise InputError(f"{event[:40]!r} is not an event")
        return ()

    def _take(self, resource: Resource, count: int) -> None:
        self._hosting.allowance.take(self._peer.uid, resource, count)
        self._held.callback(self._hosting.allowance.give_back, self._peer.uid, resource, count)

    def _open(self, claims: Claims) -> list[Pair]:
        hosting = self._hosting
        plan = plan_of(claims, self._peer.uid, hosting.settings)._replace(sender=hosting.sender)
        if self._peer.uid and hosting.owner_of(plan.job) not in (None, plan.uid):
            raise NotAllowedError(f"job {plan.job} is another user's", "give your own job's id, or none")
        period_s = plan.settings.freq.task
        self._take("samples a second", samples_a_second(period_s))
        if claims.is_set("news"):
            self._news = NewsWriter(hosting.allowance, self._peer.uid)
            self._held.callback(self._news.hang_up)
            plan = plan._replace(observers=[self._news])
        with hosting.opening:
            step = RunningStep(plan)
        step.admit = partial(admit, hosting.allowance, self._peer.uid)
        if not claims.is_set("takes_over"):
            known = {"opener": self._peer.uid, "period_s": period_s, "gpus": plan.gpus}
            step.write_down(session=known, settings=to_written(plan.settings))
        if claims.is_set("filesystems") and not plan.settings.filesystems:  # no user may slow the neighbours' reads
            step.note("bytes by file system are unknown: the node's administrator has not set filesystems = true")
        if claims.texts.get("tracker", step.tracker) != step.tracker:
            step.detach()
            raise UnavailableError(f"the service tracks by {step.tracker}")
        self.step = step
        self._given = [self._news.their_end.fileno()] if self._news else []
        step.set_interval(period_s)
        return [("job", plan.job), ("step", step.id), ("node", step.node), ("tracker", step.tracker)]

    def _add(self, step: RunningStep, claims: Claims, fds: list[int]) -> list[Pair]:
        ranks = [bounded("task", text, _RANKS) for text in claims.each("task")]
        node_id = claims.number("node_id", 0, _RANKS)
        if not fds or len(ranks) != len(fds):
            raise InputError("`add` needs a pidfd for each task", "send them with the packet, as SCM_RIGHTS")
        new = [FoundTask(rank, node_id, pid_of(fd, self._peer.uid)) for rank, fd in zip(ranks, fds, strict=True)]
        every = [*self._pids.items(), *((task.rank, task.pid) for task in (*self._coming.values(), *new))]
        if any(len(set(column)) < len(every) for column in zip(*every, strict=True)):
            raise InputError("a rank or a process is in the step twice", "give each task its own")
        step.require_room("held")
        self._take("tasks", len(fds))
        for fd, task in zip(fds, new, strict=True):
            self._held.callback(os.close, kept := os.dup(fd))
            self._coming[kept] = task
        if claims.is_set("more"):
            return []
        coming, self._coming = self._coming, {}
        check_alive(*coming)
        try:
            step.add_held(list(coming.values()), lambda: check_alive(*coming))
        except BaseException:
            self._is_over = True  # a pid may have passed to somebody else's process
            step.write_down(session=None)
            raise
        self._pids |= {task.rank: task.pid for task in coming.values()}
        self._pidfds += coming
        return [("start_us", round((step.start_unix_s or 0) * 1e6))]

    def _pid_of(self, rank: int) -> int:
        if rank not in self._pids:
            raise InputError(f"the step has no task {rank}")
        return self._pids[rank]

    def _signalled(self, step: RunningStep, claims: Claims) -> None:
        if (number := _signal_of(claims)) in ENDING_SIGNALS:
            launcher = procfs.status(self._peer.pid) if claims.is_set("group") else None
            step.asked_to_end(number, launcher.group if launcher else None)

    def _finish(self, step: RunningStep, claims: Claims) -> Iterator[Pair]:
        cpu_s = claims.number("collector_cpu_us", 0, 10**12) / 1e6
        if not claims.is_set("kill") and not step.wind_down(claims.number("wait_ms", 2**40) / 1000):
            yield "state", "RUNNING"
            return
        step.charge(cpu_s)
        outcome, self._is_over = step.finish(), True
        yield from {"exit.code": outcome.code, "exit.signal": outcome.signal}.items()
        yield from {"not_stored": outcome.not_stored, "killed": outcome.killed}.items()
        yield "summary", summary(outcome.record) if claims.is_set("summary") else None
        yield from self._reading(step, outcome.record, claims)

    def _reading(self, step: RunningStep, record: StepRecord, claims: Claims) -> Iterator[Pair]:
        whole, tasks = step.figures(list(self._pids.values()) if claims.is_set("tasks") else ())
        yield from (("state", record.state), ("elapsed_us", round((record.elapsed_s or 0) * 1e6)))
        yield "processes.count", record.processes.count
        yield from replies.usage_fields(whole)
        yield from replies.energy_fields(record, None)
        yield "record", json.dumps(record.to_dict()) if claims.is_set("record") else None
        for rank, figures in zip(self._pids, tasks, strict=False):
            yield "task", rank
            yield from replies.usage_fields(figures)


def _has_hung_up(connection: socket.socket) -> bool:
    (waiting := select.poll()).register(connection, 0)
    return bool(waiting.poll(0))


def _signal_of(claims: Claims) -> int:
    if not (number := claims.number("number", below=signal.NSIG)):
        raise InputError("0 is not a signal")
    return number
