"""Runs all the checks of a deployment. Any may hang on a network or a disk, and a health check must not."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from jobacct.collector.config import Settings
from jobacct.collector.config.load import changed
from jobacct.collector.core.errors import JobacctError, describe_fault
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.outbox import Outbox
from jobacct.collector.host.worker import Worker
from jobacct.collector.service.health import delivery, node, slurm
from jobacct.collector.service.health.verdict import Verdict

_Check = Callable[[], Iterable[Verdict]]


def survey(settings: Settings, service_required: bool, ask_hub: bool, patience_s: float) -> Iterator[Verdict]:
    """It takes at most twice `patience_s`: once for the service, and once for all the rest."""
    expected = service_required or node.is_deployed()
    status, findings = node.check_service(settings, expected, patience_s)
    yield from findings
    # The service's flags may name destinations that the file does not.
    settings = changed(
        settings, {key: status[key] for key in ("hub", "spool") if status.get(key) and not getattr(settings, key)}
    )
    checks: dict[str, _Check] = {"disk": node.check_disk, "slurm": partial(slurm.check_slurm, settings, expected)}
    outboxes = {}
    if ask_hub and (address := HubAddress.of(settings)):
        checks["hub"], outboxes["hub"] = partial(delivery.check_hub, address, patience_s), Outbox.of_hub()
    if settings.spool:
        checks["spool"], outboxes["spool"] = (
            partial(delivery.check_spool, settings.spool),
            Outbox.of_spool(settings.spool),
        )
    if not os.geteuid():
        checks |= {f"{kind} outbox": partial(delivery.check_outbox, kind, box) for kind, box in outboxes.items()}
    yield from _together(checks, patience_s)


def settings_anyhow(read: Callable[[], Settings], patience_s: float) -> tuple[Settings, list[Verdict]]:
    """Or the defaults. A mistake in the file is on every node at once, and the service runs on with what it has."""
    found = [Settings()]

    def check() -> Iterator[Verdict]:
        try:
            found.append(read())
        except JobacctError as error:
            yield Verdict("configuration file", "warning", error.cause, error.fix or "mend the file")

    verdicts = list(_together({"configuration file": check}, patience_s))
    return found[-1], verdicts


def _together(checks: dict[str, _Check], patience_s: float) -> Iterator[Verdict]:
    found: dict[str, list[Verdict]] = {topic: [] for topic in checks}

    def run(topic: str) -> None:
        found[topic].extend(checks[topic]())

    def faulted(topic: str, error: Exception) -> None:
        found[topic].append(Verdict(topic, "warning", f"it could not be checked: {describe_fault(error)}"))

    deadline, workers = time.monotonic() + patience_s, {t: Worker("doctor", partial(faulted, t)) for t in checks}
    for topic, worker in workers.items():
        worker.submit(partial(run, topic))
    for topic, worker in workers.items():
        has_ended = worker.wait(max(deadline - time.monotonic(), 0))
        yield from found[topic][:]
        if not has_ended:
            cause = f"it does not answer within {patience_s:g} s"
            yield Verdict(topic, "warning", cause, "look for a hung server or file system, or give a longer --timeout")
