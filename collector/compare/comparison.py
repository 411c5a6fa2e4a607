"""The three measurements side by side, with the causes that the evidence shows. Field names are the JSON keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from resource import struct_rusage

from jobacct.collector.compare.polling import PollingWitness
from jobacct.collector.core.record import Part, Source, StepRecord
from jobacct.collector.core.text import format_bytes, format_seconds

LABELS = {
    "cpu.total_s": "CPU time",
    "memory.peak_bytes": "memory peak",
    "io.read_bytes": "read",
    "io.write_bytes": "written",
    "memory.major_faults": "major faults",
    "processes.count": "processes",
}
_AGREEMENT = 0.03
# Below these, a difference is the clock's tick or the loader's few pages.
_NOISE = {"cpu.total_s": 0.02, "memory.peak_bytes": 2 << 20, "io.read_bytes": 1 << 16, "io.write_bytes": 1 << 16}


@dataclass(slots=True)
class Cause(Part):
    method: str = ""  # "polling" or "rusage"
    kind: str = ""
    amount: float | None = None  # what it adds to that method's figure, in the figure's unit: negative if it hides
    text: str = ""


@dataclass(slots=True)
class ComparedFigure(Part):
    kernel: float | None = None
    kernel_source: Source | None = None
    polling: float | None = None
    rusage: float | None = None
    causes: list[Cause] = field(default_factory=list)


@dataclass(slots=True)
class Comparison(Part):
    schema: int = 1
    poll_interval_s: float = 0
    polls: int = 0
    figures: dict[str, ComparedFigure] = field(default_factory=dict)
    record: StepRecord = field(default_factory=StepRecord)


def format_figure(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    return format_seconds(value) if key.endswith("_s") else format_bytes(value) if "bytes" in key else f"{value:,.0f}"


def differs(key: str, kernel: float | None, other: float | None) -> bool:
    return kernel is not None and other is not None and _matters(key, other - kernel, kernel)


def _matters(key: str, amount: float, kernel: float) -> bool:
    return abs(amount) > max(_AGREEMENT * kernel, _NOISE.get(key, 0))


def compare(
    record: StepRecord, witness: PollingWitness, rusages: Sequence[struct_rusage], interval_s: float
) -> Comparison:
    waited: dict[str, float] = {}
    if rusages:
        waited["cpu.total_s"] = round(sum(one.ru_utime + one.ru_stime for one in rusages), 6)
        waited["memory.peak_bytes"] = max(one.ru_maxrss for one in rusages) * 1024
        waited["memory.major_faults"] = sum(one.ru_majflt for one in rusages)
    comparison = Comparison(poll_interval_s=interval_s, polls=witness.polls, record=record)
    for key in LABELS:
        part, _, name = key.partition(".")
        kernel, source = getattr(getattr(record, part), name), record.quality.sources.get(key)
        figure = comparison.figures[key] = ComparedFigure(kernel, source, witness.figures.get(key), waited.get(key))
        if kernel is None:
            continue
        if figure.polling is None:
            figure.causes = [] if witness.polls else [Cause("polling", "no_poll", None, "it ended before any poll")]
        elif differs(key, kernel, figure.polling):
            figure.causes += _polling_causes(key, figure, witness)
        if differs(key, kernel, figure.rusage):
            figure.causes += _rusage_causes(key, figure, record, witness)
        figure.causes = [one for one in figure.causes if one.amount is None or _matters(key, one.amount, kernel)]
    return comparison


def _processes(count: int) -> str:
    return f"{count:,} process" + "es" * (count != 1)


def _polling_causes(key: str, figure: ComparedFigure, witness: PollingWitness) -> Iterator[Cause]:
    assert figure.kernel is not None and figure.polling is not None
    missed = witness.never_seen
    unseen = f"never saw {_processes(missed.count)}, which lived between polls or had lost their parents"
    if key == "processes.count":
        yield Cause("polling", "unseen_processes", -missed.count, unseen)
    elif key == "cpu.total_s":
        yield Cause("polling", "unseen_processes", -round(missed.cpu_s, 6), unseen)
        late_s = round(witness.cpu_after_last_poll_s, 6)
        yield Cause("polling", "after_last_poll", -late_s, "processes ran on after the last poll that saw them")
    elif key == "memory.peak_bytes" and (peak := witness.peak):
        yield Cause("polling", "file_pages", peak.file_bytes, "RSS includes mapped files, which are page cache")
        if peak.held_bytes is None:
            return
        if (twice := peak.rss_bytes - peak.file_bytes - peak.held_bytes) > 0:
            yield Cause("polling", "shared_pages", twice, "shared pages were counted once for each process")
        if (spike := figure.kernel - peak.held_bytes) > 0:
            text = "a spike fell between polls, or the memory was in an orphan or in tmpfs"
            yield Cause("polling", "missed_peak", -spike, text)
    elif key.startswith("io.") and figure.polling < figure.kernel:
        text = "it came after the last poll, or from processes that no polled parent reaped"
        yield Cause("polling", "missed_io", figure.polling - figure.kernel, text)


def _rusage_causes(key: str, figure: ComparedFigure, record: StepRecord, witness: PollingWitness) -> Iterator[Cause]:
    assert figure.kernel is not None and figure.rusage is not None
    gap = figure.rusage - figure.kernel
    if key == "cpu.total_s" and gap < 0:
        orphans = witness.unwaited()
        text = f"{_processes(orphans.count)} outlived a parent, so no wait passed the time up"
        yield Cause("rusage", "unwaited_processes", -round(orphans.cpu_s, 6), text)
    elif key == "memory.peak_bytes" and gap < 0 and (record.processes.peak or 0) > 1:
        yield Cause("rusage", "largest_process", gap, "ru_maxrss is the largest process waited for, never a sum")
    elif key == "memory.peak_bytes" and gap > 0 and figure.kernel_source != "sampled":
        yield Cause("rusage", "file_pages", gap, "ru_maxrss includes mapped files, which are page cache")
