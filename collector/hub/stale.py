"""When a job's rows are made anew: with its records if that is cheap, and else soon afterwards, by the summer."""

import logging
import time
from collections.abc import Collection, Mapping

from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.identity import family_of
from jobacct.collector.core.nesting import is_slurms
from jobacct.collector.core.record import StepRecord
from jobacct.collector.hub import packed, runs, schema
from jobacct.collector.hub.packed import RecordKey
from jobacct.collector.hub.runs import Kept, Sums
from jobacct.collector.hub.schema import JobKey
from jobacct.collector.hub.summer import Summer
from jobacct.collector.usage import duck
from jobacct.collector.usage.duck import Cursor

# A job's rows are made anew no sooner than this after the last time, so a wide job costs a small share of the hub.
_RECORDS_A_SECOND_OF_REST = 100
_REST_AFTER_FAULT_S, _REST_AFTER_KILL_S = 3600, 60
_MOST_RECORDS_AT_ONCE = 2500
# A Slurm job's allocation follows its steps within a minute or so. A busy hub waits for it, and sums the job once.
_FRESH_S, _LONGEST_WAIT_S = 600, 120


class StaleJobs:
    """Each call is a part of the caller's transaction. For one thread."""

    def __init__(self) -> None:
        self._resting: dict[JobKey, float] = {}  # until when
        self._waiting: dict[JobKey, float] = {}  # for their allocations, and until when
        self._summer = Summer()
        self._given: dict[JobKey, int] = {}  # the summer's jobs, each with its mark at that time

    def close(self) -> None:
        self._summer.close()

    def rested(self, jobs: Collection[JobKey]) -> set[JobKey]:
        now = time.monotonic()
        return {job for job in jobs if self._resting.get(job, 0) <= now}

    def sum_now(self, sql: Cursor, records: Mapping[RecordKey, Kept], known: Collection[JobKey]) -> set[JobKey]:
        """Given all the records of some jobs. Returns those that now have their rows."""
        done = self._put(sql, runs.sums_of(records), known)
        schema.where(sql, "DELETE FROM stale", schema.among(done & set(known)))
        return done

    def put_off(self, sql: Cursor, new: Collection[tuple[JobKey, StepRecord]], busy: bool) -> None:
        """A busy hub's job may have no rows at all yet, so it gets what `acct` finds it by."""
        rows, mark = {}, time.time_ns()
        for job, record in sorted(new, key=lambda one: bool(one[1].allocation)):
            rows[job] = schema.key_row(job) | {"mark": mark}
            if busy:
                family = family_of(record.array_job or record.het_job or "")
                rows[job] |= {"family": family and int(family), "first_start_unix_s": start_of(record)}
            if record.allocation:
                self._waiting.pop(job, None)
            elif busy and is_slurms(record) and end_of(record) > time.time() - _FRESH_S:
                self._waiting.setdefault(job, time.monotonic() + _LONGEST_WAIT_S)
        schema.where(sql, "DELETE FROM stale", schema.among(rows))
        duck.insert(sql, "stale", schema.COLUMNS["stale"], list(rows.values()))

    def catch_up(self, sql: Cursor, busy: bool = False) -> bool:
        """Take the summer's rows, and give it the jobs that have rested, or waited. Returns whether it has any."""
        if self._given:
            self._collect(sql)
        if self._given:
            return True
        now = time.monotonic()
        self._resting = {job: until for job, until in self._resting.items() if until > now}
        self._waiting = {job: until for job, until in self._waiting.items() if until > now and busy}
        held_back = self._resting.keys() | self._waiting.keys()
        stale = sql.execute(f"SELECT uid, job, mark FROM stale LIMIT {len(held_back) + _MOST_RECORDS_AT_ONCE}")
        due = {(uid, job): mark for uid, job, mark in stale.fetchall() if (uid, job) not in held_back}
        query, jobs, count = "SELECT uid, job, count(*) FROM records", {}, 0
        sizes = {(uid, job): size for uid, job, size in schema.where(sql, query, schema.among(due), "GROUP BY ALL")}
        for job, mark in due.items():
            jobs[job] = mark
            if (count := count + sizes.get(job, 1)) >= _MOST_RECORDS_AT_ONCE:
                break
        if jobs:
            self._summer.give(packed.of_jobs(sql, "records", jobs))
            self._given = jobs
        return bool(jobs)

    def _collect(self, sql: Cursor) -> None:
        """A job that is no longer stale was summed or forgotten meanwhile. One with another mark stays stale."""
        given, self._given = self._given, {}
        try:
            sums = self._summer.take()
        except UnavailableError as error:
            logging.error("%d jobs are not yet listed, since %s", len(given), error.cause)
            self._resting |= dict.fromkeys(given, time.monotonic() + _REST_AFTER_KILL_S)
            return
        if sums is None:
            self._given = given
            return
        found = schema.where(sql, "SELECT uid, job, mark FROM stale", schema.among(given))
        marks = {(uid, job): mark for uid, job, mark in found}
        done = self._put(sql, {job: sums.get(job, Sums({}, 0)) for job in marks}, marks)
        schema.where(sql, "DELETE FROM stale", schema.among([job for job in done if marks[job] == given[job]]))

    def _put(self, sql: Cursor, sums: Mapping[JobKey, Sums], known: Collection[JobKey]) -> set[JobKey]:
        for job, (_, count, fault) in sums.items():
            if fault:
                logging.error("job %s of uid %d is kept, but not listed: %s", job[1], job[0], fault)
            if rest_s := _REST_AFTER_FAULT_S if fault else count // _RECORDS_A_SECOND_OF_REST:
                self._resting[job] = time.monotonic() + rest_s
        sound = {job: its for job, its in sums.items() if not its.fault}
        runs.replace_rows(sql, sound, known)
        return set(sound)
