"""jobacct's figures in sacct, sstat and scontrol themselves, with a real Slurm that samples at its default of 30 s."""

import os
import random
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from tests.support.sensors import Powercap
from tests.support.slurm_cluster import PATIENCE_S, Cluster, wait_for
from tests.support.slurm_service import HOME, UNTIL_TOLD, WORK, account, built_plugins, services, use_our_plugins
from tests.support.stepd import SANITIZERS, headers_of_another_micro_release, mock_service, mutated, sound_reply
from tests.support.steps import JOBACCT, near
from tests.support.unprivileged import AS_NOBODY
from tests.support.workloads import MIB

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(2 * PATIENCE_S)]

built_plugins()

WATTS, SYSFS = 200, Path("/tmp/gather-sysfs")
UNCOUNTED_BYTES = MIB // 2  # the kernel adds up its per-CPU counts in batches
COLUMNS = ("MaxRSS", "MaxRSSTask", "MaxRSSNode", "TotalCPU", "MaxDiskWrite", "TRESUsageInTot", "ConsumedEnergyRaw")


@pytest.fixture(scope="module")
def running():
    with Powercap(SYSFS).drawing(WATTS, 0.5), mock.patch.dict(os.environ, JOBACCT_SYSFS=str(SYSFS)), services() as both:
        yield both


@pytest.fixture
def slurm(running, monkeypatch):
    monkeypatch.setenv("JOBACCT_SYSFS", str(SYSFS))  # for a service that the test restarts
    yield (cluster := use_our_plugins())
    if left := cluster.run("squeue", "-ho%A").stdout.split():  # a failed test's job would hold the nodes
        cluster.run("scancel", *left, check=False)
    for log in Cluster.logs.glob("slurmd-*"):
        faults = re.findall(r".*(?:error:.*jobacct|cannot be read|[Ss]egmentation|Sanitizer).*", log.read_text())
        # Slurm says this, without asking the plugin, if it looks for a login's orphans after the step's last poll.
        assert [line for line in faults if "to jobacct_gather plugin in the extern_step" not in line] == []


def size(text):
    return float(text.rstrip("KMG")) * 1024 ** ("KMG".find(text[-1]) + 1)


def seconds(text):
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))


def tres(text):
    return dict(pair.split("=") for pair in text.split(",") if pair)


def steps_of(slurm, job, *more, launched=True):
    """Once a job has ended, sacct shows its steps as ended too, before their own ends and figures arrive."""

    def arrived():
        rows = {name.partition(".")[2]: row for name, row in slurm.sacct(job, *COLUMNS, *more).items()}
        return all(row["TRESUsageInTot"] for name, row in rows.items() if name and launched) and rows

    return wait_for(arrived, f"the figures of job {job}")


def sstat(slurm, step, *columns):
    lines = slurm.run("sstat", "-nP", "-j", step, "-o", ",".join(columns), check=False).stdout.splitlines()
    return dict(zip(columns, lines[0].split("|"), strict=True)) if lines else {}


def wait_for_peak(slurm, step, mib):
    least = mib * MIB - UNCOUNTED_BYTES
    return wait_for(lambda: (row := sstat(slurm, step, "MaxRSS")).get("MaxRSS") and size(row["MaxRSS"]) >= least)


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
        steps = steps_of(slurm, job, "ElapsedRaw")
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
    assert near(int(steps["extern"]["ConsumedEnergyRaw"]), joules, 0.05)
    assert steps_of(slurm, job)[""]["ConsumedEnergyRaw"] == steps["extern"]["ConsumedEnergyRaw"]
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
        return (size(row["MaxRSS"]) + UNCOUNTED_BYTES) / MIB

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
    log = (slurm.logs / "slurmd-n1.log").read_text()
    assert all(cause in log for cause in ("cannot be reached", "did not answer in time", "are lower bounds"))


def test_a_launch_that_fails_is_failed_and_not_lost(slurm, running):
    with running.plugin():
        job = running.sbatch("true", "-wn1", "-o/no/such/folder/out")
        assert steps_of(slurm, job, launched=False)[""]["State"] == "FAILED"
    record = account(job, 2).steps["batch"].record
    assert (record.state, record.reason) == ("FAILED", "its tasks could not be launched")
    assert "install" not in running.n1.log()


