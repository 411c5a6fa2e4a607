"""The live view of `jobacct stat --watch`."""

import sys
import time
from collections.abc import Iterable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from jobacct.collector.core.devices import gpu_sum, used_network
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.text import format_bytes, format_seconds, printable

_GPU, _NETWORK = ("GPUs", "GPU mem"), ("Recv/s", "Sent/s")
_COLUMNS = (
    *("Step", "State", "Time", "CPUs", "Memory", "Peak", "Limit", "Read/s", "Write/s"),
    *(*_NETWORK, *_GPU, "Procs", "Command"),
)
_LEFT = ("Step", "State", "Command")
_FIRST_TO_GO = ("Limit", *_NETWORK, "Read/s", "Write/s", "Procs")


def _rate(now: float | None, before: float | None, seconds: float) -> float | None:
    return None if now is None or seconds <= 0 else max(now - (before or 0), 0) / seconds


def _row(record: StepRecord, before: StepRecord) -> list[str]:
    """Rates are since the previous frame, or since the start in the first."""
    seconds = (record.elapsed_s or 0) - (before.elapsed_s or 0)
    cpus = _rate(record.cpu.total_s, before.cpu.total_s, seconds)
    sizes = (
        record.memory.current_bytes,
        record.memory.peak_bytes,
        record.limits.mem_bytes,
        _rate(record.io.read_bytes, before.io.read_bytes, seconds),
        _rate(record.io.write_bytes, before.io.write_bytes, seconds),
        _rate(record.network.received_bytes, before.network.received_bytes, seconds),
        _rate(record.network.sent_bytes, before.network.sent_bytes, seconds),
    )
    percent, held = (gpu_sum(record.gpus or None, key) for key in ("busy_percent", "memory_bytes"))
    return [
        f"{record.job}.{record.step}",
        record.state,
        format_seconds(record.elapsed_s),
        "-" if cpus is None else f"{cpus:.2f}",
        *("-" if size is None else format_bytes(size) for size in sizes),
        "-" if percent is None else f"{percent / 100:.2f}/{len(record.gpus or ())}",
        "-" if held is None else format_bytes(held),
        "-" if record.processes.running is None else str(record.processes.running),
        " ".join(record.command)[:200],
    ]


def _frame(records: list[StepRecord], earlier: dict[tuple[str, str], StepRecord], width: int) -> Text:
    """As plain Text, so that a job's brackets are not taken for markup."""
    rows = [map(printable, _row(one, earlier.get((one.job, one.step), StepRecord()))) for one in records]
    columns = {}
    for cells in zip(_COLUMNS, *rows, strict=True):
        pad = str.ljust if cells[0] in _LEFT else str.rjust
        columns[cells[0]] = [pad(cell, max(map(len, cells))) for cell in cells]
    has_traffic = any(map(used_network, records))
    for name in _GPU * (not any(record.gpus for record in records)) + _NETWORK * (not has_traffic):
        del columns[name]
    for name in _FIRST_TO_GO:
        if sum(len(cells[0]) + 2 for key, cells in columns.items() if key != "Command") + len("Command") > width:
            columns.pop(name, None)
    header, *lines = ("  ".join(cells).rstrip() for cells in zip(*columns.values(), strict=True))
    body = "\n".join(lines) or "no step is running"
    return Text.assemble((header, "bold"), "\n", body, no_wrap=True, overflow="ellipsis")


def watch(frames: Iterable[list[StepRecord]], interval_s: float) -> None:
    console, earlier = Console(), dict[tuple[str, str], StepRecord]()
    with Live(console=console, auto_refresh=False) as live:
        for records in frames:
            if console.is_terminal:
                live.update(_frame(records, earlier, console.width), refresh=True)
            else:
                print(_frame(records, earlier, sys.maxsize).plain, flush=True)
            earlier = {(record.job, record.step): record for record in records}
            time.sleep(interval_s)
