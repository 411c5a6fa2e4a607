"""One Slurm step, from its cgroup's appearance to its record."""

import contextlib
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jobacct.cgroup.group import Cgroup
from jobacct.cgroup.hierarchy import find_hierarchy
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Exit, StepRecord
from jobacct.collector.history.writer import HistoryWriter
from jobacct.collector.service import recovery as gaps
from jobacct.collector.service.discover import MOST_TASKS, discover, limits_of, task_folder
from jobacct.collector.service.lane import Lane
from jobacct.collector.service.messages import Call, Facts, Mailbox, Message
from jobacct.collector.service.readings import Readings
from jobacct.collector.service.slurm_cgroups import Site
from jobacct.collector.step.measurement import Step, Task
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.running import Supervisor
from jobacct.collector.trackers.base import Setup
from jobacct.collector.trackers.choice import open_tracker
from jobacct.collector.trackers.table import ProcessTable, Scope

_RING_BYTES = 256 << 10
_WITHOUT_PLUGIN = (
    "the SPANK plugin did not announce the step, so processes and peaks of its first {:.2f} s may be missing"
)
_LATE = "the tasks did not wait for the service, so processes and peaks of the first {:.2f} s may be missing"


def check_tracker(settings: Settings) -> None:
    """Try a forced one on our own cgroup, or the service would start and then fail at every step."""
    if settings.tracker != "auto" and (folder := find_hierarchy().folder_of()):
        with contextlib.closing(Cgroup(folder)) as cgroup:
            open_tracker(Setup(Scope(cgroup), ProcessTable(lambda _: None), settings, _RING_BYTES))[0].close()


@dataclass
class NodeJob:
    """A job on one node."""

    folder: str
    node: str
    facts: Facts | None = None  # of its first step
    steps: set[int] = field(default_factory=set)
    ended_joules: dict[int | None, float] = field(default_factory=dict)  # by cgroup id
    leads: bool = False  # this is the first node of one of its steps


class Context(NamedTuple):
    """What all steps share. The calls come from the steps' threads."""

    settings: Settings
    mailbox: Mailbox
    began: Callable[["SlurmStep"], None]
    ended: Callable[["SlurmStep"], None]
    faulted: Callable[[Exception, Site], None]


class _Receipt(Observer):
    """Answers the plugin once the history has the step's end, which the plugin would otherwise keep a copy of."""

    def __init__(self, call: Call, writer: Observer) -> None:
        self._call, self._writer = call, writer

    def finished(self, record: StepRecord) -> None:
        if not self._writer.fault:
            self._call.answer()


