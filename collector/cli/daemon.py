"""`jobacct daemon`: the node service."""

import argparse
import faulthandler
import os
import re
from importlib import resources

from jobacct.cgroup.group import CgroupError
from jobacct.cgroup.hierarchy import find_hierarchy
from jobacct.collector.cli.serving import Systemd, start_log
from jobacct.collector.config import Settings, add_options, load_settings
from jobacct.collector.config.load import changed
from jobacct.collector.config.settings import METRICS
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.text import printable

EXAMPLE = """
jobacct daemon --print unit > /etc/systemd/system/jobacct.service
jobacct daemon --metrics :9306 --metrics-token-file /etc/jobacct/metrics.token --spool /shared/jobacct
"""

_FILES = {"unit": "jobacct.service", "dashboard": "dashboard.json", "alerts": "alerts.yml"}
_BEATS_A_LIMIT = 6
_RELOAD_S = 60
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
    add = parser.add_mutually_exclusive_group().add_argument
    add("--print", choices=_FILES, help="print the systemd unit, Grafana's dashboard or Prometheus's alerts, and exit")
    add("--reload", action="store_true", help="have the running service read its configuration again, and exit")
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


def _read_settings(args: argparse.Namespace) -> Settings:
    settings = load_settings(vars(args))
    if not settings.history and (settings.spool or settings.hub or settings.admin_comment):
        raise InputError("--spool, --hub and --admin-comment take their records from the history; drop --no-history")
    if settings.admin_comment and not settings.sacct_period:
        raise InputError("--admin-comment learns of a job's end from sacct; give --sacct-period a number above 0")
    return settings


def main(args: argparse.Namespace) -> int:
    if args.print:
        print(resources.files("jobacct.collector.service").joinpath(_FILES[args.print]).read_text(), end="")
        return 0
    if args.reload:
        return _reload(args)
    settings = _read_settings(args)
    if args.node is not None and not re.fullmatch(r"[\w.-]{1,64}", args.node, re.ASCII):
        raise InputError(f"--node: {args.node!r} is not a node's name; give the NodeName of slurm.conf")
    if os.geteuid() != 0:
        raise UnavailableError("the node service needs root; without it, use 'srun jobacct run -- COMMAND'")
    folder, systemd = _slice_folder(settings), Systemd()
    from jobacct.collector.service.control import Control
    from jobacct.collector.service.daemon import Service
    from jobacct.collector.service.slurm_step import check_tracker

    check_tracker(settings)
    start_log()
    faulthandler.enable(2)  # the watchdog's SIGABRT then logs where each thread stood
    service = Service(changed(settings, {}), folder, args.node)
    control = Control(service, settings, lambda: _read_settings(args))
    news = f"watching {folder}" + ("" if os.path.isdir(folder) else ", which does not exist yet")
    news += f"; {control.endpoint}" if settings.metrics else ""
    heartbeat_s = systemd.watchdog_s and systemd.watchdog_s / _BEATS_A_LIMIT
    service.run(lambda: systemd.announce(news), control.obey, lambda: systemd.notify("WATCHDOG=1"), heartbeat_s)
    return 0


def _reload(args: argparse.Namespace) -> int:
    from jobacct.collector.service.control_client import ask_service

    if any(getattr(args, key) is not None for key in (*_SETTINGS, "node", "config", "slurm_conf")):
        raise InputError("--reload takes no other option", "the service reads its own configuration file again")
    if os.geteuid() != 0:
        raise UnavailableError("only root can reload the node service", "use sudo")
    print(printable(ask_service("reload", _RELOAD_S)["message"]))
    return 0
