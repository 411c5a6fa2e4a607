"""Shares each reading of the GPUs among the steps whose processes used them. docs/measurement.md gives the model."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from jobacct.collector.gpu.allocation import allocated
from jobacct.collector.gpu.device_program import read_program
from jobacct.collector.gpu.driver import Card, Client, Device
from jobacct.collector.gpu.folder import LATE_S, SILENCE, DeviceUse, StepEntry, StepUse
from jobacct.collector.gpu.owners import Owner, Owners
from jobacct.collector.gpu.totals import GpuJoules
from jobacct.collector.host import procfs

_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_PROGRAM_S = 5.0  # in which Slurm may yet attach it
_HURRY_S = 10.0
_ECHO_S = 2.0  # a device's utilisation can outlast its last process by this long
_TOO_BRIEF = "processes used it that ended before they could be placed"
_OUTSIDERS = "it was busy for processes outside every step"
_UNSEEN = "the driver names processes that this pid namespace cannot see"


@dataclass
class Followed:
    entry: StepEntry
    use: StepUse
    program: bytes | None = None  # Slurm's, for its devices

    @property
    def is_over(self) -> bool:
        return self.entry.ended_s is not None and (self.use.read_s or 0) >= self.entry.ended_s

    @property
    def awaits_reading(self) -> bool:
        return self.use.read_s is None or (self.entry.ended_s is not None and not self.is_over)


class Stretch(NamedTuple):
    """One card, since its last reading."""

    card: Card
    seconds: float
    joules: float | None
    shares: dict[str, dict[int, float]]  # of that energy, by device and pid

    @property
    def watts(self) -> float | None:
        return self.card.watts or (self.joules / self.seconds if self.joules is not None and self.seconds else None)


class GpuAttribution:
    def __init__(self) -> None:
        self._owners, self._epoch = Owners(), os.urandom(8).hex()
        self._is_contained = procfs.pid_namespace() != _FIRST_PID_NAMESPACE
        self._time, self._last = 0.0, dict[str, Card]()
        self._unseen: set[int] = set()
        self._occupied_s: dict[str, float] = {}  # when each device last had a process
        self._has_energy, self._unread = False, 0
        self.hurried_until_s = 0.0  # after a process that was too brief, more are likely to follow
        self._all_j = self._steps_j = self._other_j = 0.0
        self._by_step: dict[str, float] = {}

    def totals(self, keys: Iterable[str]) -> GpuJoules | None:
        self._by_step = {key: self._by_step.get(key, 0.0) for key in keys}
        totals = GpuJoules(
            self._epoch, self._time, self._all_j, self._steps_j, self._other_j, self._by_step, self._unread
        )
        return totals if self._has_energy else None

    def add(self, now: float, by_vendor: Mapping[str, list[Card] | str], steps: Mapping[str, Followed]) -> None:
        """`by_vendor` has a driver's cards, or why it gave none."""
        cards = [card for found in by_vendor.values() if not isinstance(found, str) for card in found]
        for card in cards:
            _add_leavers(card, self._last.get(card.uuid))
        pids: dict[int, bool] = defaultdict(bool)
        for pid, client in (item for card in cards for device in card.devices for item in device.clients.items()):
            pids[pid] |= not client.has_left
        owners = self._owners.find(now, pids, {key: step.entry for key, step in steps.items()})
        unseen = {pid for pid, is_there in pids.items() if is_there and pid not in owners and self._is_contained}
        is_late = now - self._time > min((s.entry.period_s + s.entry.timeout_s for s in steps.values()), default=0)
        stretches = {card.uuid: self._stretch(card, 0 if is_late else now - self._time) for card in cards}
        billed = {key for key, step in steps.items() if step.use.read_s == self._time}  # the others have just come
        for stretch in stretches.values():
            self._share_energy(stretch, owners, billed)
        devices = (device for card in cards for device in card.devices)
        strays = {device.gpu.uuid: cause for device in devices if (cause := self._strays(now, device, owners))}
        if _TOO_BRIEF in strays.values():
            self.hurried_until_s = now + _HURRY_S
        for key, step in steps.items():
            tasks = {pid: owner.tasks[key] for pid, owner in owners.items() if key in owner.tasks}
            found = [by_vendor[vendor] for vendor in step.entry.vendors]
            ours = [stretches[card.uuid] for one in found if not isinstance(one, str) for card in one]
            if key not in billed:
                ours = [one._replace(seconds=0, joules=one.joules and 0) for one in ours]
            passed_s = now - (step.use.read_s or step.entry.since_s)
            gaps = {cause for cause in found if isinstance(cause, str)}
            if len(gaps) < len(found):
                _take_stock(step, [one.card for one in ours], now)
            gaps |= _add_use(step.use, ours, tasks, passed_s, unseen & self._unseen, strays if key in billed else {})
            if (is_late or key not in billed) and (step.use.read_s or passed_s > LATE_S):
                gaps.add(SILENCE)
            for cause in gaps:
                step.use.gaps_s[cause] = step.use.gaps_s.get(cause, 0) + passed_s
            step.use.read_s, step.use.gap_s = now, step.use.gap_s + passed_s * bool(gaps)
        self._time, self._unseen = now, unseen
        self._unread = sum(
            one.joules is None and any(device.problem for device in one.card.devices) for one in stretches.values()
        )
        self._unread += sum(isinstance(found, str) for found in by_vendor.values())
        self._last = {card.uuid: card for card in cards if not all(device.problem for device in card.devices)}

    def _strays(self, now: float, device: Device, owners: Mapping[int, Owner]) -> str | None:
        """Why work on it may be some step's, although it goes to none."""
        if not (clients := device.clients):
            is_news = now - self._occupied_s.get(device.gpu.uuid, 0) > _ECHO_S
            return _TOO_BRIEF if device.pooled_busy and is_news else None
        self._occupied_s[device.gpu.uuid] = now
        busy = [pid for pid, client in clients.items() if (device.pooled_busy if client.busy is None else client.busy)]
        if any(clients[pid].has_left and pid not in owners for pid in busy):
            return _TOO_BRIEF
        return _OUTSIDERS if any(pid in owners and not owners[pid].tasks for pid in busy) else None

    def _stretch(self, card: Card, seconds: float) -> Stretch:
        last = self._last.get(card.uuid)
        joules = None if card.joules is None and card.watts is None else 0.0
        if last and seconds and card.joules is not None and last.joules is not None and card.joules >= last.joules:
            joules = card.joules - last.joules
        elif last and card.watts is not None:
            joules = seconds * (card.watts + (last.watts or card.watts)) / 2
        return Stretch(card, seconds if last else 0, joules, energy_shares(card))

    def _share_energy(self, stretch: Stretch, owners: Mapping[int, Owner], billed: set[str]) -> None:
        if stretch.joules is None:
            return
        self._has_energy, self._all_j = True, self._all_j + stretch.joules
        shares = [item for by_pid in stretch.shares.values() for item in by_pid.items()]
        if not shares and any(device.pooled_busy for device in stretch.card.devices):
            self._other_j += stretch.joules
        for pid, share in shares:
            keys = billed.intersection(owners[pid].tasks if pid in owners else ())
            self._steps_j += stretch.joules * share * bool(keys)
            self._other_j += stretch.joules * share * (not keys)
            for key in keys:
                self._by_step[key] = self._by_step.get(key, 0) + stretch.joules * share


