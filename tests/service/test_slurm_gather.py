"""jobacct's figures in sacct, sstat and scontrol themselves, with a real Slurm that samples at its default of 30 s."""

import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.sensors import Powercap
from tests.support.slurm_cluster import PATIENCE_S, Cluster, wait_for
from tests.support.slurm_service import (
    AS_NOBODY,
    UNTIL_TOLD,
    WORK,
    account,
    built_plugins,
    services,
    use_our_plugins,
)
from tests.support.steps import near
from tests.support.workloads import MIB

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(2 * PATIENCE_S)]

built_plugins()

WATTS = 200
COLUMNS = ("MaxRSS", "MaxRSSTask", "MaxRSSNode", "TotalCPU", "MaxDiskWrite", "TRESUsageInTot", "ConsumedEnergyRaw")


@pytest.fixture(scope="module")
def running():
    sysfs = Path("/tmp/gather-sysfs")
    with Powercap(sysfs).drawing(WATTS, 0.5), mock.patch.dict(os.environ, JOBACCT_SYSFS=str(sysfs)), services() as both:
        yield both


@pytest.fixture
def slurm(running):
    yield use_our_plugins()
    for log in Cluster.logs.glob("slurmd-*"):
        assert not re.search(r"error:.*jobacct|jobacct: |[Ss]egmentation|Sanitizer", log.read_text())


def size(text):
    return float(text.rstrip("KMG")) * 1024 ** ("KMG".find(text[-1]) + 1)


def seconds(text):
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


def tres(text):
    return dict(pair.split("=") for pair in text.split(",") if pair)


def steps_of(slurm, job, *more):
    return {name.partition(".")[2]: row for name, row in slurm.sacct(job, *COLUMNS, *more).items()}


def sstat(slurm, step, *columns):
    lines = slurm.run("sstat", "-nP", "-j", step, "-o", ",".join(columns), check=False).stdout.splitlines()
    return dict(zip(columns, lines[0].split("|"), strict=True)) if lines else {}


def wait_for_peak(slurm, step, mib):
    return wait_for(lambda: (row := sstat(slurm, step, "MaxRSS")).get("MaxRSS") and size(row["MaxRSS"]) >= mib * MIB)


def test_the_readme_s_workloads_are_right_in_sacct_and_in_reportseff(slurm, running):
    script = f"""
        {WORK} spike 100
        srun {WORK} spike 300
        srun {WORK} pair 150
        srun {WORK} share 200 8
        srun {WORK} file 300 $SCRATCH/data
        srun {WORK} daemon 2000
        srun {WORK} orphans 500 1
        srun {WORK} burn 1300
    """
    with running.plugin():
        job = running.sbatch(script, "-wn1", "-n1", "--mem=1000M", "--time=60")
        steps = steps_of(slurm, job, "ElapsedRaw", "AllocTRES")
    assert {row["State"] for row in steps.values()} == {"COMPLETED"}
    for step, mib in ("0", 300), ("1", 300), ("2", 200):
        assert near(size(steps[step]["MaxRSS"]), mib * MIB, 0.02), steps[step]
    assert 0 < size(steps["3"]["MaxRSS"]) < 10 * MIB
    assert near(size(steps["3"]["MaxDiskWrite"]), 300 * MIB, 0.001)
    assert near(size(steps["5"]["MaxDiskWrite"]), 500 * MIB, 0.001)
    assert near(size(steps["batch"]["MaxRSS"]), 100 * MIB, 0.02)
    assert size(steps["extern"]["MaxRSS"] or "0") < 5 * MIB

    # Time for which the host stalls the guest counts as CPU time, so the record is the truth from above.
    records = {name: step.record for name, step in account(job, 9).steps.items()}
    assert 1.8 <= seconds(steps["4"]["TotalCPU"]) <= max(2.2, records["4"].cpu.total_s + 0.5)
    assert 1.3 <= seconds(steps["6"]["TotalCPU"]) <= records["6"].cpu.total_s + 0.1
    for name, record in records.items():
        assert abs(seconds(steps[name]["TotalCPU"]) - record.cpu.total_s) <= 0.5, (steps[name], record.cpu)

    # The job is billed its steps' shares, and not all that the node drew.
    joules = sum(record.energy.joules or 0 for record in records.values())
    assert abs(int(steps["4"]["ConsumedEnergyRaw"]) - records["4"].energy.joules) <= 0.05 * joules
    assert near(int(tres(steps[""]["AllocTRES"])["energy"]), joules, 0.05)
    assert 0 < joules < 0.9 * WATTS * records["extern"].elapsed_s

    command = (Path(sys.executable).with_name("reportseff"), "--parsable", "--format=MemEff,CPUEff", job)
    memory, cpu = map(float, re.findall(r"[\d.]+", slurm.run(*command).stdout.splitlines()[1])[-2:])
    assert abs(memory - 30) <= 0.7
    assert abs(cpu - 100 * sum(r.cpu.total_s for r in records.values()) / int(steps[""]["ElapsedRaw"])) <= 5


