"""Starts a step's tasks as this process's children, waits for them and ends the step."""

import contextlib
import errno
import math
import os
import resource
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from jobacct.cgroup import linux
from jobacct.collector.core.errors import CommandError, JobacctError, UnavailableError, describe_fault
from jobacct.collector.host import procfs, starter, subreaper
from jobacct.collector.host.starter import Held
from jobacct.collector.launch.caller import share_pipes
from jobacct.collector.launch.request import RunRequest
from jobacct.collector.launch.served import NotServedError, ServedStep, may_be_served, wait_status_of
from jobacct.collector.launch.unmeasured import UnmeasuredStep
from jobacct.collector.step.outcome import Outcome

if TYPE_CHECKING:
    from jobacct.collector.step.running import RunningStep

AnyStep: TypeAlias = "RunningStep | ServedStep | UnmeasuredStep"
_T = TypeVar("_T")

_WITHOUT_PIDFD_MS = 20
_OTHERS_FOLLOW_MS = 500  # tasks that fail together are left to the summary
_REAPING_S = 5


class Launcher:
    def __init__(self, request: RunRequest, by_service: bool = True) -> None:
        """`by_service` lets the node service measure the step, if that is better."""
        self.request = request
        self.failure: JobacctError | None = None  # why the command could not be run
        self.rusages: list[resource.struct_rusage] = []
        self.released = False  # the command may have begun
        self.after_reaping: Callable[[], None] = lambda: None
        self._held: list[Held] = []
        self._running: dict[int, int] = {}  # ranks by pid, for as long as a pid cannot have been reused
        self._unreaped: set[int] = set()
        self._signalling = threading.Lock()
        self._reap_orphan: Callable[[int], object] = _reap_unmeasured
        self.step: AnyStep
        try:
            self.step = (
                ServedStep(request.plan, self._take_over) if by_service and may_be_served(request.plan) else self._own()
            )
        except NotServedError as refusal:
            self.step = self._own(refusal)

    def _own(self, refusal: NotServedError | None = None) -> "RunningStep":
        from jobacct.collector.step.running import RunningStep

        with shortage_explained():
            step = RunningStep(self.request.plan)
        if self.request.plan.owns_process and step.tracker == "proc" and not step.container.path:
            subreaper.become()
            self._reap_orphan = step.reap_orphan
        if refusal:
            step.note(f"the node service did not measure this step: {refusal}")
        return step

    def _take_over(self, served: ServedStep) -> None:
        with served.lock:
            if self.step is not served:
                return
            try:
                from jobacct.collector.launch.takeover import take_over

                self.step = take_over(served, self.request)
            except Exception as error:
                self.step = UnmeasuredStep(served, describe_fault(error), self.to_mains)

    def tell(self, call: Callable[[AnyStep], _T]) -> _T:
        """Call the step, wherever it is measured by now."""
        step = self.step
        try:
            return call(step)
        except NotServedError:
            assert isinstance(step, ServedStep)
            self._take_over(step)
            return call(self.step)

    # The start

    def hold(self) -> None:
        """Make all the tasks, which wait before exec."""
        request = self.request
        if request.user:
            given = dict[int, int | None]((fd, fd) for fd in starter.inheritable_fds()) | dict(request.caller.fds)
            share_pipes([fd for fd in given.values() if fd is not None])
        try:
            self._start_tasks()
        except NotServedError as refusal:
            self._drop_served()
            self.step = self._own(refusal)
            self._start_tasks()
        self.tell(lambda step: step.set_interval(request.plan.settings.freq.task))

    def _start_tasks(self) -> None:
        with shortage_explained():
            self.step.start_tasks(self.request.ranks, self.request.node_id, self._spawn)

    def _spawn(self, rank: int, cgroup_fd: int | None, variables: dict[str, str]) -> int:
        self._held.append(held := Held(self.request.fields_of(rank, self.step.id, variables)))
        held.spawn("task", cgroup_fd, self.request.caller.fds)
        self._running[held.pid] = rank
        self._unreaped.add(held.pid)
        return held.pid

    def _drop_served(self) -> None:
        """One that has not begun. Its tasks exit as their channels close."""
        assert isinstance(self.step, ServedStep)
        self._close_channels()
        self._running.clear()
        while self._unreaped:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._unreaped.pop(), 0)
        self.step.close()

    def release(self) -> None:
        self.released = True
        for held in self._held:
            held.release()
        for held in self._held:
            if failure := held.receive():
                self.failure = _explained(self.request, *failure)
        self._close_channels()

    def _close_channels(self) -> None:
        while self._held:
            self._held.pop().close()

    # While it runs

    def mains(self) -> list[int]:
        """The tasks' main processes that have yet to end."""
        with self._signalling:
            return list(self._running)

    def owns(self, pid: int) -> bool:
        return pid in self._unreaped

    def reap_stray(self, pid: int) -> None:
        """A child that has exited, and is no task."""
        (self._reap_orphan if subreaper.is_of_the_job(pid) else _reap_unmeasured)(pid)

    def to_mains(self, send: Callable[[int], object]) -> None:
        with self._signalling:
            for pid in self._running:
                with contextlib.suppress(OSError):
                    send(pid)

    def while_frozen(self, stand_still: Callable[[], None]) -> None:
        due = [stand_still]

        def call(step: AnyStep) -> None:
            if due:
                with step.frozen():
                    due.pop()()

        self.tell(call)

    def wait(self, on_failure: Callable[[dict[int, int], int], object] = lambda *_: None) -> None:
        """Until every task has exited. `on_failure` gets wait statuses by rank, and how many tasks run on."""
        exits, pids, failed, failed_s = select.poll(), {}, dict[int, int](), 0.0
        try:
            for pid in self._running:
                with contextlib.suppress(OSError):
                    pids[fd := linux.pidfd_open(pid)] = pid
                    exits.register(fd, select.POLLIN)
            unwatched = self._running.keys() - pids.values()
            while self._running:
                if failed and time.monotonic() >= failed_s + _OTHERS_FOLLOW_MS / 1000:
                    on_failure(failed, len(self._running))
                    failed = {}
                ready = [fd for fd, _ in exits.poll(_WITHOUT_PIDFD_MS if unwatched or failed else None)]
                for fd in ready:
                    exits.unregister(fd)
                exited = [pid for pid in unwatched & self._running.keys() if not procfs.is_alive(pid)]
                for pid in [pids[fd] for fd in ready] + exited:
                    rank = self._running[pid]
                    if status := self._reap(pid):
                        failed_s = failed_s if failed else time.monotonic()
                        failed[rank] = status
        finally:
            for fd in pids:
                os.close(fd)

    def _reap(self, pid: int) -> int | None:
        """Returns its wait status. A tracer can keep it from us; `finish` then kills the tracer."""
        with self._signalling:
            self._running.pop(pid, None)
        status = None
        with contextlib.suppress(ChildProcessError):  # the host program may ignore SIGCHLD, or reap everything
            if (status := wait_status_of(pid)) is None:
                return None
        self.rusages += filter(None, [self.tell(lambda step: step.reap(pid))])
        self._unreaped.discard(pid)
        self.after_reaping()
        return status

    # The end

    def cancel(self, reason: str) -> None:
        """With the grace period."""
        self._close_channels()
        if self._running:
            self.tell(lambda step: step.cancel(reason))
            self.wait()
        self.wind_down(math.inf)

    def wind_down(self, patience_s: float) -> bool:
        """False if what the tasks left running is due more time."""
        return self.tell(lambda step: step.wind_down(patience_s))

    def finish(self) -> Outcome | None:
        """Kills what still runs. None for a served step that never began."""
        if isinstance(self.step, ServedStep) and not self.step.ranks:
            self._drop_served()
            return None
        self._close_channels()
        if self._unreaped:
            self.tell(lambda step: step.stop())
            self.to_mains(lambda pid: os.kill(pid, signal.SIGKILL))
        deadline = time.monotonic() + _REAPING_S
        while self._unreaped and time.monotonic() < deadline:
            time.sleep(0.002)
            for pid in list(self._unreaped):
                self._reap(pid)
        return self.tell(lambda step: step.finish())


