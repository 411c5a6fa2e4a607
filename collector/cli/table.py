"""The options that `stat` and `acct` share with sstat and sacct, and printing a table as they ask."""

import argparse
import itertools
import sys
from collections.abc import Iterable, Sequence

from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.slurm.formats import UNITS, FormatOptions
from jobacct.collector.core.slurm.table import Field, Layout, check_delimiter, parse_format, render


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("table")
    add = group.add_argument
    add("-o", "--format", "--fields", action="append", metavar="LIST", help="the columns: Name,Name%%WIDTH,... or ALL")
    add("-e", "--helpformat", action="store_true", help="list the fields that --format takes")
    add("-p", "--parsable", action="store_true", help="end each cell with '|'; neither pad nor cut")
    add("-P", "--parsable2", action="store_true", help="the same, with no '|' after the last cell")
    add("--delimiter", default="|", metavar="TEXT", help="with -p or -P, use this in place of '|'")
    add("-n", "--noheader", action="store_true", help="print no header")
    add("--noconvert", action="store_true", help="keep figures in their source units: bytes, for memory")
    add("--units", type=str.upper, choices=UNITS[1:], help="show figures in this unit")


def print_table(args: argparse.Namespace, records: Iterable[StepRecord], fields: Sequence[Field], default: str) -> None:
    """Print `records` in the columns of --format, or else of `default`; with --helpformat, list `fields` instead.

    `records` is not touched until the options have been checked, so pass a generator if fetching them can fail.
    """
    if args.helpformat:
        names = sorted({field.name for field in fields}, key=str.lower)
        print_lines(" ".join(f"{name:19}" for name in names[at : at + 4]).rstrip() for at in range(0, len(names), 4))
        return
    columns = parse_format(",".join(args.format or [default]), fields)
    delimiter = check_delimiter(args.delimiter) if args.parsable or args.parsable2 else None
    layout = Layout(header=not args.noheader, delimiter=delimiter, trailing_delimiter=not args.parsable2)
    rest = iter(records)
    records = itertools.chain(list(itertools.islice(rest, 1)), rest)  # no header above an error
    print_lines(render(records, columns, FormatOptions(args.noconvert, args.units), layout))


def print_lines(lines: Iterable[str]) -> None:
    """What the locale cannot show is escaped."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    for line in lines:
        print(line.encode(encoding, "backslashreplace").decode(encoding))
