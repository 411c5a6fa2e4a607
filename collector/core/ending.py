"""The two rules of a step's end: how its final record is made, and which of two records of it stands."""

import copy
import signal
from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple, TypeVar

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.figures import Figures, fill, sources_of
from jobacct.collector.core.record import LIVE_STATES, Cpu, Exit, State, StepRecord, Usage

_P = TypeVar("_P", StepRecord, Usage)

# What a process brings upon itself. Any other signal was somebody's decision to end it.
CRASHES = {
    getattr(signal, f"SIG{name}")
    for name in ["SEGV", "BUS", "ILL", "FPE", "ABRT", "SYS", "TRAP", "PIPE", "XCPU", "XFSZ"]
}
LATEST_TIME = 250e9  # the year 9892; dates end with 9999
_SLACK_S = 0.01  # a process is still charged for a moment after it has been reaped
_SAME_PEAK = 1.01  # a peak that rose by less is still the one that the checkpoint describes
_OVERRUN = "processes outlived the step: the cgroup's counters are from its end, but other figures may include them"


class Unwatched(StrEnum):
    """Why no collector watched a step's end. The value is the record's note."""

    KILLED = (
        "the collector was killed: the end, the exit status and all that the cgroup does not count stop where it did"
    )
    AWAY = "the service was away when the step ended: the cgroup's counters and the exit are the plugin's copy"
    TOO_SHORT = "the step ended before the service saw it run; the SPANK plugin records steps this short"
    NO_START = "its launcher announced the step, but neither its start nor its end"
    REBOOT = "the node restarted while the step ran: these figures are from its last checkpoint"
    DAMAGE = "the step's final record is damaged: these figures are from its last checkpoint"


class TaskEnd(NamedTuple):
    """Tasks that share a rank are told apart by their pids, or else by their order."""

    rank: int
    node_id: int
    pid: int | None
    exit: Exit | None = None
    counters: Figures | None = None  # its own cgroup's


class Exits(NamedTuple):
    """What is known of how a step ended, beyond its checkpoint."""

    end_unix_s: float | None = None  # None: nobody saw it, so the record is provisional
    tasks: Sequence[TaskEnd] = ()
    verdict: State | None = None  # from whoever ended the step
    reason: str | None = None
    exit: Exit | None = None  # in place of the worst of the tasks'


def conclude(checkpoint: StepRecord, counters: Figures, exits: Exits, unwatched: Unwatched | None = None) -> StepRecord:
    """The final record, from the last reading, the cgroup's last counters and the exits. It changes none of them.

    A provisional record may be the checkpoint, and gives the same result as the checkpoint that it was made from.
    """
    record = _copied(checkpoint)
    quality, notes = record.quality, lasting_notes(checkpoint)
    record.tasks = _with_ends(record, exits.tasks)
    if unwatched:
        quality.complete, quality.sources = False, dict.fromkeys(quality.sources, "sampled")  # lower bounds now
        record.processes.running = record.energy.coverage = None
    if "cpu.total_s" in counters and (record.cpu.total_s or 0) > counters["cpu.total_s"][0] + _SLACK_S:
        notes.append(_OVERRUN)
        quality.complete = False
        record.tasks = [replace(usage, cpu=Cpu()) for usage in record.tasks]
    fill(record, counters)
    if kills := checkpoint.memory.oom_kills:  # a cgroup does not count those that the collector killed
        record.memory.oom_kills = max(kills, record.memory.oom_kills or 0)
    quality.sources = quality.sources | sources_of(counters)
    if unwatched:
        _bound_the_unwatched(record, counters)
    if (record.memory.peak_bytes or 0) > _SAME_PEAK * (checkpoint.memory.peak_bytes or 0):
        _forget_the_moment(record, counters)
    quality.notes = [*notes, unwatched.value] if unwatched else notes
    record.reason, record.exit = exits.reason or record.reason, Exit()
    if exits.end_unix_s is not None:
        record.exit = exits.exit or _worst(usage.exit for usage in record.tasks)
        record.end_unix_s = max(exits.end_unix_s, start := record.start_unix_s or 0)
        record.elapsed_s = round(max(record.end_unix_s - start - (record.suspended_s or 0), 0), 6)
    out_of_memory = record.oom or record.memory.oom_kills
    record.state = "OUT_OF_MEMORY" if out_of_memory else exits.verdict or state_of(record.exit)
    return record