@pytest.mark.full
def test_logins_that_the_extern_step_adopts_are_counted_once(slurm, running, tmp_path):
    source, library = Path(__file__).parents[1] / "support/adopt.c", slurm.plugin_dir / "libslurmfull.so"
    linking = [library, f"-Wl,-rpath,{library.parent},--allow-shlib-undefined"]
    subprocess.run(["gcc", source, *linking, "-o", adopt := tmp_path / "adopt"], check=True)
    loader = re.search(rb"/[\w/.-]*/ld-linux[\w.-]*", Path("/usr/bin/srun").read_bytes())[0].decode()  # the release's
    with running.plugin():
        job = running.sbatch(f"{WORK} spike 20; {UNTIL_TOLD}", "-wn1", "-n1", "--mem=300M")
        wait_for_peak(slurm, f"{job}.batch", 20)
        for mib in 70, 40:
            login = f"{WORK} spike {mib}; {WORK} hold 0 1000 10 < /dev/null"
            slurm.run(
                loader,
                "--library-path",
                Path(loader).parent,
                adopt,
                "/var/spool/slurmd-n1",
                "n1",
                job,
                "sh",
                "-c",
                login,
            )
        time.sleep(2.5)  # Slurm looks for a login's end each second, and before 24.11.6 crashes if it sees it too late
        running.let_go(job)
        row = steps_of(slurm, job)["extern"]
    assert near(size(row["MaxRSS"]), 70 * MIB, 0.03)
    assert near(size(tres(row["TRESUsageInTot"])["mem"]), 70 * MIB, 0.03)
    assert near(size(row["MaxDiskWrite"]), 20 * MIB, 0.01)
    truth_s = account(job, 2).steps["extern"].record.cpu.total_s
    assert truth_s >= 2
    assert abs(seconds(row["TotalCPU"]) - truth_s) < 1  # ours is whole seconds, and Slurm adds a fraction of its own


@pytest.mark.full
def test_what_only_the_stock_poll_does_goes_on(running):
    Path("/etc/slurm/acct_gather.conf").write_text(f"ProfileHDF5Dir={HOME}/profiles\nSysfsInterfaces=lo\n")
    try:
        slurm = use_our_plugins(
            "OverMemoryKill",
            TaskPlugin=None,
            JobAcctGatherFrequency="task=2,energy=2",
            AcctGatherProfileType="acct_gather_profile/hdf5",
            AcctGatherInterconnectType="acct_gather_interconnect/sysfs",
            AccountingStorageTRES="ic/sysfs",
        )
        with running.plugin():
            hog = running.sbatch(f"sleep 900 | {WORK} hold 200", "-wn2", "-n1", "--mem=100M")
            script = f"{WORK} spike 80; sinfo; sleep 8"
            job = running.sbatch(script, "-wn1", "-n1", "--mem=300M", "--profile=task,energy")
            row = steps_of(slurm, job)["batch"]
            assert steps_of(slurm, hog)["batch"]["State"].startswith("CANCELLED")
    finally:
        Path("/etc/slurm/acct_gather.conf").unlink()
    assert "exceeded memory limit" in (slurm.logs / "slurmd-n2.log").read_text().lower()
    assert near(size(row["MaxRSS"]), 80 * MIB, 0.03)
    assert size(tres(row["TRESUsageInTot"])["ic/sysfs"]) > 0
    import h5py

    with h5py.File(next(HOME.glob(f"profiles/*/{job}_batch_n1.h5"))) as profile:
        assert len(profile["n1/Tasks/0"]) >= 3
        assert near(statistics.median(profile["n1/Energy"]["Power"].tolist()), WATTS, 0.5)


