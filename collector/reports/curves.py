"""Curves over time, from a step's samples, or estimated from its processes where it was too short for samples."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from jobacct.collector.history.series import Point
from jobacct.collector.reports.lanes import Span

ENOUGH_POINTS = 5
INSTANT_S = 1e-6  # records count microseconds, so there is no rate over less
_BINS = 120
_SHORTEST_SHARE = 0.25
_SHORTEST_GPU_S = 3.0


class Segment(NamedTuple):
    """A value that held, or was the mean, from one time to another."""

    start_s: float
    end_s: float
    value: float


def levels(series: list[Point], name: str) -> list[Segment]:
    """A sampled level, standing for the interval that its sample ended."""
    pairs = pairwise([Point(), *series])
    found = ((earlier.time_s, later.time_s, getattr(later, name)) for earlier, later in pairs)
    return [Segment(start, end, value) for start, end, value in found if value is not None and end > start]


def rates(series: list[Point], name: str) -> list[Segment]:
    """A counter's growth each second."""
    readings = [(0.0, 0.0), *((p.time_s, value) for p in series if (value := getattr(p, name)) is not None)]
    # The final reading can come just after a sample, and a rate over so short a time is mostly noise.
    if len(readings) > 2 and readings[-1][0] - readings[-2][0] < _SHORTEST_SHARE * (readings[-2][0] - readings[-3][0]):
        del readings[-2]
    rises = ((t0, t1, max(0, v1 - v0)) for (t0, v0), (t1, v1) in pairwise(readings))
    return [Segment(start, end, rise / (end - start)) for start, end, rise in rises if end - start >= INSTANT_S]


def power(series: list[Point], name: str) -> list[Segment]:
    """Watts, from a count of joules. No node draws 0 W: where its count stands still, the meter had a gap."""
    gaps = {segment.end_s for segment in rates(series, "node_joules") if not segment.value}
    return [segment for segment in rates(series, name) if segment.end_s not in gaps]


def busy_gpus(series: list[Point], name: str) -> list[Segment]:
    """Samples can come faster than the GPUs are read, and would show all of a reading's work in one of them."""
    kept = [Point()]
    for point in series:
        is_due = point.time_s - kept[-1].time_s >= _SHORTEST_GPU_S or point is series[-1]
        if is_due and getattr(point, name) is not None:
            kept.append(point)
    return rates(kept[1:], name)


def unbroken(segments: list[Segment]) -> list[list[Segment]]:
    """The curve, cut where it has no value."""
    runs: list[list[Segment]] = []
    for segment in segments:
        if not runs or segment.start_s > runs[-1][-1].end_s:
            runs.append([])
        runs[-1].append(segment)
    return runs


def spread(spans: list[Span], last_s: float, amount: Callable[[Span], float | None]) -> list[Segment]:
    """A rate, as if each span used its `amount` evenly over its life. Empty if no span has one."""
    if last_s < INSTANT_S:
        return []
    width = last_s / _BINS
    parts, steps, any_known = [0.0] * _BINS, [0.0] * _BINS, False
    for span in spans:
        if (total := amount(span)) is None:
            continue
        any_known = True
        start, end = min(span.start_s, last_s), min(span.end_s, last_s)
        first, last = (min(int(time / width), _BINS - 1) for time in (start, end))
        if first == last:
            parts[first] += total / width
            continue
        rate = total / (end - start)
        parts[first] += rate * (first + 1 - start / width)
        parts[last] += rate * (end / width - last)
        steps[first + 1] += rate
        steps[last] -= rate
    values = (max(0, part + whole) for part, whole in zip(parts, accumulate(steps), strict=True))
    return [Segment(at * width, (at + 1) * width, value) for at, value in enumerate(values)] if any_known else []


def quantile(segments: list[Segment], share: float) -> float:
    """The value that the curve stayed at or below for `share` of the time."""
    remaining = share * sum(segment.end_s - segment.start_s for segment in segments)
    for segment in sorted(segments, key=lambda segment: segment.value):
        remaining -= segment.end_s - segment.start_s
        if remaining <= 0:
            return segment.value
    return max(segment.value for segment in segments)
