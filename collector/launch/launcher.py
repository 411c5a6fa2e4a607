"""Starts a step's tasks, waits for them and ends the step."""

import contextlib
import errno
import os
import resource
import select
import signal
import time
from collections.abc import Iterable, Iterator

from jobacct.collector.core.errors import JobacctError, UnavailableError
from jobacct.collector.host import procfs
from jobacct.collector.launch.request import RunRequest
from jobacct.collector.launch.starter import HeldTask, Inheritance
from jobacct.collector.step.running import Ending, RunningStep

_WITHOUT_PIDFD_MS = 20
_REAPING_S = 5


class Launcher:
    def __init__(self, request: RunRequest, signal_mask: Iterable[int], open_files: int | None = None) -> None:
        """The tasks start with this signal mask and, if given, this soft limit on descriptors."""
        self._request, self._inheritance = request, Inheritance(signal_mask, open_files)
        self.failure: JobacctError | None = None  # why the command could not be run
        self.rusages: list[resource.struct_rusage] = []
        self.early_signals: set[int] = set()  # held ones that came before the tasks could get them
        with _descriptors_explained():
            self.step = RunningStep(request.plan)

    def start(self) -> None:
        """All the tasks start, or none does."""
        request, held = self._request, list[HeldTask]()

        def spawn(rank: int, cgroup_fd: int | None, variables: dict[str, str]) -> int:
            environment = request.environment_of(rank, self.step.id) | variables
            held.append(HeldTask(request.plan.command, environment, request.user, cgroup_fd, self._inheritance))
            return held[-1].pid

        try:
            with _descriptors_explained():
                self.step.start_tasks(request.ranks, request.node_id, spawn)
            self.step.set_interval(request.plan.settings.freq.task)
            self.early_signals = set(signal.sigpending())
            for one in held:
                one.release()
            for one in held:
                self.failure = one.failure() or self.failure
        finally:
            for one in held:
                one.close()

    def wait(self) -> None:
        """Until every task has exited."""
        exits, pids, waiting = select.poll(), {}, set(self.step.children())
        try:
            for pid in waiting:
                with contextlib.suppress(OSError):
                    pids[fd := os.pidfd_open(pid)] = pid
                    exits.register(fd, select.POLLIN)
            unwatched = waiting - set(pids.values())
            while waiting:
                ready = [fd for fd, _ in exits.poll(_WITHOUT_PIDFD_MS if unwatched else None)]
                for fd in ready:
                    exits.unregister(fd)
                for pid in [pids[fd] for fd in ready] + [pid for pid in unwatched & waiting if _has_exited(pid)]:
                    self._reap(pid)  # a tracer can keep it from us; `finish` then kills the tracer
                    waiting.remove(pid)
        finally:
            for fd in pids:
                os.close(fd)

    def _reap(self, pid: int) -> None:
        self.rusages += filter(None, [self.step.reap(pid)])

    def finish(self) -> Ending:
        """Also after an error or an interrupt, when it kills the tasks first."""
        if self.step.children():
            self.step.stop()
        deadline = time.monotonic() + _REAPING_S
        while (children := self.step.children()) and time.monotonic() < deadline:
            time.sleep(0.002)
            for pid in children:
                self._reap(pid)
        return self.step.finish()


@contextlib.contextmanager
def _descriptors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise UnavailableError("out of descriptors, at about three a task", "raise 'ulimit -n'") from error


def _has_exited(pid: int) -> bool:
    found = procfs.status(pid)
    return found is None or not procfs.is_running(pid, found.start_ticks)
