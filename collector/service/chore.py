"""Work that may hang, on a thread of its own."""

import logging
import threading
from collections.abc import Callable

from jobacct.collector.core.errors import describe_fault

_AFTER_A_FAULT_S = 10.0

log = logging.getLogger(__name__)


class Chore:
    def __init__(self, name: str, work: Callable[[], float | None]) -> None:
        """`work` runs after each `wake`, and again after the seconds that it returns."""
        self._work = work
        self._wanted = threading.Event()
        threading.Thread(target=self._run, name=f"jobacct-{name}", daemon=True).start()

    def wake(self) -> None:
        self._wanted.set()

    def _run(self) -> None:
        pause_s = None
        while True:
            self._wanted.wait(pause_s)
            self._wanted.clear()
            try:
                pause_s = self._work()
            except Exception as error:
                log.error("%s", describe_fault(error))
                pause_s = _AFTER_A_FAULT_S
