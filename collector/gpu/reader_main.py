"""The process that reads the GPUs for all of a user's steps, for as long as there is one: FOLDER LOCK_FD."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import sys
import threading
import time
from collections.abc import Iterator

from jobacct.collector.core.errors import describe_fault
from jobacct.collector.gpu.attribution import Followed, GpuAttribution
from jobacct.collector.gpu.driver import Card, Deadline, Driver, DriverError
from jobacct.collector.gpu.folder import GpuFolder, StepEntry, StepUse, parse
from jobacct.collector.gpu.reader import is_stuck
from jobacct.collector.host import procfs
from jobacct.collector.host.folders import names_in

_LEAST_GAP_S = 0.01
_SHORT_PERIOD_S = 0.1
_LOOK_S = 1.0  # for collectors that have died
_RETRY_S = 10.0
_LAST_CALLS_S = 60.0


def _open_driver(vendor: str, deadline: Deadline) -> Driver:
    if vendor == "amd":
        from jobacct.collector.gpu.amd import Amd

        return Amd(deadline)
    from jobacct.collector.gpu.nvidia import Nvidia

    return Nvidia(deadline)


class GpuReader:
    def __init__(self, folder: GpuFolder) -> None:
        self._folder, self._attribution = folder, GpuAttribution()
        self._steps: dict[str, Followed] = {}
        self._entries: dict[str, bytes] = {}  # as last parsed
        self._drivers: dict[str, Driver] = {}
        self._failures: dict[str, tuple[float, str]] = {}  # by vendor: when, and why
        self._timeout_s = 0.0
        self._state = os.open(f"{folder.path}/reader", os.O_WRONLY)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(f"{folder.path}/bell", 0o600)
        self._bell = os.open(f"{folder.path}/bell", os.O_RDWR | os.O_NONBLOCK)

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        """The alarm ends this process as soon as the kernel lets it. Until then, no other is started."""
        os.pwrite(self._state, struct.pack("d", time.monotonic()), 0)
        signal.setitimer(signal.ITIMER_REAL, self._timeout_s)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            os.pwrite(self._state, struct.pack("d", 0), 0)

    def serve(self) -> None:
        """Until no step is left, and the drivers have been let go."""
        (bell := select.poll()).register(self._bell, select.POLLIN)
        due_s = 0.0
        while self._find_steps():
            if time.monotonic() >= due_s or any(step.awaits_reading for step in self._steps.values()):
                due_s = self._read() + self._period_s()
                time.sleep(_LEAST_GAP_S)
            if bell.poll(min(max(due_s - time.monotonic(), 0), _LOOK_S) * 1000):
                os.read(self._bell, 65536)
        self._folder.remove("totals")
        for driver in self._drivers.values():
            driver.close()
        for fd in (self._state, self._bell):
            os.close(fd)

    def _period_s(self) -> float:
        """Shorter while a step is young, and after a process that was missed, so that brief ones are seen too."""
        now, entries = time.monotonic(), [step.entry for step in self._steps.values()]
        age_s = 0 if now < self._attribution.hurried_until_s else now - max(entry.since_s for entry in entries)
        return min(max(age_s / 4, _SHORT_PERIOD_S), *(entry.period_s for entry in entries))

    def _find_steps(self) -> bool:
        folder, steps, entries = self._folder, {}, {}
        for key in {name.partition(".")[0] for name in names_in(folder.path) if ".step" in name or ".use" in name}:
            data, known = folder.read(f"{key}.step"), self._steps.get(key)
            entry = known.entry if known and data == self._entries[key] else parse(data, StepEntry)
            if entry and procfs.is_running(entry.pid, entry.start_ticks):
                steps[key] = known or Followed(entry, folder.load(f"{key}.use", StepUse) or StepUse())
                steps[key].entry, entries[key] = entry, data
            else:  # with no entry yet, a step may be writing it
                folder.remove(f"{key}.use", *[f"{key}.step"] * bool(data))
        self._steps, self._entries = steps, entries
        return bool(steps)

    def _read(self) -> float:
        entries = [step.entry for step in self._steps.values()]
        self._timeout_s = min(entry.timeout_s for entry in entries)
        vendors = sorted({vendor for entry in entries for vendor in entry.vendors})
        for vendor in vendors:
            self._open(vendor)
        now = time.monotonic()
        cards = {vendor: self._cards(vendor) for vendor in vendors}
        running = {key: step for key, step in self._steps.items() if not step.is_over}
        self._attribution.add(now, cards, running)
        with contextlib.suppress(OSError):  # a full disk: steps will find their figures stale, and say so
            if totals := self._attribution.totals(self._steps):
                self._folder.save("totals", totals)
            for key, step in running.items():
                self._folder.save(f"{key}.use", step.use)
        return now

    def _open(self, vendor: str) -> None:
        failure = self._failures.get(vendor)
        if vendor not in self._drivers and not (failure and time.monotonic() - failure[0] < _RETRY_S):
            with self._failure_noted(vendor):
                self._drivers[vendor] = _open_driver(vendor, self._deadline)

    def _cards(self, vendor: str) -> list[Card] | str:
        """Or why there are none."""
        if vendor in self._drivers:
            with self._failure_noted(vendor):
                return self._drivers[vendor].read()
            self._drivers.pop(vendor).close()
        return self._failures[vendor][1]

    @contextlib.contextmanager
    def _failure_noted(self, vendor: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, DriverError) else describe_fault(error)[:200]
            self._failures[vendor] = time.monotonic(), cause


def _heed_sigterm(folder: GpuFolder) -> None:
    """A healthy reader stays for its steps' last readings. One that is stuck must not hold up whoever is ending it."""
    while signal.sigwait([signal.SIGTERM]):
        until_s = time.monotonic() + _LAST_CALLS_S
        while time.monotonic() < until_s:
            if is_stuck(folder):
                os._exit(1)
            time.sleep(0.05)


def main(path: str, lock: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    os.umask(0o077)
    os.read(0, 1)  # until our starter has written down who we are
    folder = GpuFolder(path)
    threading.Thread(target=_heed_sigterm, args=[folder], daemon=True).start()
    while True:
        GpuReader(folder).serve()
        state = folder.read("reader")
        folder.remove("reader", "bell")
        fcntl.flock(lock, fcntl.LOCK_UN)
        if not folder.has_steps():
            break
        try:  # a step came while we were leaving, and may have counted on us
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        with open(f"{path}/reader", "wb") as file:
            file.write(state)
    with contextlib.suppress(OSError):
        os.rmdir(path)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
