"""A job outlives its collector, and the next command finishes the record."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from jobacct.collector.cli.main import main
from jobacct.collector.history.sender import Sender
from jobacct.collector.host.folders import runtime_dirs
from jobacct.collector.step.lock_file import lock_paths
from tests.support.leaks import alive, cgroups_below, private_hooks, published
from tests.support.steps import JOBACCT, jobacct, started, wait_until
from tests.support.unprivileged import entering, own_cgroup
from tests.support.workloads import WORKLOAD, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def history(*words):
    return json.loads(jobacct("acct", "--json", *words).stdout)


def test_the_job_goes_on_and_its_record_is_finished_from_the_cgroup(tmp_path):
    script = f'"$0" hog 0 & "$0" hold; "$0" burn 400; touch {tmp_path}/done'
    with started([*JOBACCT, "run", "--job", "j", "--", "sh", "-c", script, WORKLOAD]) as collector:
        collector.kill()
        collector.wait()
        (running,) = json.loads(jobacct("stat", "--json").stdout)
        assert (running["state"], running["quality"]["complete"]) == ("RUNNING", False)
        assert history()[0]["state"] == "RUNNING"
    record = wait_until(lambda: (found := history()[0])["state"] == "LOST" and found)
    assert (tmp_path / "done").exists()
    assert record["cpu"]["total_s"] >= 0.4 and record["tasks"][0]["cpu"]["total_s"] >= 0.4
    assert record["quality"]["sources"]["cpu.total_s"] == "exact"
    assert (record["exit"], record["memory"]["peak_bytes"]) == ({"code": None, "signal": None}, None)
    assert "collector was killed" in record["quality"]["notes"][0]
    for reading in ("completion", "bash"), ("config",), ("doctor",), ("stat",), ("report", "j"), ("tree", "j"):
        jobacct(*reading)
    assert "populated 1" in Path(record["container"]["path"], "cgroup.events").read_text()  # they killed no leftover
    assert (history(), jobacct("stat", "--json").stdout, jobacct("suspend", "j").returncode) == ([record], "[]\n", 125)
    assert jobacct("run", "--no-history", "--", "true").returncode == 0
    assert not os.path.exists(record["container"]["path"])
    assert [found["state"] for found in history()] == ["LOST"]


def test_an_orphan_can_still_be_steered():
    with started([*JOBACCT, "run", "--job", "j", "--", *workload("hold")]) as collector:
        assert jobacct("suspend", "j").returncode == 0
        collector.kill()
        collector.wait()
        assert jobacct("stat", "j", "-nP", "-o", "State").stdout == "SUSPENDED\n"
        assert jobacct("resume", "j").returncode == 0
        assert jobacct("stat", "j", "-nP", "-o", "State").stdout == "RUNNING\n"
        assert jobacct("cancel", "j").returncode == 0
        assert collector.stdout.read() == b""
    (record,) = history()
    assert (record["state"], record["reason"]) == ("CANCELLED", "cancelled by uid 0")
    assert record["end_unix_s"] > record["start_unix_s"]


LAUNCHER = """
import os, subprocess, sys
from jobacct.collector import Gather
gather, tasks = Gather(job="j"), []
for burnt_ms in ("100", "500"):
    command = ["sh", "-c", 'read go; exec "$0" burn "$1"', sys.argv[1], burnt_ms]
    tasks.append(subprocess.Popen(command, stdin=subprocess.PIPE))
    gather.add_task(tasks[-1].pid)
    tasks[-1].communicate(b"go\\n")
    if sys.argv[2:] and len(tasks) == 1:
        gather.remove_task(tasks[0].pid)
        gather._step.sample()
