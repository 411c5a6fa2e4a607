"""`srun jobacct run` on a node with the service measures the same work twice. The service's record is the one kept."""

import math
import re
from collections.abc import Iterable

from jobacct.collector.core.ending import is_provisional
from jobacct.collector.core.record import StepRecord

_SLURMS_CGROUP = re.compile(r"slurmstepd\.scope/[^/]+/step_[^/]+/user\Z")


def is_slurms(record: StepRecord) -> bool:
    """Whether it accounts for the whole of one of Slurm's own step cgroups."""
    return bool(_SLURMS_CGROUP.search(record.container.path or ""))


def runs_inside(record: StepRecord, slurms: Iterable[StepRecord]) -> bool:
    """Whether one of these records of Slurm's steps covers `record` from its start."""
    start = record.start_unix_s or 0
    return not is_slurms(record) and any(
        (outer.job, outer.uid, _host(outer)) == (record.job, record.uid, _host(record))
        and (outer.start_unix_s or 0) <= start <= _end(outer)
        for outer in slurms
    )


def _host(record: StepRecord) -> str:
    return record.node.partition(".")[0]


def _end(record: StepRecord) -> float:
    if is_provisional(record):
        return (record.start_unix_s or 0) + (record.elapsed_s or 0)
    return record.end_unix_s or math.inf
