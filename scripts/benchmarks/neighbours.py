"""What else runs on the node: no step at all, or a number of idle ones, which this file runs as a program."""

import contextlib
import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.figures import Table
from benchmarks.running import CHECKOUT, Failed, Partner
from jobacct.bpf.loader import LibbpfLoader
from jobacct.bpf.registry import Registry, open_by_id
from jobacct.collector import Gather
from jobacct.collector.config import load_settings
from jobacct.collector.step.plan import Plan, new_job_id
from jobacct.collector.step.step_cgroups import StepCgroups
from tests.support.guest import in_guest
from tests.support.unprivileged import entering


def registered() -> dict[str, int]:
    with contextlib.closing(Registry(LibbpfLoader().build_name())) as registry:
        return registry.ids()


def _hooks_are_attached() -> bool:
    for name, number in registered().items():
        if name.startswith("link:") and (fd := open_by_id(name, number)) is not None:
            os.close(fd)
            return True
    return False


@contextlib.contextmanager
def step_cgroups() -> Iterator[list[str]]:
    """A step's cgroups with no collector. Yields the words to put before a command, so that it runs in a task's."""
    cgroups = StepCgroups.open(Plan(load_settings({}), new_job_id(), "0", os.geteuid()), "0", lambda **_: None)
    try:
        if not (task := cgroups.make_task(0)):
            raise Failed(f"there is no cgroup for the baseline: {cgroups.why_none}")
        yield entering(task.path)
    finally:
        cgroups.remove()
        cgroups.close()


class Solitude:
    """Hooks are the whole node's, so a run that is meant to be without them must look."""

    def __init__(self) -> None:
        self._runs = self._spoilt = 0

    def expect(self) -> None:
        """The kernel detaches and frees the last run's programs in the background."""
        deadline = time.monotonic() + 3
        while (attached := _hooks_are_attached()) and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.3 if in_guest() else 0.03)
        self._runs += 1
        self._spoilt += attached

    def confess(self, table: Table) -> None:
        if self._spoilt:
            table.notes.append(
                f"**Not to be quoted:** somebody else's step ran during {self._spoilt} of the {self._runs} runs "
                "that needed an idle node."
            )


@contextlib.contextmanager
def other_steps(count: int, memory_peak: str = "exact") -> Iterator[None]:
    start = f"import sys; sys.path[:1] = {[f'{CHECKOUT}/scripts', str(CHECKOUT)]}; import {__name__} as it"
    with contextlib.closing(Partner([sys.executable, "-c", f"{start}; it.hold({count}, {memory_peak!r})"])) as helper:
        if (followed := int(helper.hear())) != count:
            raise Failed(f"eBPF follows only {followed} of the {count} other steps")
        yield


def hold(count: int, memory_peak: str) -> None:
    """Says how many steps are followed, and ends them at the end of standard input."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gathers = [Gather(memory_peak=memory_peak) for _ in range(count)]
    tasks = [subprocess.Popen(["sleep", "900"]) for _ in gathers]

    def begin(gather: Gather, task: subprocess.Popen[bytes]) -> bool:
        gather.add_task(task.pid)
        gather.start_poll()
        record = gather.record()
        return record is not None and record.quality.tracker == "bpf"

    with ThreadPoolExecutor(16) as pool:  # most of the time goes in waiting for RCU
        try:
            print(sum(pool.map(begin, gathers, tasks)), flush=True)
            sys.stdin.read()
        finally:
            for task in tasks:
                task.kill()
                task.wait()
            list(pool.map(Gather.close, gathers))
