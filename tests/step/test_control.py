import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from jobacct.collector import Gather
from jobacct.collector.cli.running import ask_steps
from jobacct.collector.core.record import Process
from jobacct.collector.step import control_server as server
from jobacct.collector.step.lock_file import LockFile
from jobacct.collector.step.step_cgroups import StepCgroups
from tests.support.steps import JOBACCT, PATIENCE_S, jobacct, near, started, wait_until
from tests.support.unprivileged import BECOME_NOBODY, NOBODY, as_nobody, for_nobody, own_cgroup
from tests.support.workloads import MIB, WORKLOAD, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def step(tmp_path, *options, command=None, ready=1):
    words = ["run", "-q", "--job", "j", "--json", tmp_path / "out", *options, "--", *(command or workload("hold"))]
    return started([*JOBACCT, *words], ready)


def live():
    return json.loads(jobacct("stat", "j", "--json").stdout)[0]


def final(tmp_path):
    return json.loads((tmp_path / "out").read_text())


def test_four_unequal_tasks_live_and_final(tmp_path):
    # MiB held, CPU ms and MiB written
    script = 'set -- "40 2100 3" "100 1100 1" "20 3100 2" "60 100 10"; shift $JOBACCT_RANK; exec "$0" hold $1'
    fields = "NTasks,MaxRSS,MaxRSSTask,AveRSS,MinCPU,MinCPUTask,AveCPU,MaxDiskWrite,MaxDiskWriteTask,TRESUsageInMaxTask"
    options = ["-nP", "--noconvert", "-o", f"{fields},TRESUsageInMinTask"]
    with step(tmp_path, "-n", 4, command=["sh", "-c", script, WORKLOAD], ready=4):
        while_running = jobacct("stat", "j.0", *options).stdout
    for row in (while_running, jobacct("acct", "-j", "j.0", *options).stdout.splitlines()[-1]):
        count, most, most_rank, mean, least_cpu, least_rank, mean_cpu, written, writer, tops, bottoms = row.split("|")
        assert (count, most_rank, least_cpu, least_rank, mean_cpu, writer) == (
            "4",
            "1",
            "00:00:00",
            "3",
            "00:00:01",
            "3",
        )
        assert near(int(most), 100 * MIB, 0.02) and near(int(mean), 55 * MIB, 0.02)
        assert near(float(written[:-1]) * MIB if written.endswith("M") else int(written), 10 * MIB, 0.001)
        assert "cpu=2" in tops or "cpu=00:00:00" in tops
        assert "mem=2" in bottoms
    assert near(final(tmp_path)["memory"]["peak_bytes"], 220 * MIB, 0.02)


def test_suspended_time_is_reported_and_not_counted(tmp_path):
    with step(tmp_path, "--time", "8s", command=["sh", "-c", 'echo ready; exec "$0" burn 100000', WORKLOAD]) as process:
        assert jobacct("suspend", "j").returncode == 0
        frozen = live()
        later = wait_until(lambda: (now := live())["suspended_s"] + now["elapsed_s"] > 8.2 and now)
        assert (later["state"], later["cpu"], later["elapsed_s"]) == (
            "SUSPENDED",
            frozen["cpu"],
            pytest.approx(frozen["elapsed_s"], abs=0.001),
        )
        assert jobacct("resume", "j").returncode == 0
        assert live()["state"] == "RUNNING"
        assert jobacct("suspend", "j").returncode == jobacct("cancel", "j.0").returncode == 0
        assert process.wait(60) == -signal.SIGTERM
    record = final(tmp_path)
    assert (record["state"], record["reason"]) == ("CANCELLED", "cancelled by uid 0")
    assert record["suspended_s"] > later["suspended_s"]
    assert "is not running" in jobacct("stat", "j").stderr


def as_another_user(*words):
    """`nobody`, looking at the same state folder as root."""
    shared = f"JOBACCT_STATE_DIR={os.environ['JOBACCT_STATE_DIR']}"
    command = [shared if word.startswith("JOBACCT_STATE_DIR=") else word for word in as_nobody()]
    return subprocess.run([*command, *words], capture_output=True, text=True)


