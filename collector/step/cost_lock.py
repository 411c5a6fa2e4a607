"""A step's lock, which also counts the CPU time that is spent under it as the collector's."""

import threading
import time


class CostLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth, self._cost_s, self._entered_s = 0, 0.0, 0.0

    def __enter__(self) -> None:
        self._lock.acquire()
        if not self._depth:
            self._entered_s = time.thread_time()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._cost_s += time.thread_time() - self._entered_s
        self._lock.release()

    def charge(self, cpu_s: float) -> None:
        """What was spent on the step elsewhere."""
        self._cost_s += cpu_s

    def cost_s(self) -> float:
        """Under the lock."""
        return self._cost_s + time.thread_time() - self._entered_s
