"""Copies of the whole database: a backup, its restoring, and the copy that leaves a forgotten user's bytes behind."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from typing import IO

import duckdb

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.history.hub_protocol import Parcel
from jobacct.collector.hub import packed, schema
from jobacct.collector.hub.keeping import Arrival, Keeper
from jobacct.collector.hub.packed import RecordKey
from jobacct.collector.hub.store import HubStore, attach, first_line
from jobacct.collector.usage.duck import Cursor

_BYTES_AT_ONCE, _RECORDS_AT_ONCE = 32 << 20, 1000


def back_up(store: HubStore) -> IO[bytes]:
    """Records keep coming meanwhile."""
    with store.scratch() as folder:
        _copy(store, path := os.path.join(folder, "backup.duckdb"))
        return open(path, "rb")


def forget(store: HubStore, uid: int) -> int:
    """Returns how many records went."""
    with store.paused():
        with store.writing() as sql:
            [(count,)] = sql.execute("SELECT count(*) FROM records WHERE uid = ? AND piece = 0", [uid]).fetchall()
            _forget(sql, uid, time.time())
        try:
            erase_deleted(store)
        except UnavailableError as error:
            raise UnavailableError(f"the records are removed, but not yet erased: {error.cause}", error.fix) from error
    return int(count)


def _forget(sql: Cursor, uid: int, until_unix_s: float) -> None:
    for table in (table for table, columns in schema.COLUMNS.items() if "uid" in columns):
        sql.execute(f"DELETE FROM {table} WHERE uid = ?", [uid])
    sql.execute("INSERT INTO forgotten VALUES (?, ?)", [uid, until_unix_s])
    schema.set_fact(sql, "to_erase", True)


def erase_deleted(store: HubStore) -> None:
    """If that is due. DuckDB leaves deleted rows in its file, so the file is replaced by a copy."""
    with store.paused():
        with store.reading() as sql:
            if not schema.fact(sql, "to_erase"):
                return
        with store.scratch() as folder:
            _copy(store, path := os.path.join(folder, "erased.duckdb"))
            store.replace(path)


def _copy(store: HubStore, path: str) -> None:
    store.check_room(os.path.getsize(store.path))
    with store.cursor() as sql, _attached(sql, path, "copy"):
        sql.begin()
        sql.execute("COPY FROM DATABASE hub TO copy")
        sql.execute("DELETE FROM copy.facts WHERE name = 'to_erase'")
        sql.commit()


@contextlib.contextmanager
def _attached(sql: Cursor, path: str, name: str) -> Iterator[None]:
    """Afterwards the file is whole by itself."""
    name_in_use = f'"{name}"'
    attach(sql, path, name_in_use)
    try:
        yield
        sql.execute(f"CHECKPOINT {name_in_use}")
    finally:
        with contextlib.suppress(duckdb.TransactionException):
            sql.rollback()
        sql.execute(f"USE hub; DETACH {name_in_use}")


def restore(store: HubStore, path: str) -> dict[str, int]:
    """The backup, with every record that the hub has and it lacks: the nodes were told that those are safe."""
    with store.paused():
        with store.cursor() as sql, contextlib.ExitStack() as stack:
            try:
                stack.enter_context(_attached(sql, path, "restored"))
                _check(sql)
            except duckdb.Error as error:
                said = first_line(error).replace(path, "it")
                raise InputError(f"the file is damaged, or is no backup ({said})", "restore another") from error
            except UnavailableError as error:
                raise InputError(error.cause, error.fix) from error
            if sql.execute("FROM hub.folded EXCEPT FROM restored.folded LIMIT 1").fetchall():
                cause = "the hub has turned jobs into monthly totals since this backup, and they would count twice"
                raise InputError(cause, "restore a later one, or start the hub with an empty hub_dir")
            for uid, until in sql.execute("FROM hub.forgotten EXCEPT FROM restored.forgotten").fetchall():
                _forget(sql, uid, until)
            carried = _carry_over(sql)
            [(jobs,)] = sql.execute("SELECT count(*) FROM jobs").fetchall()
        store.replace(path)
        erase_deleted(store)
    return {"jobs": jobs, "carried": carried}


def _check(sql: Cursor) -> None:
    """Reading every value checks every block's checksum."""
    sql.execute("USE restored")
    if not sql.execute("SHOW TABLES").fetchall():
        raise UnavailableError("the file is empty", "restore another")
    schema.prepare(sql, "the file")
    for table in schema.COLUMNS:
        sql.execute(f"SELECT bit_xor(hash(COLUMNS(*))) FROM {table}").fetchall()


def _carry_over(sql: Cursor) -> int:
    """Into the database in use."""
    pieces = "SELECT number, uid, unverified, name, piece, hash(data), octet_length(data) AS size FROM"
    lacking = " UNION ALL ".join(f"({pieces} hub.{it} EXCEPT {pieces} restored.{it})" for it in ("records", "details"))
    query = f"SELECT uid, unverified, name, sum(size) FROM ({lacking}) GROUP BY number, uid, unverified, name"
    found, keeper = sql.execute(f"{query} ORDER BY number").fetchall(), Keeper()
    shares = itertools.accumulate(max(size / _BYTES_AT_ONCE, 1 / _RECORDS_AT_ONCE) for *_, size in found)
    for _, batch in itertools.groupby(zip(shares, found, strict=True), lambda one: int(one[0])):
        keys = [RecordKey(*row[:3]) for _, row in batch]
        sql.execute("USE hub")
        records, details = packed.named(sql, "records", keys), packed.named(sql, "details", keys)
        sql.execute("USE restored")
        sql.begin()
        keeper.keep(sql, [Arrival.of(Parcel(data, details.get(key))) for key, data in records.items()])
        sql.commit()
    return len(found)
