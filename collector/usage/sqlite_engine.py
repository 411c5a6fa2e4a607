"""The flat tables in a temporary SQLite database, so that a lone machine needs neither a server nor DuckDB."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.history.jobs import Job
from jobacct.collector.usage.dialects import SQLITE, Engine
from jobacct.collector.usage.rows import job_row, node_rows
from jobacct.collector.usage.tables import TABLES, FlatRow

_OF_THE_DISK = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


class _NearestRank:
    def __init__(self) -> None:
        self._values: list[int] = []
        self._percent = 0

    def step(self, value: int | None, percent: int) -> None:
        self._percent = percent
        if value is not None:
            self._values.append(value)

    def finalize(self) -> int | None:
        return sorted(self._values)[(len(self._values) * self._percent - 1) // 100] if self._values else None


def flat_rows(jobs: Iterable[Job], with_nodes: bool) -> Iterator[tuple[str, FlatRow]]:
    for job in jobs:
        yield "jobs", (whole := job_row(job))
        if with_nodes or whole["stepwise"]:
            yield from (("nodes", row) for row in node_rows(job, whole))


@contextlib.contextmanager
def sqlite_engine(rows: Iterable[tuple[str, FlatRow]]) -> Iterator[Engine]:
    """Each row comes with its table's name. What outgrows a small cache goes to a temporary file that has no name."""
    inserts = {table: f"INSERT INTO {table} VALUES ({', '.join('?' * len(TABLES[table]))})" for table in TABLES}
    try:
        with contextlib.closing(sqlite3.connect("")) as sql:
            sql.create_aggregate("nearest_rank", 2, _NearestRank)  # type: ignore[arg-type]
            for table, columns in TABLES.items():
                sql.execute(f"CREATE TABLE {table} ({', '.join(map(' '.join, columns.items()))})")
            for table, row in rows:
                sql.execute(inserts[table], [_storable(row.get(column)) for column in TABLES[table]])
            sql.execute("CREATE INDEX nodes_by_run ON nodes (run_id)")
            yield Engine(SQLITE, lambda text, values: sql.execute(text, values).fetchall())
    except sqlite3.OperationalError as error:
        fix = f"usage needs SQLite 3.26 or later with its JSON functions, and this Python has {sqlite3.sqlite_version}"
        if error.sqlite_errorcode & 0xFF in _OF_THE_DISK:
            fix = "point TMPDIR at a folder with room, or shorten the window"
        raise UnavailableError(f"the jobs cannot be summed in a temporary database ({error})", fix) from error


def _storable(value: object) -> object:
    """A record allows numbers that a column does not."""
    return float(value) if isinstance(value, int) and abs(value) >= 1 << 63 else value
