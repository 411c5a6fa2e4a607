"""`RunningStep`: the one owner of a step, from its lock file to its stored record. Any thread may drive it."""

import contextlib
import os
import resource
import signal
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from jobacct.collector.core.ending import Exits, conclude
from jobacct.collector.core.errors import JobacctError, describe_fault
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Container, Exit, Limits, Oom, StepRecord, Usage
from jobacct.collector.history.writer import HistoryWriter
from jobacct.collector.host.clock import now_s
from jobacct.collector.step.control_server import Answer
from jobacct.collector.step.enforcer import Enforcer
from jobacct.collector.step.measurement import Measurement
from jobacct.collector.step.plan import Plan, policy_of
from jobacct.collector.step.poller import Poller
from jobacct.collector.step.registration import UNREACHABLE, Registration
from jobacct.collector.step.schedule import IdleWatch, Timer
from jobacct.collector.step.step_cgroups import StepCgroups
from jobacct.collector.step.tasks import FoundTask, Spawn, Tasks

_AFTER_A_FAULT_S = 0.5
_HISTORY_PATIENCE_S = 0.05  # its folder may be a home on NFS, and the thread that writes there enforces the limits

# Only so that a forked child can close its copies of their descriptors.
_open: "weakref.WeakSet[RunningStep]" = weakref.WeakSet()


def _after_fork() -> None:
    for step in list(_open):
        step.close_after_fork()


os.register_at_fork(after_in_child=_after_fork)


class Ending(NamedTuple):
    record: StepRecord
    not_stored: str | None  # why the history lacks it


class StepEndedError(JobacctError):
    def __init__(self) -> None:
        super().__init__("this step has ended", "make a new Gather for another")


