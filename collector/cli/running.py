"""What `stat`, `suspend`, `resume` and `cancel` share: reaching the running steps that a name selects."""

import contextlib
import os
import time

from jobacct.collector.cli.stderr import warn
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.units import parse_job_step
from jobacct.collector.step.control_client import Address, NoCollectorError, NotYoursError, ask, live_steps
from jobacct.collector.step.control_server import Answer
from jobacct.collector.step.lock_file import LockFile

_TRIES = 10


class NotRunningError(InputError):
    pass


def ask_steps(name: str | None, request: str) -> list[Answer]:
    """The answers of the steps that JOB or JOB.STEP names. With no name, of all that the caller may read."""
    answers: list[Answer] = []
    errors: list[JobacctError] = []
    for step in live_steps(*parse_job_step(name)) if name is not None else live_steps():
        try:
            answers.append(_ask_or_act(step, request))
        except JobacctError as error:
            if os.path.lexists(step.lock_path):
                errors.append(error)
    if name is not None and not answers:
        if refusals := [error for error in errors if not isinstance(error, NoCollectorError)]:
            raise refusals[0]
        raise NotRunningError(f"{name} is not running on this node; 'jobacct acct -j {name}' shows it if it has ended")
    warn(*(str(error) for error in errors if not isinstance(error, NotYoursError | NoCollectorError)))
    return answers


def _ask_or_act(step: Address, request: str) -> Answer:
    for tries_left in reversed(range(_TRIES)):
        try:
            return ask(step, request)
        except NoCollectorError:
            if lock := LockFile.of_orphan(step.lock_path):
                break
            if not tries_left or not os.path.lexists(step.lock_path):
                raise
            time.sleep(0.02)  # other commands hold an orphan's lock file for a moment, to see if it has ended
    from jobacct.collector.step.orphan import Orphan, hand_over

    assert lock
    with contextlib.closing(Orphan(lock)) as orphan:
        if not orphan.is_running():
            raise NoCollectorError(f"step {step} is starting, or has ended")
        answer = Answer(orphan.record(), orphan.pids())
        if request != "stat":
            orphan.steer(request)
    warn(*hand_over([orphan] if request == "cancel" else []))
    return answer
