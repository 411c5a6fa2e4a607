"""A job's GPUs and file systems as tables, for the text report and the page alike. Nothing is escaped yet."""

from typing import NamedTuple

from jobacct.collector.core.devices import busy_share, filesystem_name, gpu_label, is_unused, moved_bytes, unused_text
from jobacct.collector.core.record import Gpu, StepRecord
from jobacct.collector.core.text import clipped, format_bytes, format_seconds
from jobacct.collector.reports.figures import energy_text
from jobacct.collector.reports.tree_text import bytes_cell

_MOST_GPUS = 16
_BUSIEST_SHOWN = 4
_MOST_SQUARES = 4096
_LONGEST_NAME = 48


class DeviceRow(NamedTuple):
    names: tuple[str, ...]
    figures: tuple[str, ...]
    share: float | None


class DeviceTable(NamedTuple):
    title: str
    header: DeviceRow
    share_title: str
    rows: list[DeviceRow]
    note: str


class Square(NamedTuple):
    """One GPU in the picture of them all."""

    tip: str
    share: float | None
    unused: bool


def _shortened(path: str) -> str:
    """Mount points differ at their ends."""
    return path if len(path) <= _LONGEST_NAME else "..." + path[3 - _LONGEST_NAME :]


def _gpu_row(gpu: Gpu, total: StepRecord) -> DeviceRow:
    label = gpu_label(gpu) + " (not given)" * (gpu.allocated is False and any(g.allocated for g in total.gpus or ()))
    busy = unused_text(total) if is_unused(gpu) else "-" if gpu.busy_s is None else format_seconds(gpu.busy_s)
    joules = "-" if gpu.joules is None else energy_text(gpu.joules)
    return DeviceRow(
        (*[gpu.node or "-"] * ("," in total.node), label, clipped(gpu.name or "-", _LONGEST_NAME)),
        (busy, bytes_cell(gpu.memory_peak_bytes), bytes_cell(gpu.memory_total_bytes), joules),
        busy_share([gpu], total),
    )


def gpu_table(total: StepRecord) -> DeviceTable | None:
    if not (gpus := total.gpus):
        return None
    note = ""
    if len(gpus) > _MOST_GPUS:
        ranked = sorted(gpus, key=lambda gpu: (-(gpu.busy_s or 0), gpu.busy_s is not None))
        least = _MOST_GPUS - _BUSIEST_SHOWN
        note = f"The {_BUSIEST_SHOWN} busiest and the {least} least busy of {len(gpus):,}; --json lists them all."
        gpus = ranked[:_BUSIEST_SHOWN] + ranked[-least:]
    names = (*["Node"] * ("," in total.node), "GPU", "Model")
    header = DeviceRow(names, ("Busy", "Peak memory", "Size", "Energy"), None)
    return DeviceTable("GPUs", header, "Of the run", [_gpu_row(gpu, total) for gpu in gpus], note)


def gpu_squares(total: StepRecord) -> list[list[Square]]:
    """By node, for a job whose table cannot list them all."""
    nodes: dict[str | None, list[Square]] = {}
    for gpu in total.gpus if total.gpus and _MOST_GPUS < len(total.gpus) <= _MOST_SQUARES else ():
        share = busy_share([gpu], total)
        use = unused_text(total) if is_unused(gpu) else "busy time unknown" if share is None else f"{share:.0%} busy"
        tip = f"GPU {gpu_label(gpu)} on {gpu.node or total.node}: {use}"
        nodes.setdefault(gpu.node, []).append(Square(tip, share, is_unused(gpu)))
    return list(nodes.values())


def filesystem_table(total: StepRecord, most: int) -> DeviceTable | None:
    if not (used := [one for one in total.io.filesystems or () if moved_bytes(one) > 0]):
        return None
    whole = sum(map(moved_bytes, used))
    rows = [
        DeviceRow(
            (_shortened(filesystem_name(one)), clipped(one.type or "-", _LONGEST_NAME)),
            (bytes_cell(one.read_bytes), bytes_cell(one.write_bytes)),
            moved_bytes(one) / whole,
        )
        for one in used[:most]
    ]
    rest = used[most:]
    note = f"{len(rest):,} more moved {format_bytes(sum(map(moved_bytes, rest)))}; --json lists them all." * bool(rest)
    header = DeviceRow(("Mount", "Type"), ("Read", "Written"), None)
    return DeviceTable("File systems", header, "Of the bytes", rows, note)
