"""When a step is sampled: by its own timer, or on the ticks of a caller who has many steps to sample."""

import copy
import os
import time
from collections.abc import Callable

from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.record import StepRecord

_MOST_IDLE_TICKS = 120  # memory can be reclaimed, and energy billed, with no CPU time used
_FIRST_POLL_S, _FIRST_LOOK_S = 0.05, 0.1


class Timer:
    def __init__(self, interval_s: float = 0) -> None:
        self.interval_s = interval_s
        self.next_s: float | None = None

    def is_due(self, now: float, suspended: bool) -> bool:
        """If so, it moves on to the next beat. A pause starts a whole interval afresh."""
        if suspended or not self.interval_s:
            self.next_s = None
        elif self.next_s is None:
            self.next_s = now + self.interval_s
        elif now >= self.next_s:
            self.next_s += self.interval_s * (1 + (now - self.next_s) // self.interval_s)
            return True
        return False


class Backoff:
    """Readings between the samples: often at first, and then ever more seldom, until the samples are as close."""

    def __init__(self, polls: bool) -> None:
        """A tracker that `polls` misses what passes between two readings. Another's only give the series its shape."""
        self._polls, self._was_idle = polls, False
        self._next_s = _FIRST_POLL_S if polls else _FIRST_LOOK_S  # in the step's time

    def wait_s(self, elapsed_s: float, interval_s: float) -> float | None:
        """None when the samples, at this interval, have taken over: for an idle step, from the first of them."""
        if self._gap_s(elapsed_s, 0) >= interval_s or (self._was_idle and self._next_s > interval_s):
            return None
        return max(self._next_s - elapsed_s, 0)

    def looked(self, elapsed_s: float, cost_s: float, idle: bool) -> None:
        self._was_idle = idle
        self._next_s = elapsed_s + max(self._gap_s(elapsed_s, cost_s), elapsed_s / 4 * idle)

    def _gap_s(self, elapsed_s: float, cost_s: float) -> float:
        least_s, thrift = (_FIRST_POLL_S, 10) if self._polls else (_FIRST_LOOK_S, 100)
        return min(max(least_s, elapsed_s / 16, thrift * cost_s), least_s + elapsed_s / 2)


class IdleWatch:
    """One small file tells whether a step has run, so that ticks cost an idle one next to nothing."""

    def __init__(self, cgroup: Cgroup | None) -> None:
        self._cpu_stat = os.open("cpu.stat", os.O_RDONLY, dir_fd=cgroup.fd) if cgroup else -1
        self.gpu_stamp: Callable[[], bytes] = bytes  # a step that waits for its GPU uses no CPU time
        self._cpu_read: bytes | None = None
        self._cpu_sampled: bytes | None = None
        self._last_sample: StepRecord | None = None
        self._idle_ticks, self._idle_at_s, self._unwritten = 0, 0.0, False

    def _cpu_used(self) -> bytes:
        try:
            return os.pread(self._cpu_stat, 32, 0).partition(b"\n")[0] + self.gpu_stamp()
        except OSError:
            return b""

    def has_run_since_reading(self) -> bool:
        return self._cpu_used() != self._cpu_read

    def needs_turn(self, now: float) -> bool:
        """At a tick: whether the step has run since its last sample, or has come to rest with that one unwritten."""
        if self._idle_ticks >= _MOST_IDLE_TICKS or self._cpu_used() != self._cpu_sampled:
            return True
        self._idle_ticks, self._idle_at_s = self._idle_ticks + 1, now
        return self._unwritten and self._idle_ticks == 1

    def is_resting(self) -> bool:
        return 0 < self._idle_ticks < _MOST_IDLE_TICKS and self._cpu_used() == self._cpu_sampled

    def before_reading(self) -> None:
        self._cpu_read = self._cpu_used()

    def sampled(self, record: StepRecord, news_awaited: bool, unwritten: bool) -> None:
        """The last news of an ended process comes at no cost in CPU time."""
        self._last_sample, self._cpu_sampled = record, None if news_awaited else self._cpu_read
        self._unwritten = unwritten

    def end_stretch(self, elapsed_s: float, suspended_s: float) -> StepRecord | None:
        """The last sample, as of the last skipped tick. Without it, a chart would spread new work over the stretch."""
        ticks, self._idle_ticks = self._idle_ticks, 0
        elapsed_s -= time.monotonic() - self._idle_at_s
        if not ticks or not self._last_sample or elapsed_s <= (self._last_sample.elapsed_s or 0):
            return None
        still = copy.deepcopy(self._last_sample)
        still.elapsed_s, still.suspended_s = round(elapsed_s, 6), round(suspended_s, 6)
        still.memory.interval_peak_bytes = still.memory.current_bytes
        return still

    def close(self) -> None:
        fd, self._cpu_stat = self._cpu_stat, -1
        if fd >= 0:
            os.close(fd)
