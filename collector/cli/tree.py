"""`jobacct tree`: a job's processes, and what each cost."""

import argparse
import json
import sys
import textwrap

from jobacct.collector.cli.past import add_job_arguments, count, open_job, print_lines
from jobacct.collector.core.ending import start_of
from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.identity import job_label
from jobacct.collector.history.jobs import Job
from jobacct.collector.history.reader import History
from jobacct.collector.host.output import OutputFile
from jobacct.collector.reports.cost import CommandTotals
from jobacct.collector.reports.trace import TraceWriter
from jobacct.collector.reports.tree import SORT_KEYS, Tree, plain_row
from jobacct.collector.reports.tree_text import command_lines, tree_lines

EXAMPLE = """
jobacct tree 42
jobacct tree 42.0 --no-fold --sort memory --lines 20
jobacct tree 42 --trace trace.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add = parser.add_argument
    add("--sort", choices=SORT_KEYS, default="cpu", help="order siblings by their subtrees' figures (default: cpu)")
    add("--no-fold", action="store_true", help="give every process a line, with its arguments")
    add("--depth", type=count, metavar="N", help="show N generations below the tasks")
    add("--lines", type=count, default=100, metavar="N", help="the most lines in a table (default: 100; 0: all)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--commands", action="store_true", help="show only the totals by command")
    add("--json", action="store_true", help="print the whole tree and the totals as JSON")
    add("--trace", metavar="FILE", help="write a trace for Perfetto in place of the tables")


def main(args: argparse.Namespace) -> int:
    with open_job(args) as (history, job):
        if args.trace is not None:
            _write_trace(history, job, args.trace)
            return 0
        totals, trees = CommandTotals(), {name: Tree(fold=not args.no_fold) for name in job.steps}
        for part in job.parts:
            details = history.details(part)
            totals.add(part.record, details)
            if not args.commands:
                trees[part.record.step].add(details)
        if args.json:
            _print_json(job, trees, totals, args)
            return 0
        if not args.commands:
            _print_trees(job, trees, args)
        if totals.ranked():
            print_lines(command_lines(totals, args.lines))
        print_lines(textwrap.wrap(totals.reconciliation(), 100))
    return 0


def _print_trees(job: Job, trees: dict[str, Tree], args: argparse.Namespace) -> None:
    unicode = (sys.stdout.encoding or "").lower() == "utf-8"
    for name, tree in trees.items():
        record, rows = job.steps[name].record, tree.rows(args.sort, args.depth)
        print_lines([f"Step {job_label(record)}.{name} on {record.node}: {record.state}"])
        print_lines(tree_lines(rows, args.sort, args.lines, unicode) if rows else ["No ended process is on record."])
        print()


def _print_json(job: Job, trees: dict[str, Tree], totals: CommandTotals, args: argparse.Namespace) -> None:
    steps = [
        {"step": name, "tree": [plain_row(depth, branch) for depth, _, branch in tree.rows(args.sort, args.depth)]}
        for name, tree in trees.items()
    ]
    commands = [cost.to_dict() for cost in totals.ranked()]
    cpu = {"cpu_s": totals.cgroup_cpu_s, "unattributed_cpu_s": totals.unattributed_cpu_s}
    print(json.dumps({"schema": 1, "job": job.id, "steps": steps, "commands": commands, **cpu}))


def _write_trace(history: History, job: Job, path: str) -> None:
    with OutputFile(path) as output:
        try:
            trace = TraceWriter(output.stream, min(start_of(part.record) for part in job.parts))
            for part in job.parts:
                trace.add(part.record, history.details(part))
            trace.finish()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise JobacctError(f"cannot write {path!r}: {error.strerror}") from error
        output.commit()
