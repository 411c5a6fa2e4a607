"""Step records folded into one: the nodes of a step, the steps of a job, or both (docs/slurm-compatibility.md)."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any, TypeVar

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.figures import merged_by, sum_filesystems
from jobacct.collector.core.identity import agreed, shared_identity
from jobacct.collector.core.job_peak import PEAK, PEAK_KEYS, merge_peak
from jobacct.collector.core.plain import copied
from jobacct.collector.core.record import (
    LIVE_STATES,
    CommandTotal,
    Container,
    Exit,
    Filesystem,
    Gpu,
    Quality,
    Request,
    Source,
    State,
    StepRecord,
    Usage,
)
from jobacct.collector.core.spans import Change, events, hull, new_shares, span_of

_SUMS = "these are upper bounds, sums of peaks that need not have coincided"
T = TypeVar("T")

_STATES: tuple[State, ...] = (  # the worst first
    *LIVE_STATES,
    *("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "DEADLINE", "REQUEUED", "RESIZING", "REVOKED"),
    *("OUT_OF_MEMORY", "TIMEOUT", "CANCELLED", "FAILED", "LOST", "COMPLETED"),
)
_SOURCES: tuple[Source, ...] = ("exact", "attributed", "sampled")
_getter, _merged_by = functools.cache(attrgetter), functools.cache(merged_by)


def merge_records(records: Iterable[StepRecord]) -> StepRecord:
    """One record for them all, sharing nothing with them. A figure that any of them lacks is unknown."""
    parts = number_nodes(records)
    if not parts:
        raise InputError("there are no records to merge")
    if len(parts) == 1:
        return copied(parts[0])
    merged, nodes = _identity(parts), _by_node(parts)
    merged.quality = _quality(parts)
    for key in _merged_by("sum"):
        _set(merged, key, _total(_values(parts, key)))
    _merge_times(merged, parts)
    _merge_levels(merged, parts)
    _merge_energy(merged, parts)
    for key in _merged_by("worst node"):
        _set(merged, key, _most([_total(_values(node, key)) for node in nodes]))
    khz = _mean(_values(parts, "cpu.frequency_khz"), _values(parts, "cpu.total_s"))
    merged.cpu.frequency_khz = None if khz is None else round(khz)
    merged.commands = _commands(parts)
    merged.io.filesystems = _filesystems(parts)
    _merge_gpus(merged, parts)
    charged = [part.memory.hugetlb_charged for part in parts if part.memory.hugetlb_charged is not None]
    merged.memory.hugetlb_charged = any(charged) if charged else None
    merged.tasks = sorted((_placed(task, part) for part in parts for task in part.tasks), key=attrgetter("task_id"))
    merged.memory.peak_processes = copied(merged.memory.peak_processes)
    merged.quality.notes = list(dict.fromkeys(merged.quality.notes))
    return merged


def _placed(task: Usage, part: StepRecord) -> Usage:
    task = copied(task)
    task.node = task.node or part.node or None
    return task


def number_nodes(records: Iterable[StepRecord]) -> list[StepRecord]:
    """The records with one `node_id` for each node. Ids are given afresh, in order, only if two nodes share one."""
    parts = list(records)
    pairs = {(task.node or part.node, task.node_id) for part in parts for task in part.tasks}
    if len({node_id for _, node_id in pairs}) == len(pairs):
        return parts
    names = dict.fromkeys(task.node or part.node for part in parts for task in part.tasks)
    ids = {name: index for index, name in enumerate(names)}
    return [
        replace(part, tasks=[replace(task, node_id=ids[task.node or part.node]) for task in part.tasks])
        for part in parts
    ]


def _identity(parts: list[StepRecord]) -> StepRecord:
    worst = min(parts, key=lambda part: (_STATES.index(part.state), -(part.exit.code or 0)))
    return StepRecord(
        job=_names(_values(parts, "job")) or "",
        step=_common(_values(parts, "step")) or "",
        node=_names(_values(parts, "node")) or "",
        command=list(_common(_values(parts, "command")) or ()),
        user=_common(_values(parts, "user")),
        uid=_common(_values(parts, "uid")),
        name=agreed(_values(parts, "name")),
        tags=_tags(parts),
        unverified=any(_values(parts, "unverified")),
        nested=all(_values(parts, "nested")),
        request=_request(parts),
        state=worst.state,
        reason=worst.reason,
        exit=Exit() if worst.state in LIVE_STATES else copied(worst.exit),
        container=copied(_common(_values(parts, "container"))) or Container(),
        oom=copied(next(filter(None, _values(parts, "oom")), None)),
        **shared_identity(parts),
    )


def _tags(parts: list[StepRecord]) -> dict[str, str]:
    """Those on which no two parts differ."""
    values = defaultdict(set)
    for key, value in (item for part in parts for item in part.tags.items()):
        values[key].add(value)
    return {key: found.pop() for key, found in values.items() if len(found) == 1}


def _request(parts: list[StepRecord]) -> Request:
    """The nodes of one step each hold a share. Steps share their job's allocation, so theirs do not add up."""
    if len(_groups(parts, attrgetter("job", "step"))) > 1:
        return Request()
    shares = [node[0].request for node in _by_node(parts)]
    cpus, mem_bytes, gpus = (_total(_values(shares, key)) for key in ("cpus", "mem_bytes", "gpus"))
    return Request(cpus, mem_bytes, agreed(_values(shares, "time_s")), agreed(_values(shares, "nodes")), gpus)


