"""Finishes the steps whose collector was killed."""

import contextlib
import os

from jobacct.collector.step.lock_file import LockFile, lock_paths

# How long to wait for their spool folders.
_BEFORE_A_LAUNCH_S, _BEFORE_A_QUERY_S = 1.0, 10.0


def recover_orphans(kill_leftovers: bool) -> list[str]:
    """Those whose tasks still run are left to run. Returns warnings, and never raises: another command tries again."""
    finished = []
    for lock in filter(None, map(LockFile.of_orphan, lock_paths(os.geteuid()))):
        from jobacct.collector.step.orphan import Orphan, hand_over

        with contextlib.suppress(Exception), contextlib.closing(Orphan(lock)) as orphan:
            if orphan.is_ours_to_finish() and not orphan.is_awaited() and not orphan.is_running():
                orphan.finish(kill_leftovers)
                finished.append(orphan)
    return hand_over(finished, _BEFORE_A_LAUNCH_S if kill_leftovers else _BEFORE_A_QUERY_S) if finished else []
