"""A source that may give no reading is sampled beside one that stands by, since nothing waits to find out."""

from collections.abc import Sequence

from jobacct.collector.config import Settings
from jobacct.collector.core.meter import Subject
from jobacct.collector.energy.attribution import Attribution, Share
from jobacct.collector.energy.catalog import Choice
from jobacct.collector.energy.sampler import Sampler
from jobacct.collector.energy.scope import NODE

_ENOUGH_COVERAGE = 0.9


class Samplers:
    """As `Sampler`, for the sources that `choices` gives. A view is wholly one source's: two are never added up."""

    def __init__(
        self, choices: Sequence[Choice], settings: Settings, interval: float | None, subject: Subject | None
    ) -> None:
        self.passed_over: str | None = None  # why the last view is not the first source's
        self._first = choices[0]
        self._samplers = [Sampler(choice, settings, interval, subject) for choice in choices]
        self._shown = self._samplers[0]

    @property
    def fault(self) -> str | None:
        return self._shown.fault

    def start(self) -> None:
        for sampler in self._samplers:
            sampler.start()

    def update(self) -> None:
        for sampler in self._samplers:
            sampler.update()

    def mark_end(self) -> None:
        for sampler in self._samplers:
            sampler.mark_end()

    def stop(self) -> None:
        for sampler in reversed(self._samplers):  # the first may wait
            sampler.stop()

    def view(self, extended: bool = True) -> tuple[Attribution, Share] | None:
        """The first source's while it does its job. Otherwise whichever has measured more, so the total never falls."""
        self._shown, *spares = self._samplers
        view = first = self._shown.view(extended)
        self.passed_over = None
        if first and self._does_its_job(*first):
            return first
        for sampler in spares:
            if (other := sampler.view(extended)) and other[1].node_j > (view[1].node_j if view else 0):
                why = self.fault or (first and (first[0].problem or first[1].problem)) or "it measured less"
                self.passed_over = f"{sampler.name} stands in for {self._first.name}: {why}"
                self._shown, view = sampler, other
        return view

    def _does_its_job(self, state: Attribution, share: Share) -> bool:
        wanted = state.scope == NODE or self._first.described
        return wanted and share.node_j > 0 and share.sensor_coverage() >= _ENOUGH_COVERAGE
