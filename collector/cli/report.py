"""`jobacct report`: a job's efficiency, what held it back, and what to request next time."""

import argparse
import json

from jobacct.collector.cli.past import add_job_arguments, open_job, print_lines
from jobacct.collector.host.output import OutputFile
from jobacct.collector.reports.analysis import analyse
from jobacct.collector.reports.report_text import report_lines

EXAMPLE = """
jobacct report 42
jobacct report 42 --html job-42.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--html", metavar="FILE", help="write one self-contained page, with charts, in place of the text")
    add("--json", action="store_true", help="print the report as JSON")


def main(args: argparse.Namespace) -> int:
    with open_job(args) as (history, job):
        analysis = analyse(job, history.details)
        if args.html is not None:
            from jobacct.collector.reports.page import render_page

            with OutputFile(args.html) as output:
                output.commit(render_page(analysis).encode())
        elif args.json:
            print(json.dumps(analysis.to_dict()))
        else:
            print_lines(report_lines(analysis))
    return 0
