"""`jobacct daemon`: the node service."""

import argparse
import os
import re
from importlib import resources
from typing import TYPE_CHECKING

from jobacct.cgroup.group import CgroupError
from jobacct.cgroup.hierarchy import find_hierarchy
from jobacct.collector.cli.serving import announce, start_log
from jobacct.collector.config import Settings, add_options, load_settings
from jobacct.collector.config.settings import METRICS
from jobacct.collector.core.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from jobacct.collector.service.daemon import Service

EXAMPLE = """
jobacct daemon --print unit > /etc/systemd/system/jobacct.service
jobacct daemon --metrics :9306 --metrics-token-file /etc/jobacct/metrics.token --spool /shared/jobacct
"""

_FILES = {"unit": "jobacct.service", "dashboard": "dashboard.json"}
_SETTINGS = (
    "slice",
    *METRICS,
    "spool",
    "hub",
    "store_argv",
    "sacct_period",
    "admin_comment",
    "freq",
    "tracker",
    "memory_peak",
    "filesystems",
    "network",
    "energy",
    "gpu",
    "gpu_period",
    "history",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--node", metavar="NAME", help="Slurm's name for this node (default: its scope's, or the short host name)")
    add("--print", choices=_FILES, help="print the systemd unit or the Grafana dashboard, and exit")
    add_options(parser, *_SETTINGS)


def _slice_folder(settings: Settings) -> str:
    name, origin = settings.slice, settings.origins.get("slice", "--slice")
    try:
        hierarchy = find_hierarchy()
    except CgroupError as error:
        raise UnavailableError(str(error)) from error
    path = os.path.normpath(name)
    folder = path if path.startswith(f"{hierarchy.mount_point}/") else hierarchy.folder(name)
    may_come = name.endswith(".slice") or origin.endswith("CgroupSlice")  # with slurmd, which starts after us
    if not folder or not (may_come or os.path.isdir(folder)):
        raise InputError(f"{origin}: {name!r} is not a cgroup below {hierarchy.mount_point}")
    return folder


def _serve_metrics(address: tuple[str, int], settings: Settings, service: "Service") -> str:
    """Returns a line for the log."""
    from jobacct.collector.service.exporter import Exporter
    from jobacct.collector.service.metrics import JobMetrics, NodeMetrics
    from jobacct.collector.service.metrics_access import Access

    access = Access(settings)
    port = Exporter(address, {"node": NodeMetrics(service), "jobs": JobMetrics(service)}, access).port
    if access.open:
        shown = "show jobs to everybody"
    elif access.token_file:
        shown = "show jobs to those with the token"
    else:
        shown = "show no job until metrics_token_file or metrics_open is set"
    return f"metrics on port {port}{', over TLS,' if access.certificate else ''} {shown}"


def main(args: argparse.Namespace) -> int:
    if args.print:
        print(resources.files("jobacct.collector.service").joinpath(_FILES[args.print]).read_text(), end="")
        return 0
    settings = load_settings(vars(args))
    if args.node is not None and not re.fullmatch(r"[\w.-]{1,64}", args.node, re.ASCII):
        raise InputError(f"--node: {args.node!r} is not a node's name; give the NodeName of slurm.conf")
    if not settings.history and (settings.spool or settings.hub or settings.admin_comment):
        raise InputError("--spool, --hub and --admin-comment take their records from the history; drop --no-history")
    if settings.admin_comment and not settings.sacct_period:
        raise InputError("--admin-comment learns of a job's end from sacct; give --sacct-period a number above 0")
    if os.geteuid() != 0:
        raise UnavailableError("the node service needs root; without it, use 'srun jobacct run -- COMMAND'")
    folder = _slice_folder(settings)
    from jobacct.collector.service.daemon import Service
    from jobacct.collector.service.slurm_step import check_tracker

    check_tracker(settings)
    start_log()
    service, news = Service(settings, folder, args.node), f"watching {folder}"
    news += "" if os.path.isdir(folder) else ", which does not exist yet"
    if settings.metrics:
        news += f"; {_serve_metrics(settings.metrics, settings, service)}"
    service.run(lambda: announce(news))
    return 0
