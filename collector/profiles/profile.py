"""Profiles as observers of a step."""

import contextlib
import importlib.util
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence

from jobacct.collector.core.errors import InputError, JobacctError, UnavailableError
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host.libraries import how_to_add
from jobacct.collector.host.output import OutputFile
from jobacct.collector.profiles.series import Row, RowMaker
from jobacct.collector.profiles.text_formats import CSV_HEADER, csv_lines, influx_lines, json_lines
from jobacct.collector.profiles.writer_process import WriterProcess

_Lines = Callable[[StepRecord, Sequence[Row]], str]
_TEXT_FORMATS: dict[str, tuple[_Lines, str]] = {
    ".csv": (csv_lines, CSV_HEADER),
    **dict.fromkeys((".jsonl", ".ndjson"), (json_lines, "")),
    **dict.fromkeys((".influx", ".lp"), (influx_lines, "")),
}


def open_profile(path: str | os.PathLike[str]) -> Observer:
    """An observer that writes the format that the extension names. A file at `path` stays until the step starts."""
    path = os.fspath(path)
    extension = os.path.splitext(path)[1].lower()
    if extension in _TEXT_FORMATS:
        return _Profile(path, *_TEXT_FORMATS[extension])
    if extension not in (".h5", ".hdf5"):
        raise InputError(
            f"cannot tell the format of the profile {path!r}: end its name in .csv, .jsonl, .influx or .h5"
        )
    if not importlib.util.find_spec("h5py"):
        raise UnavailableError(f"an HDF5 profile needs h5py: {how_to_add('h5py')}, or use .csv, .jsonl or .influx")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"an HDF5 profile must be a regular file, and {path!r} is not; choose another path")
    return _Hdf5Profile(path, lambda record, rows: json_lines(record, rows) + "\n", "")


class _Profile(Observer):
    def __init__(self, path: str, lines: _Lines, header: str) -> None:
        self._output = OutputFile(path)
        self._lines, self._header = lines, header
        self._writer: WriterProcess | None = None

    def started(self, record: StepRecord) -> None:
        if self._writer:  # another collector has taken the step over
            return
        self._maker = RowMaker(record)
        with self._naming_the_file():
            self._writer = self._open_writer(self._output.stream.fileno(), record)
        self._output.commit(self._header.encode())

    def _open_writer(self, file: int, _record: StepRecord) -> WriterProcess:
        return WriterProcess(["-I", "-S", os.path.join(os.path.dirname(__file__), "text_main.py")], file)

    def sampled(self, record: StepRecord) -> None:
        if self._writer:
            unix_s = time.time()
            if record.start_unix_s is not None and record.elapsed_s is not None:  # immune to steps of the clock
                unix_s = record.start_unix_s + record.elapsed_s + (record.suspended_s or 0)
            with self._naming_the_file():
                self._writer.write(self._lines(record, self._maker.rows(record, unix_s)).encode())

    def finished(self, record: StepRecord) -> None:
        self.sampled(record)
        writer, self._writer = self._writer, None
        if writer:
            with self._naming_the_file():
                writer.finish()

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._writer:
                self._writer.close()
                self._writer = None
            raise JobacctError(f"the profile {self._output.path!r} ends early: {error.strerror}") from error

    def close(self) -> None:
        self._output.close()
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError):
                writer.finish()


class _Hdf5Profile(_Profile):
    def _open_writer(self, file: int, record: StepRecord) -> WriterProcess:
        with open(f"/proc/self/fd/{file}", "r+b") as both_ways:  # the library reads too
            writer = WriterProcess(["-m", f"{__package__}.hdf5_main"], both_ways.fileno())
        tasks = max(len(record.tasks), 1)
        attributes = {
            "Node Index": record.tasks[0].node_id if record.tasks else 0,
            "Node Name": re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", record.node) or "node",
            "Number of Tasks": tasks,
            "CPUs per Task": max(round((record.limits.cpus or 0) / tasks), 1),
            "Start Time": time.ctime(record.start_unix_s),
        }
        writer.write(json.dumps(attributes).encode() + b"\n")
        return writer
