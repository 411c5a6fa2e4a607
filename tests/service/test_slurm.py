"""The service and its SPANK plugin beside a real Slurm."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from jobacct.collector.core.units import parse_size
from tests.support.service import ended_job, jobs_in
from tests.support.slurm_cluster import PATIENCE_S, wait_for
from tests.support.slurm_service import HOME, LOGIN, SPOOL, UNTIL_TOLD, WORK, account, built_plugins
from tests.support.steps import JOBACCT, jobacct, near
from tests.support.unprivileged import AS_NOBODY, NOBODY
from tests.support.workloads import MIB, WORKLOAD

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(2 * PATIENCE_S)]

built_plugins()


def assert_matches_sacct(slurm, job):
    rows = slurm.sacct(job.id, "ExitCode", "NTasks")
    del rows[job.id]
    assert set(rows) == {f"{job.id}.{name}" for name in job.steps}
    for name, step in job.steps.items():
        row, record = rows[f"{job.id}.{name}"], step.record
        assert (record.state, record.uid) == (row["State"].split()[0], NOBODY.pw_uid), (row, record)
        assert len(record.tasks) == int(row["NTasks"])
        if record.state in ("COMPLETED", "FAILED"):  # for the tasks that Slurm ends, sacct has codes of its own
            assert f"{record.exit.code or 0}:{record.exit.signal or 0}" == row["ExitCode"]


def burnt(record, least_s, most_s):
    """Time for which the host stalls the guest counts as CPU time, but then as elapsed time too."""
    return least_s <= record.cpu.total_s < max(most_s, record.elapsed_s)


def is_running(daemon, job, step):
    runs = jobs_in(daemon.state_dir, job)
    return runs and step in runs[0].steps and runs[0].steps[step].record.tasks and runs[0].steps[step].record


def has_peaked(daemon, job, step, mib):
    return (record := is_running(daemon, job, step)) and near(record.memory.peak_bytes, mib * MIB, 0.05)


def test_a_batch_job_s_steps_are_whole_and_match_sacct_and_the_truth(slurm, cluster):
    script = f"""
        srun -O -n6 sh -c 'exec {WORK} spike $((10 + 10 * SLURM_PROCID))'
        srun -n1 true
        srun -n1 {WORK} orphans 5 20
        srun -n1 {WORK} daemon 1500
        srun -n1 --mem=60M {WORK} hog 200
        exit 3
    """
    with cluster.plugin():
        job = account(cluster.sbatch(script, "-wn1", "--mem=600M"), 6)
    assert_matches_sacct(slurm, job)
    steps = {name: step.record for name, step in job.steps.items()}
    for record in steps.values():
        assert record.quality.complete, record.quality.notes
        assert (record.node, record.quality.lost_events) == ("n1", 0)
    assert (steps["batch"].state, job.total.exit.code, steps["batch"].limits.mem_bytes) == ("FAILED", 3, 600 * MIB)

    assert [task.task_id for task in steps["0"].tasks] == list(range(6))
    for task in steps["0"].tasks:
        assert abs(task.memory.peak_bytes / MIB - (10 + 10 * task.task_id)) < 3
    short = steps["1"]
    assert (short.processes.count, short.quality.sources["memory.peak_bytes"]) == (1, "exact")
    assert burnt(short, 1e-6, 1.5)
    assert (steps["2"].processes.count, steps["2"].command) == (7, [str(WORK)])
    assert near(steps["2"].io.write_bytes, 100 * MIB, 0.001)
    assert burnt(steps["3"], 1.5, 2.5)
    assert (steps["4"].state, steps["4"].limits.mem_bytes) == ("OUT_OF_MEMORY", 60 * MIB)
    assert [victim.comm for victim in steps["4"].oom.victims] == ["workload"]


def test_a_job_killed_by_its_mem_is_told_so_and_slurm_takes_the_advised_options(slurm, cluster):
    def advice(job_id):
        account(job_id, 1)
        login = os.environ | {"JOBACCT_STATE_DIR": str(LOGIN)}
        answer = json.loads(jobacct("report", job_id, "--json", "--spool", SPOOL, env=login).stdout)
        pairs = [(item["option"], item["value"]) for item in answer["suggestions"] if item["value"]]
        return answer, [word for pair in pairs for word in pair]

    with cluster.plugin():
        answer, options = advice(cluster.sbatch(f"{WORK} spike 300", "--mem=100M"))
        assert answer["findings"][0]["evidence"].startswith("The job reached its --mem limit of 100.0 MiB")
        assert options[0] == "--mem" and parse_size(options[1]) >= 200 * MIB  # more, where it also got swap
        answer, options = advice(cluster.sbatch(f"{WORK} spike 150", *options))
    assert (answer["state"], options[::2]) == ("COMPLETED", ["--mem", "--cpus-per-task", "--time"])
    for command in ("sbatch", "--wrap=true"), ("srun", "true"):
        assert "to start at" in slurm.run(command[0], "--test-only", *options, command[1]).stderr


def test_a_job_on_two_nodes_is_one_account_that_names_each_maximum(slurm, cluster):
    task = f"case $SLURM_PROCID in 3) {WORK} spike 90;; 1) {WORK} hold 0 0 50 < /dev/null;; esac; echo $SLURM_JOB_ID"
    with cluster.plugin():
        job_id = slurm.run("srun", "-N2", "-n4", "-O", "sh", "-c", task, **AS_NOBODY).stdout.split()[-1]
    job = account(job_id, 2)
    assert_matches_sacct(slurm, job)
    assert [(task.node, task.node_id) for task in job.total.tasks] == [("n1", 0), ("n1", 0), ("n2", 1), ("n2", 1)]
    columns = "JobID,MaxRSSNode,MaxRSSTask,MaxDiskWriteNode,MaxDiskWriteTask"
    login = os.environ | {"JOBACCT_STATE_DIR": str(LOGIN)}
    shown = jobacct("acct", "-nP", "-j", job_id, "-o", columns, "--spool", SPOOL, env=login)
    assert shown.stdout.splitlines()[-1] == f"{job_id}.0|n2|3|n1|1", shown.stderr


def test_killing_the_service_harms_no_job_and_loses_no_step(slurm, cluster):
    script = f"""
        srun -n1 sh -c '{WORK} spike 70; {UNTIL_TOLD}; exit 4'
        srun -n1 {WORK} burn 500
        srun -n1 sh -c '{WORK} spike 50; exec sleep 900'
        exec sleep 900  # or the script, if Slurm signals it last, would end by itself
    """
    n1 = cluster.n1
    with cluster.plugin():
        job_id = cluster.sbatch(f"{WORK} spike 80; {script}", "-wn1", "--mem=600M")
        for step, mib in ("batch", 80), ("0", 70):
            wait_for(lambda: has_peaked(n1, job_id, step, mib))  # noqa: B023
        n1.stop(signal.SIGKILL)
        try:
            cluster.let_go(job_id)
            last = slurm.job_cgroup("n1", job_id) / "step_2/user/cgroup.events"
            wait_for(lambda: last.exists() and "populated 1" in last.read_text())
        finally:
            n1.start()
        wait_for(lambda: is_running(n1, job_id, "2"))
        slurm.run("scancel", job_id)
        job = account(job_id, 4)
    assert_matches_sacct(slurm, job)
    steps = {name: step.record for name, step in job.steps.items()}
    assert steps["0"].exit.code == 4
    assert [record.state for record in steps.values()] == ["CANCELLED", "FAILED", "COMPLETED", "CANCELLED"]
    assert not any(record.quality.complete for record in steps.values())
    assert any("restarted" in note for note in steps["batch"].quality.notes)
    assert near(steps["batch"].memory.peak_bytes, 80 * MIB, 0.05)
    assert near(steps["0"].memory.peak_bytes, 70 * MIB, 0.05)
    assert burnt(steps["1"], 0.5, 1.5)
    assert steps["1"].memory.peak_bytes is None


def test_a_hung_service_fails_no_job_and_gets_its_record_later(slurm, cluster):
    # An earlier job that is still ending would give a stopped service its whole, long wait_ms.
    wait_for(lambda: not slurm.run("squeue", "--noheader").stdout and not any(slurm.scope("n1").glob("*/step_*")))
    with cluster.plugin(""), cluster.n1.stopped():
        done = slurm.run("srun", "-Qwn1", "sh", "-c", f"{WORK} burn 300; echo $SLURM_JOB_ID", **AS_NOBODY)
    assert done.stderr == ""
    job = account(done.stdout.strip(), 1)
    assert_matches_sacct(slurm, job)
    assert job.total.cpu.total_s >= 0.3
    assert not job.total.quality.complete


def test_without_the_plugin_a_step_is_found_and_says_what_may_be_missing(slurm, cluster):
    script = f"srun -O -n4 sh -c '{UNTIL_TOLD}; {WORK} spike $((20 + 10 * SLURM_PROCID)); exit $SLURM_PROCID'"
    job_id = cluster.sbatch(script, "-N2")
    for daemon in cluster.daemons.values():
        wait_for(lambda: (record := is_running(daemon, job_id, "0")) and len(record.tasks) == 2)  # noqa: B023
    cluster.let_go(job_id)
    job = account(job_id, 3)
    assert_matches_sacct(slurm, job)
    record = job.steps["0"].record
    assert [(task.task_id, task.node, task.exit.code) for task in record.tasks] == [
        (rank, node, rank) for rank, node in enumerate(["n1", "n1", "n2", "n2"])
    ]
    assert near(record.tasks[3].memory.peak_bytes, 50 * MIB, 0.05)
    assert not record.quality.complete
    assert any("did not announce" in note for note in record.quality.notes)


def test_srun_jobacct_run_gives_one_account_and_is_not_counted_twice(slurm, cluster):
    (state := HOME / "runs").mkdir()
    (own_spool := HOME / "own-spool").mkdir()
    run = f"JOBACCT_STATE_DIR={state}/$SLURMD_NODENAME {JOBACCT[0]} run -q --spool {own_spool} --"
    task = f"echo $SLURM_JOB_ID; {run} {WORK} spike $((30 + 20 * SLURM_PROCID))"
    with cluster.plugin():
        job_id = slurm.run("srun", "-N2", "-n2", "sh", "-c", task).stdout.split()[0]
    alone = ended_job(LOGIN, job_id, 2, own_spool, wait_for).steps["0"].record
    assert [(task.task_id, task.node_id, task.node) for task in alone.tasks] == [(0, 0, "n1"), (1, 1, "n2")]
    assert near(alone.tasks[1].memory.peak_bytes, 50 * MIB, 0.05)

    served = account(job_id, 2)
    shutil.copytree(own_spool, SPOOL, dirs_exist_ok=True)
    assert account(job_id, 2).total == served.total


@pytest.mark.full
def test_the_steps_of_a_job_that_runs_out_of_time_match_sacct(slurm, cluster):
    with cluster.plugin():
        job = account(cluster.sbatch("srun sleep 900; exec sleep 900", "-wn1", "--time=1"), 2)
    assert_matches_sacct(slurm, job)
    assert (slurm.sacct(job.id)[job.id]["State"], job.total.state) == ("TIMEOUT", "CANCELLED")


@pytest.mark.full
def test_the_extern_step_is_recorded(slurm, cluster):
    slurm.configure(PrologFlags="Contain")
    try:
        with cluster.plugin():
            job = account(cluster.sbatch("true", "-wn1"), 2)
    finally:
        slurm.configure()
    rows, extern = slurm.sacct(job.id), job.steps["extern"].record
    assert (extern.state, extern.uid) == (rows[f"{job.id}.extern"]["State"], NOBODY.pw_uid)
    assert extern.quality.complete, extern.quality.notes


def check_reload_and_watchdog(drop_ins):
    def shown(name):
        return subprocess.check_output(["systemctl", "show", "--value", "-p", name, "jobacct"], text=True).strip()

    def health():
        environment = {name: value for name, value in os.environ.items() if not name.startswith("JOBACCT_")}
        done = jobacct("doctor", "--health", "--json", "--timeout=120", env=environment)
        return done.returncode, {one["topic"]: one["level"] for one in json.loads(done.stdout)}

    pid, config = shown("MainPID"), Path("/etc/jobacct/jobacct.toml")
    config.parent.mkdir(exist_ok=True)
    for text, status in ("store_argv = maybe", 1), ("store_argv = true", 0):
        config.write_text(text)
        assert subprocess.call(["systemctl", "reload", "jobacct"]) == status
    status, levels = health()
    assert (status, shown("MainPID"), shown("WatchdogUSec")) == (0, pid, "2min")
    assert [topic for topic, level in levels.items() if level != "ok"] == ["gather plugin"]
    assert {"service", "version", "configuration", "slurm", "spank plugin"} <= levels.keys()
    config.unlink()

    (drop_ins / "quick.conf").write_text("[Service]\nWatchdogSec=12\n")
    subprocess.run(["sh", "-c", "systemctl daemon-reload && systemctl restart jobacct"], check=True)
    pid, beats = shown("MainPID"), set()
    wait_for(lambda: beats.add(shown("WatchdogTimestampMonotonic")) or len(beats) > 2, "the heartbeat")
    assert shown("MainPID") == pid
    os.kill(int(pid), signal.SIGSTOP)
    wait_for(lambda: shown("NRestarts") == "1" and shown("ActiveState") == "active", "the watchdog")
    assert shown("MainPID") != pid


@pytest.mark.systemd
def test_the_unit_as_shipped_accounts_a_job_with_the_default_paths(slurm, tmp_path):
    unit = subprocess.check_output([*JOBACCT, "daemon", "--print", "unit"], text=True)
    Path("/etc/systemd/system/jobacct.service").write_text(unit)
    # Python starts slowly in the guest.
    (more := Path("/etc/systemd/system/jobacct.service.d")).mkdir()
    (more / "slow.conf").write_text("[Service]\nTimeoutStartSec=240\n")
    Path("/usr/local/bin/jobacct").unlink(missing_ok=True)
    Path("/usr/local/bin/jobacct").symlink_to(JOBACCT[0])
    subprocess.run([*JOBACCT, "spank-plugin", "--output", plugin := tmp_path / "jobacct.so"], check=True)
    subprocess.run(["systemctl", "daemon-reload"], check=True)
    subprocess.run(["systemctl", "start", "jobacct"], check=True)
    try:
        with slurm.plugstack(f"optional {plugin} wait_ms=120000"):
            task = f"{WORKLOAD} spike 40; echo $SLURM_JOB_ID"
            job_id = slurm.run("srun", "-N2", "sh", "-c", task).stdout.split()[0]
            record = ended_job("/var/lib/jobacct", job_id, 2).total
            check_reload_and_watchdog(more)
    finally:
        subprocess.run(["systemctl", "stop", "jobacct"], check=True)
    assert (record.quality.tracker, record.quality.complete, record.state) == ("bpf", True, "COMPLETED")
    assert [task.node for task in record.tasks] == ["n1", "n2"]
    assert all(near(task.memory.peak_bytes, 40 * MIB, 0.05) for task in record.tasks)
