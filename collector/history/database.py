"""One user's SQLite database of finished steps.

It uses the rollback journal, not WAL: a user must be able to read what root wrote without any right to write beside
it, and a home folder may be on NFS.
"""

import contextlib
import itertools
import json
import os
import sqlite3
import time
from collections.abc import Collection, Generator, Iterator
from typing import Any, NamedTuple, Self

from jobacct.collector.core.ending import end_of, start_of, supersedes
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.identity import family_of
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.journal import DAY_S, Policy, job_of, to_json
from jobacct.collector.history.outbox import Unsent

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
# The record's array_job or het_job. Without a trusted schema, an older SQLite allows no JSON function in an index.
_IN_FAMILY = """instr(record, '_job":"')"""
_FAMILY = f"CAST(substr(record, {_IN_FAMILY} + 7, 10) AS INTEGER)"
# These are no migration, since a jobacct that does not know of an index can still read and write the database.
_FAMILY_INDEX = f"CREATE INDEX IF NOT EXISTS steps_by_family ON steps ({_FAMILY}) WHERE {_IN_FAMILY}"
_UNVERIFIED = """instr(record, '"unverified":true')"""
_UNVERIFIED_INDEX = f"CREATE INDEX IF NOT EXISTS steps_unverified ON steps (end_unix_s) WHERE {_UNVERIFIED}"


class Selection(NamedTuple):
    """Jobs with these ids (None: any) of which a step ran at some time between `since` and `until`.

    The rest lets a query pass over a job before its records are built: one of its steps must be in one of `states`,
    and for each set of `words`, one of those must be in the JSON of one of its steps.
    """

    jobs: frozenset[str] | None = None
    since: float | None = None
    until: float | None = None
    states: Collection[str] | None = None
    words: tuple[Collection[str], ...] = ()
    families: frozenset[str] = frozenset()  # arrays and heterogeneous jobs whose members `jobs` may name

    def with_members(self) -> "Selection":
        """One in which `jobs` are sacct's ids: 7_2 and 7+1 name members, and 7 names all of them too."""
        return self._replace(families=frozenset(filter(None, map(family_of, self.jobs or ()))))

    def has_words(self, texts: Collection[str]) -> bool:
        states = [] if self.states is None else [[f'"{state}"' for state in self.states]]
        return all(any(word in text for word in words for text in texts) for words in (*self.words, *states))


class Version(NamedTuple):
    """One record of a step, with its packed details."""

    record: StepRecord
    head: bytes | None  # the series and the folds
    chunks: list[bytes]  # of processes


def parse_record(text: str) -> StepRecord:
    try:
        plain = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError("it is damaged") from error
    return StepRecord.from_dict(plain)


class _SchemaError(sqlite3.DatabaseError):
    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def is_damage(error: Exception) -> bool:
    return _code(error) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def is_busy(error: Exception) -> bool:
    return isinstance(error, BlockingIOError) or _code(error) & 0xFF == sqlite3.SQLITE_BUSY


def is_mid_write(error: sqlite3.Error) -> bool:
    """A writer died in a transaction, or is in one on a node whose locks we cannot see."""
    return _code(error) == sqlite3.SQLITE_READONLY_ROLLBACK


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _connect(path: str, options: str, wait_s: float = 0, vfs: str = "unix") -> tuple[sqlite3.Connection, int]:
    """With its schema's version, and without SQLite's locks where the file system has none."""
    quoted = "".join(f"%{byte:02x}" for byte in os.fsencode(path))
    sql = sqlite3.connect(f"file:{quoted}?{options}&vfs={vfs}", timeout=wait_s, isolation_level=None, uri=True)
    sql.text_factory = lambda data: data.decode(errors="replace")
    try:
        sql.executescript("PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON")
        return sql, sql.execute("PRAGMA user_version").fetchone()[0]
    except sqlite3.Error as error:
        sql.close()
        if _code(error) not in (sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK):
            raise
    return _connect(path, options, wait_s, "unix-none")


