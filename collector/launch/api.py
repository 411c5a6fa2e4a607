"""`run`, for Python programs."""

import os
import signal
from collections.abc import Mapping, Sequence

from jobacct.collector.core.record import StepRecord
from jobacct.collector.launch.gather import settings_from
from jobacct.collector.launch.launcher import Launcher
from jobacct.collector.launch.request import make_request
from jobacct.collector.step.recovery import recover_orphans


def run(
    command: Sequence[str],
    *,
    ntasks: int = 1,
    job: str | int | None = None,
    step: str | int | None = None,
    user: str | int | None = None,
    env: Mapping[str, str] | None = None,
    **options: object,
) -> StepRecord:
    """Run a command to its end and return its record. `options` are settings, as in `mem="4G"` or `time="1:30"`.

    A command that fails is a record, not an exception. It prints nothing and leaves signal handlers alone; if an
    exception such as KeyboardInterrupt arrives, the job is killed first.
    """
    request = make_request(command, settings_from(options), os.environ if env is None else env, ntasks, job, step, user)
    recover_orphans(kill_leftovers=True)
    launcher = Launcher(request, signal.pthread_sigmask(signal.SIG_BLOCK, ()))
    try:
        launcher.start()
        launcher.wait()
    finally:
        record = launcher.finish().record
        record.quality.notes += launcher.step.hand_over()
    if launcher.failure:
        raise launcher.failure
    return record
