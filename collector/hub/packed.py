"""The tables `records` and `details`, which hold what the nodes sent, byte for byte."""

import json
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.hub_protocol import LARGEST_RECORD, to_text
from jobacct.collector.history.journal import job_of
from jobacct.collector.hub import schema
from jobacct.collector.hub.schema import JobKey
from jobacct.collector.usage import duck
from jobacct.collector.usage.duck import Cursor

Table = Literal["records", "details"]

_PIECE_BYTES = 4000  # a longer value gets a block of its own
_PIECES_AN_INSERT = 2048


class RecordKey(NamedTuple):
    """A record on its owner's word never takes the place of one of root's."""

    uid: int
    unverified: bool
    name: str

    @property
    def job(self) -> JobKey:
        return self.uid, job_of(self.name)


def plain_record(data: bytes) -> Any:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(data, LARGEST_RECORD)
        if not inflater.eof:
            raise InputError(
                "it is damaged" if len(text) < LARGEST_RECORD else f"it is over {LARGEST_RECORD >> 20} MiB"
            )
        return json.loads(text)
    except (zlib.error, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InputError("it is damaged") from error


def of_jobs(sql: Cursor, table: Table, jobs: Collection[JobKey]) -> dict[RecordKey, bytes]:
    return _read(sql, table, schema.among(jobs))


def named(sql: Cursor, table: Table, keys: Collection[RecordKey]) -> dict[RecordKey, bytes]:
    return _read(sql, table, _among(keys))


def sizes(sql: Cursor, table: Table, keys: Collection[RecordKey]) -> dict[RecordKey, int]:
    query = f"SELECT uid, unverified, name, sum(octet_length(data)) FROM {table}"
    return {RecordKey(*key): size for *key, size in schema.where(sql, query, _among(keys), "GROUP BY ALL")}


def _read(sql: Cursor, table: Table, conditions: schema.Conditions) -> dict[RecordKey, bytes]:
    query, pieces = f"SELECT uid, unverified, name, piece, data FROM {table}", defaultdict(list)
    for uid, unverified, name, piece, data in schema.where(sql, query, conditions):
        pieces[RecordKey(uid, unverified, name)].append((piece, data))
    return {key: b"".join(data for _, data in sorted(its)) for key, its in pieces.items()}


def remove(sql: Cursor, table: Table, keys: Collection[RecordKey]) -> None:
    schema.where(sql, f"DELETE FROM {table}", _among(keys))


def add(sql: Cursor, table: Table, items: Iterable[tuple[RecordKey, StepRecord, bytes]]) -> None:
    rows = []
    for row in (row for item in items for row in _pieces(*item)):
        rows.append(row)
        if len(rows) == _PIECES_AN_INSERT:
            duck.insert(sql, table, schema.COLUMNS[table], rows)
            rows = []
    duck.insert(sql, table, schema.COLUMNS[table], rows)


def _pieces(key: RecordKey, record: StepRecord, data: bytes) -> Iterator[dict[str, object]]:
    row = schema.key_row(key.job) | key._asdict() | {"start_unix_s": start_of(record), "end_unix_s": end_of(record)}
    row["came_unix_s"] = int(time.time())
    for piece, offset in enumerate(range(0, len(data), _PIECE_BYTES)):
        yield row | {"piece": piece, "data": to_text(data[offset : offset + _PIECE_BYTES])}


def _among(keys: Collection[RecordKey]) -> schema.Conditions:
    texts = (f"{uid} {str(unverified).lower()} {name}" for uid, unverified, name in keys)
    return schema.matching((job_of(key.name) for key in keys), "uid, unverified, name", texts)
