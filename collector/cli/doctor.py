"""`jobacct doctor`: what this host allows, found by trying it, and how to get the rest."""

import argparse
import json

from jobacct.collector.config import add_options, load_settings
from jobacct.collector.config.load import changed
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.text import printable
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.launch.doctor import check_host

EXAMPLE = """
sudo jobacct doctor
sudo jobacct doctor --slurm -S now-7days --mend
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of findings")
    add = parser.add_argument_group("the history beside Slurm's").add_argument
    add("--slurm", action="store_true", help="in place of the host's checks, list what sacct has and the history lacks")
    add("-S", "--starttime", metavar="TIME", help="of the jobs that ended after this (default: now-1day)")
    add("-E", "--endtime", metavar="TIME", help="and before this (default: now-5minutes)")
    add(
        "-N",
        "--nodelist",
        metavar="NODES",
        help="on these nodes (default: all with a hub or spool folder, or this one)",
    )
    add("--mend", action="store_true", help="as root, store Slurm's account of each job that has none here")
    add_options(parser, "spool", "hub")
    parser.add_argument("--no-hub", action="store_true", help="do not ask the hub that the configuration names")


def main(args: argparse.Namespace) -> int:
    settings = changed(load_settings(vars(args)), {"hub": None} if args.no_hub else {})
    if args.slurm:
        from jobacct.collector.cli.doctor_slurm import check_slurm

        return check_slurm(args, settings)
    if args.mend or args.starttime or args.endtime or args.nodelist:
        raise InputError("--mend, -S, -E and -N are for the check against Slurm; add --slurm")
    findings = list(check_host(settings))
    if address := HubAddress.of(settings):
        from jobacct.collector.cli.doctor_hub import check_hub

        findings += check_hub(address)
    if args.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
        return 0
    width = max(len(finding.topic) for finding in findings)
    for topic, ok, detail, fix in findings:
        print(printable(f"{'ok' if ok else 'no':3} {topic:{width}}  {detail}"))
        if fix and not ok:
            print(printable(f"{'':3} {'':{width}}  -> {fix}"))
    return 0
