"""The port of the metrics, which follows the settings."""

from typing import TYPE_CHECKING

from jobacct.collector.config import Settings
from jobacct.collector.service.daemon import Service

if TYPE_CHECKING:
    from jobacct.collector.service.exporter import Exporter
    from jobacct.collector.service.metrics_access import Access


class Endpoint:
    """A service without metrics loads nothing of Prometheus or TLS."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._address: tuple[str, int] | None = None
        self._exporter: Exporter | None = None

    def configure(self, settings: Settings) -> None:
        """If this raises, the metrics are served as before."""
        if not settings.metrics:
            self._close()
            return
        from jobacct.collector.service.metrics_access import Access

        access, earlier, address = Access(settings), self._exporter, self._address
        if earlier and settings.metrics == address:
            earlier.guard_with(access)
            return
        self._close()  # first, as the new address may have the same port
        try:
            self._open(settings.metrics, access)
        except Exception:
            if earlier and address:
                self._open((address[0], earlier.port), earlier.access)
                self._address = address
            raise

    def _open(self, address: tuple[str, int], access: "Access") -> None:
        from jobacct.collector.service.exporter import Exporter
        from jobacct.collector.service.metrics import JobMetrics, NodeMetrics

        collectors = NodeMetrics(self._service), JobMetrics(self._service)
        self._exporter = Exporter(address, {"node": collectors[0], "jobs": collectors[1]}, access)
        self._address = address

    def _close(self) -> None:
        if exporter := self._exporter:
            self._exporter = self._address = None
            exporter.close()

    def __str__(self) -> str:
        if not self._exporter:
            return "no metrics are served"
        access = self._exporter.access
        if access.open:
            shown = "show jobs to everybody"
        elif access.token_file:
            shown = "show jobs to those with the token"
        else:
            shown = "show no job until metrics_token_file or metrics_open is set"
        return f"metrics on port {self._exporter.port}{', over TLS,' if access.certificate else ''} {shown}"
