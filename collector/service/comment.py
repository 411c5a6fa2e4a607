"""Puts a finished job's summary in Slurm's AdminComment, beside whatever others have written there."""

import logging
import re
import subprocess
import sys
import time

from jobacct.collector.core.devices import gpu_peak_bytes, gpu_sum
from jobacct.collector.core.ending import end_of
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.identity import job_label
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.journal import Policy, step_name, to_json
from jobacct.collector.service.sacct_client import Sacct

LACKING_STATUS = 3  # comment_main's, where some of the job's steps or nodes have no record
_OURS = re.compile(r" ?jobacct\[[^\]]*\]")
_PATIENCE_S = 120  # for comment_main, and for other nodes' records to reach the spool folder or the hub

log = logging.getLogger(__name__)


def summary(total: StepRecord, nodes: int) -> str:
    busy_s = gpu_sum(total.gpus or None, "busy_s")
    figures = {
        "nodes": nodes,
        "cpu_s": total.cpu.total_s and round(total.cpu.total_s, 2),
        "peak_bytes": total.memory.peak_bytes,
        "read_bytes": total.io.read_bytes,
        "write_bytes": total.io.write_bytes,
        "joules": total.energy.joules and round(total.energy.joules),
        "gpus": len(total.gpus or ()) or None,
        "gpu_busy_s": busy_s and round(busy_s, 2),
        "gpu_peak_bytes": gpu_peak_bytes(total.gpus),
        "complete": int(total.quality.complete),
    }
    return f"jobacct[{' '.join(f'{key}:{value}' for key, value in figures.items() if value is not None)}]"


def joined(theirs: str, ours: str) -> str | None:
    """None if it cannot be written back unharmed: sacctmgr (22.05, for one) changes quotes and capitals."""
    theirs = _OURS.sub("", theirs)
    if re.search("[\"'\n]", theirs) or theirs != theirs.lower():
        return None
    return f"{theirs} {ours}" if theirs else ours


def write_comment(sacct: Sacct, run: StepRecord, policy: Policy) -> bool:
    """`run` is an allocation that has ended and is stored. False if it is worth waiting for more of its records."""
    ours, lacking = _summary_of(run, policy)
    if lacking and policy.sends and time.time() < end_of(run) + _PATIENCE_S:
        return False
    # sacctmgr changes all that sacct lists for an id, and the raw id of an array's last task lists the whole array.
    label = job_label(run)
    rows = list(sacct.rows(("JobIDRaw", "Start", "AdminComment"), "--allocations", "--allusers", f"--jobs={label}"))
    if not ours or [(row["JobIDRaw"], row["Start"]) for row in rows] != [(run.job, f"{run.start_unix_s:.0f}")]:
        return True  # as when it has been requeued, and the id is a later run's
    if (text := joined(theirs := rows[0]["AdminComment"], ours)) is None:
        log.info("job %s keeps its AdminComment as it is, since sacctmgr would change the text there", label)
    elif text != theirs:
        sacct.modify_job(label, f"AdminComment={text}")
    return True


def _summary_of(run: StepRecord, policy: Policy) -> tuple[str, bool]:
    """In a process of its own, because a wide job's records are large, and the spool folder can hang."""
    command = [sys.executable, "-P", "-m", f"{__name__}_main", step_name(run), str(run.uid), to_json(policy).decode()]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_S, errors="replace", check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"its records cannot be read: {error}") from error
    if done.returncode not in (0, LACKING_STATUS):
        raise UnavailableError(f"its records cannot be read: {done.stderr.strip()[-200:]}")
    return done.stdout.strip(), done.returncode == LACKING_STATUS
