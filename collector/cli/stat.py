"""`jobacct stat`: the live figures of running steps."""

import argparse
import itertools
import json
from collections.abc import Iterator

from jobacct.collector.cli.running import NotRunningError, ask_steps
from jobacct.collector.cli.table import add_table_arguments, print_table
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.merge import merge_records
from jobacct.collector.core.nesting import is_slurms, runs_inside
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.slurm.fields import DEVICE_FIELDS, SSTAT_DEFAULT, SSTAT_FIELDS
from jobacct.collector.core.slurm.table import Field
from jobacct.collector.core.units import parse_frequency
from jobacct.collector.step.control_server import Answer

EXAMPLE = """
jobacct stat 42.0 -P -o JobID,NTasks,AveCPU,MaxRSS,MaxRSSTask
jobacct stat --watch
"""

_PID_FORMAT = "JobID,Nodelist,Pids,"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", nargs="?", metavar="JOB[.STEP]", help="a running job, or one step of it (default: all of yours)")
    add("-j", "--jobs", metavar="JOB[.STEP],...", help="the same, as sstat takes it")
    add("-a", "--allsteps", action="store_true", help="for sstat's sake: all steps are shown anyway")
    add("-i", "--pidformat", action="append_const", dest="format", const=_PID_FORMAT, help="list each step's processes")
    add("--json", action="store_true", help="print a list of step records")
    add("--watch", action="store_true", help="keep a live view on the screen, until the job ends or Ctrl-C")
    add("--interval", default="1", metavar="SECONDS", help="how often --watch looks (default: 1)")
    add_table_arguments(parser)


def _answers(args: argparse.Namespace, by_node: bool = False) -> Iterator[Answer]:
    names = [name for given in (args.job, args.jobs) if given is not None for name in given.split(",")]
    found = [answer for name in dict.fromkeys(names) or [None] for answer in ask_steps(name, "stat")]
    outer = [answer.record for answer in found if is_slurms(answer.record)]
    found = [answer for answer in found if not runs_inside(answer.record, outer)]

    def identity(answer: Answer) -> tuple[int, str, int, str, int, bool, str]:
        record = answer.record
        ids = len(record.job), record.job, len(record.step), record.step
        return *ids, record.uid or 0, record.unverified, record.node * by_node

    for _, group in itertools.groupby(sorted(found, key=identity), identity):
        parts = list(group)  # under srun, each rank has a collector of its own
        record = parts[0].record if len(parts) == 1 else merge_records(part.record for part in parts)
        yield Answer(record, sorted({pid for part in parts for pid in part.pids}))


def _records(args: argparse.Namespace) -> list[StepRecord]:
    return [answer.record for answer in _answers(args)]


def main(args: argparse.Namespace) -> int:
    if args.watch:
        _watch(args)
    elif args.json:
        print(json.dumps([record.to_dict() for record in _records(args)], indent=2))
    else:
        _print_table(args)
    return 0


def _print_table(args: argparse.Namespace) -> None:
    pid_format = _PID_FORMAT in (args.format or ())
    shown: dict[int, Answer] = {}  # by the id of the record, which is all that a column is given

    def records() -> Iterator[StepRecord]:
        for answer in _answers(args, by_node=pid_format):
            shown[id(answer.record)] = answer
            yield answer.record

    fields = [*SSTAT_FIELDS, Field("Pids", 20, lambda record, _: ",".join(map(str, shown[id(record)].pids)))]
    if pid_format:  # spelt and sized as in sstat
        fields.append(Field("Nodelist", 20, lambda record, _: record.node))
    print_table(args, records(), [*fields, *DEVICE_FIELDS], SSTAT_DEFAULT)


def _watch(args: argparse.Namespace) -> None:
    from jobacct.collector.reports.live import watch

    interval_s = parse_frequency(args.interval).task
    if not interval_s or args.json or args.format:
        raise InputError("--watch needs an --interval above 0, and has its own columns; drop --json, --format and -i")

    def frames() -> Iterator[list[StepRecord]]:
        yield _records(args)
        while True:
            try:
                yield _records(args)
            except NotRunningError:
                return

    watch(frames(), interval_s)
