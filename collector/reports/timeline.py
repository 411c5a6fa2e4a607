"""The page's process timeline as geometry, cut down to what a browser draws quickly."""

import heapq
import re
from typing import NamedTuple

from jobacct.collector.core.record import Process
from jobacct.collector.core.text import clipped, format_bytes, format_seconds
from jobacct.collector.reports.cost import name_of
from jobacct.collector.reports.lanes import Span, in_lanes

_MOST_BARS = 2000
_MOST_LANES = 48
_LABEL_PERCENT_A_CHARACTER = 0.62
_WAITING_CPU_SHARE = 0.05


class Bar(NamedTuple):
    left: float  # percentages of the run
    width: float
    name: str  # of its command, with the script
    label: str
    tip: list[str]
    failed: bool
    waiting: bool


class Timeline(NamedTuple):
    lanes: list[list[Bar]]
    shown: int  # processes, with those that a bar sums
    total: int


def _number(span: Span) -> int:
    return 1 if isinstance(span.item, Process) else span.item.number


def timeline(spans: list[Span], last_s: float) -> Timeline:
    lanes = in_lanes(heapq.nlargest(_MOST_BARS, spans, key=lambda span: span.end_s - span.start_s))
    if len(lanes) > _MOST_LANES:
        cpu = [sum(span.item.cpu_s or 0 for span in lane) for lane in lanes]
        kept = heapq.nlargest(_MOST_LANES, range(len(lanes)), key=lambda index: (index == 0, cpu[index]))
        lanes = [lanes[index] for index in sorted(kept)]
    shown = sum(_number(span) for lane in lanes for span in lane)
    return Timeline([[_bar(span, last_s) for span in lane] for lane in lanes], shown, sum(map(_number, spans)))


def _bar(span: Span, last_s: float) -> Bar:
    item, name = span.item, name_of(span.item)
    left, right = (100 * min(time / last_s, 1) for time in (span.start_s, span.end_s))
    tip = [
        f"{format_seconds(span.end_s - span.start_s)} from {format_seconds(span.start_s)}",
        f"CPU {format_seconds(item.cpu_s)}, peak RSS {format_bytes(item.peak_rss_bytes)}",
    ]
    if isinstance(item, Process):
        labels, failed = (
            [*([name] if name != item.comm else _with_file(item)), item.comm],
            bool(item.exit_code or item.signal),
        )
        tip[:0] = [f"{item.comm} (pid {item.pid})", *([clipped(" ".join(item.argv), 200)] if item.argv else [])]
        if failed:
            tip.append(f"exit code {item.exit_code}" if item.exit_code else f"signal {item.signal}")
    else:
        labels, failed = [f"{item.comm} ×{item.number:,}"], False
        tip.insert(0, f"{labels[0]}, summed past the tree's cap")
    label = next((text for text in labels if right - left >= _LABEL_PERCENT_A_CHARACTER * (len(text) + 1)), "")
    waiting = item.cpu_s is not None and item.cpu_s < _WAITING_CPU_SHARE * (span.end_s - span.start_s)
    return Bar(round(left, 3), round(right - left, 3), name, label, tip, failed, waiting)


def _with_file(process: Process) -> list[str]:
    """The name with the first argument that looks like a file, if any does: what tells one compiler from the next."""
    names = (word.rpartition("/")[2] for word in (process.argv or [])[1:] if not word.startswith("-"))
    return [f"{process.comm} {name}" for name in names if re.fullmatch(r"[\w.+-]{1,40}\.[A-Za-z]\w{0,4}", name)][:1]