class SlurmStep:
    """Whatever can be slow runs in the step's lane."""

    def __init__(
        self, cgroup: Cgroup, site: Site, job: NodeJob, context: Context, legacy: gaps.PreviousRun | None
    ) -> None:
        """A step has a `legacy` if it is older than this service."""
        self.id, self.site, self.job = cgroup.id, site, job
        self.final: StepRecord | None = None  # once it is in the history
        self.missed = False  # it ended before it could be followed
        self._cgroup, self._context, self._legacy = cgroup, context, legacy
        self._appeared_unix_s = round(time.time(), 6)
        self._lane = Lane(self._faulted)
        self.readings = Readings(cgroup, self._lane, context.settings.freq.task)
        self._writer = Observer()
        self._announced = bool(legacy and legacy.announced)
        self._over = False

    @property
    def record(self) -> StepRecord | None:
        """As of the last reading."""
        return self.readings.record

    # What the service tells it

    def look(self) -> None:
        self._lane.submit(self._look)

    def hear(self, call: Call) -> None:
        self._announced = True

        def handle() -> None:
            with call.connection:  # with no answer, the plugin goes on at once, and at an end leaves its copy
                if not self._over:
                    self._start(call) if call.message.event == "start" else self._end(call)

        self._lane.submit(handle)

    def end(self) -> None:
        """Its cgroup has gone, or the plugin has left a copy of its end."""
        self._lane.submit(self._end)

    def settle(self, deadline: float) -> None:
        """Before the service exits: finish the work in hand, and leave a fresh checkpoint."""
        self._lane.finish(self.readings.save, max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        """On the service's thread, after `ended`."""
        self.readings.release()
        self._cgroup.close()

    def _faulted(self, error: Exception) -> None:
        if not self.record and not self._over:
            self._lane.again = self._look  # it may yet be followed
            with contextlib.suppress(OSError):
                if not self._cgroup.exists():  # it ended as we came
                    return
        self._context.faulted(error, self.site)

    # Beginning

    def _start(self, call: Call) -> None:
        facts = call.message.facts
        if not self._cgroup.populated() and self.site.step != "extern":
            return
        with (self.readings.supervisor or self._begin(facts, held=True)).opened() as session:
            step = session.step
            try:
                self._place(step, facts)
            finally:
                if not call.answer():
                    gaps.mark_gap(step, _LATE.format(step.elapsed_s()))
            step.sample()  # so that the checkpoint names the tasks

    def _look(self) -> None:
        self._lane.again = None
        if self._over:
            return
        is_extern, supervisor = self.site.step == "extern", self.readings.supervisor
        if supervisor:
            self._notice_freezer(supervisor)
            if self._announced:
                return
            if not self._cgroup.populated():  # Slurm will remove it in a moment
                self.readings.read() if is_extern else self._end()
                return
        claimed = self._legacy and self._legacy.facts
        known = claimed or self.job.facts
        facts, waiting = discover(self.site, self._cgroup, known.uid if known else None)
        if waiting or (not facts and not is_extern and self._cgroup.populated()):
            self._lane.again = self._look
        if not supervisor and self._legacy and self._take_up(claimed, facts):
            return
        if facts and (supervisor or not self._lane.has_other_than(self._look)):
            with (supervisor or self._begin(facts)).opened() as session:
                if not supervisor:
                    gaps.mark_gap(session.step, _WITHOUT_PLUGIN.format(session.step.elapsed_s()))
                self._place(session.step, facts)
                session.step.sample()

    def _notice_freezer(self, supervisor: Supervisor) -> None:
        with supervisor.opened() as session:
            if (frozen := self._cgroup.frozen()) != session.step.suspended:
                self.readings.close_idle_stretch(session.step)
                session.step.mark_suspended(frozen)
                self.readings.save()

    def _take_up(self, claimed: Facts | None, found: Facts | None) -> bool:
        """False if no earlier service knew the step. Its claim may have gone: an empty cgroup passes for ended."""
        if self._context.mailbox.read_left(self.id):  # it has ended, and what its cgroup counted since is not its own
            self._retire()
            return True
        if not (facts := claimed or found):
            return False
        earlier = gaps.stored_record(facts, self.site, self.id)
        if earlier and earlier.end_unix_s is not None:
            self._retire()
        elif earlier or claimed:
            facts = gaps.resumed_facts(facts, found, earlier)
            with self._begin(facts, held=True, earlier=earlier).opened() as session:
                self._place(session.step, facts)
                session.step.mark_suspended(self._cgroup.frozen())
                gaps.resume(session.step, earlier)
                session.step.sample()
        return bool(earlier or claimed)

    def _begin(self, facts: Facts, held: bool = False, earlier: StepRecord | None = None) -> Supervisor:
        site, settings = self.site, copy.copy(self._context.settings)
        writer = None
        if settings.history:  # a writer of our own, so that we know whether it succeeds
            self._writer = writer = HistoryWriter(settings.history_max_age_days, settings.history_max_bytes)
            settings.history = False
        known = self.job.facts or facts
        plan = Plan(
            settings,
            facts.job if facts.job.isdecimal() else known.job,
            site.step,
            facts.uid,
            facts.command(settings.store_argv),
            site.node,
            [self.readings, self._writer],
            instance=f"{gaps.INSTANCE}-{self.id}",
            keep_argv=settings.store_argv,
            start_unix_s=facts.start_unix_s,
            held=held,
            beside_meter=True,
            ring_bytes=_RING_BYTES,
        )
        supervisor = Supervisor(plan)
        supervisor.borrowed = site.path
        try:
            with supervisor.opened() as session:
                step = session.step
                if not step.cgroups.cgroup or step.cgroups.cgroup.id != self.id:
                    raise InputError("its cgroup was replaced by another")
                step.limits = limits_of((site.path, site.job_folder), facts)
                if earlier:  # no step starts a process in every microsecond
                    step.table.resume(round((time.time() - facts.start_unix_s) * 1e6), earlier.commands)
                if writer and earlier and earlier.state == "LOST":  # only now, with a claim, is it sure to get an end
                    writer.reopen(replace(earlier, state="RUNNING"))
                session.begin()
                session.write_down(announced=self._announced)
                self.readings.record = step.record()
        except BaseException:
            supervisor.close()
            raise
        self.readings.supervisor, self.job.facts = supervisor, known
        self.job.leads |= facts.node_id == 0 and site.step != "extern"
        self._context.began(self)
        return supervisor

    def _place(self, step: Step, facts: Facts) -> None:
        ranks, pids = {task.rank for task in step.tasks}, {task.scope.pid for task in step.tasks}
        new: list[tuple[Task, int]] = []
        for rank, pid, _ in facts.tasks:
            if rank not in ranks and pid not in pids and len(ranks) + len(new) < MOST_TASKS:
                cgroup = None
                with contextlib.suppress(FileNotFoundError):
                    cgroup = step.cgroups.open_task(folder) if (folder := task_folder(self.site, pid)) else None
                new.append((step.new_task(rank, facts.node_id, cgroup), pid))
                new[-1][0].gap = step.account.gap
        for task, pid in new:
            step.place(task, pid, fresh=False)

    # The end

    def _end(self, call: Call | None = None) -> None:
        if self._over:
            return
        try:
            if self.readings.supervisor:
                self._conclude(self.readings.supervisor, call)
            elif not call and not self._context.mailbox.read_left(self.id):
                self._miss()
        finally:
            self._retire()

    def _retire(self) -> None:
        self._over, self._lane.again = True, None
        self._context.ended(self)

    def _miss(self) -> None:
        if self._legacy and self._legacy.facts:  # the history has its checkpoint
            return
        known = self.job.facts
        facts = known and Facts(known.job, known.uid, self._appeared_unix_s)
        self.missed = not (facts and gaps.stored_record(facts, self.site, self.id))
        if facts and self.missed:
            self.final = gaps.record_unseen(facts, self.site, self.id, self._context.settings)

    def _conclude(self, supervisor: Supervisor, call: Call | None) -> None:
        self.readings.supervisor = None
        try:
            with supervisor.opened() as session:
                step, message = session.step, call.message if call else None
                self.readings.close_idle_stretch(step)
                step.read()  # a plugin that has stopped waiting lets Slurm remove the cgroup at any moment
                is_gone, left = not self._cgroup.exists(), self._context.mailbox.read_left(self.id)
                if is_gone:
                    gaps.make_up_for_cgroup(step, left[1] if left else None)
                elif left:
                    gaps.leave_out_overrun(step, left[1])
                self._take_exits(step, left[0] if left else message)
                if call:
                    step.observers.add(_Receipt(call, self._writer))
        finally:
            final = supervisor.close()
            self.final = None if self._writer.fault else final
        if self._writer.fault:
            raise UnavailableError(self._writer.fault)

    def _take_exits(self, step: Step, message: Message | None) -> None:
        if self.site.step == "extern":
            step.exit = Exit(0)
        if message:
            step.stop(ago_s=max(time.time() - message.sent_unix_s, 0))
            tasks = {task.rank: task for task in step.tasks}
            for rank, pid, exit in message.facts.tasks:
                task = tasks.get(rank) or gaps.add_ended_task(step, rank, message.facts.node_id, pid)
                task.scope.exit = exit or task.scope.exit