def _quality(parts: list[StepRecord]) -> Quality:
    quality = Quality(
        tracker=_names(_values(parts, "quality.tracker")),
        tracker_reason=_common(_values(parts, "quality.tracker_reason")),
        complete=all(_values(parts, "quality.complete")),
        sources=_shared_sources(parts),
    )
    shared = set.intersection(*map(set, _values(parts, "quality.notes")))
    for part in parts:
        label = f"{_label(part)}: " if part.job else ""
        quality.notes += (note if note in shared else label + note for note in part.quality.notes)
    for same in _groups(parts, attrgetter("job", "step", "node", "start_unix_s")):
        if len(same) > 1 and same[0].start_unix_s is not None:
            quality.notes.append(f"{_label(same[0])} was given {len(same)} times, and is counted as often")
    return quality


def _shared_sources(parts: list[StepRecord]) -> dict[str, Source]:
    """The weakest of each figure that all of them have."""
    each = _values(parts, "quality.sources")
    shared: dict[str, Source] = dict(each[0])
    for sources in each:
        if sources != shared:
            shared = {
                key: one if one == sources[key] else max(one, sources[key], key=_SOURCES.index)
                for key, one in shared.items()
                if key in sources
            }
    return shared


def _label(part: StepRecord) -> str:
    return ".".join(filter(None, (part.job, part.step))) + (f" on {part.node}" if part.node else "")


def _merge_levels(merged: StepRecord, parts: list[StepRecord]) -> None:
    """Peaks, limits and current values: these add up only between parts that may have run at once."""
    nodes = _by_node(parts)
    live = _by_node([part for part in parts if part.state in LIVE_STATES]) or nodes
    for among, rules in ((nodes, ("peak", "limit")), (live, ("latest",))):
        orders = [(node, list(events(node))) for node in among]
        for key in _merged_by(*rules):
            if key not in PEAK_KEYS:
                _set(merged, key, _total([_at_once(_values(node, key), order) for node, order in orders]))
    summed = [PEAK] if merge_peak(merged, nodes) else []
    peaks = (key for key in _merged_by("peak") if key not in PEAK_KEYS)
    summed += (key for key in peaks if (bound := _getter(key)(merged)) and bound > max(_values(parts, key)))
    if summed:
        merged.quality.notes.append(f"{_SUMS}: {', '.join(summed)}")
    for key in summed:
        _demote(merged, key)


