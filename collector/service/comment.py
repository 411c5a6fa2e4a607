"""Puts a finished job's summary in Slurm's AdminComment, beside whatever others have written there."""

import logging
import re
import subprocess
import sys

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError, describe_fault
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host.worker import Worker

_OURS = re.compile(r" ?jobacct\[[^\]]*\]")
_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING")
_FIRST_WAIT_S, _LONGEST_WAIT_S = 5.0, 3600.0
_MOST_WAITING = 10000

log = logging.getLogger(__name__)


def summary(total: StepRecord) -> str:
    figures = {
        "nodes": total.node.count(",") + 1,
        "cpu_s": total.cpu.total_s and round(total.cpu.total_s, 2),
        "peak_bytes": total.memory.peak_bytes,
        "read_bytes": total.io.read_bytes,
        "write_bytes": total.io.write_bytes,
        "joules": total.energy.joules and round(total.energy.joules),
        "complete": int(total.quality.complete),
    }
    return f"jobacct[{' '.join(f'{key}:{value}' for key, value in figures.items() if value is not None)}]"


def joined(theirs: str, ours: str) -> str | None:
    """None if it cannot be written back unharmed: sacctmgr (22.05, for one) changes quotes and capitals."""
    theirs = _OURS.sub("", theirs)
    if re.search("[\"'\n]", theirs) or theirs != theirs.lower():
        return None
    return f"{theirs} {ours}" if theirs else ours


def _output(*command: str) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, errors="surrogateescape", check=False
    )
    if done.returncode:
        raise UnavailableError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()[:200]}")
    return done.stdout


class Commenter:
    """Waits until Slurm's database has the job's end, which would otherwise overwrite the comment."""

    def __init__(self, settings: Settings) -> None:
        self._spool = [settings.spool] if settings.spool else []
        self._waiting: set[tuple[str, int]] = set()
        self._worker = Worker("comment", lambda error: log.error("%s", describe_fault(error)))

    def add(self, job: str, uid: int, wait_s: float = _FIRST_WAIT_S) -> None:
        if job.isdecimal() and len(self._waiting) < _MOST_WAITING and (job, uid) not in self._waiting:
            self._waiting.add((job, uid))
            self._worker.submit(lambda: self._try(job, uid, wait_s), wait_s)

    def _try(self, job: str, uid: int, waited_s: float) -> None:
        self._waiting.remove((job, uid))
        problem = "the job has not ended"
        try:
            if self._write(job, uid):
                return
        except (OSError, ValueError, subprocess.TimeoutExpired, UnavailableError) as error:
            problem = str(error)
        if waited_s < _LONGEST_WAIT_S:
            self.add(job, uid, waited_s * 2)
        else:
            log.warning("job %s gets no AdminComment: %s", job, problem)

    def _write(self, job: str, uid: int) -> bool:
        if self._comment_of(job) is None:
            return False
        # In a process of its own, because a wide job's records are large, and the spool folder can hang.
        ours = _output(sys.executable, "-P", "-m", f"{__name__}_main", job, str(uid), *self._spool).strip()
        theirs = self._comment_of(job)  # again, to keep short the time in which another writer could be overwritten
        if not ours or theirs is None:
            return False
        if (text := joined(theirs, ours)) is None:
            log.info("job %s keeps its AdminComment as it is, since sacctmgr would change the text there", job)
            return True
        _output("sacctmgr", "--immediate", "modify", "job", "where", f"jobid={job}", "set", f"AdminComment={text}")
        return True

    def _comment_of(self, job: str) -> str | None:
        """None until the job has ended."""
        rows = "\n" + _output("sacct", "-nPX", f"--jobs={job}", "--format=JobIDRaw,State,AdminComment")
        # The number of an array's last task also selects the others.
        match = re.search(rf"\n{job}\|([^|]*)\|(.*?)\n(?:\d+\||\Z)", rows, re.S)
        return match[2] if match and match[1] not in _UNFINISHED else None
