"""Turns cumulative step records into rows. Field names and units are those of Slurm's profiles, where it has them."""

from typing import NamedTuple

from jobacct.collector.core.record import StepRecord, Usage

Values = dict[str, float | None]

TASK_FIELDS = {
    "CPUFrequency": int,
    "CPUTime": float,
    "CPUUtilization": float,
    "RSS": int,
    "VMSize": int,
    "Pages": int,
    "ReadMB": float,
    "WriteMB": float,
    "PeakRSS": int,
}
_STALLS = ("CPUThrottled", "CPUPressure", "MemoryPressure", "MemoryPressureFull", "IOPressure", "IOPressureFull")
FIELDS: dict[str, dict[str, type]] = {
    "Task": TASK_FIELDS,
    "Step": TASK_FIELDS | dict.fromkeys(_STALLS, float),
    "Energy": {"Power": int, "NodeJoules": float, "Joules": float, "Coverage": float},
}


class Row(NamedTuple):
    series: str
    task: int | None
    elapsed_s: float
    unix_s: float
    values: Values


def _counters(usage: StepRecord | Usage) -> Values:
    """What is reported as its increase over each interval."""
    read, written = usage.io.read_bytes, usage.io.write_bytes
    counters = {
        "CPUTime": usage.cpu.total_s,
        "ReadMB": None if read is None else read / 2**20,
        "WriteMB": None if written is None else written / 2**20,
    }
    if isinstance(usage, StepRecord):
        stalled = usage.pressure
        stalls = (
            stalled.cpu_some_s,
            stalled.memory_some_s,
            stalled.memory_full_s,
            stalled.io_some_s,
            stalled.io_full_s,
        )
        counters.update(zip(_STALLS, (usage.cpu.throttled_s, *stalls), strict=True))
    return counters


def _kib(count: int | None) -> int | None:
    return None if count is None else count // 1024


class RowMaker:
    """Keeps one earlier reading of each task, and nothing that grows with time."""

    def __init__(self, first: StepRecord) -> None:
        # By task (None: the step) and field: the last known value, and when it was read.
        self._earlier: dict[int | None, dict[str, tuple[float, float]]] = {}
        self._ended: set[int] = set()
        self._first_s = self._last_s = first.elapsed_s or 0.0
        # A step that was attached to did not begin at zero. If it came with no task, it has not yet been read either.
        self._from_zero = bool(first.tasks)
        for task, usage in self._usages(first):
            counters = _counters(usage).items()
            self._earlier[task] = {name: (value, self._first_s) for name, value in counters if value is not None}

    def _usages(self, record: StepRecord) -> list[tuple[int | None, StepRecord | Usage]]:
        return [(None, record), *((task.task_id, task) for task in record.tasks if task.task_id not in self._ended)]

    def rows(self, record: StepRecord, unix_s: float) -> list[Row]:
        elapsed_s = self._last_s if record.elapsed_s is None else record.elapsed_s
        rows = []
        for task, usage in self._usages(record):
            series = "Step" if task is None else "Task"
            values = self._values(task, usage, elapsed_s)
            rows.append(Row(series, task, elapsed_s, unix_s, {name: values[name] for name in FIELDS[series]}))
            if task is not None and (usage.exit.code, usage.exit.signal) != (None, None):
                self._ended.add(task)
        if (energy := record.energy).source:
            power = None if energy.node_watts is None else round(energy.node_watts)
            figures = (power, energy.node_joules, energy.joules, energy.coverage)
            rows.append(Row("Energy", None, elapsed_s, unix_s, dict(zip(FIELDS["Energy"], figures, strict=True))))
        self._last_s, self._from_zero = elapsed_s, True
        return rows

    def _values(self, task: int | None, usage: StepRecord | Usage, elapsed_s: float) -> Values:
        values: Values = {
            "CPUFrequency": usage.cpu.frequency_khz,
            "CPUUtilization": None,
            "RSS": _kib(usage.memory.current_bytes),
            "VMSize": _kib(usage.memory.virtual_bytes),
            "Pages": usage.memory.major_faults,
            "PeakRSS": _kib(usage.memory.interval_peak_bytes),
        }
        since_s = self._first_s if task in self._earlier else self._last_s
        earlier = self._earlier.setdefault(task, {})
        for name, total in _counters(usage).items():
            values[name] = None
            if total is not None and name not in earlier and not self._from_zero:
                earlier[name] = (total, elapsed_s)
            elif total is not None:
                before, before_s = earlier.get(name, (0.0, since_s))
                rise = max(total - before, 0.0)
                values[name] = round(rise, 6)
                earlier[name] = (before + rise, elapsed_s)
                if name == "CPUTime" and elapsed_s > before_s:
                    values["CPUUtilization"] = round(100 * rise / (elapsed_s - before_s), 2)
        return values
