"""What `acct`, `report` and `tree` share: opening the history, naming a job, and printing."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator

from jobacct.collector.cli.stderr import warn
from jobacct.collector.config import Settings
from jobacct.collector.config.load import SYSTEM_FILE, changed, is_kept_from_us, load_settings
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.text import printable
from jobacct.collector.core.units import parse_job_step
from jobacct.collector.history.database import Selection
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.jobs import Job
from jobacct.collector.history.reader import History, NoSuchJobError
from jobacct.collector.host.users import uid_of


@contextlib.contextmanager
def open_history(args: argparse.Namespace, users: Iterable[str] | None, every_home: bool = False) -> Iterator[History]:
    """The history of these users, or all that the caller may see. If a part is away, it raises after the output."""
    settings = source_settings(args)
    uids = None if users is None else frozenset(_uid(user, settings) for user in users)
    history = History(uids, settings.spool, every_home, HubAddress.of(settings))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    away: list[str] = []
    try:
        try:
            yield history
        except NoSuchJobError:
            if not any(problem.passing for problem in history.problems):  # or it may be in what is away
                raise
        sys.stdout.flush()
        away = [problem.text for problem in history.problems if problem.passing][:1]
    finally:
        history.close()
        warn(*(problem.text for problem in history.problems if problem.text not in away))
    if away:
        raise UnavailableError(*away)


def _uid(user: str, settings: Settings) -> int:
    """A hub decides for itself whom the caller may see."""
    uid = uid_of(user)
    if os.geteuid() not in (0, uid) and not settings.hub:
        raise InputError(f"only root can see the jobs of another user; leave out {user!r}")
    return uid


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 11):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--spool", metavar="FOLDER", help="also read other nodes' steps from this shared folder")
    hub = parser.add_mutually_exclusive_group()
    hub.add_argument("--hub", metavar="HOST:PORT", help="also read the cluster's jobs from this hub")
    hub.add_argument("--no-hub", action="store_true", help="do not ask the hub that the configuration names")
    parser.add_argument("--config", metavar="FILE", help="take the spool folder and the hub from this TOML file")


def source_settings(args: argparse.Namespace) -> Settings:
    """The settings, under the flags of `add_source_arguments`."""
    settings = load_settings({"spool": args.spool, "hub": args.hub, "config": args.config})
    if is_kept_from_us(vars(args)) and not (settings.hub or settings.spool or args.no_hub):
        warn(f"you may not read {SYSTEM_FILE}, so jobs on other nodes are left out; give --hub, --spool or --no-hub")
    return changed(settings, {"hub": None}) if args.no_hub else settings


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("job", metavar="JOB[.STEP]", help="the job, or one step of it; 'last' is your latest job")
    parser.add_argument("-u", "--user", action="append", metavar="USER", help="look only among this user's jobs")
    back = "go N runs back, if the id was reused; with 'last', N jobs back"
    parser.add_argument("--earlier", type=count, default=0, metavar="N", help=back)


@contextlib.contextmanager
def open_job(args: argparse.Namespace) -> Iterator[tuple[History, Job]]:
    """`last` is the caller's latest, or that of the users who are named, unless one of their jobs has that id."""
    job_id, step = parse_job_step(args.job)
    with open_history(args, args.user or ([str(os.geteuid())] if job_id == "last" else None)) as history:
        if job_id == "last" and not any(history.jobs(Selection(frozenset([job_id])))):
            job = history.last_job(step, args.earlier)
        else:
            job = history.job(job_id, step, args.earlier)
        history.expect_details(job.parts)
        yield history, job


def history_name(settings: Settings) -> str:
    return "this machine's history" + " and the spool folder" * bool(settings.spool)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line).rstrip())
