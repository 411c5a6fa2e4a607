"""`RunningStep`: the one owner of a step, from its lock file to its stored record. Any thread may drive it."""

import contextlib
import math
import os
import resource
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from jobacct.cgroup import placement
from jobacct.cgroup.group import Cgroup
from jobacct.collector.config import Settings
from jobacct.collector.config.load import to_written
from jobacct.collector.core.ending import Exits, conclude
from jobacct.collector.core.errors import JobacctError, describe_fault
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Container, Exit, Limits, Oom, State, StepRecord, Usage
from jobacct.collector.history.journal import policy_of
from jobacct.collector.history.writer import HistoryWriter
from jobacct.collector.host.clock import now_s
from jobacct.collector.step.account import Task
from jobacct.collector.step.control_server import Answer
from jobacct.collector.step.cost_lock import CostLock
from jobacct.collector.step.duties import Duties
from jobacct.collector.step.enforcer import Enforcer
from jobacct.collector.step.measurement import Measurement
from jobacct.collector.step.outcome import ENDING_SIGNALS, Outcome
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.poller import Poller
from jobacct.collector.step.registration import UNREACHABLE, Registration
from jobacct.collector.step.schedule import IdleWatch, Timer
from jobacct.collector.step.step_cgroups import StepCgroups
from jobacct.collector.step.tasks import Arrival, FoundTask, Spawn, Tasks

_HISTORY_PATIENCE_S = 0.05  # its folder may be a home on NFS, and the thread that writes there enforces the limits

# Only so that a forked child can close its copies of their descriptors.
_open: "weakref.WeakSet[RunningStep]" = weakref.WeakSet()


def _after_fork() -> None:
    for step in list(_open):
        step.close_after_fork()


os.register_at_fork(after_in_child=_after_fork)


class StepEndedError(JobacctError):
    def __init__(self) -> None:
        super().__init__("this step has ended", "make a new Gather for another")


