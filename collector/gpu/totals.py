"""The energy of the node's GPUs, for the meter that shares out the node's."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from jobacct.collector.host.folders import names_in, runtime_dir


class GpuJoules(NamedTuple):
    """Totals that never fall within one `epoch`. What is neither a step's nor other work's is idle."""

    epoch: str
    time: float  # of the reading, by the monotonic clock
    all_j: float  # of every GPU that can be read
    steps_j: float  # of all steps, ended ones too; one inside another counts once
    other_j: float  # of processes that are in no step
    by_step: Mapping[str, float]  # of the steps that run, by `Subject.key`
    unread: int = 0  # how many GPUs this reading lacks, because they are lost or their driver failed


def read_totals() -> GpuJoules | None:
    """As the node's reader last published them. None where no GPU is metered. It never waits or raises."""
    if not names_in(f"{runtime_dir()}/gpu"):
        return None
    from jobacct.collector.gpu.folder import GpuFolder, own_path

    try:
        folder = GpuFolder(own_path())
        return GpuJoules(*json.loads(folder.read("totals"))) if folder.reader().is_running() else None
    except (OSError, ValueError, TypeError):
        return None
