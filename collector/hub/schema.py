"""The hub's tables. They have no index: ids rise with time, so DuckDB passes over the row groups that cannot match.

An index would have to fit in memory, and would keep DuckDB from reusing the room of deleted rows.
"""

import json
import zlib
from collections.abc import Collection
from typing import Any

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.usage import duck
from jobacct.collector.usage.duck import Cursor
from jobacct.collector.usage.tables import TABLES

# Raise it with any change but a new column, and migrate in `prepare`.
VERSION = 1

JobKey = tuple[int, str]  # a uid and a job id

_KEY = {"uid": "BIGINT", "job": "VARCHAR", "number": "BIGINT"}
# zlib-compressed JSON, cut into pieces, since DuckDB holds the values of 2,048 rows at a time, however long they are.
_PACKED = _KEY | {"unverified": "BOOLEAN", "name": "VARCHAR", "start_unix_s": "DOUBLE", "end_unix_s": "DOUBLE"}
_PACKED |= {"piece": "INTEGER", "data": "BLOB"}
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
    "stale": _KEY,  # jobs whose derived rows are yet to be made
    "folded": _KEY | {"unverified": "BOOLEAN"} | _STARTS,  # runs that are in `months`, and must not be counted again
    "forgotten": {"uid": "BIGINT", "until_unix_s": "DOUBLE"},  # users whose earlier records are not to come back
    "facts": {"name": "VARCHAR", "value": "VARCHAR"},
}
_FIRST_UNNUMBERED = 1 << 40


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


def number_of(job: str) -> int:
    """What a job is looked up by. Several ids may share one."""
    is_number = job.isascii() and job.isdigit() and len(job) < 13
    return int(job) if is_number else _FIRST_UNNUMBERED + zlib.crc32(job.encode(errors="backslashreplace"))


def key_row(key: JobKey) -> dict[str, object]:
    return {"uid": key[0], "job": key[1], "number": number_of(key[1])}


def numbered(column: str, numbers: Collection[int]) -> str:
    """A condition of this one form is what DuckDB checks before it reads any other column."""
    return f"{column} IN ({', '.join(map(str, sorted(set(map(int, numbers))))) or 'NULL'})"


def among(keys: Collection[JobKey]) -> tuple[str, list[object]]:
    """The condition that a row is of one of these jobs, and its parameters."""
    exactly = """concat(uid, ' ', job) IN (SELECT unnest(from_json(?, '["VARCHAR"]')))"""
    listed = json.dumps([f"{uid} {job}" for uid, job in keys])
    return f"{numbered('number', [number_of(job) for _, job in keys])} AND {exactly}", [listed]
