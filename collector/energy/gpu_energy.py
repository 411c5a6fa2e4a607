"""Follows the totals of the GPUs, which are read at other times than the node's sensor. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jobacct.collector.gpu.totals import GpuJoules

_SHORTEST_RATE_S = 0.5  # a driver updates its counter only now and then
_LATE_S = 2.0
SILENCE = "no reading of the GPUs came"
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
    missed_j: float = 0.0  # beyond all_j, by their last known power

    def plus(self, later: "GpuRise") -> "GpuRise":
        by_step = {key: self.by_step.get(key, 0) + later.by_step.get(key, 0) for key in {*self.by_step, *later.by_step}}
        sums = self.all_j + later.all_j, self.steps_j + later.steps_j, self.other_j + later.other_j
        return GpuRise(self.start, later.end, *sums, by_step, self.missed_j + later.missed_j)


class GpuGap(NamedTuple):
    """A stretch for which the totals lack some or all of the GPUs, and always will."""

    start: float
    end: float
    cause: str


@dataclass(eq=False, repr=False)
class GpuEnergy:
    last: GpuJoules | None = None
    looked_at: float = 0.0
    read_to: float = 0.0  # before this they were read, in a gap, or wanted by no step
    is_starting: bool = True  # the steps have yet to see a reading
    is_overdue: bool = False
    rise: GpuRise | None = None  # what has been seen and is not yet billed
    watts: float = 0.0  # as last known, of those that could be read
    lost_watts: float = 0.0  # as last known, of the `unread` others
    unread: int = 0
    idle_watts: float = 0.0  # of all of them, as far as that has been seen
    window: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # seconds, joules, and idle joules
    period_s: float = 0.0
    # For a meter that holds the GPUs: what they drew and it has yet to show, and of that the steps' and other work's.
    due_j: float = 0.0
    steps_due_j: float = 0.0
    other_due_j: float = 0.0
    guessed_j: float = 0.0  # what they are taken to have drawn since `last`

    def __post_init__(self) -> None:
        self.last = self.last and GpuJoules(*self.last)  # JSON has made lists of them
        self.rise = self.rise and GpuRise(*self.rise)

    def follow(self, totals: GpuJoules | None, now: float, period_s: float | None) -> list[GpuGap]:
        """Add what is new to `rise`. `period_s` is that of the readings, or None while no step asks for any."""
        gaps, late_s = [], (period_s or 0) + _LATE_S
        if totals and not (self.last and self.last.epoch == totals.epoch and totals.time <= self.last.time):
            gaps = self._add(totals, late_s)
        self.looked_at = now
        if period_s is None:
            self.read_to, self.is_starting, gaps = now, True, []
            self.watts, self.lost_watts, self.unread = self.idle_watts, 0.0, 0
        self.is_overdue = now - self.read_to > late_s
        return gaps

    def _add(self, totals: GpuJoules, late_s: float) -> list[GpuGap]:
        gaps, last = [], self.last
        if not last or last.epoch != totals.epoch:  # a reader that has started since we looked, and began at 0
            last = GpuJoules(totals.epoch, min(self.looked_at, totals.time - 1e-6), 0, 0, 0, {}, totals.unread)
            if last.time - self.read_to > _LATE_S * self.is_starting:
                gaps.append(GpuGap(self.read_to, last.time, SILENCE))
            self.guessed_j = 0.0  # no reading will correct the guess
        seconds, all_j = totals.time - last.time, totals.all_j - last.all_j
        steps_j, other_j = totals.steps_j - last.steps_j, totals.other_j - last.other_j
        is_blank = seconds > late_s and not all_j and last is self.last  # a reader that was held up counts nothing
        if (unread := max(last.unread, totals.unread)) or is_blank:
            cause = f"{unread} of the GPUs could not be read" if unread else SILENCE
            gaps.append(GpuGap(max(last.time, self.read_to), totals.time, cause))
        if is_blank or last.unread != totals.unread:
            self.window = [0.0, 0.0, 0.0]
        elif last is self.last:
            self._add_to_rates(totals.unread, seconds, all_j, all_j - steps_j - other_j)
        missed_j = max(self.watts * seconds - all_j, 0) if is_blank or totals.unread > self.unread else 0
        by_step = {key: joules - last.by_step.get(key, 0) for key, joules in totals.by_step.items()}
        rise = GpuRise(last.time, totals.time, all_j, steps_j, other_j, by_step, missed_j)
        self.rise = self.rise.plus(rise) if self.rise else rise
        self.due_j, self.guessed_j = self.due_j - self.guessed_j, 0.0
        self.last, self.read_to, self.is_starting = totals, max(totals.time, self.read_to), False
        return gaps

    def read_watts(self) -> float:
        """0 while they are not read."""
        return 0.0 if self.is_starting or self.is_overdue else self.watts

    def _add_to_rates(self, unread: int, *rise: float) -> None:
        self.window = [old + new for old, new in zip(self.window, rise, strict=True)]
        seconds, joules, idle_j = self.window
        if seconds >= _SHORTEST_RATE_S:
            if unread > self.unread:
                self.lost_watts += max(self.watts - joules / seconds, 0)
            elif unread < self.unread:
                self.lost_watts *= unread / self.unread
            self.unread = unread
            # A GPU in use is billed whole, so the idle power of all shows only while none is.
            self.idle_watts = max(idle_j / seconds, 0 if idle_j >= joules else self.idle_watts)
            self.watts, self.period_s, self.window = joules / seconds, seconds, [0.0, 0.0, 0.0]

    def owe(self, rise: GpuRise, part: float) -> None:
        self.due_j += (rise.all_j + rise.missed_j) * part
        self.steps_due_j += rise.steps_j * part
        self.other_due_j += rise.other_j * part

    def take_from(self, joules: float, seconds: float, now: float) -> float:
        """The GPUs' part of what the meter has just shown. Since their last reading they are taken to have drawn the
        same power, and the next reading makes up for the error."""
        guess_j = self.watts * min(max(now - self.last.time, 0), seconds) if self.last else 0
        self.guessed_j += guess_j
        self.due_j += guess_j + self.lost_watts * seconds
        taken_j = min(max(self.due_j, 0), joules)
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
