"""From the records of a job id to its runs, and to their rows in the derived tables."""

import itertools
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.errors import describe_fault
from jobacct.collector.core.identity import ALLOCATION, SLURMS_OWN_STEPS, is_scheduled
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.grouping import each_once, group_jobs
from jobacct.collector.history.jobs import Job, Stored
from jobacct.collector.history.journal import step_of
from jobacct.collector.history.places import Place
from jobacct.collector.hub import packed, schema
from jobacct.collector.hub.packed import RecordKey
from jobacct.collector.hub.schema import JobKey
from jobacct.collector.usage import duck
from jobacct.collector.usage.duck import Cursor
from jobacct.collector.usage.rows import job_row, node_rows, step_rows
from jobacct.collector.usage.tables import FlatRow

# Of one job id. All are kept, but a job with more is summed from this many, and counts as incomplete.
MOST_RECORDS_SUMMED = 30_000
_ROWS_AN_INSERT = 4096


class Kept(NamedTuple):
    data: bytes
    outline: StepRecord | None = None  # if it is at hand


class Sums(NamedTuple):
    """Of one job id."""

    rows: dict[str, list[str]]  # by table, as JSON
    records: int
    fault: str | None = None


def outline(record: StepRecord) -> StepRecord:
    """Drop what no row needs, and what makes a wide job large.

    One rank is enough to tell two runs of a step apart, but outside Slurm the tasks stand for the CPUs. Of the
    arguments, it only matters whether a step's nodes agree.
    """
    if is_scheduled(record):
        del record.tasks[1:]
    if arguments := record.command[1:]:
        record.command[1:] = [str(zlib.crc32(ascii(arguments).encode()))]
    record.memory.peak_processes = record.io.filesystems = None
    return record


def runs_of(records: Mapping[RecordKey, Kept]) -> list[Job]:
    """These are of one user's job id."""
    keys = sorted(records, key=lambda key: (key.unverified, not _is_of_whole_job(key.name), key.name))
    stored = []
    for key in keys[:MOST_RECORDS_SUMMED]:
        data, record = records[key]
        if not record:
            plain = packed.plain_record(data)
            record = StepRecord.from_dict(plain | {"tasks": (tasks := plain.get("tasks", []))[:1]})
            record = outline(record if is_scheduled(record) or len(tasks) < 2 else StepRecord.from_dict(plain))
        stored.append(Stored(record, Place(key.uid, 0, "", "", shared=True), key.name))
    runs = group_jobs(each_once(stored))
    if left_out := keys[MOST_RECORDS_SUMMED:]:
        for run in runs:
            if run.stored[0].record.unverified or not left_out[0].unverified:
                run.total.quality.complete = False
    return runs


def _is_of_whole_job(name: str) -> bool:
    return step_of(name).startswith((ALLOCATION, *SLURMS_OWN_STEPS))


def rows_of(key: JobKey, runs: list[Job]) -> dict[str, list[FlatRow]]:
    rows: dict[str, list[FlatRow]] = {table: [] for table in schema.DERIVED}
    for run in runs:
        starts = [start_of(part.record) for part in run.stored]
        row = job_row(run) | {"first_start_unix_s": min(starts), "changed_unix_s": time.time()}
        row["last_start_unix_s"] = max(*starts, end_of(run.total) - 1)  # a resized job's next run starts at its end
        rows["jobs"].append(row)
        rows["steps"] += step_rows(run)
        rows["nodes"] += node_rows(run, row)
    column, number = schema.number_of(key[1])
    for row in itertools.chain(*rows.values()):
        row[column] = number
    return rows


def sums_of(records: Mapping[RecordKey, Kept]) -> dict[JobKey, Sums]:
    """Given all the records of some jobs. A fault in one job must not keep any record out."""
    by_job: dict[JobKey, dict[RecordKey, Kept]] = defaultdict(dict)
    for key, kept in records.items():
        by_job[key.job][key] = kept
    sums = {}
    for job, its in by_job.items():
        try:
            rows = rows_of(job, runs_of(its))
            sums[job] = Sums({table: [*map(duck.row_text, rows[table])] for table in rows}, len(its))
        except Exception as error:
            sums[job] = Sums({}, len(its), describe_fault(error))
    return sums


def replace_rows(sql: Cursor, sums: Mapping[JobKey, Sums], known: Collection[JobKey]) -> None:
    """Only the jobs that are `known` can have rows already."""
    for table in schema.DERIVED:
        schema.where(sql, f"DELETE FROM {table}", schema.among(sums.keys() & known))
        new = [row for its in sums.values() for row in its.rows.get(table, ())]
        for first in range(0, len(new), _ROWS_AN_INSERT):
            duck.insert_texts(sql, table, schema.COLUMNS[table], new[first : first + _ROWS_AN_INSERT])
