"""Starts a step's tasks, waits for them and ends the step."""

import contextlib
import errno
import os
import resource
import select
import signal
import time
from collections.abc import Iterable

from jobacct.collector.core.errors import JobacctError, UnavailableError
from jobacct.collector.core.record import Exit, StepRecord
from jobacct.collector.host import procfs
from jobacct.collector.launch.request import Request
from jobacct.collector.launch.starter import HeldTask, Inheritance
from jobacct.collector.step.measurement import Task
from jobacct.collector.step.running import Supervisor

_WITHOUT_PIDFD_MS = 20
_REAPING_S = 5


class Launcher:
    def __init__(self, request: Request, signal_mask: Iterable[int], open_files: int | None = None) -> None:
        """The tasks start with this signal mask and, if given, this soft limit on descriptors."""
        self._request, self._inheritance = request, Inheritance(signal_mask, open_files)
        self.supervisor = Supervisor(request.plan)
        self.failure: JobacctError | None = None  # why the command could not be run
        self.rusages: list[resource.struct_rusage] = []
        self.early_signals: set[int] = set()  # held ones that came before the tasks could get them
        self._running: dict[int, Task] = {}

    def start(self) -> None:
        """All the tasks start, or none does."""
        request, held = self._request, []
        try:
            with self.supervisor.opened() as session:
                step = session.step
                step.cgroups.children = self._running.keys()
                tasks = [step.new_task(rank, request.node_id) for rank in request.ranks]
                for task in tasks:
                    cgroup, environment = task.scope.cgroup, request.environment_of(task.rank, step.id)
                    fd = cgroup.fd if cgroup else None
                    if not cgroup:
                        task.scope.mark = f"JOBACCT_TASK_{os.urandom(8).hex()}"
                        environment[task.scope.mark] = "1"
                    held.append(HeldTask(request.plan.command, environment, request.user, fd, self._inheritance))
                    self._running[held[-1].pid] = task
                session.begin()
                for pid, task in self._running.items():
                    step.place(task, pid, fresh=True)
                    session.task_placed(pid)
                self.supervisor.set_interval(request.plan.settings.freq.task)
            self.early_signals = set(signal.sigpending())
            for one in held:
                one.release()
            for one in held:
                self.failure = one.failure() or self.failure
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise UnavailableError("out of descriptors, at about three a task; raise 'ulimit -n'") from error
        finally:
            for one in held:
                one.close()

    def wait(self) -> None:
        """Until every task has exited."""
        exits, pids = select.poll(), {}
        try:
            for pid in self._running:
                with contextlib.suppress(OSError):
                    pids[fd := os.pidfd_open(pid)] = pid
                    exits.register(fd, select.POLLIN)
            waiting, unwatched = set(self._running), set(self._running) - set(pids.values())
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

    def _reap(self, pid: int) -> bool:
        """Never waits, since limits need the lock."""
        with self.supervisor.locked():  # so that no signal is sent to a pid that is no longer ours
            scope, session = self._running[pid].scope, self.supervisor.session
            try:
                if not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
                    return False
                if session:
                    session.step.tracker.before_reaping(scope)
                _, status, rusage = os.wait4(pid, 0)
            except ChildProcessError:  # the host program ignores SIGCHLD, or reaps everything: the tracker may know
                del self._running[pid]
                return True
            del self._running[pid]
            scope.exit = Exit.from_wait_status(status)
            self.rusages.append(rusage)
            if session:
                session.step.tracker.after_reaping(scope, status, rusage)
            return True

    def forward(self, number: int, to_offspring: bool, skip_group: int | None = None) -> None:
        """Pass on a signal, except to the process group that has had it already."""
        with self.supervisor.locked():
            session = self.supervisor.session
            if not session or not self._running:
                return
            if to_offspring and skip_group is None:
                session.step.cgroups.signal(number)
            else:
                for pid in self._running:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        if os.getpgid(pid) != skip_group:
                            os.kill(pid, number)
            if number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # or a frozen job would never see it
                session.step.set_suspended(False)
                self.supervisor.wake()

    def a_task_is_stopped(self) -> bool:
        with self.supervisor.locked():
            return any((found := procfs.status(pid)) and found.state == "T" for pid in self._running)

    def finish(self) -> StepRecord | None:
        """Also after an error or an interrupt, when it kills the tasks first."""
        with self.supervisor.locked():
            if (session := self.supervisor.session) and self._running:
                session.step.stop()
        deadline = time.monotonic() + _REAPING_S
        while [pid for pid in list(self._running) if not self._reap(pid)] and time.monotonic() < deadline:
            time.sleep(0.002)
        return self.supervisor.close()


def _has_exited(pid: int) -> bool:
    found = procfs.status(pid)
    return found is None or not procfs.is_running(pid, found.start_ticks)
