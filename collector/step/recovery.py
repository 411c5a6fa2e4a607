"""Finishes the steps whose collector was killed."""

import contextlib
import os

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.step.lock_file import LockFile, claim_names, live_dir


def recover_orphans() -> None:
    """Those that are still running are left to run. Never raises: another command will try again."""
    folder = live_dir()
    for name in claim_names(folder):
        if claim := LockFile.of_orphan(os.path.join(folder, name)):
            from jobacct.collector.step.orphan import Orphan

            with contextlib.suppress(OSError, JobacctError), contextlib.closing(Orphan(claim)) as orphan:
                if orphan.is_ours_to_finish() and not orphan.is_running():
                    orphan.finish()