os._exit(0)
"""


@pytest.mark.parametrize("more", [[], ["the first is removed"]])
def test_tasks_that_share_a_rank_keep_their_own_figures(more):
    subprocess.run([sys.executable, "-c", LAUNCHER, WORKLOAD, *more], check=True)
    (record,) = history()
    assert [(task["task_id"], task["cpu"]["total_s"]) for task in record["tasks"]] == [
        (0, pytest.approx(0.1, abs=0.08)),
        (0, pytest.approx(0.5, abs=0.08)),
    ]


def test_a_killed_run_still_reaches_its_spool_folder(scratch, tmp_path):
    with started([*JOBACCT, "run", "--job", "j", "--spool", scratch, "--", *workload("hold")]) as collector:
        collector.kill()
    wait_until(lambda: history()[0]["state"] == "LOST")
    elsewhere = jobacct("acct", "--json", "--spool", scratch, env=os.environ | {"JOBACCT_STATE_DIR": str(tmp_path)})
    assert json.loads(elsewhere.stdout) == history()


def test_a_step_that_had_run_out_of_memory_or_time_says_so_without_its_collector(state_dir):
    for limit, script in ("--mem=50M", '"$0" hog 200; echo; read a'), ("--time=1s", "trap echo TERM; read a; read b"):
        with started([*JOBACCT, "run", limit, "--grace=600", "--", "sh", "-c", script, WORKLOAD]) as collector:
            wait_until(
                lambda: any(re.search('"verdict"|"oom"', lock.read_text()) for lock in state_dir.glob("run/live/[!.]*"))
            )
            collector.kill()
        wait_until(lambda: history()[-1]["state"] != "RUNNING")
    assert [record["state"] for record in history()] == ["OUT_OF_MEMORY", "TIMEOUT"]


def test_kills_at_a_hundred_moments_lose_nothing_and_leave_nothing(tmp_path):
    program, registry = private_hooks(tmp_path)
    moments, ids = random.Random(6), []
    with own_cgroup() as home:

        def launch(job):
            enter = entering(home)
            task = ["sh", "-c", f'echo > {tmp_path}/ran-{job}; "$0" brief 50; "$0" burn 30', WORKLOAD]
            return subprocess.Popen([*enter, sys.executable, program, "run", "-q", "--job", job, "--", *task])

        def claimed(process, job):
            claim = f"{os.environ['JOBACCT_STATE_DIR']}/run/live/{job}.0"
            while process.poll() is None and not os.path.exists(claim):
                time.sleep(0.001)
            return time.monotonic()

        start = claimed(process := launch("whole"), "whole")
        assert process.wait() == 0
        life_s = time.monotonic() - start  # from the first thing that it makes, to its exit
        for number in range(100):
            claimed(process := launch(str(number)), str(number))
            time.sleep(moments.uniform(0, life_s))
            process.kill()
            process.wait()
            ids.append(published(registry))
        wait_until(lambda: "populated 0" in (home / "cgroup.events").read_text(), "the jobs to end")
        states = {record["job"]: record["state"] for record in history()}
        assert cgroups_below(home) == []
    ran = {path.name.removeprefix("ran-") for path in tmp_path.glob("ran-*")}
    assert ran <= states.keys()
    assert "LOST" in states.values() and set(states.values()) <= {"LOST", "COMPLETED"}
    assert os.listdir(f"{os.environ['JOBACCT_STATE_DIR']}/run/live") == []
    wait_until(lambda: not any(map(alive, ids)), "the hooks to go")


def test_a_kill_for_memory_outranks_a_later_time_limit_as_it_does_with_a_collector(state_dir):
    script = 'trap echo TERM; "$0" hog 200; read a; read b'
    with started([*JOBACCT, "run", "--mem=50M", "--time=3s", "--grace=600", "--", "sh", "-c", script, WORKLOAD]) as run:
        run.kill()
    wait_until(lambda: history()[0]["state"] != "RUNNING")
    assert history()[0]["state"] == "OUT_OF_MEMORY"


@pytest.mark.parametrize("fault", ["history/0/history.db/x", "run"], ids=["the database", "the runtime folder"])
def test_an_orphan_is_cancelled_and_cleared_up_although_a_store_is_unusable(state_dir, fault):
    (state_dir / fault).parent.mkdir(0o700, parents=True, exist_ok=True)
    (state_dir / fault).touch()
    try:
        with own_cgroup() as home:
            with started([*entering(home), *JOBACCT, "run", "--no-history", "--job=j", "--", *workload("hold")]) as run:
                run.kill()
                run.wait()
                assert jobacct("cancel", "j").returncode == 0
            assert (cgroups_below(home), lock_paths(0)) == ([], [])
    finally:
        shutil.rmtree(runtime_dirs()[1], ignore_errors=True)


def test_a_spool_folder_that_hangs_is_waited_for_once_and_after_the_outputs(scratch, monkeypatch):
    command = [*JOBACCT, "run", "--spool", scratch, "--", *workload("hold")]
    with own_cgroup() as home:
        with started([*entering(home), *command]) as first, started([*entering(home), *command]) as second:
            first.kill()
            second.kill()
        wait_until(lambda: "populated 0" in (home / "cgroup.events").read_text(), "the jobs to end")
        check_waits_of_a_run(scratch, monkeypatch)


def check_waits_of_a_run(scratch, monkeypatch):
    waits = []
    monkeypatch.setattr(Sender, "send", lambda _, patience_s=None: waits.append((patience_s, (scratch / "r").exists())))
    monkeypatch.setattr("jobacct.collector.cli.run.hold_signals", set)
    monkeypatch.setattr("jobacct.collector.cli.run.Relay", lambda _: mock.Mock(late=None))
    monkeypatch.setattr("jobacct.collector.cli.run.let_go_of_descriptors", set)
    assert main(["run", "-q", "--spool", str(scratch), "--json", str(scratch / "r"), "--", "true"]) == 0
    assert [(patience_s is not None and patience_s <= 1, written) for patience_s, written in waits] == [
        (True, False),
        (False, True),
    ]