@pytest.mark.full
def test_a_request_is_slurm_s_and_not_the_cgroup_s_also_where_hooks_run_in_clones(running):
    slurm = use_our_plugins(SlurmdParameters="config_overrides" + ",contain_spank" * (Cluster().release >= (24, 5)))
    with open("/etc/slurm/cgroup.conf", "a") as conf:
        conf.write("AllowedRAMSpace=150\n")
    slurm.run("scontrol", "reconfigure")
    wait_for(lambda: re.search(r"AllowedRAMSpace\s*= 150", slurm.run("scontrol", "show", "config").stdout))
    with running.plugin():
        job = running.sbatch(f"srun -O -n2 {WORK} spike 30; exit 4", "-wn1", "-n1", "--mem=200M", "-Jpipeline")
        assert near(size(steps_of(slurm, job)["0"]["MaxRSS"]), 30 * MIB, 0.03)
    steps = {name: step.parts[0].record for name, step in account(job, 3).steps.items()}
    batch = steps["batch"]
    assert (batch.request.mem_bytes, batch.limits.mem_bytes, batch.request.cpus) == (200 * MIB, 300 * MIB, 1)
    assert (batch.name, batch.cluster, batch.partition, batch.exit.code) == ("pipeline", "jobacct", "main", 4)
    assert all(record.quality.complete for record in steps.values())


@pytest.mark.full
def test_a_job_has_slurm_s_count_of_cpus_where_one_of_them_is_a_core_of_two_threads(running):
    use_our_plugins()
    lines = re.findall(r"^NodeName=(.*)", Path("/etc/slurm/slurm.conf").read_text(), re.MULTILINE)
    lines[0] = re.sub(r"CPUs=.* ThreadsPerCore=1", "CPUs=1 Sockets=1 CoresPerSocket=1 ThreadsPerCore=2", lines[0])
    slurm = use_our_plugins(NodeName="\nNodeName=".join(lines))
    with running.plugin():
        job = running.sbatch("true", "-wn1", "-n1", "--mem=100M")
        assert slurm.sacct(job, "AllocCPUS")[job]["AllocCPUS"] == "1"
    ours = account(job, 2)
    batch = ours.steps["batch"].parts[0].record
    assert (batch.limits.cpus, batch.request.cpus, ours.total.request.cpus) == (2, 1, 1)


@pytest.mark.full
def test_plugins_of_another_micro_release_survive_a_fuzz_of_replies_under_the_sanitizers(running):
    (folder := Path("/tmp/fuzzed")).mkdir()
    # Not preloaded, since the sanitizer's malloc can deadlock a threaded program's child: the host's fuzz has the heap.
    # Its options are compiled in, since slurmstepd writes its title over /proc/self/environ.
    (options := folder / "options.c").write_text(
        '__attribute__((visibility("default"))) const char *__asan_default_options(void)'
        f'{{ return "verify_asan_link_order=0:detect_leaks=0:log_path={folder}/report"; }}'
    )
    with mock.patch.dict(os.environ, CC=f"gcc -w {SANITIZERS} {options}"):
        include = headers_of_another_micro_release(folder)
        subprocess.run([*JOBACCT, "gather-plugin", "--output", folder, "--include", include], check=True)
    seeded, figures = random.Random(12), {"cpu.user_us": 1, "cpu.system_us": 1, "memory.peak_bytes": 777 * MIB}
    figures |= {"memory.current_bytes": 1, "io.read_bytes": 1, "io.write_bytes": 1, "processes.running": 0}
    figures |= {"complete": 1, "energy.mj": 5000, "energy.job_mj": 5000, "energy.node_mj": 9000, "energy.metered_ms": 9}
    with (
        running.n1.stopped(),
        running.daemons["n2"].stopped(),
        mock_service(folder, lambda request: mutated(sound_reply(request, figures), seeded)) as requests,
    ):
        slurm = use_our_plugins(f"jobacct_dir={folder}", folder=folder, JobAcctGatherFrequency=1)
        assert "libasan" in slurm.run("srun", "sh", "-c", "cat /proc/$PPID/maps").stdout
        script = "srun -O -n4 sh -c 'sleep $((3 * SLURM_PROCID))'"
        jobs = [running.sbatch(script, "-n1", "--mem=600M") for _ in range(8)]
        rows = [row for job in jobs for row in steps_of(slurm, job).values()]
    assert (len(rows), {row["State"] for row in rows}, len(requests) > 300) == (32, {"COMPLETED"}, True)
    assert "777M" in {row["MaxRSS"] for row in rows}
    assert not list(folder.glob("report*"))