def test_only_root_and_the_owner_read_or_steer(tmp_path, state_dir):
    with step(tmp_path) as process:
        for _ in ("by the socket's mode", "by peer credentials alone"):
            for request in ("stat", "suspend", "cancel"):
                refused = as_another_user(request, "j")
                assert (refused.returncode, "root" in refused.stderr, "j.0" in refused.stdout) == (125, True, False)
            assert json.loads(as_another_user("stat", "--json").stdout) == []
            next((state_dir / "run/live").glob(".*")).chmod(0o666)
        assert live()["state"] == "RUNNING"
    assert process.returncode == 0
    with step(tmp_path, "--user", "nobody", command=[for_nobody(WORKLOAD), "hold"]) as process:
        assert json.loads(as_another_user("stat", "j", "--json").stdout)[0]["user"] == "nobody"
        assert [as_another_user(request, "j").returncode for request in ("suspend", "resume")] == [0, 0]
        assert jobacct("suspend", "j").returncode == 0
        assert "only root" in as_another_user("resume", "j").stderr
        assert as_another_user("cancel", "j").returncode == 0
        process.wait(60)
    assert final(tmp_path)["reason"] == f"cancelled by uid {NOBODY.pw_uid}"


def test_pids_are_the_living_processes_even_of_an_orphan_and_only_the_owner_sees_them(tmp_path):
    def table():
        return [line.split("|") for line in jobacct("stat", "-iP", "-j", "j", "-o", "AllocTRES").stdout.split()]

    script = ["sh", "-c", '/bin/true; "$0" hold; true', WORKLOAD]
    with step(tmp_path, "--mem", "100M", "-n", "1", command=script) as process:
        shell = psutil.Process(live()["tasks"][0]["pid"])
        pids = ",".join(map(str, sorted([shell.pid, shell.children()[0].pid])))
        expected = [["JobID", "Nodelist", "Pids", "AllocTRES"], ["j.0", live()["node"], pids, "cpu=1,mem=100M,node=1"]]
        assert table() == expected
        assert jobacct("stat", "-nP", "-o", "pids,jobid").stdout == f"{pids}|j.0\n"
        assert jobacct("stat", "--pidformat").stdout.splitlines()[1] == f"{'-' * 12} {'-' * 20} {'-' * 20} "
        assert as_another_user("stat", "-in").stdout == as_another_user("stat", "-in", "j").stdout == ""
        process.kill()
        process.wait()
        assert table() == expected
        assert jobacct("cancel", "j").returncode == 0


def test_pids_come_from_the_tracker_where_there_is_no_cgroup():
    cgroups = StepCgroups(steerable=True)
    cgroups.living = lambda: [(SimpleNamespace(process=Process(pid=pid), start_ticks=1), 0) for pid in (7, None)]
    assert cgroups.pids() == [7]


def test_silent_clients_do_not_hold_up_a_limit(tmp_path, state_dir):
    with step(tmp_path, "--time", "2s") as process, contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(next((state_dir / "run/live").glob(".*"))))
        assert process.wait(60) == 124


def test_a_step_that_nobody_would_answer_for_is_passed_over():
    def listed():
        done = jobacct("stat", "-nP", "-o", "JobID")
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    with Gather(job="j") as gather, started(workload("hold")) as task:
        assert gather.container_id and listed() == []
        gather.add_task(task.pid)
        assert listed() == ["j.0"]
        gather.end_poll()
        assert listed() == []
        gather.start_poll()
        assert listed() == ["j.0"]


def test_the_answer_to_a_cancel_is_sent_before_the_collector_can_exit(monkeypatch):
    real_line, replied = server._line, threading.Event()

    def slow_line(reply):
        wait_until(lambda: gather._step.outcome)
        time.sleep(0.1)
        replied.set()
        return real_line(reply)

    monkeypatch.setattr(server, "_line", slow_line)
    monkeypatch.setattr(server, "_PATIENCE_S", PATIENCE_S)
    with Gather(job="j") as gather, started(workload("hold")) as task:
        gather.add_task(task.pid)
        cancel = subprocess.Popen([*JOBACCT, "cancel", "j"])
        assert task.wait(60) == -signal.SIGTERM
    assert (replied.is_set(), cancel.wait(60)) == (True, 0)


def test_a_lock_file_that_is_not_yet_locked_is_no_orphan(state_dir):
    (state_dir / "run/live").mkdir(parents=True)
    (state_dir / "run/live/j.0").touch()
    assert ask_steps(None, "stat") == []


