"""Takes the steps of one outbox to their destination, on a thread of its own."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial

from jobacct.collector.core.errors import JobacctError, UnavailableError, describe_fault
from jobacct.collector.core.record import LIVE_STATES
from jobacct.collector.history import journal
from jobacct.collector.history.delivery import AwayError, Destination, Outgoing, unheeded
from jobacct.collector.history.outbox import Marker, Outbox
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.store import Store
from jobacct.collector.host.worker import Worker, signals_blocked

_RETRY_S = 10
_FIRST_ROUND = 16


class Courier:
    def __init__(
        self,
        outbox: Outbox,
        destination: Destination,
        running: Collection[tuple[int, str]],
        warn: Callable[[str], None],
        lasting: bool,
    ) -> None:
        """`running` are the uids and names of the steps that need no look."""
        self.outbox, self.destination = outbox, destination
        self._running, self._warn, self._lasting = running, warn, lasting
        self._worker = Worker("sender", lambda error: warn(describe_fault(error)))
        self._silence = f"{outbox.spare}/silent"  # its time is when a collector last waited in vain
        self._problems: list[str] = []  # of this try
        self._told: str | None = None
        self._failures = self._settled = 0
        self._quiet_until, self._stopped = 0.0, False

    def pending(self) -> list[Marker]:
        return [marker for marker in self.outbox.markers() if marker[:2] not in self._running]

    def start(self, patience_s: float) -> None:
        if not self._lasting and patience_s <= self.destination.patience_s and self._was_silent():
            self._report(f"{self.destination.name} did not answer a moment ago")
            return
        self._settled = 0
        with signals_blocked():  # the worker may outlast the wait
            self._worker.submit(self._try, self._quiet_until - time.monotonic())

    def wait(self, patience_s: float) -> None:
        if self._worker.wait(patience_s):
            return
        if self._settled:
            self._report(f"{self.destination.name} has yet to get some earlier steps")
            return
        self._report(f"{self.destination.name} does not answer")
        if self.destination.rest_s:
            with contextlib.suppress(OSError, JobacctError):
                self.outbox.make(self.outbox.spare)
                open(self._silence, "wb").close()

    def stop(self) -> None:
        """For good. A try that is under way goes on."""
        self._stopped = True
        self._worker.submit(self._try)

    def _was_silent(self) -> bool:
        with contextlib.suppress(OSError):
            return abs(time.time() - os.stat(self._silence).st_mtime) < self.destination.rest_s
        return False

    def _report(self, problem: str | None) -> None:
        if problem != self._told:
            later = (
                "records are kept here meanwhile"
                if self._lasting
                else "the next run with it will send what is kept here"
            )
            self._warn(f"{problem}; {later}" if problem else f"{self.destination.name} is back")
        self._told = problem

    def _try(self) -> None:
        if self._stopped:
            self.destination.close()
            return
        if (early_s := self._quiet_until - time.monotonic()) > 0:  # it was asked for while the last try was failing
            self._worker.submit(self._try, early_s)
            return
        self._problems, is_away, taken = [], False, self.destination.taken
        try:
            self._send_all()
        except AwayError as error:
            self._problems, is_away = [str(error)], True
        except Exception as error:  # a service has to try again, whatever it was
            self._problems = [f"steps cannot be sent to {self.destination.name} ({describe_fault(error)})"]
        if self.destination.taken > taken:
            with contextlib.suppress(OSError):
                self.outbox.note_delivery()
        self._failures = self._failures + 1 if is_away else 0
        self._report(next(iter(self._problems), None))
        if not self._lasting:
            self.destination.close()
        elif is_away:
            pause_s = _jittered(min(2 ** min(self._failures, 20), self.destination.longest_pause_s))
            self._quiet_until = time.monotonic() + pause_s
            self._worker.submit(self._try, pause_s)
        elif again_s := (_RETRY_S if self._problems else self.destination.idle_s):
            self._worker.submit(self._try, _jittered(again_s))

    def _send_all(self) -> None:
        """Rounds double: little is read for a destination that is away, and the journal is seldom listed."""
        with contextlib.suppress(OSError, JobacctError):
            self.outbox.empty_spare()
        markers, size = iter(self.pending()), _FIRST_ROUND
        while some := list(itertools.islice(markers, size)):
            try:
                self.destination.deliver(self._ended(some))
            except AwayError:
                raise
            except UnavailableError as error:
                self._problems.insert(0, str(error))
            size *= 2

    def _ended(self, markers: list[Marker]) -> Iterator[Outgoing]:
        for uid, its_markers in itertools.groupby(markers, lambda marker: marker.uid):
            stamps = {marker: stamp for marker in its_markers if (stamp := marker.stamp())}
            store = Store(place_to_write(uid))  # which looks at its folder only now, after the stamps were read
            for marker, stamp in stamps.items():
                version, doubt = store.find_as_seen(marker.name)
                if doubt and not (version and version.record.quality.complete):  # a better one may be out of reach
                    label = marker.name.rsplit(".", 3)[0]
                    self._problems.append(f"step {label} cannot be copied to {self.destination.name} ({doubt})")
                    settle: Callable[[], None] = unheeded
                else:
                    settle = partial(marker.remove, stamp)
                if version and version.record.state not in LIVE_STATES:
                    yield Outgoing(version.record, store.details(version), partial(self._count, settle))
                elif not version and stamp.modified_unix_s < time.time() - journal.DAY_S:
                    settle()

    def _count(self, settle: Callable[[], None]) -> None:
        settle()
        self._settled += 1


def count_ended(markers: list[Marker]) -> int:
    """A step that runs has a marker too."""
    count = 0
    for uid, steps in itertools.groupby(sorted({marker[:2] for marker in markers}), lambda step: step[0]):
        names = Store(place_to_write(uid)).ended_names()
        count += sum(name in names for _, name in steps)
    return count


def _jittered(pause_s: float) -> float:
    """Or all the nodes that lost the hub together would come back together."""
    return pause_s * (1 - int.from_bytes(os.urandom(2)) / 2**17)
