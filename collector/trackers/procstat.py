"""What the trackers read from /proc beyond psutil's reach. A process that has gone, or is closed to us, gives None."""

import os
import time
from typing import NamedTuple

from jobacct.collector.core.record import Process
from jobacct.collector.host import procfs
from jobacct.collector.host.procfs import Stat, living_thread, thread_ids
from jobacct.collector.trackers.table import Node, ProcessTable

# With PR_SET_MM_MAP, any process can make its `cmdline` or `environ` as long as its address space.
_MOST_ARGV_BYTES = 1024  # as the BPF tracker keeps
_MOST_ENVIRONMENT_BYTES = 6 << 20  # all that execve takes


class IoCounters(NamedTuple):
    read_bytes: int
    write_bytes: int
    block_read_bytes: int
    block_write_bytes: int  # pages dirtied, less those deleted before they were written


class MemorySizes(NamedTuple):
    rss_bytes: int
    peak_rss_bytes: int
    anon_bytes: int
    virtual_bytes: int
    virtual_peak_bytes: int
    mapped_bytes: int
    swap_bytes: int
    table_bytes: int
    hugetlb_bytes: int

    @property
    def beside_bytes(self) -> int:
        return self.mapped_bytes + self.swap_bytes + self.hugetlb_bytes


def read_io(pid: int, tid: int | None = None) -> IoCounters | None:
    """A process's file adds in its ended threads and every child that it has reaped; a thread's does not."""
    if len(f := (procfs.read(pid, "io" if tid is None else f"task/{tid}/io") or b"").split()) < 14:
        return None
    return IoCounters(int(f[1]), int(f[3]), int(f[9]), int(f[11]) - int(f[13]))


def read_memory(tid: int) -> MemorySizes | None:
    status = procfs.read(tid, "status")
    found = procfs.sizes(status, b"VmRSS", b"VmHWM", b"RssAnon", b"VmSize", b"VmPeak", b"RssFile", b"VmSwap", b"VmPTE")
    return MemorySizes._make([*found, sum(procfs.sizes(status, b"HugetlbPages") or ())]) if found else None


def cpu_clock_s(pid: int) -> float | None:
    """The run time of all the process's threads, to the nanosecond. The id is what clock_getcpuclockid(3) makes."""
    try:
        return round(time.clock_gettime(~pid << 3 | 2), 6)
    except OSError:
        return None


def read_argv(tid: int, most_bytes: int = _MOST_ARGV_BYTES) -> tuple[list[str] | None, bool]:
    """The arguments, and whether they were cut short."""
    data = procfs.read(tid, "cmdline", most_bytes + 1) or b""
    words = os.fsdecode(data[:most_bytes]).removesuffix("\0").split("\0")
    return words if data else None, len(data) > most_bytes


def read_environment(pid: int) -> bytes:
    return procfs.read(pid, "environ", _MOST_ENVIRONMENT_BYTES) or b""


def raise_peak(process: Process, rss_bytes: int) -> None:
    process.peak_rss_bytes = max(process.peak_rss_bytes or 0, rss_bytes) or None


def own_io(stat: Stat) -> IoCounters | None:
    """Without children. Once it has reaped one, its ended threads are left out too: the kernel mixes the two."""
    if not stat.has_reaped:
        io, later = read_io(stat.pid), procfs.status(stat.pid)  # it may have reaped one since `stat`
        if later and not later.has_reaped:
            return io
    threads = [io for tid in thread_ids(stat.pid) if (io := read_io(stat.pid, tid))]
    return IoCounters(*map(sum, zip(*threads, strict=True))) if threads else None


def running_threads(pid: int) -> dict[int, tuple[Stat, IoCounters]]:
    """By id, without those that have begun to exit: their counters come, or have come, in an event."""
    readings = ((tid, read_io(pid, tid), procfs.status(pid, tid)) for tid in thread_ids(pid))
    return {tid: (stat, io or IoCounters(0, 0, 0, 0)) for tid, io, stat in readings if stat and not stat.exiting}


def weigh(table: ProcessTable, node: Node, memory: MemorySizes) -> None:
    raise_peak(node.process, memory.peak_rss_bytes)
    table.weigh(node, memory.rss_bytes, memory.mapped_bytes, memory.hugetlb_bytes, memory.swap_bytes)


def refresh(table: ProcessTable, node: Node, stat: Stat) -> MemorySizes | None:
    """Bring a living process's line of the tree up to date."""
    process = node.process
    process.comm, process.cpu_s = stat.comm, cpu_clock_s(stat.pid) or process.cpu_s
    if io := own_io(stat):
        process.read_bytes = max(process.read_bytes or 0, io.read_bytes)
        process.write_bytes = max(process.write_bytes or 0, io.write_bytes)
    if memory := read_memory(living_thread(stat)):
        weigh(table, node, memory)
    return memory
