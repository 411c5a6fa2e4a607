"""Turns cumulative step records into rows. Field names and units are those of Slurm's profiles, where it has them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jobacct.collector.core.devices import filesystem_name, gpu_sum, used_network
from jobacct.collector.core.figures import sum_filesystems
from jobacct.collector.core.record import Gpu, StepRecord, Usage

Values = dict[str, float | None]
_Owner = int | tuple[str, str | None] | None
_PERCENTAGES = {"CPUTime": "CPUUtilization", "GPUTime": "GPUUtilization"}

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
    "Network": {"InMB": float, "OutMB": float},
    "Filesystem": {"ReadMB": float, "WriteMB": float},
    "GPU": {"GPUPower": float, "GPUJoules": float},
}
# These follow all the other columns of the series "Task", "Step" and "GPU", where GPUs are metered.
GPU_FIELDS = ("GPUMemMB", "GPUUtilization")


class Row(NamedTuple):
    series: str
    task: int | None
    elapsed_s: float
    unix_s: float
    values: Values
    device: str | None = None  # a mount point, or a GPU's UUID


def _counters(usage: StepRecord | Usage) -> Values:
    """What is reported as its increase over each interval."""
    counters = {
        "CPUTime": usage.cpu.total_s,
        "ReadMB": _mib(usage.io.read_bytes),
        "WriteMB": _mib(usage.io.write_bytes),
        "GPUTime": gpu_sum(usage.gpus, "busy_s"),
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


def _levels(usage: StepRecord | Usage) -> Values:
    return {
        "CPUFrequency": usage.cpu.frequency_khz,
        "RSS": _kib(usage.memory.current_bytes),
        "VMSize": _kib(usage.memory.virtual_bytes),
        "Pages": usage.memory.major_faults,
        "PeakRSS": _kib(usage.memory.interval_peak_bytes),
    }


def _device_counters(record: StepRecord) -> Iterator[tuple[tuple[str, str | None], Values]]:
    """By series and device, for those that the step has or has used."""
    network = record.network
    if used_network(record):
        yield ("Network", None), {"InMB": _mib(network.received_bytes), "OutMB": _mib(network.sent_bytes)}
    named = (replace(one, mount=filesystem_name(one), type=None) for one in record.io.filesystems or ())
    for one in sum_filesystems(named):
        yield ("Filesystem", one.mount), {"ReadMB": _mib(one.read_bytes), "WriteMB": _mib(one.write_bytes)}
    for gpu in record.gpus or ():
        yield ("GPU", gpu.uuid), {"GPUTime": gpu.busy_s}


def _gpu_values(gpus: Sequence[Gpu] | None, rises: Values) -> Values:
    return {"GPUMemMB": _mib(gpu_sum(gpus, "memory_bytes")), "GPUUtilization": rises.get("GPUUtilization")}


def _mib(count: int | None) -> float | None:
    return None if count is None else count / 2**20


def _kib(count: int | None) -> int | None:
    return None if count is None else count // 1024


class RowMaker:
    """Keeps one earlier reading of each task, and nothing that grows with time."""

    def __init__(self, first: StepRecord) -> None:
        # By task (None: the step) or device, and by field: the last known value, and when it was read.
        self._earlier: dict[_Owner, dict[str, tuple[float, float]]] = {}
        self._ended: set[int] = set()
        self._first_s = self._last_s = first.elapsed_s or 0.0
        # A step that was attached to did not begin at zero. If it came with no task, it has not yet been read either.
        self._from_zero = bool(first.tasks)
        owners = ((task, _counters(usage)) for task, usage in self._usages(first))
        for owner, counters in (*owners, *_device_counters(first)):
            known = ((name, value) for name, value in counters.items() if value is not None)
            self._earlier[owner] = {name: (value, self._first_s) for name, value in known}

    def _usages(self, record: StepRecord) -> list[tuple[int | None, StepRecord | Usage]]:
        return [(None, record), *((task.task_id, task) for task in record.tasks if task.task_id not in self._ended)]

    def rows(self, record: StepRecord, unix_s: float) -> list[Row]:
        elapsed_s = self._last_s if record.elapsed_s is None else record.elapsed_s
        rows = []
        for task, usage in self._usages(record):
            series = "Step" if task is None else "Task"
            found = _levels(usage) | self._rises(task, _counters(usage), elapsed_s)
            values = {name: found.get(name) for name in FIELDS[series]}
            values |= {} if record.gpus is None else _gpu_values(usage.gpus, found)
            rows.append(Row(series, task, elapsed_s, unix_s, values))
            if task is not None and (usage.exit.code, usage.exit.signal) != (None, None):
                self._ended.add(task)
        if (energy := record.energy).source:
            power = None if energy.node_watts is None else round(energy.node_watts)
            figures = (power, energy.node_joules, energy.joules, energy.coverage)
            rows.append(Row("Energy", None, elapsed_s, unix_s, dict(zip(FIELDS["Energy"], figures, strict=True))))
        gpus = {gpu.uuid: gpu for gpu in record.gpus or ()}
        for (series, device), counters in _device_counters(record):
            values = self._rises((series, device), counters, elapsed_s)
            if series == "GPU":
                gpu = gpus[device or ""]
                values = {"GPUPower": gpu.watts, "GPUJoules": gpu.joules} | _gpu_values([gpu], values)
            if series != "Filesystem" or any(values.values()):
                rows.append(Row(series, None, elapsed_s, unix_s, values, device))
        self._last_s, self._from_zero = elapsed_s, True
        return rows

    def _rises(self, owner: _Owner, counters: Values, elapsed_s: float) -> Values:
        values: Values = {}
        since_s = self._first_s if owner in self._earlier else self._last_s
        earlier = self._earlier.setdefault(owner, {})
        for name, total in counters.items():
            values[name] = None
            if total is not None and name not in earlier and not self._from_zero:
                earlier[name] = (total, elapsed_s)
            elif total is not None:
                before, before_s = earlier.get(name, (0.0, since_s))
                rise = max(total - before, 0.0)
                values[name] = round(rise, 6)
                earlier[name] = (before + rise, elapsed_s)
                if name in _PERCENTAGES and elapsed_s > before_s:
                    values[_PERCENTAGES[name]] = round(100 * rise / (elapsed_s - before_s), 2)
        return values
