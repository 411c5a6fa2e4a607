"""Writes an HDF5 profile, in the layout that Slurm's sh5util reads, from a profile's JSON Lines on standard input.

HDF5 has no journal: a writer that is killed in mid-update can leave a file that nothing opens. So the writer is this
process, which outlives a killed collector and closes the file in order. It also keeps NumPy out of the collector.
The argument is the descriptor of the file (see writer_process.py). The first line of input holds the node's attributes.
"""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NoReturn

import h5py
import numpy

from jobacct.collector.core.slurm.wire import NO_VAL64
from jobacct.collector.core.text import printable
from jobacct.collector.profiles.series import FIELDS, GPU_FIELDS

_LAST_FIELDS = dict.fromkeys(("Task", "Step", "GPU"), GPU_FIELDS)


def _table(parent: Any, name: str, series: str) -> Any:
    fields = [(field, "<u8" if kind is int else "<f8") for field, kind in FIELDS[series].items()]
    columns = [("ElapsedTime", "<u8"), ("EpochTime", "<u8"), *fields, ("ElapsedSeconds", "<f8")]
    columns += [(field, "<f8") for field in _LAST_FIELDS.get(series, ())]
    return parent.create_dataset(name, (0,), numpy.dtype(columns), maxshape=(None,), chunks=(64,))


def _cells(row: dict[str, Any]) -> tuple[float, ...]:
    unknown = {int: NO_VAL64, float: float("nan")}
    values = (unknown[kind] if row[field] is None else row[field] for field, kind in FIELDS[row["Series"]].items())
    last = (unknown[float] if row.get(field) is None else row[field] for field in _LAST_FIELDS.get(row["Series"], ()))
    return (int(row["ElapsedTime"]), int(row["EpochTime"]), *values, row["ElapsedTime"], *last)


def _new_table(node: Any, row: dict[str, Any]) -> Any:
    series = row["Series"]
    if row["Task"] is not None:
        return _table(node["Tasks"], str(row["Task"]), series)
    if "Device" not in row:
        return _table(node, series, series)
    group = node.require_group(series)  # a table's name cannot hold a path
    table = _table(group, str(len(group)), series)
    table.attrs["Device"] = numpy.array([printable(row["Device"]).encode()])
    return table


def _whole_lines(lines: Iterable[bytes]) -> Iterator[Any]:
    """An empty line, which ends a sample, is None."""
    lines = takewhile(lambda line: not line.startswith(b"\0"), lines)
    return (json.loads(line) if line.strip() else None for line in lines if line.endswith(b"\n"))


def _write(file: Any, items: Iterator[Any]) -> None:
    attributes = next(items)
    node = file.create_group(attributes["Node Name"])
    for name, value in attributes.items():
        node.attrs[name] = numpy.array([value.encode()]) if isinstance(value, str) else numpy.array([value], "<i4")
    tasks = node.create_group("Tasks")
    tables: dict[tuple[object, ...], Any] = {}
    file.flush()
    for row in items:
        if row is None:
            if len(tasks) > node.attrs["Number of Tasks"][0]:
                node.attrs.modify("Number of Tasks", [len(tasks)])
            file.flush()
            continue
        if (key := (row["Series"], row["Task"], row.get("Device"))) not in tables:
            tables[key] = _new_table(node, row)
        table = tables[key]
        table.resize((len(table) + 1,))
        table[-1:] = numpy.array([_cells(row)], table.dtype)


def _give_up(error: Exception) -> NoReturn:
    print(getattr(error, "strerror", None) or repr(error), flush=True)
    os._exit(1)


class _File(io.FileIO):
    """Ends the process at a failed write. The library would go on, turn the error into another, and perhaps crash."""

    def write(self, data: Any, /) -> int:
        view, written = memoryview(data).cast("B"), 0
        try:
            while written < len(view):
                written += super().write(view[written:])
        except OSError as error:
            _give_up(error)
        return written

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            _give_up(error)


def main() -> None:
    try:
        with _File(int(sys.argv[1]), "r+") as stream, h5py.File(stream, "w", rdcc_nbytes=32768) as file:
            _write(file, _whole_lines(sys.stdin.buffer))
    except Exception as error:
        _give_up(error)
    print("done")


if __name__ == "__main__":
    main()
