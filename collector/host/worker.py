"""Work that may hang, such as a write to a network disk, for a caller that must not."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

Work = Callable[[], object]


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread or a process that is started inside this takes no signal."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Worker:
    """Runs work in order, on a thread that exists only while there is some. Safe from any thread."""

    def __init__(self, name: str, faulted: Callable[[Exception], None]) -> None:
        """`faulted` gets what a piece of work raises."""
        self._name, self._faulted = name, faulted
        self._changed = threading.Condition()
        self._due: dict[Work, float] = {}
        self._has_thread = self._working = False

    def submit(self, work: Work, after_s: float = 0) -> None:
        """Work that is already waiting runs once, at the earlier of its two times."""
        with self._changed:
            due = time.monotonic() + after_s
            self._due[work] = min(due, self._due.get(work, due))
            self._changed.notify_all()
            if self._has_thread:
                return
            self._has_thread = True
        try:
            threading.Thread(target=self._run, args=[True], name=f"jobacct-{self._name}", daemon=True).start()
        except RuntimeError:  # a job has used up a limit on threads that it shares with us
            self._run(may_sleep=False)

    def cancel(self, work: Work) -> None:
        with self._changed:
            self._due.pop(work, None)
            self._changed.notify_all()

    @property
    def waiting(self) -> bool:
        """Whether some work is due and has yet to start."""
        with self._changed:
            return bool(self._due) and min(self._due.values()) <= time.monotonic()

    @property
    def busy(self) -> bool:
        with self._changed:
            return self._working or self.waiting

    def wait(self, patience_s: float | None = None) -> bool:
        """Until all that is due has been done. False if patience ran out first."""
        with self._changed:
            return self._changed.wait_for(lambda: not self.busy, patience_s)

    def _run(self, may_sleep: bool) -> None:
        while work := self._next(may_sleep):
            try:
                work()
            except Exception as error:
                self._faulted(error)

    def _next(self, may_sleep: bool) -> Work | None:
        with self._changed:
            self._working = False
            self._changed.notify_all()
            while may_sleep and self._due and not self.waiting:
                self._changed.wait(min(self._due.values()) - time.monotonic())
            if not self.waiting:
                self._has_thread = False
                return None
            work = min(self._due, key=self._due.__getitem__)
            del self._due[work]
            self._working = True
            return work