def test_an_orphan_that_another_command_is_looking_at_is_still_reached(state_dir, monkeypatch):
    with started([*JOBACCT, "run", "--job", "j", "--", *workload("hold")]) as collector:
        collector.kill()
        collector.wait()
        other = LockFile.of_orphan(str(state_dir / "run/live/j.0"))
        with monkeypatch.context() as patch:
            patch.setattr(time, "sleep", lambda _: other.close())
            assert [answer.record.state for answer in ask_steps("j", "stat")] == ["RUNNING"]
        assert jobacct("cancel", "j").returncode == 0


def test_no_header_comes_above_an_error():
    done = jobacct("stat", "j")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)


def test_watch_shows_frames_until_the_job_ends(tmp_path):
    with step(tmp_path, command=[*workload("hold", 30), "0", "0", "[red]\x1b[2J"]):
        watcher = subprocess.Popen(
            [*JOBACCT, "stat", "j", "--watch", "--interval", "0.05"], stdout=subprocess.PIPE, text=True
        )
        frames = [watcher.stdout.readline() for _ in range(4)]
    watcher.communicate(timeout=60)
    assert watcher.returncode == 0
    assert "Peak" in frames[0] and "Peak" in frames[2]
    assert all(word in frames[3] for word in ("j.0", "RUNNING", "30.", r"[red]\x1b[2J"))


def attach(tmp_path, *target):
    process = subprocess.Popen(
        [
            *JOBACCT,
            "attach",
            *map(str, target),
            "--json",
            tmp_path / "seen",
            "--freq",
            "0.05",
            "--profile",
            tmp_path / "series.jsonl",
        ]
    )
    wait_until(lambda: (tmp_path / "series.jsonl").exists() and (tmp_path / "series.jsonl").stat().st_size, "a sample")
    return process


def test_attach_to_a_cgroup_only_reads(tmp_path):
    script = 'echo $$ > "$1/cgroup.procs"; "$0" hold 40; "$0" spike 100'
    with own_cgroup() as folder:
        with started(["sh", "-c", script, WORKLOAD, folder]):
            brief = jobacct("attach", "--cgroup", folder, "--duration", "0.1s", "--json", "-", "-q")
            watcher = attach(tmp_path, "--cgroup", folder)
        assert watcher.wait(60) == 0
        assert [path for path in folder.iterdir() if path.is_dir()] == []
    early, whole = json.loads(brief.stdout), json.loads((tmp_path / "seen").read_text())
    assert (early["state"], early["processes"]["running"]) == ("RUNNING", 2)
    assert near(early["memory"]["peak_bytes"], 40 * MIB, 0.03)
    assert near(whole["memory"]["peak_bytes"], 100 * MIB, 0.02)
    assert whole["processes"]["running"] == 0


def test_attach_to_a_pid_moves_nothing(tmp_path):
    with started(["sh", "-c", '"$0" hold 40; "$0" burn 500; exit 3', WORKLOAD]) as target:
        before = Path(f"/proc/{target.pid}/cgroup").read_text()
        watcher = attach(tmp_path, "--pid", target.pid)
        assert Path(f"/proc/{target.pid}/cgroup").read_text() == before
        assert "another user's" in as_another_user("attach", "--pid", str(target.pid)).stderr
    assert watcher.wait(60) == 0
    record = json.loads((tmp_path / "seen").read_text())
    assert (record["exit"]["code"], record["processes"]["count"]) == (3, 3)
    assert record["cpu"]["total_s"] > 0.45
    assert record["memory"]["peak_bytes"] >= 40 * MIB


def test_a_user_attaches_to_their_own_process():
    with started([*BECOME_NOBODY, for_nobody(WORKLOAD), "hold", 30]) as target:
        words = ["attach", "--pid", str(target.pid), "--duration", "0.1s", "--json", "-"]
        record = json.loads(subprocess.run([*as_nobody(), *words], capture_output=True).stdout)
    assert near(record["memory"]["peak_bytes"], 30.5 * MIB, 0.05)
    assert target.returncode == 0


@pytest.mark.host
def test_the_summary_of_an_attach_does_not_divide_a_life_by_a_moment():
    with started(workload("hold", 1, 300)) as target:
        done = jobacct("attach", "--pid", target.pid, "--duration", "0.1s")
    assert "since it began" in done.stderr and "CPUs busy" not in done.stderr
