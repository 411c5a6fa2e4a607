"""`jobacct hub`: the cluster's store of records, and root's requests to it."""

import argparse
import contextlib
import json
import os
import shutil
from importlib import resources

from jobacct.collector.cli.extras import require_duckdb
from jobacct.collector.cli.serving import Systemd, start_log
from jobacct.collector.config import Settings, add_options, load_settings, values
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.history import journal
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.host.output import OutputFile
from jobacct.collector.host.users import uid_of

EXAMPLE = """
jobacct hub --listen 0.0.0.0:9307 --hub-staff hpcadmins,physics-leads:physics
jobacct hub --print unit > /etc/systemd/system/jobacct-hub.service
jobacct hub --import --spool /shared/jobacct
jobacct hub --backup /backup/jobacct.duckdb
"""

_OWN_SETTINGS = ("hub_dir", "hub_staff", "hub_details_days", "hub_max_age_days", "sacct_period")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to do (by default, be the hub)").add_mutually_exclusive_group().add_argument
    add("--listen", metavar="HOST:PORT", type=_address, help="be the hub at this address")
    add("--print", choices=["unit"], help="print the systemd unit")
    add("--status", action="store_true", help="print what the hub holds, as JSON")
    add("--import", dest="imports", action="store_true", help="send it this host's history, and the spool folder's")
    add("--backup", metavar="FILE", help="copy its database, as it is at one moment")
    add("--restore", metavar="FILE", help="give it a backup; what it has received since then is kept")
    add("--forget", metavar="USER", help="erase all of one user's records and totals")
    add("--expire", action="store_true", help="apply its retention now")
    parser.add_argument("-a", "--allusers", action="store_true", help="with --import, also mount and read every home")
    add_options(parser, "hub", "hub_user", "munge_socket", "spool", *_OWN_SETTINGS)


def main(args: argparse.Namespace) -> int:
    if args.print:
        print(resources.files("jobacct.collector.hub").joinpath("jobacct-hub.service").read_text(), end="")
        return 0
    settings = load_settings(vars(args))
    if not (args.status or args.imports or args.expire) and {args.backup, args.restore, args.forget} == {None}:
        return _serve(settings, args.listen)
    for name in (name for name in _OWN_SETTINGS if getattr(args, name) is not None):
        raise InputError(f"--{name.replace('_', '-')} cannot change a hub that runs", f"set {name} and restart it")
    if not (address := HubAddress.of(settings)):
        raise InputError("no hub is named", "give --hub HOST:PORT, or set hub in the configuration")
    if args.imports:
        from jobacct.collector.cli.hub_import import import_history

        return import_history(address, settings.spool, args.allusers)
    with contextlib.closing(HubClient(address, patience_s=None)) as hub:
        if args.status:
            print(json.dumps(hub.ask("status", {}), indent=2))
        elif args.backup is not None:
            _back_up(hub, args.backup)
        elif args.restore is not None:
            _restore(hub, args.restore)
        elif args.forget is not None:
            done = hub.ask("forget", {"uid": (uid := uid_of(args.forget))})
            print(f"Erased {done['records']:,} records of uid {uid}, and their totals.")
        else:
            done = hub.ask("expire", {})
            print(f"{done['jobs']:,} jobs are now only in the monthly totals; {done['details']:,} steps lost details.")
    return 0


def _address(text: str) -> tuple[str, int]:
    try:
        return values.address(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _serve(settings: Settings, listen: tuple[str, int] | None) -> int:
    if not (address := listen or settings.hub_listen or settings.hub):
        raise InputError("there is no address to listen on", "give --listen HOST:PORT, or set hub in the configuration")
    if os.geteuid() not in (0, uid_of(settings.hub_user or "0")):
        raise UnavailableError("nodes would not trust a hub of this user's", "use sudo, or name the user in hub_user")
    require_duckdb("the hub", "aiohttp", "cryptography")
    from jobacct.collector.hub.main import run_hub

    start_log()
    run_hub(settings, address, Systemd().announce)
    return 0


def _back_up(hub: HubClient, path: str) -> None:
    folder = os.path.realpath(os.path.dirname(hub.ask("status", {})["file"]))
    if os.path.commonpath([folder, os.path.realpath(path)]) == folder:
        raise InputError(f"{path!r} is in the hub's own folder", "name a file elsewhere, at best on another disk")
    with OutputFile(path, private=True) as output:
        try:
            with hub.answer("backup", b"{}") as response:
                shutil.copyfileobj(response, output.stream)
            output.stream.flush()
            if not output.in_place:
                os.fsync(output.stream.fileno())
        except OSError as error:
            raise UnavailableError(f"cannot write {path!r}: {error.strerror}") from error
        output.commit()
    if not output.in_place:
        journal.sync(os.path.dirname(os.path.abspath(path)))


def _restore(hub: HubClient, path: str) -> None:
    if not os.path.isfile(path):
        raise InputError(f"there is no file {path!r}", "name one that --backup wrote")
    with open(path, "rb") as file, hub.answer("restore", file) as response:
        done = json.load(response)
    print(f"Restored. The hub has {done['jobs']:,} jobs; {done['carried']:,} of its records were not in the backup.")
