"""The figures of a step or a task: the tracker's, overlaid with its cgroup's, and carried from reading to reading."""

import contextlib

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup
from jobacct.cgroup.readers import MemoryStat
from jobacct.collector.core.figures import COUNTERS, PEAKS, Figures, lower_bounds, merged_by
from jobacct.collector.core.record import StepRecord, Usage
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.folders import sysfs
from jobacct.collector.host.shares import Known
from jobacct.collector.step.block_io import BLOCK_KEYS, block_figures
from jobacct.collector.step.memory_account import MemoryAccount
from jobacct.collector.trackers.base import ScopeReading, has_memcg
from jobacct.collector.trackers.table import ProcessTable, Scope

_NEVER_FALL = ("cpu.total_s", "io.read_bytes", "io.write_bytes", "memory.major_faults")
_CPU_TIMES = ["cpu.user_s", "cpu.system_s", "cpu.total_s"]
_MEMORY_LEVELS = ("memory.current_bytes", "memory.shared_bytes")  # `MemoryAccount` knows better
_LEVELS = frozenset(merged_by("latest"))
_TRACKERS_COUNTERS = [key for key in COUNTERS if key.startswith(("io.", "network.", "processes.count"))]


def cgroup_figures(
    cgroup: Cgroup, with_pressure: bool, memory: MemoryStat | None = None, dirtied_bytes: float = 0
) -> Figures:
    """Empty if the cgroup has gone."""
    cpu = readers.read_cpu_stat(cgroup)
    if cpu.usage_usec is None:
        return {}
    times = {"cpu.total_s": cpu.usage_usec, "cpu.user_s": cpu.user_usec, "cpu.system_s": cpu.system_usec}
    times["cpu.throttled_s"] = cpu.throttled_usec
    for resource in ("cpu", "memory", "io") if with_pressure else ():
        times[f"pressure.{resource}_some_s"], times[f"pressure.{resource}_full_s"] = readers.read_pressure(
            cgroup, resource
        )
    times.pop("pressure.cpu_full_s", None)
    counts: dict[str, float | None] = {key: None if usec is None else usec / 1e6 for key, usec in times.items()}
    memory = memory or readers.read_memory_stat(cgroup)
    if memory.anon is not None:
        counts["memory.cache_bytes"] = None if memory.file is None else max(memory.file - (memory.shmem or 0), 0)
        counts["memory.major_faults"] = memory.pgmajfault
        counts["memory.oom_kills"] = readers.read_memory_events(cgroup).oom_kill
        for key, file in ("charged", "memory"), ("swap", "memory.swap"):
            peak = counts[f"memory.{key}_peak_bytes"] = readers.read_number(cgroup, f"{file}.peak")
            if peak is None:
                counts[f"memory.{key}_bytes"] = readers.read_number(cgroup, f"{file}.current")
    figures: Figures = {key: (value, "exact") for key, value in counts.items() if value is not None}
    if memory.anon is not None:
        figures["memory.current_bytes"] = memory.anon + (memory.shmem or 0), "sampled"
        figures["memory.shared_bytes"] = memory.shmem or 0, "sampled"
    return figures | block_figures(cgroup, memory, dirtied_bytes)


