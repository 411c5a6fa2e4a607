"""Stored records grouped into jobs: by run of a job id, then by step, with a step's nodes folded into one record."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from jobacct.collector.core.ending import end_of, start_of, supersedes
from jobacct.collector.core.merge import merge_records
from jobacct.collector.core.nesting import is_slurms, runs_inside
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history.database import Selection
from jobacct.collector.history.places import Place

_ALLOCATION_STEPS = ("batch", "extern")
# A step's nodes start within this time of each other's runs, their clocks' errors included.
_SAME_STEP_SLACK_S = 300


class Stored(NamedTuple):
    """What one collector kept of a step on one node."""

    record: StepRecord
    place: Place
    name: str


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

    @cached_property
    def record(self) -> StepRecord:
        """The step over all its nodes. Each task names its node."""
        if len(self.parts) == 1:
            return self.parts[0].record
        records = [part.record for part in self.parts]
        records.sort(key=lambda record: min((task.task_id for task in record.tasks), default=0))
        return merge_records(records)

    def takes(self, record: StepRecord) -> bool:
        """Whether `record` is another node or rank of this step, and not the same step of a later run."""
        ranks = {task.task_id for task in record.tasks}
        for other in (part.record for part in self.parts if part.record.node == record.node):
            if not ranks or not other.tasks or ranks & {task.task_id for task in other.tasks}:
                return False
        return any(start_of(record) <= end_of(part.record) + _SAME_STEP_SLACK_S for part in reversed(self.parts))


@dataclass
class Job:
    """One run of a job id."""

    id: str
    steps: dict[str, JobStep] = field(default_factory=dict)  # in order of their start

    @property
    def parts(self) -> list[Stored]:
        return [part for step in self.steps.values() for part in step.parts]

    def only(self, step: str) -> "Job":
        return Job(self.id, {step: self.steps[step]})

    @cached_property
    def nodes(self) -> dict[str, StepRecord]:
        """The job on each of its nodes, over all its steps."""
        by_node = defaultdict(list)
        for part in self.parts:
            by_node[part.record.node].append(part.record)
        return {node: _within_allocation(records) for node, records in by_node.items()}

    @cached_property
    def total(self) -> StepRecord:
        """The whole job. It has no step id, and its tasks are those of its widest step."""
        steps = [step.record for step in self.steps.values()]
        if len(steps) == 1:
            return replace(steps[0], step="")
        total = merge_records(part.record for part in self.parts)
        total.limits = merge_records(self.nodes.values()).limits
        total.limits.time_s = known(max, (step.limits.time_s for step in steps if step.step in _ALLOCATION_STEPS))
        total.tasks = max((step.tasks for step in steps), key=len)
        total.command = steps[0].command
        if "batch" in self.steps:  # as in Slurm, the script has the last word
            batch = self.steps["batch"].record
            total.command, total.state, total.reason, total.exit = batch.command, batch.state, batch.reason, batch.exit
        return total


def _within_allocation(records: list[StepRecord]) -> StepRecord:
    """One node's steps as one. Slurm's steps share the limits of the allocation, rather than add to them."""
    if len(records) == 1:
        return records[0]
    merged = merge_records(records)
    for limit in ("mem_bytes", "cpus"):
        if whole := known(max, (getattr(r.limits, limit) for r in records if r.step in _ALLOCATION_STEPS)):
            setattr(merged.limits, limit, whole)
    return merged


def each_once(stored: Iterable[Stored]) -> list[Stored]:
    """The record of each step that stands, without the steps that ran inside one of the node service's."""
    unique: dict[tuple[int, int, str], Stored] = {}
    outer = defaultdict(list)
    for part in stored:
        key = (part.place.uid, part.place.keeper, part.name)
        if key not in unique or supersedes(part.record, unique[key].record):
            unique[key] = part
    for part in unique.values():
        if is_slurms(part.record):
            outer[part.place.uid, part.place.keeper, part.record.job].append(part.record)

    def is_counted(part: Stored) -> bool:  # what a user wrote never hides what root did
        around = (outer.get((part.place.uid, keeper, part.record.job), ()) for keeper in (0, part.place.keeper))
        return any(runs_inside(part.record, records) for records in around)

    return [part for part in unique.values() if not is_counted(part)]


def group_jobs(stored: Iterable[Stored]) -> list[Job]:
    """Jobs in order of their start. Two users' records never mix, nor do root's with those that a user kept."""
    jobs: list[Job] = []
    latest: dict[tuple[int, int, str], Job] = {}
    for part in sorted(stored, key=lambda part: start_of(part.record)):
        record = part.record
        key = (part.place.uid, part.place.keeper, record.job)
        job = latest.get(key)
        if job is None or (record.step in job.steps and not job.steps[record.step].takes(record)):
            job = latest[key] = Job(record.job)
            jobs.append(job)
        job.steps.setdefault(record.step, JobStep(record.step)).parts.append(part)
    return jobs
