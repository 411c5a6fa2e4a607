"""What the collector itself uses: CPU for one sample, and memory."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import supplies
from benchmarks.figures import MIB, Table, as_factor, as_fraction, as_mib, as_ms, estimate, ratio
from benchmarks.peers import record_in, require_bpf
from benchmarks.running import JOBACCT, Failed, Partner, Rounds, run, workload
from jobacct.cgroup.group import Cgroup
from jobacct.collector import Gather


@contextlib.contextmanager
def slurm_poller(folder: Path, pid: int, members: Path) -> Iterator[Partner]:
    library, program, conf = supplies.slurm_library(), folder / "slurm_poller", folder / "slurm.conf"
    source = Path(__file__).with_name("slurm_poller.c")
    run(["gcc", "-O2", "-rdynamic", source, library, f"-Wl,-rpath,{library.parent}", "-ldl", "-o", program])
    conf.write_text(
        f"ClusterName=bench\nSlurmctldHost=localhost\nPluginDir={library.parent}\n"
        "JobAcctGatherType=jobacct_gather/linux\n"
    )
    command = ["env", f"SLURM_CONF={conf}", program, library.with_name("jobacct_gather_linux.so"), pid, members]
    with contextlib.closing(Partner(command)) as poller:
        yield poller


def _sample(folder: Path, count: int, rounds: int) -> Rounds:
    with contextlib.ExitStack() as stack:
        gather = stack.enter_context(Gather())
        task = Partner(["sh", "-c", 'read go && exec "$@"', "sh", *workload("idle", count)])
        stack.callback(task.close)
        gather.add_task(task.pid)
        task.ask()
        step = gather._step
        assert step
        require_bpf(step.read())
        cgroup = stack.enter_context(contextlib.closing(Cgroup(f"{step.container.path}/task_0")))
        members = Path(cgroup.path, "cgroup.procs")
        processes = {pid: psutil.Process(pid) for pid in cgroup.pids()}
        virtual = sum(process.memory_info().vms for process in processes.values())
        pollers: list[Partner] = []

        def ours() -> float:
            with step._lock:  # or the poll thread's next turn would count
                start = time.process_time()
                step.sample()
                spent = time.process_time() - start
            if (seen := step.latest and step.latest.processes.running) != count:
                raise Failed(f"it saw {seen} of {count} processes")
            return spent

        def slurm() -> float:
            if not pollers:
                pollers.append(stack.enter_context(slurm_poller(folder, task.pid, members)))
            spent, seen = map(float, pollers[0].ask().split())
            if seen != virtual:
                raise Failed(f"it saw {as_mib(seen)} of the processes' virtual size of {as_mib(virtual)}")
            return spent

        def with_psutil() -> float:
            start = time.process_time()
            for process in (processes[int(pid)] for pid in members.read_text().split()):
                with process.oneshot():
                    process.cpu_times(), process.memory_info(), process.io_counters()
            return time.process_time() - start

        return Rounds().play({"jobacct": ours, "Slurm": slurm, "psutil": with_psutil}, rounds)


def measure_sample(quick: bool, folder: Path) -> Table:
    sizes = {2000: 3, 10000: 1} if quick else {2000: 21, 10000: 7}
    table = Table(
        "CPU for one sample",
        "CPU time, user and system, to read one step of idle processes: jobacct's whole periodic sample with history "
        "on, one poll by Slurm's own jobacct_gather/linux, and psutil's CPU, memory and I/O of each process. They take "
        f"turns, so caches are cold, for {sizes[2000]} and {sizes[10000]} rounds.",
    )
    medians = []
    for count, repeats in sizes.items():
        rounds, label = _sample(folder, count, repeats), f"{count:,} processes"
        ours = rounds["jobacct"]
        medians.append(estimate(ours).median)
        table.raw[label] = rounds.values
        table.tell(f"{label}: jobacct", estimate(ours).show(as_ms))
        for name in "Slurm", "psutil":
            if name in rounds.failures:
                table.lack(f"{label}: {name}", rounds.failures[name])
                continue
            row, found = (
                f"{label}: jobacct / {name} ({as_ms(estimate(rounds[name]).median)})",
                ratio(ours, rounds[name]),
            )
            if name == "Slurm":
                table.judge(row, found, as_fraction, 1 / 30)
            else:
                table.tell(row, found.show(as_fraction))
    table.judge("10,000 processes / 2,000", medians[1] / medians[0], as_factor, 6, "linear: 5, and a fifth to spare")
    return table


def _status(pid: int, key: str) -> int:
    return int(re.findall(rf"^{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)[0])


@contextlib.contextmanager
def _collector(folder: Path, *options: str) -> Iterator[int]:
    script = '"$0" brief 1000 && exec "$0" hold 50'
    command = [JOBACCT, "run", "-q", "--json", folder / "record", *options, "--", "sh", "-c", script, *workload()]
    with contextlib.closing(Partner(command)) as collector:
        collector.hear()
        yield collector.pid
    if (state := record_in(folder / "record").state) != "COMPLETED":
        raise Failed(f"the step was {state}")


def _wake_ups(pid: int) -> int:
    return sum(_status(int(thread), "voluntary_ctxt_switches") for thread in os.listdir(f"/proc/{pid}/task"))


def measure_memory(quick: bool, folder: Path) -> Table:
    warm_s, watched_s = (1, 2) if quick else (5, 15)
    table = Table(
        "The collector's memory",
        "The resident size of `jobacct run`, ring buffer included, around a step that starts 1,000 brief processes and "
        f"then waits. For growth it samples every 10 ms, and is read after {warm_s} s and again {watched_s} s later.",
    )
    with _collector(folder) as pid:
        time.sleep(2)
        table.judge("an ordinary step, at its highest", _status(pid, "VmHWM") * 1024, as_mib, 35 * MIB)
    with _collector(folder, "--freq=0.01") as pid:
        time.sleep(warm_s)
        before, woken = _status(pid, "VmRSS"), _wake_ups(pid)
        time.sleep(watched_s)
        growth, woken = (_status(pid, "VmRSS") - before) * 1024, _wake_ups(pid) - woken
    table.judge(f"growth over {woken:,} wake-ups to sample", growth, as_mib, MIB / 2, "flat: 0.5 MiB or less")
    return table
