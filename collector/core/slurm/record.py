"""The accounting record, Slurm's `jobacctinfo`, with None for what is unknown and integers that do not wrap.

Records are immutable, so one can be shared between threads, and stands as its own copy.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from resource import struct_rusage
from typing import Any, NamedTuple, Self

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.slurm.gpu_tres import GPU_TRES
from jobacct.collector.core.slurm.tres import ENERGY, MEM, PAGES, STANDARD_TRES, VMEM, Tres


class Extreme(NamedTuple):
    """A maximum or minimum, and who set it. An unset one may still carry the ids of its record's task."""

    value: int | None = None
    node_id: int | None = None
    task_id: int | None = None


class Tally(NamedTuple):
    """One direction of one TRES. `min` is the least of the tasks' maxima."""

    max: Extreme = Extreme()
    min: Extreme = Extreme()
    total: int | None = None


class TresUsage(NamedTuple):
    id: int
    input: Tally = Tally()
    output: Tally = Tally()


@dataclass(frozen=True, slots=True)
class AcctRecord:
    """What a task used or, once aggregated, what many did."""

    user_us: int | None = None
    system_us: int | None = None
    cpu_frequency_khz: int | None = None  # summed over the tasks: divide by their number
    energy_joules: int | None = None
    usage: tuple[TresUsage, ...] = ()
    tres_table: tuple[Tres, ...] | None = None  # the names of the ids in `usage`

    @classmethod
    def new(cls, task_id: int | None = None, node_id: int | None = None, tres: Sequence[Tres] | None = None) -> Self:
        """A record that has used nothing. `tres` is the cluster's whole table, if it has more than STANDARD_TRES."""
        table = None if tres is None else tuple(sorted(tres, key=_position))
        ids = [row.id for row in (STANDARD_TRES if table is None else table)]
        if len(set(ids)) < len(ids):
            raise InputError("the TRES table has an id twice: give each TRES its own")
        unset = Extreme(None, node_id, task_id)
        tally = Tally(unset, unset)
        return cls(0, 0, None, 0, tuple(TresUsage(tres_id, tally, tally) for tres_id in ids), table)

    def tres(self, tres_id: int) -> TresUsage:
        """The usage of one TRES; all unset if the record has no such id."""
        return next((slot for slot in self.usage if slot.id == tres_id), TresUsage(tres_id))

    @property
    def total_rss_bytes(self) -> int | None:
        return self.tres(MEM).input.total

    @property
    def total_virtual_bytes(self) -> int | None:
        return self.tres(VMEM).input.total

    def with_sample(self, tres_id: int, input: int | None, output: int | None = None) -> Self:
        """One task's record after a reading: it becomes the total, and raises the maximum. None changes nothing."""
        if all(slot.id != tres_id for slot in self.usage):
            raise InputError(f"the record has no TRES {tres_id}: pass a table that has it when making the record")
        slots = (
            TresUsage(slot.id, _sampled(slot.input, input), _sampled(slot.output, output))
            if slot.id == tres_id
            else slot
            for slot in self.usage
        )
        return replace(self, usage=tuple(slots))

    def with_energy(self, joules: int | None, watts: int | None = None) -> Self:
        """Set the node's energy. Give it to a node's aggregate rather than to each task, or it is counted again."""
        return replace(self.with_sample(ENERGY, joules, watts), energy_joules=joules)

    def with_rusage(self, rusage: struct_rusage) -> Self:
        """Raise the user and system times to those that `os.wait4` reported, where they are larger."""
        return replace(
            self,
            user_us=_larger(self.user_us, microseconds(rusage.ru_utime)),
            system_us=_larger(self.system_us, microseconds(rusage.ru_stime)),
        )

    def to_rusage(self) -> struct_rusage:
        """The times, the largest task's peak and the major faults. Every other member is None."""
        peak_bytes = self.tres(MEM).input.max.value
        members: list[Any] = [None] * struct_rusage.n_fields
        members[:3] = seconds(self.user_us), seconds(self.system_us), peak_bytes and peak_bytes // 1024
        members[7] = self.tres(PAGES).input.total
        return struct_rusage(members)

    def finished(self) -> Self:
        """One task's record as it ends: the totals of memory and of GPU use become their peaks."""
        gauges = {MEM, VMEM, *(row.id for row in self.tres_table or () if row.label in GPU_TRES)}
        slots = (
            slot._replace(input=slot.input._replace(total=slot.input.max.value)) if slot.id in gauges else slot
            for slot in self.usage
        )
        return replace(self, usage=tuple(slots))


