"""`jobacct usage`: use and waste, summed over many jobs."""

import argparse
import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import NamedTuple

from jobacct.collector.cli.filters import add_filter_arguments, filter_of
from jobacct.collector.cli.past import (
    add_source_arguments,
    count,
    history_name,
    open_history,
    print_lines,
    source_settings,
)
from jobacct.collector.cli.stderr import warn
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.units import parse_job_step
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.host.output import OutputFile
from jobacct.collector.host.users import uid_of
from jobacct.collector.reports.sacct_filters import Filter, split_lists
from jobacct.collector.usage import text
from jobacct.collector.usage.answer import Answer, answer
from jobacct.collector.usage.overview import Overview, overview
from jobacct.collector.usage.question import KEYS, Part, Question
from jobacct.collector.usage.scope import EVERYONE
from jobacct.collector.usage.sqlite_engine import flat_rows, sqlite_engine
from jobacct.collector.usage.trino_engine import FORM, TrinoAddress, trino_engine

EXAMPLE = """
jobacct usage -S 2026-03-01 -E 2026-04-01 --by account,user
jobacct usage --by job --sort wasted_memory_byte_s --top 20
jobacct usage --by name --tag workflow=assembly
jobacct usage --html usage.html
"""
_DEFAULT_WINDOW_S = 30 * 86400
_FOR_THE_PAGE: list[Part] = ["timeline", "peaks", "suggestions", "wasted_cpu_s", "wasted_memory_byte_s", "wasted_gpu_s"]


class _UsageSource(NamedTuple):
    name: str
    ask: Callable[[Question], Answer]
    lacks_running: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("which rows").add_argument
    add("--by", action="append", metavar="KEY,...", help=f"group by {', '.join(KEYS)} or tag:KEY (default: user)")
    add("--sort", metavar="KEY", help="a key, or a column of --json (default: wasted_cpu_s, or else time order)")
    add("--top", type=count, metavar="N", help="only the first N rows")
    add = add_filter_arguments(parser, "those of the last 30 days", "JOB,...").add_argument
    add("--unverified", action="store_true", help="on a hub or Trino, also count jobs on a user's own word")
    add_source_arguments(parser)
    parser.add_argument("--engine", metavar="URL", help=f"ask Trino about exported files: {FORM}")
    add = parser.add_argument_group("output").add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print a list of rows")
    add("--csv", action="store_true", help="print the rows as CSV, with bare numbers")
    add("--html", metavar="FILE", help="write one self-contained page, with charts")


def main(args: argparse.Namespace) -> int:
    wanted = _wanted(args)
    question = _question(args, wanted)
    question.check()
    if args.html is not None:
        from jobacct.collector.usage.page import render_usage

        with OutputFile(args.html) as output:
            output.commit(render_usage(_overview(args, wanted, question)).encode())
        return 0
    found = _overview(args, wanted, question)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.json or args.csv:
        (text.write_json if args.json else text.write_csv)(found, sys.stdout)
        warn(*text.omissions(found))
    else:
        print_lines(text.usage_lines(found))
    return 0


def _wanted(args: argparse.Namespace) -> Filter:
    named = [parse_job_step(item) for item in split_lists(args.jobs) or ()]
    if steps := [f"{job}.{step}" for job, step in named if step]:
        raise InputError(f"usage sums whole jobs, and {steps[0]} is a step", "give the job's id, or use 'jobacct acct'")
    wanted = filter_of(args, frozenset(job for job, _ in named) or None)
    if named or wanted.window.since is not None:
        return wanted
    end = time.time() // 60 * 60 if wanted.window.until is None else wanted.window.until
    return wanted._replace(window=wanted.window._replace(since=end - _DEFAULT_WINDOW_S))


def _question(args: argparse.Namespace, wanted: Filter) -> Question:
    parts: list[Part] = ["rows"]
    if args.html is not None:
        parts += ["total", *_FOR_THE_PAGE]
    elif not (args.json or args.csv):
        parts += ["total"] if args.by else ["total", "wasted_cpu_s"]
    users = split_lists(args.user)
    return Question(
        by=split_lists(args.by) or ["user"],
        sort=args.sort,
        top=args.top,
        parts=parts,
        since=wanted.window.since,
        until=wanted.window.until,
        unverified=args.unverified,
        uids=None if users is None else [uid_of(user) for user in users],
        jobs=sorted(wanted.window.jobs or ()) or None,
        states=sorted(wanted.states or ()) or None,
        names=wanted.names,
        nodes=sorted(wanted.nodes or ()) or None,
        accounts=wanted.accounts,
        partitions=wanted.partitions,
        qos=wanted.qos,
        clusters=wanted.clusters,
        tags=wanted.tags,
        node_counts=[wanted.node_counts[0], wanted.node_counts[-1]] if wanted.node_counts else None,
        cpu_counts=[wanted.cpu_counts[0], wanted.cpu_counts[-1]] if wanted.cpu_counts else None,
    )


def _overview(args: argparse.Namespace, wanted: Filter, question: Question) -> Overview:
    """Nothing is shown until the source is closed, which is when a spool folder that was away raises."""
    with _source(args, wanted, question) as source:
        found = overview(question, source.name, source.ask)._replace(lacks_running=source.lacks_running)
    is_no_news = question.unverified and (args.unverified or os.geteuid())  # they asked for them, or ran them
    return found._replace(unverified=0) if is_no_news else found


@contextlib.contextmanager
def _source(args: argparse.Namespace, wanted: Filter, question: Question) -> Iterator[_UsageSource]:
    if args.engine is not None:
        if args.hub or args.spool:
            raise InputError("--engine reads only Trino's tables", "leave out --hub and --spool")
        with trino_engine(trino := TrinoAddress.parse(args.engine)) as engine:
            yield _UsageSource(f"Trino at {trino}", lambda asked: answer(engine, asked, EVERYONE))
    elif hub := HubAddress.of(settings := source_settings(args)):
        if args.spool:
            raise InputError("with a hub, usage reads nothing else", "leave out --spool, or add --no-hub")
        with contextlib.closing(HubClient(hub)) as client:
            yield _UsageSource(f"the hub at {hub}", lambda asked: client.ask("usage", asdict(asked)), True)
    else:
        question.unverified = True  # on a lone machine, users' own runs may be all that there is
        with open_history(args, split_lists(args.user), args.allusers) as history:
            rows = flat_rows(history.jobs(wanted.selection()), "node" in question.by or bool(question.nodes))
            with sqlite_engine(rows) as engine:
                yield _UsageSource(history_name(settings), lambda asked: answer(engine, asked, EVERYONE))
