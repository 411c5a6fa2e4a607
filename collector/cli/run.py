"""`jobacct run`: a command, accounted for and held to its limits."""

import argparse
import contextlib
from collections.abc import Iterator

from jobacct.collector.cli import preload
from jobacct.collector.cli.outputs import add_output_arguments, open_files, write_outputs
from jobacct.collector.cli.stderr import warn
from jobacct.collector.config import Settings, add_options, load_settings
from jobacct.collector.config.settings import LIMITS
from jobacct.collector.core.errors import InputError, describe_fault
from jobacct.collector.core.labels import labels_of, parse_tags
from jobacct.collector.core.text import exit_text
from jobacct.collector.launch.caller import let_go_of_descriptors, of_this_program
from jobacct.collector.launch.launcher import Launcher, ShortageError, command_error, shortage_explained
from jobacct.collector.launch.request import RunRequest, make_request
from jobacct.collector.launch.signals import Relay, hold_signals
from jobacct.collector.step.outcome import Outcome

EXAMPLE = """
jobacct run -- make -j8
jobacct run --mem 4G --time 2h --json usage.json -- ./simulate input.dat
jobacct run -n 8 --job 42 -- sh -c 'echo I am rank $JOBACCT_RANK'
"""

_ENDING = ("grace", "oom_kill_step", "kill_on_bad_exit")
MEASURING = (
    *("freq", "tracker", "memory_peak", "proc_memory", "filesystems", "network", "energy", "gpu", "gpu_period"),
    *("slurm_protocol", "quiet"),
)
_FAILURES_NAMED = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    add = parser.add_argument_group("the step").add_argument
    add("-n", "--ntasks", default="1", metavar="N", help="run this many copies, each with its JOBACCT_RANK")
    add("--job", metavar="ID", help="the job's id (default: Slurm's, or a new one)")
    add("--step", metavar="ID", help="the step's id (default: Slurm's, or the job's next number)")
    add("--user", metavar="NAME", help="run as this user, who then owns the record")
    add("--name", help="a name for the record, which acct shows in place of the program's")
    add("--tag", action="append", default=[], metavar="KEY=VALUE", help="a label for the record; may be repeated")
    add_options(parser.add_argument_group("limits and measuring"), *LIMITS, *_ENDING, *MEASURING, "history", "spool")
    add_output_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def request_from(args: argparse.Namespace, settings: Settings) -> RunRequest:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError(f"no command given; put it after '--', as in 'jobacct {args.command_name} -- make -j8'")
    labels = labels_of(args.name, parse_tags(args.tag))
    return make_request(command, settings, of_this_program(), args.ntasks, args.job, args.step, args.user, labels)


def launch(request: RunRequest, by_service: bool = True) -> tuple[Launcher, Outcome, int]:
    """Run the step to its end, with this process given over to it. The status is minus a signal to die by."""
    hold_signals()
    with preload.finished():
        launcher = Launcher(request._replace(plan=request.plan._replace(owns_process=True)), by_service)
    relay = None
    try:
        launcher.hold()
        with shortage_explained():
            relay = Relay(launcher)
        launcher.release()
        let_go_of_descriptors()
        launcher.wait(_tell_of_failures)
        relay.tasks_ended()
        while not launcher.wind_down(0.1) and not relay.hurried:
            pass
    finally:
        if relay:
            relay.step_ended()
        outcome = launcher.finish()
    assert outcome
    status = 124 if outcome.state == "TIMEOUT" else -outcome.signal if outcome.signal else outcome.code or 0
    return launcher, outcome, -relay.late if relay.late else status


def _tell_of_failures(statuses: dict[int, int], running: int) -> None:
    for rank, status in list(statuses.items())[:_FAILURES_NAMED]:
        how = exit_text(status >> 8, status & 0x7F)
        warn(f"task {rank} has ended with {how}, and {running:,} still run{'s' * (running == 1)}")


@contextlib.contextmanager
def _bare_if_need_be(request: RunRequest, asked_for_more: bool) -> Iterator[None]:
    """The job matters more than its record, unless the caller asked for something that would then be missing."""
    try:
        yield
    except ShortageError as error:
        plan = request.plan
        if (
            asked_for_more
            or request.user
            or len(request.ranks) > 1
            or any(getattr(plan.settings, key) for key in LIMITS)
        ):
            raise
        warn(f"the command runs unmeasured: {error}")
        try:
            request.caller.become(plan.command)
        except OSError as failure:
            raise command_error(plan.command[0], failure.errno or 0) from failure


@contextlib.contextmanager
def _after_the_job() -> Iterator[None]:
    """Its status stands whatever happens to us. An upgrade may have replaced the code that we have yet to load."""
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:
        warn(f"the job has ended, but its account cannot be given here: {describe_fault(error)}")


def main(args: argparse.Namespace) -> int:
    settings = load_settings(vars(args))
    request = request_from(args, settings)
    if args.spool and not settings.history:
        raise InputError("--spool copies the step from the history; drop it, or --no-history")
    with contextlib.closing(open_files(args, settings)) as files:
        plan = request.plan._replace(observers=files.observers, wants_record=files.wanted)
        with _bare_if_need_be(request, files.wanted):
            launcher, outcome, status = launch(request._replace(plan=plan))
        written = not files.wanted
        with _after_the_job():
            written = write_outputs(files, outcome, settings.quiet or launcher.failure is not None)
    with _after_the_job():
        warn(*launcher.step.hand_over())
    if launcher.failure:
        raise launcher.failure
    return status or (0 if written else 125)
