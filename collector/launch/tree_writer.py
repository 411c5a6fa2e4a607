"""Writes `--tree` through a worker. The poll thread has limits to enforce, and a file system can hang."""

import json
from collections import deque
from collections.abc import Sequence
from typing import IO, cast

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Process, StepRecord
from jobacct.collector.host.output import OutputFile
from jobacct.collector.host.worker import Worker

_MOST_LINES_WAITING = 200_000


class TreeWriter(Observer):
    def __init__(self, file: OutputFile) -> None:
        self._file, self._stream = file, cast(IO[bytes], file.stream)
        if file.in_place:  # it may be the job's own output, or a pipe that is read only afterwards
            import tempfile

            self._stream = tempfile.TemporaryFile()  # noqa: SIM115
        self._waiting: deque[Process] = deque()
        self._error: Exception | None = None
        self._worker = Worker("tree", lambda error: setattr(self, "_error", error))

    def processes_ended(self, processes: Sequence[Process]) -> None:
        if self._error:
            return
        if len(self._waiting) > _MOST_LINES_WAITING:
            raise JobacctError(f"the tree {self._file.path!r} ends early: its file system does not keep up")
        self._waiting += processes
        self._worker.submit(self._write)

    def _write(self) -> None:
        while self._waiting:
            self._stream.write(json.dumps(self._waiting[0].to_dict()).encode() + b"\n")
            self._waiting.popleft()

    def rest(self, _record: StepRecord) -> bytes:
        """Wait until the file has been given every line."""
        self._worker.wait()
        if self._file.in_place and not self._error:
            try:
                with self._stream:
                    self._stream.seek(0)
                    self._file.stream.writelines(self._stream)
            except OSError as error:
                self._error = error
        if self._error:
            raise JobacctError(f"cannot write {self._file.path!r}: {getattr(self._error, 'strerror', self._error)}")
        return b""
