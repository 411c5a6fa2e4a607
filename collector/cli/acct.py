"""`jobacct acct`: past steps, in sacct's columns."""

import argparse
import csv
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from jobacct.collector.cli.filters import add_filter_arguments, filter_of
from jobacct.collector.cli.past import add_source_arguments, open_history
from jobacct.collector.cli.table import add_table_arguments, print_table
from jobacct.collector.core.ending import start_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.identity import ids_of, job_label
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.slurm.formats import FormatOptions
from jobacct.collector.core.slurm.table import parse_format
from jobacct.collector.core.text import spreadsheet_cell
from jobacct.collector.core.units import parse_job_step
from jobacct.collector.history.jobs import Job, ran_within
from jobacct.collector.history.reader import History
from jobacct.collector.reports import sacct
from jobacct.collector.reports.sacct_filters import Filter, split_lists

EXAMPLE = """
jobacct acct --usage
jobacct acct -j 42 -P -o JobID,State,Elapsed,TotalCPU,MaxRSS,PeakMem
jobacct acct -S now-7days -s OOM,TO --json
"""
# sacct's filters on what the history does not keep.
_SCHEDULERS = {"-g": "group", "-W": "wckeys"}
_MOST_NAMED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_filter_arguments(parser, "those that ran since midnight", "JOB[.STEP],...").add_argument
    add("-X", "--allocations", action="store_true", help="only each job's own row, without its steps")
    add("--per-node", action="store_true", help="a row for each node of a step")
    add("-T", "--truncate", action="store_true", help="cut Start, End, Elapsed and CPUTime to the window")
    add("-D", "--duplicates", action="store_true", help="for sacct's sake: every run of an id is listed anyway")
    add("-L", "--allclusters", "--local", action="store_true", help="for sacct's sake: every cluster is listed anyway")
    for flag, name in _SCHEDULERS.items():
        add(flag, f"--{name}", help=argparse.SUPPRESS)
    add_source_arguments(parser)
    add_table_arguments(parser)
    add = parser.add_argument_group("output").add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print a list of step records")
    add("--csv", action="store_true", help="print the columns as CSV")
    add = partial(parser.add_argument_group("sets of columns").add_argument, dest="format", action="append_const")
    add("-b", "--brief", const=sacct.BRIEF, help=sacct.BRIEF)
    add("-l", "--long", const=sacct.LONG, help="sacct's long list")
    add("--usage", const=sacct.USAGE, help="time, memory and efficiency")


def main(args: argparse.Namespace) -> int:
    for flag, name in _SCHEDULERS.items():
        if getattr(args, name) is not None:
            raise InputError(f"only the scheduler knows a job's {name}; leave out {flag}, or pass sacct's ids to -j")
    if args.truncate and args.json:
        raise InputError("--json prints whole records; leave out --truncate, or use --csv")
    columns = os.environ.get("SACCT_FORMAT") or sacct.DEFAULT
    named = {parse_job_step(item) for item in split_lists(args.jobs) or ()}
    jobs = frozenset(job for job, _ in named) or None
    wanted = filter_of(args, jobs, None if jobs or args.endtime else "today")
    with open_history(args, split_lists(args.user), args.allusers) as history:
        rows = _rows(history, args, wanted, named)
        if args.json and not args.helpformat:
            opening = "[\n"
            for _, record in rows:
                print(opening, json.dumps(record.to_dict()), sep="", end="")
                opening = ",\n"
            print("[]" if opening == "[\n" else "\n]")
            return 0
        made = (sacct.row(job, record, wanted.window if args.truncate else None) for job, record in rows)
        lines = _with_excess_explained(history, made, ",".join(args.format or [columns]))
        if args.csv and not args.helpformat:
            _print_csv(args, lines, columns)
        else:
            print_table(args, lines, sacct.FIELDS, columns)
    return 0


def _rows(
    history: History, args: argparse.Namespace, wanted: Filter, named: set[tuple[str, str | None]]
) -> Iterator[tuple[Job, StepRecord]]:
    job, lacking, first_lacking = None, 0, list[str]()
    for job in history.jobs(wanted.selection()):
        ids, steps = ids_of(job.identity), list(job.steps.values())
        if job.unrecorded:
            steps = sorted(steps + job.unrecorded, key=lambda step: int(start_of(step.record)))
        if named and not any((one, None) in named for one in ids):
            steps = [step for step in steps if any((one, step.name) in named for one in ids)]
            if not steps:
                continue
        if not wanted.accepts(job):
            continue
        if job.gaps:
            lacking += 1
            first_lacking += [job_label(job.identity)] * (lacking <= _MOST_NAMED)
        if args.allocations or not args.json:
            yield job, replace(job.total, tasks=[]) if args.json else job.total
        for step in () if args.allocations else steps:
            parts = [part.record for part in step.parts] or [step.record]
            if ran_within(parts, wanted.window):
                yield from ((job, record) for record in (step.on_each_node if args.per_node else [step.record]))
    if lacking:
        which = ", ".join(first_lacking) + (f" and {lacking - _MOST_NAMED} more" if lacking > _MOST_NAMED else "")
        history.warn(f"steps or nodes are missing from job{'s' * (lacking > 1)} {which}; -o JobID,Notes%-80 says which")
    if not job and os.isatty(2) and not (args.jobs or args.starttime or args.endtime):
        history.warn("no such job has run since midnight; -S now-7days looks further back")


def _with_excess_explained(history: History, lines: Iterator[sacct.AcctRow], spec: str) -> Iterator[sacct.AcctRow]:
    """A cell has no room for a cause, so one warning follows the table."""
    columns, first = {column.name for column in parse_format(spec, sacct.FIELDS)}, None
    for line in lines:
        if not first and sacct.passes_request(line, columns):
            first = ".".join(filter(None, (line.label, line.step)))
        yield line
    if first:
        history.warn(
            f"an efficiency over 100% is more than was asked for; 'jobacct report {first}' says what allowed it"
        )


def _print_csv(args: argparse.Namespace, rows: Iterator[StepRecord], default: str) -> None:
    columns = parse_format(",".join(args.format or [default]), sacct.FIELDS)
    options, writer = FormatOptions(args.noconvert, args.units), csv.writer(sys.stdout, lineterminator="\n")
    if not args.noheader:
        writer.writerow(column.name for column in columns)
    writer.writerows([spreadsheet_cell(column.text(row, options)) for column in columns] for row in rows)
