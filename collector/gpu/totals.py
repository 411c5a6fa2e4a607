"""The energy of the node's GPUs, for the meter that shares out the node's."""

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from jobacct.collector.host.folders import runtime_dir


class GpuJoules(NamedTuple):
    """Totals that never fall within one `epoch`. What is neither a step's nor other work's is idle."""

    epoch: str
    time: float  # of the reading, by the monotonic clock
    all_j: float  # of every GPU that can be read
    steps_j: float  # of all steps, ended ones too; one inside another counts once
    other_j: float  # of processes that are in no step
    by_step: Mapping[str, float]  # of the steps that run, by `Subject.key`


def read_totals() -> GpuJoules | None:
    """As the node's reader last published them. None where no GPU is metered. It never waits or raises."""
    try:
        with open(os.path.join(runtime_dir(), "gpu/totals.json"), "rb") as file:
            return GpuJoules(*json.load(file))
    except (OSError, ValueError, TypeError):
        return None
