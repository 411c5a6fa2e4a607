"""One user's SQLite database of finished steps.

It uses the rollback journal, not WAL: a user must be able to read what root wrote without any right to write beside
it, and a home folder may be on NFS.
"""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.history.journal import to_json

# MIGRATIONS[n] takes a database from version n (PRAGMA user_version) to n + 1. Append; never edit. Readers without
# the right to write cannot migrate, so a migration must leave the queries below working on older versions.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        "CREATE TABLE steps (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, job TEXT NOT NULL,"
        " state TEXT NOT NULL, start_unix_s REAL NOT NULL, end_unix_s REAL NOT NULL, record TEXT NOT NULL)",
        "CREATE INDEX steps_by_job ON steps (job)",
        "CREATE INDEX steps_by_end ON steps (end_unix_s)",
        # Part 0 is the series and the folds; the others are chunks of processes. All are zlib-compressed JSON.
        "CREATE TABLE parts (step INTEGER NOT NULL REFERENCES steps ON DELETE CASCADE, number INTEGER NOT NULL,"
        " data BLOB NOT NULL, PRIMARY KEY (step, number))",
    ),
]


class Selection(NamedTuple):
    """Steps of these jobs (None: of any) that ran at some time between `since` and `until`."""

    jobs: frozenset[str] | None = None
    since: float | None = None
    until: float | None = None


def is_damage(error: sqlite3.Error) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or str(error).startswith("no such ")


