"""A real Slurm in the guest: two nodes on loopback, with accounting. Tests that use it are marked slurm."""

import functools
import platform
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

import pytest

from tests.support.guest import require_guest

PROVISION = Path(__file__).resolve().parents[2] / "scripts/provision/slurm"
PLUGSTACK = Path("/etc/slurm/plugstack.conf")
UNFINISHED = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}

PATIENCE_S = 480  # on a crowded host, the cluster's start or a job of a few steps takes minutes


def wait_for(condition, what="the condition"):
    """Looks seldom: a look costs so much in the guest that it would slow down what is awaited."""
    from tests.support.steps import wait_until  # not above: conftest imports this file, and that one the collector

    return wait_until(condition, what, PATIENCE_S, pause_s=0.5)


class Cluster:
    """The guest's one cluster. Every instance stands for it, and making one starts nothing."""

    nodes = ("n1", "n2")
    logs = Path("/var/log/slurm")
    plugin_dir = Path(f"/usr/lib/{platform.machine()}-linux-gnu/slurm-wlm")

    _settings: ClassVar[dict[str, str]] = {}
    _started = False
    _up = False

    @functools.cached_property
    def release(self) -> tuple[int, int]:
        """Such as (26, 5). The cluster need not be running."""
        header = Path("/usr/include/slurm/slurm_version.h").read_text()
        number = int(re.findall(r"define SLURM_VERSION_NUMBER\s+(\w+)", header)[0], 16)
        return number >> 16, number >> 8 & 0xFF

    def configure(self, **settings: object) -> Self:
        """Have the cluster run with the base slurm.conf and these lines, and no earlier ones. None drops a line."""
        wanted = {key: "" if value is None else str(value) for key, value in settings.items()}
        if not Cluster._up or wanted != Cluster._settings:
            Cluster._settings = wanted
            self.restart()
        return self

    def restart(self) -> None:
        """Cancel all jobs, start slurmctld and each slurmd anew, and wait for idle nodes. Fails if a daemon ends."""
        require_guest()
        command = [PROVISION, "--restart"] if Cluster._started else [PROVISION]
        for key, value in Cluster._settings.items():
            command += ["--set", f"{key}={value}"]
        Cluster._started, Cluster._up = True, False
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        Cluster._up = True

    def scope(self, node):
        """The cgroup under which a node's slurmd puts its jobs."""
        return Path(f"/sys/fs/cgroup/system.slice/{node}_slurmstepd.scope")

    def job_cgroup(self, node: str, job: int | str) -> Path:
        """Where the job's cgroup on a node is, was or will be. Slurm 26.05 names it by the job's SLUID."""
        if self.release < (26, 5):
            return self.scope(node) / f"job_{job}"
        rows = self.run("squeue", "--noheader", "--states=all", "--Format=JobID:20,SLUID:20").stdout.splitlines()
        return self.scope(node) / dict(row.split() for row in rows)[str(job)]

    def run(self, *command, check=True, **options):
        """Run a Slurm command, by default in /tmp, where any user's job can start."""
        options = {"timeout": PATIENCE_S, "cwd": "/tmp", **options}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, f"{command} gave {done.returncode}: {done.stderr}"
        return done

    def sacct(self, job, *fields):
        """The job's rows by JobID ("7", "7.0", "7.batch"), once the database has seen all of them end."""
        names = ["JobID", "State", "Partition", *fields]

        def ended():
            lines = self.run("sacct", "-nP", "-j", str(job), "-o", ",".join(names)).stdout.splitlines()
            rows = [dict(zip(names, line.split("|"), strict=True)) for line in lines]
            # In Slurm 22.05 a short job's end can reach the database before its partition, QOS and so on.
            whole = any(row["Partition"] for row in rows)
            return whole and not any(row["State"] in UNFINISHED for row in rows) and {row["JobID"]: row for row in rows}

        return wait_for(ended, f"the end of job {job}")

    @contextmanager
    def plugstack(self, line):
        """Give the steps that start meanwhile a SPANK plugin. Each slurmstepd reads the file, so nothing restarts."""
        before = PLUGSTACK.read_text()
        PLUGSTACK.write_text(f"{before}{line}\n")
        try:
            yield
        finally:
            PLUGSTACK.write_text(before)


@pytest.fixture(scope="session")
def slurm():
    """The cluster, started with the base settings unless it is up already. Its daemons end with the guest."""
    return Cluster() if Cluster._up else Cluster().configure()
