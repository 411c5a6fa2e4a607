"""What a step's poll thread does in each turn. Not thread-safe: `RunningStep` holds the lock."""

import time
from collections.abc import Callable, Collection

from jobacct.collector.core.errors import describe_fault
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host.clock import now_s
from jobacct.collector.step.control_server import ControlServer
from jobacct.collector.step.enforcer import Enforcer
from jobacct.collector.step.measurement import Measurement
from jobacct.collector.step.schedule import Backoff, IdleWatch, Timer
from jobacct.collector.step.tasks import Tasks

_AFTER_A_FAULT_S = 0.5
_EXITS_EVERY_S = 0.25


class Duties:
    """Each returns when it is next due, or None if only an event can make it so."""

    def __init__(
        self,
        step: Measurement,
        enforcer: Enforcer,
        tasks: Tasks,
        idle: IdleWatch,
        sampled: Callable[[StepRecord], None],
    ) -> None:
        self.timer = Timer()
        self._step, self._enforcer, self._tasks, self._sampled = step, enforcer, tasks, sampled
        self._idle, self._backoff = idle, Backoff(step.tracker.polls)

    def take_turn(self, ready: Collection[int], server: ControlServer | None) -> tuple[list[int], float | None]:
        """Returns the descriptors to wait on, and the first deadline."""

        def answer() -> None:
            if server and server.fileno() in ready:
                server.accept()

        fds = [fd for fd in (self._step.tracker.fileno(), server.fileno() if server else None) if fd is not None]
        deadlines = []
        meters = [self._step.gpus.tend] if self._step.gpus else []
        for duty in (answer, self._drain, self._notice_failures, self._enforce, *meters, self._sample, self._look):
            try:
                deadlines.append(duty())
            except Exception as error:  # the job goes on, and so does the rest of the work
                self._step.note(f"the collector met a fault: {describe_fault(error)}", incomplete=True)
                deadlines.append(now_s() + _AFTER_A_FAULT_S)
                fds = []
        return fds, min((deadline for deadline in deadlines if deadline is not None), default=None)

    def _drain(self) -> float | None:
        return 0.0 if self._step.drain() else self._step.tracker.next_drain_s

    def _notice_failures(self) -> float | None:
        """Of tasks that their launcher has yet to tell us of. An exit does not wake us."""
        step = self._step
        if not step.plan.settings.kill_on_bad_exit or step.verdict or step.launched:
            return None
        if task := self._tasks.failed():
            self._tasks.on_exit(task)
        return now_s() + _EXITS_EVERY_S

    def _enforce(self) -> float | None:
        return self._enforcer.check(now_s())

    def _sample(self) -> float | None:
        if not self.timer.is_due(now_s(), self._step.suspended):
            return self.timer.next_s
        self._sampled(self._step.sample())
        return 0.0  # the reading may have taken in an alarm or an OOM kill, which will wake nobody now

    def _look(self) -> float | None:
        step = self._step
        interval_s = step.plan.settings.freq.task if step.plan.ticked else self.timer.interval_s
        wait_s = None if step.suspended else self._backoff.wait_s(step.elapsed_s(), interval_s)
        if wait_s == 0:
            before_s, idle = time.thread_time(), step.plan.ticked and not self._idle.has_run_since_reading()
            if not idle:
                self.end_idle_stretch()
                self._idle.before_reading()
            self._sampled(step.look(afresh=not idle))
            self._backoff.looked(step.elapsed_s(), time.thread_time() - before_s, idle)
        return wait_s and now_s() + wait_s

    def end_idle_stretch(self) -> None:
        if still := self._idle.end_stretch(self._step.elapsed_s(), self._step.suspended_s()):
            self._step.observers.tell(lambda observer: observer.sampled(still))