class Database:
    def __init__(self, path: str, *, writable: bool, wait_s: float) -> None:
        self._path = path
        quoted = "".join(f"%{byte:02x}" for byte in os.fsencode(path))
        uri = f"file:{quoted}?mode={'rw' if writable else 'ro'}"
        self._sql = sqlite3.connect(uri, timeout=wait_s, isolation_level=None, uri=True)
        self._sql.text_factory = lambda data: data.decode(errors="replace")
        try:
            self._sql.execute("PRAGMA trusted_schema = OFF")
            self._version = self._checked_version()
            if writable:
                self._sql.execute("PRAGMA foreign_keys = ON")
                if self._version < len(MIGRATIONS):
                    self._migrate()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._sql.close()

    def _number(self, statement: str) -> int:
        return int(self._sql.execute(statement).fetchone()[0] or 0)

    def _checked_version(self) -> int:
        version = self._number("PRAGMA user_version")
        if version > len(MIGRATIONS):
            raise UnavailableError(f"{self._path} was written by a newer jobacct; upgrade this one")
        return version

    def _migrate(self) -> None:
        self._sql.execute("PRAGMA auto_vacuum = FULL")  # takes effect only before the first table
        with self.transaction():
            for statements in MIGRATIONS[self._checked_version() :]:
                for statement in statements:
                    self._sql.execute(statement)
            self._sql.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        self._version = len(MIGRATIONS)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        # EXCLUSIVE: meet a reader's lock once, here, and not again at every page that spills from the cache.
        self._sql.execute("BEGIN EXCLUSIVE")
        with self._sql:
            yield

    def put(self, name: str, record: dict[str, Any], parts: Iterable[bytes]) -> None:
        """Store a final record. It replaces an earlier one of that name, unless that would trade an end for LOST."""
        known = self._sql.execute("SELECT id, state FROM steps WHERE name = ?", (name,)).fetchone()
        if known and record["state"] == "LOST" and known[1] != "LOST":
            return
        start, end = span(record)
        values = (record["state"], start, end, to_json(record).decode())
        if known:
            step = known[0]
            update = "UPDATE steps SET state = ?, start_unix_s = ?, end_unix_s = ?, record = ? WHERE id = ?"
            self._sql.execute(update, (*values, step))
        else:
            insert = "INSERT INTO steps (name, job, state, start_unix_s, end_unix_s, record) VALUES (?, ?, ?, ?, ?, ?)"
            step = self._sql.execute(insert, (name, name.partition(".")[0], *values)).lastrowid
        numbered = ((step, number, data) for number, data in enumerate(parts))
        self._sql.executemany("INSERT OR IGNORE INTO parts (step, number, data) VALUES (?, ?, ?)", numbered)

    def delete_lost(self, name: str) -> None:
        self._sql.execute("DELETE FROM steps WHERE name = ? AND state = 'LOST'", (name,))

    def prune(self, max_age_days: float, max_bytes: float) -> None:
        """Drop the oldest steps. The latest to end is kept whatever its size."""
        if max_age_days:
            self._sql.execute("DELETE FROM steps WHERE end_unix_s < ?", (time.time() - max_age_days * 86400,))
        oldest = (
            "DELETE FROM steps WHERE id = (SELECT id FROM steps ORDER BY end_unix_s, id LIMIT 1)"
            " AND id != (SELECT id FROM steps ORDER BY end_unix_s DESC, id DESC LIMIT 1)"
        )
        while max_bytes and self._used_bytes() > max_bytes and self._sql.execute(oldest).rowcount:
            pass

    def _used_bytes(self) -> int:
        pages = self._number("PRAGMA page_count") - self._number("PRAGMA freelist_count")
        return pages * self._number("PRAGMA page_size")

    def records(self, selection: Selection) -> list[tuple[str, str]]:
        """Names and records' JSON. All are fetched at once, so that a slow consumer holds no lock."""
        if not self._version:
            return []
        terms, values = ["1"], list[object]()
        # The + keeps the planner off the index of ends when there is a job to look up.
        end = "end_unix_s" if selection.jobs is None else "+end_unix_s"
        for term, value in ((f"{end} >= ?", selection.since), ("start_unix_s <= ?", selection.until)):
            if value is not None:
                terms.append(term)
                values.append(value)
        query = "SELECT name, record FROM steps WHERE " + " AND ".join(terms)
        if selection.jobs is None:
            return self._sql.execute(query, values).fetchall()
        return [row for job in selection.jobs for row in self._sql.execute(query + " AND job = ?", (*values, job))]

    def parts(self, name: str) -> list[bytes]:
        if not self._version:
            return []
        query = "SELECT data FROM parts WHERE step = (SELECT id FROM steps WHERE name = ?) ORDER BY number"
        return [data for (data,) in self._sql.execute(query, (name,))]

    def salvage(self, damaged_path: str) -> None:
        """Copy in every step that can still be read from a damaged database."""
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(damaged_path)) as old:
            old.execute("PRAGMA writable_schema = ON")  # makes SQLite put up with a file that was cut short
            with self.transaction():
                for step in _surviving_ids(old):
                    with contextlib.suppress(sqlite3.DatabaseError, ValueError, TypeError, KeyError):
                        name, text = old.execute("SELECT name, record FROM steps WHERE id = ?", (step,)).fetchone()
                        self.put(name, json.loads(text), ())
                        parts = old.execute("SELECT data FROM parts WHERE step = ? ORDER BY number", (step,))
                        self.put(name, json.loads(text), [data for (data,) in parts])


def _surviving_ids(old: sqlite3.Connection) -> list[int]:
    """A scan stops at the first bad page, so scan the table and each index, from both ends."""
    ids: set[int] = set()
    for column in ("id", "name", "job", "end_unix_s"):
        for order in ("ASC", "DESC"):
            with contextlib.suppress(sqlite3.Error):
                for (step,) in old.execute(f"SELECT id FROM steps ORDER BY {column} {order}"):
                    ids.add(step)
    return sorted(step for step in ids if isinstance(step, int))


def span(record: dict[str, Any]) -> tuple[float, float]:
    """When a step started, and when it ended or was last seen."""
    start = record.get("start_unix_s") or 0.0
    return start, record.get("end_unix_s") or start + (record.get("elapsed_s") or 0) + (record.get("suspended_s") or 0)
