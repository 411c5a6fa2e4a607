"""Typed readers for a cgroup's files, in the kernel's words and units. None means absent, never zero."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jobacct.cgroup.group import Cgroup, read_file

_IO_KEYS = ("rbytes", "wbytes")
_LOOP = "7:"  # what passes on from a loop device to a disk is in that disk's row


class CpuStat(NamedTuple):
    usage_usec: int | None
    user_usec: int | None
    system_usec: int | None
    throttled_usec: int | None


class MemoryStat(NamedTuple):
    anon: int | None
    shmem: int | None
    file: int | None  # includes shmem
    pgmajfault: int | None
    inactive_anon: int | None
    active_anon: int | None
    unevictable: int | None
    pagetables: int | None
    kernel_stack: int | None
    sock: int | None
    slab_unreclaimable: int | None
    slab_reclaimable: int | None
    file_dirty: int | None


class MemoryEvents(NamedTuple):
    oom: int | None  # counted where the limit was hit
    oom_kill: int | None  # counted where the victim was


class IoStat(NamedTuple):
    rbytes: int
    wbytes: int
    rbytes_exact: bool  # False: a disk is used both directly and through a stack, and the two are told apart by a model
    wbytes_exact: bool


class _Stack(NamedTuple):
    """What lies below a dm or md device."""

    disks: dict[str, bool]  # whether it has the whole of each, which then has no other user
    copies: bool  # a write may go to more than one


class Stall(NamedTuple):
    some_usec: int | None
    full_usec: int | None


def _keyed(cgroup: Cgroup, name: str, keys: tuple[str, ...]) -> Iterator[int | None]:
    text = "\n" + (cgroup.read(name) or "")
    for key in keys:
        value = text.partition(f"\n{key} ")[2].partition("\n")[0]
        yield int(value) if value.isdecimal() else None


def read_cpu_stat(cgroup: Cgroup) -> CpuStat:
    return CpuStat(*_keyed(cgroup, "cpu.stat", CpuStat._fields))


def read_memory_stat(cgroup: Cgroup) -> MemoryStat:
    return MemoryStat(*_keyed(cgroup, "memory.stat", MemoryStat._fields))


def read_memory_events(cgroup: Cgroup, local: bool = False) -> MemoryEvents:
    return MemoryEvents(*_keyed(cgroup, "memory.events.local" if local else "memory.events", MemoryEvents._fields))


def read_number(cgroup: Cgroup, name: str) -> int | None:
    """A file of one number, such as memory.peak, memory.swap.current, pids.peak or memory.max ("max" is None)."""
    text = (cgroup.read(name) or "").strip()
    return int(text) if text.isdecimal() else None


def read_pressure(cgroup: Cgroup, resource: str) -> Stall:
    totals = {}
    for line in (cgroup.read(f"{resource}.pressure") or "").splitlines():
        if (total := line.rpartition("total=")[2]).isdecimal():
            totals[line.partition(" ")[0]] = int(total)
    return Stall(totals.get("some"), totals.get("full"))


def read_io_stat(cgroup: Cgroup, sysfs: str = "/sys") -> IoStat | None:
    """Block I/O, with a stack of dm or md devices counted once, at its top."""
    text = cgroup.read("io.stat")
    if text is None:
        return None
    rows: dict[str, list[int]] = {}
    for line in text.splitlines():
        device = None  # a device with no counters shares its line with the next
        for word in line.split():
            key, equals, value = word.partition("=")
            if not equals:
                device = word
            elif device and key in _IO_KEYS and value.isdecimal():
                rows.setdefault(device, [0, 0])[_IO_KEYS.index(key)] += int(value)
    busy = {device: row for device, row in rows.items() if any(row) and not device.startswith(_LOOP)}
    stacks = {device: _stack_below(f"{sysfs}/dev/block/{device}", busy) for device in busy}
    rbytes, rbytes_exact = _count_once({device: row[0] for device, row in busy.items()}, stacks, writing=False)
    wbytes, wbytes_exact = _count_once({device: row[1] for device, row in busy.items()}, stacks, writing=True)
    return IoStat(rbytes, wbytes, rbytes_exact, wbytes_exact)


def _count_once(rows: Mapping[str, int], stacks: Mapping[str, _Stack], writing: bool) -> tuple[int, bool]:
    """Take from each disk's row what a stack can have passed to it. Some drivers pass on bytes without their cgroup,
    so what is left is certain only if it is nothing, and the rows matched."""
    left, touched, unmatched = dict(rows), set(), set()
    for device, (disks, copies) in sorted(stacks.items(), key=lambda item: len(item[1].disks)):
        shared = {disk for disk, is_whole in disks.items() if rows[device] and rows[disk] and not is_whole}
        touched |= shared
        for legs in [[disk] for disk in disks] if copies and writing else [sorted(disks, key=shared.__contains__)]:
            passed = rows[device]
            for disk in legs:
                left[disk], passed = max(left[disk] - passed, 0), max(passed - left[disk], 0)
            unmatched |= shared.intersection(legs if passed else ())
    held = {disk for stack in stacks.values() for disk, is_whole in stack.disks.items() if is_whole}
    return sum(left[disk] for disk in left.keys() - held), not (unmatched or any(left[disk] for disk in touched))


def _stack_below(folder: str, busy: Collection[str]) -> _Stack:
    """The nearest of the `busy` devices below this one."""
    disks, copies = {}, not re.match("raid0|linear|$", _attribute(f"{folder}/md/level"))
    with contextlib.suppress(OSError):
        for name in os.listdir(f"{folder}/slaves"):
            below = os.path.realpath(f"{folder}/slaves/{name}")
            copies |= bool(re.search(r"_[mr]image_\d+$", _attribute(f"{below}/dm/name")))  # LVM's mirrors and RAID
            is_whole = not os.path.exists(f"{below}/partition")
            below = below if is_whole else os.path.dirname(below)  # io.stat names whole disks
            if (device := _attribute(f"{below}/dev")) in busy:
                disks[device] = is_whole
            else:
                further = _stack_below(below, busy)
                disks, copies = disks | further.disks, copies or further.copies
    return _Stack(disks, copies)


def _attribute(path: str) -> str:
    try:
        return read_file(path).strip()
    except OSError:
        return ""
