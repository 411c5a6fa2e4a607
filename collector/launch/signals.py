"""Gives the job each signal that `jobacct run` is sent, unless the job was sent it too.

Nothing in a signal says whether it was for one process, a process group or a whole cgroup. So two witnesses stand by:
one in our process group, and one in a group of its own, which only a sweep of the cgroup reaches.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections import Counter, deque
from typing import NamedTuple, NoReturn

from jobacct.collector.host import procfs
from jobacct.collector.host.starter import ALL_SIGNALS
from jobacct.collector.launch.launcher import Launcher
from jobacct.collector.launch.witness import Sent, SignalWitness
from jobacct.collector.step.outcome import ENDING_SIGNALS

_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_ABOUT_US = {signal.SIGCHLD, signal.SIGXCPU}  # when the kernel sends them
_QUEUED = -1  # SI_QUEUE
_SWEEP_S = 0.05  # for a sweep that has reached us to reach the witnesses
_PAUSE_S = 0.005
_MEANT_FOR_THE_TASKS_S = 0.5  # a signal that comes this soon after their end
_LAST_WRITES_S = 3
_TO_STOP_S = 2  # a job that stops later than this after Ctrl-Z does so for another reason


class _Arrival(NamedTuple):
    sent: Sent
    at_s: float
    value: int | None  # from sigqueue


def hold_signals() -> None:
    """Call before any thread starts, since threads inherit the mask."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, there would be no status to wait for
    signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)


class _Sightings:
    """What one witness has seen. Copies of a signal that come close together merge, except for the real-time ones."""

    def __init__(self, witness: SignalWitness) -> None:
        self.witness = witness
        self._counts: Counter[Sent] = Counter()
        self._last_s: dict[Sent, float] = {}

    def add(self, seen: list[Sent], now: float) -> None:
        self._counts.update(seen)
        self._last_s |= dict.fromkeys(seen, now)

    def covers(self, arrival: _Arrival) -> bool:
        """Ask once."""
        if arrival.sent[0] < signal.SIGRTMIN:
            return self._last_s.get(arrival.sent, 0) >= arrival.at_s
        self._counts[arrival.sent] -= (seen := self._counts[arrival.sent] > 0)
        return seen

    def forget(self) -> None:
        self._counts.clear()
        self._last_s.clear()