def _at_once(values: list[Any], order: list[Change]) -> Any:
    """The largest sum of the values of one node's parts, over those that were running at the same instant."""
    if None in values:
        return None
    return max(accumulate([values[at] if starts else -values[at] for at, starts, _ in order]))


def _merge_times(merged: StepRecord, parts: list[StepRecord]) -> None:
    """A step lasts as long as its slowest node, and a job for as long as any of its steps runs."""
    starts = _values(parts, "start_unix_s")
    merged.start_unix_s = None if None in starts else min(starts)
    merged.end_unix_s = _most(_values(parts, "end_unix_s"))
    steps = _groups(parts, attrgetter("job", "step"))
    if len(steps) == 1:
        merged.limits.time_s = _most(_values(parts, "limits.time_s"))
    shares = [1.0] if len(steps) == 1 else new_shares([hull(list(map(span_of, step))) for step in steps])
    if shares is not None:
        merged.elapsed_s = _weighted([_most(_values(step, "elapsed_s")) for step in steps], shares)
        merged.suspended_s = _weighted([_most(_values(step, "suspended_s")) for step in steps], shares)


def _merge_energy(merged: StepRecord, parts: list[StepRecord]) -> None:
    """Each step of a node saw all of that node's joules, so time that steps share is counted once."""
    energy, notes, nodes = merged.energy, merged.quality.notes, _by_node(parts)
    joules = []
    for node in nodes:
        shares = [1.0] if len(node) == 1 else new_shares([span_of(part) for part in node])
        joules.append(_weighted(_values(node, "energy.node_joules"), shares or [1.0] * len(node)))
        if joules[-1] and (shares is None or any(0 < share < 1 for share in shares)):
            notes.append(
                "energy.node_joules is an estimate: steps on one node "
                + ("overlapped in part" if shares else "have no times, and are taken not to have overlapped")
            )
            _demote(merged, "energy.node_joules")
    energy.node_joules = _total(joules)
    if None in joules and (measured := [value for value in joules if value is not None]):
        notes.append(
            f"energy.node_joules is unknown on {len(joules) - len(measured)} of {len(joules)} nodes; "
            f"the others used {math.fsum(measured):.0f} J"
        )
    latest = (max(node, key=lambda part: (span_of(part) or (0, 0))[1]) for node in nodes)
    energy.node_watts = _total(_values(latest, "energy.node_watts"))
    energy.coverage = _mean(_values(parts, "energy.coverage"), _values(parts, "elapsed_s"))
    energy.source = _names(_values(parts, "energy.source"))
    energy.model = _common(_values(parts, "energy.model"))
    energy.scope = _names(_values(parts, "energy.scope"))


def _filesystems(parts: list[StepRecord]) -> list[Filesystem] | None:
    """Those that nodes mount in one place are taken for one."""
    lists = _values(parts, "io.filesystems")
    return None if None in lists else sum_filesystems(chain.from_iterable(lists))


def _merge_gpus(merged: StepRecord, parts: list[StepRecord]) -> None:
    """A part with no meter, as on a node with no GPU, adds none."""
    gaps_s = [gap_s for gap_s in _values(parts, "quality.gpu_gap_s") if gap_s is not None]
    merged.quality.gpu_gap_s = _total(gaps_s) if gaps_s else None
    if not (metered := [part for part in parts if part.gpus is not None]):
        return
    uses = ((replace(gpu, node=gpu.node or part.node or None), part) for part in metered for gpu in part.gpus or ())
    devices = _groups(uses, lambda use: (use[0].node, use[0].uuid))
    whole = [_gpu(same) for same in devices]
    merged.gpus = sorted(whole, key=lambda gpu: (gpu.node or "", gpu.index or 0, gpu.instance or 0, gpu.uuid))
    sources = _shared_sources([part for part in metered if part.gpus] or metered)
    merged.quality.sources |= {key: source for key, source in sources.items() if key.startswith("gpus.")}
    largest = [max(gpu.memory_peak_bytes or 0 for gpu, _ in same) for same in devices]
    if any((gpu.memory_peak_bytes or 0) > most for gpu, most in zip(whole, largest, strict=True)):
        merged.quality.notes.append(f"{_SUMS}: gpus.memory_peak_bytes")