def _reap_unmeasured(pid: int) -> None:
    os.waitpid(pid, os.WNOHANG)


def _explained(request: RunRequest, stage: int, number: int) -> JobacctError:
    name, cause = request.plan.command[0], os.strerror(number)
    if stage == starter.BECOMING_USER:
        return UnavailableError(f"cannot become the job's user: {cause}", "run as root")
    if stage == starter.ENTERING_FOLDER:
        return CommandError(f"cannot enter {request.caller.cwd!r}: {cause}; check the folder", 126)
    if stage != starter.EXECUTING:
        return UnavailableError(f"cannot give the job the caller's limits: {cause}")
    return command_error(name, number)


def command_error(name: str, number: int) -> CommandError:
    if number == errno.ENOENT:
        return CommandError(f"{name!r}: command not found; check its name, PATH and its #! line", 127)
    fix = "shorten its arguments or environment" if number == errno.E2BIG else "check that it is executable"
    return CommandError(f"cannot run {name!r}: {os.strerror(number)}; {fix}", 126)


class ShortageError(UnavailableError):
    """The caller's limits leave no room for a collector."""


@contextlib.contextmanager
def shortage_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ShortageError("out of threads", "raise 'ulimit -u' and 'ulimit -v'") from error
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise ShortageError("out of descriptors, at about three a task", "raise 'ulimit -n'") from error
        if error.errno in (errno.EAGAIN, errno.ENOMEM):
            raise ShortageError(f"cannot start a task: {error.strerror}", "check the limits on processes") from error
        raise