class RunningStep:
    """Opens and closes all that a step holds, in an order that survives a failure, or a kill, at any point."""

    def __init__(self, plan: Plan) -> None:
        self.ending: Ending | None = None
        self.latest: StepRecord | None = None  # as of the last `read` or `sample`
        self._plan, self._lock = plan, threading.RLock()
        self._poller: Poller | None = None
        self._timer = Timer()
        self._on_oom: Callable[[Oom], object] | None = None
        self._finishing = self._held_by_root = False
        self._depth, self._cost_s, self._entered_s = 0, 0.0, 0.0
        with self._locked(), contextlib.ExitStack() as undo:
            self._writer = self._open_writer()
            self._registration = registration = Registration(plan, self._serve)
            undo.callback(registration.release)
            self._cgroups = cgroups = StepCgroups.open(plan, registration.step_id, registration.write_down)
            undo.callback(cgroups.close)
            undo.callback(cgroups.remove)
            self._idle = IdleWatch(cgroups.cgroup if plan.ticked else None)
            undo.callback(self._idle.close)
            # For a step that is `ticked`. They take no lock, and read one small file.
            self.needs_turn, self.has_run_since_reading = self._idle.needs_turn, self._idle.has_run_since_reading
            observers = [*plan.observers, *filter(None, [self._writer])]
            self._step = Measurement(plan._replace(observers=observers), registration.step_id, cgroups, self._cost)
            undo.callback(self._step.close)
            self._enforcer = Enforcer(self._step, registration.write_down)
            self._tasks = Tasks(self._step, registration.write_down)
            if registration.problem:
                self._step.note(registration.problem)
            self.start_polling()
            undo.pop_all()
        _open.add(self)

    def _open_writer(self) -> HistoryWriter | None:
        plan = self._plan
        if not (plan.published and plan.settings.history):
            return None
        patience_s = None if plan.ticked else _HISTORY_PATIENCE_S
        return HistoryWriter(policy_of(plan.settings), plan.sender, plan.earlier is not None, patience_s)

    # The lock

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Also counts the CPU time spent inside as the collector's."""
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
    def _changing(self) -> Iterator[None]:
        """Afterwards the poll thread looks at what has changed."""
        with self._locked():
            if self._finishing:
                raise StepEndedError
            try:
                yield
            finally:
                self._sync_listening()
                if self._poller:
                    self._poller.wake()

    def _cost(self) -> float:
        return time.process_time() if self._plan.owns_process else self._cost_s + time.thread_time() - self._entered_s

    # The start, and tasks

    @property
    def id(self) -> str:
        return self._step.id

    @property
    def container(self) -> Container:
        return self._step.container

    @property
    def elapsed_s(self) -> float:
        return self._step.elapsed_s()

    @contextlib.contextmanager
    def _beginning(self, start_unix_s: float | None = None) -> Iterator[None]:
        """The first tasks are placed inside this, so that the first checkpoint names them."""
        step = self._step
        with self._changing():
            first = not step.begun
            try:
                if first:
                    step.begin(start_unix_s)
                    self._registration.begin(step.node, step.start_unix_s)
                yield
            finally:
                if first:
                    self.latest = step.announce()

    def begin(
        self, found: Iterable[FoundTask] = (), start_unix_s: float | None = None, limits: Limits | None = None
    ) -> None:
        """Start the clock, if it stands, with those of these tasks of a borrowed cgroup that are new.

        `start_unix_s` is for a step that began before we did, and `limits` are what somebody else enforces there.
        """
        with self._changing():
            self._step.limits = limits or self._step.limits
            self._tasks.add_found(found, self._beginning(start_unix_s))

    def add_task(self, pid: int, rank: int, node_id: int, with_offspring: bool = False) -> None:
        with self._changing():
            self._tasks.add(pid, rank, node_id, with_offspring, self._beginning())

    def start_tasks(self, ranks: Iterable[int], node_id: int, spawn: Spawn) -> None:
        """As our own children, which `spawn` holds before exec until this has returned."""
        with self._changing():
            self._tasks.start(ranks, node_id, spawn, self._beginning())

    def children(self) -> list[int]:
        with self._locked():
            return list(self._cgroups.children)

    def reap(self, pid: int) -> resource.struct_rusage | None:
        """Never waits, since limits need the lock. A child that has yet to exit stays among the `children`."""
        with self._locked():
            return self._tasks.reap(pid)

    def usages(self, pid: int | None = None) -> list[Usage]:
        """A fresh reading of one task, or by rank of all that have not been removed."""
        with self._locked():
            if tasks := self._tasks.by_rank(pid):
                self._read()
            return [self._step.usage(task) for task in tasks]

    def remove_task(self, pid: int, exit: Exit | None) -> Usage | None:
        with self._locked():
            return self._tasks.remove(pid, exit, self._read, may_retire=not self._finishing)

    def note(self, text: str, gap: bool = False) -> None:
        """With `gap`, the tracker has missed a part of the step."""
        with self._locked():
            self._step.note_gap(text) if gap else self._step.note(text)

    def write_down(self, **facts: object) -> None:
        """For whoever takes over if this collector dies."""
        self._registration.write_down(**facts)

    # Readings

    def read(self) -> StepRecord:
        """A fresh reading, which does not join the series. After `finish`, the final record."""
        with self._locked():
            self._read()
            self.latest = self.ending.record if self.ending else self._step.record()
            return self.latest

    def figures(self, pids: Sequence[int], afresh: bool = False) -> tuple[Figures, list[Figures]]:
        """The step's and these tasks', as last read. With `afresh`, these tasks are read first, and nothing else is."""
        with self._locked():
            found = [self._tasks.by_rank(pid) for pid in pids]
            if afresh:
                with contextlib.suppress(StepEndedError), self._changing():
                    self._step.read_tasks([task for tasks in found for task in tasks])
            return self._step.account.figures, [tasks[0].figures if tasks else {} for tasks in found]

    def _read(self) -> None:
        with contextlib.suppress(StepEndedError), self._changing():
            self._idle.before_reading()
            self._step.read()

    def sample(self) -> None:
        with contextlib.suppress(StepEndedError), self._changing():
            self._end_idle_stretch()
            self._idle.before_reading()
            self.latest = self._step.sample()
            self._idle.sampled(self.latest, bool(self._step.table.waiting), bool(self._writer and self._writer.behind))

    def _end_idle_stretch(self) -> None:
        if still := self._idle.end_stretch(self._step.elapsed_s(), self._step.suspended_s()):
            self._step.observers.tell(lambda observer: observer.sampled(still))

    def checkpoint(self) -> None:
        """Write the last sample to the history, which passes over those that come close together."""
        with self._locked():
            if self._writer and not self._finishing:
                self._writer.checkpoint()

    def take_turn(self) -> None:
        """At a tick for which `needs_turn` was true."""
        self.checkpoint() if self._idle.is_resting() else self.sample()

    # The poll thread

    def set_interval(self, interval_s: float) -> None:
        """Between the samples that the poll thread takes. With 0 it takes none."""
        with contextlib.suppress(StepEndedError), self._changing():
            self._timer = Timer(interval_s)

    def start_polling(self) -> None:
        with self._changing():
            self._poller = self._poller or Poller(self._turn)

    def stop_polling(self) -> None:
        with self._locked():
            poller, self._poller = self._poller, None
            self._sync_listening()
        if poller:
            poller.stop()

    def _sync_listening(self) -> None:
        """Only while somebody will answer, or `stat` would wait for this step."""
        try:
            if server := self._registration.server:
                server.listen() if self._poller and self._step.begun else server.close()
        except OSError as error:
            self._step.note(UNREACHABLE.format(error))

    def _turn(self, ready: Collection[int]) -> tuple[Sequence[int], float | None]:
        step, server = self._step, self._registration.server

        def answer() -> None:
            if server and server.fileno() in ready:
                server.accept()

        def drain() -> float | None:
            return 0.0 if step.drain() else step.tracker.next_drain_s

        def sample() -> float | None:
            if not self._timer.is_due(now_s(), step.suspended):
                return self._timer.next_s
            self.latest = step.sample()
            return 0.0  # the reading may have taken in an alarm or an OOM kill, which will wake nobody now

        with self._locked():
            if self._finishing or not step.begun:
                return (), None
            fds = [fd for fd in (step.tracker.fileno(), server.fileno() if server else None) if fd is not None]
            deadlines = []
            for work in (answer, drain, lambda: self._enforcer.check(now_s()), sample):
                try:
                    deadlines.append(work())
                except Exception as error:  # the job goes on, and so does the rest of the work
                    step.note(f"the collector met a fault: {describe_fault(error)}", incomplete=True)
                    deadlines.append(now_s() + _AFTER_A_FAULT_S)
                    fds = []
        self._deliver_news()
        return fds, min((deadline for deadline in deadlines if deadline is not None), default=None)

    def _deliver_news(self) -> None:
        """Outside the lock, so that the launcher's callback may take its own locks and call us back."""
        while news := self._enforcer.memory.news:
            oom = news.pop(0)
            try:
                if self._on_oom:
                    self._on_oom(oom)
            except Exception as error:
                self._step.note(f"the memory limit's callback failed: {describe_fault(error)}")

    # Steering

    def set_memory_limit(
        self, mem: int | None, vsize_factor: float | None, on_oom: Callable[[Oom], object] | None
    ) -> None:
        with self._changing():
            self.start_polling()
            self._on_oom = on_oom
            self._enforcer.set_memory(mem, self._plan.settings.swap, vsize_factor)

    def signal(self, number: int, to_offspring: bool, skip_group: int | None = None) -> None:
        """Pass on a signal, except to the process group that has had it already."""
        with self._changing():
            if to_offspring and skip_group is None:
                self._cgroups.signal(number)
            else:
                self._cgroups.signal_children(number, skip_group)
            if number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # or a frozen job would never see it
                self._step.set_suspended(False)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """For as long as the collector itself is stopped, and so enforces nothing."""
        with self._changing():
            was_suspended = self._step.suspended
            self._step.set_suspended(True)
            yield
            self._step.set_suspended(was_suspended)

    def follow_freezer(self) -> None:
        """Stop or start the clock if the owner of a borrowed cgroup has frozen or thawed it."""
        with self._changing():
            if (frozen := self._cgroups.frozen()) != self._step.suspended:
                self._end_idle_stretch()
                self._step.mark_suspended(frozen)
                self.sample()

    def _serve(self, request: str, uid: int) -> Answer:
        with self._changing():
            if request == "cancel":
                self._enforcer.end_step("CANCELLED", f"cancelled by uid {uid}", now_s())
            elif request != "stat":
                if self._step.suspended and self._held_by_root and uid:
                    raise JobacctError("root suspended it, so only root can resume it")
                self._held_by_root = request == "suspend" and not uid
                self._step.set_suspended(request == "suspend")
                return Answer(self._step.sample())
            return Answer(self.read(), self._cgroups.pids() if request == "stat" else ())

    # The end

    def stop(self) -> None:
        """Stop the clock and kill the tasks, for a caller who must reap them before `finish`."""
        with self._changing():
            self._step.stop()

    def finish(
        self, exits: Exits | None = None, counters: Figures | None = None, on_stored: Callable[[], object] | None = None
    ) -> Ending:
        """Kill what is left, conclude, store, and clear up. Follow it with `hand_over`. A second call changes nothing.

        `exits` and `counters` are what the caller knows beyond our own readings. `on_stored` is called as soon as the
        record is safe, ahead of the slower work.
        """
        self.stop_polling()
        with self._locked():
            if self.ending:
                return self.ending
            if self._finishing:
                raise StepEndedError
            self._finishing, writer = True, self._writer
            _open.discard(self)
            try:
                record = self._conclude(exits or Exits(), counters)
                not_stored = writer.fault if writer else None
                self.ending = Ending(record, not_stored)
                if on_stored and not not_stored:
                    on_stored()
            finally:
                self._step.observers.close()
                self._step.close()
                if self._cgroups.remove() and not (writer and writer.left_running):
                    self._registration.release()
                self._close_files()
        self.stop_polling()  # another thread may have started one meanwhile
        self._deliver_news()
        if self._registration.server:
            self._registration.server.finish_replies()
        return self.ending

    def hand_over(self) -> list[str]:
        """Move the stored record to the database and copy it to the spool folder. It may wait. Returns warnings."""
        return self._writer.hand_over() if self._writer else []

    def _conclude(self, exits: Exits, counters: Figures | None) -> StepRecord:
        step, cgroup_had_gone = self._step, self._step.account.vanished
        ago_s = max(time.time() - exits.end_unix_s, 0) if exits.end_unix_s else 0
        stages = [self._end_idle_stretch, lambda: step.stop(ago_s), step.read_last]
        stages += [self._enforcer.memory.notice_kernel_kills, step.table.finish]
        for stage in stages + [step.make_up_for_cgroup] * (cgroup_had_gone and counters is None):
            try:
                stage()
            except Exception as error:
                step.note(f"the last reading failed: {describe_fault(error)}", incomplete=True)
        end_unix_s = step.start_unix_s and round(step.start_unix_s + step.elapsed_s() + step.suspended_s(), 6)
        exits = exits._replace(end_unix_s=end_unix_s, verdict=exits.verdict or step.verdict)
        record, known = conclude(step.record(), counters or {}, exits), len(step.notes)
        if step.begun:
            step.observers.tell(lambda observer: observer.finished(record))
        record.quality.notes += step.notes[known:]
        return record

    def close_after_fork(self) -> None:
        """In a forked child: close our copies, which would keep the hooks attached and the lock file locked."""
        _open.discard(self)
        if self._poller:
            self._poller.close_after_fork()
        self._step.tracker.close(forked=True)
        self._close_files()

    def _close_files(self) -> None:
        for part in (self._idle, self._cgroups, self._registration):
            part.close()