class Relay:
    """Make it while the tasks are held. It then works until the process exits."""

    def __init__(self, launcher: Launcher) -> None:
        self.hurried = False  # what the tasks left running is to be killed now
        self.late: int | None = None  # an ending signal that came when the tasks had long gone
        self._launcher, self._line = launcher, deque[_Arrival]()
        self._lock, self._settled = threading.Lock(), threading.Event()
        self._asked_to_stop: _Arrival | None = None
        self._asked_to_end = self._is_over = False
        self._ended_s: float | None = None
        self._sightings: list[_Sightings] = []
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:  # without them a signal may come twice
            if leaf := launcher.step.open_leaf():
                held.callback(leaf.close)
            for own_group in (False, True):
                self._sightings.append(_Sightings(SignalWitness(leaf, own_group)))
        self._thread = threading.Thread(target=self._loop, name="jobacct-signals", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._dismiss_witnesses()
            raise
        launcher.after_reaping = self.wake
        self.settle()

    def settle(self) -> None:
        """Wait until every signal that has come so far is passed on."""
        self._settled.clear()
        self.wake()
        self._settled.wait(10 * _SWEEP_S)

    def wake(self) -> None:
        signal.pthread_kill(self._thread.ident or 0, signal.SIGCHLD)

    def tasks_ended(self) -> None:
        self._ended_s = time.monotonic()
        self.settle()

    def step_ended(self) -> None:
        """Before its cgroups are removed."""
        with self._lock:
            self._dismiss_witnesses()
            self._is_over = True

    def _dismiss_witnesses(self) -> None:
        while self._sightings:
            self._sightings.pop().witness.close()

    def _loop(self) -> NoReturn:
        while True:
            # A timed wait is no good: if we are stopped until after its end, Python returns a signal that never came.
            first = None if self._line else signal.sigwaitinfo(ALL_SIGNALS)
            if not first:
                time.sleep(_PAUSE_S)
            with self._lock, contextlib.suppress(Exception):
                self._collect(first)
                while self._line and time.monotonic() >= self._line[0].at_s + _SWEEP_S:
                    self._pass_on(self._line.popleft())
                self._reap_strays()
                if not self._line:
                    for sightings in self._sightings:
                        sightings.forget()
                    self._settled.set()
                    self._stop_with_the_job()

    def _collect(self, first: signal.struct_siginfo | None) -> None:
        """Ours and the witnesses', in turn, until whatever they have seen has reached us too."""
        seen, deadline = [list[Sent]() for _ in self._sightings], time.monotonic() + _SWEEP_S
        self._take_pending(first)
        while self._line:
            for found, sightings in zip(seen, self._sightings, strict=True):
                found += sightings.witness.take()
            if not self._take_pending(None) or time.monotonic() > deadline:
                break
        for found, sightings in zip(seen, self._sightings, strict=True):
            sightings.add(found, time.monotonic())

    def _take_pending(self, first: signal.struct_siginfo | None) -> bool:
        came, deadline = False, time.monotonic() + _SWEEP_S
        while time.monotonic() < deadline and (info := first or signal.sigtimedwait(ALL_SIGNALS, 0)):
            first, number, by_kernel = None, info.si_signo, info.si_code > 0
            if number in _ABOUT_US if by_kernel else info.si_pid == os.getpid():
                continue
            if number == signal.SIGCONT or number in _STOPPING:  # each cancels the other, as in the kernel
                undone = _STOPPING if number == signal.SIGCONT else {signal.SIGCONT}
                self._line = deque(arrival for arrival in self._line if arrival.sent[0] not in undone)
            value = info.si_status if info.si_code == _QUEUED else None  # the two share their place
            self._line.append(_Arrival((number, 0 if by_kernel else info.si_pid), time.monotonic(), value))
            came = True
        return came

    def _pass_on(self, arrival: _Arrival) -> None:
        launcher, number, group = self._launcher, arrival.sent[0], os.getpgrp()
        to_group, to_all, *_ = *(sightings.covers(arrival) for sightings in self._sightings), False, False
        ends = number in ENDING_SIGNALS and not launcher.request.caller.ignores(number)
        if number == signal.SIGCONT or number in _STOPPING:
            self._asked_to_stop = arrival if number in _STOPPING else None
        if ends and self._ended_s is not None and arrival.at_s > self._ended_s + _MEANT_FOR_THE_TASKS_S:
            self.late, self.hurried = number, self._asked_to_end
        self._asked_to_end |= ends
        if self._is_over:
            if ends:
                give_up(number)
        elif ends and not to_all and not to_group:
            launcher.tell(lambda step: step.signal(number))
        else:
            if not to_all:
                launcher.to_mains(lambda pid: _send(pid, arrival, group if to_group else None))
            if ends:
                launcher.tell(lambda step: step.asked_to_end(number, None if to_all else group))

    def _reap_strays(self) -> None:
        """A subreaper gets orphans, as a container's init does. A task that has exited hides them until `wake`."""
        deadline = time.monotonic() + _SWEEP_S
        with contextlib.suppress(ChildProcessError):
            while not self._is_over and (info := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if self._launcher.owns(info.si_pid):
                    return
                for witness in (sightings.witness for sightings in self._sightings):
                    witness.pid = None if witness.pid == info.si_pid else witness.pid
                self._launcher.reap_stray(info.si_pid)
                if time.monotonic() > deadline:  # signals must not wait for a job that makes them without end
                    self.wake()
                    return

    def _stop_with_the_job(self) -> None:
        """Ctrl-Z. A stopped collector enforces nothing, so whatever the terminal did not stop is frozen meanwhile."""
        asked, launcher = self._asked_to_stop, self._launcher
        if not asked or time.monotonic() > asked.at_s + _TO_STOP_S:
            return
        if any(map(procfs.is_stopped, launcher.mains())) or (self._ended_s is not None and asked.at_s > self._ended_s):
            self._asked_to_stop = None
            stand_still = functools.partial(_stop_by, asked.sent[0])
            stand_still() if self._is_over else launcher.while_frozen(stand_still)


def _stop_by(number: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def _send(pid: int, arrival: _Arrival, served_group: int | None) -> None:
    if os.getpgid(pid) == served_group:
        return
    if arrival.value is None:
        os.kill(pid, arrival.sent[0])
    else:
        import ctypes

        ctypes.CDLL(None).sigqueue(pid, arrival.sent[0], ctypes.c_long(arrival.value))


def give_up(number: int) -> None:
    """For a signal after the step's end. An output that nobody reads must not keep us for ever."""
    (timer := threading.Timer(_LAST_WRITES_S, die_by, [number])).daemon = True
    timer.start()


def die_by(number: int) -> NoReturn:
    """With no core file, which could replace the job's. The first process of a container cannot, and exits."""
    with contextlib.suppress(OSError, ValueError, ImportError):
        import ctypes

        libc = ctypes.CDLL(None)
        libc.prctl(4, 0)  # PR_SET_DUMPABLE
        libc.signal(number, 0)  # SIG_DFL, which Python sets only from its main thread
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)
    os._exit(128 + number)
