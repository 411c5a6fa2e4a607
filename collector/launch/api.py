"""`run`, for Python programs."""

import contextlib
import math
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any

from jobacct.collector.config import Settings, load_settings
from jobacct.collector.config.settings import METRICS, OPTIONS
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.labels import labels_of
from jobacct.collector.core.record import StepRecord
from jobacct.collector.launch.caller import this_thread
from jobacct.collector.launch.files import StepFiles, Target
from jobacct.collector.launch.launcher import Launcher
from jobacct.collector.launch.request import make_request
from jobacct.collector.step.recovery import recover_orphans

Stream = IO[Any] | int | None


def settings_from(options: Mapping[str, object]) -> Settings:
    for key in options.keys() - OPTIONS.keys() - {"config"}:
        raise InputError(f"{key!r} is not a setting; 'jobacct config' lists them")
    for key in options.keys() & {*METRICS, "slice", "sacct_period", "admin_comment", "store_argv"}:
        raise InputError(f"{key!r} is a setting of the node service alone; drop it")
    return load_settings(options)


def run(
    command: Sequence[str],
    *,
    ntasks: int = 1,
    job: str | int | None = None,
    step: str | int | None = None,
    user: str | int | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Target = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    tree: Target = None,
    profile: Target = None,
    **options: object,
) -> StepRecord:
    """Run a command to its end and return its record. `options` are settings, as in `mem="4G"` or `time="1:30"`.

    A command that fails is a record, not an exception. It prints nothing and leaves signal handlers alone. If an
    exception such as KeyboardInterrupt arrives, the job is cancelled first; a second one cuts its grace period short.
    """
    settings = settings_from(options)
    with contextlib.ExitStack() as held:
        caller = this_thread(os.environ if env is None else env)
        caller = caller._replace(fds=_streams([stdin, stdout, stderr], held), cwd=_folder(cwd))
        request = make_request(command, settings, caller, ntasks, job, step, user, labels_of(name, tags))
        files = held.enter_context(contextlib.closing(StepFiles(settings, tree=tree, profile=profile)))
        recover_orphans(kill_leftovers=True)
        launcher = Launcher(request._replace(plan=request.plan._replace(observers=files.observers)))
        try:
            _see_through(launcher)
        finally:
            if outcome := launcher.finish():
                record = outcome.record
                problems = [*files.commit(record), *launcher.step.hand_over()] if launcher.released else []
                record.quality.notes += [text for text in problems if text not in record.quality.notes]
    if launcher.failure:
        raise launcher.failure
    return record


def _see_through(launcher: Launcher) -> None:
    launcher.hold()
    try:
        launcher.release()
        launcher.wait()
        launcher.wind_down(math.inf)
    except BaseException as error:
        launcher.cancel(f"its launcher met {type(error).__name__}")
        raise


def _folder(cwd: Target) -> str | None:
    if cwd is not None and not isinstance(cwd, str | bytes | os.PathLike):
        raise InputError(f"cwd={cwd!r} is not a folder; give a path")
    return None if cwd is None else os.fsdecode(cwd)


def _streams(streams: list[Stream], held: contextlib.ExitStack) -> dict[int, int | None]:
    fds: dict[int, int | None] = {}
    for number, (name, stream) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        if stream == subprocess.DEVNULL:
            fds[number] = held.enter_context(open(os.devnull, "r+b")).fileno()  # noqa: SIM115
        elif stream == subprocess.STDOUT and number == 2:
            fds[number] = fds.get(1, 1)
        elif stream is not None:
            try:
                os.fstat(fd := stream if isinstance(stream, int) else stream.fileno())
            except (OSError, ValueError, AttributeError):
                fix = "give a file, a descriptor or DEVNULL; for a pipe, use Gather.popen"
                raise InputError(f"{name}={stream!r} is not an open file", fix) from None
            fds[number] = fd
    return fds