def _add_leavers(card: Card, last: Card | None) -> None:
    """A process that has gone since the last reading was there for a part of the interval, with a sample or without."""
    before = {device.gpu.uuid: device.clients for device in last.devices} if last else {}
    for device in card.devices:
        for pid, client in before.get(device.gpu.uuid, {}).items():
            if not client.has_left and pid not in device.clients:
                device.clients[pid] = Client(0, None if client.busy is None else 0, has_left=True)


def energy_shares(card: Card) -> dict[str, dict[int, float]]:
    """They add up to 1, if the card has any process. Those that only hold memory get some only if none is busy."""
    busy: dict[str, dict[int, float]] = {}
    for device in card.devices:
        pooled = sum(client.busy is None for client in device.clients.values())
        each = (1 if device.pooled_busy is None else device.pooled_busy) / (pooled or 1)
        rates = {pid: each if client.busy is None else client.busy for pid, client in device.clients.items()}
        busy[device.gpu.uuid] = {pid: rate * device.size for pid, rate in rates.items()}
    if not any(any(by_pid.values()) for by_pid in busy.values()):
        busy = {one.gpu.uuid: {pid: one.size / len(one.clients) for pid in one.clients} for one in card.devices}
    total = sum(sum(by_pid.values()) for by_pid in busy.values())
    return {uuid: {pid: weight / total for pid, weight in by_pid.items()} for uuid, by_pid in busy.items()}


