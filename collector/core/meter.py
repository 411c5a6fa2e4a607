"""What measures a step beside its cgroup and its tracker. step/measurement.py lists the meters."""

from typing import NamedTuple, Protocol

from jobacct.collector.core.record import StepRecord


class Subject(NamedTuple):
    """The step, as its meters know it."""

    key: str  # no other step has it, so one meter can find what another has for the step
    cgroup: str | None = None  # the folder of its v2 cgroup
    passive: bool = False  # leave sampling to the process's own meter, which outlasts the step
    gpus: tuple[str, ...] | None = None  # the indexes or uuids of those that the scheduler gave it, if that is known


class Meter(Protocol):
    """Made from the settings, which raises UnavailableError if they name a sensor that cannot be used.

    After that no method raises, and only `stop` waits, briefly: a read that can hang belongs in a child process.
    """

    def start(self, subject: Subject) -> None:
        """The tasks are about to run."""

    def fill(self, record: StepRecord, earlier: StepRecord | None) -> None:
        """Add figures, sources and notes. `earlier` is the last that a previous collector knew of the step."""

    def stop(self) -> None:
        """Later calls of `fill` give the totals at this moment. It may be called again, or without `start`."""
