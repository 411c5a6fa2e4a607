"""One meter's part in the node's sampling. Every meter has a thread; the one that holds the lease samples for all."""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.meter import Subject
from jobacct.collector.energy.attribution import Activity, Attribution, Share
from jobacct.collector.energy.catalog import Choice
from jobacct.collector.energy.gpu_energy import GpuEnergy
from jobacct.collector.energy.shared import BusyError, SharedAttribution
from jobacct.collector.energy.source import BadReadingError, read_words
from jobacct.collector.gpu.totals import read_totals

_QUICK_INTERVAL_S = 1.0
_SLOW_INTERVAL_S = 2.0
_STANDBY_INTERVAL_S = 5.0
_SLOW_SHORTEST_S = 0.05
_FIRST_READING_S = {"hwmon": 0.25}  # how long the end of a step may wait for one. Other sources take longer to start
_LONGEST_SLEEP_S = 1.0  # a meter that joins may want a shorter interval
_SLOW_LEASE_S = 2.5  # longer than a sleep, and than the wait for a reader to end
_FAULTS = (OSError, JobacctError, BusyError)


def _cgroup_cpu_s(folder: str) -> float | None:
    try:
        words = read_words(f"{folder}/cpu.stat")
        return int(words[words.index("usage_usec") + 1]) / 1e6
    except (OSError, ValueError, IndexError):
        return None


