"""How history, profiles and tree files follow a step."""

from collections.abc import Sequence

from jobacct.collector.core.record import Process, StepRecord


class Observer:
    """Override what you need. Calls never overlap, but they come from more than one thread.

    An exception becomes a note in the record and ends the calls to this observer, except for `close`.
    """

    fault: str | None = None  # what it raised

    def started(self, record: StepRecord) -> None:
        """The container exists, and no task has run yet."""

    def looked(self, record: StepRecord, peak_bytes: float | None) -> None:
        """A reading for the series, with the memory peak since the last. One comes before each sample, and the end."""

    def sampled(self, record: StepRecord) -> None:
        """A periodic sample was taken."""

    def processes_ended(self, processes: Sequence[Process]) -> None:
        """These processes are final. A child may come before or after its parent."""

    def finished(self, record: StepRecord) -> None:
        """The last reading; every process has been reported."""

    def close(self) -> None:
        """Release resources. Always called, even if the step never started."""
