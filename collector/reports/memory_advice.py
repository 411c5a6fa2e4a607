"""How much memory to request next time, for the node that needed most. docs/reports-reference.md gives the rules."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.collector.core.allocation import slurm_level
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.text import format_bytes
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.need import (
    LEAST_MARGIN,
    SAMPLED_MARGIN,
    Need,
    NodeUse,
    kept_clear_of,
    listed,
    need_of,
    peak_is_reliable,
)
from jobacct.collector.reports.ratios import STALLED_SHARE, share_of_run

INCOMPLETE = "a part of the job has no record, so what it needs is unknown"
_MIB = 1 << 20
_MARGIN = 0.2
_UNTOLD = math.inf  # a need that is unknown, and that no other step's figure may stand in for


class MemoryAdvice(NamedTuple):
    mib: int | None  # None if this run cannot tell
    reason: str  # "{early}" stands where to say that the job had not run to its end


class _Wish(NamedTuple):
    size: float
    reason: str
    most: float = math.inf  # what rounding may not pass


def advise_memory(job: Job, nodes: list[NodeUse]) -> MemoryAdvice:
    # Without the plugin, only sacct knows what a step asked for, and only over all its nodes.
    whole = [step.record for step in job.steps.values() if not step.gap and not step.parts[0].record.request.mem_bytes]
    share = min(map(_enforced_share, [part.record for part in job.parts] + whole))
    wishes = [wish for node in nodes for wish in _wishes(node, share)] + _memory_after_unseen_kill(job)
    wish = max(wishes, key=lambda wish: wish.size)
    # What is missing may have needed all that the job had, so only a higher request is safe advice.
    if job.gaps and wish.size <= (_memory_a_node(job.total) or _UNTOLD):
        return MemoryAdvice(None, INCOMPLETE)
    return MemoryAdvice(_rounded_mib(wish) if 0 < wish.size < _UNTOLD else None, wish.reason)


def _enforced_share(record: StepRecord) -> float:
    """Of the memory that was asked for. It is under 1 where the site's AllowedRAMSpace is under 100."""
    asked, limit = record.request.mem_bytes or 0, record.limits.mem_bytes or 0
    return limit / asked if 0 < limit < 0.99 * asked else 1


def _wishes(node: NodeUse, share: float) -> Iterator[_Wish]:
    """Limits are hit by single steps; the node's need adds what steps that ran together, or ran earlier, held."""
    for step, carried in zip(node.parts, node.carried(), strict=True):
        enforced, peak = step.limits.mem_bytes or 0, step.memory.peak_bytes
        limit = max(enforced, step.request.mem_bytes or round(enforced / share))
        has_stalled = share_of_run(step.pressure.memory_some_s, step) >= STALLED_SHARE
        if _was_killed(step):
            yield _memory_after_kill(step, limit, share, carried)
        elif limit and has_stalled and not kept_clear_of(enforced or limit, node.merged, carried):
            yield _Wish(1.5 * limit, f"half as much again as the {format_bytes(limit)} in which it stalled")
        elif peak is not None and not peak_is_reliable(step) and not peak_is_reliable(node.merged):
            yield _Wish(_UNTOLD, f"samples showed {format_bytes(peak)}{{early}}, and may have missed a higher peak")
        yield _Wish(0, "the peak is unknown") if peak is None else _with_margin(need_of(step), share)
    if node.merged.memory.peak_bytes is not None:
        yield _with_margin(node.need(), share)


def _with_margin(need: Need, share: float) -> _Wish:
    usual = SAMPLED_MARGIN if need.sampled else _MARGIN
    margin, why = max(
        (need.total * usual, f"{usual:.0%}"),
        (LEAST_MARGIN, "64 MiB"),
        (need.doubt, f"{format_bytes(need.doubt)}, as the peak may have been higher"),
        key=lambda found: found[0],
    )
    if need.total + margin > (most := 2 * need.least + LEAST_MARGIN):
        margin, why = most - need.total, format_bytes(most - need.total)
    reason = listed([f"the {'sampled ' * need.sampled}peak of {format_bytes(need.peak)}{{early}}", *need.extras()])
    reason += f", plus {why}" + f", where a job gets {share:.0%} of its request" * (share < 1)
    reason += "; a job that passes only once through a mapped file can do with less" * need.maps_files
    if need.lazy > margin:
        reason += f"; the peak may have been {format_bytes(need.lazy)} higher, as when lazily freed pages are reused"
    return _Wish((need.total + margin) / share, reason, most / share)


def _was_killed(record: StepRecord) -> bool:
    return record.state == "OUT_OF_MEMORY" or bool(record.memory.oom_kills)


def _memory_after_unseen_kill(job: Job) -> list[_Wish]:
    """One that only Slurm knows of: it was Slurm's own doing, or on a node that has no record."""
    steps = [step.record for step in (*job.steps.values(), *job.unrecorded)]
    killed = [*filter(_was_killed, steps)] or [*filter(_was_killed, [job.total])]
    if not killed or any(_was_killed(part.record) for part in job.parts):
        return []
    limit = max(_memory_a_node(record) or _memory_a_node(job.total) for record in killed)
    return [_memory_after_kill(StepRecord(), limit, 1)]


def _memory_a_node(record: StepRecord) -> int:
    """As requested; 0 for unknown."""
    return (record.request.mem_bytes or 0) // (record.request.nodes or 1)


def _memory_after_kill(record: StepRecord, limit: int, share: float, carried: int = 0) -> _Wish:
    """Always more than the limit that killed it: the peak can be far below that, for what else was charged there."""
    peak = (record.memory.peak_bytes or 0) + (record.memory.swap_peak_bytes or 0) + carried
    counting = f", counting {format_bytes(carried)} that earlier steps left in shared memory" * bool(carried)
    cause, cause_bytes = (record.oom.limit, record.oom.limit_bytes or 0) if record.oom else (None, 0)
    level = slurm_level(cause)
    if cause not in (None, "step", "vsize") and not level:
        guess = max(2 * peak, peak + LEAST_MARGIN, limit)
        if not peak or guess <= cause_bytes:
            return _Wish(_UNTOLD, "it was killed by a limit that --mem does not set, so what it needs is unknown")
        killer = "when the node ran out" if cause == "node" else "by another limit"
        return _Wish(guess, f"a guess: it was killed at {format_bytes(peak)}, {killer}{counting}")
    if cause == "vsize" and limit:
        reason = f"a guess: twice the {format_bytes(limit)} that set the virtual limit at which it was killed"
        return _Wish(2 * limit, reason)
    if (reached := max(peak, limit, cause_bytes / share)) <= 0:
        return _Wish(_UNTOLD, "it was killed, and neither its peak nor its limit is known")
    killed = f"the {format_bytes(reached)} {'with' if share < 1 else 'at'} which it was killed"
    killed += counting * (reached == peak)
    if reached < LEAST_MARGIN:
        return _Wish(reached + LEAST_MARGIN, f"a guess: {killed}, plus 64 MiB")
    return _Wish(2 * reached, f"a guess: twice {killed}")


def _rounded_mib(wish: _Wish) -> int:
    """Up, by an eighth or 16 MiB at most."""
    mib = math.ceil(wish.size / _MIB)
    grain = max(16, 1 << max(0, mib.bit_length() - 4))
    return int(min(math.ceil(mib / grain) * grain, wish.most / _MIB))
