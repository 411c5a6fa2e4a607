"""Which records the hub keeps. The outcome is the same in whatever order they come, and however often."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from jobacct.collector.core.ending import check_times, standing, start_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.identity import allocation_step
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.grouping import CLOCK_SLACK_S
from jobacct.collector.history.hub_protocol import LARGEST_DETAILS, Parcel
from jobacct.collector.hub import packed, runs, schema
from jobacct.collector.hub.packed import RecordKey
from jobacct.collector.hub.runs import Kept
from jobacct.collector.hub.stale import StaleJobs
from jobacct.collector.usage.duck import Cursor

_LONGEST_NAME = 256
_NO_UID = 2**32 - 1


class Arrival(NamedTuple):
    key: RecordKey
    parcel: Parcel
    outline: StepRecord
    standing: tuple[float, ...]

    @classmethod
    def of(cls, parcel: Parcel) -> Self:
        """Raises InputError for one that the hub will never take."""
        record = StepRecord.from_dict(packed.plain_record(parcel.record))
        check_times(record)
        name = journal.step_name(record)
        if record.state in LIVE_STATES:
            raise InputError("the step has not ended")
        if not 0 <= (uid := record.uid or 0) < _NO_UID:
            raise InputError(f"{uid} is not a uid")
        if record.allocation and (record.step != allocation_step(record) or not _is_plain(name)):
            raise InputError("it is an allocation, but has a step's id")
        if len(parcel.details or b"") > LARGEST_DETAILS:
            raise InputError(f"its series and tree are over {LARGEST_DETAILS >> 20} MiB")
        rank = standing(record)
        return cls(RecordKey(uid, record.unverified, name), parcel, runs.outline(record), rank)

    @property
    def rank(self) -> tuple[tuple[float, ...], int]:
        """Of two that stand equally, the one with more of a tree is kept."""
        return self.standing, len(self.parcel.details or b"")


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isprintable() and name.count(".") == 4 and len(name) < _LONGEST_NAME


class Keeper:
    """Each call is a part of the caller's transaction. For one thread."""

    def __init__(self) -> None:
        self.stale = StaleJobs()

    def keep(self, sql: Cursor, arrivals: Sequence[Arrival], busy: bool = False) -> None:
        best = {one.key: one for one in sorted(_not_removed(sql, arrivals), key=lambda one: one.rank)}
        at_once = set() if busy else self.stale.rested({key.job for key in best})
        held = packed.of_jobs(sql, "records", at_once)
        held |= packed.named(sql, "records", [key for key in best if key.job not in at_once])
        sizes = packed.sizes(sql, "details", best.keys() & held.keys())
        new = [one for key, one in best.items() if key not in held or _is_better(one, held[key], sizes.get(key, 0))]
        packed.remove(sql, "records", [one.key for one in new if one.key in held])
        packed.add(sql, "records", ((one.key, one.outline, one.parcel.record) for one in new))
        detailed = [(one.key, one.outline, one.parcel.details) for one in new if one.parcel.details]
        packed.remove(sql, "details", [key for key, *_ in detailed if key in sizes])
        packed.add(sql, "details", detailed)
        at_once &= {one.key.job for one in new}
        records = {key: Kept(data) for key, data in held.items() if key.job in at_once}
        records |= {one.key: Kept(one.parcel.record, one.outline) for one in new if one.key.job in at_once}
        done = self.stale.sum_now(sql, records, {key.job for key in held})
        self.stale.put_off(sql, [(one.key.job, one.outline) for one in new if one.key.job not in done], busy)


def _is_better(new: Arrival, old: bytes, old_details_bytes: int) -> bool:
    same = new.parcel.record == old
    return new.rank > (new.standing if same else Arrival.of(Parcel(old, None)).standing, old_details_bytes)


def _not_removed(sql: Cursor, arrivals: Sequence[Arrival]) -> Iterable[Arrival]:
    """Without those of a user who was forgotten, and those that the monthly totals have counted."""
    forgotten = dict(sql.execute("SELECT uid, max(until_unix_s) FROM forgotten GROUP BY uid").fetchall())
    folded, kept_since = defaultdict(list), schema.fact(sql, "kept_since_unix_s") or 0
    if old := {one.key.job for one in arrivals if start_of(one.outline) < kept_since + CLOCK_SLACK_S}:
        query = "SELECT uid, job, unverified, first_start_unix_s, last_start_unix_s FROM folded"
        for uid, job, unverified, first, last in schema.where(sql, query, schema.among(old)):
            folded[uid, job, unverified].append((first - CLOCK_SLACK_S, last))
    for one in arrivals:
        start, spans = start_of(one.outline), folded.get((*one.key.job, one.key.unverified), ())
        if start > forgotten.get(one.key.uid, -1) and not any(first <= start <= last for first, last in spans):
            yield one