def _bound_the_unwatched(record: StepRecord, counters: Figures) -> None:
    """The checkpoint's bound says nothing of the time after it, but the cgroup's own peak does."""
    memory, sources = record.memory, record.quality.sources
    if "memory.peak_bound_bytes" in counters:
        return
    charged, source = counters.get("memory.charged_peak_bytes", (0, "sampled"))
    if source == "exact" and memory.peak_bytes is not None and charged >= memory.peak_bytes:
        memory.peak_bound_bytes, sources["memory.peak_bound_bytes"] = int(charged), "attributed"
    else:
        memory.peak_bound_bytes = None
        sources.pop("memory.peak_bound_bytes", None)


def _forget_the_moment(record: StepRecord, counters: Figures) -> None:
    """The checkpoint's time and holders are those of a lower peak."""
    record.memory.peak_processes = None
    for name in ("peak_at_s", "peak_shared_bytes"):
        if f"memory.{name}" not in counters:
            setattr(record.memory, name, None)
            record.quality.sources.pop(f"memory.{name}", None)


def supersedes(new: StepRecord, old: StepRecord) -> bool:
    """Whether `new` takes the place of `old`, another record of the same step. The order of arrival never matters."""
    return standing(new) > standing(old)


def standing(record: StepRecord) -> tuple[float, ...]:
    """An end that was seen beats all else. Otherwise the later sighting wins, so a step that was given up can go on."""
    ended = record.end_unix_s is not None
    how_well = (ended, ended and record.exit != Exit(), ended and record.quality.complete)
    return *how_well, wall_s(record), record.state not in LIVE_STATES, record.cpu.total_s or 0, len(record.tasks)


def start_of(record: StepRecord) -> float:
    return record.start_unix_s or 0.0


def wall_s(record: StepRecord) -> float:
    return (record.elapsed_s or 0) + (record.suspended_s or 0)


def end_of(record: StepRecord) -> float:
    """When the step ended, or was last seen."""
    return record.end_unix_s or start_of(record) + wall_s(record)


def check_times(record: StepRecord) -> None:
    """Raises InputError unless each can be shown as a date."""
    times: list[float | None] = [start_of(record), end_of(record)]
    if allocation := record.allocation:
        times += allocation.submit_unix_s, allocation.eligible_unix_s
        times += (time for step in allocation.steps for time in (step.start_unix_s, step.end_unix_s))
    if not all(0 <= (time or 0) < LATEST_TIME for time in times):
        raise InputError("its times are out of range")


def is_provisional(record: StepRecord) -> bool:
    return record.state not in LIVE_STATES and record.end_unix_s is None


def lasting_notes(record: StepRecord) -> list[str]:
    """A provisional record's last note says why its end is unknown, which is for its successor to say anew."""
    return record.quality.notes[: -1 if is_provisional(record) else None]


def _copied(part: _P) -> _P:
    return replace(part, **{name: copy.copy(getattr(part, name)) for name in part.__slots__})


def _with_ends(record: StepRecord, ends: Sequence[TaskEnd]) -> list[Usage]:
    tasks, unmatched = list(record.tasks), dict[int, list[int]]()
    for index, usage in enumerate(tasks):
        unmatched.setdefault(usage.task_id, []).append(index)
    for end in ends:
        if not unmatched.get(end.rank):
            unmatched[end.rank] = [len(tasks)]
            tasks.append(Usage(end.rank, end.node_id, record.node))
        same_rank = unmatched[end.rank]
        same_rank.remove(index := next((at for at in same_rank if tasks[at].pid == end.pid), same_rank[0]))
        usage = tasks[index] = _copied(tasks[index])
        usage.pid, usage.exit = usage.pid or end.pid, end.exit or usage.exit
        fill(usage, end.counters or {})
    return sorted(tasks, key=lambda usage: usage.task_id)


def _worst(exits: Iterable[Exit]) -> Exit:
    """A crash decides, then any other signal, and otherwise the highest code. Success needs every task's word."""

    def badness(exit: Exit) -> tuple[int, ...]:
        return exit.signal in CRASHES, bool(exit.signal), exit.code or 0, exit.code is None

    return max(exits, key=badness, default=Exit())


def state_of(exit: Exit) -> State:
    if exit.signal:
        return "FAILED" if exit.signal in CRASHES else "CANCELLED"
    return "LOST" if exit.code is None else "FAILED" if exit.code else "COMPLETED"
