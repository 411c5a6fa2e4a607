"""`jobacct doctor --slurm`: the history held against Slurm's database."""

import argparse
import json
import os
from collections.abc import Iterator
from datetime import datetime

from jobacct.collector.cli.past import open_history, print_lines
from jobacct.collector.cli.stderr import warn
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.hostlist import parse_nodes
from jobacct.collector.core.identity import job_label
from jobacct.collector.core.nesting import is_slurms
from jobacct.collector.core.text import clipped
from jobacct.collector.history.database import Selection
from jobacct.collector.history.journal import policy_of
from jobacct.collector.history.reader import History
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.writer import store_final
from jobacct.collector.reports.sacct_times import parse_time
from jobacct.collector.service.audit import Audited, audit
from jobacct.collector.service.sacct_client import Sacct

_SENDING_S = 600


def check_slurm(args: argparse.Namespace, settings: Settings) -> int:
    now = datetime.now()
    since, until = parse_time(args.starttime or "now-1day", now), parse_time(args.endtime or "now-5minutes", now)
    if since > until:
        raise InputError("--starttime is after --endtime, which by default is five minutes ago; give both")
    if args.mend and os.geteuid():
        raise UnavailableError("--mend writes in the history that root keeps", "use sudo")
    sacct, policy = Sacct(settings), policy_of(settings)
    sender = Sender(policy, warn) if args.mend and policy.sends else None
    checked, mended, lacking = 0, 0, list[dict[str, object]]()
    with open_history(args, None if os.geteuid() == 0 else [str(os.geteuid())]) as history:
        nodelist = args.nodelist or (None if settings.spool or settings.hub else _own_names(history, since, until))
        if is_guess := nodelist == "":
            nodelist = os.uname().nodename.partition(".")[0]
        nodes = set(parse_nodes(nodelist)) if nodelist else None
        for found in audit(sacct, history, since, until, nodes):
            checked += 1
            if args.mend and not found.joined:
                warn(*store_final(found.allocation, policy, sender, send=False))
                found, mended = found._replace(joined=True), mended + 1
            if found.missing or not found.joined:
                lacking.append(found.to_dict())
                print_lines(() if args.json else _lines(found))
        if is_guess and not checked:
            cause = f"no record has Slurm's name for this node, and sacct has no job on {nodelist} in this time"
            raise InputError(cause, "give the name with -N")
        if sender:
            sender.send(_SENDING_S)
        if args.json:
            print(json.dumps(lacking, indent=2))
        else:
            scope = f" on {clipped(nodelist, 60)}" if nodelist else ""
            outcome = f"{len(lacking)} lacking here" + f", {mended} joined now" * args.mend
            print_lines([f"Jobs in sacct that ended{scope} in this time: {checked}; {outcome}"])
            if not all(job["joined"] for job in lacking):
                print("-> as root, add --mend to store Slurm's account of the jobs that are not joined")
    return 1 if lacking else 0


def _own_names(history: History, since: float, until: float) -> str:
    """Without a spool folder or a hub the history is this node's. Slurm's name for it need not be the host's."""
    for selection in (Selection(None, since, until), Selection()):  # the service may have been down all that time
        parts = (part for job in history.jobs(selection) for part in job.parts)
        if names := {part.record.node for part in parts if not part.place.keeper and is_slurms(part.record)}:
            break
    return ",".join(sorted(names))


def _lines(found: Audited) -> Iterator[str]:
    label = job_label(found.allocation)
    if not found.joined:
        yield f"{label:16} not joined"
    for step, nodes in found.missing.items():
        yield f"{f'{label}.{step}':16} no record from {clipped(','.join(nodes), 200)}"
