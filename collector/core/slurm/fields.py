"""The columns that `stat` and `acct` share: Slurm's usage columns, and jobacct's own."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.devices import busy_share, filesystem_name, gpu_count, gpu_models, gpu_peak_bytes, gpu_sum
from jobacct.collector.core.record import StepRecord, Usage
from jobacct.collector.core.slurm import tres
from jobacct.collector.core.slurm.formats import (
    FormatOptions,
    format_count,
    format_cpu_time,
    format_disk,
    format_duration,
    format_energy,
    format_frequency,
    format_percent,
    format_size,
)
from jobacct.collector.core.slurm.table import Field
from jobacct.collector.core.slurm.tres import Direction

_Format = Callable[[Any, FormatOptions], str]
_STATISTICS = ("Ave", "Max", "MaxNode", "MaxTask", "Min", "MinNode", "MinTask", "Tot")
_GPU_MEMORY, _GPU_USE = -1, -2  # each cluster gives these TRES ids of its own
_GPU_TRES = (tres.Tres(_GPU_MEMORY, "gres", "gpumem"), tres.Tres(_GPU_USE, "gres", "gpuutil"))
_TRES_BY_NAME = sorted((*tres.STANDARD_TRES, *_GPU_TRES), key=attrgetter("label"))


def _plain(format_value: Callable[[Any], str]) -> _Format:
    return lambda value, _: format_value(value)


def _cpu(milliseconds: int, _: FormatOptions) -> str:
    return format_duration(milliseconds // 1000)


def _text(value: str | None, _: FormatOptions) -> str:
    return value or ""


def _gpu_figure(step: StepRecord, task: Usage, tres_id: int, current: bool) -> int | None:
    """Summed over the task's GPUs, as in Slurm. Its use is the mean over the run, where Slurm's is the highest poll."""
    if tres_id == _GPU_MEMORY or current or not task.gpus:
        key = "busy_percent" if tres_id == _GPU_USE else "memory_bytes" if current else "memory_peak_bytes"
        value = gpu_sum(task.gpus, key)
    else:
        value = (share := busy_share(task.gpus, step)) and 100 * share * len(task.gpus)
    return None if value is None else round(value)


def _readings(step: StepRecord, tres_id: int, direction: Direction, current: bool) -> list[tuple[int, Usage]]:
    if tres_id not in (_GPU_MEMORY, _GPU_USE):
        found = ((tres.task_figure(task, tres_id, direction, current=current), task) for task in step.tasks)
    elif step.gpus and direction == "input":
        found = ((_gpu_figure(step, task, tres_id, current), task) for task in step.tasks)
    else:
        return []
    return [(value, task) for value, task in found if value is not None]


def _statistic(
    tres_id: int, direction: Direction, statistic: str, show: _Format, step: StepRecord, options: FormatOptions
) -> str:
    """One of _STATISTICS over the tasks that have the figure. Of equal tasks, the first is named."""
    if tres_id == tres.ENERGY:
        return _energy_statistic(direction, statistic, step, options)
    summed = statistic in ("Ave", "Tot")
    readings = _readings(step, tres_id, direction, current=summed and tres.is_live(step))
    if not readings:
        return ""
    if summed:
        return show(sum(value for value, _ in readings) // (len(readings) if statistic == "Ave" else 1), options)
    value, task = (max if statistic.startswith("Max") else min)(readings, key=lambda reading: reading[0])
    if statistic.endswith("Node"):
        return task.node or step.node
    return str(task.task_id) if statistic.endswith("Task") else show(value, options)


def _energy_statistic(direction: Direction, statistic: str, step: StepRecord, options: FormatOptions) -> str:
    """Energy belongs to a node, so it has no task. A record of many nodes holds only their sum."""
    value = tres.step_energy(step, direction)
    if value is None or not step.tasks or statistic.endswith("Task"):
        return ""
    if statistic in ("Ave", "Tot"):
        return format_size(value // (len(step.tasks) if statistic == "Ave" else 1), options)
    if tres.spans_nodes(step):
        return ""
    return step.node if statistic.endswith("Node") else format_size(value, options)


def _tres_usage(direction: Direction, statistic: str, step: StepRecord, options: FormatOptions) -> str:
    shows: dict[int, _Format] = {tres.CPU: _cpu, _GPU_USE: _plain(format_count)}
    cells = (
        (row.label, _statistic(row.id, direction, statistic, shows.get(row.id, format_size), step, options))
        for row in _TRES_BY_NAME
    )
    return ",".join(f"{label}={cell}" for label, cell in cells if cell)


def _family(
    noun: str, tres_id: int, direction: Direction, show: _Format, widths: tuple[int, ...], extreme: str = "Max"
) -> Iterator[Field]:
    """MaxRSS, MaxRSSNode, MaxRSSTask and AveRSS, or their like."""
    names = (extreme, ""), (extreme, "Node"), (extreme, "Task"), ("Ave", "")
    for (prefix, suffix), width in zip(names, widths, strict=True):
        yield Field(prefix + noun + suffix, width, partial(_statistic, tres_id, direction, prefix + suffix, show))


def _tres_fields() -> Iterator[Field]:
    for direction, word in zip(tres.DIRECTIONS, ("In", "Out"), strict=True):
        for statistic in _STATISTICS:
            name = f"TRESUsage{word}{statistic}"
            yield Field(name, len(name), partial(_tres_usage, direction, statistic))


def _key(name: str, key: str, show: _Format) -> Field:
    """A column that shows one key of the record."""
    read = attrgetter(key)
    return Field(name, max(10, len(name)), lambda step, options: show(read(step), options))


def _slurm_fields(disk: _Format, disk_average_width: int) -> tuple[Field, ...]:
    """In the order of sstat's default output."""
    return (
        *_family("VMSize", tres.VMEM, "input", format_size, (10, 14, 14, 10)),
        *_family("RSS", tres.MEM, "input", format_size, (10, 10, 10, 10)),
        *_family("Pages", tres.PAGES, "input", format_size, (8, 12, 14, 10)),
        *_family("CPU", tres.CPU, "input", _cpu, (10, 10, 10, 10), "Min"),
        Field("NTasks", 8, lambda step, _: format_count(len(step.tasks) or None)),
        _key("AveCPUFreq", "cpu.frequency_khz", format_frequency),
        _key("ConsumedEnergy", "energy.node_joules", format_energy),
        *_family("DiskRead", tres.DISK, "input", disk, (12, 15, 15, disk_average_width)),
        *_family("DiskWrite", tres.DISK, "output", disk, (12, 16, 16, disk_average_width)),
        *_tres_fields(),
    )


