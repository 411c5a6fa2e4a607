"""What the administrator asks of a running service: how it is, and to read its configuration again."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator

from jobacct.collector.config import Settings
from jobacct.collector.config.load import changed
from jobacct.collector.config.settings import OPTIONS
from jobacct.collector.core.errors import JobacctError, describe_fault
from jobacct.collector.core.packets import Pair
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.host.worker import Worker
from jobacct.collector.service import replies
from jobacct.collector.service.daemon import Service
from jobacct.collector.service.endpoint import Endpoint

# The hooks, the meters and the timer are shared by all steps, so these cannot change under those that run.
_SHARED = ("slice", "slurm_conf", "history", "freq", "tracker", "memory_peak", "filesystems", "network")
NEED_RESTART = (*_SHARED, *(key for key in OPTIONS if key.startswith(("energy", "rapl", "hwmon", "ipmi", "gpu"))))
_HUBS_OWN = ("hub_listen", "hub_dir", "hub_staff", "hub_details_days", "hub_max_age_days")
_READING_S = 3

log = logging.getLogger(__name__)


def _log_fault(error: Exception) -> None:
    log.error("%s", describe_fault(error))


class Control:
    def __init__(self, service: Service, settings: Settings, read_settings: Callable[[], Settings]) -> None:
        """`settings` are as they were read, before the service fitted them to this node."""
        self._service, self._first, self._read_settings = service, settings, read_settings
        # Two, so that a file that hangs does not make the service look dead.
        self._reader, self._teller = (Worker(name, _log_fault) for name in ("reload", "status"))
        self._comparison: list[Pair] = []
        self._began_s = time.monotonic()
        self.endpoint = Endpoint(service)
        self.endpoint.configure(settings)

    def obey(self, event: str, connection: socket.socket | None) -> None:
        """Returns at once. A signal's request has no connection."""
        worker, fields_of = (self._reader, self._reload) if event == "reload" else (self._teller, self._status)
        worker.submit(lambda: self._answer(fields_of, connection))

    def _answer(self, fields_of: Callable[[], Iterator[Pair]], connection: socket.socket | None) -> None:
        try:
            fields = list(fields_of())
        except Exception as error:
            log.error("%s", cause := f"the service keeps its old settings: {describe_fault(error)}")
            if connection:
                replies.refuse(connection, "unavailable", cause)
        else:
            if connection:
                replies.answer(connection, fields)

    def _differences(self, wanted: Settings) -> tuple[list[str], list[str]]:
        """The keys that a reload would change, and those that only a restart would."""
        live = (key for key in OPTIONS if key not in (*NEED_RESTART, *_HUBS_OWN))
        return (
            [key for key in live if getattr(wanted, key) != getattr(self._service.settings, key)],
            [key for key in NEED_RESTART if getattr(wanted, key) != getattr(self._first, key)],
        )

    def _reload(self) -> Iterator[Pair]:
        """All that can be refused comes first, so that a refused reload changes nothing."""
        service = self._service
        service.reload_refused = True
        wanted = self._read_settings()
        now, later = self._differences(wanted)
        settings = changed(wanted, {})
        vars(settings).update({key: getattr(service.settings, key) for key in NEED_RESTART})
        if not settings.history and (settings.spool or settings.hub or settings.admin_comment):
            raise JobacctError("spool, hub and admin_comment need the history, which only a restart turns on")
        self.endpoint.configure(settings)
        service.configure(settings)
        service.reload_refused = False
        news = f"reloaded, with a new {', '.join(now)}" if now else "reloaded, with no new setting"
        news += f"; {self.endpoint}" if any(key.startswith("metrics") for key in now) else ""
        news += f"; only a restart changes {', '.join(later)}" if later else ""
        log.info("%s", news)
        yield "message", news

    def _status(self) -> Iterator[Pair]:
        service = self._service
        settings, latest = service.settings, service.latest
        yield from (("pid", os.getpid()), ("release", service.version))
        yield "uptime_ms", round((time.monotonic() - self._began_s) * 1000)
        yield from (("steps", len(service.steps)), ("watching", int(not service.tree.blind)))
        yield from ((key, service.counts[key]) for key in ("messages", "missed", "faults"))
        yield from (("hub", HubAddress.of(settings)), ("spool", settings.spool))
        yield "refused", service.sender.refused("hub")
        if latest:
            yield from (("tracker", latest.quality.tracker), ("tracker_reason", latest.quality.tracker_reason))
        self._reader.submit(self._compare)
        yield from self._comparison if self._reader.wait(_READING_S) else [("bad_settings", "reading its files hangs")]

    def _compare(self) -> None:
        try:
            now, later = self._differences(self._read_settings())
        except JobacctError as error:
            self._comparison = [("bad_settings", str(error))]
        else:
            self._comparison = [("needs_reload", ",".join(now) or None), ("needs_restart", ",".join(later) or None)]