class Account:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.figures: Figures = {}
        self.retired = False  # its figures are final
        self.vanished = False  # somebody removed the cgroup, so the figures are the last that were seen
        self.adopted = False  # holds memory that was charged elsewhere before it came
        self.has_past = False  # some of its processes ran elsewhere first, so their CPU times are not all its own
        self.gap = False  # the tracker did not see all of its life, so the tracker's figures are lower bounds
        self.baseline: dict[str, float] = {}  # what its processes had used before they came
        self.memory = MemoryAccount(scope)
        self._had_memcg = has_memcg(scope.cgroup)
        self._weighted_khz = self._weighed_s = 0.0
        self._cpus: tuple[int, ...] = ()  # where it was last seen to run

    def value(self, key: str) -> float:
        return self.figures.get(key, (0,))[0]

    def carry_on_from(self, earlier: StepRecord | Usage) -> None:
        """After a first reading. That has counted the living afresh, so only what the dead had used is added."""
        for key, (value, _) in lower_bounds(earlier, _TRACKERS_COUNTERS + _CPU_TIMES * (not self.scope.cgroup)).items():
            self.baseline[key] = -max(value - self.value(key), 0)
        self.memory.carry_on_from(earlier.memory, self.figures)
        for key, (value, _) in lower_bounds(earlier, PEAKS).items():
            self.figures[key] = max(value, self.value(key)), "sampled"

    def update(self, reading: ScopeReading, table: ProcessTable, known: Known) -> None:
        earlier, figures, cgroup = self.figures, dict(reading.figures), self.scope.cgroup
        for key, used in self.baseline.items():
            if key in figures:
                figures[key] = max(figures[key][0] - used, 0), figures[key][1]
        if self.gap:  # a lower bound of 0 says nothing
            figures = {key: (value, "sampled") for key, (value, _) in figures.items() if value or key in _LEVELS}
        stat = readers.read_memory_stat(cgroup) if cgroup else None
        if not cgroup or self._overlay(figures, cgroup, stat):
            stat = stat if stat and stat.anon is not None else None
            blind = bool(cgroup) and (self.adopted or (self._had_memcg and not stat))
            self.memory.update(figures, earlier, stat, blind, table, known)
        self._weigh_frequency(figures, reading.busy_cpus)
        for key in (*_NEVER_FALL, *BLOCK_KEYS):
            if key in earlier and key in figures and figures[key][0] < earlier[key][0]:
                figures[key] = earlier[key][0], "attributed" if key in BLOCK_KEYS else figures[key][1]
        for peak, level in PEAKS.items():
            seen = [some[key][0] for some, key in ((figures, peak), (figures, level), (earlier, peak)) if key in some]
            if peak in figures:
                figures[peak] = max(seen), figures[peak][1]
            elif any(seen) or (seen and level == "memory.swap_bytes"):  # a level seen only at 0 was simply missed
                figures[peak] = max(seen), "sampled"
        self.memory.conclude(figures, earlier, table.since_start_s(now_s()))
        self.figures = figures

    def _overlay(self, figures: Figures, cgroup: Cgroup, stat: MemoryStat | None) -> bool:
        """False if the cgroup has gone."""
        own = cgroup_figures(cgroup, self.scope.rank is None, stat, figures.get("io.block_write_bytes", (0,))[0])
        if not own:
            self.vanished = True
            figures |= {key: (value, "sampled") for key, (value, _) in self.figures.items() if key not in figures}
        faults = figures.get("memory.major_faults", (0,))[0]
        if faults > own.get("memory.major_faults", (faults,))[0]:
            del own["memory.major_faults"]  # memory.stat leaves out what each CPU has yet to pass on
        figures |= {key: figure for key, figure in own.items() if key not in _MEMORY_LEVELS}
        return bool(own)

    def _weigh_frequency(self, figures: Figures, cpus: tuple[int, ...]) -> None:
        """A reading names no CPU if the threads that ran have ended, or another pass saw them first."""
        self._cpus = cpus or self._cpus
        spent_s = figures.get("cpu.total_s", (0,))[0] - self._weighed_s
        if spent_s > 0 and (speeds := [khz for cpu in self._cpus if (khz := _frequency_khz(cpu))]):
            self._weighted_khz += spent_s * sum(speeds) / len(speeds)
            self._weighed_s += spent_s
        if self._weighed_s:
            figures["cpu.frequency_khz"] = round(self._weighted_khz / self._weighed_s), "sampled"


class Task(Account):
    def __init__(self, cgroup: Cgroup | None, rank: int, node_id: int) -> None:
        super().__init__(Scope(cgroup, rank))
        self.rank, self.node_id = rank, node_id


def _frequency_khz(cpu: int) -> int | None:
    path = sysfs(f"devices/system/cpu/cpu{cpu}/cpufreq/scaling_cur_freq")
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        return int(file.read())
    return None
