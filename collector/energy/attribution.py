"""Turns the node's samples into joules and shares them out. No I/O; times are the monotonic clock's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from jobacct.collector.energy.gpu_energy import SILENCE, GpuEnergy, GpuRise
from jobacct.collector.energy.scope import holds_gpus
from jobacct.collector.gpu.totals import GpuJoules

# No RAPL zone draws this much. A counter is read four times in the time that it would need to wrap at this rate.
_ZONE_WATTS = 1000
# How late a power sample may be, beyond two intervals, and still be joined to the one before. It allows for a
# new sampler to take over and log in.
_BRIDGE_S = 3.0
# The same for carrying the last sample forward. Nothing confirms that guess, so it is kept short.
_HOLD_S = 0.5


class PowerSpan(NamedTuple):
    """A stretch of time that the meter covered, with power changing evenly over it."""

    start: float
    end: float
    first_watts: float
    last_watts: float

    def within(self, since: float, until: float | None = None) -> tuple[float, float]:
        """Seconds and joules, by trapezoid."""
        start, end = max(since, self.start), self.end if until is None else min(until, self.end)
        if start >= end:
            return 0.0, 0.0
        slope = (self.last_watts - self.first_watts) / (self.end - self.start)
        return end - start, (end - start) * (self.first_watts + slope * ((start + end) / 2 - self.start))


class Activity(NamedTuple):
    """Cumulative CPU seconds, and the totals of the GPUs if they are metered."""

    cpus: int
    busy_s: float
    by_share: Mapping[str, float]
    gpus: GpuJoules | None = None


@dataclass(eq=False, repr=False)  # generating them would slow every launch
class Share:
    """What one meter has seen since it joined."""

    since: float
    interval: float
    cgroup: str | None = None
    cpu_s: float = 0.0  # the cgroup's counter, as far as it has been billed
    joules: float = 0.0  # the cgroup's share by CPU time
    seen_s: float = 0.0
    covered_s: float = 0.0
    node_j: float = 0.0
    previous_j: float = 0.0  # node_j, one sample ago
    steps_j: float = 0.0  # these two and the idle energy make up node_j
    other_j: float = 0.0
    pool_j: float = 0.0  # the energy that was shared by CPU time,
    pool_cpu_s: float = 0.0  # and the CPU time that it was shared by
    problem: str | None = None  # the cause of the latest gap
    until: float | None = None  # its end, if it has to wait for a reading after that
    step: str | None = None  # its key in the GPUs' totals, if it has them read
    gpu_j: float = 0.0  # what its processes used of the GPUs
    gpus_added: bool = False  # to a meter that does not hold them
    gpu_period_s: float = 1.0  # at which the step has them read
    gpu_gap_s: float = 0.0  # in which some or all of them went unread,
    gpu_problem: str | None = None  # and the latest cause
    gpu_silent_s: float = 0.0  # since their last reading, if the next is overdue. That may yet make up for it
    stepless_s: float = 0.0  # in which no step had them read, as a node's meter sees between steps
    scopes: list[str | None] = field(default_factory=list)  # that the sensor has had

    def within(self, start: float, end: float) -> float:
        """How many of these seconds are its own."""
        return max(min(end, self.until or end) - max(start, self.since), 0)

    def gpus_unread_s(self) -> float:
        return self.gpu_gap_s + self.gpu_silent_s

    def gpu_cause(self) -> str | None:
        return SILENCE if self.gpu_silent_s else self.gpu_problem

    def sensor_coverage(self) -> float:
        return self._part(self.covered_s)

    def coverage(self) -> float:
        """The part of the time in which the whole meter was read, with the GPUs if they were added to it."""
        without_gpus_s = self.gpus_unread_s() + self.stepless_s if self.gpus_added else 0
        return self._part(min(self.covered_s, self.seen_s - without_gpus_s))

    def _part(self, seconds: float) -> float:
        return round(min(max(seconds / self.seen_s, 0.0), 1.0), 4) if self.seen_s else 0.0


@dataclass(eq=False, repr=False)
class Attribution:
    source: str
    time: float  # everything before this is shared out
    idle_watts: float | None = None
    scope: str | None = None  # the sensor's. Empty: there is none but the GPUs
    busy_s: float = 0.0
    shares: dict[str, Share] = field(default_factory=dict)
    opening: bool = True  # neither a power nor a failure is known yet
    watts: float | None = None  # None while the sensor fails
    counters: dict[str, list[int]] = field(default_factory=dict)  # microjoules, and where they wrap (0: unknown)
    counted_at: float = 0.0
    window: list[float] = field(default_factory=lambda: [0.0, 0.0])  # seconds and joules towards the next `watts`
    query_s: float = 0.0
    problem: str | None = None
    total_j: float = 0.0
    prepaid_j: float = 0.0  # billed to steps that ended between two samples
    prepaid_cpu_s: float = 0.0
    memo: list[str] | None = None
    gpus: GpuEnergy = field(default_factory=GpuEnergy)

    def to_dict(self) -> dict[str, Any]:
        shares = {key: vars(share) for key, share in self.shares.items()}
        return vars(self) | {"shares": shares, "gpus": vars(self.gpus)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        shares = {key: Share(**share) for key, share in data["shares"].items()}
        return cls(**data | {"shares": shares, "gpus": GpuEnergy(**data["gpus"])})

    @property
    def model(self) -> str:
        return "gpu" if self.scope == "" else "cpu-time" if self.idle_watts is None else "cpu-time-above-idle"

    def scope_of(self, share: Share) -> str | None:
        """Several are joined by commas, if the sensor changed."""
        if None in (scopes := share.scopes or [self.scope]):
            return None
        names = (f"{it}+gpu" if share.gpus_added and not holds_gpus(it) else f"{it}" for it in scopes)
        return ",".join(dict.fromkeys(name.removeprefix("+") for name in names))

    def current_watts(self) -> float | None:
        watts = (self.watts or 0) + (0 if holds_gpus(self.scope) else self.gpus.read_watts())
        return round(watts, 3) if watts and self.watts is not None and not self.problem else None

    def interval(self) -> float:
        """The shortest that any meter asks for, or that a wrapping counter needs."""
        asked = min((share.interval for share in self.shares.values()), default=1.0)
        return max(min(asked, self._wrap_s() / 4), 0.01)

    def _wrap_s(self) -> float:
        return min((top / 1e6 / _ZONE_WATTS for _, top in self.counters.values() if top), default=float("inf"))

    def _reach(self, slack_s: float) -> float:
        return 2 * max(self.interval(), self.query_s) + slack_s

    def is_fresh(self, now: float) -> bool:
        return now - self.time <= self._reach(_HOLD_S)

    def add_watts(self, now: float, watts: float, activity: Activity) -> None:
        in_time = now - self.time <= self._reach(_BRIDGE_S)
        if in_time and (self.watts or self.opening):
            span = PowerSpan(self.time, now, self.watts or watts, watts)
        else:  # a sample beside a gap stands for half an interval
            span = PowerSpan(now - min(now - self.time, self.interval()) / 2, now, watts, watts)
            self.problem = self.problem or "no sample came in time"
        self._advance(now, span, activity)
        self.watts, self.problem, self.opening = watts, None, False

    def add_counters(self, now: float, counters: Mapping[str, Sequence[int | None]], activity: Activity) -> None:
        earlier, seconds, self.counted_at = self.counters, now - self.counted_at, now
        self.counters = {key: [value or 0, top or 0] for key, (value, top) in counters.items()}
        if self.opening and self.shares and not earlier and now - self.time <= self._reach(_BRIDGE_S):
            return  # the power between this reading and the next will stand for the start-up
        span, self.problem = None, self._why_unknown(earlier, seconds)
        if not self.problem and seconds > 0:
            rises = ((value - earlier[key][0], top) for key, (value, top) in self.counters.items())
            joules = sum(rise + top if rise < 0 else rise for rise, top in rises) / 1e6
            span = PowerSpan(self.time, now, joules / seconds, joules / seconds)
            # Steps that start together cut very short intervals, over which a counter's power is mostly noise.
            self.window = [self.window[0] + seconds, self.window[1] + joules]
            if self.window[0] >= self.interval() / 2 or not self.watts:
                self.watts, self.window = self.window[1] / self.window[0], [0.0, 0.0]
        self._advance(now, span, activity)
        self.problem, self.opening = None, False

    def _why_unknown(self, earlier: Mapping[str, Sequence[int]], seconds: float) -> str | None:
        if earlier.keys() != self.counters.keys():
            return "the counters changed" if earlier else self.problem or "the first reading came after the start"
        if seconds > max(self._wrap_s(), 5.0):
            return f"a counter went unread for {seconds:.0f} s, and may have wrapped twice"
        for key, (value, top) in self.counters.items():
            if value < earlier[key][0] and (not top or earlier[key][0] > top):
                return f"the counter {key} went back, and where it wraps is unknown"
        return None

    def add_gpus_alone(self, now: float, activity: Activity) -> None:
        """Without a sensor, the GPUs are added to nothing, as far as they have been read."""
        if not activity.gpus:
            self.add_failure(now, "no GPU was being read", activity)
        elif (time := activity.gpus.time) > self.time:
            self.watts, self.problem, self.opening = 0.0, None, False
            self._advance(time, PowerSpan(self.time, time, 0, 0), activity)

    def add_failure(self, now: float, problem: str, activity: Activity) -> None:
        self.problem, self.opening = problem, False
        if not self.counters:  # a counter goes on counting, so its next reading may yet close the gap
            self._advance(now, self._held(min(now - self.time, self.interval()) / 2), activity)
            self.watts = None

    def extend(self, now: float, activity: Activity) -> None:
        """Count the time since the last sample at that sample's power. For a copy that is not kept."""
        if self.opening:
            self.problem = "the sensor had not yet given its first reading"
        elif not self.is_fresh(now):
            self.problem = self.problem or "the sensor did not answer in time"
        self._advance(now, None if self.problem else self._held(now - self.time), activity)

    def _held(self, seconds: float) -> PowerSpan | None:
        return PowerSpan(self.time, self.time + seconds, self.watts, self.watts) if self.watts else None

    def follow_gpus(self, now: float, totals: GpuJoules | None) -> None:
        """Keep what the totals show for the next sample, since they go when the last step does."""
        period_s = max((share.gpu_period_s for share in self.shares.values() if share.step), default=None)
        known_to = max(self.gpus.looked_at, totals.time if totals else 0)
        gaps = self.gpus.follow(totals, now, period_s)
        for share in self.shares.values():
            for start, end, cause in gaps:
                if seconds := share.within(start, end):
                    share.gpu_gap_s, share.gpu_problem = share.gpu_gap_s + seconds, cause
            if period_s is None:  # no reading is to come
                share.gpu_gap_s, share.gpu_problem = share.gpus_unread_s(), share.gpu_cause()
                share.stepless_s += share.within(known_to, now)
            is_due = self.gpus.is_overdue or share.until  # a step's end asks for a reading at once
            share.gpu_silent_s = share.within(self.gpus.read_to, now) if is_due else 0.0

    def _advance(self, now: float, span: PowerSpan | None, activity: Activity) -> None:
        seconds = now - self.time
        if seconds <= 0:
            return
        self.follow_gpus(now, activity.gpus)
        used, rise, self.gpus.rise = {}, self.gpus.rise, None
        for key, share in self.shares.items():
            share.seen_s += share.within(self.time, now)
            share.previous_j = share.node_j if span else share.previous_j
            if key in activity.by_share:
                used[key] = max(activity.by_share[key] - share.cpu_s, 0)
                share.cpu_s += used[key]
            if self.problem and not (span and span.start <= max(share.since, self.time) and span.end >= now):
                share.problem = self.problem
        if span and span.end > span.start:
            if rise:
                self._bill_gpus(rise, (span.end - span.start) / seconds)
            self._divide(span, seconds, max(activity.busy_s - self.busy_s, 0), activity.cpus, used)
        else:
            self.prepaid_j = 0.0
        self.time, self.busy_s, self.prepaid_cpu_s = now, activity.busy_s, 0.0

    def _bill_gpus(self, rise: GpuRise, covered: float) -> None:
        """What they drew in a gap is left out, like all else."""
        are_added = not holds_gpus(self.scope)
        watts = rise.all_j * covered / (rise.end - rise.start)
        for share in self.shares.values():
            used_j = rise.by_step.get(share.step or "", 0) * covered
            share.gpu_j += used_j
            own_j = max(PowerSpan(rise.start, rise.end, watts, watts).within(share.since, share.until)[1], used_j)
            if are_added and own_j > 0:
                share.node_j, share.gpus_added = share.node_j + own_j, True
                share.steps_j += own_j * rise.steps_j / rise.all_j
                share.other_j += own_j * rise.other_j / rise.all_j
        if are_added:
            self.total_j += rise.all_j * covered
        else:
            self.gpus.owe(rise, covered)

    def _divide(self, span: PowerSpan, seconds: float, busy_s: float, cpus: int, used: Mapping[str, float]) -> None:
        covered_s, joules = span.within(span.start)
        self.total_j += joules
        pool_j, idle_watts = joules, self.idle_watts or 0
        if holds_gpus(self.scope):
            pool_j -= self.gpus.take_from(joules, covered_s, span.end)
            idle_watts = max(idle_watts - self.gpus.idle_watts, 0) if self.gpus.watts else idle_watts
        pool_j = max(pool_j - idle_watts * covered_s, 0)
        outermost = self._outermost(used)
        steps_cpu_s = sum(used[key] for key in outermost) + self.prepaid_cpu_s
        # /proc/stat counts in ticks and cpu.stat lags a little, so the steps can seem to exceed the whole.
        pool_cpu_s = max(cpus * seconds if self.idle_watts is None else busy_s, steps_cpu_s)
        price = pool_j / pool_cpu_s if pool_cpu_s else 0.0
        owed_j = sum(used[key] for key in outermost) * price + self.prepaid_j
        steps_j = min(owed_j, joules)
        self.prepaid_j = owed_j - steps_j
        other_j = min(max(min(busy_s, pool_cpu_s) - steps_cpu_s, 0) * price, joules - steps_j)
        steps_gpu_j, other_gpu_j = self.gpus.pay(max(joules - steps_j - other_j, 0))
        for key, share in self.shares.items():
            own_s, own_j = span.within(share.since, share.until)
            part = own_j / joules if joules else 0.0
            if own_s and self.scope not in share.scopes:
                share.scopes = [*share.scopes, self.scope]
            share.covered_s += own_s
            share.node_j += own_j
            share.joules += min(used.get(key, 0) * price, own_j)
            share.steps_j += (steps_j + steps_gpu_j) * part
            share.other_j += (other_j + other_gpu_j) * part
            share.pool_j += pool_j * part
            share.pool_cpu_s += pool_cpu_s * own_s / covered_s

    def _outermost(self, keys: Mapping[str, float]) -> list[str]:
        """A step inside another is billed, but its CPU time is already in the outer one's."""
        found, last = [], None
        for folder, key in sorted((f"{self.shares[key].cgroup}/", key) for key in keys):
            if last is None or not folder.startswith(last):
                found.append(key)
                last = folder
        return found

    def remove_share(self, key: str, final: Share) -> None:
        """`final` is the share in an extended copy. The next sample counts what it adds as the steps'."""
        if final.cgroup and key in self._outermost({k: 0 for k, share in self.shares.items() if share.cgroup}):
            self.prepaid_j += final.joules - self.shares[key].joules
            self.prepaid_cpu_s += final.cpu_s - self.shares[key].cpu_s
        del self.shares[key]
