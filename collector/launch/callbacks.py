"""Calls a launcher's `on_sample` outside the step's lock, so that it may call the step back, and hold up no limit."""

import threading
from collections.abc import Callable

from jobacct.collector.core.errors import JobacctError, describe_fault
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host.worker import Worker

Callback = Callable[[StepRecord], object]
_PATIENCE_S = 5


class SampleCaller(Observer):
    """A callback that is slower than the samples gets the latest. One that raises is called no more."""

    def __init__(self, callback: Callback) -> None:
        self._callback, self._worker = callback, Worker("callback", lambda error: setattr(self, "_error", error))
        self._error: Exception | None = None
        self._latest: dict[str, object] | None = None
        self._calling: threading.Thread | None = None

    def sampled(self, record: StepRecord) -> None:
        self._check()
        self._latest = record.to_dict()
        self._worker.submit(self._call)

    def finished(self, record: StepRecord) -> None:
        self._check()

    def _check(self) -> None:
        if self._error:
            raise JobacctError(f"the on_sample callback failed: {describe_fault(self._error)}")

    def _call(self) -> None:
        self._calling = threading.current_thread()
        self._callback(StepRecord.from_dict(self._latest))

    def wait(self) -> None:
        """So that no sample comes after the end."""
        self._worker.cancel(self._call)
        if threading.current_thread() is not self._calling:
            self._worker.wait(_PATIENCE_S)
