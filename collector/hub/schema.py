"""The hub's tables. They have no index: ids rise with time, so DuckDB passes over the row groups that cannot match.

An index would have to fit in memory, and would keep DuckDB from reusing the room of deleted rows.
"""

import json
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.usage import duck
from jobacct.collector.usage.duck import Cursor
from jobacct.collector.usage.tables import TABLES

# Raise it with any change but a new column, and migrate in `prepare`.
VERSION = 1

JobKey = tuple[int, str]  # a uid and a job id
Conditions = Iterable[tuple[str, list[object]]]  # each with its parameters

# A job is looked up by one of the last two, and the other is null. In one column, the two kinds of id would stretch
# every row group's range over all ids.
_KEY = {"uid": "BIGINT", "job": "VARCHAR", "number": "BIGINT", "word_number": "BIGINT"}
# zlib-compressed JSON, cut into pieces, since DuckDB holds the values of 2,048 rows at a time, however long they are.
_PACKED = _KEY | {"unverified": "BOOLEAN", "name": "VARCHAR", "start_unix_s": "DOUBLE", "end_unix_s": "DOUBLE"}
_PACKED |= {"came_unix_s": "DOUBLE", "piece": "INTEGER", "data": "BLOB"}
# The records of a run are those of its id that started in this time.
_STARTS = {"first_start_unix_s": "DOUBLE", "last_start_unix_s": "DOUBLE"}

DERIVED = ("jobs", "steps", "nodes")  # made from `records`, anew whenever one of a job's changes
COLUMNS: dict[str, dict[str, str]] = {
    "records": _PACKED,
    "details": _PACKED,
    "jobs": {**TABLES["jobs"], **_KEY, **_STARTS, "changed_unix_s": "DOUBLE"},
    "steps": {**TABLES["steps"], **_KEY},
    "nodes": {**TABLES["nodes"], **_KEY},
    "months": {**TABLES["months"]},
    # Jobs whose derived rows are yet to be made. The mark changes with their records. The rest is for `acct`.
    "stale": _KEY | {"mark": "BIGINT", "family": "BIGINT", "first_start_unix_s": "DOUBLE"},
    "folded": _KEY | {"unverified": "BOOLEAN"} | _STARTS,  # runs that are in `months`, and must not be counted again
    "forgotten": {"uid": "BIGINT", "until_unix_s": "DOUBLE"},  # users whose earlier records are not to come back
    "facts": {"name": "VARCHAR", "value": "VARCHAR"},
}


def prepare(sql: Cursor, what: str) -> None:
    """Make or complete the tables of the database in use, which `what` names in an error."""
    if tables := {name for (name,) in sql.execute("SHOW TABLES").fetchall()}:
        if not isinstance(version := fact(sql, "version") if "facts" in tables else None, int):
            raise UnavailableError(f"{what} is not a hub's database", "name another")
        if version > VERSION:
            raise UnavailableError(f"{what} was written by a newer jobacct", "upgrade this one")
    sql.begin()
    for table, columns in COLUMNS.items():
        duck.create(sql, table, columns)
    if not tables:
        set_fact(sql, "version", VERSION)
    sql.commit()


def fact(sql: Cursor, name: str) -> Any:
    row = sql.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
    return row and json.loads(row[0])


def set_fact(sql: Cursor, name: str, value: object) -> None:
    sql.execute("DELETE FROM facts WHERE name = ?", [name])
    sql.execute("INSERT INTO facts VALUES (?, ?)", [name, json.dumps(value)])


def number_of(job: str) -> tuple[str, int]:
    """The column that a job is looked up by, and its value. Several ids may share one."""
    if job.isascii() and job.isdigit() and len(job) < 13:
        return "number", int(job)
    if re.fullmatch("[0-9a-z]{10}", job):  # those that `jobacct run` makes rise with time too
        return "word_number", int(job, 36)
    return "word_number", zlib.crc32(job.encode(errors="backslashreplace"))


def key_row(key: JobKey) -> dict[str, object]:
    column, number = number_of(key[1])
    return {"uid": key[0], "job": key[1], column: number}


def numbered(column: str, numbers: Collection[int]) -> str:
    """A condition of this one form is what DuckDB checks before it reads any other column."""
    return f"{column} IN ({', '.join(map(str, sorted(set(map(int, numbers))))) or 'NULL'})"


def ways_to(jobs: Iterable[str]) -> list[str]:
    """A row of these ids meets one of the conditions. Each needs its own statement: for an OR, DuckDB reads all."""
    numbers = defaultdict(list)
    for column, number in map(number_of, jobs):
        numbers[column].append(number)
    return [numbered(column, its) for column, its in numbers.items()]


def matching(jobs: Iterable[str], columns: str, keys: Iterable[str]) -> Conditions:
    """For each way to the jobs, the condition that the columns, joined by spaces, are a key; and its parameters."""
    exactly = f"""concat_ws(' ', {columns}) IN (SELECT unnest(from_json(t, '["VARCHAR"]')) FROM (SELECT ? AS t))"""
    listed = json.dumps(list(keys))
    return ((f"{way} AND {exactly}", [listed]) for way in ways_to(jobs))


def among(keys: Collection[JobKey]) -> Conditions:
    return matching((job for _, job in keys), "uid, job", (f"{uid} {job}" for uid, job in keys))


def where(sql: Cursor, statement: str, conditions: Conditions, rest: str = "") -> list[Any]:
    """Run a statement under each of the conditions. Returns all their rows."""
    runs = (sql.execute(f"{statement} WHERE {condition} {rest}", values) for condition, values in conditions)
    return [row for run in runs for row in run.fetchall()]
