"""One Slurm step, from its cgroup's appearance to its record."""

import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jobacct.cgroup.group import Cgroup
from jobacct.cgroup.hierarchy import find_hierarchy
from jobacct.collector.config import Settings
from jobacct.collector.core.ending import Exits, Unwatched
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.packets import Pair
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.jobs import known
from jobacct.collector.history.sender import Sender
from jobacct.collector.host.worker import Work, Worker
from jobacct.collector.service import recovery, replies
from jobacct.collector.service.discover import discover, limits_of, task_folder
from jobacct.collector.service.mailbox import Mailbox
from jobacct.collector.service.messages import Facts, Message, StepQuery
from jobacct.collector.service.slurm_cgroups import Site
from jobacct.collector.step.account import cgroup_figures
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.running import RunningStep
from jobacct.collector.step.tasks import FoundTask
from jobacct.collector.trackers.base import Setup
from jobacct.collector.trackers.choice import open_tracker
from jobacct.collector.trackers.table import ProcessTable, Scope

_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_PAUSE_AFTER_A_FAULT_S = 0.005, 2.0, 30.0
_TURN_S = 1.0
_PLUGIN_S = 2.0
_PREPARED_S = 60.0  # a launcher that was killed sends no start, and may leave its cgroup
_FIRST_SAMPLE_S = 1.0  # not at once, when it would compete with the launch
_RING_BYTES = 256 << 10
_WITHOUT_PLUGIN = (
    "the SPANK plugin did not announce the step, so processes and peaks of its first {:.2f} s may be missing"
)
_LATE = "the tasks did not wait for the service, so processes and peaks of the first {:.2f} s may be missing"


def check_tracker(settings: Settings) -> None:
    """Try a forced one on our own cgroup, or the service would start and then fail at every step."""
    if settings.tracker != "auto" and (folder := find_hierarchy().folder_of()):
        with contextlib.closing(Cgroup(folder)) as cgroup:
            step = Scope(cgroup)
            open_tracker(Setup(step, ProcessTable(step, lambda _: None), settings, _RING_BYTES))[0].close()


@dataclass
class NodeJob:
    """A job on one node."""

    folder: str
    node: str
    facts: Facts | None = None  # of its first step
    steps: "dict[int, SlurmStep]" = field(default_factory=dict)  # by cgroup id. Only the service's loop changes it
    ended_joules: dict[int | None, float] = field(default_factory=dict)  # by cgroup id
    stored_joules: dict[int | None, float] = field(default_factory=dict)  # the same, from before this service

    def joules(self) -> float | None:
        """The shares of all its steps so far, as last read."""
        records = {step.id: step.final or step.record for step in list(self.steps.values())}
        shares = {key: record.energy.joules for key, record in records.items() if record}
        return known(sum, (self.stored_joules | shares | self.ended_joules).values())  # type: ignore[no-any-return]


class Call(NamedTuple):
    """A message whose sender may still be waiting."""

    message: Message
    connection: socket.socket

    def answer(self) -> bool:
        return replies.answer(self.connection, [("cgroup_id", self.message.cgroup_id)])


class Context(NamedTuple):
    """What all steps share. The calls come from the steps' threads."""

    settings: Settings
    mailbox: Mailbox
    sender: Sender | None
    began: Callable[["SlurmStep"], None]
    ended: Callable[["SlurmStep"], None]
    store: Callable[[StepRecord], None]
    warn: Callable[[str], None]
    faulted: Callable[[Exception, Site], None]