def _take_stock(step: Followed, cards: list[Card], now: float) -> None:
    entry, use = step.entry, step.use
    use.found = dict(Counter(one.gpu.name or "GPU" for card in cards for one in card.devices if not one.problem))
    if use.allocated is None or now - entry.since_s < _PROGRAM_S:
        if entry.cgroup and not step.program and (use.read_s is None or now - entry.since_s < _PROGRAM_S):
            step.program = read_program(entry.cgroup)
        use.allocated = allocated(cards, entry.given, step.program)


def _add_use(
    use: StepUse,
    stretches: list[Stretch],
    tasks: Mapping[int, str | None],
    passed_s: float,
    unseen: set[int],
    strays: Mapping[str, str],
) -> set[str]:
    """`tasks` has the step's processes. Returns the causes of what was missed."""
    gaps, missed = set(), {uuid: passed_s for tallies in (use.tallies, *use.tasks.values()) for uuid in tallies}
    for tallies in (use.tallies, *use.tasks.values()):
        for gpu in (tally.gpu for tally in tallies.values()):
            gpu.busy_percent = gpu.memory_bytes = gpu.watts = gpu.celsius = None
    for stretch, device in ((one, device) for one in stretches for device in one.card.devices):
        uuid, pids = device.gpu.uuid, device.clients.keys() & tasks.keys()
        is_listed = pids or uuid in use.tallies or uuid in (use.allocated or ())
        problem = device.problem or (_UNSEEN if not pids and unseen & device.clients.keys() else None)
        stray = None if pids else strays.get(uuid)
        if problem and (is_listed or use.allocated is None):
            gaps.add(f"GPU {device.gpu.index}: {problem}")
        elif stray and (uuid in (use.allocated or ()) or (stray == _TOO_BRIEF and use.allocated is None)):
            gaps.add(f"GPU {device.gpu.index}: {stray}")  # as a container's are, which a daemon starts for the step
        if not is_listed:
            continue
        if uuid not in use.tallies:
            use.tallies[uuid] = DeviceUse(replace(device.gpu))
        missed[uuid] = passed_s if problem or stray == _TOO_BRIEF else passed_s - stretch.seconds
        if not problem:
            _tally(use.tallies[uuid], stretch, device, pids)
            by_task: dict[str, list[int]] = {task: [] for task, tallies in use.tasks.items() if uuid in tallies}
            for pid in pids:
                if task := tasks[pid]:
                    by_task.setdefault(task, []).append(pid)
            for task, its in by_task.items():
                _tally(
                    use.tasks.setdefault(task, {}).setdefault(uuid, DeviceUse(replace(device.gpu))),
                    stretch,
                    device,
                    its,
                )
    for uuid, tally in use.tallies.items():
        tally.missed_s += missed[uuid]
    return gaps


def _tally(tally: DeviceUse, stretch: Stretch, device: Device, pids: Collection[int]) -> None:
    gpu, clients = tally.gpu, [device.clients[pid] for pid in pids]
    share, busy = sum(stretch.shares[gpu.uuid][pid] for pid in pids), busy_of(device, pids)
    tally.held_s += stretch.seconds * bool(pids)
    if busy is None:
        tally.unknown_s += stretch.seconds
    else:
        gpu.busy_s, gpu.busy_percent = (gpu.busy_s or 0) + busy * stretch.seconds, round(busy * 100, 3)
    held = [client.memory_bytes for client in clients if not client.has_left]
    gpu.memory_bytes = None if None in held else sum(filter(None, held))
    if held and gpu.memory_bytes is not None:
        gpu.memory_peak_bytes = max(gpu.memory_peak_bytes or 0, gpu.memory_bytes, *(one.peak_bytes for one in clients))
    elif not tally.was_used:
        gpu.memory_peak_bytes = None if pids else 0
    tally.was_used |= bool(pids)
    if stretch.joules is not None:
        gpu.joules = (gpu.joules or 0) + stretch.joules * share
    gpu.watts, gpu.celsius = stretch.watts and round(stretch.watts * share, 3), stretch.card.celsius


def busy_of(device: Device, pids: Collection[int]) -> float | None:
    """The part of the time in which these processes kept it busy. None if theirs cannot be told from others'."""
    pooled = {pid for pid, client in device.clients.items() if client.busy is None}
    busy = sum(device.clients[pid].busy or 0 for pid in pids)
    if not pooled.isdisjoint(pids):
        if device.pooled_busy is None or (device.pooled_busy and not pooled.issubset(pids)):
            return None
        busy += device.pooled_busy
    return min(busy, 1)
