"""The node's meter, for launchers and services."""

import time
from dataclasses import dataclass, field
from typing import Self

from jobacct.collector.config import Settings, load_settings
from jobacct.collector.core.slurm.energy import EnergyRecord
from jobacct.collector.core.units import parse_frequency
from jobacct.collector.energy.catalog import choices
from jobacct.collector.energy.standby import Samplers


@dataclass(frozen=True, slots=True)
class Reading:
    """The meter since `start`. None is unknown. steps_joules + other_joules + idle_joules = joules."""

    source: str | None = None
    joules: float | None = None
    watts: float | None = None
    coverage: float | None = None
    model: str | None = None
    steps_joules: float | None = None
    other_joules: float | None = None
    idle_joules: float | None = None
    problem: str | None = None  # the cause of the latest gap
    slurm: EnergyRecord = field(default_factory=EnergyRecord)
    scope: str | None = None  # what `joules` covers: "node", or its parts, as in "cpu+dram"


class EnergyMeter:
    """Safe from any thread, and only `stop` may wait for a sensor, briefly. All the meters on a node share one sampler.

    Making one raises UnavailableError if `settings.energy` names a source that cannot be used.
    """

    def __init__(self, settings: Settings | None = None, *, interval: float | None = None) -> None:
        """`interval` is the seconds between samples; the sampler follows the shortest that any meter asks for."""
        self._settings = settings or load_settings({})
        self._interval = self._settings.freq.energy if interval is None else parse_frequency(interval).task
        self._choices = choices(self._settings)
        self._sampler: Samplers | None = None
        self._stopped = True
        self._start_unix_s = 0

    def start(self) -> None:
        """Count from zero. Does nothing while the meter runs."""
        if self._choices and self._stopped:
            sampler = Samplers(self._choices, self._settings, self._interval, None)
            sampler.start()
            self._sampler, self._stopped, self._start_unix_s = sampler, False, int(time.time())

    def update(self) -> Reading:
        """Take a sample now, unless the sensor is one that can hang, and `read`."""
        if self._sampler:
            self._sampler.update()
        return self.read()

    def read(self) -> Reading:
        """The totals at the last sample. They never fall."""
        if not self._sampler:
            return Reading()
        if not (view := self._sampler.view(extended=False)):
            return Reading(problem=self._sampler.fault)
        state, share = view
        problem = self._sampler.fault or state.problem or share.problem or share.gpu_cause()
        if not share.node_j:
            return Reading(state.source, coverage=share.coverage(), problem=problem)
        watts = state.current_watts() if self._stopped or state.is_fresh(time.monotonic()) else None
        return Reading(
            source=state.source,
            joules=share.node_j,
            watts=watts,
            coverage=share.coverage(),
            model=state.model,
            steps_joules=share.steps_j,
            other_joules=share.other_j,
            idle_joules=max(share.node_j - share.steps_j - share.other_j, 0),
            problem=problem,
            scope=state.scope_of(share),
            slurm=EnergyRecord(
                base_consumed_joules=max(round(state.total_j - share.node_j), 0),
                average_watts=round(share.node_j / share.covered_s) if share.covered_s else None,
                consumed_joules=round(share.node_j),
                current_watts=None if watts is None else round(watts),
                previous_consumed_joules=round(share.previous_j),
                poll_unix_s=int(time.time() - (time.monotonic() - state.time)),
                slurmd_start_unix_s=self._start_unix_s,
            ),
        )

    def stop(self) -> Reading:
        """The totals at this moment, which `read` goes on returning."""
        if self._sampler:
            self._sampler.stop()
        self._stopped = True
        return self.read()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
