"""A job as the history shows it: its steps, each over all its nodes, with what Slurm says of them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from jobacct.collector.core import joined
from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.identity import SLURMS_OWN_STEPS, enclosing_step, is_scheduled, shared_identity
from jobacct.collector.core.joined import Gap
from jobacct.collector.core.merge import merge_records
from jobacct.collector.core.record import LIVE_STATES, ListedStep, Request, StepRecord
from jobacct.collector.history.database import Selection
from jobacct.collector.history.places import Place


class Stored(NamedTuple):
    """What one collector kept of a step on one node, or of a job's allocation."""

    record: StepRecord
    place: Place
    name: str

    @property
    def author(self) -> int:
        """Whose word it is. What the service measured at a user's request is theirs, although root keeps it."""
        return self.place.uid if self.record.unverified else self.place.keeper


def ran_within(records: list[StepRecord], window: Selection) -> bool:
    """Whether the time from the first start to the last end meets the window."""
    end = max(time.time() if record.state in LIVE_STATES else end_of(record) for record in records)
    return end >= (window.since or 0) and (window.until is None or min(map(start_of, records)) <= window.until)


def known(fold: Callable[[list[Any]], Any], values: Iterable[Any]) -> Any:
    """`fold` of the values that are known, or None if none is."""
    present = [value for value in values if value is not None]
    return fold(present) if present else None


@dataclass
class JobStep:
    name: str
    parts: list[Stored] = field(default_factory=list)
    identity: StepRecord | None = None  # of a Slurm job
    listed: ListedStep | None = None

    @cached_property
    def record(self) -> StepRecord:
        """The step over all its nodes. Each task names its node."""
        records = [part.record for part in self.parts]
        records.sort(key=lambda record: min((task.task_id for task in record.tasks), default=0))
        measured = merge_records(records) if len(records) > 1 else next(iter(records), None)
        if self.identity:
            return joined.step_record(measured, self.identity, self.listed, self.gap)
        assert measured
        return measured

    @property
    def on_each_node(self) -> list[StepRecord]:
        if not self.identity or not self.parts:
            return [part.record for part in self.parts] or [self.record]
        return [joined.node_record(part.record, self.record) for part in self.parts]

    @cached_property
    def gap(self) -> Gap | None:
        return joined.gap_in(self.name, [part.record for part in self.parts], self.listed)


@dataclass
class Job:
    """One run of a job id. Without an allocation it has at least one step."""

    id: str
    steps: dict[str, JobStep] = field(default_factory=dict)  # those with a record, in order of their start
    allocation: Stored | None = None
    unrecorded: list[JobStep] = field(default_factory=list)  # those that only Slurm knows
    whole: bool = True  # False for one step of a job

    @property
    def parts(self) -> list[Stored]:
        return [part for step in self.steps.values() for part in step.parts]

    @property
    def stored(self) -> list[Stored]:
        return [self.allocation, *self.parts] if self.allocation else self.parts

    @property
    def place(self) -> Place:
        return (self.allocation or next(iter(self.steps.values())).parts[0]).place

    @cached_property
    def identity(self) -> StepRecord:
        """A record of which only the ids, the name and the keys that all steps share are of use."""
        records = [part.record for part in self.stored]
        if not self.scheduled:
            return records[0]
        name = next((record.name for record in records if record.step == "batch"), None)
        first = records[0]
        identity = StepRecord(job=self.id, user=first.user, uid=first.uid, name=name, **shared_identity(records))
        return joined.with_identity(identity, self.allocation.record) if self.allocation else identity

    @cached_property
    def scheduled(self) -> bool:
        """Whether it is Slurm's."""
        return any(is_scheduled(part.record) for part in self.stored)

    @cached_property
    def shared_request(self) -> Request | None:
        """What Slurm held for all the steps together, where they are commands that measured themselves inside it."""
        steps = [(enclosing_step(step.parts[0].record), step) for step in self.steps.values()]
        around = {name for name, _ in steps}
        if len(around) == 1 and None not in around:
            return steps[0][1].record.request
        script = next((step.record.request for name, step in steps if name == "batch"), None)
        return script if script and script.nodes == 1 else None  # otherwise it is only one node's share

    def join(self) -> None:
        """Tell the steps what is known of the job, once it has them all."""
        if not self.scheduled:
            return
        allocation = self.allocation and self.allocation.record.allocation
        listed = {step.step: step for step in allocation.steps} if allocation else {}
        for name, step in self.steps.items():
            step.identity, step.listed = self.identity, listed.pop(name, None)
        self.unrecorded = [JobStep(name, [], self.identity, step) for name, step in listed.items()]

    @cached_property
    def gaps(self) -> list[Gap]:
        return [step.gap for step in (*self.steps.values(), *self.unrecorded) if step.gap] if self.scheduled else []

    def only(self, step: str) -> "Job":
        return Job(self.id, {step: self.steps[step]}, whole=False)

    @cached_property
    def nodes(self) -> dict[str, StepRecord]:
        """The job on each of the nodes that have a record of it, over all its steps."""
        by_node = defaultdict(list)
        for part in self.parts:
            by_node[part.record.node].append(part.record)
        return {node: _within_allocation(records) for node, records in by_node.items()}

    @cached_property
    def total(self) -> StepRecord:
        """The whole job. It has no step id, and its tasks are those of its widest step."""
        if not self.whole:
            return replace(next(iter(self.steps.values())).record, step="")
        if not self.scheduled:
            return self._measured()
        measured = self._measured() if self.steps else StepRecord(job=self.id)
        allocation = self.allocation.record if self.allocation else None
        return joined.job_record(measured, self.identity, allocation, [p.record for p in self.parts], self.gaps)

    def _measured(self) -> StepRecord:
        steps = [step.record for step in self.steps.values()]
        if len(steps) == 1:
            return replace(steps[0], step="", name=None if self.scheduled else steps[0].name)
        total = merge_records(part.record for part in self.parts)
        total.limits = merge_records(self.nodes.values()).limits
        total.limits.time_s = known(max, (step.limits.time_s for step in steps if step.step in SLURMS_OWN_STEPS))
        total.request = self.shared_request or total.request
        total.tasks = max((step.tasks for step in steps), key=len)
        total.command = steps[0].command
        total.name = None if self.scheduled else next(filter(None, (step.name for step in steps)), None)
        if "batch" in self.steps:  # as in Slurm, the script has the last word
            batch = self.steps["batch"].record
            total.command, total.state, total.reason, total.exit = batch.command, batch.state, batch.reason, batch.exit
        return total


def _within_allocation(records: list[StepRecord]) -> StepRecord:
    """One node's steps as one. Slurm's steps share the limits of the allocation, rather than add to them."""
    if len(records) == 1:
        return records[0]
    merged, own = merge_records(records), [record for record in records if record.step in SLURMS_OWN_STEPS]
    for limit in ("mem_bytes", "cpus"):
        if whole := known(max, (getattr(record.limits, limit) for record in own)):
            setattr(merged.limits, limit, whole)
    merged.request = next((record.request for record in own if record.request != Request()), merged.request)
    return merged
