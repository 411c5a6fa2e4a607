"""A step that nobody can measure any more, as when an upgrade has taken both the service and our own code away."""

import contextlib
import os
import resource
import signal
from collections.abc import Callable, Iterator
from typing import NoReturn

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.launch.served import ServedStep, wait_status_of
from jobacct.collector.step.outcome import Outcome


class UnmeasuredStep:
    """It has the methods that a `Launcher` uses once its tasks run. They run on, and their status is the step's."""

    def __init__(self, served: ServedStep, cause: str, to_mains: Callable[[Callable[[int], object]], None]) -> None:
        self.id, self._statuses, self._to_mains = served.id, dict(served.statuses), to_mains
        self._problem = f"the node service stopped, and the rest of the step was neither measured nor limited ({cause})"

    def start_tasks(self, *_: object) -> NoReturn:
        raise UnavailableError(self._problem)

    def open_leaf(self) -> None:
        """The tasks stay in our own cgroup."""

    def set_interval(self, interval_s: float) -> None:
        """Nothing is sampled."""

    def reap(self, pid: int) -> resource.struct_rusage | None:
        with contextlib.suppress(ChildProcessError):
            if (status := wait_status_of(pid)) is not None:
                self._statuses[pid] = status
                return os.wait4(pid, 0)[2]
        return None

    def signal(self, number: int) -> None:
        self._to_mains(lambda pid: os.kill(pid, number))

    def asked_to_end(self, number: int, group: int | None = None) -> None:
        """No grace period is kept."""

    def cancel(self, reason: str) -> None:
        self.signal(signal.SIGTERM)

    def stop(self) -> None:
        """The launcher kills its own children."""

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        yield

    def wind_down(self, patience_s: float = 0) -> bool:
        return True

    def finish(self) -> Outcome:
        def no_record() -> NoReturn:
            raise UnavailableError(self._problem)

        status = next(filter(None, self._statuses.values()), 0)
        code, number = (None, status & 0x7F) if status & 0x7F else (status >> 8, None)
        return Outcome("LOST", code, number, no_record, self._problem, summary=f"jobacct: {self._problem}\n")

    def hand_over(self) -> list[str]:
        return []
