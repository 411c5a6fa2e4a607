"""An export on its way from the hub. Each file follows a line of its table, month, rows and size. A last line ends all.

No path is sent, so the receiver alone decides where a file goes.
"""

import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.usage.tables import TABLES

MONTH = r"[0-9]{4}-(?:0[1-9]|1[0-2])"
EMPTY_MONTH = "1970-01"  # under which a table without rows has its one file

_HEADING = re.compile(rf"({'|'.join(TABLES)}) ({MONTH}) ([0-9]{{1,15}}) ([0-9]{{1,15}})\n".encode())
_END = b"end\n"
_LONGEST_LINE = 64
_CHUNK = 1 << 20


class MonthFile(NamedTuple):
    """One table's rows of one month, as Parquet. Its chunks can be read only until the next file is asked for."""

    table: str
    month: str
    rows: int
    size: int
    chunks: Iterator[bytes]


def chunks_of(stream: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        if not (chunk := stream.read(min(size, _CHUNK))):
            raise _broken("is cut short")
        size -= len(chunk)
        yield chunk


def send(files: Iterable[MonthFile], stream: IO[bytes]) -> None:
    for file in files:
        stream.write(f"{file.table} {file.month} {file.rows} {file.size}\n".encode())
        stream.writelines(file.chunks)
    stream.write(_END)


def receive(stream: IO[bytes]) -> Iterator[MonthFile]:
    seen = set[tuple[str, str]]()
    while (line := stream.readline(_LONGEST_LINE)) != _END:
        if not (heading := _HEADING.fullmatch(line)):
            raise _broken("has something other than a month of a table" if line else "is cut short")
        table, month, rows, size = heading[1].decode(), heading[2].decode(), int(heading[3]), int(heading[4])
        if (table, month) in seen:
            raise _broken("has a month twice")
        seen.add((table, month))
        yield MonthFile(table, month, rows, size, chunks_of(stream, size))
    if {table for table, _ in seen} != set(TABLES):
        raise _broken("lacks a table")


def _broken(how: str) -> UnavailableError:
    return UnavailableError(f"the export that came {how}", "try again, with the same release of jobacct as the hub's")
