"""Streams a served step's samples and ended processes to its launcher, which writes the files: root writes none."""

import json
import socket
from collections import deque
from collections.abc import Sequence

from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Part, Process, StepRecord
from jobacct.collector.host.worker import Worker
from jobacct.collector.service.allowance import Allowance

_LAST_LINES_S = 30


class NewsWriter(Observer):
    """It never waits for the reader. When too much is unread, the news ends early."""

    def __init__(self, allowance: Allowance, uid: int) -> None:
        self._allowance, self._uid = allowance, uid
        self._socket, self.their_end = socket.socketpair()
        self._socket.shutdown(socket.SHUT_RD)
        self._waiting: deque[bytes] = deque()
        self._worker = Worker("news", lambda _: None)

    def started(self, record: StepRecord) -> None:
        self._tell("started", [record])

    def sampled(self, record: StepRecord) -> None:
        self._tell("sampled", [record])

    def processes_ended(self, processes: Sequence[Process]) -> None:
        self._tell("process", processes)

    def finished(self, record: StepRecord) -> None:
        self._tell("finished", [None])

    def _tell(self, kind: str, parts: Sequence[Part | None]) -> None:
        lines = "".join(json.dumps({kind: part and part.to_dict()}) + "\n" for part in parts).encode()
        self._allowance.take(self._uid, "bytes of unread news", len(lines))
        self._waiting.append(lines)
        self._worker.submit(self._write)

    def _write(self) -> None:
        while self._waiting:
            lines = self._waiting.popleft()
            try:
                self._socket.sendall(lines, socket.MSG_NOSIGNAL)
            except OSError:
                continue
            finally:
                self._allowance.give_back(self._uid, "bytes of unread news", len(lines))

    def hang_up(self) -> None:
        """After the step's end, and outside its lock."""
        self.their_end.close()
        self._worker.wait(_LAST_LINES_S)
        self._socket.shutdown(socket.SHUT_RDWR)
        self._worker.wait()
        self._socket.close()
