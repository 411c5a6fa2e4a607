"""An ordinary user's `run`, with the node service and without."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jobacct.collector.host import procfs
from tests.support.kernel import HAS_MEMORY_PEAK
from tests.support.service import jobs_in
from tests.support.steps import near, started, wait_until
from tests.support.unprivileged import NOBODY, jobacct_for_nobody, own_cgroup, python_as_nobody
from tests.support.ways import way_named
from tests.support.workloads import MIB

pytestmark = pytest.mark.kernel
host = pytest.mark.host

FOUR_WORKERS = 'for i in 1 2 3 4; do sleep {} | "$0" hold {} > /dev/null & done; wait'
IN_A_JOB = {"SLURM_JOB_ID": "77", "SLURM_CPUS_ON_NODE": "4", "SLURM_MEM_PER_CPU": "500", "SLURM_JOB_NUM_NODES": "1"}


@pytest.fixture(scope="module")
def served():
    with way_named("served") as way:
        yield way


@pytest.fixture
def alone():
    with way_named("user") as way:
        yield way


def advice(way, job):
    report = json.loads(way.call("report", "--json", job).stdout)
    return report, {item["option"]: item["value"] for item in report["suggestions"]}


@host
@pytest.mark.parametrize(
    ("words", "key", "truth"),
    [
        (["spike", 300], "memory.peak_bytes", 300 * MIB),
        (["pair", 150], "memory.peak_bytes", 300 * MIB),
        (["share", 200, 8], "memory.peak_bytes", 200 * MIB),
        (["daemon", 1000], "cpu.total_s", 1),
        (["orphans", 500, 1], "io.write_bytes", 500 * MIB),
        (["brief", 5000], "processes.count", 5001),
    ],
)
def test_the_service_gives_a_user_the_trackers_figures(served, words, key, truth):
    _, record = served.run([], [served.workload, *words])
    section, name = key.split(".")
    assert near(record[section][name], truth, 0.02 if section != "cpu" else 0.1)
    quality = record["quality"]
    assert (quality["tracker"], quality["complete"], quality["lost_events"], quality["notes"]) == ("bpf", True, 0, [])
    assert (record["uid"], record["unverified"], record["container"]["path"]) == (NOBODY.pw_uid, True, None)


@host
def test_runs_side_by_side_and_inside_one_another_are_told_apart(served):
    inner = [served.jobacct, "run", "-q", "--json", path := served.new_file(), served.workload, "spike", 60]
    with served.started([], [served.workload, "hold", 100]) as first:
        _, outer = served.run([], inner)
    peaks = [record["memory"]["peak_bytes"] for record in (first.record(), json.loads(path.read_text()), outer)]
    assert near(peaks[0], 100 * MIB, 0.02) and near(peaks[1], 60 * MIB, 0.02) and 62 * MIB < peaks[2] < 90 * MIB


@host
def test_a_served_run_writes_its_own_files_and_has_its_limits(served):
    tree, profile = served.new_file(), served.new_file().with_suffix(".jsonl")
    options = ["--tree", tree, "--profile", profile, "--freq", "0.1", "--mem", "80M"]
    done, record = served.run(options, ["sh", "-c", '"$0" brief 2000; sleep 0.5; exec "$0" hog 300', served.workload])
    assert (done.returncode, record["state"], record["quality"]["tracker"]) == (-9, "OUT_OF_MEMORY", "bpf")
    assert len(tree.read_text().splitlines()) == record["processes"]["count"] == 2003
    assert len(profile.read_text().splitlines()) >= 3
    assert {file.stat().st_uid for file in (tree, profile)} == {NOBODY.pw_uid}


@host
def test_a_served_run_loads_nothing_of_the_collector(served):
    script = """import os, sys
