"""The few facts that the launch path needs from /proc. A process that has gone is routine, never an error."""

import functools
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

from jobacct.cgroup import linux

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_IS_EXITING, _FORKED_NO_EXEC = 0x4, 0x40  # PF_EXITING, PF_FORKNOEXEC
_MOST_ANCESTORS = 256


class Stat(NamedTuple):
    """One reading of a stat file, so that the counters certainly belong to the identity."""

    pid: int
    start_ticks: int  # since boot. psutil's create_time adds the boot date, which moves with the wall clock
    comm: str
    parent: int
    group: int
    session: int
    threads: int
    state: str  # of the thread that was read; a process's other threads may go on
    exiting: bool
    has_execed: bool
    has_memory: bool  # kernel threads and the dying have none
    is_loaded: bool  # False during an exec, until its arguments and environment are laid out
    has_reaped: bool
    user_s: float
    system_s: float
    major_faults: int
    reaped_user_s: float
    reaped_system_s: float
    reaped_major_faults: int
    cpu: int
    wait_status: int  # of the dead. It also reads 0 if we may not trace the process

    @property
    def key(self) -> tuple[int, int]:
        return self.pid, self.start_ticks

    @property
    def ended(self) -> bool:
        return self.state == "Z" and self.threads <= 1


def read(pid: int | str, name: str, most_bytes: int = -1) -> bytes | None:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(most_bytes)
    except OSError:
        return None


def sizes(data: bytes | None, *keys: bytes) -> list[int] | None:
    """In bytes, from lines such as "VmRSS: 4 kB". None if one is missing."""
    words = [(data or b"").partition(b"\n%b:" % key)[2].split(maxsplit=1) for key in keys]
    return [int(found[0]) * 1024 for found in words] if all(words) else None


def status(pid: int, tid: int | None = None) -> Stat | None:
    head, _, tail = (read(pid, "stat" if tid is None else f"task/{tid}/stat") or b"").rpartition(b") ")
    if len(f := tail.split()) < 50 or f[0] == b"X":  # X: being reaped, so already in its parent's counters
        return None
    return Stat(
        pid,
        start_ticks=int(f[19]),
        comm=os.fsdecode(head.partition(b"(")[2]),
        parent=int(f[1]),
        group=int(f[2]),
        session=int(f[3]),
        threads=int(f[17]),
        state=f[0].decode(),
        exiting=bool(int(f[6]) & _IS_EXITING),
        has_execed=not int(f[6]) & _FORKED_NO_EXEC,
        has_memory=f[20] != b"0",
        is_loaded=f[24] != b"0",  # `endcode`
        has_reaped=f[8] != b"0",  # no child lives without a page fault
        user_s=int(f[11]) / TICKS_PER_S,
        system_s=int(f[12]) / TICKS_PER_S,
        major_faults=int(f[9]),
        reaped_user_s=int(f[13]) / TICKS_PER_S,
        reaped_system_s=int(f[14]) / TICKS_PER_S,
        reaped_major_faults=int(f[10]),
        cpu=int(f[36]),
        wait_status=int(f[49]),
    )


def is_running(pid: int, start_ticks: int | None) -> bool:
    found = status(pid)
    return found is not None and found.start_ticks == start_ticks and not found.ended


def is_alive(pid: int) -> bool:
    """For a pid that cannot have been reused, as an unreaped child's."""
    return (found := status(pid)) is not None and not found.ended


def is_stopped(pid: int) -> bool:
    return (found := status(pid)) is not None and found.state == "T"


def process_of(tid: int) -> int | None:
    """/proc answers for a thread's id as it does for a process's."""
    return next(map(int, _words(tid, b"Tgid")), None)


def _words(pid: int, key: bytes) -> list[bytes]:
    return (read(pid, "status") or b"").partition(b"\n%b:" % key)[2].partition(b"\n")[0].split()


def user_ids(pid: int) -> list[int]:
    """Real, effective and saved."""
    return [int(word) for word in _words(pid, b"Uid")[:3]]


def signals(pid: int, kind: Literal["Blk", "Ign", "Cgt"]) -> set[int]:
    """Those that it blocks, ignores or catches."""
    mask = int((_words(pid, b"Sig" + kind.encode()) or [b"0"])[0], 16)
    return {number for number in range(1, 65) if mask >> number - 1 & 1}


def thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def living_thread(stat: Stat) -> int:
    """One that can speak for the process's memory: a leader that has exited shows none."""
    return next((tid for tid in thread_ids(stat.pid) if tid != stat.pid), stat.pid) if stat.state == "Z" else stat.pid


def send_signal(pid: int, start_ticks: int | None, number: int) -> bool:
    """To that very process, never to a newcomer with its pid. False if it has gone, or is not ours to signal."""
    try:
        handle = linux.pidfd_open(pid)
    except OSError:  # gone; or RHEL 8 or a seccomp filter, where a race of microseconds remains
        handle = None
    try:
        if not is_running(pid, start_ticks):
            return False
        os.kill(pid, number) if handle is None else linux.pidfd_send_signal(handle, number)
    except (ProcessLookupError, PermissionError):
        return False
    finally:
        if handle is not None:
            os.close(handle)
    return True


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def line_of(process: Stat) -> list[Stat]:
    """It and its ancestors."""
    line = [process]
    while len(line) < _MOST_ANCESTORS and (parent := status(line[-1].parent)):
        if parent.start_ticks > line[-1].start_ticks:
            break
        line.append(parent)
    return line


def offspring(pid: int) -> list[int]:
    """A process and its descendants, parents first."""
    return families([[pid]])[0]


def families(roots: Iterable[Iterable[int]]) -> list[list[int]]:
    """Each of these sets of processes with their descendants, from one pass over /proc."""
    children: dict[int, list[int]] = {}
    for found in filter(None, map(status, all_pids())):
        children.setdefault(found.parent, []).append(found.pid)
    for family in (whole := list(map(list, roots))):
        for member in family:
            family += children.pop(member, ())
    return whole


def is_in_parents_memory(stat: Stat) -> bool:
    """Between vfork and exec a child shows all its parent's pages as its own. Ask before reading its memory.

    The two then have the same counters, whereas fork leaves the child without most of the parent's file pages.
    """
    if stat.has_execed:
        return False
    before, own, after = ((read(pid, "statm") or b"").split()[:3] for pid in (stat.parent, stat.pid, stat.parent))
    if not (before and own and after):
        return False
    return all(
        min(a, b) <= n <= max(a, b) for a, n, b in (map(int, row) for row in zip(before, own, after, strict=True))
    )


def node_shmem_bytes() -> int | None:
    found = sizes(read(".", "meminfo"), b"Shmem")
    return found[0] if found else None


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


@functools.cache
def boot_id() -> str:
    return (read("sys", "kernel/random/boot_id") or b"").decode().strip()
