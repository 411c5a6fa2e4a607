"""What a job asked for, which Slurm may enforce as something else, and which of Slurm's limits a cgroup holds."""

import re
from dataclasses import replace
from typing import Literal

from jobacct.collector.core.record import Limits, StepRecord

_SLURMS_LIMITED = re.compile(r"slurmstepd\.scope/(?:job_[0-9]+|s[0-9A-Z]{13})(/step_[^/]+/user)?\Z")


def requested(record: StepRecord) -> Limits:
    """The request to the scheduler where that is known, and otherwise the limits."""
    request, limits = record.request, record.limits
    return replace(
        limits,
        cpus=request.cpus or limits.cpus,
        mem_bytes=request.mem_bytes or limits.mem_bytes,
        time_s=request.time_s or limits.time_s,
    )


def slurm_level(cgroup_path: str | None) -> Literal["job", "step"] | None:
    """Whose --mem Slurm sets here. A job's cgroup holds the step daemons too, so of equal limits its is hit first."""
    match = _SLURMS_LIMITED.search(cgroup_path or "")
    return None if match is None else "step" if match[1] else "job"
