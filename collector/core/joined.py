"""What the nodes measured, joined with what Slurm says: Slurm's word stands for all but usage and a seen exit."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jobacct.collector.core.identity import JOB_KEYS, ONE_NODE_STEPS, SLURMS_OWN_STEPS, agreed
from jobacct.collector.core.record import LIVE_STATES, Exit, ListedStep, Request, StepRecord
from jobacct.collector.core.text import clipped

_MAY_GO_ON = "Slurm has not yet said that the job is over, so its state and figures are those of its steps so far"
_RESIZED = "the job was resized, and all that a step used counts for the size at which it started"
_MOST_NOTES = 20
_LONGEST_LIST = 200


class Gap(NamedTuple):
    """A step of which some or all nodes have no record here."""

    step: str
    nodes: str | None  # where it ran, as Slurm writes it
    node_count: int | None
    recorded: list[str]

    def __str__(self) -> str:
        where = f" ({clipped(self.nodes, _LONGEST_LIST)})" if self.nodes else ""
        if not self.recorded:
            return f"step {self.step} has no record{where}"
        return f"step {self.step} has records from only {len(self.recorded)} of its {self.node_count} nodes{where}"


def gap_in(step: str, records: Sequence[StepRecord], listed: ListedStep | None) -> Gap | None:
    recorded = list(dict.fromkeys(record.node for record in records))
    count = listed and listed.request.nodes
    if not count and step not in ONE_NODE_STEPS:
        count = max((record.request.nodes or 0 for record in records), default=0)
    return (
        Gap(step, listed.nodes if listed else None, count or None, recorded) if len(recorded) < (count or 1) else None
    )


def with_identity(record: StepRecord, identity: StepRecord, keys: Sequence[str] = (*JOB_KEYS, "name")) -> StepRecord:
    return replace(record, **{key: value for key in keys if (value := getattr(identity, key)) is not None})


def step_record(
    measured: StepRecord | None, identity: StepRecord, listed: ListedStep | None, gap: Gap | None
) -> StepRecord:
    """A step over all its nodes. One that no node recorded has what Slurm lists, and no usage."""
    if not measured:
        assert listed
        measured = StepRecord(job=identity.job, step=listed.step, user=identity.user, uid=identity.uid, state="LOST")
        measured.node, measured.elapsed_s = listed.nodes or "", listed.elapsed_s
        measured.start_unix_s, measured.end_unix_s = listed.start_unix_s, listed.end_unix_s
    record = with_identity(measured, identity, JOB_KEYS)
    if record.step in ONE_NODE_STEPS:
        record.request = replace(record.request, nodes=1)
    if gap:
        record.request = Request(nodes=gap.node_count)  # the nodes' shares do not add up to the step's
        record = _lacking(record, [gap])
    if listed:
        record.name = identity.name if record.step in SLURMS_OWN_STEPS else listed.name
        record.request = _either(listed.request, record.request)
        record.state = listed.state or record.state
        record.exit = listed.exit if record.exit == Exit() else record.exit
    return record


def node_record(part: StepRecord, step: StepRecord) -> StepRecord:
    """One node's share of a step, with that node's own state."""
    return replace(with_identity(part, step), request=replace(part.request, nodes=1))


def job_record(
    measured: StepRecord,
    identity: StepRecord,
    allocation: StepRecord | None,
    parts: Sequence[StepRecord],
    gaps: Sequence[Gap],
) -> StepRecord:
    """A Slurm job's total. `parts` are its steps' records on each node."""
    record = with_identity(measured, identity)
    record.user, record.uid, record.request = identity.user, identity.uid, _held(parts)
    if gaps:
        record = _lacking(record, gaps)
    if not allocation:
        if may_go_on(part.step for part in parts) and record.state not in LIVE_STATES:
            record.quality = replace(record.quality, notes=[*record.quality.notes, _MAY_GO_ON])
        return record
    record.allocation, record.request = allocation.allocation, _either(allocation.request, record.request)
    record.node, record.state, record.reason = allocation.node, allocation.state, allocation.reason or record.reason
    if record.exit == Exit() or all(part.step != "batch" for part in parts):
        record.exit = allocation.exit
    record.memory = replace(record.memory, peak_at_s=_peak_since(allocation.start_unix_s, measured))
    record.start_unix_s, record.end_unix_s = allocation.start_unix_s, allocation.end_unix_s
    record.suspended_s = allocation.suspended_s
    if (whole_s := allocation.elapsed_s) is not None:  # Slurm counts whole seconds, which is crude for a short job
        record.elapsed_s = min(max(record.elapsed_s or 0, whole_s), whole_s + 0.999)
    if record.allocation and record.allocation.resized:
        record.quality = replace(record.quality, complete=False, notes=[*record.quality.notes, _RESIZED])
    used = {part.node for part in parts}
    if not gaps and len(used) < (record.request.nodes or 0):
        idle = clipped(",".join(node for node in allocation.node.split(",") if node not in used), _LONGEST_LIST)
        note = f"no step ran on {idle}, so the figures, energy included, leave that out"
        record.quality = replace(record.quality, notes=[*record.quality.notes, note])
    return record


def may_go_on(steps: Iterable[str]) -> bool:
    """Of a Slurm job that is not joined: its first steps are on record long before it ends."""
    return not any(step in SLURMS_OWN_STEPS for step in steps)


def _peak_since(start_unix_s: float | None, measured: StepRecord) -> float | None:
    if start_unix_s is None or measured.start_unix_s is None or measured.memory.peak_at_s is None:
        return None
    return round(max(measured.start_unix_s - start_unix_s + measured.memory.peak_at_s, 0), 6)


def _held(parts: Sequence[StepRecord]) -> Request:
    """The job's request as far as its nodes know it, which takes one of Slurm's own steps on each."""
    own = [part for part in parts if part.step in SLURMS_OWN_STEPS]
    count = max((part.request.nodes or 0 for part in own if part.step != "interactive"), default=0) or None

    def total(key: str) -> int | None:
        shares = {part.node: share for part in own if (share := getattr(part.request, key))}
        return sum(shares.values()) if len(shares) == count else None

    return Request(total("cpus"), total("mem_bytes"), agreed(part.request.time_s for part in own), count, total("gpus"))


def _either(first: Request, second: Request) -> Request:
    return replace(second, **{key: value for key, value in first.to_dict().items() if value is not None})


def _lacking(record: StepRecord, gaps: Sequence[Gap]) -> StepRecord:
    """Every figure is then a lower bound, and the peak has no upper one."""
    quality = record.quality
    notes = list(dict.fromkeys([*quality.notes, *map(str, gaps[:_MOST_NOTES])]))
    notes += [f"{len(gaps) - _MOST_NOTES} more steps lack records"] * (len(gaps) > _MOST_NOTES)
    quality = replace(quality, complete=False, notes=notes, sources=dict.fromkeys(quality.sources, "sampled"))
    quality.sources.pop("memory.peak_bound_bytes", None)
    return replace(record, quality=quality, memory=replace(record.memory, peak_bound_bytes=None))
