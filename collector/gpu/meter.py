"""One step's GPU figures, from what the node's reader has published for it."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from jobacct.collector.config import Settings
from jobacct.collector.core.ending import wall_s
from jobacct.collector.core.errors import JobacctError, describe_fault
from jobacct.collector.core.meter import Subject
from jobacct.collector.core.record import Gpu, Source, StepRecord, Usage
from jobacct.collector.gpu.folder import (
    LATE_S,
    SILENCE,
    DeviceUse,
    GpuFolder,
    KnownProcess,
    StepEntry,
    StepUse,
    own_path,
)
from jobacct.collector.gpu.reader import keep_running, wait_while_healthy
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.trackers.table import ProcessTable, Scope

_TEND_S = 1.0
_TRIFLE = 0.1  # of the time: less than this, unobserved, changes no verdict
_SOURCES: dict[str, Source] = {"busy_s": "sampled", "memory_peak_bytes": "sampled", "joules": "attributed"}


class GpuMeter:
    """A `Meter`. Call `tend` when it asks, and `close` after the energy meter has stopped, which reads our totals."""

    def __init__(
        self, settings: Settings, vendors: list[str], table: ProcessTable, tasks: Callable[[], list[Scope]]
    ) -> None:
        self._table, self._tasks = table, tasks
        own, period_s = procfs.status(os.getpid()), settings.gpu_period
        self._entry = StepEntry(
            os.getpid(), own.start_ticks if own else None, 0, vendors, period_s, settings.gpu_timeout
        )
        self._folder = GpuFolder(own_path())
        self._subject: Subject | None = None
        self._written: StepEntry | None = None
        self._tend_s = 0.0
        self._mains: dict[str, KnownProcess] = {}  # by pid. The table may hear of a task only at its next reading
        self._earlier: StepRecord | None = None
        self.fault: str | None = None
        self.use = StepUse()  # as last loaded

    def start(self, subject: Subject) -> None:
        self._subject, given = subject, None if subject.gpus is None else list(subject.gpus)
        self._entry = replace(self._entry, since_s=time.monotonic(), cgroup=subject.cgroup, given=given)
        self._enter()
        self._folder.ring()

    def tend(self) -> float | None:
        """Tell the reader of new tasks and processes, and see that it runs. Returns when this is next due."""
        if not self._subject or self._entry.ended_s:
            return None
        if now_s() >= self._tend_s or any(task.pid and str(task.pid) not in self._mains for task in self._tasks()):
            self._enter()
        return self._tend_s

    def _enter(self) -> bool:
        """Whether a reader runs."""
        assert self._subject
        tasks, table = self._tasks(), self._table
        self._tend_s = now_s() + _TEND_S
        self._mains = {
            str(task.pid): self._mains.get(str(task.pid)) or KnownProcess(_task_key(task.rank, task.pid), now_s())
            for task in tasks
            if task.pid
        }
        by_descent = not all(one.cgroup for one in (table.step, *tasks))
        processes = {
            str(node.process.pid): KnownProcess(
                _task_key(node.task.rank, node.task.pid) if node.task else None,
                table.origin_s + (node.process.start_s or 0),
            )
            for node in (table.living.values() if by_descent else ())
            if node.process.pid
        }
        processes = self._mains | processes if by_descent else {}
        folders = {task.cgroup.path: _task_key(task.rank, task.pid) for task in tasks if task.cgroup}
        self._entry, name = replace(self._entry, task_cgroups=folders, processes=processes), self._subject.key
        for _ in range(3):  # a reader that leaves removes the folder
            try:
                if self._entry != self._written or not os.path.exists(f"{self._folder.path}/{name}.step"):
                    self._folder.make()
                    self._folder.save(f"{name}.step", self._entry)
                self._written, self.fault = self._entry, None
                return keep_running(self._folder)
            except (OSError, JobacctError) as error:
                self.fault = f"the reader cannot be reached: {describe_fault(error)}"
                if not isinstance(error, FileNotFoundError):
                    break
        return False

    def _published(self) -> StepUse | None:
        return self._subject and self._folder.load(f"{self._subject.key}.use", StepUse)

    def stamp(self) -> bytes:
        """It changes when the step's figures do. Safe from any thread."""
        if not (use := self._published()):
            return b""
        gpus = [(one.gpu.busy_s, one.gpu.joules, one.gpu.memory_bytes) for one in use.tallies.values()]
        return repr((gpus, list(use.gaps_s), self._silent_s(use) > 0)).encode()

    def _silent_s(self, use: StepUse) -> float:
        """The time since the last reading, if the next one is overdue."""
        entry = self._entry
        passed_s = (entry.ended_s or time.monotonic()) - (use.read_s or entry.since_s)
        return passed_s if passed_s > (0 if entry.ended_s else entry.period_s + LATE_S) else 0

    def stop(self) -> None:
        if not self._subject or self._entry.ended_s:
            return
        is_silent = self._silent_s(self._published() or self.use)
        ended_s = time.monotonic()
        self._entry = replace(self._entry, ended_s=ended_s)

        def is_over() -> bool:
            self.use = self._published() or self.use
            return (self.use.read_s or 0) >= ended_s or bool(is_silent) or not self._enter()

        self._enter()
        self._folder.ring()
        wait_while_healthy(self._folder, is_over)

    def close(self) -> None:
        """A launcher sees the last reader out, or whatever it runs in would take that for a leftover."""
        self.stop()
        if not (subject := self._subject) or not self._written:
            return
        folder, reader, self._written = self._folder, self._folder.reader(), None
        folder.remove(f"{subject.key}.step", f"{subject.key}.use")
        folder.ring()
        if not subject.passive and not self._silent_s(self.use):
            wait_while_healthy(folder, lambda: not reader.is_running() or folder.has_steps())

    def fill(self, record: StepRecord, earlier: StepRecord | None) -> None:
        self._earlier = earlier
        if self._subject and not self._entry.ended_s:
            self.use = self._published() or self.use
            self.tend()
        use, silent_s = self.use, self._silent_s(self.use) if self._subject else 0
        gpus = self._gpus(use.tallies, earlier.gpus if earlier else None, record.node)
        is_metered = (use.found is not None and not (use.gaps_s and not use.found)) or (earlier and earlier.gpus == [])
        record.gpus = gpus if gpus or is_metered else None
        for usage in record.tasks:
            self.fill_task(usage)
        if record.request.gpus is None and use.allocated:
            record.request.gpus = max(len(use.allocated), len(self._entry.given or ()))
        for name, source in _SOURCES.items():
            if any(getattr(gpu, name) is not None for gpu in gpus):
                record.quality.sources[f"gpus.{name}"] = source
        gap_s = ((earlier and earlier.quality.gpu_gap_s) or 0) + self._gap_s(silent_s, gpus)
        record.quality.gpu_gap_s = round(min(gap_s, wall_s(record)), 6)
        record.quality.notes += self._notes(silent_s)

    def fill_task(self, usage: Usage) -> None:
        """As of the last `fill`."""
        before = [task for task in self._earlier.tasks if task.task_id == usage.task_id] if self._earlier else []
        before = [task for task in before if task.pid == usage.pid or len(before) == 1]
        tallies = self.use.tasks.get(_task_key(usage.task_id, usage.pid), {})
        gpus = self._gpus(tallies, before[0].gpus if before else None, usage.node)
        usage.gpus = gpus if gpus or (self.use.found and not self._has_missed(self.use.gap_s)) else None

    def _has_missed(self, missed_s: float) -> bool:
        """Whether that, and any silence now, is too much of the step for a zero to be believed."""
        use, silent_s = self.use, self._silent_s(self.use)
        metered_s = (use.read_s or 0) - self._entry.since_s
        return bool(use.gaps_s or silent_s) and missed_s + silent_s > _TRIFLE * (metered_s + silent_s)

    def _gpus(self, tallies: Mapping[str, DeviceUse], earlier: Iterable[Gpu] | None, node: str | None) -> list[Gpu]:
        use, gpus = self.use, {gpu.uuid: _without_levels(gpu) for gpu in earlier or ()}
        silent_s = self._silent_s(use)
        for uuid, tally in tallies.items():
            gpu = _without_levels(tally.gpu) if silent_s else replace(tally.gpu)
            gpu.node = node or None
            gpu.allocated = gpus.get(uuid, gpu).allocated if use.allocated is None else uuid in use.allocated
            if tally.unknown_s > (0.5 if gpu.busy_s else _TRIFLE) * tally.held_s:
                gpu.busy_s = None
            has_gap = self._has_missed(tally.missed_s)
            for name in _SOURCES:
                new, old = getattr(gpu, name), getattr(gpus.get(uuid), name, None)
                known = [value for value in (None if has_gap and not new else new, old) if value is not None]
                setattr(gpu, name, round((max if name.endswith("bytes") else sum)(known), 6) if known else None)
            gpus[uuid] = gpu
        return sorted(gpus.values(), key=lambda gpu: (gpu.index or 0, gpu.instance or 0, gpu.uuid))

    def _gap_s(self, silent_s: float, gpus: list[Gpu]) -> float:
        """A busy time that is null says for itself that it is unknown."""
        timed = {gpu.uuid for gpu in gpus if gpu.busy_s is not None}
        unknown_s = (one.unknown_s for uuid, one in self.use.tallies.items() if uuid in timed)
        return max([self.use.gap_s + silent_s, *unknown_s])

    def _notes(self, silent_s: float) -> list[str]:
        gaps_s = dict(self.use.gaps_s)
        if silent_s:
            cause = self.fault or SILENCE
            gaps_s[cause] = gaps_s.get(cause, 0) + silent_s
        notes = [f"gpus: {seconds:.1f} s of the step went unmetered: {cause}" for cause, seconds in gaps_s.items()]
        return notes + [
            f"gpus: the step's own busy time on {tally.gpu.uuid} is unknown for {tally.unknown_s:.1f} s"
            for tally in self.use.tallies.values()
            if tally.unknown_s > _TRIFLE * tally.held_s
        ]


def _task_key(rank: int | None, pid: int | None) -> str:
    return f"{rank} {pid}"


def _without_levels(gpu: Gpu) -> Gpu:
    return replace(gpu, busy_percent=None, memory_bytes=None, watts=None, celsius=None)
