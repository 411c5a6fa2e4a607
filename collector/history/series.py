"""A step's time series, thinned as it grows so that a week costs what a minute does."""

from typing import NamedTuple

from jobacct.collector.core.devices import gpu_sum
from jobacct.collector.core.ending import wall_s
from jobacct.collector.core.record import StepRecord

MAX_POINTS = 512
FIRST_COLUMNS = 13  # what every release has stored of a point


class Point(NamedTuple):
    """One sample. Stored as a list in this order: add fields at the end. Counters are totals since the start."""

    time_s: float = 0.0  # since the step's start, with suspended time
    peak_bytes: float | None = None  # the highest since the previous point
    memory_bytes: float | None = None
    cache_bytes: float | None = None
    cpu_s: float | None = None
    throttled_s: float | None = None
    read_bytes: float | None = None
    write_bytes: float | None = None
    block_read_bytes: float | None = None
    block_write_bytes: float | None = None
    node_joules: float | None = None
    joules: float | None = None
    running: float | None = None
    gpu_busy_s: float | None = None  # summed over the GPUs
    gpu_memory_bytes: float | None = None  # likewise; the highest of the samples that the point stands for
    sent_bytes: float | None = None
    received_bytes: float | None = None


class Series:
    """Each point stands for `stride` samples. Counters lose nothing by that, and memory keeps its maximum."""

    def __init__(self, points: list[Point] | None = None) -> None:
        self.points = points or []
        self._stride = 1
        self._room = 0  # samples that the last point has yet to absorb

    def add(self, record: StepRecord, peak_bytes: float | None = None) -> None:
        """The record's own interval peak serves if none is given, and no point has its time already."""
        point = _point(record)
        if peak_bytes is not None:
            point = point._replace(peak_bytes=peak_bytes)
        elif self.points and self.points[-1].time_s == point.time_s:
            self.points[-1] = _join(self.points[-1], point._replace(peak_bytes=point.memory_bytes))
            return
        while self.points and self.points[-1].time_s > point.time_s:  # an end that was learnt late is dated back
            point, self._room = _join(self.points.pop(), point), 0
        if self._room:
            self.points[-1] = _join(self.points[-1], point)
            self._room -= 1
            return
        if len(self.points) >= MAX_POINTS:
            self.points = [_join(*pair) for pair in zip(self.points[::2], self.points[1::2], strict=False)]
            self._stride *= 2
        self.points.append(point)
        self._room = self._stride - 1


def _point(record: StepRecord) -> Point:
    memory, io, energy = record.memory, record.io, record.energy
    return Point(
        round(wall_s(record), 4),
        _larger(memory.interval_peak_bytes, memory.current_bytes),
        memory.current_bytes,
        memory.cache_bytes,
        _rounded(record.cpu.total_s),
        _rounded(record.cpu.throttled_s),
        io.read_bytes,
        io.write_bytes,
        io.block_read_bytes,
        io.block_write_bytes,
        _rounded(energy.node_joules),
        _rounded(energy.joules),
        record.processes.running,
        _rounded(gpu_sum(record.gpus, "busy_s")),
        gpu_sum(record.gpus, "memory_bytes"),
        record.network.sent_bytes,
        record.network.received_bytes,
    )


def _join(earlier: Point, later: Point) -> Point:
    return later._replace(
        peak_bytes=_larger(earlier.peak_bytes, later.peak_bytes),
        gpu_memory_bytes=_larger(earlier.gpu_memory_bytes, later.gpu_memory_bytes),
    )


def _larger(one: float | None, other: float | None) -> float | None:
    return other if one is None else one if other is None else max(one, other)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
