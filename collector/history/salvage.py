"""Copies every intact row out of a damaged database, which it never changes.

SQLite reaches rows only from a table's root page, so this reads the leaves itself (sqlite.org/fileformat2.html).
"""

import contextlib
import os
import shutil
import struct
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from jobacct.collector.history import journal
from jobacct.collector.history.database import Database, Version, ask_index, parse_record

_TABLE_LEAF = 0x0D
_NUMBER_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)  # by serial type


class Salvaged(NamedTuple):
    kept: int
    lost: int
    certain: bool  # otherwise more may have been lost without a trace
    bare: int  # of those kept, how many lost their series or a part of their tree

    def __str__(self) -> str:
        text = f"{self.kept} steps were kept and {self.lost}{'' if self.certain else ' or more'} lost"
        return f"{text}, and {self.bare} of those kept lack their series or tree" if self.bare else text


def salvage(path: str, into: Database) -> Salvaged:
    names: dict[int, str] = {}
    seen, parts = set[int](), Counter[int]()
    most_parts = dict(ask_index(path, "SELECT step, count(number) FROM parts GROUP BY step") or ())
    with open(path, "rb") as file, into.transaction():
        for rowid, values in _rows(file):
            match values:
                case [_, bytes(name), _, _, _, _, bytes(text)]:
                    seen.add(rowid)
                    with contextlib.suppress(ValueError):
                        into.put(name.decode(), Version(parse_record(text.decode()), None, []))
                        names[rowid] = name.decode()
        for _, values in _rows(file):
            match values:
                case [int(step), int(number), bytes(data)]:
                    seen.add(step)
                    most_parts[step] = max(most_parts.get(step, 0), number + 1)
                    with contextlib.suppress(ValueError, KeyError):
                        journal.unpack(data)
                        into.put_part(names[step], number, data)
                        parts[step] += 1
    counts = (ask_index(path, f"SELECT count(rowid) FROM steps INDEXED BY steps_by_{key}") for key in ("end", "job"))
    totals = [rows[0][0] for rows in counts if rows]
    bare = sum(parts[step] < most_parts.get(step, 1) for step in names)
    return Salvaged(len(names), max([len(seen), *totals]) - len(names), bool(totals), bare)


def private_copy(path: str, damaged: bool) -> tuple[Database, Salvaged | None]:
    """For a reader who cannot mend the database, or roll back what a dead writer began. It has no name on the disk."""
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, "copy")
        if damaged:
            database = Database.create(copy, 0o600)
            return database, salvage(path, database)
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-journal", f"{copy}-journal")
        shutil.copyfile(path, copy)
        return Database(copy, writable=True), None


def _rows(file: BinaryIO) -> Iterator[tuple[int, list[int | bytes]]]:
    """The rowid and values of each cell of each table leaf. A value is cut short where its overflow pages are lost."""
    header = os.pread(file.fileno(), 18, 0)
    size = header.startswith(b"SQLite format 3\0") and int.from_bytes(header[16:])
    size = size if size in (512 << shift for shift in range(7)) else 4096

    def page_at(number: int) -> bytes:
        with contextlib.suppress(OSError):  # a bad block
            return os.pread(file.fileno(), size, (number - 1) * size)
        return b""

    pages = -(-os.fstat(file.fileno()).st_size // size)
    for page in map(page_at, range(2, pages + 1)):  # the first holds the schema
        cells = min(int.from_bytes(page[3:5]), size // 2) if page and page[0] == _TABLE_LEAF else 0
        for cell in range(cells):
            with contextlib.suppress(IndexError, struct.error):
                length, at = _varint(page, struct.unpack_from(">H", page, 8 + 2 * cell)[0])
                rowid, at = _varint(page, at)
                local = _local_bytes(length, size)
                payload, link, visited = bytearray(page[at : at + local]), page[at + local : at + local + 4], set()
                while len(payload) < length and int.from_bytes(link) and link not in visited:
                    visited.add(link)
                    overflow = page_at(int.from_bytes(link))
                    link = overflow[:4]
                    payload += overflow[4:]
                yield rowid, _values(bytes(payload))


def _local_bytes(length: int, page_size: int) -> int:
    most, least = page_size - 35, (page_size - 12) * 32 // 255 - 23
    local = length if length <= most else least + (length - least) % (page_size - 4)
    return local if local <= most else least


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for end in range(at, at + 8):
        value = value << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    raise IndexError("no number of ours is this large")


def _values(payload: bytes) -> list[int | bytes]:
    """Text stays bytes. Only whole numbers come out right, and no others are needed."""
    values: list[int | bytes] = []
    body, at = _varint(payload, 0)
    header_end = min(body, 64)
    while at < header_end:
        kind, at = _varint(payload, at)
        size = _NUMBER_SIZES[kind] if kind < 12 else (kind - 12) // 2
        data, body = payload[body : body + size], body + size
        values.append(data if kind >= 12 else int(kind == 9) or int.from_bytes(data, signed=True))
    return values