class SlurmStep:
    """Whatever can be slow runs on the step's own worker, so a stuck step holds up no other."""

    def __init__(
        self, cgroup: Cgroup, site: Site, job: NodeJob, context: Context, previous: recovery.PreviousRun | None
    ) -> None:
        """A step has a `previous` run if it is older than this service."""
        self.id, self.site, self.job = cgroup.id, site, job
        self.final: StepRecord | None = None  # once it is in the history
        self.missed = False  # it ended before it could be followed
        self._cgroup, self._context, self._previous = cgroup, context, previous
        self._appeared_unix_s = round(time.time(), 6)
        self._worker, self._pause_s = Worker("step", self._faulted), _FIRST_PAUSE_S
        self._step: RunningStep | None = None
        self.expected: Facts | None = None  # what a `prepare` said
        self._prepared: RunningStep | None = None  # for a start that says the same
        self.announced = bool(previous and previous.announced)
        self._over = False

    @property
    def record(self) -> StepRecord | None:
        """As of the last reading."""
        return self._step.latest if self._step else None

    # What the service tells it

    def look(self, expect_plugin: bool = False) -> None:
        """Looking for the tasks while Slurm launches them would only slow it, if a plugin is about to name them."""
        self._worker.submit(self._look, _PLUGIN_S if expect_plugin and not self._step else 0)

    def hear(self, call: Call) -> None:
        self.announced |= call.message.event != "prepare"
        handler = {"prepare": self._prepare, "start": self._start, "end": self._end}[call.message.event]

        def handle() -> None:
            with call.connection:  # with no answer, the plugin goes on at once, and at an end leaves its copy
                if not self._over:
                    handler(call)

        self._worker.submit(handle)

    def ask(self, query: StepQuery, connection: socket.socket) -> None:
        def handle() -> None:
            with connection:
                if self._step and not self._over:
                    replies.answer(connection, self._reading(self._step, query))
                else:
                    replies.refuse(connection, "unknown-step", "the step's tasks are not running")

        self._worker.submit(handle)

    def _reading(self, step: RunningStep, query: StepQuery) -> list[Pair]:
        fields: list[Pair] = [("cgroup_id", self.id)]
        if not query.only_tasks:
            record = step.latest if step.figures(())[0] else None
            if not record or not query.max_age_s or step.elapsed_s - (record.elapsed_s or 0) > query.max_age_s:
                record = step.read()
                if self.site.step == "extern" and record.energy.source:  # it stands for the whole job
                    for other in set(self.job.steps.values()) - {self}:
                        other.refresh()
            fields += replies.energy_fields(record, self.job.joules())
        whole, tasks = step.figures(query.pids, afresh=query.only_tasks)
        fields += () if query.only_tasks else replies.usage_fields(whole)
        for pid, figures in zip(query.pids, tasks, strict=True):
            fields += ("task", pid), *replies.usage_fields(figures)
        return fields

    def tick(self, now: float) -> None:
        if self._step and self._step.needs_turn(now):
            self._take_turn(self._step.take_turn)

    def refresh(self) -> None:
        """Bring `record` up to date."""
        if self._step and self._step.has_run_since_reading():
            self._take_turn(self._step.read)

    def _take_turn(self, work: Work) -> None:
        """Wait for it, so that steps are read one by one, unless this one is busy or turns out to be slow."""
        was_busy = self._worker.busy
        self._worker.submit(work)
        self._worker.wait(0 if was_busy else _TURN_S)

    def end(self) -> None:
        """Its cgroup has gone, or the plugin has left a copy of its end."""
        self._worker.submit(self._end)

    def settle(self, deadline: float) -> None:
        """Before the service exits: finish the work in hand, and leave a fresh checkpoint."""
        self._worker.submit(self._save)
        self._worker.wait(max(deadline - time.monotonic(), 0))

    def _save(self) -> None:
        self._drop_prepared()
        if self._step:
            self._step.sample()
            self._step.checkpoint()

    def close(self) -> None:
        """On the service's thread, after `ended`."""
        self._cgroup.close()

    def _faulted(self, error: Exception) -> None:
        if not self._step and not self._over:  # it may yet be followed
            self._look_again(10, _LONGEST_PAUSE_AFTER_A_FAULT_S)
            with contextlib.suppress(OSError):
                if not self._cgroup.exists():  # it ended as we came
                    return
        self._context.faulted(error, self.site)

    def _look_again(self, growth: float = 1.3, longest_s: float = _LONGEST_PAUSE_S) -> None:
        self._pause_s = min(self._pause_s * growth, longest_s)
        self._worker.submit(self._look, self._pause_s)

    # Beginning

    def _prepare(self, call: Call) -> None:
        if not self._step and not self._prepared:
            self.expected = call.message.facts
            self._prepared = self._open(self.expected, held=True)
            self._worker.submit(self._drop_prepared, _PREPARED_S)
        call.answer()

    def _take_prepared(self) -> RunningStep | None:
        self._worker.cancel(self._drop_prepared)
        prepared, self._prepared = self._prepared, None
        return prepared

    def _drop_prepared(self) -> None:
        if prepared := self._take_prepared():
            prepared.finish()

    def _start(self, call: Call) -> None:
        if not self._cgroup.populated() and self.site.step != "extern":
            return
        step = self._follow(call.message.facts, held=True)
        if not call.answer():
            step.note(_LATE.format(step.elapsed_s), gap=True)
        self._worker.submit(self._sample, _FIRST_SAMPLE_S)

    def _sample(self) -> None:
        if self._step:
            self._step.sample()

    def _look(self) -> None:
        if self._over:
            return
        is_extern, step = self.site.step == "extern", self._step
        if step:
            step.follow_freezer()
            if self.announced:
                return
            if not self._cgroup.populated():  # Slurm will remove it in a moment
                step.read() if is_extern else self._end()
                return
        written_down = self._previous and self._previous.facts
        first = written_down or self.job.facts
        facts, waiting = discover(self.site, self._cgroup, first.uid if first else None)
        if step and facts:
            self._follow(facts).sample()
        taken = step or (self._previous and self._take_up(written_down, facts))
        if facts and not taken and not self._worker.waiting:  # what waits may be the plugin's word
            taken = step = self._follow(facts)
            step.note(_WITHOUT_PLUGIN.format(step.elapsed_s), gap=True)
            step.sample()
        more_to_find = not taken if facts else not is_extern and self._cgroup.populated()
        if (waiting or more_to_find) and not self._over:
            self._look_again()

    def _take_up(self, written_down: Facts | None, found: Facts | None) -> bool:
        """False if no earlier service knew the step. Its lock file may have gone: an empty cgroup passes for ended."""
        if self._context.mailbox.read_left(self.id):  # it has ended, and what its cgroup counted since is not its own
            self._retire()
            return True
        if not (facts := written_down or found):
            return False
        earlier = next(reversed(recovery.stored_runs(facts, self.site, self.id)), None)
        if earlier and earlier.end_unix_s is not None:
            self._retire()
        elif earlier or written_down:
            facts = recovery.resumed_facts(facts, found, earlier)
            if self.site.step == "extern":
                self.job.stored_joules = recovery.stored_joules(facts, self.site)
            self._follow(facts, held=True, earlier=earlier or recovery.bare_record(facts, self.site, self.id)).sample()
        return bool(earlier or written_down)

    def _follow(self, facts: Facts, held: bool = False, earlier: StepRecord | None = None) -> RunningStep:
        """With any of these tasks that are new."""
        tasks = (FoundTask(rank, facts.node_id, pid, task_folder(self.site, pid)) for rank, pid, _ in facts.tasks)
        if self._step:
            self._step.begin(tasks)
            return self._step
        if earlier or not (held and self.expected and self.expected.is_of_same_step(facts)):
            self._drop_prepared()
        step = self._take_prepared() or self._open(facts, held, earlier)
        step.write_down(announced=self.announced)
        self._step, self.job.facts = step, self.job.facts or facts
        step.begin(tasks, facts.start_unix_s, limits_of((self.site.path, self.site.job_folder), facts))
        self._context.began(self)
        return step

    def _open(self, facts: Facts, held: bool, earlier: StepRecord | None = None) -> RunningStep:
        site, settings, first = self.site, self._context.settings, self.job.facts or facts
        plan = Plan(
            settings,
            facts.job if facts.job.isdecimal() else first.job or site.job,
            site.step,
            facts.uid,
            facts.command(settings.store_argv),
            site.node,
            instance=f"{recovery.INSTANCE}-{self.id}",
            keep_argv=settings.store_argv,
            held=held,
            ticked=True,
            ring_bytes=_RING_BYTES,
            borrowed=site.path,
            job_folder=site.job_folder,
            spans_job=site.step in ("batch", "extern"),
            identity=facts.identity,
            gpus=facts.gpus,
            earlier=earlier,
            sender=self._context.sender,
        )
        step = RunningStep(plan)
        if step.container.id != self.id:
            step.finish()
            raise InputError("its cgroup was replaced by another")
        return step

    # The end

    def _end(self, call: Call | None = None) -> None:
        if self._over:
            return
        try:
            if self._step:
                self._finish(self._step, call)
            elif call and not call.message.launched:
                counters = cgroup_figures(self._cgroup, with_pressure=True)
                self._context.store(recovery.conclude_unlaunched(call.message, counters, self.site))
                call.answer()
            elif not call and not self._context.mailbox.read_left(self.id):
                self._miss()
        finally:
            self._retire()

    def _retire(self) -> None:
        self._over = True
        self._drop_prepared()
        self._worker.cancel(self._look)
        self._worker.cancel(self._sample)
        self._context.ended(self)

    def _miss(self) -> None:
        if self._previous and self._previous.facts:  # the history has its checkpoint
            return
        first = self.job.facts
        facts = self.expected or (first and Facts(first.job, first.uid, self._appeared_unix_s))
        self.missed = not (facts and recovery.stored_runs(facts, self.site, self.id))
        if facts and self.missed:
            why = Unwatched.NO_START if self.expected else Unwatched.TOO_SHORT
            self._context.store(recovery.conclude_unseen(facts, self.site, self.id, why))

    def _finish(self, step: RunningStep, call: Call | None) -> None:
        """The plugin is answered only once the history has the end, since until then it would keep a copy."""
        message, counters = call.message if call else None, None
        try:
            if step.has_run_since_reading():  # once the plugin stops waiting, Slurm may remove the cgroup at any moment
                step.read()
            message, counters = self._context.mailbox.read_left(self.id) or (message, None)
        finally:
            exits = message.exits() if message else Exits()
            ending = step.finish(exits._replace(exit=self.site.exit), counters, call.answer if call else None)
        for warning in step.hand_over():
            self._context.warn(warning)
        if ending.not_stored:
            raise UnavailableError(ending.not_stored)
        self.final = ending.record
