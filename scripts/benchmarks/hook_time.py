"""The hooks' own run time as a share of a workload's CPU time, by the kernel's BPF statistics."""

import contextlib
import ctypes
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks import supplies
from benchmarks.figures import Table
from benchmarks.neighbours import other_steps, registered
from benchmarks.peers import record_in
from benchmarks.running import JOBACCT, Failed, run
from jobacct.bpf.hooks import Hooks
from jobacct.bpf.loader import LibbpfLoader
from jobacct.bpf.places import TRAFFIC_GROUPS
from jobacct.bpf.registry import open_by_id


@contextlib.contextmanager
def _statistics() -> Iterator[None]:
    """The kernel keeps them while this descriptor is open."""
    if (fd := ctypes.CDLL("libbpf.so.1").bpf_enable_stats(0)) < 0:
        raise Failed("this kernel keeps no BPF statistics")
    try:
        yield
    finally:
        os.close(fd)


def _fact(kind: str, number: int, key: str) -> int | None:
    if (fd := open_by_id(f"{kind}:", number)) is None:
        return None
    try:
        return int(re.findall(rf"^{key}:\s+(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text(), re.MULTILINE)[0])
    finally:
        os.close(fd)


def _run_time_ns() -> Counter[str]:
    programs = {name[5:]: _fact("link", n, "prog_id") for name, n in registered().items() if name.startswith("link:")}
    return Counter({name: _fact("prog", n, "run_time_ns") or 0 for name, n in programs.items() if n})


def shares(
    command: list[str], folder: Path, mode: str = "exact", filesystems: bool = False
) -> tuple[dict[str, float], bool]:
    """By hook, and whether the step had its own memcg. The hooks' time for the collector's own start is in it too."""
    with other_steps(1, mode), _statistics(), contextlib.closing(Hooks(LibbpfLoader())) as hooks:
        hooks.attach(*["files"] * filesystems)  # so that its link outlasts the step
        before = _run_time_ns()
        options = ["--json", "record", "--memory-peak", mode, *["--filesystems"] * filesystems]
        run([JOBACCT, "run", "-q", *options, "--", *command], folder, timeout_s=1200)
        spent = _run_time_ns() - before
    record = record_in(folder / "record")
    found = {name: ns / 1e9 / (record.cpu.total_s or 0) for name, ns in spent.most_common()}
    return found, record.memory.charged_peak_bytes is not None


def tell(table: Table, label: str, found: dict[str, float], most: float | None = None) -> None:
    if most is None:
        table.tell(label, f"{sum(found.values()):.2%}")
    else:
        table.judge(label, sum(found.values()), "{:.2%}".format, most)
    parts = (f"{name} {share:.2%}" for name, share in found.items() if share >= 5e-5)
    table.notes.append(f"By hook: {', '.join(parts)}.")


def build(quick: bool, folder: Path) -> Table:
    name, jobs = supplies.c_project(folder / "project"), len(os.sched_getaffinity(0))
    found, own_memcg = shares(["make", "-sB", f"-j{jobs}", "-C", "project"], folder, filesystems=True)
    table = Table(
        f"The hooks in a C build, {'with' if own_memcg else 'without'} its own memcg",
        f"`make -j{jobs}` builds {name} with gcc -O2, once. The time is each BPF program's `run_time_ns`.",
    )
    traffic = {name: found.pop(name) for name in list(found) if name.partition(".")[0] in TRAFFIC_GROUPS}
    tell(table, "the share of its CPU time that the tree and the memory peak take", found, 0.003 if own_memcg else None)
    tell(
        table,
        "the share that files and sockets take, with `--filesystems`",
        traffic,
        0.005 if "files.file" in traffic else None,
    )
    return table