def ask_index(path: str, query: str) -> list[Any] | None:
    """Of a damaged database. None if the index is damaged too."""
    with contextlib.suppress(sqlite3.Error, ValueError), contextlib.closing(_connect(path, "immutable=1")[0]) as sql:
        return sql.execute(query).fetchall()
    return None


class Database:
    """Open it `writable` only under its folder's lock, since SQLite's own may be local to each node, or missing."""

    def __init__(self, path: str, *, writable: bool, wait_s: float = 0, new: bool = False) -> None:
        self._sql, version = _connect(path, "mode=rw" if writable else "mode=ro", wait_s)
        try:
            if version > len(MIGRATIONS):
                raise UnavailableError(f"{path} was written by a newer jobacct", "upgrade this one")
            if not new:
                self._check_schema()
            if writable:
                self._sql.execute("PRAGMA foreign_keys = ON")
                self._sql.execute("PRAGMA synchronous = EXTRA")  # the journal's copy goes once this has committed
                if version < len(MIGRATIONS):
                    self._migrate(version)
                self._sql.execute(_FAMILY_INDEX)
                self._sql.execute(_UNVERIFIED_INDEX)
        except BaseException:
            self.close()
            raise

    @classmethod
    def create(cls, path: str, mode: int) -> Self:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
        return cls(path, writable=True, new=True)

    def close(self) -> None:
        self._sql.close()

    def _number(self, statement: str) -> int:
        return int(self._sql.execute(statement).fetchone()[0] or 0)

    def _check_schema(self) -> None:
        """An emptied file has no tables, and must not pass for a new one."""
        columns = "id, name, job, state, start_unix_s, end_unix_s, record, step, number, data"
        try:
            self._sql.execute(f"SELECT {columns} FROM steps JOIN parts ON step = id WHERE id = 0")
        except (UnicodeDecodeError, sqlite3.OperationalError) as error:  # the first: SQLite's message quotes the damage
            if _code(error) not in (0, sqlite3.SQLITE_ERROR):
                raise
            raise _SchemaError("its tables are damaged") from error

    def _migrate(self, version: int) -> None:
        self._sql.execute("PRAGMA auto_vacuum = FULL")  # takes effect only before the first table
        with self.transaction():
            for statements in MIGRATIONS[version:]:
                for statement in statements:
                    self._sql.execute(statement)
            self._sql.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        # EXCLUSIVE: meet a reader's lock once, here, and not again at every page that spills from the cache.
        self._sql.execute("BEGIN EXCLUSIVE")
        with self._sql:
            yield

    def revision(self) -> int:
        """Changes when another connection has written."""
        return self._number("PRAGMA data_version")

    def put(self, name: str, version: Version) -> None:
        """The record that stands is kept with its series, and so are the processes that any collector saw."""
        record, old = version.record, None
        with contextlib.suppress(InputError):
            old = self.find(name)
        if not old or supersedes(record, old.record):
            values = (record.state, start_of(record), end_of(record), to_json(record.to_dict()).decode(), name)
            update = "UPDATE steps SET state = ?, start_unix_s = ?, end_unix_s = ?, record = ? WHERE name = ?"
            insert = "INSERT INTO steps (state, start_unix_s, end_unix_s, record, name, job) VALUES (?, ?, ?, ?, ?, ?)"
            if not self._sql.execute(update, values).rowcount:
                self._sql.execute(insert, (*values, job_of(name)))
            if version.head:
                self.put_part(name, 0, version.head)
        known = self._parts(name)
        number, chunks = max(known, default=0), set(known.values())
        for offset, chunk in enumerate((chunk for chunk in version.chunks if chunk not in chunks), 1):
            self.put_part(name, number + offset, chunk)

    def put_part(self, name: str, number: int, data: bytes) -> None:
        self._sql.execute(
            "INSERT OR REPLACE INTO parts SELECT id, ?, ? FROM steps WHERE name = ?", (number, data, name)
        )

    def prune(self, policy: Policy, unsent: Unsent) -> float | None:
        """Drop the oldest steps, but not the `unsent`. If some went for want of room, when the last of them ended."""
        if policy.max_age_days:
            oldest = time.time() - policy.max_age_days * DAY_S
            rows = self._sql.execute("SELECT name FROM steps WHERE end_unix_s < ?", (oldest,)).fetchall()
            self._sql.executemany("DELETE FROM steps WHERE name = ?", (row for row in rows if row[0] not in unsent))
        dropped_until = None
        with contextlib.closing(self._next_to_drop(unsent)) as steps:
            while 0 < policy.max_bytes < self._used_bytes() and (row := next(steps, None)):
                dropped_until = max(row[1], dropped_until or 0)
                self._sql.execute("DELETE FROM steps WHERE name = ?", (row[0],))
                unsent.give_up(row[0])
        return dropped_until

    def _next_to_drop(self, unsent: Unsent) -> Generator[tuple[str, float], None, None]:
        """Never the latest to end. A user's own runs go first, sent or not, or a flood would push Slurm's steps out."""
        oldest = "SELECT name, end_unix_s FROM steps {} ORDER BY end_unix_s, id"
        for among in (f"WHERE {_UNVERIFIED}", ""):
            with contextlib.closing(self._sql.execute(oldest.format(among))) as rows:
                yield from (row for row, _ in itertools.pairwise(rows) if among or row[0] not in unsent)

    def _used_bytes(self) -> int:
        pages = self._number("PRAGMA page_count") - self._number("PRAGMA freelist_count")
        return pages * self._number("PRAGMA page_size")

    def jobs(self, selection: Selection, also: Collection[str]) -> list[tuple[str, float, int]]:
        """The id, first start and number of steps of each job that may be selected, or is one of `also`."""
        chosen, values = "SELECT value FROM json_each(?)", list[object]([json.dumps([*also, *(selection.jobs or ())])])
        if selection.jobs is None:
            chosen += " UNION ALL SELECT job FROM steps WHERE end_unix_s >= ? AND start_unix_s <= ?"
            values += selection.since or 0, float("inf") if selection.until is None else selection.until
        query = f"SELECT job, min(start_unix_s), count(*) FROM steps WHERE job IN ({chosen}) GROUP BY job"
        if selection.states is not None:
            query += " HAVING max(state IN (SELECT value FROM json_each(?)))"
            values.append(json.dumps(list(selection.states)))
        return self._sql.execute(query, values).fetchall()

    def members(self, families: Collection[str]) -> list[str]:
        """The raw ids of these arrays' and heterogeneous jobs' members."""
        query = f"SELECT job FROM steps WHERE {_IN_FAMILY} AND {_FAMILY} IN (SELECT value FROM json_each(?))"
        return [job for (job,) in self._sql.execute(query, (json.dumps(list(map(int, families))),))]

    def rows(self, jobs: Collection[str]) -> list[tuple[str, str]]:
        """The name and JSON of these jobs' steps. All are fetched at once, so that a slow consumer holds no lock."""
        query = "SELECT name, record FROM steps WHERE job IN (SELECT value FROM json_each(?))"
        return self._sql.execute(query, (json.dumps(list(jobs)),)).fetchall()

    def names(self) -> list[str]:
        return [name for (name,) in self._sql.execute("SELECT name FROM steps")]

    def find(self, name: str) -> Version | None:
        """Raises InputError if the record is damaged."""
        if not (row := self._sql.execute("SELECT record FROM steps WHERE name = ?", (name,)).fetchone()):
            return None
        parts = self._parts(name)
        return Version(parse_record(row[0]), parts.pop(0, None), list(parts.values()))

    def _parts(self, name: str) -> dict[int, bytes]:
        query = "SELECT number, data FROM parts WHERE step = (SELECT id FROM steps WHERE name = ?) ORDER BY number"
        return dict(self._sql.execute(query, (name,)))
