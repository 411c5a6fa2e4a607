"""The output options of `run` and `attach`."""

import argparse

from jobacct.collector.cli.stderr import tell, warn
from jobacct.collector.config import Settings
from jobacct.collector.launch.files import StepFiles
from jobacct.collector.step.outcome import Outcome


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output files ('-' is standard output)").add_argument
    add("--json", metavar="FILE", help="the step record")
    add("--tree", metavar="FILE", help="every process, as JSON Lines")
    add("--profile", metavar="FILE", help="time series, by extension: .csv, .jsonl, .influx or .h5")
    add("--pack", metavar="FILE", help="the record in Slurm's wire format")


def open_files(args: argparse.Namespace, settings: Settings) -> StepFiles:
    return StepFiles(settings, record=args.json, tree=args.tree, profile=args.profile, pack=args.pack)


def write_outputs(files: StepFiles, outcome: Outcome, quiet: bool, attached: bool = False) -> bool:
    """False if some file could not be written. After any loss the summary is shown even if `quiet`."""
    errors = files.commit(outcome.record) if files.wanted else []
    if errors or outcome.not_stored or not quiet:
        tell(outcome.summary or _summary(outcome, attached))
        warn(*errors)
    elif outcome.killed:
        warn(outcome.killed)
    return not errors


def _summary(outcome: Outcome, attached: bool) -> str:
    from jobacct.collector.reports.summary import summary

    return summary(outcome.record, attached)
