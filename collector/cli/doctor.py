"""`jobacct doctor`: what this host allows, found by trying it, and how to get the rest."""

import argparse
import json

from jobacct.collector.config import add_options, load_settings
from jobacct.collector.core.text import printable
from jobacct.collector.launch.doctor import check_host

EXAMPLE = "sudo jobacct doctor"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of findings")
    add_options(parser)


def main(args: argparse.Namespace) -> int:
    findings = list(check_host(load_settings(vars(args))))
    if args.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
        return 0
    width = max(len(finding.topic) for finding in findings)
    for topic, ok, detail, fix in findings:
        print(printable(f"{'ok' if ok else 'no':3} {topic:{width}}  {detail}"))
        if fix and not ok:
            print(printable(f"{'':3} {'':{width}}  -> {fix}"))
    return 0
