"""What ends a step, and how it ended, as its launcher needs to know it."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jobacct.collector.core.record import StepRecord

ENDING_SIGNALS = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM})


class Outcome(NamedTuple):
    """The record is loaded on request, since its classes would be a third of the cost of a run that is served."""

    state: str
    code: int | None
    signal: int | None
    load: Callable[[], "StepRecord"]
    not_stored: str | None = None  # why the history lacks it
    killed: str | None = None  # the note that names what jobacct ended
    summary: str | None = None  # if it came ready

    @property
    def record(self) -> "StepRecord":
        return self.load()
