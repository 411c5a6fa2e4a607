"""sacct's options for choosing jobs, which `acct` and `usage` share."""

import argparse
from datetime import datetime

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.hostlist import parse_counts, parse_nodes
from jobacct.collector.core.labels import parse_tags
from jobacct.collector.history.database import Selection
from jobacct.collector.reports.sacct_filters import Filter, parse_states, split_lists
from jobacct.collector.reports.sacct_times import parse_time


def add_filter_arguments(parser: argparse.ArgumentParser, by_default: str, ids: str) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(f"which jobs (by default, {by_default})")
    add = group.add_argument
    add("-j", "--jobs", "--job", action="append", metavar=ids, help="these jobs, whenever they ran: 7, 7_2, 7+1")
    add("-u", "--user", "--uid", action="append", metavar="USER,...", help="these users' jobs")
    add("-S", "--starttime", "--start", metavar="TIME", help="jobs that ran after this: 2026-03-01T08:00, now-2days")
    add("-E", "--endtime", "--end", metavar="TIME", help="jobs that ran before this")
    add("-s", "--state", action="append", metavar="STATE,...", help="jobs in these states: COMPLETED or CD, OOM, ...")
    add("--name", action="append", metavar="NAME,...", help="jobs with these names")
    add("--tag", action="append", metavar="KEY=VALUE", help="jobs that have all these tags")
    add("-A", "--accounts", "--account", action="append", metavar="NAME,...", help="Slurm's jobs in these accounts")
    add("-r", "--partition", action="append", metavar="NAME,...", help="Slurm's jobs in these partitions")
    add("-q", "--qos", action="append", metavar="NAME,...", help="Slurm's jobs with these qualities of service")
    add("-M", "--clusters", "--cluster", action="append", metavar="NAME,...", help="Slurm's jobs of these clusters")
    add("-N", "--nodelist", action="append", metavar="NODES", help="jobs that ran on any of these: n1,n[03-08]")
    add("-i", "--nnodes", metavar="MIN[-MAX]", help="jobs with this many nodes")
    add("-I", "--ncpus", metavar="MIN[-MAX]", help="jobs with this many CPUs")
    add("-a", "--allusers", action="store_true", help="as root, also look in the homes that autofs would have to mount")
    return group


def filter_of(args: argparse.Namespace, jobs: frozenset[str] | None, default_start: str | None = None) -> Filter:
    now, start = datetime.now(), args.starttime or default_start
    since, until = (None if text is None else parse_time(text, now) for text in (start, args.endtime))
    if since is not None and until is not None and since > until:
        raise InputError("--starttime is after --endtime; swap them")
    states = split_lists(args.state)
    clusters = split_lists(args.clusters)
    return Filter(
        Selection(jobs, since, until).with_members(),
        None if states is None else parse_states(states),
        split_lists(args.name),
        None if args.nodelist is None else set(parse_nodes(",".join(args.nodelist))),
        None if args.nnodes is None else parse_counts(args.nnodes),
        None if args.ncpus is None else parse_counts(args.ncpus),
        _lowered(split_lists(args.accounts)),
        split_lists(args.partition),
        _lowered(split_lists(args.qos)),
        None if clusters and {"all", "-1"} & {*clusters} else _lowered(clusters),
        None if args.tag is None else parse_tags(args.tag),
    )


def _lowered(names: list[str] | None) -> list[str] | None:
    """Slurm takes such a name in either case, and mostly keeps it in lower case."""
    return names and list({*names, *map(str.lower, names)})
