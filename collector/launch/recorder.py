"""How a run learns that it is inside another, whose record has its work too."""

import os
import zlib
from collections.abc import Mapping

from jobacct.collector.host import procfs
from jobacct.collector.host.folders import system_state_dir
from jobacct.collector.step.plan import Plan

_VARIABLE = "JOBACCT_RECORDER"


def announcement(plan: Plan) -> dict[str, str]:
    """For the job's environment. A run that keeps no record passes on the word of the one around it."""
    return {_VARIABLE: _word(os.getpid(), plan.job, plan)} if plan.settings.history else {}


def is_recorded_already(environment: Mapping[str, str], plan: Plan) -> bool:
    """The variable alone will not do, since sbatch takes it to jobs that run elsewhere. An orphan has the cgroup."""
    pid, _, rest = (word := environment.get(_VARIABLE, "")).partition(":")
    job = rest.partition(":")[0]
    if not (pid.isascii() and pid.isdecimal() and len(pid) < 11 and word == _word(int(pid), job, plan)):
        return False
    from jobacct.cgroup.placement import job_part  # not on every launch

    if os.fsencode(job_part(job)) in (procfs.read("self", "cgroup") or b""):
        return True
    parent = procfs.status(os.getppid())
    return parent is not None and any(elder.pid == int(pid) for elder in procfs.line_of(parent))


def _word(pid: int, job: str, plan: Plan) -> str:
    """It is the same for two runs only if their records have one owner, and go to the same places."""
    found = procfs.status(pid)
    facts = found and found.start_ticks, plan.uid, system_state_dir(), plan.settings.spool
    return f"{pid}:{job}:{zlib.crc32(ascii(facts).encode()):08x}"