class Sampler:
    """Safe from any thread. No method raises, and only `stop` may wait for a sensor: `fault` has what went wrong."""

    def __init__(self, choice: Choice, settings: Settings, interval: float | None, subject: Subject | None) -> None:
        self.name = choice.name
        self.fault: str | None = None
        self._choice, self._settings = choice, settings
        self._idle_watts = None if choice.stands_by else settings.energy_idle_watts  # it was measured on the other
        if choice.quick:
            self._interval = interval or (_STANDBY_INTERVAL_S if choice.stands_by else _QUICK_INTERVAL_S)
        else:
            self._interval = max(interval or _SLOW_INTERVAL_S, _SLOW_SHORTEST_S)
        self._step, cgroup, self._passive = (subject or Subject(""))[:3]
        self._cgroup = cgroup and os.path.abspath(cgroup)
        self._guard = threading.Lock()  # the mutex in the file keeps out other meters, not this one's other threads
        self._running = False
        self._joined = False
        self._missing = True  # from the shared state
        self._last: tuple[Attribution, Share] | None = None
        self._unchanged: tuple[object, float] = None, 0.0  # the file that we last saved, and when a sample is due

    def start(self) -> None:
        """A passive meter has no thread. It relies on another, which outlasts it, to sample."""
        cpu_s = _cgroup_cpu_s(self._cgroup) if self._cgroup else None
        cgroup = None if cpu_s is None else self._cgroup
        self._started = time.monotonic()
        self._own = Share(self._started, self._interval, cgroup, cpu_s or 0.0)
        if self._choice.gpus:
            self._own.step, self._own.gpu_period_s = self._step, self._settings.gpu_period
        with self._guard, self._noting_faults(), contextlib.ExitStack() as undo:
            choice = self._choice
            self._shared = SharedAttribution(choice.name, repr((choice.identity, choice.stands_by, choice.gpus)))
            undo.callback(self._shared.close)
            self._wake = os.eventfd(0)
            undo.callback(os.close, self._wake)
            with self._noting_faults(), self._locked():  # should this fail, the thread tries again
                pass
            if not self._passive:
                threading.Thread(target=self._run, name="jobacct-energy", daemon=True).start()
            self._running = True
            undo.pop_all()

    def update(self) -> None:
        """Take a sample now, if the source is one that cannot hang."""
        with self._guard, self._noting_faults():
            if self._running and self._choice.quick:
                with self._locked() as state:
                    self._sample(state, state.shares)

    def view(self, extended: bool = True) -> tuple[Attribution, Share] | None:
        """A private copy of the state: up to this moment, or only to the last sample. It takes no lock on the node."""
        with self._guard, self._noting_faults():
            if not self._running:
                return self._last
            if self._passive and self._missing:
                with self._locked():
                    pass
            key, state = self._shared.key, self._shared.load()
            self._missing = not state or key not in state.shares
            if state and not self._missing:
                self._own = replace(state.shares[key])
                if extended:
                    self._sample(state, [key])
                    self._extend(state)
                self._last, self.fault = (state, state.shares[key]), None
        return self._last

    def mark_end(self) -> None:
        """Readings that come between now and `stop` count only for the time until now."""
        with self._guard, contextlib.suppress(*_FAULTS):
            if self._running:
                with self._locked() as state:
                    share = state.shares[self._shared.key]
                    share.until = share.until or self._sample_now(state)

    def stop(self) -> None:
        view = self.view()  # in case the lock cannot be had
        if self._running and view and view[0].opening and (patience_s := _FIRST_READING_S.get(self._choice.name)):
            self.mark_end()
            deadline = time.monotonic() + patience_s
            while (view := self.view(extended=False)) and view[0].opening and time.monotonic() < deadline:
                time.sleep(0.001)
        with self._guard:
            if not self._running:
                return
            self._running, key = False, self._shared.key
            with contextlib.suppress(*_FAULTS), self._locked() as state:
                self._sample(state, state.shares)
                copy = Attribution.from_dict(state.to_dict())
                self._extend(copy)
                self._last = (copy, copy.shares[key])
                state.remove_share(key, copy.shares[key])
            self._shared.close()
            os.close(self._wake) if self._passive else os.eventfd_write(self._wake, 1)

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except (*_FAULTS, RuntimeError) as error:  # RuntimeError: no thread is to be had
            self.fault = str(error)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Attribution]:
        """The node's state, locked, with this meter in them and the dead taken out; saved afterwards."""
        shared = self._shared
        with shared.mutex():
            state = shared.load()
            if state:
                state.shares = {key: share for key, share in state.shares.items() if shared.is_alive(key)}
            if not state or not state.shares:
                state = Attribution(self._choice.name, time.monotonic(), self._idle_watts)
                _, state.busy_s, _, totals = self._activity(state, ())
                state.gpus = GpuEnergy(totals, looked_at=state.time, read_to=state.time)
            if shared.key not in state.shares:
                self._join(state)
            yield state
            shared.save(state)
            self._unchanged = shared.stamp(), state.time + state.interval()
            self._missing = False

    def _join(self, state: Attribution) -> None:
        share, now = self._own, self._sample_now(state)
        if self._joined or self.fault:  # late, or the file was lost: the time since is a gap
            share.seen_s, share.problem = now - self._started, self.fault or "the node's energy file was lost"
            share.cpu_s = (share.cgroup and _cgroup_cpu_s(share.cgroup)) or share.cpu_s
        state.shares[self._shared.key] = replace(share, since=now)
        self._joined = True

    def _activity(self, state: Attribution, keys: Iterable[str]) -> Activity:
        user, nice, system, _, _, irq, softirq = map(int, read_words("/proc/stat")[1:8])
        readings = {key: _cgroup_cpu_s(folder) for key in keys if (folder := state.shares[key].cgroup)}
        return Activity(
            os.sysconf("SC_NPROCESSORS_ONLN"),
            (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK"),
            {key: seconds for key, seconds in readings.items() if seconds is not None},
            read_totals() if self._choice.gpus else None,
        )

    def _sample_now(self, state: Attribution) -> float:
        """The time at which a share is to begin or end: that of a counter's reading, if one can be had."""
        self._sample(state, state.shares)
        return state.time if state.counters and self._choice.quick and not state.problem else time.monotonic()

    def _sample(self, state: Attribution, keys: Iterable[str]) -> None:
        """Read what cannot hang. Do so after the state is loaded, or an older counter would pass for a wrap."""
        if not self._choice.quick:
            if self._choice.gpus:
                state.follow_gpus(time.monotonic(), read_totals())
            return
        activity = self._activity(state, keys)
        try:
            sample = self._choice.quick.read()
        except BadReadingError as error:
            state.add_failure(time.monotonic(), str(error), activity)
        else:
            self._name(state, sample.detail, sample.scope)
            if sample.counters:
                state.add_counters(time.monotonic(), sample.counters, activity)
            else:
                state.add_gpus_alone(time.monotonic(), activity)

    def _name(self, state: Attribution, detail: str, scope: str | None) -> None:
        state.source, state.scope = f"{self._choice.name}:{detail}".removesuffix(":"), scope

    def _extend(self, state: Attribution) -> None:
        is_behind = (state.shares[self._shared.key].until or 0) > state.time or not state.is_fresh(time.monotonic())
        if not self._choice.quick or state.problem or is_behind:
            state.extend(time.monotonic(), self._activity(state, [self._shared.key]))

    def _add_reply(self, state: Attribution, reply: dict[str, Any]) -> None:
        activity = self._activity(state, state.shares)
        if "error" in reply:
            state.add_failure(time.monotonic(), reply["error"], activity)
        elif reply["time"] > state.time:  # not so if this process was stopped, and another sampled meanwhile
            self._name(state, reply["detail"], reply["scope"])
            if "counters" in reply:
                state.add_counters(reply["time"], reply["counters"], activity)
            else:
                state.add_watts(reply["time"], reply["watts"], activity)
            state.query_s, state.memo = reply["took_s"], reply.get("memo")

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the launcher's threads
        reader, reply = None, None
        stopped = select.poll()
        stopped.register(self._wake, select.POLLIN)
        try:
            while True:
                state, until = None, time.monotonic() + _LONGEST_SLEEP_S
                with self._guard, self._noting_faults():
                    if not self._running:
                        return
                    state, until = self._take_turn(reply)
                reply = None
                if state and not self._choice.quick:
                    from jobacct.collector.energy.reader import open_reader

                    with self._noting_faults():
                        reader = reader or open_reader(self._choice.name, self._settings)
                        interval = _SLOW_SHORTEST_S if state.opening else state.interval()
                        if not reader.busy and reader.next_query_at(interval) <= time.monotonic():
                            reader.ask(state.memo)
                        if reader.busy:
                            reply = reader.collect(_LONGEST_SLEEP_S, self._wake)
                            continue
                        until = min(until, reader.next_query_at(interval))
                elif reader:
                    reader.close()
                stopped.poll(max(until - time.monotonic(), 0.001) * 1000)
        except Exception as error:
            self.fault = f"the sampler failed: {error!r}"
        finally:
            if reader:
                reader.close()
            with self._guard:
                if not self._running:
                    os.close(self._wake)

    def _take_turn(self, reply: dict[str, Any] | None) -> tuple[Attribution | None, float]:
        """The node's state, if this meter is the sampler, and when to look again."""
        if not self._missing and (until := self._shared.leased_until()) > time.monotonic():
            if not self._choice.quick:  # the holder may leave early, and power that nobody samples is lost
                until = min(until, time.monotonic() + max(self._interval / 2, 0.25))
            return None, until
        stamp, due = self._unchanged
        if self._choice.quick and due > time.monotonic() + _LONGEST_SLEEP_S:  # hundreds of shares are slow to load
            with self._shared.mutex():
                if stamp == self._shared.stamp() and self._shared.leased_until() <= (now := time.monotonic()):
                    self._shared.lease(now + 2 * _LONGEST_SLEEP_S)
                    return None, now + _LONGEST_SLEEP_S
        with self._locked() as state:
            now, interval = time.monotonic(), state.interval()
            if (until := self._shared.leased_until()) > now:
                return None, until
            if not self._choice.quick:
                if reply:
                    self._add_reply(state, reply)
                self._shared.lease(now + _SLOW_LEASE_S)
                return state, now + _LONGEST_SLEEP_S
            if now >= state.time + interval:
                self._sample(state, state.shares)
            sleep_s = min(interval, _LONGEST_SLEEP_S)
            self._shared.lease(now + 2 * sleep_s)
            due = state.time + interval
            return state, min(due, now + sleep_s) if due > now else now + sleep_s
