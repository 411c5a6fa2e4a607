"""Finishes the steps whose collector was killed."""

import contextlib
import os

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.step.lock_file import LockFile, lock_paths


def recover_orphans(kill_leftovers: bool) -> None:
    """Those whose tasks still run are left to run. Never raises: another command will try again."""
    for lock in filter(None, map(LockFile.of_orphan, lock_paths(os.geteuid()))):
        from jobacct.collector.step.orphan import Orphan

        with contextlib.suppress(OSError, JobacctError), contextlib.closing(Orphan(lock)) as orphan:
            if orphan.is_ours_to_finish() and not orphan.is_running():
                orphan.finish(kill_leftovers)