from jobacct.collector.cli.main import main
out = os.dup(1)
main(["run", "true"])
os.write(out, " ".join(sys.modules).encode())"""
    words = [*python_as_nobody()[:-1], f"JOBACCT_STATE_DIR={served.folder}", python_as_nobody()[-1], "-c"]
    done = subprocess.run([*words, script], capture_output=True, text=True)
    assert "by bpf" in done.stderr
    assert {"dataclasses", "psutil", "sqlite3", "jobacct.collector.core.record"}.isdisjoint(done.stdout.split())


@host
def test_the_python_api_is_served_too(served):
    script = "from jobacct.collector import run; print(run(['true']).quality.tracker)"
    words = [*python_as_nobody()[:-1], f"JOBACCT_STATE_DIR={served.folder}", python_as_nobody()[-1], "-c", script]
    assert subprocess.check_output(words, text=True) == "bpf\n"


@host
def test_a_user_steers_a_served_step_and_its_id_is_taken_once(served):
    with served.started(["--job", "mine"], [served.workload, "hold", 30]) as process:
        assert served.call("stat", "-nP", "-o", "JobID").stdout == "mine.0\n"
        clash = served.call("run", "--job", "mine", "--step", "0", "true")
        assert (clash.returncode, "already running" in clash.stderr) == (125, True)
        assert served.run(["--job", "mine"], ["true"])[1]["step"] == "1"
        assert "another user's" in served.call("cancel", "mine", user=61234).stderr
        assert served.call("cancel", "mine").returncode == 0
        assert process.wait(60) == -signal.SIGTERM


@host
def test_what_the_service_cannot_do_is_done_without_it_and_noted(served):
    _, record = served.run(["--freq", "0.01"], ["true"])
    assert (record["state"], record["quality"]["tracker"]) == ("COMPLETED", "proc")
    assert any("at most every 100 ms" in note for note in record["quality"]["notes"])


@host
def test_a_service_that_hangs_does_not_keep_the_command_from_running(served):
    with served.daemon.stopped():
        done, record = served.run([], ["echo", "ran"])
    assert (done.stdout, record["state"]) == ("ran\n", "COMPLETED")
    assert any("does not answer" in note for note in record["quality"]["notes"])
    assert len(jobs_in(served.folder, record["job"])) == 1


@host
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_outlives_the_service_with_its_limit_and_one_record(number):
    script = '[ $JOBACCT_RANK = 0 ] && exit 0; "$0" spike 90; sleep 1; echo; exec sleep 100'
    with way_named("served") as way:
        options = [
            "-n",
            "2",
            "--time",
            "4s",
            "--freq",
            "0.1",
            "--profile",
            profile := way.new_file().with_suffix(".csv"),
        ]
        with way.started(options, ["sh", "-c", script, way.workload]) as process:
            way.daemon.stop(number)
            way.daemon.start()
            assert process.wait(60) == 124
        (job,) = jobs_in(way.folder, process.record()["job"])
        assert os.listdir(way.folder / "run/live") == []
        assert len(profile.read_text().splitlines()) > 40
    record = job.total
    assert (len(job.parts), record.state, record.quality.complete) == (1, "TIMEOUT", False)
    assert [(task.exit.code, task.exit.signal) for task in record.tasks] == [(0, None), (None, signal.SIGTERM)]
    assert near(record.memory.peak_bytes, 90 * MIB, 0.05)
    assert record.elapsed_s >= 4


@host
@pytest.mark.parametrize("name", ["root", "served"])
def test_a_job_keeps_its_status_when_an_upgrade_takes_our_code_away(name):
    program = """import os, sys
class Gone:
    def find_spec(self, name, *_):
        if name.startswith("jobacct") and os.path.exists("upgraded"):
            raise ImportError(name)
