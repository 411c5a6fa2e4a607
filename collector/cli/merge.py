"""`jobacct merge`: fold JSON or packed records into one."""

import argparse
import contextlib
import json
import os
from dataclasses import replace

from jobacct.collector.cli.stderr import warn
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.merge import merge_records, number_nodes
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.slurm.codec import aggregate_as_slurm, pack
from jobacct.collector.core.slurm.convert import from_step, to_step
from jobacct.collector.core.slurm.files import LARGEST_FILE, AnyRecord, parse_records
from jobacct.collector.core.slurm.gpu_tres import GPU_TRES
from jobacct.collector.core.slurm.record import AcctRecord, aggregate
from jobacct.collector.core.slurm.stats import stats_strings
from jobacct.collector.core.slurm.wire import DEFAULT_RELEASE, parse_release
from jobacct.collector.host.output import OutputFile

EXAMPLE = """
jobacct merge node1.json node2.json --json step.json
jobacct merge --slurm-protocol 22.05 node1.pack node2.pack --pack step.pack
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="from --json, --pack or 'acct --json'; '-' is standard input")
    add("--json", metavar="FILE", help="write the merged record; with no output named, it goes to standard output")
    add("--pack", metavar="FILE", help="write the merged record in Slurm's wire format")
    add(
        "--slurm-protocol",
        metavar="RELEASE",
        default=DEFAULT_RELEASE,
        help="the Slurm release of packed records, read or written (default: %(default)s)",
    )
    add("-q", "--quiet", action="store_true", help="do not repeat the merged record's notes on standard error")


def main(args: argparse.Namespace) -> int:
    release = parse_release(args.slurm_protocol)
    json_path = "-" if args.json is None and args.pack is None else args.json
    if json_path is not None and args.pack is not None and os.path.realpath(json_path) == os.path.realpath(args.pack):
        raise InputError(f"--json and --pack both name {args.pack!r}: give each its own file")
    if args.pack == "-" and os.isatty(1):
        raise InputError("--pack writes binary data: name a file, or redirect standard output")

    records = [record for path in args.files for record in _read(path, release)]
    steps = number_nodes(record if isinstance(record, StepRecord) else to_step(record) for record in records)
    merged = merge_records(steps or [to_step(AcctRecord())])
    document, notes = merged.to_dict(), merged.quality.notes
    outputs = {}
    any_packed = any(isinstance(record, AcctRecord) for record in records)
    if any_packed or args.pack is not None:
        tables = (record.tres_table or () for record in records if isinstance(record, AcctRecord))
        table = next((rows for rows in tables if any(row.label in GPU_TRES for row in rows)), None)  # for their ids
        pairs = zip(records, steps, strict=True)
        accounts = [r if isinstance(r, AcctRecord) else from_step(step, tres_table=table) for r, step in pairs]
        exact = aggregate(accounts)
        if any_packed and exact:  # all that is known of their tasks
            document["slurm"] = {key: text for key, text in stats_strings(exact).items() if not key.endswith("_ave")}
        if args.pack is not None:
            wrapped = aggregate_as_slurm(accounts, release)
            outputs[args.pack] = pack(wrapped and replace(wrapped, tres_table=None), release)
            if wrapped != exact:
                notes.append("a sum is too large for the packed record, where it has wrapped or rounded as in Slurm")
    if json_path is not None:
        outputs[json_path] = json.dumps(document, indent=2).encode() + b"\n"

    with contextlib.ExitStack() as stack:
        for output in [stack.enter_context(OutputFile(path)) for path in outputs]:  # all are opened before any is kept
            output.commit(outputs[output.path])
    warn(*(f"note: {note}" for note in notes if not args.quiet))
    return 0


def _read(path: str, release: str) -> list[AnyRecord]:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as stream:
            data = bytearray()
            while len(data) <= LARGEST_FILE and (chunk := stream.read(1 << 16)):
                data += chunk
        return parse_records(bytes(data), release)
    except OSError as error:
        raise InputError(f"cannot read {path!r}: {error.strerror}") from error
    except InputError as error:
        raise InputError(f"{'standard input' if path == '-' else path}: {error}") from error
