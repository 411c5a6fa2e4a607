"""A followed step's readings. One small file tells whether it has run, so an idle step costs next to nothing."""

import copy
import os
import time

from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.writer import LONGEST_WAIT_S
from jobacct.collector.service.lane import Lane
from jobacct.collector.step.measurement import Step
from jobacct.collector.step.running import Supervisor

_MOST_IDLE_TICKS = 120  # memory can be reclaimed, and energy billed, with no CPU time used


class Readings(Observer):
    """`tick` and `refresh` are for any thread; the rest runs in the step's lane."""

    def __init__(self, cgroup: Cgroup, lane: Lane, interval_s: float) -> None:
        self.supervisor: Supervisor | None = None  # only while the step is being followed
        self.record: StepRecord | None = None  # as of the last reading
        self._lane, self._interval_s = lane, interval_s
        self._cpu_stat = os.open("cpu.stat", os.O_RDONLY, dir_fd=cgroup.fd)
        self._cpu_sampled: bytes | None = None
        self._cpu_read: bytes | None = None
        self._last_sample: StepRecord | None = None
        self._idle_ticks, self._idle_at_s = 0, 0.0

    def sampled(self, record: StepRecord) -> None:
        self.record = self._last_sample = record

    def _cpu_used(self) -> bytes:
        try:
            return os.pread(self._cpu_stat, 32, 0).partition(b"\n")[0]
        except OSError:
            return b""

    def tick(self, now_s: float) -> None:
        """Take the periodic sample, if the step has run since the last."""
        if not self.supervisor:
            return
        if self._idle_ticks < _MOST_IDLE_TICKS and self._cpu_used() == self._cpu_sampled:
            self._idle_ticks += 1
            self._idle_at_s = now_s
            if self._idle_ticks == 1 and self._interval_s < LONGEST_WAIT_S:
                self._lane.take_turn(self.checkpoint)
        else:
            self._lane.take_turn(self.sample)

    def refresh(self) -> None:
        """Bring `record` up to date, without adding to the series."""
        if self.supervisor and self._cpu_used() != self._cpu_read:
            self._lane.take_turn(self.read)

    def sample(self) -> None:
        if self.supervisor:
            with self.supervisor.opened() as session:
                self.close_idle_stretch(session.step)
                self._cpu_sampled = self._cpu_read = self._cpu_used()
                session.step.sample()
                if session.step.table.waiting:  # the last news of an ended process comes at no cost in CPU time
                    self._cpu_sampled = None

    def checkpoint(self) -> None:
        """The history passes over samples that come close together, and the last may stay the last for long."""
        if self.supervisor:
            with self.supervisor.opened() as session:
                session.step.observers.tell(lambda observer: observer.paused())

    def save(self) -> None:
        self.sample()
        self.checkpoint()

    def read(self) -> None:
        if self.supervisor:
            with self.supervisor.opened() as session:
                self._cpu_read = self._cpu_used()
                session.step.read()
                self.record = session.step.record()

    def close_idle_stretch(self, step: Step) -> None:
        """Repeat the last sample at the last idle tick, or a chart would spread new work over the whole stretch."""
        last, elapsed_s = self._last_sample, step.elapsed_s() - (time.monotonic() - self._idle_at_s)
        if self._idle_ticks and last and elapsed_s > (last.elapsed_s or 0):
            still = copy.deepcopy(last)
            still.elapsed_s, still.suspended_s = round(elapsed_s, 6), round(step.suspended_s(), 6)
            still.memory.interval_peak_bytes = still.memory.current_bytes
            step.observers.tell(lambda observer: observer.sampled(still))
        self._idle_ticks = 0

    def release(self) -> None:
        fd, self._cpu_stat = self._cpu_stat, -1
        os.close(fd)
