"""Which stored records belong to one run of a job. An id alone does not tell: it is reused, and Slurm requeues jobs."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

from jobacct.collector.core.ending import end_of, start_of, supersedes
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.hostlist import parse_nodes
from jobacct.collector.core.identity import ONE_NODE_STEPS, enclosing_step, is_scheduled, may_be_one_run
from jobacct.collector.core.nesting import is_slurms, runs_inside
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.jobs import Job, JobStep, Stored

# A step's nodes start within this time of each other's runs, their clocks' errors included. munge allows no more.
CLOCK_SLACK_S = 300
_LONGEST_IDLE_S = 14 * 86400  # between two steps of a Slurm job of which nothing else is known
_SPAN_THE_JOB = ("batch", "extern")
_outcome = attrgetter("state", "end_unix_s", "elapsed_s", "cpu")


def each_once(stored: Iterable[Stored]) -> list[Stored]:
    """The record of each step that stands, without the steps that ran inside one of the node service's."""
    unique: dict[tuple[int, int, str], Stored] = {}
    outer = defaultdict(list)
    for part in stored:
        key = (part.place.uid, part.author, part.name)
        if key not in unique or supersedes(part.record, unique[key].record):
            unique[key] = part
    for part in unique.values():
        if is_slurms(part.record):
            outer[part.place.uid, part.author, part.record.job].append(part.record)

    def is_counted(part: Stored) -> bool:  # what a user wrote never hides what root did
        around = (outer.get((part.place.uid, keeper, part.record.job), ()) for keeper in (0, part.author))
        return any(runs_inside(part.record, records) for records in around)

    def is_copy(part: Stored) -> bool:  # a spool without ACLs makes root's record the user's, and both may be imported
        roots = unique.get((part.place.uid, 0, part.name)) if part.author else None
        return bool(roots and _outcome(roots.record) == _outcome(part.record))

    return [part for part in unique.values() if not is_copy(part) and (part.record.allocation or not is_counted(part))]


def group_jobs(stored: Iterable[Stored]) -> list[Job]:
    """Jobs in order of their start. Two users' records never mix, nor do root's with those on a user's word."""
    allocated: dict[tuple[int, int, str], list[_Run]] = defaultdict(list)
    others: dict[tuple[int, int, str], list[_Run]] = defaultdict(list)
    for part in sorted(stored, key=lambda part: (not part.record.allocation, start_of(part.record))):
        record = part.record
        key = part.place.uid, part.author, record.job
        if record.allocation:
            allocated[key].append(_Run(Job(record.job, allocation=part), record))
            continue
        if not (run := _nearest(record, allocated[key]) or _latest(record, others[key])):
            others[key].append(run := _Run(Job(record.job), record))
        run.add(part)
    runs = (run for same_id in (*allocated.values(), *others.values()) for run in same_id)
    ordered = sorted(runs, key=lambda run: start_of(run.first))
    for run in ordered:
        run.number_first_commands()
        run.job.join()
    return [run.job for run in ordered]


def distance_s(start_unix_s: float, allocation: StepRecord) -> float:
    """How far outside an allocation a step started. Slurm rounds its times down."""
    return max(start_of(allocation) - start_unix_s, start_unix_s - end_of(allocation) - 1, 0)


