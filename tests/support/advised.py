"""Unlike workloads whose need is known, and the trial of the --mem that each is advised: a second run under it.

Kills and thrashing are read from the kernel's counters for the whole guest, so nothing else may run there meanwhile.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.guest import require_guest
from tests.support.memory_workloads import MEMORY_WORKLOAD
from tests.support.workloads import MIB, WORKLOAD

FILE_MIB = 160
LEAST_MARGIN_MIB = 64
SMALLEST_NEED_MIB = 8  # of any program: its text, page tables and read-ahead
REREAD_MIB = 32  # what may be evicted and read again before it is called thrashing
SQUEEZED_MIB, SWAP_MIB = 100, 400  # the limits of a first run that swaps


class Case(NamedTuple):
    need_mib: int
    steps: list[str]  # shell commands, with the names that `Bench.steps` fills in
    swaps: bool = False
    reads_file: bool = False
    hugetlb_mib: int = 0


CASES = {
    "spike": Case(200, ["{work} spike 200"]),
    "pair": Case(200, ["{work} pair 100"]),
    "pool": Case(200, ["{memory} pool 4 50 300"]),
    "inherited": Case(150, ["{work} inherit 150 4"]),
    "page tables": Case(500, ["{memory} forks 350 200"]),
    "threads": Case(200, ["{memory} threads 4 50"]),
    "streamed": Case(SMALLEST_NEED_MIB, ["{memory} stream {file} 1"], reads_file=True),
    "mapped": Case(FILE_MIB, ["{memory} mapped {file} 3"], reads_file=True),
    "tmpfs": Case(300, ["{memory} write {tmpfs}/left 150", "{memory} keep 150 300"]),
    "swap": Case(300, ["{memory} keep 300 300"], swaps=True),
    "lazy": Case(50, ["{memory} lazy 50 6"]),
    "lazy-reused": Case(250, ["{memory} lazy-reused 50 5 1500"]),
    "hugetlb": Case(40, ["{memory} huge 200 40"], hugetlb_mib=200),  # the pool is no part of --mem
    "thp": Case(200, ["{memory} thp 200"]),
    # 150 MiB of objects, and 40 of the JVM's own. Without -Xmx its heap would follow the limit.
    "jvm": Case(190, ["java -Xmx200m -Xmn20m -XX:+UseSerialGC -XX:-UsePerfData -Xint -cp {classes} Heap 150"]),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def built_class():
    """javac is slow in the guest. A call on import is made on the host, where a guest's run is planned."""
    source = Path(__file__).with_name("Heap.java")
    built = Path(__file__).parents[2] / f"build/workloads/{zlib.crc32(source.read_bytes()):08x}/Heap.class"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as draft:
            subprocess.run(["javac", "--release", "11", "-d", draft, source], check=True)
            Path(draft, built.name).replace(built)
    return built


if shutil.which("javac"):  # only --full installs it, but every run imports this file
    built_class()


@contextlib.contextmanager
def changed(path, value):
    """A setting of the guest's kernel."""
    require_guest()
    before = path.read_text()
    path.write_text(str(value))
    try:
        yield
    finally:
        path.write_text(before)


def _figure(path, key):
    return int(re.search(rf"^{key}:? +(\d+)", Path(path).read_text(), re.MULTILINE)[1])


def _hugetlb_pool(mib):
    return changed(Path("/proc/sys/vm/nr_hugepages"), mib * 1024 // _figure("/proc/meminfo", "Hugepagesize"))


class Outcome(NamedTuple):
    state: str
    output: str
    oom_kills: int
    swapped_mib: float
    reread_mib: float
    disk_mib: float


class Bench:
    """The programs and the file, on the guest's disk, where any user can read them."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "file"
        self.names = {"work": shutil.copy(WORKLOAD, folder), "memory": shutil.copy(MEMORY_WORKLOAD, folder)}
        self.names |= {"file": self.file, "classes": folder}
        shutil.copy(built_class(), folder)
        subprocess.run([MEMORY_WORKLOAD, "write", self.file, str(FILE_MIB)], check=True)
        os.sync()

    @contextlib.contextmanager
    def steps(self, case):
        """Its commands, with the file out of the cache and an empty folder in tmpfs."""
        with self.file.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
            os.chmod(tmpfs, 0o1777)
            yield [step.format(tmpfs=tmpfs, **self.names) for step in case.steps]

    def _counters(self):
        device, page_mib = self.file.stat().st_dev, os.sysconf("SC_PAGE_SIZE") / MIB
        sectors = int(Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text().split()[2])
        kills, swapped, reread = (
            _figure("/proc/vmstat", key) for key in ("oom_kill", "pswpout", "workingset_refault_file")
        )
        return kills, swapped * page_mib, reread * page_mib, sectors * 512 / MIB

    def _watched(self, case, run, *arguments):
        with self.steps(case) as steps:
            before = self._counters()
            state, output = run(steps, *arguments)
            return Outcome(state, output, *(new - old for old, new in zip(before, self._counters(), strict=True)))

    def faults(self, case, runner, demanding=True):
        """What is wrong with the advice. Unless `demanding`, it may be absent or too high.

        `runner.first(steps, swaps)` and `runner.again(steps, mem)` give a job's state and output. The second runs it
        under a kernel limit of that --mem, without swap. `runner.report()` is the first's, from `report --json`.
        """
        with _hugetlb_pool(case.hugetlb_mib):
            first = self._watched(case, runner.first, case.swaps)
            assert (first.state, first.oom_kills) == ("COMPLETED", 0), f"the first run failed: {first}"
            assert not case.swaps or first.swapped_mib > SQUEEZED_MIB, f"the first run did not swap: {first}"
            assert not case.reads_file or first.disk_mib >= 0.9 * FILE_MIB, f"the cache was not cold: {first}"
            (advice,) = (item for item in runner.report()["suggestions"] if item["option"] == "--mem")
            if not (mem := advice["value"]):
                return [f"no advice: {advice['reason']}"] * demanding
            second = self._watched(case, runner.again, mem)
        assert not second.swapped_mib, f"the second run had swap: {second}"
        told, most_mib = f"--mem {mem} ({advice['reason']})", 2 * case.need_mib + LEAST_MARGIN_MIB
        print(told, first, second, sep="\n")
        found = []
        if second.reread_mib > REREAD_MIB or second.disk_mib > FILE_MIB * case.reads_file + REREAD_MIB:
            found.append(f"it thrashed under {told}: {second}")
        elif second.state != "COMPLETED" or second.oom_kills:
            found.append(f"it did not survive {told}: {second}")
        if demanding and bytes_of(mem) > most_mib * MIB:
            found.append(f"{told} is over {most_mib} MiB, for a need of {case.need_mib}")
        return found


def bytes_of(mem):
    return int(mem[:-1]) * {"M": MIB, "G": 1024 * MIB}[mem[-1]]


@pytest.fixture(scope="module")
def bench():
    require_guest()
    with tempfile.TemporaryDirectory(dir=os.environ["SCRATCH"]) as folder:
        os.chmod(folder, 0o755)
        yield Bench(Path(folder))
