"""Inside other jobs, namespaces and systemd, and when the ground moves."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jobacct.cgroup.group import Cgroup
from jobacct.collector import Gather
from jobacct.collector.step.account import Account
from jobacct.collector.trackers.base import ScopeReading
from jobacct.collector.trackers.table import ProcessTable, Scope
from tests.support.kernel import CAN_TURN_OFF_PRESSURE
from tests.support.leaks import cgroups_below
from tests.support.steps import JOBACCT, jobacct, near, run_cli, run_here, started, wait_until
from tests.support.unprivileged import entering, own_cgroup
from tests.support.workloads import MIB, WORKLOAD, workload

kernel = pytest.mark.kernel


@kernel
def test_a_run_inside_a_run(tmp_path):
    job = ["sh", "-c", '"$0" spike 100; "$0" burn 300; "$0" brief 5', WORKLOAD]
    outer, tree = run_here([*JOBACCT, "run", "-q", "--mem", "1G", "--json", str(tmp_path / "inner"), "--", *job])
    inner = json.loads((tmp_path / "inner").read_text())
    assert (outer.state, inner["state"], inner["quality"]["tracker"]) == ("COMPLETED", "COMPLETED", "bpf")
    assert inner["container"]["path"].startswith(outer.container.path + "/")
    assert near(inner["memory"]["peak_bytes"], 100 * MIB, 0.02)
    assert inner["quality"]["sources"]["memory.peak_bytes"] == outer.quality.sources["memory.peak_bytes"]
    assert 105 * MIB < outer.memory.peak_bytes < 135 * MIB  # with the inner collector
    assert near(
        outer.cpu.total_s, inner["cpu"]["total_s"] + sum(one.cpu_s for one in tree[:7] if one.comm != "sh"), 0.05
    )
    assert (inner["processes"]["count"], outer.processes.count, outer.processes.left) == (9, 15, 0)
    assert [process.comm for process in tree[:5]] == ["jobacct", "start-task", "sh", "signal-witness", "signal-witness"]


@pytest.mark.host
def test_usage_has_the_work_of_a_run_inside_a_run_once(tmp_path):
    def cpu_s(*options):
        rows = json.loads(jobacct("usage", "--json", *options, env=environment).stdout)
        return [row["cpu_s"] for row in rows]

    environment, inner = os.environ | {"JOBACCT_STATE_DIR": str(tmp_path)}, [*JOBACCT, "run", "--name", "inner", "--"]
    jobacct("run", "--name", "outer", "--", *inner, *workload("burn", 300), env=environment)
    whole, part = cpu_s("--by", "name")
    assert cpu_s() == [whole] and 0.3 <= part < whole


@pytest.mark.host
def test_a_run_is_nested_only_in_one_that_records_its_work_in_the_same_place(tmp_path):
    def is_nested(*before):
        inner = [*JOBACCT, "run", "-q", "--json", "-", "--", "true"]
        return json.loads(subprocess.check_output([*before, *inner]))["nested"]

    outer = [*JOBACCT, "run", "-q"]
    assert is_nested(*outer, "--", *outer, "--no-history", "--")
    assert is_nested(*outer, "--", "sh", "-c", '(sleep 0.2 && exec "$@" &) | cat', "sh"), "an orphan"
    assert not is_nested(*outer, "--no-history", "--")
    assert not is_nested(*outer, "--", "env", f"JOBACCT_STATE_DIR={tmp_path}")
    with started([*outer, "--", "sh", "-c", "echo $JOBACCT_RECORDER; exec cat"], ready=0) as beside:
        assert not is_nested("env", f"JOBACCT_RECORDER={beside.stdout.readline().decode().strip()}"), "as by sbatch"


@pytest.mark.guest
def test_inside_pid_and_cgroup_namespaces(tmp_path):
    remount = 'umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && exec "$@"'
    outputs = ["--json", tmp_path / "record", "--tree", tmp_path / "tree"]
    run = [*JOBACCT, "run", "-q", "--mem", "500M", *outputs, "--", "sh", "-c", '"$0" spike 100; echo $$', WORKLOAD]
    with own_cgroup() as home:
        inside = [*entering(home), "unshare", "--cgroup", "sh", "-c", remount, "sh", *run]
        done = subprocess.run(["unshare", "--pid", "--fork", "--mount-proc", *inside], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert cgroups_below(home) == []
        assert (home / "cgroup.subtree_control").read_text().split() == []
    record = json.loads((tmp_path / "record").read_text())
    assert (record["quality"]["tracker"], record["quality"]["sources"]["memory.peak_bytes"]) == ("bpf", "exact")
    assert near(record["memory"]["peak_bytes"], 100 * MIB, 0.02)
    pids = {
        process["comm"]: process["pid"] for process in map(json.loads, (tmp_path / "tree").read_text().splitlines())
    }
    assert pids["sh"] == record["tasks"][0]["pid"] == int(done.stdout) < 20


@kernel
@pytest.mark.host
def test_a_reused_pid_is_two_processes():
    # A signal that comes back shows that the collector has made its last thread, which would take a pid.
    script = """trap go=1 USR1; kill -USR1 $PPID; until [ "$go" ]; do :; done
                for i in 1 2; do echo 499 > /proc/sys/kernel/ns_last_pid; /bin/true $i; done"""
    private = ["unshare", "--pid", "--fork", "--mount-proc"]
    done = subprocess.run([*private, *JOBACCT, "run", "-q", "--tree", "-", "sh", "-c", script], capture_output=True)
    twins = [process for process in map(json.loads, done.stdout.splitlines()) if process["comm"] == "true"]
    assert sorted((process["pid"], process["argv"][1]) for process in twins) == [(500, "1"), (500, "2")]
    assert twins[0]["id"] != twins[1]["id"]


@pytest.mark.guest
def test_a_shared_cgroup_is_not_disturbed():
    """With a shell beside us there are no controllers to be had, so the collector enforces the limit."""
    with own_cgroup() as home, started([*entering(home), *workload("hold")]) as neighbour:
        run = [*JOBACCT, "run", "-q", "--mem", "80M", "--json", "-", "--", *workload("hog", 300)]
        record = json.loads(subprocess.run([*entering(home), *run], capture_output=True).stdout)
        assert (home / "cgroup.procs").read_text().split() == [str(neighbour.pid)]
        assert ((home / "cgroup.type").read_text(), cgroups_below(home)) == ("domain\n", [])
    assert (record["state"], record["oom"]["enforced_by"]) == ("OUT_OF_MEMORY", "collector")
    assert record["quality"]["sources"]["memory.peak_bytes"] == "attributed"


@pytest.mark.guest
def test_a_limit_on_the_job_marks_only_the_victims_step():
    with Gather(job="two") as calm, Gather(job="two") as greedy, started(workload("hold")) as bystander:
        calm.add_task(bystander.pid)
        job_folder = Path(calm.record().container.path).parent
        (job_folder / "memory.max").write_text("80M")
        (job_folder / "memory.swap.max").write_text("0")
        with started(["sh", "-c", 'echo; read go; exec "$0" hog 300', WORKLOAD]) as hog:
            greedy.add_task(hog.pid)
        bystander.stdin.close()
        bystander.wait()
    assert (calm.record().state, greedy.record().state) == ("COMPLETED", "OUT_OF_MEMORY")
    oom = greedy.record().oom
    assert (oom.limit, oom.limit_bytes, oom.victims[0].pid) == (str(job_folder), 80 * MIB, hog.pid)


@kernel
def test_a_process_that_leaves_is_flagged_and_let_be():
    with own_cgroup() as elsewhere:
        leaver = shlex.join([*entering(elsewhere), *workload("hog", 0)])
        record, tree = run_here(["sh", "-c", f"{leaver} & until read pid < {elsewhere}/cgroup.procs; do :; done"])
        assert len((elsewhere / "cgroup.procs").read_text().split()) == 1
    assert (record.processes.left, record.processes.running, record.quality.complete) == (1, 0, False)
    assert [process.left for process in tree] == [False, True]


@kernel
def test_a_cgroup_removed_under_us_keeps_its_last_figures():
    with Gather() as gather:
        with started(["sh", "-c", 'echo; read go; "$0" burn 200', WORKLOAD]) as task:
            gather.add_task(task.pid)
        before = gather.record()
        folder = Path(before.container.path)
        wait_until(lambda: "populated 0" in (folder / "cgroup.events").read_text())
        (folder / "task_0").rmdir()
        folder.rmdir()
    record = gather.record()
    assert record.cpu.total_s == before.cpu.total_s >= 0.2
    assert (record.state, record.quality.complete, record.quality.sources["cpu.total_s"]) == (
        "COMPLETED",
        False,
        "sampled",
    )
    assert not folder.parent.exists()


@kernel
def test_a_removed_cgroup_is_not_billed_for_what_a_task_used_before_it_came():
    script = "import os, time\nwhile time.process_time() < 0.5: pass\nprint(flush=True)\nos.read(0, 1)\nos.system(':')"
    with Gather() as gather:
        with started([sys.executable, "-c", script]) as task:
            gather.add_task(task.pid)
        folder = Path(gather.record().container.path)
        wait_until(lambda: "populated 0" in (folder / "cgroup.events").read_text())
        before = gather.record()
        (folder / "task_0").rmdir()
        folder.rmdir()
        assert not gather.record().quality.complete
    record = gather.record()
    assert record.cpu.total_s == before.cpu.total_s
    assert record.tasks[0].cpu.total_s == before.tasks[0].cpu.total_s


@pytest.mark.guest
def test_a_controller_taken_away_is_not_read_as_zero(scratch):
    with (
        Gather() as gather,
        started(["sh", "-c", f'echo; read go; "$0" file 8 {scratch}/f; "$0" hold', WORKLOAD]) as task,
    ):
        gather.add_task(task.pid)
        os.write(task.stdin.fileno(), b"\n")
        task.stdout.readline()
        before = gather.record()
        for folder in (Path(before.container.path), Path(before.container.path).parent):
            (folder / "cgroup.subtree_control").write_text("-io")
        after = gather.record()
    assert [record.quality.sources["io.block_read_bytes"] for record in (before, after)] == ["exact", "attributed"]
    assert near(after.io.block_write_bytes, 8 * MIB, 0.02)


def test_without_a_peak_file_the_highest_sample_stands_in(tmp_path):
    (tmp_path / "cpu.stat").write_text("usage_usec 1\n")
    (tmp_path / "memory.stat").write_text("anon 0\nshmem 0\n")
    account = Account(Scope(cgroup := Cgroup(str(tmp_path))))
    peaks = []
    for current in (0, 700, 300):
        (tmp_path / "memory.current").write_text(f"{current}\n")
        account.update(ScopeReading({}), ProcessTable(account.scope, print), {})
        peaks.append(account.figures.get("memory.charged_peak_bytes"))
    cgroup.close()
    assert peaks == [None, (700, "sampled"), (700, "sampled")]


@pytest.mark.systemd
def test_under_systemd_a_delegated_scope_survives_a_reload():
    script = 'systemctl daemon-reload; "$0" spike 60; exec "$0" hog 300'
    done, record, _ = run_cli(["--mem", "100M", "--cpus", "1", "--pids", "50"], ["sh", "-c", script, WORKLOAD])
    scope = record["container"]["path"].partition("/jobacct/")[0]
    assert scope.startswith("/sys/fs/cgroup/system.slice/jobacct-") and scope.endswith(".scope")
    assert (done.returncode, record["state"], record["oom"]["enforced_by"]) == (-9, "OUT_OF_MEMORY", "kernel")
    assert record["quality"]["complete"]
    assert {record["quality"]["sources"][key] for key in ("memory.peak_bytes", "io.block_write_bytes")} == {"exact"}
    wait_until(lambda: not os.path.exists(scope), "systemd to remove the scope")


@pytest.mark.systemd
def test_under_systemd_a_delegated_unit_is_used_as_it_is():
    command = [
        "systemd-run",
        "--quiet",
        "--scope",
        "--unit=mine",
        "-p",
        "Delegate=yes",
        *JOBACCT,
        "run",
        "--json",
        "-",
        "true",
    ]
    record = json.loads(subprocess.run(command, capture_output=True).stdout)
    assert "/mine.scope/jobacct/" in record["container"]["path"]
    assert record["quality"]["sources"]["memory.peak_bytes"] == "exact"
    assert jobacct("doctor").returncode == 0


@pytest.mark.systemd
def test_under_systemd_a_unit_with_a_limit_is_not_left():
    scope = ["systemd-run", "--quiet", "--scope", "--unit=small", "-p", "MemoryMax=150M"]
    done = subprocess.run([*scope, *JOBACCT, "run", "--json", "-", *workload("spike", 20)], capture_output=True)
    assert "/small.scope/jobacct/" in json.loads(done.stdout)["container"]["path"]


@kernel
def test_pressure_is_kept_for_the_step_and_not_for_the_levels_above():
    with Gather() as gather, started(workload("hold")) as task:
        gather.add_task(task.pid)
        step = Path(gather.record().container.path)
        kept = [(folder / "cpu.pressure").exists() for folder in (step, step.parent)]
    assert kept == [True, not CAN_TURN_OFF_PRESSURE]
    assert gather.record().pressure.cpu_some_s is not None


@pytest.mark.systemd
@pytest.mark.parametrize("rule", ["AllowedCPUs=0", "TasksMax=77", "DevicePolicy=closed", "IPAddressDeny=any"])
def test_under_systemd_a_unit_that_confines_in_another_way_is_not_left(rule):
    name = rule.partition("=")[0]
    scope = ["systemd-run", "--quiet", "--scope", f"--unit={name}", "-p", rule]
    done = subprocess.run([*scope, *JOBACCT, "run", "-q", "cat", "/proc/self/cgroup"], capture_output=True, text=True)
    assert f"/{name}.scope/jobacct/" in done.stdout, done.stderr
