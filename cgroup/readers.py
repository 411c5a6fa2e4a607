"""Typed readers for a cgroup's files, in the kernel's words and units. None means absent, never zero."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.cgroup.group import Cgroup, read_file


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


class MemoryEvents(NamedTuple):
    oom: int | None  # counted where the limit was hit
    oom_kill: int | None  # counted where the victim was


class IoStat(NamedTuple):
    rbytes: int
    wbytes: int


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
            elif device and key in IoStat._fields and value.isdecimal():
                rows.setdefault(device, [0, 0])[IoStat._fields.index(key)] += int(value)
    busy = {device: row for device, row in rows.items() if any(row)}
    lower = {below for device in busy for below in _devices_below(f"{sysfs}/dev/block/{device}")}
    top = [row for device, row in busy.items() if device not in lower]
    return IoStat(sum(row[0] for row in top), sum(row[1] for row in top))


def _devices_below(folder: str) -> list[str]:
    found = []
    try:
        for name in os.listdir(f"{folder}/slaves"):
            below = os.path.realpath(f"{folder}/slaves/{name}")
            if os.path.exists(f"{below}/partition"):  # io.stat names whole disks
                below = os.path.dirname(below)
            found += [read_file(f"{below}/dev").strip(), *_devices_below(below)]
    except OSError:
        pass
    return found