sys.meta_path.insert(0, Gone())
from jobacct.collector.cli.program import main
main()"""
    with way_named(name) as way:
        python = [sys.executable] if name == "root" else python_as_nobody()[-1:]
        variables = way.variables | {"PYTHONPATH": str(Path(jobacct_for_nobody()).parents[1])} if way.daemon else None
        options = way.popen | {"stderr": subprocess.PIPE, "env": variables or way.variables}
        with started([*python, "-c", program, "run", "--", "sh", "-c", "echo; read x; exit 7"], **options) as process:
            (way.folder / "upgraded").touch()
            if way.daemon:
                way.daemon.stop()
            said = process.communicate(timeout=60)[1].decode()
    assert (process.returncode, said.count("\n"), "ImportError" in said) == (7, 1, True), said


@host
@pytest.mark.parametrize("fault", ["killed", "stalled"])
def test_ctrl_z_and_fg_work_while_the_service_fails(fault):
    with way_named("served") as way, way.started([], [way.workload, "hold"]) as process:
        with way.daemon.stopped() if fault == "stalled" else contextlib.nullcontext():
            os.killpg(process.pid, signal.SIGTSTP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            if fault == "killed":
                way.daemon.stop(signal.SIGKILL)
            os.killpg(process.pid, signal.SIGCONT)
        time.sleep(0.5)
        process.stdin.close()
        assert (process.wait(60), process.record()["suspended_s"] > 0) == (0, True)


@host
@pytest.mark.parametrize("moment", ["running", "cancelled", "winding down"])
def test_orphans_and_a_verdict_outlive_the_service(moment):
    script = "trap '' TERM; (while :; do sleep 0.1; done & echo $!); " + "read line" * (moment != "winding down")
    with way_named("served") as way, way.started(["--job=j", "--grace=1"], ["sh", "-c", script], 0) as process:
        orphan = int(process.stdout.readline())
        if moment == "cancelled":
            way.call("cancel", "j")
        way.daemon.stop(signal.SIGKILL)
        if moment != "cancelled":
            process.stdin.close()
        process.wait(60)
        record = process.record()
    assert not (found := procfs.status(orphan)) or found.ended
    assert record["processes"]["killed"] >= 1
    assert (record["state"] == "CANCELLED") == (moment == "cancelled")


@host
@pytest.mark.full
def test_many_tasks_that_the_service_has_no_room_for_leave_one_record(served):
    with served.started(["-n", "896"], ["sh", "-c", "echo; exec cat"], 896):
        _, record = served.run(["-n", "130"], ["true"])
    assert any("1,024 tasks" in note for note in record["quality"]["notes"])
    assert [job.total.state for job in jobs_in(served.folder, record["job"])] == ["COMPLETED"]


@host
def test_a_served_job_keeps_its_limit_when_run_is_killed(served):
    with served.started(["--job", "left", "--time", "1s"], ["sh", "-c", "echo $$; exec sleep 100"], 0) as process:
        pid = int(process.stdout.readline())
        process.kill()
    wait_until(lambda: not (found := procfs.status(pid)) or found.ended)
    assert wait_until(lambda: jobs_in(served.folder, "left")[0].total.state == "TIMEOUT")


@host
def test_alone_four_workers_are_read_and_the_advice_holds_them(alone):
    _, record = alone.run([], ["sh", "-c", FOUR_WORKERS.format(4, 250), alone.workload], env=alone.variables | IN_A_JOB)
    assert near(record["memory"]["peak_bytes"], 1000 * MIB, 0.1)
    assert record["processes"]["peak"] == 9
    assert record["request"] == {"cpus": 4, "mem_bytes": 2000 * MIB, "time_s": None, "nodes": 1, "gpus": None}
    report, options = advice(alone, "77")
    assert (report["suggestions_for"], "--cpus-per-task" in options) == ("sbatch", True)
    assert options["--mem"] is None or int(options["--mem"].removesuffix("M")) > 1000


@host
def test_alone_a_peak_that_polling_may_have_missed_gives_no_advice(alone):
    command = ["sh", "-c", 'sleep 0.3; "$0" pair 150; sleep 0.1', alone.workload]
    alone.run(["--freq", "0"], command, env=alone.variables | IN_A_JOB)
    report, options = advice(alone, "77")
    assert (options["--mem"], report["memory_efficiency"]) == (None, None)
    assert "memory_unused" not in [finding["kind"] for finding in report["findings"]]
    assert alone.call("acct", "-XnP", "-o", "MemEff").stdout == "\n"


@host
def test_alone_one_process_has_a_known_peak_and_gets_advice(alone):
    _, record = alone.run([], [alone.workload, "spike", 300])
    assert 350 < int(advice(alone, record["job"])[1]["--mem"].removesuffix("M")) < 600


@pytest.mark.guest
def test_alone_an_enclosing_cgroup_bounds_the_peak(alone):
    with own_cgroup() as home:

        def enter():
            (home / "cgroup.procs").write_text("0")
            alone.become()

        unchanged = dict.fromkeys(("user", "group", "extra_groups"))
        done, record = alone.run(["--freq", "0"], [alone.workload, "pair", 150], preexec_fn=enter, **unchanged)
    peak, bound = record["memory"]["peak_bytes"], record["memory"]["peak_bound_bytes"]
    assert peak < 300 * MIB and (300 * MIB <= bound < 400 * MIB if HAS_MEMORY_PEAK else bound is None)
    assert ("at most" in done.stderr) == HAS_MEMORY_PEAK
