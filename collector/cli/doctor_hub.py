"""What `jobacct doctor` says of the hub."""

import contextlib
import os
from collections.abc import Iterator

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.history.courier import count_ended
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.outbox import Outbox
from jobacct.collector.launch.doctor import Check

_PATIENCE_S = 10


def check_hub(address: HubAddress) -> Iterator[Check]:
    try:
        with contextlib.closing(HubClient(address, _PATIENCE_S)) as client:
            client.ask("rows", {"jobs": []})
        yield Check("hub", True, f"{address} answers, and knows who you are")
    except JobacctError as error:
        yield Check("hub", False, error.cause, error.fix)
    if not os.geteuid():
        waiting = count_ended(Outbox.of_hub())
        fix = "the node service, or root's next run, sends them once the hub answers"
        yield Check("hub outbox", not waiting, f"records that wait for the hub: {waiting:,}", fix)
