"""Slurm's gres/gpumem and gres/gpuutil. Each is a sum over a task's GPUs, whose highest value Slurm keeps."""

from collections.abc import Sequence
from typing import NamedTuple

from jobacct.collector.core.devices import gpu_sum
from jobacct.collector.core.record import Gpu

GPU_TRES = ("gres/gpumem", "gres/gpuutil")


class GpuUse(NamedTuple):
    memory_bytes: int | None = None
    memory_peak_bytes: int | None = None
    busy_percent: int | None = None
    busy_peak_percent: int | None = None

    def of(self, label: str) -> tuple[int | None, int | None]:
        """The latest value of one of `GPU_TRES`, and its highest."""
        return self[:2] if label == GPU_TRES[0] else self[2:]


def gpu_use(gpus: Sequence[Gpu] | None, elapsed_s: float | None) -> GpuUse:
    """A record keeps no peak of the busy share. It is at least the latest reading, and at least the mean."""
    busy_s, percent = gpu_sum(gpus, "busy_s"), gpu_sum(gpus, "busy_percent")
    mean = min(100 * busy_s / elapsed_s, 100 * len(gpus or ())) if busy_s and elapsed_s else None
    peak = max(percent or 0, mean or 0) or (0 if busy_s == 0 else None)
    figures = gpu_sum(gpus, "memory_bytes"), gpu_sum(gpus, "memory_peak_bytes"), percent, peak
    return GpuUse(*(None if figure is None else round(figure) for figure in figures))
