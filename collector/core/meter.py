"""What measures a step beside its cgroup and its tracker. step/measurement.py lists the meters."""

from typing import Protocol

from jobacct.collector.core.record import StepRecord


class Meter(Protocol):
    """Made from the settings, which raises UnavailableError if they name a sensor that cannot be used.

    After that no method raises or waits for a sensor: a read that can hang belongs in a child process.
    """

    def start(self, cgroup: str | None, passive: bool) -> None:
        """The tasks are about to run. A passive meter leaves sampling to the process's own, which outlasts it."""

    def fill(self, record: StepRecord, earlier: StepRecord | None) -> None:
        """Add figures, sources and notes. `earlier` is the last that a previous collector knew of the step."""

    def stop(self) -> None:
        """Later calls of `fill` give the totals at this moment. It may be called again, or without `start`."""
