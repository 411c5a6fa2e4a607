"""`jobacct export`: jobs and steps as Parquet files."""

import argparse
import contextlib

from jobacct.collector.cli.extras import require_duckdb
from jobacct.collector.cli.past import add_source_arguments, open_history, source_settings
from jobacct.collector.core.errors import InputError
from jobacct.collector.history.database import Selection
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.usage import export_stream
from jobacct.collector.usage.export_folder import replacing
from jobacct.collector.usage.export_local import add_rows, set_rows_aside

EXAMPLE = """
jobacct export --parquet export
python3 -c 'import pandas; print(pandas.read_parquet("export/jobs"))'
"""
_PATIENCE_S = 3600  # the hub writes one export at a time, and sends nothing until it is whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = "write the tables jobs, steps, nodes and months here, in place of an earlier export"
    parser.add_argument("--parquet", metavar="DIR", required=True, help=where)
    homes = "as root without a hub, also look in the homes that autofs would have to mount"
    parser.add_argument("-a", "--allusers", action="store_true", help=homes)
    add_source_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if not (address := HubAddress.of(source_settings(args))):
        _export_history(args)
    elif args.spool:
        raise InputError("an export is of the hub or of the spool folder, not of both", "add --no-hub, or drop --spool")
    else:
        _export_hub(address, args.parquet)
    return 0


def _export_hub(address: HubAddress, path: str) -> None:
    hub = HubClient(address, _PATIENCE_S)
    with replacing(path) as draft, contextlib.closing(hub), hub.answer("export", b"{}") as stream:
        draft.add(export_stream.receive(stream))


def _export_history(args: argparse.Namespace) -> None:
    require_duckdb("without a hub, export")
    with replacing(args.parquet) as draft:
        with open_history(args, None, args.allusers) as history:  # it raises at its end if a part was away
            set_rows_aside(history.jobs(Selection()), draft)
        add_rows(draft)
