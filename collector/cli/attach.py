"""`jobacct attach`: accounts for something that is already running. It only reads."""

import argparse
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

from jobacct.cgroup.group import Cgroup
from jobacct.collector.cli.outputs import add_output_arguments, open_files, write_outputs
from jobacct.collector.cli.run import MEASURING
from jobacct.collector.config import add_options, load_settings
from jobacct.collector.core.ending import Exits
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.record import Exit
from jobacct.collector.core.units import parse_duration
from jobacct.collector.host import procfs
from jobacct.collector.launch.signals import give_up
from jobacct.collector.step.plan import Plan, new_job_id
from jobacct.collector.step.running import RunningStep
from jobacct.collector.step.tasks import check_pid
from jobacct.collector.trackers import procstat

EXAMPLE = """
jobacct attach --pid 4321 --json usage.json          # until it exits, or Ctrl-C
jobacct attach --cgroup /system.slice/db.service --duration 60s
"""

_LOOK_EVERY_S = 0.1
_DETACH = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--cgroup", metavar="PATH", help="a v2 cgroup and all below it, until it is empty")
    add("--pid", type=int, help="a process and its offspring, until it exits")
    parser.add_argument(
        "--duration", metavar="DURATION", help="stop watching after this long; a bare number is minutes"
    )
    add_options(parser.add_argument_group("measuring"), *MEASURING)
    add_output_arguments(parser)


def _owner(args: argparse.Namespace) -> int:
    if args.pid is None:
        return os.geteuid()
    check_pid(args.pid)
    uid = os.stat(f"/proc/{args.pid}").st_uid
    if os.geteuid() not in (0, uid):
        raise UnavailableError(f"process {args.pid} is another user's; only they and root may attach to it")
    return uid


def _follow(step: RunningStep, args: argparse.Namespace, held: contextlib.ExitStack) -> Callable[[], bool]:
    """Begin, and return a test of whether the target still runs."""
    if step.container.path is None:
        step.begin()  # with no task, so that a profile does not take what it has used so far for new
        step.note("CPU time and I/O include what the living processes had used before we came")
        step.add_task(args.pid, 0, 0)
        start = found.start_ticks if (found := procfs.status(args.pid)) else None
        return lambda: procfs.is_running(args.pid, start)
    cgroup = held.enter_context(contextlib.closing(Cgroup(step.container.path)))
    if not cgroup.has("cgroup.events"):
        raise InputError(f"{cgroup.path} is the whole node; give a cgroup below it")
    owners = set()
    for pid in cgroup.pids() if os.geteuid() else ():
        with contextlib.suppress(OSError):
            owners.add(os.stat(f"/proc/{pid}").st_uid)
    if owners - {os.geteuid()}:
        raise UnavailableError(f"{cgroup.path} holds another user's processes; only they and root may attach to it")
    step.begin()
    return cgroup.populated


def main(args: argparse.Namespace) -> int:
    settings = load_settings(vars(args))
    duration_s = parse_duration(args.duration) if args.duration is not None else 0
    plan = Plan(settings, new_job_id(), "0", _owner(args), published=False, owns_process=True)
    plan = plan._replace(contained=False, steerable=False)
    if args.pid is not None:
        plan = plan._replace(command=procstat.read_argv(args.pid)[0] or ())
    with contextlib.closing(open_files(args, settings)) as files, contextlib.ExitStack() as held:
        signal.pthread_sigmask(signal.SIG_BLOCK, _DETACH)
        step, exits = RunningStep(plan._replace(observers=files.observers, borrowed=args.cgroup)), None
        try:
            running = _follow(step, args, held)
            step.read()
            step.set_interval(settings.freq.task)
            while running() and not (duration_s and step.elapsed_s >= duration_s):
                time.sleep(_LOOK_EVERY_S)
                if signal.sigtimedwait(_DETACH, 0):
                    break
            exits = Exits(verdict="RUNNING", reason="detached", exit=Exit()) if running() else None
        finally:
            outcome = step.finish(exits)
        threading.Thread(target=lambda: give_up(signal.sigwait(_DETACH)), name="jobacct-signals", daemon=True).start()
        return 0 if write_outputs(files, outcome, settings.quiet, attached=True) else 125