def _allocated_tres(step: StepRecord, options: FormatOptions) -> str:
    """Without a request, Slurm's default of a CPU for each task."""
    asked = requested(step)
    cells = {
        "cpu": math.ceil(asked.cpus or len(step.tasks) or 1),
        "gres/gpu": gpu_count(step),
        "mem": asked.mem_bytes and format_size(math.ceil(asked.mem_bytes / 2**20), options, "M"),
        "node": step.node.count(",") + 1,
    }
    return ",".join(f"{label}={cell}" for label, cell in cells.items() if cell)


def _of_gpus(name: str, read: Callable[[StepRecord], Any], show: _Format, width: int = 10) -> Field:
    return Field(name, width, lambda step, options: show(read(step), options) if step.gpus else "")


def _by_filesystem(key: str, step: StepRecord, options: FormatOptions) -> str:
    """As a list of TRES is written. A mount point may hold the list's own separators."""
    escapes = {ord(char): f"\\x{ord(char):02x}" for char in ",="}
    sizes = ((filesystem_name(one), getattr(one, key)) for one in step.io.filesystems or ())
    return ",".join(f"{name.translate(escapes)}={format_size(size, options)}" for name, size in sizes if size)


JOB_ID = Field("JobID", 12, lambda step, _: f"{step.job}.{step.step}" if step.step else step.job, "left")

