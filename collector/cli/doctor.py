"""`jobacct doctor`: what this host allows, found by trying it, and whether what is deployed on it works."""

import argparse
import json

from jobacct.collector.config import Settings, add_options, load_settings, values
from jobacct.collector.config.load import changed, file_named
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.text import printable

EXAMPLE = """
sudo jobacct doctor
sudo jobacct doctor --health --json
sudo jobacct doctor --slurm -S now-7days --mend
"""

_MARKS = {"ok": "ok", "absent": "no", "warning": "warn", "fault": "FAIL"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of findings")
    health = "check only the deployment, for a node health check: the status is 1 if this node loses accounting"
    parser.add_argument("--health", action="store_true", help=health)
    timeout = "the longest wait for the service, and then for the hub and the spool folder (default: %(default)s)"
    parser.add_argument("--timeout", default="10", metavar="SECONDS", help=timeout)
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
    def read_settings() -> Settings:
        return changed(load_settings(vars(args)), {"hub": None} if args.no_hub else {})

    if args.slurm and args.health:
        raise InputError("--health and --slurm are two checks", "run them one after the other")
    if args.slurm:
        from jobacct.collector.cli.doctor_slurm import check_slurm

        return check_slurm(args, read_settings())
    if args.mend or args.starttime or args.endtime or args.nodelist:
        raise InputError("--mend, -S, -E and -N are for the check against Slurm; add --slurm")
    try:
        patience_s = values.seconds(0.05, 3600)(args.timeout)
    except InputError as error:
        raise InputError(f"--timeout: {error}") from None
    from jobacct.collector.service.health.node import check_file
    from jobacct.collector.service.health.survey import settings_anyhow, survey
    from jobacct.collector.service.health.verdict import Verdict

    if args.health:
        settings, findings = settings_anyhow(read_settings, patience_s)
    else:
        from jobacct.collector.launch.doctor import check_host

        settings = read_settings()
        findings = [Verdict(c.topic, "ok" if c.ok else "absent", c.detail, c.fix) for c in check_host(settings)]
    findings += check_file(file_named(vars(args)), settings)
    findings += survey(settings, service_required=args.health, ask_hub=not args.no_hub, patience_s=patience_s)
    if args.json:
        print(json.dumps([finding.to_dict() for finding in findings], indent=2))
    else:
        width = max(len(finding.topic) for finding in findings)
        for topic, level, detail, fix in findings:
            print(printable(f"{_MARKS[level]:4} {topic:{width}}  {detail}"))
            if fix and level != "ok":
                print(printable(f"{'':4} {'':{width}}  -> {fix}"))
    failing = ("fault",) if args.health else ("fault", "warning")
    return int(any(finding.level in failing for finding in findings))
