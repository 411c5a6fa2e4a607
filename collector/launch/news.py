"""Passes what the service tells of a served step to the observers that write its tree and its profile."""

import json
import threading
from collections.abc import Sequence

from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Process, StepRecord
from jobacct.collector.step.observers import Observers

_CUT_SHORT = "the tree or the profile ends early: this process did not keep up with the node service"
_LAST_LINES_S = 60


class NewsReader:
    def __init__(self, fd: int, observers: Sequence[Observer]) -> None:
        self._all, self._observers = observers, Observers(observers, lambda _: None)
        self._is_whole = False
        self._thread = threading.Thread(target=self._read, args=[fd], name="jobacct-news", daemon=True)
        self._thread.start()

    def _read(self, fd: int) -> None:
        with open(fd, "rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    self._tell(*json.loads(line).popitem())

    def _tell(self, kind: str, plain: object) -> None:
        if kind == "process":
            self._observers.tell(lambda observer: observer.processes_ended([Process.from_dict(plain)]))
        elif kind in ("started", "sampled"):
            self._observers.tell(lambda observer: getattr(observer, kind)(StepRecord.from_dict(plain)))
        self._is_whole = kind == "finished"

    def wait(self) -> None:
        """For the end of the news. A service that hangs never sends it."""
        self._thread.join(1)

    def finish(self, record: StepRecord) -> None:
        self._thread.join(_LAST_LINES_S)
        self._observers.tell(lambda observer: observer.finished(record))
        self._observers.close()
        for observer in self._all if not self._is_whole else ():
            observer.fault = observer.fault or _CUT_SHORT
