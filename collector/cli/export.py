"""`jobacct export`: jobs and steps as Parquet files."""

import argparse
import contextlib
import os

from jobacct.collector.cli.extras import require_duckdb
from jobacct.collector.cli.past import add_source_arguments, history_name, open_history, print_lines, source_settings
from jobacct.collector.core.errors import InputError
from jobacct.collector.history.database import Selection
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.host.users import gid_of
from jobacct.collector.reports.need import listed
from jobacct.collector.usage import export_stream
from jobacct.collector.usage.export_folder import ExportDraft, replacing
from jobacct.collector.usage.export_local import add_rows, set_rows_aside

EXAMPLE = """
jobacct export --parquet export
python3 -c 'import pandas; print(pandas.read_parquet("export/jobs"))'
"""
_PATIENCE_S = 3600  # the hub writes one export at a time, and sends nothing until it is whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = "write the tables jobs, steps, nodes and months here, in place of an earlier export"
    parser.add_argument("--parquet", metavar="DIR", required=True, help=where)
    parser.add_argument("--group", metavar="GROUP", help="let this group read the export too (default: only you)")
    homes = "as root without a hub, also look in the homes that autofs would have to mount"
    parser.add_argument("-a", "--allusers", action="store_true", help=homes)
    add_source_arguments(parser)


def main(args: argparse.Namespace) -> int:
    settings, gid = source_settings(args), None if args.group is None else _gid(args.group)
    if (address := HubAddress.of(settings)) and args.spool:
        raise InputError("an export is of the hub or of the spool folder, not of both", "add --no-hub, or drop --spool")
    if not address:
        require_duckdb("without a hub, export")
    with replacing(args.parquet, gid) as draft:
        if address:
            _add_hub(address, draft)
        else:
            _add_history(args, draft)
    source = f"the hub at {address}" if address else history_name(settings)
    kinds = {"job": draft.rows["jobs"], "step": draft.rows["steps"], "monthly total": draft.rows["months"]}
    counts = [f"{rows:,} {kind}{'s' * (rows != 1)}" for kind, rows in kinds.items() if rows or kind == "job"]
    readers = "you" if gid is None else f"you and the group {args.group}"
    print_lines([f"Exported {listed(counts)} from {source}. Only {readers} may read the files."])
    return 0


def _gid(group: str) -> int:
    gid = gid_of(group)
    if os.geteuid() and gid not in (os.getegid(), *os.getgroups()):
        raise InputError(f"you are not in the group {group!r}", "name one of yours, or export as root")
    return gid


def _add_hub(address: HubAddress, draft: ExportDraft) -> None:
    with contextlib.closing(HubClient(address, _PATIENCE_S)) as hub, hub.answer("export", b"{}") as stream:
        draft.add(export_stream.receive(stream))


def _add_history(args: argparse.Namespace, draft: ExportDraft) -> None:
    with open_history(args, None, args.allusers) as history:  # it raises at its end if a part was away
        set_rows_aside(history.jobs(Selection()), draft)
    add_rows(draft)
