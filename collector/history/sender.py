"""Sends finished steps from this node's history to the spool folder and the hub. Neither waits for the other."""

import contextlib
import time
from collections.abc import Callable, Iterator

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.courier import Courier
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.outbox import Outbox
from jobacct.collector.history.spool_delivery import SpoolDelivery


class Sender:
    def __init__(self, policy: Policy, warn: Callable[[str], None], lasting: bool = False) -> None:
        """A `lasting` one tries again until it succeeds. Any other leaves that to the next collector."""
        self._warn, self._lasting = warn, lasting
        self._running: set[tuple[int, str]] = set()
        self._couriers: dict[str, Courier] = {}
        if policy.spool:
            outbox, spool = Outbox.of_spool(policy.spool), SpoolDelivery(policy.spool, policy, warn)
            self._couriers["spool"] = Courier(outbox, spool, self._running, warn, lasting)
        if policy.hub:
            from jobacct.collector.history.hub_delivery import HubDelivery

            self._couriers["hub"] = Courier(
                Outbox.of_hub(), HubDelivery(policy.hub, warn), self._running, warn, lasting
            )

    @contextlib.contextmanager
    def storing(self, record: StepRecord) -> Iterator[None]:
        """Around a step's first checkpoint, so that whoever ends it sends it, and around its final record."""
        step, is_final = (record.uid or 0, journal.step_name(record)), record.state not in LIVE_STATES
        self._running.add(step)
        try:
            with contextlib.ExitStack() as markers:
                for courier in self._couriers.values():
                    try:
                        markers.enter_context(courier.outbox.marking(*step, sync=is_final))
                    except (OSError, JobacctError) as error:
                        self._warn(f"step {record.job}.{record.step} may not reach {courier.destination.name}: {error}")
                yield
        finally:
            if is_final:
                self._running.discard(step)

    def send(self, patience_s: float | None = None) -> None:
        """All that has ended. Only one that is about to exit waits, by default not for long: a server can hang."""
        began = time.monotonic()
        limits = {
            one: one.destination.patience_s if patience_s is None else patience_s for one in self._couriers.values()
        }
        for courier, limit_s in limits.items():
            courier.start(limit_s)
        for courier, limit_s in () if self._lasting else limits.items():
            courier.wait(max(began + limit_s - time.monotonic(), 0))

    def unsent(self, destination: str) -> int | None:
        """How many ended steps wait for the "spool" or the "hub". None if there is no such destination."""
        courier = self._couriers.get(destination)
        return len({marker[:2] for marker in courier.pending()}) if courier else None
