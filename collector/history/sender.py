"""Sends finished steps from this node's history to the spool folder and the hub. Neither waits for the other."""

import contextlib
import time
from collections.abc import Callable, Iterator

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.courier import Courier, count_ended
from jobacct.collector.history.delivery import Destination
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.outbox import Outbox
from jobacct.collector.history.spool_delivery import SpoolDelivery


class Sender:
    def __init__(self, policy: Policy, warn: Callable[[str], None], lasting: bool = False) -> None:
        """A `lasting` one tries again until it succeeds. Any other leaves that to the next collector."""
        self._warn, self._lasting = warn, lasting
        self._running: set[tuple[int, str]] = set()
        self._policy, self._couriers = policy, self._couriers_for(policy)

    def _couriers_for(self, policy: Policy) -> dict[str, Courier]:
        ways: dict[str, tuple[Outbox, Destination]] = {}
        if policy.spool:
            ways["spool"] = Outbox.of_spool(policy.spool), SpoolDelivery(policy.spool, policy, self._warn)
        if policy.hub:
            from jobacct.collector.history.hub_delivery import HubDelivery

            ways["hub"] = Outbox.of_hub(), HubDelivery(policy.hub, self._warn)
        return {kind: Courier(*way, self._running, self._warn, self._lasting) for kind, way in ways.items()}

    def redirect(self, policy: Policy) -> None:
        """The steps that run go to the new destinations, and those that wait follow theirs to what has replaced it."""
        if policy == self._policy:
            return
        earlier, self._couriers, self._policy = self._couriers, self._couriers_for(policy), policy
        running = self._running.copy()  # before the markers are listed, so that a step that ends now is in one of them
        for courier in earlier.values():
            courier.stop()
        dropped = [courier for kind, courier in earlier.items() if kind not in self._couriers]
        for kind, courier in self._couriers.items():
            try:
                for step in running:
                    with courier.outbox.marking(*step):
                        pass
                for old in [earlier[kind]] if kind in earlier else dropped:
                    if old.outbox.folder != courier.outbox.folder:
                        courier.outbox.take(old.outbox.markers())
            except (OSError, JobacctError) as error:
                self._warn(f"some earlier steps may not reach {courier.destination.name}: {error}")
        self.send()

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
        return count_ended(courier.pending()) if courier else None

    def refused(self, destination: str) -> int | None:
        courier = self._couriers.get(destination)
        return courier.destination.refused if courier else None

    def delivered_unix_s(self, destination: str) -> float | None:
        courier = self._couriers.get(destination)
        return courier.outbox.delivered_unix_s() if courier else None
