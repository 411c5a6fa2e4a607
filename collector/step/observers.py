"""Calls a step's observers, so that a fault in one harms neither the job nor the others."""

from collections.abc import Callable, Iterable

from jobacct.collector.core.errors import describe_fault
from jobacct.collector.core.observer import Observer


class Observers:
    def __init__(self, observers: Iterable[Observer], note: Callable[[str], None]) -> None:
        self._all = list(observers)
        self._working = list(self._all)
        self._note = note

    def tell(self, call: Callable[[Observer], None]) -> None:
        for observer in list(self._working):
            try:
                call(observer)
            except Exception as error:
                self._working.remove(observer)
                observer.fault = observer.fault or describe_fault(error)
                self._note(describe_fault(error))

    def close(self) -> None:
        self._working, self._all = self._all, []
        self.tell(lambda observer: observer.close())
        self._working = []