class _Run:
    """A job that is being put together, from records in order of their start."""

    def __init__(self, job: Job, first: StepRecord) -> None:
        self.job, self.first = job, first
        self.nodes = set(first.node.split(",")) if job.allocation else set()
        self._known = first  # the record that knows most of which run this is
        self._seen_until = end_of(first)
        self._over_at = math.inf
        self._on_node: dict[tuple[str, str], list[StepRecord]] = defaultdict(list)  # by step and node
        self._commands: Counter[tuple[str, str, int]] = Counter()  # of `jobacct run`, by step, node and first rank

    @cached_property
    def _components(self) -> dict[tuple[str, str], str]:
        """Of heterogeneous steps, by step and node. In Slurm 26.05 the cgroup of 0+1 is step_0, so no node can tell."""
        found = {}
        for listed in self.first.allocation.steps if self.first.allocation else ():
            if "+" in listed.step:
                with contextlib.suppress(InputError):
                    for node in parse_nodes(listed.nodes or "", len(self.nodes)):
                        found[listed.step.partition("+")[0], node] = listed.step
        return found

    @cached_property
    def listed(self) -> set[str]:
        """The steps that Slurm has for it."""
        return {step.step for step in self.first.allocation.steps} if self.first.allocation else set()

    def add(self, part: Stored) -> None:
        if self.job.allocation and (component := self._components.get((part.record.step, part.record.node))):
            part = part._replace(record=replace(part.record, step=component))
        if enclosing_step(part.record):
            key = part.record.step, part.record.node, min((task.task_id for task in part.record.tasks), default=0)
            self._commands[key] += 1
            part = _numbered(part, self._commands[key]) if self._commands[key] > 1 else part
        record = part.record
        self.job.steps.setdefault(record.step, JobStep(record.step)).parts.append(part)
        self._on_node[record.step, record.node].append(record)
        self._seen_until = max(self._seen_until, end_of(record))
        if self._known.attempt is None and record.attempt is not None:
            self._known = record
        if record.step in _SPAN_THE_JOB and record.end_unix_s and is_scheduled(record):
            self._over_at = min(self._over_at, record.end_unix_s)

    def number_first_commands(self) -> None:
        """Commands that share a step's id are STEP-1, STEP-2 and so on. Nor may one pass for the whole script."""
        steps, counts = self.job.steps, self._commands.items()
        shared = {name for (name, _, _), count in counts if count > 1 or (name == "batch" and len(steps) > 1)}
        if shared:
            self.job.steps = {}
            for name, step in steps.items():
                for part in (_numbered(part, 1) if name in shared else part for part in step.parts):
                    self.job.steps.setdefault(part.record.step, JobStep(part.record.step)).parts.append(part)

    def is_like(self, record: StepRecord) -> bool:
        return may_be_one_run(record, self._known) and may_be_one_run(record, self.first)

    def has_room_for(self, record: StepRecord) -> bool:
        """Whether `record` is a new step, or another node or rank of one, and not the same step of a later run."""
        if not (step := self.job.steps.get(record.step)):
            return True
        if record.step in ONE_NODE_STEPS and is_scheduled(record):
            return False
        if enclosing_step(record) and enclosing_step(step.parts[0].record):
            return True
        ranks = {task.task_id for task in record.tasks}
        for other in self._on_node.get((record.step, record.node), ()):
            if not ranks or not other.tasks or ranks & {task.task_id for task in other.tasks}:
                return False
        return any(start_of(record) <= end_of(part.record) + CLOCK_SLACK_S for part in reversed(step.parts))

    def lasts_until(self, record: StepRecord) -> bool:
        """For want of its allocation. Outside Slurm a job is open for ever."""
        if not is_scheduled(record) and not is_scheduled(self.first):
            return not enclosing_step(record) or start_of(record) <= self._seen_until + _LONGEST_IDLE_S
        idle_s = CLOCK_SLACK_S if record.step in _SPAN_THE_JOB and not self._is_spanned() else _LONGEST_IDLE_S
        return start_of(record) <= min(self._over_at + CLOCK_SLACK_S, self._seen_until + idle_s)

    def _is_spanned(self) -> bool:
        return any(name in self.job.steps for name in _SPAN_THE_JOB)


def _numbered(part: Stored, number: int) -> Stored:
    return part._replace(record=replace(part.record, step=f"{part.record.step}-{number}"))


def _nearest(record: StepRecord, allocated: list[_Run]) -> _Run | None:
    near = []
    for run in allocated:
        distance, elsewhere = distance_s(start_of(record), run.first), record.node not in run.nodes
        if distance <= (0 if elsewhere else CLOCK_SLACK_S) and run.is_like(record) and run.has_room_for(record):
            near.append((elsewhere, distance, record.step not in run.listed, run))
    return min(near, key=lambda found: found[:3])[3] if near else None


def _latest(record: StepRecord, runs: list[_Run]) -> _Run | None:
    run = next((run for run in reversed(runs) if run.is_like(record)), None)
    return run if run and run.lasts_until(record) and run.has_room_for(record) else None
