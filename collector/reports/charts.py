"""The page's charts as geometry. x is a percentage of the run and y of the scale, so they stretch to any width."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from jobacct.collector.core.devices import gpu_sum, gpus_text, has_gpu_gap, used_gpus, used_network
from jobacct.collector.core.ending import wall_s
from jobacct.collector.core.energy_text import NODE, metered_text
from jobacct.collector.core.memory_text import holders_text
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.core.text import format_bytes, format_seconds
from jobacct.collector.history.details import Details, Fold
from jobacct.collector.history.series import Point
from jobacct.collector.reports.curves import ENOUGH_POINTS, Segment, busy_gpus, levels, power, rates, spread, unbroken
from jobacct.collector.reports.lanes import Span
from jobacct.collector.reports.ratios import cpus_text, end_is_unseen

_TIME_STEPS = (15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
# A limit further above the curve than this is named but not drawn, or it would flatten the curve.
_FURTHEST_LIMIT = 5
_ESTIMATE = "Too few samples: estimated by spreading each process's total over its life."


class Tick(NamedTuple):
    at: float
    label: str


class Curve(NamedTuple):
    label: str
    style: str
    line: str
    area: str


class Dot(NamedTuple):
    x: float
    y: float
    label: str


class Chart(NamedTuple):
    title: str
    curves: list[Curve]
    ticks: list[Tick]
    marks: list[Tick]  # levels to rule across the chart
    note: str
    peak: Dot | None


def time_ticks(last_s: float, most: int) -> list[Tick]:
    rough = last_s / most
    if rough <= 10:
        step = _round_step(rough)
    else:
        step = next((step for step in _TIME_STEPS if step >= rough), 86400 * _round_step(rough / 86400))
    units = ((86400, "d"), (3600, "h"), (60, "min"), (0.1, "s"), (0, "ms"))
    least, unit = next(pair for pair in units if step >= pair[0])
    size = {"s": 1, "ms": 0.001}.get(unit, least)
    times = (index * step for index in range(int(last_s / step) + 1))
    return [Tick(round(100 * time / last_s, 2), f"{time / size:g} {unit}" if time else "0") for time in times]


def _round_step(rough: float) -> float:
    power = 10.0 ** math.floor(math.log10(rough))
    return next((factor * power for factor in (1, 2, 5) if factor * power >= rough), 10 * power)


def _value_ticks(top: float, unit: str) -> tuple[float, list[Tick]]:
    size = 1
    if unit.startswith("B"):
        power = min(5, int(math.log(max(top, 1), 1024)))
        size, unit = 1024**power, ("", "Ki", "Mi", "Gi", "Ti", "Pi")[power] + unit
    step = _round_step(top / size / 5)
    step = max(step, 1) if unit == "whole" else step
    count = math.ceil(top / size / step)
    suffix = "" if unit == "whole" else unit
    ticks = [Tick(round(100 * at / count, 2), f"{at * step:g} {suffix}" if at else "0") for at in range(count + 1)]
    return count * step * size, ticks


def _chart(
    title: str,
    unit: str,
    last_s: float,
    curves: list[tuple[str, str, list[Segment]]],
    marks: Sequence[tuple[str, float | None]] = (),
    note: str = "",
    peak: tuple[float, float] | None = None,
) -> Chart | None:
    curves = [curve for curve in curves if curve[2]]
    if not curves:
        return None
    highest = max(segment.value for _, _, segments in curves for segment in segments)
    highest = max(highest, peak[1]) if peak else highest
    drawn = []
    for label, level in marks:
        if level and level <= _FURTHEST_LIMIT * highest:
            drawn.append((label, level))
        elif level:
            note = f"The {label} is above the chart. {note}"
    reach = max([highest, *(level for _, level in drawn)])
    top, ticks = _value_ticks(reach * 1.06 if reach > 1e-6 else 1, unit)

    def paths(segments: list[Segment]) -> tuple[str, str]:
        def x(time_s: float) -> str:
            return f"{100 * min(time_s / last_s, 1):.2f}"

        steps = "".join(f"V{100 - 100 * max(0, s.value) / top:.1f}H{x(s.end_s)}" for s in segments)
        start = f"M{x(segments[0].start_s)}"
        return f"{start} {100 - 100 * max(0, segments[0].value) / top:.1f}{steps}", f"{start} 100{steps}V100Z"

    shapes = []
    for label, style, segments in curves:
        lines, areas = zip(*map(paths, unbroken(segments)), strict=True)
        shapes.append(Curve(label, style, "".join(lines), "".join(areas)))
    dot = None
    if peak:
        x, y = min(max(peak[0] / last_s, 0), 1), peak[1] / top
        dot = Dot(round(100 * x, 2), round(100 * y, 2), f"{format_bytes(peak[1])} at {format_seconds(peak[0])}")
    return Chart(title, shapes, ticks, [Tick(round(100 * level / top, 2), label) for label, level in drawn], note, dot)


def duration(record: StepRecord, details: Details) -> float:
    """The length of the time axis."""
    ends = [process.end_s or 0 for process in details.processes]
    return max(wall_s(record), 0.001, *(point.time_s for point in details.series[-1:]), max(ends, default=0))


def charts(record: StepRecord, details: Details, spans: list[Span], last_s: float) -> list[Chart]:
    series = details.series
    # Only ended processes are on record, so while the step runs they may be the least of it.
    is_whole = record.state not in LIVE_STATES and not end_is_unseen(record)
    estimate = len(series) < ENOUGH_POINTS and bool(spans) and is_whole
    note = _ESTIMATE if estimate else ""

    def rate(name: str) -> list[Segment]:
        return spread(spans, last_s, lambda span: getattr(span.item, name)) if estimate else rates(series, name)

    def held(amount: Callable[[Span], float | None]) -> list[Segment]:
        singles = [span for span in spans if not isinstance(span.item, Fold)]
        return spread(singles, last_s, lambda s: None if (a := amount(s)) is None else a * (s.end_s - s.start_s))

    limit, cpus = record.limits.mem_bytes, record.limits.cpus
    limits = [(f"limit of {format_bytes(limit)}", limit)]
    peak, peak_at_s, holders = record.memory.peak_bytes, record.memory.peak_at_s, holders_text(record.memory)
    dot = (peak_at_s, peak) if peak and peak_at_s is not None else None
    who = f"The largest at the peak: {holders}." if holders else ""
    if estimate:
        resident = held(lambda span: span.item.peak_rss_bytes)
        memory_note = "Too few samples: estimated from the processes' RSS"
        # A sum of RSS counts shared pages many times over: it gives the shape, and the measured peak the height.
        if peak and (highest := max((segment.value for segment in resident), default=0)) > 0:
            resident = [segment._replace(value=segment.value * peak / highest) for segment in resident]
            memory_note += ", scaled to the peak"
        marks = limits if dot else [*limits, (f"measured peak: {format_bytes(peak)}", peak)]
        memory = _chart("Memory", "B", last_s, [("estimate", "one", resident)], marks, f"{memory_note}. {who}", dot)
    else:
        in_use = [("page cache", "two", levels(series, "cache_bytes")), ("in use", "one", levels(series, "peak_bytes"))]
        memory = _chart("Memory", "B", last_s, in_use, limits, who, dot)
    throttled = rates(series, "throttled_s") if record.cpu.throttled_s and not estimate else []
    cores = [("cores busy", "one", rate("cpu_s")), ("throttled", "two", throttled)]
    io = [("read", "one", rate("read_bytes")), ("written", "two", rate("write_bytes"))]
    metered = metered_text(record.energy.scope, record.energy.source)
    whole = "node" if metered == NODE else metered.removeprefix("the ")
    watts = [(whole, "two", power(series, "node_joules")), ("this step's share", "one", power(series, "joules"))]
    gaps = (record.energy.coverage or 1) < 1
    gap_note = "The meter had gaps. An interval that it covered only in part reads low." if gaps else ""
    whole_tree = spans and record.processes.count == len(details.processes)
    alive = held(lambda _: 1) if whole_tree else levels(series, "running")
    found = [
        memory,
        _chart("CPU", "", last_s, cores, [(f"limit of {cpus_text(cpus or 0)}", cpus)], note),
        *_gpu_charts(record, series, last_s),
        _chart("I/O", "B/s", last_s, io, note=note),
        _network_chart(record, series, last_s),
        _chart("Power", "W", last_s, watts, note=gap_note)
        or _chart("Processes", "whole", last_s, [("alive", "one", alive)]),
    ]
    return [chart for chart in found if chart]


def _gpu_charts(record: StepRecord, series: list[Point], last_s: float) -> list[Chart | None]:
    if not record.gpus or not used_gpus(record):
        return []
    count, size = len(record.gpus), gpu_sum(record.gpus, "memory_total_bytes")
    busy = [segment._replace(value=min(segment.value, count)) for segment in busy_gpus(series, "gpu_busy_s")]
    held = [("in use, on all its GPUs" if count > 1 else "in use", "one", levels(series, "gpu_memory_bytes"))]
    note = "Part of the run went unobserved, and reads low." * has_gpu_gap(record)
    return [
        _chart("GPU", "", last_s, [("GPUs busy", "one", busy)], [(f"total of {gpus_text(count)}", count)], note),
        _chart("GPU memory", "B", last_s, held, [(f"size of {format_bytes(size)}", size)]),
    ]


def _network_chart(record: StepRecord, series: list[Point], last_s: float) -> Chart | None:
    traffic = [("received", "one", rates(series, "received_bytes")), ("sent", "two", rates(series, "sent_bytes"))]
    return _chart("Network", "B/s", last_s, traffic) if used_network(record) else None


def sampling_text(details: Details) -> str:
    points = details.series
    if len(points) < 2:
        return "no periodic sample"
    gaps = [later.time_s - earlier.time_s for earlier, later in pairwise(points)]
    gaps = gaps[:-1] or gaps  # the last point is the step's end, whenever that came
    least, most = format_seconds(min(gaps)), format_seconds(max(gaps))
    return f"{len(points)} points, {f'about {most}' if max(gaps) <= 1.25 * min(gaps) else f'{least} to {most}'} apart"
