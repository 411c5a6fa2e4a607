"""The offspring tree as it is stored: a row for each process up to a cap, then sums by parent and command."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from jobacct.collector.core.record import Process

MAX_ROWS = 50_000
MAX_ARGV_CHARS = 16 << 20
_UNNAMED = "(other commands)"  # longer than any name that a process can take

_MAX_FOLDS = 4096
_NOTABLE_CPU_S = 1.0

ROW_COLUMNS = Process.__slots__  # the order of a stored row
# A stored fold is [parent, comm, *sums].
FOLD_COLUMNS = ("parent", "comm", "count", "start_s", "end_s", "cpu_s", "peak_rss_bytes", "read_bytes", "write_bytes")

Row = tuple[Any, ...]
Sums = list[Any]
_row_of = attrgetter(*ROW_COLUMNS)


class Offspring:
    """Decides which processes get a row, and sums the rest, in bounded memory.

    Past the cap a process still gets a row if a stored row names it as parent, or if it is notable. The others are
    added to their parent's sums, and hand their own children's sums up with them, so no cost is dropped.
    """

    def __init__(self, stored: int = 0, folds: Iterable[list[Any]] = ()) -> None:
        self.rows: list[Row] = []  # not yet written
        self._stored = stored
        self._argv_chars = 0
        self._wanted: set[int] = set()
        self._folds: dict[int | None, dict[str, Sums]] = {}
        self._fold_count = 0
        for parent, comm, *sums in folds:
            self._fold(parent, comm, sums)

    def add(self, process: Process) -> None:
        if self._stored >= MAX_ROWS and not self._deserves_row(process):
            self._add_to_sums(process)
            return
        self._stored += 1
        if process.parent is not None:
            self._wanted.add(process.parent)
        row = _row_of(process)
        if process.argv:
            self._argv_chars += sum(map(len, process.argv)) + 4 * len(process.argv)
            if self._argv_chars > MAX_ARGV_CHARS:
                row = (*row[:5], None, *row[6:14], True, *row[15:])
        self.rows.append(row)

    def fold_rows(self, rows: Iterable[Row]) -> None:
        """Sum rows for which the disk had no room."""
        for row in rows:
            self._add_to_sums(Process(*row))

    def folds(self) -> list[list[Any]]:
        return [[parent, comm, *sums] for parent, by_comm in self._folds.items() for comm, sums in by_comm.items()]

    def _deserves_row(self, process: Process) -> bool:
        if process.parent is None or process.id in self._wanted:
            return self._stored < 2 * MAX_ROWS
        return self._stored < 1.5 * MAX_ROWS and (process.oom_killed or (process.cpu_s or 0) >= _NOTABLE_CPU_S)

    def _add_to_sums(self, p: Process) -> None:
        if below := self._folds.pop(p.id, None):
            self._fold_count -= len(below)
            for comm, sums in below.items():
                self._fold(p.parent, comm, sums)
        self._fold(p.parent, p.comm, [1, p.start_s, p.end_s, p.cpu_s, p.peak_rss_bytes, p.read_bytes, p.write_bytes])

    def _fold(self, parent: int | None, comm: str, sums: Sums) -> None:
        if self._fold_count >= _MAX_FOLDS and comm not in self._folds.get(parent, ()):
            parent = None  # give up the place in the tree first, and the name only then
            if self._fold_count >= 2 * _MAX_FOLDS and comm not in self._folds.get(None, ()):
                comm = _UNNAMED
        by_comm = self._folds.setdefault(parent, {})
        total = by_comm.get(comm)
        if total is None:
            by_comm[comm] = sums
            self._fold_count += 1
            return
        for index, value in enumerate(sums):
            old = total[index]
            if old is None:
                total[index] = value
            elif value is not None:
                total[index] = min(old, value) if index == 1 else max(old, value) if index in (2, 4) else old + value
