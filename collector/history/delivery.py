"""What a sender asks of a place that finished steps go to."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.record import StepRecord


class AwayError(UnavailableError):
    """The destination takes nothing now, so there is no use in trying it with other steps."""


def unheeded() -> None:
    """For a step that has no marker to be removed."""


class Outgoing(NamedTuple):
    record: StepRecord
    details: dict[str, Any]  # "series", "folds" and "rows"
    settled: Callable[[], object] = unheeded  # for when the destination has it on disk, or will never take it


class Destination(Protocol):
    name: str  # as in "the hub at h:1"
    patience_s: float  # how long a collector that is about to exit waits for it
    rest_s: float  # once that has run out, how long other such collectors leave it alone
    longest_pause_s: float  # between a service's tries, while it is away
    idle_s: float | None  # how often a service looks for what other collectors have left
    taken: int  # steps so far
    refused: int  # steps that it will never take

    def deliver(self, steps: Iterable[Outgoing]) -> None:
        """Raises UnavailableError if some are not settled."""

    def close(self) -> None: ...
