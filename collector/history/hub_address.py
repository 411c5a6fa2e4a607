"""Where the hub is, and how it is known. Naming it loads nothing of the network."""

from typing import NamedTuple, Self

from jobacct.collector.config import Settings


class HubAddress(NamedTuple):
    host: str
    port: int
    user: str | None = None  # who runs it, if not root
    munge_socket: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        return cls(*settings.hub, settings.hub_user, settings.munge_socket) if settings.hub else None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
