"""The flat tables of a DuckDB as Parquet, one month at a time, which keeps memory and scratch space small."""

import calendar
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Generator

from jobacct.collector.usage.duck import Cursor, quoted
from jobacct.collector.usage.export_stream import MonthFile, chunks_of
from jobacct.collector.usage.scope import ReaderScope
from jobacct.collector.usage.tables import TABLES

_FIRST_MONTH, _LAST_MONTH = (1970, 1), (9999, 12)
_LAST_SECOND = calendar.timegm((*_LAST_MONTH, 31, 23, 59, 59))
_FORMAT = "FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE 32768"


def month_files(
    sql: Cursor, scope: ReaderScope, folder: str, before: Callable[[str, int], None] = lambda table, rows: None
) -> Generator[MonthFile, None, None]:
    """Each file lies in `folder` while it is read. `before` is told of each, and may raise.

    A table without rows has one empty file, from which readers learn its columns.
    """
    path = os.path.join(folder, "month.parquet")
    for table, columns in TABLES.items():
        allowed, parameters = _allowed(table, scope)
        for month, rows in sorted(_rows_by_month(sql, table, scope).items()) or [(_FIRST_MONTH, 0)]:
            before(table, rows)
            query = f"SELECT {', '.join(columns)} FROM {table} WHERE {_within(table, month)} AND {allowed}"
            try:
                sql.execute(f"COPY ({query}) TO {quoted(path)} ({_FORMAT})", parameters)
                with open(path, "rb") as file:
                    size = os.fstat(file.fileno()).st_size
                    yield MonthFile(table, "{}-{:02}".format(*month), rows, size, chunks_of(file, size))
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)


def _allowed(table: str, scope: ReaderScope) -> tuple[str, list[object]]:
    """Steps and nodes go with their job, since a step's own record may name another account, or none."""
    if scope.everyone or table in ("jobs", "months"):
        return scope.condition(table)
    condition, parameters = scope.condition("jobs")
    return f"(uid, run_id) IN (SELECT uid, run_id FROM jobs WHERE {condition})", parameters


def _moment(table: str) -> str:
    """A row of `months` ends with the first instant of the next month."""
    return "(start_unix_s + end_unix_s) / 2" if table == "months" else "end_unix_s"


def _rows_by_month(sql: Cursor, table: str, scope: ReaderScope) -> Counter[tuple[int, int]]:
    allowed, parameters = _allowed(table, scope)
    day = f"CAST(floor(least(greatest({_moment(table)}, 0), {_LAST_SECOND})) AS BIGINT) // 86400"
    months = Counter[tuple[int, int]]()
    query = f"SELECT {day}, count(*) FROM {table} WHERE {allowed} GROUP BY 1"
    for number, rows in sql.execute(query, parameters).fetchall():
        months[time.gmtime(number * 86400)[:2]] += rows
    return months


def _within(table: str, month: tuple[int, int]) -> str:
    """The first and the last month take the rows that no other would."""
    moment, (year, number) = _moment(table), month
    start = calendar.timegm((year, number, 1, 0, 0, 0))
    end = start + calendar.monthrange(year, number)[1] * 86400
    if month == _FIRST_MONTH:
        return f"coalesce({moment}, 0) < {end}"
    return f"{moment} >= {start}" + f" AND {moment} < {end}" * (month != _LAST_MONTH)