def test_sstat_and_scontrol_show_a_running_job_over_two_nodes(slurm, running):
    task = f"{WORK} spike $((20 + 10 * SLURM_PROCID)); {WORK} hold 0 0 5 < /dev/null; {UNTIL_TOLD}"
    with running.plugin():
        job = running.sbatch(f"srun -O -n6 sh -c '{task}'", "-N2", "--mem=600M")
        wait_for_peak(slurm, f"{job}.0", 70)
        live = sstat(slurm, f"{job}.0", "MaxRSS", "MaxRSSTask", "MaxRSSNode", "AveRSS", "NTasks")
        running.let_go(job)
        ended = steps_of(slurm, job)["0"]
    for row in live, ended:
        assert (row["MaxRSSTask"], row["MaxRSSNode"]) == ("5", "n2")
        assert near(size(row["MaxRSS"]), 70 * MIB, 0.02)
    assert (live["NTasks"], size(live["AveRSS"]) < 30 * MIB) == ("6", True)
    totals = tres(ended["TRESUsageInTot"])
    assert near(size(totals["mem"]), 270 * MIB, 0.02)
    assert int(ended["ConsumedEnergyRaw"]) > 0

    def watts():
        shown = re.search(r"CurrentWatts=(\d+) AveWatts=(\d+)", slurm.run("scontrol", "show", "node", "n2").stdout)
        return shown and all(near(int(figure), WATTS, 0.5) for figure in shown.groups())

    assert wait_for(watts, "the node's power")


def test_without_the_spank_plugin_the_gather_plugin_announces_the_step(slurm, running):
    job = running.sbatch(f"srun {WORK} spike 80; exit 3", "-wn1", "-n1", "--mem=300M")
    assert near(size(steps_of(slurm, job)["0"]["MaxRSS"]), 80 * MIB, 0.02)
    steps = account(job, 2).steps
    assert (steps["batch"].record.exit.code, steps["0"].record.uid) == (3, AS_NOBODY["user"])
    assert steps["0"].record.quality.complete


def test_jobs_outlive_a_service_that_is_killed_stopped_or_restarted_and_get_the_stock_figures(slurm, running):
    """A step that the stock plugin saw holding 60 MiB has that much, whatever became of the service."""
    n1 = running.n1

    def start():
        script = f"{WORK} spike 90; ({UNTIL_TOLD}) | {WORK} hold 60 1100"
        job = running.sbatch(script, "-wn1", "-n1", "--mem=300M")
        wait_for_peak(slurm, f"{job}.batch", 60)
        return job

    def finish(job):
        running.let_go(job)
        row = steps_of(slurm, job)["batch"]
        assert (row["State"], seconds(row["TotalCPU"]) >= 1.1) == ("COMPLETED", True)
        return size(row["MaxRSS"]) / MIB

    with running.plugin():
        killed, restarted = start(), start()
        for job in killed, restarted:
            wait_for_peak(slurm, f"{job}.batch", 90)
        n1.stop(signal.SIGKILL)
        try:
            assert finish(killed) >= 90  # it keeps what the service had said
            assert finish(start()) >= 60
        finally:
            n1.start()
        assert finish(restarted) >= 90
    wait_for(lambda: not slurm.run("squeue", "--noheader").stdout and not any(slurm.scope("n1").glob("*/step_*")))
    with running.plugin("wait_ms=900"), n1.stopped():
        assert finish(start()) >= 60


def test_a_launch_that_fails_is_failed_and_not_lost(slurm, running):
    with running.plugin():
        job = running.sbatch("true", "-wn1", "-o/no/such/folder/out")
        assert steps_of(slurm, job)[""]["State"] == "FAILED"
    record = account(job, 2).steps["batch"].record
    assert (record.state, record.reason) == ("FAILED", "its tasks could not be launched")
    assert "install" not in running.n1.log()
