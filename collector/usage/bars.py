"""The usage page's bars as geometry. Every length is a percentage of the scale."""

import math
import time
from typing import NamedTuple

from jobacct.collector.core.text import format_bytes
from jobacct.collector.reports.charts import Tick
from jobacct.collector.usage.answer import PEAK_CLASSES, Row
from jobacct.collector.usage.overview import Overview
from jobacct.collector.usage.periods import period_label
from jobacct.collector.usage.text import amount_text, jobs_text, time_unit

Bar = list[tuple[str, float]]  # the style and the length of each piece

USED = {"cpu_s": "cpu_s", "gpu_s": "gpu_busy_s"}  # by resource, the column of its use; memory has none
_MOST_LABELS = 5


class BarChart(NamedTuple):
    id: str
    title: str
    bars: list[tuple[str, Bar]]  # each with its tip
    levels: list[Tick]
    labels: list[Tick]
    note: str


def _pieces(row: Row, resource: str) -> Bar:
    """The rest of what was allocated is that of jobs whose waste is unknown."""
    held, wasted = row[f"allocated_{resource}"] or 0, row[f"wasted_{resource}"] or 0
    if resource in USED:
        used = row[USED[resource]] or 0
    else:
        share = row["memory_efficiency"] or 0
        used = wasted * share / (1 - share) if share < 1 else held
    pieces = ("one", used), ("two", wasted), ("rest", held - used - wasted)
    return [(style, max(length, 0)) for style, length in pieces]


def _longest(bars: list[Bar]) -> float:
    return max((sum(length for _, length in bar) for bar in bars), default=0)


def _scaled(bars: list[Bar], top: float) -> list[Bar]:
    return [[(style, round(100 * length / top, 2)) for style, length in bar if length > 0] for bar in bars]


def _levels(highest: float, least_step: float = 0) -> tuple[float, list[Tick]]:
    power = 10.0 ** math.floor(math.log10(highest / 4))
    step = max(next(factor * power for factor in (1, 2, 5, 10, 20) if 4 * factor * power >= highest), least_step)
    count = math.ceil(highest / step)
    return count * step, [Tick(round(100 * at / count, 2), f"{at * step:,.10g}") for at in range(count + 1)]


def group_bars(rows: list[Row], resource: str) -> list[Bar]:
    bars = [_pieces(row, resource) for row in rows]
    return _scaled(bars, _longest(bars))


def over_time(found: Overview) -> BarChart | None:
    rows, (unit, size) = found.parts["timeline"], time_unit(found.total)
    if not _longest([_pieces(row, "cpu_s") for row in rows]):
        return None
    period, until = "day" if "day" in rows[0] else "month", found.question.until
    by_label = {row[period]: row for row in rows}
    starts = [start for start in found.question.edges(period)[:-1] if start < (until or time.time())]
    labels = sorted({*(period_label(period, start) for start in starts), *by_label})
    bars = [_pieces(by_label[label], "cpu_s") if label in by_label else [] for label in labels]
    top, levels = _levels(_longest(bars) / size)

    def tip(label: str) -> str:
        if not (row := by_label.get(label)):
            return f"{label}: no jobs"
        amounts = [(word, row[name]) for word, name in (("used", "cpu_s"), ("wasted", "wasted_cpu_s"))]
        known = (f"{amount_text(amount / size)} {unit} {word}" for word, amount in amounts if amount is not None)
        return f"{label}: {', '.join([jobs_text(row['jobs']), *known])}"

    shown = range(0, len(labels), math.ceil(len(labels) / _MOST_LABELS))
    ticks = [Tick(round(100 * (at + 0.5) / len(labels), 2), labels[at][5 * (period == "day") :]) for at in shown]
    tipped = list(zip(map(tip, labels), _scaled(bars, top * size), strict=True))
    return BarChart("timeline", f"CPU time by {period} ({unit})", tipped, levels, ticks, "")


def spread_of_peaks(found: Overview) -> BarChart | None:
    counts = {row["below_bytes"]: row["jobs"] for row in found.parts["peaks"]}
    if not counts:
        return None
    classes = [*PEAK_CLASSES, None]
    classes = classes[min(map(classes.index, counts)) : max(map(classes.index, counts)) + 1]
    top, levels = _levels(max(counts.values()), 1)

    def size(count: int) -> str:
        return format_bytes(count).replace(".0", "")

    def tip(below: int | None) -> str:
        least = PEAK_CLASSES[-1] if below is None else 0 if below == PEAK_CLASSES[0] else below // 2
        return f"{size(least)} {f'to {size(below)}' if below else 'or more'}: {jobs_text(counts.get(below, 0))}"

    bars = _scaled([[("one", counts.get(below, 0))] for below in classes], top)
    ends = [Tick(round(100 * (at + 1) / len(classes), 2), size(below)) for at, below in enumerate(classes) if below]
    ticks = (ends[:-1] or ends)[:: math.ceil(len(classes) / _MOST_LABELS)]
    figures = [(word, found.total[f"peak_bytes_{word}"]) for word in ("median", "p95", "max")]
    note = ", ".join(f"{word} {format_bytes(value)}" for word, value in figures if value is not None)
    return BarChart(
        "peaks", "Jobs by memory peak", list(zip(map(tip, classes), bars, strict=True)), levels, ticks, note
    )
