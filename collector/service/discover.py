"""What the plugin would have said of a running step, found out from /proc and the cgroups.

A job writes its own environment and arguments, so those give only ranks, GPUs and the command. The job's id and owner
come from what it cannot change. Reading them can hang on the job's page faults, so call this on the step's own thread.
"""

import contextlib
import os
import re
import time
from collections.abc import Collection

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.identity import ONE_NODE_STEPS
from jobacct.collector.core.record import Limits
from jobacct.collector.core.units import parse_gpus
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.service.messages import Facts, TaskFacts
from jobacct.collector.service.slurm_cgroups import Site
from jobacct.collector.step.tasks import MOST_FOUND
from jobacct.collector.trackers import procstat

_MOST_ARGV_BYTES = 8192  # as the plugin sends


def discover(site: Site, cgroup: Cgroup, owner: int | None) -> tuple[Facts | None, bool]:
    """The facts, if some task runs, and whether others have yet to exec. `owner` is what the job's other steps show."""
    pids = set(cgroup.pids())
    statuses = {pid: found for pid in pids if (found := procfs.status(pid)) and found.parent not in pids}
    eldest = sorted(statuses, key=lambda pid: (statuses[pid].start_ticks, pid))[:MOST_FOUND]
    if site.step == "extern":  # it runs no task: only root's placeholder, and logins that were adopted
        owner = next(filter(None, map(_uid, eldest)), None) if owner is None else owner
        stepd = [found.start_ticks for pid in _stepd_pids(site) if (found := procfs.status(pid))]
        start = _unix_s(min(stepd)) if stepd else round(time.time(), 6)
        return None if owner is None else Facts(_job_id(site), owner, start), False
    tasks: dict[int, TaskFacts] = {}
    taken: set[str | None] = set()
    node_id, waiting, gpus = 0, False, None
    for pid in eldest:
        if (folder := task_folder(site, pid)) and folder in taken:
            continue
        taken.add(folder)
        if (environment := _environment(pid)) is None:
            waiting = True
            continue
        rank = _number(environment, b"SLURM_PROCID")
        if rank is None and folder:
            rank = int(folder.rpartition("_")[2])
        if rank is not None:
            tasks.setdefault(rank, TaskFacts(rank, pid))
            node_id = _number(environment, b"SLURM_NODEID") or node_id
            gpus = gpus or _gpus(environment, site)
    first = next(iter(tasks.values()), None)
    if first is None or (owner := _uid(first.pid) if owner is None else owner) is None:
        return None, waiting
    argv = tuple(procstat.read_argv(first.pid, _MOST_ARGV_BYTES)[0] or [statuses[first.pid].comm])
    start = _unix_s(statuses[first.pid].start_ticks)
    return Facts(_job_id(site), owner, start, node_id, tuple(tasks.values()), argv, gpus=gpus), waiting


def task_folder(site: Site, pid: int) -> str | None:
    """The cgroup that Slurm made for this process's task alone, if it did."""
    below = "/".join(site.path.split("/")[-4:])
    name = "\n" + os.fsdecode(procfs.read(pid, "cgroup") or b"")
    match = re.match("task_[0-9]{1,9}(?=[/\n])", name.partition("\n0::")[2].partition(f"/{below}/")[2])
    return match and f"{site.path}/{match[0]}"


def limits_of(folders: Collection[str], facts: Facts | None) -> Limits:
    """What Slurm enforces on the first of these cgroups to have a limit, or else what it allocated."""
    limits = Limits()
    for folder in folders:
        with contextlib.suppress(OSError), contextlib.closing(Cgroup(folder)) as cgroup:
            limits.mem_bytes = limits.mem_bytes or readers.read_number(cgroup, "memory.max")
            limits.cpus = limits.cpus or _count_cpus(cgroup.read("cpuset.cpus") or "") or None
            if limits.swap_bytes is None:
                limits.swap_bytes = readers.read_number(cgroup, "memory.swap.max")
    if facts:
        limits.mem_bytes, limits.cpus = limits.mem_bytes or facts.mem_bytes, limits.cpus or facts.cpus
    return limits


def _count_cpus(ranges: str) -> int:
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges))


def _stepd_pids(site: Site) -> list[int]:
    with contextlib.suppress(OSError), contextlib.closing(Cgroup(f"{site.step_folder}/slurm")) as cgroup:
        return cgroup.pids()
    return []


def _job_id(site: Site) -> str:
    """A SLUID does not hold the job's number, but slurmstepd's title does."""
    for pid in () if site.job.isdecimal() else _stepd_pids(site):
        if _uid(pid) == 0 and (match := re.match(rb"slurmstepd: \[(\d{1,10})\.", procfs.read(pid, "cmdline") or b"")):
            return match[1].decode()
    return site.job


def _uid(pid: int) -> int | None:
    match = re.search(rb"^Uid:\t(\d+)", procfs.read(pid, "status") or b"", re.M)
    return int(match[1]) if match else None


def _environment(pid: int) -> bytes | None:
    """None until the process has left slurmstepd's image, and during any exec, when it would read as empty."""
    for _ in range(3):
        if not ((found := procfs.status(pid)) and found.has_execed and found.is_loaded):
            return None
        if data := procstat.read_environment(pid):
            return b"\0" + data
    return b""


def _number(environment: bytes, name: bytes) -> int | None:
    match = re.search(rb"\0%b=(\d{1,9})\0" % name, environment)
    return int(match[1]) if match else None


def _gpus(environment: bytes, site: Site) -> tuple[str, ...] | None:
    names = (b"SLURM_JOB_GPUS" if site.step in ONE_NODE_STEPS else b"SLURM_STEP_GPUS", b"CUDA_VISIBLE_DEVICES")
    matches = (re.search(rb"\0%b=([^\0]*)\0" % name, environment) for name in names)
    return parse_gpus(*(match and os.fsdecode(match[1]) for match in matches))


def _unix_s(start_ticks: int) -> float:
    return round(time.time() - now_s() + start_ticks / os.sysconf("SC_CLK_TCK"), 6)
