"""`jobacct hub --import`: sends the hub what this host's history and the spool folder already hold."""

import contextlib
import os

from jobacct.collector.cli.stderr import warn
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.history.delivery import Outgoing
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_delivery import HubDelivery
from jobacct.collector.history.source import Stores
from jobacct.collector.history.store import Problem


def import_history(address: HubAddress, spool: str | None, every_home: bool) -> int:
    """It changes no store, so repeating it is harmless. The status is 1 if the hub refused a record."""
    if os.geteuid():
        raise UnavailableError("the hub takes records only from root", "use sudo")
    problems: list[Problem] = []
    views = Stores(None, spool, every_home, problems).views.values()
    with contextlib.closing(HubDelivery(address, warn)) as hub:
        try:
            hub.deliver(Outgoing(record, details) for view in views for record, details in view.finished())
        finally:
            away = [problem.text for problem in problems if problem.passing][:1]
            warn(*dict.fromkeys(problem.text for problem in problems if problem.text not in away))
            print(f"Records sent to {hub.name}: {hub.taken:,}; refused: {hub.refused:,}", flush=True)
    if away:
        raise UnavailableError(*away)
    return 1 if hub.refused else 0