_JOB_FIELDS = (
    Field("ConsumedEnergyRaw", 17, lambda step, _: format_count(tres.step_energy(step, "input"))),
    _key("UserCPU", "cpu.user_s", _plain(format_cpu_time)),
    _key("SystemCPU", "cpu.system_s", _plain(format_cpu_time)),
    _key("TotalCPU", "cpu.total_s", _plain(format_cpu_time)),
    _key("Elapsed", "elapsed_s", _plain(format_duration)),
    _key("Suspended", "suspended_s", _plain(format_duration)),
    _key("State", "state", _text),
    _key("NodeList", "node", _text)._replace(width=15),
)
_OWN_FIELDS = (
    _key("PeakMem", "memory.peak_bytes", format_size),
    _key("CurrentMem", "memory.current_bytes", format_size),
    _key("PeakCharged", "memory.charged_peak_bytes", format_size),
    _key("PeakSwap", "memory.swap_peak_bytes", format_size),
    _key("OOMKills", "memory.oom_kills", _plain(format_count)),
    _key("BlockRead", "io.block_read_bytes", format_size),
    _key("BlockWrite", "io.block_write_bytes", format_size),
    _key("Throttled", "cpu.throttled_s", _plain(format_cpu_time)),
    _key("Processes", "processes.count", _plain(format_count)),
    _key("PeakProcesses", "processes.peak", _plain(format_count)),
    _key("EnergyShare", "energy.joules", format_energy),
    _key("Tracker", "quality.tracker", _text),
    _key("LostEvents", "quality.lost_events", _plain(format_count)),
)
_MORE_FIELDS = (*_JOB_FIELDS, *(field._replace(own=True) for field in _OWN_FIELDS))
_DEVICE_FIELDS = (
    Field("GPUs", 5, lambda step, _: "" if step.gpus is None else str(len(step.gpus))),
    _of_gpus("GPUModel", lambda step: gpu_models(step.gpus or ()), _text, 24),
    _of_gpus("GPUTime", lambda step: gpu_sum(step.gpus, "busy_s"), _plain(format_cpu_time)),
    _of_gpus("GPUUtil", lambda step: busy_share(step.gpus, step), _plain(format_percent), 7),
    _of_gpus("PeakGPUMem", lambda step: gpu_peak_bytes(step.gpus), format_size),
    _of_gpus("GPUEnergy", lambda step: gpu_sum(step.gpus, "joules"), format_energy),
    Field("FSRead", 30, partial(_by_filesystem, "read_bytes")),
    Field("FSWrite", 30, partial(_by_filesystem, "write_bytes")),
    _key("NetSent", "network.sent_bytes", format_size),
    _key("NetReceived", "network.received_bytes", format_size),
    _key("EnergyScope", "energy.scope", _text)._replace(width=12),
)
# These go last, so that the older columns of ALL keep their places.
DEVICE_FIELDS = tuple(field._replace(own=True) for field in _DEVICE_FIELDS)

# The two tools differ in one respect: sacct's disk columns start from MiB, and sstat's from bytes.
USAGE_FIELDS = (*_slurm_fields(format_disk, 14), *_MORE_FIELDS)

_SSTAT = _slurm_fields(format_size, 12)
_AFTER_FREQUENCY = [field.name for field in _SSTAT].index("AveCPUFreq") + 1
# Always blank, as jobacct sets no frequency. They keep the later columns where scripts expect them.
_REQUESTED_FREQUENCY = [Field(f"ReqCPUFreq{what}", 13, lambda *_: "") for what in ("Min", "Max", "Gov")]
_SSTAT_DEFAULT = (JOB_ID, *_SSTAT[:_AFTER_FREQUENCY], *_REQUESTED_FREQUENCY, *_SSTAT[_AFTER_FREQUENCY:])
SSTAT_FIELDS = (*_SSTAT_DEFAULT, *_MORE_FIELDS, Field("AllocTRES", 10, _allocated_tres))
SSTAT_DEFAULT = ",".join(field.name for field in _SSTAT_DEFAULT)
