"""Follows the totals of the GPUs, which are read at other times than the node's sensor. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jobacct.collector.gpu.totals import GpuJoules

_SHORTEST_RATE_S = 0.5  # a driver updates its counter only now and then
_LATE_S = 2.0
# What a meter has not shown this long after the GPUs drew it, it never will: it does not hold them after all.
_CATCH_UP_S = 10.0


class GpuRise(NamedTuple):
    """What the GPUs drew between two readings."""

    start: float
    end: float
    all_j: float
    steps_j: float
    other_j: float
    by_step: Mapping[str, float]


@dataclass(eq=False, repr=False)
class GpuEnergy:
    last: GpuJoules | None = None
    watts: float = 0.0  # 0 while they are not read
    idle_watts: float = 0.0  # of all of them, as far as that has been seen
    window: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # seconds, joules, and idle joules
    period_s: float = 0.0
    # For a meter that holds the GPUs: what they drew and it has yet to show, and of that the steps' and other work's.
    due_j: float = 0.0
    steps_due_j: float = 0.0
    other_due_j: float = 0.0

    def __post_init__(self) -> None:
        self.last = self.last and GpuJoules(*self.last)  # JSON has made a list of it

    def follow(self, totals: GpuJoules | None, looked_at: float, now: float) -> GpuRise | None:
        """`looked_at` is the time of the previous call. A reader that has started since then began at 0."""
        last = self.last
        if totals and not (last and last.epoch == totals.epoch):
            last = GpuJoules(totals.epoch, min(looked_at, totals.time - 1e-6), 0, 0, 0, {})
        if not totals or not last or totals.time <= last.time:
            if not totals or now - totals.time > 2 * self.period_s + _LATE_S:
                self.watts = 0.0
            return None
        by_step = {key: joules - last.by_step.get(key, 0) for key, joules in totals.by_step.items()}
        all_j, steps_j, other_j = (
            totals.all_j - last.all_j,
            totals.steps_j - last.steps_j,
            totals.other_j - last.other_j,
        )
        if last is self.last:
            self._add_to_rates(totals.time - last.time, all_j, all_j - steps_j - other_j)
        self.last = totals
        return GpuRise(last.time, totals.time, all_j, steps_j, other_j, by_step)

    def _add_to_rates(self, *rise: float) -> None:
        self.window = [old + new for old, new in zip(self.window, rise, strict=True)]
        seconds, joules, idle_j = self.window
        if seconds >= _SHORTEST_RATE_S:
            # A GPU in use is billed whole, so the idle power of all shows only while none is.
            self.idle_watts = max(idle_j / seconds, 0 if idle_j >= joules else self.idle_watts)
            self.watts, self.period_s, self.window = joules / seconds, seconds, [0.0, 0.0, 0.0]

    def owe(self, rise: GpuRise, part: float) -> None:
        self.due_j += rise.all_j * part
        self.steps_due_j += rise.steps_j * part
        self.other_due_j += rise.other_j * part

    def take_from(self, joules: float, seconds: float, now: float) -> float:
        """The GPUs' part of what the meter has just shown. Since their last reading they are taken to have drawn the
        same power, and the next reading makes up for the error."""
        ahead_j = self.watts * (now - self.last.time) if self.last else 0
        taken_j = min(max(self.due_j + ahead_j, 0), joules)
        most_j = max(joules / seconds, self.watts) * (self.period_s + seconds + _CATCH_UP_S)
        self.due_j = min(self.due_j - taken_j, most_j)
        self.steps_due_j, self.other_due_j = min(self.steps_due_j, most_j), min(self.other_due_j, most_j)
        return taken_j

    def pay(self, joules: float) -> tuple[float, float]:
        """How much of these, which would be idle's, is the steps' and other work's."""
        steps_j = min(self.steps_due_j, joules)
        other_j = min(self.other_due_j, joules - steps_j)
        self.steps_due_j, self.other_due_j = self.steps_due_j - steps_j, self.other_due_j - other_j
        return steps_j, other_j
