"""Who was alive at a step's memory peak, kept in bounded room while the peak moves on."""

import heapq
from collections.abc import Iterable

from jobacct.collector.core.commands import script_of
from jobacct.collector.core.record import MOST_PEAK_PROCESSES, PeakProcess, Process

_MOST_KEPT, _MOST_NAMES = 64, 4096


class PeakHolders:
    def __init__(self) -> None:
        self.at_s: float | None = None  # since the step's start
        self._living: dict[int, Process] = {}  # by id
        self._ended: dict[int, Process] = {}
        self._sizes: dict[int, int] = {}  # as seen near the peak
        self._names: dict[int, tuple[str, str | None]] = {}  # of those that have run another program since

    def move(self, at_s: float | None) -> None:
        """There is a new peak, at this time or an unknown one. Call it before `ended` for those who were there."""
        if at_s is None or self.at_s is None or at_s > self.at_s:
            self.at_s, self._ended, self._sizes, self._names = at_s, {}, {}, {}

    def keep_name(self, process: Process) -> None:
        """It is about to exec."""
        if self._was_there(process) and len(self._names) < _MOST_NAMES:
            self._names.setdefault(process.id, (process.comm, script_of(process)))

    def saw(self, living: Iterable[tuple[Process, int]], near_peak: bool) -> None:
        """The living, each with its resident size."""
        present = [(process, size) for process, size in living if self._was_there(process)]
        self._sizes = {process.id: size for process, size in present if near_peak}
        self._living = {process.id: process for process in self._largest((one for one, _ in present), _MOST_KEPT)}

    def ended(self, process: Process) -> None:
        self._living.pop(process.id, None)
        if self._was_there(process):
            self._ended[process.id] = process
            if len(self._ended) > 2 * _MOST_KEPT:
                self._ended = {one.id: one for one in self._largest(self._ended.values(), _MOST_KEPT)}

    def listed(self) -> list[PeakProcess] | None:
        found = self._largest(filter(self._was_there, (self._living | self._ended).values()), MOST_PEAK_PROCESSES)
        return [self.describe(process) for process in found] or None

    def describe(self, process: Process) -> PeakProcess:
        comm, script = self._names.get(process.id) or (process.comm, script_of(process))
        return PeakProcess(process.id, process.pid, comm, script, process.task, self._size(process) or None)

    def _was_there(self, process: Process) -> bool:
        return self.at_s is not None and (process.start_s or 0) <= self.at_s

    def _size(self, process: Process) -> int:
        return self._sizes.get(process.id) or process.peak_rss_bytes or 0

    def _largest(self, processes: Iterable[Process], count: int) -> list[Process]:
        return heapq.nlargest(count, processes, key=self._size)
