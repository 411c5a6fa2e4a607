"""A step's bytes by file system and through sockets, from what bpf/traffic.h keeps."""

import functools
import os
from typing import Any

from jobacct.bpf import kernel_types
from jobacct.bpf.hooks import Hooks
from jobacct.bpf.libbpf import ffi
from jobacct.collector.config import Settings
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Filesystem, Source
from jobacct.collector.host.mounts import MountNames

_Pair = tuple[int, int]  # bytes read and written, or received and sent
_Name = tuple[str | None, str | None]  # a mount and its type

_SOCKETS, _ELSEWHERE = -1, -2  # beside the devices' numbers
_MOST_NAMES = 64
# Their files are the kernel's own words, and no storage.
_PSEUDO = {
    *("anon_inodefs", "binfmt_misc", "bpf", "cgroup", "cgroup2", "configfs", "debugfs", "efivarfs", "fusectl"),
    *("mqueue", "nsfs", "pidfs", "proc", "securityfs", "selinuxfs", "sysfs", "tracefs"),
}


def hook_groups(settings: Settings) -> list[str]:
    return ["calls", "rings", *["files"] * settings.filesystems, *["sockets"] * settings.network]


@functools.cache
def _has_io_uring() -> bool:
    """RHEL before 9.3 is built without it."""
    return bool(kernel_types.names_among("io_kiocb"))


class Traffic:
    """Each reading is `before_pass`, a pass of the iterator, and `after_pass`."""

    def __init__(self, hooks: Hooks, watch: Any) -> None:
        self._links, self._map, self._watch = hooks.links, hooks.filesystems, watch
        self._misses = {group: self._links.misses(group) for group in ("calls", "sockets")}
        self._ended: dict[int, _Pair] = {}
        self._seen: dict[int, _Pair] = {}  # the most, since a thread that exits during a pass is missed for once
        self._devices: set[int] = set()
        self._busy: dict[int, _Name] = {}  # the devices that were in use at the last reading
        self._names: dict[int, _Name] = {}
        self._totals: dict[_Name, _Pair] = {}
        self._sockets = (0, 0)
        self._missed: set[str] = set()
        self._has_uring = self._has_untracked = False  # the watch is gone once the tracker has closed

    def before_pass(self) -> None:
        watch = self._watch
        self._ended = {device: tuple(self._map.entry(watch.handle, device).ended) for device in self._known_devices()}
        self._ended |= {_SOCKETS: tuple(watch.socket_bytes), _ELSEWHERE: tuple(watch.elsewhere)}

    def _known_devices(self) -> set[int]:
        if self._watch.filesystems > len(self._devices):
            self._devices = self._map.devices(self._watch.handle)
        return self._devices

    def after_pass(self, counts: bool = True) -> None:
        """What a first reading finds in threads that ran before the step was followed does not count."""
        watch, mounts, was_busy, self._busy = self._watch, MountNames(), self._busy, {}
        for device in self._known_devices():
            entry = self._map.entry(watch.handle, device)
            is_fresh = entry.pass_id == watch.living.pass_id
            if any(rise := self._rise(device, entry.living if is_fresh else (0, 0))) and counts:
                self._busy[device] = was_busy.get(device) or self._name(device, entry, mounts)
                self._add(self._busy[device], rise)
        self._add((None, None), self._rise(_ELSEWHERE, (0, 0)))
        rise = self._rise(_SOCKETS, watch.living.socket_bytes)
        self._sockets = _sum(self._sockets, rise) if counts else self._sockets
        self._has_uring, self._has_untracked = bool(watch.has_uring), bool(watch.untracked)
        self._missed = {group for group, before in self._misses.items() if self._links.misses(group) > before}

    def _rise(self, key: int, living: _Pair) -> _Pair:
        before, now = self._seen.get(key, (0, 0)), _sum(self._ended.get(key, (0, 0)), living)
        most = self._seen[key] = max(before[0], now[0]), max(before[1], now[1])
        return most[0] - before[0], most[1] - before[1]

    def _name(self, device: int, entry: Any, mounts: MountNames) -> _Name:
        """Asked again after each rest, in which an automounter may have given the number to another."""
        kind = os.fsdecode(ffi.string(entry.type))
        user = None if device in self._names else entry.pid  # a job's own table is its to fill, so once is enough
        found = None if kind in _PSEUDO else mounts.find(f"{device >> 20}:{device & 0xFFFFF}", user)
        self._names[device] = found or self._names.get(device, (None, kind))
        return self._names[device]

    def _add(self, name: _Name, rise: _Pair) -> None:
        if any(rise) and name[1] not in _PSEUDO:
            name = name if name in self._totals or len(self._totals) < _MOST_NAMES else (None, None)
            self._totals[name] = _sum(self._totals.get(name, (0, 0)), rise)

    def _sees(self, *groups: str) -> bool:
        return self._links.attached.issuperset(groups) and not self._missed.intersection(groups)

    def _sees_calls(self) -> bool:
        return self._sees("calls") and (self._sees("rings") or not _has_io_uring())

    def sees_every_call(self, watch: Any) -> bool:
        """A ring can complete a request with no word: when it is told to, and when it overflows."""
        return self._sees_calls() and not watch.has_uring

    def network(self, is_whole: bool) -> Figures:
        if "sockets" not in self._links.attached:
            return {}
        source = self._source(is_whole and self._sees("sockets", "calls"))
        return {"network.received_bytes": (self._sockets[0], source), "network.sent_bytes": (self._sockets[1], source)}

    def filesystems(self, is_whole: bool) -> tuple[list[Filesystem], Source] | None:
        if "files" not in self._links.attached:
            return None
        found = [Filesystem(*name, *amounts) for name, amounts in self._totals.items()]
        return found, self._source(is_whole and self._sees_calls() and not self._has_uring)

    def _source(self, is_whole: bool) -> Source:
        return "attributed" if is_whole and not self._has_untracked else "sampled"


def _sum(first: _Pair, second: _Pair) -> _Pair:
    return first[0] + second[0], first[1] + second[1]