class RunningStep:
    """Opens and closes all that a step holds, in an order that survives a failure, or a kill, at any point."""

    def __init__(self, plan: Plan) -> None:
        self.outcome: Outcome | None = None
        self.latest: StepRecord | None = None  # as of the last `read` or `sample`
        self._plan, self._lock = plan, CostLock()
        self._poller: Poller | None = None
        self.admit: Callable[[str, int], None] = lambda *_: None  # sees each request on the control socket first
        self.on_oom: Callable[[Oom], object] | None = None
        self._finishing = self._announced = self._owes_close = False
        self._held_by_root = bool(plan.lock and plan.lock.facts().get("held_by_root"))
        with self._lock, contextlib.ExitStack() as undo:
            self._writer = self._open_writer()
            self._registration = registration = Registration(plan, self._serve)
            undo.callback(registration.close if plan.lock else registration.release)
            self._cgroups = cgroups = StepCgroups.open(plan, registration.step_id, registration.write_down)
            undo.callback(cgroups.close)
            if not plan.lock:
                undo.callback(cgroups.remove)
            self._idle = IdleWatch(cgroups.cgroup if plan.ticked else None)
            undo.callback(self._idle.close)
            # For a step that is `ticked`. They take no lock, and read one small file.
            self.needs_turn, self.has_run_since_reading = self._idle.needs_turn, self._idle.has_run_since_reading
            plan = plan._replace(observers=[*plan.observers, *filter(None, [self._writer])])
            self._step = Measurement(plan, registration.step_id, cgroups, self._cost, registration.write_down)
            undo.callback(self._step.close)
            if plan.ticked and self._step.gpus:
                self._idle.gpu_stamp = self._step.gpus.stamp
            self._enforcer = Enforcer(self._step, registration.write_down)
            self._tasks = Tasks(self._step, registration.write_down, self._task_ended)
            self._duties = Duties(
                self._step, self._enforcer, self._tasks, self._idle, lambda last: setattr(self, "latest", last)
            )
            if plan.served:
                self.write_down(identity=plan.identity, served=True)
            elif not plan.ticked:
                self.write_down(command=plan.command, identity=plan.identity, settings=to_written(self.settings))
            if registration.problem:
                self._step.note(registration.problem)
            self.start_polling()
            undo.pop_all()
        _open.add(self)

    def _open_writer(self) -> HistoryWriter | None:
        plan = self._plan
        if not (plan.published and plan.settings.history):
            return None
        patience_s = None if plan.ticked or plan.served else _HISTORY_PATIENCE_S
        return HistoryWriter(policy_of(plan.settings), plan.sender, plan.earlier is not None, patience_s)

    # The lock

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Afterwards the poll thread looks at what has changed."""
        with self._lock:
            if self._finishing:
                raise StepEndedError
            try:
                yield
            finally:
                self._sync_listening()
                if self._poller:
                    self._poller.wake()

    def _cost(self) -> float:
        return time.process_time() if self._plan.owns_process else self._lock.cost_s()

    # The start, and tasks

    @property
    def id(self) -> str:
        return self._step.id

    @property
    def container(self) -> Container:
        return self._step.container

    @property
    def settings(self) -> Settings:
        return self._step.plan.settings

    @property
    def node(self) -> str:
        return self._step.node

    @property
    def tracker(self) -> str:
        return self._step.tracker.name

    @property
    def start_unix_s(self) -> float | None:
        return self._step.start_unix_s

    @property
    def suspended(self) -> bool:
        return self._step.suspended

    @property
    def elapsed_s(self) -> float:
        return self._step.elapsed_s()

    @contextlib.contextmanager
    def _beginning(self, start_unix_s: float | None = None) -> Iterator[None]:
        """The first tasks are placed inside this, so that the first checkpoint names them."""
        step = self._step
        with self._changing():
            if not step.begun:
                step.begin(start_unix_s)
                self._registration.begin(step.node, step.start_unix_s)
            yield
            if not self._announced:
                self._announced = True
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

    def require_room(self, arrival: Arrival) -> None:
        """For a new task. It would miss the step's ending, and one that is held could not get as far as its exec."""
        if self._step.verdict:
            raise JobacctError(f"this step is being ended ({self._step.reason})", "start a new one")
        if self._step.suspended and arrival == "held":
            raise JobacctError("this step is suspended", "resume it first")

    def add_task(self, pid: int, rank: int, node_id: int, arrival: Arrival = "added", mark: str | None = None) -> None:
        with self._changing():
            self.require_room(arrival)
            self._tasks.add(pid, rank, node_id, arrival, mark, self._beginning())

    def add_held(self, tasks: Sequence[FoundTask], check: Callable[[], None]) -> None:
        """To a served step. If this raises, the step must be closed by `detach`, with no further reading."""
        with self._changing():
            try:
                self._tasks.add_held(tasks, check, self._beginning())
            except BaseException:
                self._finishing = True
                raise

    def start_tasks(self, ranks: Iterable[int], node_id: int, spawn: Spawn) -> None:
        """As our own children, which `spawn` holds before exec until this has returned."""
        with self._changing():
            self._tasks.start(ranks, node_id, spawn, self._beginning())

    def open_leaf(self) -> Cgroup | None:
        """A cgroup that is below our own as the tasks' are, if they have any."""
        return placement.open_leaf(self._cgroups.own.path) if self._cgroups.own else None

    def has_running_tasks(self) -> bool:
        with self._lock:
            return self._tasks.any_running()

    def reap(self, pid: int) -> resource.struct_rusage | None:
        """A child that has exited. It never waits, since limits need the lock."""
        with self._changing():
            return self._tasks.reap(pid)

    def reap_orphan(self, pid: int) -> None:
        """A zombie of the step's that this process has inherited."""
        with self._lock:
            self._step.tracker.reap_orphan(pid)

    def note_exit(self, pid: int, exit: Exit) -> None:
        with self._changing():
            self._tasks.note_exit(pid, exit)

    def _task_ended(self, task: Task) -> None:
        ends_the_step = self.settings.kill_on_bad_exit and task.scope.exit.failed and self._cgroups.steerable
        if ends_the_step and self._tasks.any_running():
            self._enforcer.task_failed(task.rank, task.scope.exit, now_s())

    def usages(self, pid: int | None = None) -> list[Usage]:
        """A fresh reading of one task, or by rank of all that have not been removed."""
        with self._lock:
            if not (tasks := self._tasks.by_rank(pid)):
                return []
            self._read()
            return self._tasks.usages(tasks, self._step.node_joules(), self._tasks.by_rank(None)[0])

    def remove_task(self, pid: int, exit: Exit | None) -> Usage | None:
        with self._lock:
            return self._tasks.remove(pid, exit, self._read, may_retire=not self._finishing)

    def charge(self, cpu_s: float) -> None:
        """Count what a served step's launcher has spent as the collector's."""
        with self._lock:
            self._lock.charge(cpu_s)

    def note(self, text: str, gap: bool = False) -> None:
        """With `gap`, the tracker has missed a part of the step."""
        with self._lock:
            self._step.note_gap(text) if gap else self._step.note(text)

    def write_down(self, **facts: object) -> None:
        """For whoever takes over if this collector dies."""
        self._registration.write_down(**facts)

    # Readings

    def read(self) -> StepRecord:
        """A fresh reading, which does not join the series. After `finish`, the final record."""
        with self._lock:
            self._read()
            self.latest = self.outcome.record if self.outcome else self._step.record()
            return self.latest

    def figures(self, pids: Sequence[int], afresh: bool = False) -> tuple[Figures, list[Figures]]:
        """The step's and these tasks', as last read. With `afresh`, these tasks are read first, and nothing else is."""
        with self._lock:
            found = [self._tasks.by_rank(pid) for pid in pids]
            if afresh:
                with contextlib.suppress(StepEndedError), self._changing():
                    self._step.read_tasks([task for tasks in found for task in tasks])
            from jobacct.collector.step.gpu_figures import figures_with_gpus  # no launch needs it

            whole, *figures = figures_with_gpus(self._step, [tasks[0] if tasks else None for tasks in found])
            return whole, figures

    def _read(self) -> None:
        with contextlib.suppress(StepEndedError), self._changing():
            self._idle.before_reading()
            self._step.read()

    def sample(self) -> None:
        with contextlib.suppress(StepEndedError), self._changing():
            self._duties.end_idle_stretch()
            self._idle.before_reading()
            self.latest = self._step.sample()
            self._idle.sampled(self.latest, bool(self._step.table.waiting), bool(self._writer and self._writer.behind))

    def checkpoint(self) -> None:
        """Write the last sample to the history, which passes over those that come close together."""
        with self._lock:
            if self._writer and not self._finishing:
                self._writer.checkpoint()

    def take_turn(self) -> None:
        """At a tick for which `needs_turn` was true."""
        self.checkpoint() if self._idle.is_resting() else self.sample()

    # The poll thread

    def set_interval(self, interval_s: float) -> None:
        """Between the samples that the poll thread takes. With 0 it takes none."""
        with contextlib.suppress(StepEndedError), self._changing():
            self._duties.timer = Timer(interval_s)

    def start_polling(self) -> None:
        with self._changing():
            self._poller = self._poller or Poller(self._turn)

    def stop_polling(self) -> None:
        with self._lock:
            poller, self._poller = self._poller, None
            self._sync_listening()
        if poller:
            poller.stop()

    def _sync_listening(self) -> None:
        """Only while somebody will answer, or `stat` would wait for this step."""
        try:
            if server := self._registration.server:
                server.listen() if self._poller and self._announced else server.close()
        except OSError as error:
            self._step.note(UNREACHABLE.format(error))

    def _turn(self, ready: Collection[int]) -> tuple[Sequence[int], float | None]:
        with self._lock:
            if self._finishing or not self._announced:
                return (), None
            awaited = self._duties.take_turn(ready, self._registration.server)
        self._deliver_news()
        return awaited

    def _deliver_news(self) -> None:
        """Outside the lock, so that the launcher's callback may take its own locks and call us back."""
        while news := self._enforcer.memory.news:
            oom = news.pop(0)
            try:
                if self.on_oom:
                    self.on_oom(oom)
            except Exception as error:
                self._step.note(f"the memory limit's callback failed: {describe_fault(error)}")

    # Steering

    def change_limits(self, flags: Mapping[str, object]) -> None:
        with self._changing():
            self.start_polling()
            self._enforcer.change_limits(flags)
            self.write_down(settings=to_written(self.settings))

    def signal(self, number: int, to_offspring: bool = True) -> None:
        with self._changing():
            self._cgroups.require_steerable()
            self._cgroups.signal(number, None if to_offspring else self._tasks.running())
            if number in ENDING_SIGNALS:
                self.asked_to_end(number)
                self._cgroups.wake()

    def asked_to_end(self, number: int, group: int | None = None) -> None:
        """The job, or one process `group` of it, has been sent one of the ENDING_SIGNALS, and may be clearing up."""
        with self._changing():
            self._enforcer.leftovers.asked_to_end(number, now_s(), group)
            self._step.set_suspended(False)  # or a frozen job would never see it

    def cancel(self, reason: str) -> None:
        with self._changing():
            self._enforcer.end_step("CANCELLED", reason, now_s())

    def uphold(self, verdict: State, reason: str) -> None:
        """A previous collector's."""
        with self._changing():
            self._enforcer.take_verdict(verdict, reason, now_s())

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
                self._duties.end_idle_stretch()
                self._step.mark_suspended(frozen)
                self.sample()

    def _serve(self, request: str, uid: int) -> Answer:
        self.admit(request, uid)
        return self.steer(request, uid)

    def steer(self, request: str, uid: int) -> Answer:
        """One of the control socket's requests, from this user."""
        with self._changing():
            if request == "cancel":
                self.cancel(f"cancelled by uid {uid}")
            elif request != "stat":
                if self._step.suspended and self._held_by_root and uid:
                    raise JobacctError("root suspended it, so only root can resume it")
                if self._held_by_root != (by_root := request == "suspend" and not uid):
                    self._held_by_root = by_root
                    self.write_down(held_by_root=by_root)
                self._step.set_suspended(request == "suspend")
                return Answer(self._step.sample())
            return Answer(self.read(), self._cgroups.pids() if request == "stat" else ())

    # The end

    def wind_down(self, patience_s: float = math.inf) -> bool:
        """Give what still runs the time that it is due. False if patience ran out first, and it is due more."""
        deadline = now_s() + patience_s
        with contextlib.suppress(StepEndedError):
            if self._cgroups.steerable and self.has_running_tasks():
                self.cancel("its launcher ended it while tasks still ran")
            while True:
                with self._changing():
                    pause_s = self._enforcer.leftovers.look(now_s())
                if pause_s is None:
                    break
                if now_s() >= deadline:
                    return False
                time.sleep(pause_s)
        return True

    def stop(self) -> None:
        """Stop the clock and kill the tasks, for a caller who must reap them before `finish`."""
        with self._changing():
            self._stop_clock(None)

    def _stop_clock(self, end_unix_s: float | None) -> None:
        """Our wait for leftovers that did nothing is no part of the step, unless a sample has said so already."""
        idle_s = min(self._enforcer.leftovers.idle_at_end_s(now_s()), self._step.since_sample_s())
        self._step.stop(max(time.time() - end_unix_s, 0) if end_unix_s else idle_s)

    def detach(self) -> None:
        """Leave the step running, as a kill would, for `resume` to take up."""
        self.stop_polling()
        with self._lock:
            if self._announced and not self._finishing:
                self.sample()
                self.checkpoint()
                if self._plan.served:
                    self._tasks.write_down_members()
                self.write_down(detached=None if self._plan.served else time.time())
            if self not in _open:
                return
            self._finishing = True
            _open.discard(self)
            self._step.observers.close()
            self._step.close()
            if not self._announced and self._cgroups.remove():
                self._registration.release()
            self._close_files()

    def finish(
        self, exits: Exits | None = None, counters: Figures | None = None, on_stored: Callable[[], object] | None = None
    ) -> Outcome:
        """Kill what is left, conclude, store, and clear up. Follow it with `hand_over`. A second call changes nothing.

        `exits` and `counters` are what the caller knows beyond our own readings. `on_stored` is called as soon as the
        record is safe, ahead of the slower work.
        """
        self.stop_polling()
        with self._lock:
            if self.outcome:
                return self.outcome
            if self._finishing:
                raise StepEndedError
            self._finishing, writer = True, self._writer
            _open.discard(self)
            try:
                record = self._conclude(exits or Exits(), counters)
                not_stored, killed = writer.fault if writer else None, self._step.killed_note()
                exit = record.exit
                self.outcome = Outcome(record.state, exit.code, exit.signal, lambda: record, not_stored, killed)
                if on_stored and not not_stored:
                    on_stored()
            finally:
                self._step.observers.close()
                self._owes_close = self._plan.served and self.outcome is not None
                if not self._owes_close:
                    self._step.close()
                if self._cgroups.remove() and not (writer and writer.left_running):
                    self._registration.release()
                self._close_files()
        self.stop_polling()  # another thread may have started one meanwhile
        self._deliver_news()
        if self._registration.server:
            self._registration.server.finish_replies()
        return self.outcome

    def hand_over(self) -> list[str]:
        """Move the stored record to the database and copy it to the spool folder. It may wait. Returns warnings."""
        if self._owes_close:  # that sits out an RCU grace period, which a served step's launcher need not
            self._owes_close = False
            self._step.close()
        return self._writer.hand_over() if self._writer else []

    def _conclude(self, exits: Exits, counters: Figures | None) -> StepRecord:
        step, cgroup_had_gone = self._step, self._step.account.vanished
        stages = [self._duties.end_idle_stretch, lambda: self._stop_clock(exits.end_unix_s), step.read_last]
        stages += [self._enforcer.memory.notice_kernel_kills, step.table.finish]
        for stage in stages + [step.make_up_for_cgroup] * (cgroup_had_gone and counters is None):
            try:
                stage()
            except Exception as error:
                step.note(f"the last reading failed: {describe_fault(error)}", incomplete=True)
        end_unix_s = step.start_unix_s and round(step.start_unix_s + step.elapsed_s() + step.suspended_s(), 6)
        exits = exits._replace(
            end_unix_s=end_unix_s, verdict=exits.verdict or step.verdict, exit=exits.exit or step.deciding_exit
        )
        record, known = conclude(step.record(), counters or {}, exits), len(step.notes)
        if self._announced:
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
