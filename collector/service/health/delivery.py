"""The checks of the hub and the spool folder. An outage hits all nodes and loses nothing, so it only warns."""

import contextlib
import os
import time
from collections.abc import Iterator

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.text import format_seconds
from jobacct.collector.history.courier import count_ended
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.outbox import Outbox
from jobacct.collector.service.health.verdict import Verdict

_STALLED_S = 300  # a service's tries are at most 2 minutes apart


def check_hub(address: HubAddress, patience_s: float) -> Iterator[Verdict]:
    try:
        with contextlib.closing(HubClient(address, patience_s)) as client:
            client.ask("rows", {"jobs": []})
        yield Verdict("hub", "ok", f"{address} answers, and knows who you are")
    except JobacctError as error:
        yield Verdict("hub", "warning", error.cause, error.fix)


def check_spool(folder: str) -> Iterator[Verdict]:
    if not os.path.isdir(folder):
        yield Verdict("spool", "warning", f"{folder} is missing", "mount its file system, or make the folder")
    elif not os.geteuid() and not os.access(folder, os.W_OK):
        yield Verdict("spool", "warning", f"root cannot write {folder}", "export it writable, with no_root_squash")
    else:
        yield Verdict("spool", "ok", f"{folder} is there")


def check_outbox(kind: str, outbox: Outbox) -> Iterator[Verdict]:
    """A busy node often has a record on its way, so the sign of trouble is that none has arrived for a while."""
    waiting, delivered = count_ended(outbox.markers()), outbox.delivered_unix_s()
    age_s = None if delivered is None else max(time.time() - delivered, 0)
    last = "nothing has been delivered yet" if age_s is None else f"the last delivery was {format_seconds(age_s)} ago"
    is_stalled = waiting and (age_s is None or age_s > _STALLED_S)
    detail = f"{last}; records that wait for the {kind}: {waiting:,}"
    fix = f"the node service, or root's next run, sends them once the {kind} takes them"
    yield Verdict(f"{kind} outbox", "warning" if is_stalled else "ok", detail, fix)
