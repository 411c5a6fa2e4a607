"""A step's series and offspring, checked as they come out of a store."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from types import NoneType
from typing import Any, NamedTuple

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import Process
from jobacct.collector.history.offspring import FOLD_COLUMNS, ROW_COLUMNS
from jobacct.collector.history.series import FIRST_COLUMNS, Point

_TOO_LARGE = 2.0**64
_NUMBER = (int, float, NoneType)
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("id", "count"), (int,)),
    **dict.fromkeys(("parent", "pid", "task", "exit_code", "signal"), (int, NoneType)),
    **dict.fromkeys(("argv_truncated", "oom_killed", "left"), (bool,)),
    "comm": (str,),
    "argv": (list, NoneType),
}


class Fold(NamedTuple):
    """Processes of one name, somewhere below `parent`, that came after the stored tree was full."""

    parent: int | None
    comm: str
    number: int
    start_s: float | None
    end_s: float | None
    cpu_s: float | None
    peak_rss_bytes: int | None
    read_bytes: int | None
    write_bytes: int | None


@dataclass
class Details:
    series: list[Point] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)
    folds: list[Fold] = field(default_factory=list)

    @classmethod
    def from_plain(cls, plain: Any) -> "Details":
        if not isinstance(plain, dict):
            raise InputError("its details are malformed")
        rows = _checked(plain.get("rows"), ROW_COLUMNS)
        return cls(
            [Point(*row) for row in _checked(plain.get("series"), Point._fields, FIRST_COLUMNS) if row[0] is not None],
            [Process(*row) for row in rows],
            [Fold(*row) for row in _checked(plain.get("folds"), FOLD_COLUMNS)],
        )


def _checked(rows: Any, columns: Sequence[str], fewest: int | None = None) -> list[list[Any]]:
    """Rows cut to the columns that this version knows. Checking a column at a time is what keeps this quick.

    A row of an earlier release may end after the `fewest` columns.
    """
    fewest = fewest or len(columns)
    if not isinstance(rows, list) or not all(type(row) is list and len(row) >= fewest for row in rows):
        raise InputError("its details are malformed")
    for name, values in zip(columns, zip_longest(*rows), strict=False):
        types = _TYPES.get(name, _NUMBER)
        sound = set(map(type, values)) <= set(types)
        if sound and int in types:
            sound = all(map(_TOO_LARGE.__gt__, map(abs, filter(None, values))))  # also false for NaN
        elif sound and list in types:
            sound = all(type(word) is str for words in values if words for word in words)
        if not sound:
            raise InputError(f"its details hold a malformed {name!r}")
    return [row[: len(columns)] for row in rows]
