"""`jobacct run`: a command, accounted for and held to its limits."""

import argparse
import contextlib
import os
import resource
from collections.abc import Sequence

from jobacct.collector.cli import preload
from jobacct.collector.cli.outputs import Outputs, add_output_arguments
from jobacct.collector.cli.stderr import warn
from jobacct.collector.config import Settings, add_options, load_settings
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host import procfs
from jobacct.collector.launch.launcher import Launcher
from jobacct.collector.launch.request import RunRequest, make_request
from jobacct.collector.launch.signals import forward_signals, hold_signals
from jobacct.collector.step.running import Ending

EXAMPLE = """
jobacct run -- make -j8
jobacct run --mem 4G --time 2h --json usage.json -- ./simulate input.dat
jobacct run -n 8 --job 42 -- sh -c 'echo I am rank $JOBACCT_RANK'
"""

LIMITS = ("mem", "swap", "vsize_factor", "time", "cpu_time", "cpus", "pids", "grace", "oom_kill_step")
MEASURING = ("freq", "tracker", "memory_peak", "proc_memory", "energy", "slurm_protocol", "quiet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    add = parser.add_argument_group("the step").add_argument
    add("-n", "--ntasks", default="1", metavar="N", help="run this many copies, each with its JOBACCT_RANK")
    add("--job", metavar="ID", help="the job's id (default: Slurm's, or a new one)")
    add("--step", metavar="ID", help="the step's id (default: Slurm's, or the job's next number)")
    add("--user", metavar="NAME", help="run as this user, who then owns the record")
    add_options(parser.add_argument_group("limits and measuring"), *LIMITS, *MEASURING, "history", "spool")
    add_output_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def request_from(args: argparse.Namespace, settings: Settings) -> RunRequest:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError(f"no command given; put it after '--', as in 'jobacct {args.command_name} -- make -j8'")
    return make_request(command, settings, _environment(), args.ntasks, args.job, args.step, args.user)


def _environment() -> dict[str, str]:
    """As we were given it: under the C locale, Python adds an LC_CTYPE that the job should not see."""
    environment, given = dict(os.environ), procfs.read("self", "environ")
    if given is not None and b"\0LC_CTYPE=" not in b"\0" + given:
        environment.pop("LC_CTYPE", None)
    return environment


def launch(request: RunRequest, observers: Sequence[Observer]) -> tuple[Launcher, Ending]:
    """Run the step to its end, with this process given over to it."""
    plan = request.plan._replace(observers=observers, owns_process=True)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    signal_mask = hold_signals()
    with preload.finished():
        launcher = Launcher(request._replace(plan=plan), signal_mask, open_files=soft)
    try:
        launcher.start()
        forward_signals(launcher.step, launcher.early_signals)
        launcher.wait()
    finally:
        ending = launcher.finish()
    return launcher, ending


def exit_status(record: StepRecord) -> int:
    if record.state == "TIMEOUT":
        return 124
    return 128 + record.exit.signal if record.exit.signal else record.exit.code or 0


def main(args: argparse.Namespace) -> int:
    settings = load_settings(vars(args))
    request = request_from(args, settings)
    if args.spool and not settings.history:
        raise InputError("--spool copies the step from the history; drop it, or --no-history")
    with contextlib.closing(Outputs(args, settings)) as outputs:
        launcher, (record, not_stored) = launch(request, outputs.observers)
        written = outputs.write(record, with_summary=launcher.failure is None, not_stored=not_stored)
    warn(*launcher.step.hand_over())
    if launcher.failure:
        raise launcher.failure
    return exit_status(record) or (0 if written else 125)
