"""A real Slurm in the guest, as a tool that wraps a command."""

import functools
import re
from pathlib import Path
from typing import ClassVar

from benchmarks import supplies
from benchmarks.figures import MIB
from benchmarks.peers import Reading, Tool, require_guest
from benchmarks.running import Failed, Finished, last_line, run
from tests.support.slurm_cluster import Cluster
from tests.support.slurm_service import use_our_plugins


@functools.lru_cache(maxsize=1)
def _use(plugin: str) -> None:
    """The cluster's daemons end with the guest."""
    require_guest("Slurm")
    if plugin == "jobacct":
        use_our_plugins(PrologFlags=None)
    else:
        Cluster().configure(JobAcctGatherType=f"jobacct_gather/{plugin}")
    mapped = run(["srun", "sh", "-c", "cat /proc/$PPID/maps"]).output
    expected = {"jobacct", "cgroup"} if plugin == "jobacct" else {plugin}  # ours wraps the stock one
    if (loaded := set(re.findall(r"jobacct_gather_(\w+)\.so", mapped))) != expected:
        raise Failed(f"slurmstepd loaded {loaded} in place of jobacct_gather/{plugin}")


def _bytes(text: str) -> float | None:
    """Even with --noconvert, sacct gives some columns a unit."""
    if not text:
        return None
    return float(text.rstrip("KMG")) * (1 << 10 * ("KMG".find(text[-1]) + 1))


def _seconds(text: str) -> float:
    return sum(float(part) * 60.0**place for place, part in enumerate(reversed(text.split(":"))))


class Slurm(Tool):
    quantities: ClassVar = {"peak", "cpu", "written", "stopped", "named"}

    def __init__(self, plugin: str, interval_s: int | None) -> None:
        self.name = f"Slurm {plugin}, {f'{interval_s} s' if interval_s else 'default'}"
        self._plugin = plugin
        self._options = [f"--acctg-freq=task={interval_s}"] if interval_s else []

    def version(self) -> str:
        return supplies.debian_version("slurmd")

    def _run(self, command: list[str], folder: Path, limit: int | None) -> Finished:
        _use(self._plugin)
        memory = f"--mem={limit // MIB if limit else 1200}M"
        options = ("-wn1", "--cpus-per-task=2", memory, "--output=job-%j", *self._options)
        return run(["srun", *options, *command], folder, check=not limit)

    def _read(self, done: Finished, folder: Path, limit: int | None) -> Reading:
        (log,) = folder.glob("job-*")
        job = log.name.removeprefix("job-")
        row = Cluster().sacct(job, "MaxRSS", "TotalCPU", "MaxDiskWrite")[f"{job}.0"]
        if limit:
            return {"stopped": row["State"] == "OUT_OF_MEMORY", "named": "workload" in done.output + log.read_text()}
        if row["State"] != "COMPLETED":
            raise Failed(f"the step was {row['State']}: {last_line(done.output)}")
        return {"peak": _bytes(row["MaxRSS"]), "cpu": _seconds(row["TotalCPU"]), "written": _bytes(row["MaxDiskWrite"])}
