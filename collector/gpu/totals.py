"""The energy of the node's GPUs, for the meter that shares out the node's."""

from collections.abc import Mapping
from typing import NamedTuple


class GpuJoules(NamedTuple):
    """Totals that never fall within one `epoch`. What is neither a step's nor other work's is idle."""

    epoch: str
    time: float  # of the reading, by the monotonic clock
    all_j: float  # of every GPU that can be read
    steps_j: float  # of all steps, ended ones too; one inside another counts once
    other_j: float  # of processes that are in no step
    by_step: Mapping[str, float]  # of the steps that run, by `Subject.key`