def _gpu(uses: list[tuple[Gpu, StepRecord]]) -> Gpu:
    """One device, from each step that had it or used it."""
    gpus = [gpu for gpu, _ in uses]
    last = max(uses, key=lambda use: (span_of(use[1]) or (0, 0))[1])[0]
    live = [gpu for gpu, part in uses if part.state in LIVE_STATES] or [last]
    allocated = [gpu.allocated for gpu in gpus if gpu.allocated is not None]
    return replace(
        last,
        allocated=any(allocated) if allocated else None,
        busy_s=_total(_values(gpus, "busy_s")),
        joules=_total(_values(gpus, "joules")),
        memory_peak_bytes=_at_once(_values(gpus, "memory_peak_bytes"), list(events([part for _, part in uses]))),
        busy_percent=_total(_values(live, "busy_percent")),
        memory_bytes=_total(_values(live, "memory_bytes")),
        watts=_total(_values(live, "watts")),
    )


def _commands(parts: list[StepRecord]) -> list[CommandTotal]:
    totals = [
        CommandTotal(
            comm=same[0].comm,
            count=sum(_values(same, "count")),
            cpu_s=_total(_values(same, "cpu_s")),
            peak_rss_bytes=_most(_values(same, "peak_rss_bytes")),
            read_bytes=_total(_values(same, "read_bytes")),
            write_bytes=_total(_values(same, "write_bytes")),
            script=same[0].script,
        )
        for same in _groups((command for part in parts for command in part.commands), attrgetter("comm", "script"))
    ]
    return sorted(totals, key=lambda total: (-(total.cpu_s or 0), total.comm, total.script or ""))


def _by_node(parts: Iterable[StepRecord]) -> list[list[StepRecord]]:
    """A part that does not name its node is taken to have had one to itself."""
    return _groups(parts, lambda part: part.node or object())


def _groups(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _values(parts: Iterable[object], key: str) -> list[Any]:
    return list(map(_getter(key), parts))


def _set(record: StepRecord, key: str, value: object) -> None:
    section, name = key.split(".")
    setattr(getattr(record, section), name, value)


def _demote(record: StepRecord, key: str) -> None:
    if record.quality.sources.get(key) == "exact":
        record.quality.sources[key] = "attributed"


def _total(values: Iterable[Any]) -> Any:
    """The same in any order. Unknown if a term is, or if a record could not hold it."""
    terms = list(values)
    if None in terms:
        return None
    if not isinstance(total := sum(terms), int):
        total = round(math.fsum(terms), 9)
    return total if total < 2**64 else None


def _most(values: Iterable[Any]) -> Any:
    terms = list(values)
    return None if None in terms else max(terms)


def _weighted(values: Sequence[float | None], weights: Sequence[float]) -> Any:
    pairs = zip(values, weights, strict=True)
    return _total(None if value is None else value * weight for value, weight in pairs if weight)


def _mean(values: list[Any], weights: list[Any]) -> float | None:
    if None in weights or math.fsum(weights) <= 0:
        return _common(values)
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if any(value is None for value, _ in pairs):
        return None
    return round(math.fsum(value * weight for value, weight in pairs) / math.fsum(weights), 9)


def _common(values: Sequence[T]) -> T | None:
    return values[0] if all(value == values[0] for value in values) else None


def _names(values: Iterable[str | None]) -> str | None:
    """Each name once, joined by commas. A value may be such a list already."""
    return ",".join(dict.fromkeys(name for value in values if value for name in value.split(","))) or None