def _position(row: Tres) -> tuple[int, str, str]:
    """Slurm keeps the standard TRES in the order of their ids, and a site's after them by name."""
    return min(row.id, len(STANDARD_TRES) + 1), row.type or "", row.name or ""


def microseconds(time_s: float | None) -> int | None:
    return None if time_s is None else round(time_s * 1_000_000)


def seconds(time_us: int | None) -> float | None:
    return None if time_us is None else time_us / 1_000_000


def _larger(first: int | None, second: int | None) -> int | None:
    return max((value for value in (first, second) if value is not None), default=None)


def _sampled(tally: Tally, value: int | None) -> Tally:
    if value is None:
        return tally
    peak = _larger(tally.max.value, value)
    return Tally(tally.max._replace(value=peak), tally.min._replace(value=peak), value)


def aggregate(records: Iterable[AcctRecord | None]) -> AcctRecord | None:
    """Fold records left to right, starting from the first, by Slurm's rules. None, "no record", changes nothing."""
    present = filter(None, records)
    return (first := next(present, None)) and reduce(add, present, first)


def add(into: AcctRecord, source: AcctRecord) -> AcctRecord:
    """Slots are matched by id, so the two may come from different TRES tables. New ids go last."""
    slots = {slot.id: slot for slot in into.usage}
    for slot in source.usage:
        kept = slots.get(slot.id, TresUsage(slot.id))
        by_task = slot.id != ENERGY
        slots[slot.id] = TresUsage(
            slot.id, _add_tally(kept.input, slot.input, by_task), _add_tally(kept.output, slot.output, by_task)
        )
    usage, table = tuple(slots.values()), into.tres_table
    if len(usage) > len(into.usage) and (table or source.tres_table):
        table = complete_table(usage, (*(source.tres_table or ()), *(table or ())))
    unmeasured = into.energy_joules is None or source.energy_joules is None
    return AcctRecord(
        _plus(into.user_us, source.user_us),
        _plus(into.system_us, source.system_us),
        _plus(into.cpu_frequency_khz, source.cpu_frequency_khz),
        None if unmeasured else _plus(into.energy_joules, source.energy_joules),
        usage,
        table,
    )


def complete_table(usage: Iterable[TresUsage], known: Iterable[Tres] = ()) -> tuple[Tres, ...]:
    """A row for each slot: from `known`, or else the standard one, or else one with no name."""
    rows = {row.id: row for row in (*STANDARD_TRES, *known)}
    return tuple(rows.get(slot.id) or Tres(slot.id, None) for slot in usage)


def _plus(first: int | None, second: int | None) -> int | None:
    return first if second is None else second if first is None else first + second


def _add_tally(into: Tally, source: Tally, by_task: bool) -> Tally:
    return Tally(
        _outdo(into.max, source.max, 1, by_task),
        _outdo(into.min, source.min, -1, by_task),
        _plus(into.total, source.total),
    )


def _outdo(holder: Extreme, rival: Extreme, sign: int, by_task: bool) -> Extreme:
    """A tie keeps the holder."""
    if rival.value is None or (holder.value is not None and sign * rival.value <= sign * holder.value):
        return holder
    return rival if by_task else rival._replace(task_id=holder.task_id)
