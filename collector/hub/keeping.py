"""Which records the hub keeps. The outcome is the same in whatever order they come, and however often."""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

from jobacct.collector.core.ending import check_times, end_of, standing, start_of
from jobacct.collector.core.errors import InputError, describe_fault
from jobacct.collector.core.identity import ALLOCATION, allocation_step, family_of
from jobacct.collector.core.nesting import is_slurms
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.grouping import CLOCK_SLACK_S
from jobacct.collector.history.hub_protocol import LARGEST_DETAILS, Parcel
from jobacct.collector.hub import packed, runs, schema
from jobacct.collector.hub.packed import RecordKey
from jobacct.collector.hub.runs import Kept
from jobacct.collector.hub.schema import JobKey
from jobacct.collector.usage import duck
from jobacct.collector.usage.duck import Cursor

# A job's rows are made anew no sooner than this after the last time, so a wide job costs a small share of the hub.
_RECORDS_A_SECOND_OF_REST = 100
_REST_AFTER_FAULT_S = 3600
_MOST_STALE_AT_ONCE, _MOST_RECORDS_AT_ONCE = 500, 2000
# A Slurm job's allocation follows its steps within a minute or so. A busy hub waits for it, and sums the job once.
_FRESH_S, _LONGEST_WAIT_S = 600, 120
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
        self._resting: dict[JobKey, float] = {}  # until when
        self._waiting: dict[JobKey, float] = {}  # for their allocations, and until when

    def keep(self, sql: Cursor, arrivals: Sequence[Arrival], busy: bool = False) -> None:
        best = {one.key: one for one in sorted(_not_removed(sql, arrivals), key=lambda one: one.rank)}
        now = time.monotonic()
        resting = {key.job for key in best if self._resting.get(key.job, 0) > now}
        held = packed.of_jobs(sql, "records", {key.job for key in best} - resting)
        held |= packed.named(sql, "records", [key for key in best if key.job in resting])
        sizes = packed.sizes(sql, "details", best.keys() & held.keys())
        new = [one for key, one in best.items() if key not in held or _is_better(one, held[key], sizes.get(key, 0))]
        packed.remove(sql, "records", [one.key for one in new if one.key in held])
        packed.add(sql, "records", ((one.key, one.outline, one.parcel.record) for one in new))
        detailed = [(one.key, one.outline, one.parcel.details) for one in new if one.parcel.details]
        packed.remove(sql, "details", [key for key, *_ in detailed if key in sizes])
        packed.add(sql, "details", detailed)
        changed = {one.key.job for one in new}
        records = {key: Kept(data) for key, data in held.items()}
        records |= {one.key: Kept(one.parcel.record, one.outline) for one in new}
        waiting = _expecting_allocation([one for one in new if one.key.job not in resting], records) if busy else {}
        self._waiting |= {job: now + _LONGEST_WAIT_S for job in waiting if job not in self._waiting}
        done = self._derive(sql, changed - resting - waiting.keys(), records, {key.job for key in held})
        stale = changed - done - set(schema.where(sql, "SELECT uid, job FROM stale", schema.among(changed - done)))
        rows = [schema.key_row(job) | waiting.get(job, {}) for job in stale]
        duck.insert(sql, "stale", schema.COLUMNS["stale"], rows)

    def catch_up(self, sql: Cursor, busy: bool = False) -> bool:
        """Make the rows of the jobs that have rested, or waited. Returns whether more are due."""
        now = time.monotonic()
        self._resting = {job: until for job, until in self._resting.items() if until > now}
        self._waiting = {job: until for job, until in self._waiting.items() if until > now and busy}
        stale = sql.execute("SELECT uid, job FROM stale").fetchall()
        due = [job for job in stale if job not in self._resting and job not in self._waiting]
        query, jobs, count = "SELECT uid, job, count(*) FROM records", due[:_MOST_STALE_AT_ONCE], 0
        sizes = {(uid, job): size for uid, job, size in schema.where(sql, query, schema.among(jobs), "GROUP BY ALL")}
        for taken, job in enumerate(jobs, 1):
            if (count := count + sizes.get(job, 0)) >= _MOST_RECORDS_AT_ONCE:  # nodes are waiting
                jobs = jobs[:taken]
                break
        self._derive(sql, jobs, {key: Kept(data) for key, data in packed.of_jobs(sql, "records", jobs).items()}, jobs)
        return len(jobs) < len(due)

    def _derive(
        self, sql: Cursor, jobs: Collection[JobKey], records: dict[RecordKey, Kept], known: Collection[JobKey]
    ) -> set[JobKey]:
        """Returns those that now have their rows. A fault in one job must not keep any record out."""
        by_job: dict[JobKey, dict[RecordKey, Kept]] = defaultdict(dict)
        for key, kept in records.items():
            by_job[key.job][key] = kept
        rows = {}
        for job in jobs:
            self._waiting.pop(job, None)
            rest_s = len(by_job[job]) // _RECORDS_A_SECOND_OF_REST
            try:
                rows[job] = runs.rows_of(job, runs.runs_of(by_job[job]))
            except Exception as error:
                logging.error("job %s of uid %d is kept, but not listed: %s", job[1], job[0], describe_fault(error))
                rest_s = _REST_AFTER_FAULT_S
            if rest_s:
                self._resting[job] = time.monotonic() + rest_s
        runs.replace_rows(sql, rows, known)
        schema.where(sql, "DELETE FROM stale", schema.among(rows.keys() & known))
        return set(rows)


def _expecting_allocation(new: Sequence[Arrival], records: Iterable[RecordKey]) -> dict[JobKey, dict[str, object]]:
    """The jobs with a step of Slurm's that has just ended, and no allocation. Each has what `acct` finds it by."""
    joined = {key.job for key in records if journal.step_of(key.name).startswith(ALLOCATION)}
    found: dict[JobKey, dict[str, object]] = {}
    for key, _, record, _ in new:
        if key.job not in joined and is_slurms(record) and end_of(record) > time.time() - _FRESH_S:
            family = family_of(record.array_job or record.het_job or "")
            found[key.job] = {"family": family and int(family), "first_start_unix_s": start_of(record)}
    return found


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
