"""What some processes hold together, each page once. The kernel walks their page tables for it, so it is slow."""

from collections.abc import Iterable
from typing import NamedTuple

from jobacct.collector.host import procfs


class Shares(NamedTuple):
    """In bytes."""

    anon: int
    shmem: int
    file: int
    lazy: int  # of `anon`: given up by MADV_FREE, and not written since
    swap: int
    private_hugetlb: int
    shared_hugetlb: int  # of the process that maps the most, as the kernel gives no shares of these

    @property
    def held(self) -> int:
        return self.anon - self.lazy + self.shmem


Known = dict[int, Shares | None]  # what one reading has learnt of each process


def shares_of(pids: Iterable[int], known: Known | None = None) -> Shares | None:
    """None if no process could be read. `known` keeps each process's, for calls that are made together."""
    known = {} if known is None else known
    rows = list(filter(None, (known[pid] if pid in known else known.setdefault(pid, _read(pid)) for pid in pids)))
    if not rows:
        return None
    return Shares(*map(sum, zip(*rows, strict=True)))._replace(shared_hugetlb=max(row.shared_hugetlb for row in rows))


def _read(pid: int) -> Shares | None:
    if not (stat := procfs.status(pid)) or procfs.is_in_parents_memory(stat):
        return None
    tid = procfs.living_thread(stat)
    rollup = procfs.read(tid, "smaps_rollup")
    return parse(rollup, None if b"\nPss_Anon:" in (rollup or b"") else procfs.read(tid, "status"))


def parse(rollup: bytes | None, status: bytes | None) -> Shares | None:
    """Before Linux 5.3 the first has no share for each kind, and a process that is closed to us has only the second."""

    def size(key: bytes) -> int:
        return sum(procfs.sizes(rollup, key) or ())

    if not (kinds := procfs.sizes(rollup, b"Pss_Anon", b"Pss_Shmem", b"Pss_File")):
        if not (resident := procfs.sizes(status, b"RssAnon", b"RssShmem", b"RssFile")):
            return None
        whole = size(b"Pss") if rollup else sum(resident)
        anon = min(resident[0], whole)
        kinds = [anon, shmem := min(resident[1], whole - anon), whole - anon - shmem]
    anon, shmem, file = kinds
    lazy = size(b"LazyFree") * anon // max(size(b"Anonymous"), anon, 1)
    return Shares(anon, shmem, file, lazy, size(b"SwapPss"), size(b"Private_Hugetlb"), size(b"Shared_Hugetlb"))
