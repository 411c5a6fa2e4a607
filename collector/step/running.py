"""Drives a step from the poll thread, and lets any other thread at it under one lock."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence

from jobacct.collector.core.errors import JobacctError, describe_fault
from jobacct.collector.core.record import Oom, StepRecord
from jobacct.collector.host.clock import now_s
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.poller import Poller
from jobacct.collector.step.session import Session

_AFTER_A_FAULT_S = 0.5

# Only so that a forked child can close its copies of their descriptors.
_open: "weakref.WeakSet[Supervisor]" = weakref.WeakSet()


def _after_fork() -> None:
    for supervisor in list(_open):
        supervisor.close_after_fork()


os.register_at_fork(after_in_child=_after_fork)


class Supervisor:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.borrowed: str | None = None
        self.session: Session | None = None
        self.final: StepRecord | None = None
        self.on_oom: Callable[[Oom], object] | None = None
        self.paused = False
        self._lock = threading.RLock()
        self._poller: Poller | None = None
        self._closed = self._forked = self._held_by_root = False
        self._interval_s = 0.0
        self._next_sample_s = 0.0
        self._depth = 0
        self._cost_s = self._entered_s = 0.0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Also counts the CPU time spent inside as the collector's."""
        if self._forked:
            raise JobacctError("this Gather belongs to the parent process; make a new one after fork")
        with self._lock:
            if not self._depth:
                self._entered_s = time.thread_time()
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self._cost_s += time.thread_time() - self._entered_s

    @contextlib.contextmanager
    def opened(self) -> Iterator[Session]:
        """Under the lock, with the container made. Afterwards the poll thread looks at what has changed."""
        with self.locked():
            self.require_not_closed()
            if not self.session:
                self.session = Session(self.plan, self.borrowed, self._cost, self._serve)
                _open.add(self)
                self.start_thread()
            try:
                yield self.session
            finally:
                self._sync_listening()
                self.wake()

    def require_not_closed(self) -> None:
        if self._closed:
            raise JobacctError("this step has ended; make a new Gather for another")

    def _cost(self) -> float:
        return time.process_time() if self.plan.owns_process else self._cost_s + time.thread_time() - self._entered_s

    # Polling

    def set_interval(self, interval_s: float) -> None:
        self._interval_s, self._next_sample_s = interval_s, 0.0
        self.wake()

    def start_thread(self) -> None:
        self._poller = self._poller or Poller(self._turn)
        self._sync_listening()

    def stop_thread(self) -> None:
        with self.locked():
            poller, self._poller = self._poller, None
            self._sync_listening()
        if poller:
            poller.stop()

    def _sync_listening(self) -> None:
        if self.session:
            self.session.set_listening(self._poller is not None)

    def wake(self) -> None:
        if self._poller:
            self._poller.wake()

    def _turn(self, ready: Collection[int]) -> tuple[Sequence[int], float | None]:
        with self.locked():
            session = self.session
            if not session or self._closed or not session.step.begun:
                return (), None
            fds = [
                fd
                for fd in (session.step.tracker.fileno(), session.server.fileno() if session.server else None)
                if fd is not None
            ]
            deadlines = []
            for work in (self._answer, self._drain, self._enforce, self._sample):
                try:
                    deadlines.append(work(session, ready))
                except Exception as error:  # the job goes on, and so does the rest of the work
                    session.step.note(f"the collector met a fault: {describe_fault(error)}", incomplete=True)
                    deadlines.append(now_s() + _AFTER_A_FAULT_S)
                    fds = []
        self._deliver_news(session)
        return fds, min((deadline for deadline in deadlines if deadline is not None), default=None)

    def _answer(self, session: Session, ready: Collection[int]) -> float | None:
        if session.server and session.server.fileno() in ready:
            session.server.accept()
        return None

    def _drain(self, session: Session, _ready: Collection[int]) -> float | None:
        return 0.0 if session.step.drain() else session.step.tracker.next_drain_s

    def _enforce(self, session: Session, _ready: Collection[int]) -> float | None:
        return session.enforcer.check(now_s())

    def _sample(self, session: Session, _ready: Collection[int]) -> float | None:
        step, now, interval = session.step, now_s(), self._interval_s
        if self.paused or step.suspended or not interval:
            self._next_sample_s = 0.0
            return None
        if not self._next_sample_s:
            self._next_sample_s = now + interval
        if now >= self._next_sample_s:
            self._next_sample_s += interval * (1 + (now - self._next_sample_s) // interval)
            step.sample()
            return now  # the reading may have taken in an alarm or an OOM kill, which will wake nobody now
        return self._next_sample_s

    def _deliver_news(self, session: Session) -> None:
        """Outside the lock, so that the launcher's callback may take its own locks and call us back."""
        news = session.enforcer.memory.news
        while news:
            oom = news.pop(0)
            try:
                if self.on_oom:
                    self.on_oom(oom)
            except Exception as error:
                session.step.note(f"the memory limit's callback failed: {describe_fault(error)}")

    # Steering

    def _serve(self, request: str, uid: int) -> StepRecord:
        with self.opened() as session:
            if request == "cancel":
                session.enforcer.end_step("CANCELLED", f"cancelled by uid {uid}", now_s())
            elif request != "stat":
                if session.step.suspended and self._held_by_root and uid:
                    raise JobacctError("root suspended it, so only root can resume it")
                self._held_by_root = request == "suspend" and not uid
                session.step.set_suspended(request == "suspend")
            session.step.read()
            record = session.step.record()
            if request in ("suspend", "resume"):
                session.step.observers.tell(lambda observer: observer.sampled(record))
            return record

    # The end

    def close(self) -> StepRecord | None:
        if self._forked:
            return None
        self.stop_thread()
        with self.locked():
            session, was_closed, self._closed = self.session, self._closed, True
            if session and not was_closed:
                _open.discard(self)
                self.final = session.close()
        self.stop_thread()  # another thread may have started one meanwhile
        if session and not was_closed:
            self._deliver_news(session)
            if session.server:
                session.server.finish_replies()
        return self.final

    def close_after_fork(self) -> None:
        self._forked = True
        _open.discard(self)
        if self._poller:
            self._poller.close_after_fork()
        if self.session:
            self.session.close_after_fork()
