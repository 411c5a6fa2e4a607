"""The memory peak of several steps, with the keys that describe it (docs/slurm-compatibility.md)."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jobacct.collector.core.record import Memory, Source, StepRecord
from jobacct.collector.core.spans import events, highest, hull, span_of
from jobacct.collector.core.text import format_bytes

PEAK = "memory.peak_bytes"
# What `merge_peak` sets, whatever rule the record declares.
PEAK_KEYS = (
    *(PEAK, "memory.peak_bound_bytes", "memory.peak_at_s", "memory.peak_shared_bytes", "memory.tmpfs_bound_bytes"),
    *("memory.shared_bytes", "memory.shared_before_bytes", "memory.job_peak_bytes"),
)
_SLACK_S = 2.0  # Slurm starts and ends a job's steps one after another, and their checkpoints do not coincide
_EXPLAINING_SHARE = 0.9


class NodePeak(NamedTuple):
    memory: Memory
    source: Source | None  # None if no part says
    carried: int = 0  # the part of the peak that ended steps had left in shared memory
    is_sum: bool = False


def left_behind(part: StepRecord) -> int | None:
    return part.memory.shared_bytes


def weakest(sources: Iterable[Source | None]) -> Source | None:
    return max(sources, key=("exact", "attributed", "sampled", None).index)


def merge_peak(merged: StepRecord, nodes: Sequence[Sequence[StepRecord]]) -> bool:
    """Set `PEAK_KEYS` and the holders, once `merged` has its start. True if the peak is a sum of peaks."""
    found, memory, sources = list(map(_on_node, nodes)), merged.memory, merged.quality.sources
    for name in ("peak_bytes", "peak_shared_bytes", "shared_bytes", "shared_before_bytes", "job_peak_bytes"):
        setattr(memory, name, _sum(getattr(one.memory, name) for one in found))
    if any(one.memory.peak_bound_bytes is not None for one in found):
        memory.peak_bound_bytes = _sum(_bound(one.memory, one.source) for one in found)
    if any(one.memory.tmpfs_bound_bytes is not None for one in found):
        memory.tmpfs_bound_bytes = _sum(one.memory.tmpfs_bound_bytes or 0 for one in found)
    if source := weakest(one.source for one in found):
        sources[PEAK] = source
    if memory.peak_bytes is not None:
        _take_holders(merged, [part for node in nodes for part in node])
    for key in PEAK_KEYS[1:]:
        if getattr(memory, key.removeprefix("memory.")) is None:
            sources.pop(key, None)
    if memory.peak_bytes is None:
        return False
    if carried := sum(one.carried for one in found):
        merged.quality.notes.append(f"{PEAK} includes {format_bytes(carried)} that ended steps left in shared memory")
    return any(one.is_sum for one in found) or memory.peak_bytes > max(one.memory.peak_bytes or 0 for one in found)


def _on_node(node: Sequence[StepRecord]) -> NodePeak:
    memory, source = Memory(), weakest(part.quality.sources.get(PEAK) for part in node)
    order = list(events(node, left_behind))
    memory.shared_before_bytes = node[order[0][0]].memory.shared_before_bytes
    if all(part.memory.shared_bytes is not None for part in node):
        memory.shared_bytes = int(order[-1][2])
    if any(part.memory.tmpfs_bound_bytes is not None for part in node):  # these files outlive their step too
        memory.tmpfs_bound_bytes = int(highest(node, _unseen_files, _unseen_files).level)
    whole, whole_source = _whole_job(node)
    memory.job_peak_bytes = whole
    if any(part.memory.peak_bytes is None for part in node):
        return NodePeak(memory, source)
    if any(part.memory.peak_bound_bytes is not None for part in node) and None not in map(_bound_of, node):
        memory.peak_bound_bytes = int(highest(node, _bound_of, left_behind).level)
    moment = highest(node, lambda part: part.memory.peak_bytes, left_behind)
    largest = max(part.memory.peak_bytes or 0 for part in node)
    if whole is not None and whole <= moment.level > largest:
        memory.peak_bytes = max(whole, largest)
        if whole_source == "exact":
            memory.peak_bound_bytes = None
        return NodePeak(memory, whole_source)
    memory.peak_bytes, carried = int(moment.level), int(moment.carried)
    memory.peak_shared_bytes = _sum([carried, *(part.memory.peak_shared_bytes for part in moment.running)])
    if source == "sampled" and whole is not None and whole >= memory.peak_bytes:
        memory.peak_bound_bytes = min(whole, memory.peak_bound_bytes or whole)
    is_sum = memory.peak_bytes > largest
    return NodePeak(memory, source, carried * is_sum, is_sum)


def _whole_job(node: Sequence[StepRecord]) -> tuple[int | None, Source]:
    """The job's own peak on the node, from a part that watched for as long as any ran. A lower bound is of no use."""
    found: list[tuple[int, Source]] = []
    if whole := hull([span_of(part) for part in node]):
        for part in node:
            peak, source = part.memory.job_peak_bytes, part.quality.sources.get("memory.job_peak_bytes", "exact")
            start, end = span_of(part) or whole
            if peak is not None and source != "sampled" and max(start - whole[0], whole[1] - end) <= _SLACK_S:
                found.append((peak, source))
    return max(found) if found else (None, "exact")


def _take_holders(merged: StepRecord, parts: Sequence[StepRecord]) -> None:
    """When the peak was and who held it are known only if one part's peak is nearly all of it."""
    part = max(parts, key=lambda one: (one.memory.peak_bytes or 0, -(one.start_unix_s or 0), one.node, one.step))
    memory, own = merged.memory, part.memory
    if (own.peak_bytes or 0) < _EXPLAINING_SHARE * (memory.peak_bytes or 0):
        return
    memory.peak_processes = own.peak_processes
    if memory.peak_shared_bytes is None:
        memory.peak_shared_bytes = own.peak_shared_bytes
    if own.peak_at_s is not None and part.start_unix_s is not None and merged.start_unix_s is not None:
        memory.peak_at_s = round(part.start_unix_s - merged.start_unix_s + own.peak_at_s, 6)


def _bound(memory: Memory, source: Source | None) -> int | None:
    """A peak that was followed throughout is its own bound."""
    if memory.peak_bound_bytes is None and source != "sampled":
        return memory.peak_bytes
    return memory.peak_bound_bytes


def _bound_of(part: StepRecord) -> int | None:
    return _bound(part.memory, part.quality.sources.get(PEAK))


def _unseen_files(part: StepRecord) -> int | None:
    return part.memory.tmpfs_bound_bytes


def _sum(values: Iterable[int | None]) -> int | None:
    """Unknown if a term is, or if a record could not hold it."""
    terms = list(values)
    total = sum(filter(None, terms))
    return None if None in terms or total >= 2**64 else total
