"""A record's GPUs, file systems and network: their totals and names, for every view alike. Every launch loads it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from jobacct.collector.core.record import LIVE_STATES, Filesystem, Gpu, StepRecord
from jobacct.collector.core.text import clipped

_LONGEST_NAME = 60
_SHORTEST_S = 1e-6
_TRIFLING_GAP = 0.01  # of the run, as when a driver is slow to start


def gpu_sum(gpus: Sequence[Gpu] | None, key: str) -> Any:
    """Unknown if no GPU is metered, or if one lacks the figure."""
    values = [getattr(gpu, key) for gpu in gpus or ()]
    return None if gpus is None or None in values else sum(values)


def gpu_peak_bytes(gpus: Sequence[Gpu] | None) -> int | None:
    """Of the fullest one, since that decides which model will do."""
    peaks = [gpu.memory_peak_bytes for gpu in gpus or ()]
    return None if None in peaks else max((peak or 0 for peak in peaks), default=None)


def fullest_gpu_size(gpus: Sequence[Gpu]) -> int | None:
    """The memory of the one that `gpu_peak_bytes` speaks of."""
    return max(gpus, key=lambda gpu: gpu.memory_peak_bytes or 0).memory_total_bytes


def busy_share(gpus: Sequence[Gpu] | None, record: StepRecord) -> float | None:
    """The mean share of the run in which they were busy. Steps that overlap on one cannot take it past the whole."""
    is_timed = record.state in LIVE_STATES or (record.state != "LOST" and record.end_unix_s is not None)
    elapsed_s = (record.elapsed_s or 0) * is_timed
    if not gpus or elapsed_s < _SHORTEST_S or gpu_sum(gpus, "busy_s") is None:
        return None
    return sum(min(max(gpu.busy_s or 0, 0) / elapsed_s, 1) for gpu in gpus) / len(gpus)


def is_unused(gpu: Gpu) -> bool:
    return gpu.busy_s == 0 and gpu.memory_peak_bytes == 0


def has_gpu_gap(record: StepRecord) -> bool:
    """Whether its GPUs may have done much more than it shows."""
    return not record.quality.complete or (record.quality.gpu_gap_s or 0) > _TRIFLING_GAP * (record.elapsed_s or 0)


def unused_text(record: StepRecord) -> str:
    return "not seen in use" if has_gpu_gap(record) else "never used"


def used_gpus(record: StepRecord) -> list[Gpu]:
    """Those on which it is known to have run or held something."""
    return [gpu for gpu in record.gpus or () if gpu.busy_s or gpu.memory_peak_bytes]


def allocated_gpus(record: StepRecord) -> list[Gpu]:
    return [gpu for gpu in record.gpus or () if gpu.allocated]


def gpu_count(record: StepRecord) -> int | None:
    """How many it was given, by the scheduler's word or else the meter's."""
    return record.request.gpus or len(allocated_gpus(record)) or None


def gpus_text(count: int) -> str:
    return f"{count:,} GPU{'s' * (count != 1)}"


def gpu_label(gpu: Gpu) -> str:
    """Its index on its node, such as "3", or "3/5" for a MIG instance."""
    whole = clipped(gpu.uuid, _LONGEST_NAME) if gpu.index is None else str(gpu.index)
    return whole if gpu.instance is None else f"{whole}/{gpu.instance}"


def gpu_models(gpus: Sequence[Gpu]) -> str:
    """Such as "8 x NVIDIA H100"."""
    counts = Counter(clipped(gpu.name or "GPU", _LONGEST_NAME) for gpu in gpus).most_common()
    names = [name if len(gpus) == 1 else f"{count:,} x {name}" for name, count in counts[:3]]
    return ", ".join(names) + ", ..." * (len(counts) > 3)


def filesystem_name(filesystem: Filesystem) -> str:
    """No mount point starts with a bracket."""
    return filesystem.mount or f"({filesystem.type or 'others'})"


def moved_bytes(filesystem: Filesystem) -> int:
    return filesystem.read_bytes + filesystem.write_bytes


def used_network(record: StepRecord) -> bool:
    return bool(record.network.sent_bytes or record.network.received_bytes)


def metered_s(span_s: float, coverage: float, scope: str | None) -> float:
    """The time that a meter's joules are of. While some GPUs go unread, the rest of the meter still counts."""
    return span_s if "gpu" in (scope or "") else span_s * coverage
