"""`jobacct compare`: one run, measured by the kernel path, by /proc polling and by wait4."""

import argparse
import contextlib
import json

from jobacct.collector.cli.run import launch, request_from
from jobacct.collector.cli.stderr import tell, warn
from jobacct.collector.compare.comparison import compare
from jobacct.collector.compare.polling import PollingWitness
from jobacct.collector.compare.text import comparison_text
from jobacct.collector.config import add_options, load_settings
from jobacct.collector.core.errors import JobacctError
from jobacct.collector.host.output import OutputFile

EXAMPLE = """
jobacct compare -- make -j8
jobacct compare --freq 30 --json comparison.json -- ./simulate input.dat    # at Slurm's usual period
"""

_USUAL_PERIOD_S = 1.0  # the shortest that Slurm allows, so polling is seen at its best


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    add = parser.add_argument
    add("-n", "--ntasks", default="1", metavar="N", help="run this many copies, each with its JOBACCT_RANK")
    add("--user", metavar="NAME", help="run as this user, who then owns the record")
    add("--json", metavar="FILE", help="the comparison and the step record ('-' is standard output)")
    add_options(parser, "freq", "tracker", "memory_peak", "mem", "time", "history", "quiet")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(job=None, step=None, name=None, tag=[])


def main(args: argparse.Namespace) -> int:
    settings = load_settings(vars(args))
    if "freq" not in settings.origins:
        settings.freq = settings.freq._replace(task=_USUAL_PERIOD_S)
    request, witness = request_from(args, settings), PollingWitness()
    with contextlib.ExitStack() as held:
        file = None if args.json is None else held.enter_context(OutputFile(args.json))
        request = request._replace(plan=request.plan._replace(observers=[witness]))
        launcher, outcome, status = launch(request, by_service=False)
        held.callback(lambda: warn(*filter(None, [outcome.not_stored, outcome.killed]), *launcher.step.hand_over()))
        if launcher.failure:
            raise launcher.failure
        comparison = compare(outcome.record, witness, launcher.rusages, settings.freq.task)
        try:
            if file:
                file.commit(json.dumps(comparison.to_dict(), indent=2).encode() + b"\n")
        except JobacctError:
            tell(comparison_text(comparison))
            raise
        if not settings.quiet:
            tell(comparison_text(comparison))
    return status
