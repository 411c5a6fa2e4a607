"""`Gather` as a launcher daemon uses it: starting tasks, steering them, and living through restarts."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jobacct.collector import CommandError, Gather, InputError, JobacctError, UnavailableError, run
from jobacct.collector.host import procfs
from tests.support.leaks import cgroups_below, open_descriptors
from tests.support.service import jobs_in
from tests.support.steps import jobacct, near, started, wait_until
from tests.support.unprivileged import NOBODY, entering, own_cgroup, python_as_nobody
from tests.support.workloads import MIB, WORKLOAD, workload

pytestmark = pytest.mark.kernel
host = pytest.mark.host

EXAMPLE = Path(__file__).parents[2] / "examples/launcher.py"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}


def test_popen_holds_a_child_that_is_forked_at_once():
    with Gather(mem="100M") as gather:
        process = gather.popen(["sh", "-c", '"$0" hog 300 & wait $!', WORKLOAD], task_id=4)
        usage = gather.remove_task(process.pid, returncode=process.wait())
    record = gather.record()
    assert (record.state, record.processes.count, record.quality.complete) == ("OUT_OF_MEMORY", 2, True)
    assert (usage.task_id, usage.exit.code) == (4, 137)


@host
def test_popen_takes_subprocesss_options():
    descriptors, (read_end, write_end) = open_descriptors(), os.pipe()
    options = {"cwd": "/usr", "env": {"A": "b"}, "user": "nobody", "group": NOBODY.pw_gid, "extra_groups": [7]}
    options |= {"shell": True, "umask": 0o27, "pass_fds": [write_end], "text": True, "stdout": subprocess.PIPE}
    script = "id -u; id -G; pwd; umask; env; ls /proc/$$/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status"
    with Gather() as gather, gather.popen(script, **options) as process:
        assert (process.args, type(process)) == (script, subprocess.Popen)
        assert process.stdout.read() == subprocess.run(script, **options).stdout
    os.close(read_end)
    os.close(write_end)
    assert open_descriptors() == descriptors


@host
def test_popen_raises_as_subprocess_does():
    with Gather() as gather:
        with pytest.raises(FileNotFoundError, match="no-such-command"):
            gather.popen(["no-such-command"])
        with pytest.raises(FileNotFoundError, match="no-such-folder"):
            gather.popen(["true"], cwd="/no-such-folder")
        with pytest.raises(InputError, match="task_id"):
            gather.popen(["true"], task_id=-1)
        for identity in ({"user": -1}, {"user": 2**32}, {"group": -1}, {"extra_groups": [2**32]}):
            with pytest.raises(InputError, match="not a user or a group"):
                gather.popen(["true"], **identity)
        assert gather.stat_all_tasks() == []
    assert Gather(enabled=False).popen(["true"]).wait() == 0


@host
def test_the_asyncio_form():
    async def launch(gather, rank):
        process = await gather.create_subprocess_exec(*workload("hold", 20 + 20 * rank), task_id=rank, **PIPES)
        assert (await process.communicate(b""))[0] == b"ready\n"
        return gather.remove_task(process.pid, returncode=process.returncode)

    async def both(gather):
        with pytest.raises(FileNotFoundError):
            await gather.create_subprocess_exec("no-such-command", task_id=2)
        return await asyncio.gather(launch(gather, 0), launch(gather, 1))

    with Gather() as gather:
        usages = asyncio.run(both(gather))
    assert [round(usage.memory.peak_bytes / MIB) for usage in usages] == [20, 40]


@host
def test_add_task_of_one_that_has_forked_takes_the_child_and_says_so():
    with Gather() as gather, started(["sh", "-c", '"$0" hold 40; :', WORKLOAD]) as task:
        gather.add_task(task.pid)
        record = gather.record()
    assert (record.processes.running, record.quality.complete) == (2, False)
    assert near(record.memory.peak_bytes, 40 * MIB, 0.05)


@host
def test_steering_and_callbacks():
    samples, ends = [], []

    def on_sample(record):
        samples.append((record.state, gather.record().state))

    with Gather(freq=0.05, name="n", tags={"k": "v"}, on_sample=on_sample, on_end=ends.append) as gather:
        script = "trap 'echo got' USR1; echo; while :; do sleep 0.05; done"
        with gather.popen(["sh", "-c", script], **PIPES) as process:
            process.stdout.readline()
            gather.signal(signal.SIGUSR1, offspring=False)
            assert process.stdout.readline() == b"got\n"
            wait_until(lambda: ("RUNNING", "RUNNING") in samples)
            gather.suspend()
            assert (gather.record().state, gather.wait(0.1)) == ("SUSPENDED", False)
            with pytest.raises(JobacctError, match="suspended"):
                gather.popen(["true"])
            gather.resume()
            gather.cancel("no longer wanted")
            with pytest.raises(JobacctError, match="being ended"):
                gather.popen(["true"])
            assert gather.wait(60)
    assert ends == [gather.record()] == [gather.close()]
    assert (ends[0].state, ends[0].reason, ends[0].name, ends[0].tags) == (
        "CANCELLED",
        "no longer wanted",
        "n",
        {"k": "v"},
    )
    assert ends[0].suspended_s >= 0.1


@host
def test_a_callback_that_fails_harms_nothing():
    with Gather(freq=0.02, on_sample=lambda _: 1 / 0) as gather:
        gather.popen(["sleep", "0.3"]).wait()
    assert gather.record().state == "COMPLETED"
    assert "ZeroDivisionError" in gather.record().quality.notes[0]


@host
def test_limits_change_while_it_runs():
    with Gather(time="0.5s", mem="1G", vsize_factor=1000, mem_percent=50) as gather:
        process = gather.popen(["sleep", "100"])
        gather.set_limits(time=None)
        assert not gather.wait(1)
        gather.set_mem_limit("300M")
        limits = gather.record().limits
        assert (limits.time_s, limits.mem_bytes, limits.vsize_bytes) == (None, 150 * MIB, 1500 * MIB)
        for bad in ({"time": "soon"}, {"colour": 1}):
            with pytest.raises(InputError):
                gather.set_limits(**bad)
        gather.set_limits(time="1s")
        assert process.wait(60) == -signal.SIGTERM
    assert gather.record().state == "TIMEOUT"


@host
def test_kill_on_bad_exit_needs_no_word_from_the_launcher():
    with Gather(kill_on_bad_exit=True) as gather, gather.popen(["sleep", "100"]) as other:
        gather.popen(["sh", "-c", "exit 3"], task_id=1).wait()
        assert other.wait(60) == -signal.SIGTERM
    assert (gather.record().state, gather.record().exit.code) == ("FAILED", 3)


@host
def test_with_no_cgroup_a_suspended_step_and_its_orphan_are_taken_up():
    script = """from jobacct.collector import Gather
gather = Gather(job="j")
task = gather.popen("(sleep 100 &); echo; read go; :", shell=True, stdin=-1, stdout=-1)
task.stdout.readline()
gather.suspend()
gather.detach()
with Gather.reattach("j") as again:
    print(again.record().state)
    again.resume()
    task.stdin.close()
    again.remove_task(task.pid, returncode=task.wait())
print(again.record().state, again.record().processes.killed)"""
    said = subprocess.check_output([*python_as_nobody(), "-c", script], text=True, timeout=60)
    assert said.split() == ["SUSPENDED", "COMPLETED", "1"]


@host
def test_set_mem_limit_keeps_the_callback():
    heard = []
    with Gather() as gather:
        gather.set_mem_limit("1G", callback=heard.append)
        gather.set_mem_limit("50M")
        gather.popen(workload("hog", 200)).wait()
    assert [oom.limit_bytes for oom in heard] == [50 * MIB]


@host
def test_a_step_whose_tasks_have_ended_does_not_time_out_and_the_trackers_exit_stands():
    with Gather(time="0.3s") as gather:
        process = gather.popen(["sh", "-c", "exit 1"])
        assert gather.remove_task(process.pid, process.wait()).exit.to_dict() == {"code": 1, "signal": None}
        time.sleep(0.5)
    assert gather.record().state == "FAILED"


@host
def test_close_gives_running_tasks_the_grace_period(tmp_path):
    with Gather() as gather:
        script = '(trap "sleep 0.7; touch saved; exit" TERM; echo; sleep 100 & wait); :'
        process = gather.popen(["sh", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE)
        process.stdout.readline()
    process.communicate()
    assert ((tmp_path / "saved").exists(), gather.record().state) == (True, "CANCELLED")


@host
def test_checkpoints_need_no_start_poll(state_dir):
    with Gather(job="j", freq=0.05) as gather, gather.popen(workload("hold", 30), **PIPES):
        assert wait_until(lambda: (jobs_in(state_dir, "j")[0].total.memory.peak_bytes or 0) >= 29 * MIB)


@host
def test_an_adopted_task_that_ends_before_a_sample_has_its_peak():
    with Gather() as gather, started(workload("hold", 100)) as task:
        gather.adopt(task.pid)
    assert near(gather.record().memory.peak_bytes, 100 * MIB, 0.05)


@host
def test_run_with_streams_a_folder_and_files(tmp_path):
    (tmp_path / "in").write_text("text\n")
    files = {"tree": tmp_path / "tree", "profile": tmp_path / "profile.csv"}
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as sink:
        streams = {"stdin": source, "stdout": sink, "stderr": subprocess.STDOUT}
        record = run(["sh", "-c", "cat; pwd >&2"], cwd="/usr", name="n", **streams, **files)
    assert ((tmp_path / "out").read_text(), record.name) == ("text\n/usr\n", "n")
    assert [len(path.read_text().splitlines()) for path in files.values()] == [2, 3]  # a header, a task and the step
    with pytest.raises(CommandError, match="cannot enter"):
        run(["true"], cwd="/no-such-folder")
    with pytest.raises(InputError, match=r"Gather\.popen"):
        run(["true"], stdout=subprocess.PIPE)


@host
def test_gather_writes_a_tree_and_a_profile_and_leaves_no_child(tmp_path):
    script = """import os, sys
from jobacct.collector import Gather
with Gather(tree="tree", profile="profile.csv") as gather:
    task = gather.popen(["true"])
    try:
        while True:
            print(os.wait()[0] == task.pid)
    except ChildProcessError:
        pass"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, timeout=60) == b"True\n"
    assert [len((tmp_path / name).read_text().splitlines()) for name in ("tree", "profile.csv")] == [1, 3]


def test_detach_and_reattach_keep_the_limits_the_clock_and_the_peak(state_dir):
    gather = Gather(job="kept", step="3", mem="200M", time="1h", name="n", command=["x"])
    script = '"$0" spike 90; echo; read go; exec "$0" hog 400'
    with gather.popen(["sh", "-c", script, WORKLOAD], task_id=5, **PIPES) as process:
        process.stdout.readline()
        before = gather.record()
        gather.detach()
        with pytest.raises(JobacctError, match="has ended"):
            gather.cancel()
        assert (gather.close(), process.poll(), Gather.detached()) == (None, None, [("kept", "3")])
        with Gather.reattach("kept", "3") as again:
            assert Gather.detached() == []
            (usage,), now = again.stat_all_tasks(), again.record()
            assert (usage.pid, usage.task_id, now.limits, now.name) == (process.pid, 5, before.limits, "n")
            assert (now.start_unix_s, now.elapsed_s > before.elapsed_s) == (before.start_unix_s, True)
            assert near(now.memory.peak_bytes, 90 * MIB, 0.02)
            process.stdin.write(b"\n")
            assert process.wait(60) == -signal.SIGKILL
    (job,) = jobs_in(state_dir, "kept")
    assert (len(job.parts), job.total.state, job.total.command) == (1, "OUT_OF_MEMORY", ["x"])
    assert not os.path.exists(before.container.path)
    assert Gather.reattach("kept", "3").close().state == "OUT_OF_MEMORY"


@host
def test_a_time_limit_that_passed_meanwhile_is_enforced_at_once():
    gather = Gather(job="late", time="0.3s")
    process = gather.popen(["sleep", "100"])
    gather.detach()
    time.sleep(0.4)
    with Gather.reattach("late") as again:
        assert process.wait(60) == -signal.SIGTERM
    assert again.record().state == "TIMEOUT"


@host
def test_a_task_that_ends_while_detached_waits_for_its_launchers_word():
    gather = Gather(job="meanwhile")
    process = gather.popen(["sh", "-c", "read go; exit 4"], stdin=subprocess.PIPE)
    gather.detach()
    process.communicate()
    assert jobacct("acct").returncode == 0
    with Gather.reattach("meanwhile") as again:
        again.remove_task(process.pid, returncode=process.returncode)
    assert (again.record().state, again.record().exit.code) == ("FAILED", 4)


@host
def test_reattach_names_what_is_wrong():
    with pytest.raises(InputError, match="never began"):
        Gather.reattach("unknown")
    with Gather(job="busy") as gather, gather.popen(["cat"], **PIPES), pytest.raises(UnavailableError, match="another"):
        Gather.reattach("busy")


@host
def test_a_restarted_launcher_of_its_own_cgroup_keeps_one_record(state_dir):
    script = """import os, sys
from jobacct.collector import Gather
gather = Gather(job="own", step="0")
gather.set_container(sys.argv[1])
gather.add_task(int(sys.argv[2]))
print(flush=True)
input()"""
    with (
        own_cgroup() as home,
        started([*entering(home), "sh", "-c", 'echo; read a; "$0" spike 70; echo; read b', WORKLOAD]) as task,
    ):
        with started([sys.executable, "-c", script, home, task.pid]) as first:
            os.write(task.stdin.fileno(), b"\n")
            task.stdout.readline()
            wait_until(lambda: '"peak": 7' in (state_dir / "run/live/own.0").read_text())
            first.kill()
        with Gather(job="own", step="0") as gather:
            gather.set_container(home)
            gather.add_task(task.pid)
            os.write(task.stdin.fileno(), b"\n")
            gather.remove_task(task.pid, returncode=task.wait())
    (job,) = jobs_in(state_dir, "own")
    assert (len(job.parts), job.total.state, len(job.total.tasks)) == (1, "COMPLETED", 1)
    assert near(job.total.memory.peak_bytes, 70 * MIB, 0.05)
    assert job.total.quality.sources["memory.peak_bytes"] == "sampled"


@host
def test_a_launcher_that_dies_as_it_enforces_the_time_limit_leaves_a_step_that_lasted_so_long(state_dir):
    script = """from jobacct.collector import Gather
task = Gather(job="late", time="1s").popen(["sh", "-c", "trap 'kill -KILL $PPID; exit' TERM; sleep 20 & wait"])
print(task.pid, flush=True)
task.wait()"""
    done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=60)
    wait_until(lambda: not (left := procfs.status(int(done.stdout))) or left.ended)
    Gather().close()  # any launch finishes what a dead one has left
    record = Gather.reattach("late").close()
    assert (done.returncode, record.state, record.elapsed_s >= 1) == (-signal.SIGKILL, "TIMEOUT", True)


@pytest.mark.guest
def test_the_example_gets_the_controllers_of_a_delegated_cgroup(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps({"command": workload("spike", 40), "ntasks": 2, "pids": 50}))
    with own_cgroup() as home:
        subprocess.run([*entering(home), sys.executable, EXAMPLE, tmp_path, "--job=j", "--until-empty"], check=True)
    record = json.loads((tmp_path / "one.record").read_text())
    assert (record["state"], record["quality"]["sources"]["memory.peak_bytes"]) == ("COMPLETED", "exact")


@host
@pytest.mark.parametrize("kills", [10, pytest.param(100, marks=pytest.mark.full)])
def test_a_launcher_that_is_killed_at_random_keeps_one_right_record_for_each_step(kills, tmp_path, state_dir):
    """Each step says when it runs. The short ones end whenever they do; the rest last until the kills are over."""
    chance, over = random.Random(kills), tmp_path / "over"
    start = 'echo $$ >> "$1"; "$0" burn 30; '
    kinds = {
        "short": (start + "sleep 0.2", {}),
        "lasting": (start + f'until [ -e {over} ]; do sleep 0.5; done | "$0" hold 8; exit 3', {}),
        "limited": (start + "exec sleep 280", {"time": "1s", "grace": 1}),
    }

    def submit(kind, number):
        script, settings = kinds[kind]
        spec = {"command": ["sh", "-c", script, WORKLOAD, f"{tmp_path}/{kind}{number}.ran"], **settings}
        (tmp_path / f"{kind}{number}.json").write_text(json.dumps(spec))

    with own_cgroup() as home:
        daemon = [*entering(home), sys.executable, EXAMPLE, tmp_path, "--job=j"]
        for number in range(kills):
            submit(list(kinds)[number % 3], number)
            with subprocess.Popen(daemon, stdout=subprocess.DEVNULL) as process:
                time.sleep(chance.uniform(0.1, 0.7))
                process.send_signal(signal.SIGTERM if number % 10 == 9 else signal.SIGKILL)
        submit("short", kills)  # the last daemon goes by name, so it has taken up the lasting ones when this one runs
        with subprocess.Popen([*daemon, "--until-empty"], stdout=subprocess.DEVNULL) as process:
            wait_until((tmp_path / f"short{kills}.ran").exists)
            wait_until(lambda: all(path.with_suffix(".record").exists() for path in tmp_path.glob("limited*.json")))
            over.touch()
            assert process.wait(120) == 0
        assert [folder for folder in cgroups_below(home) if "/step_" in folder] == []
    assert os.listdir(state_dir / "run/live") == []
    (job,) = jobs_in(state_dir, "j")
    assert sorted(part.record.step for part in job.parts) == sorted(path.stem for path in tmp_path.glob("*.json"))
    for record in (part.record for part in job.parts):
        told = json.loads((tmp_path / f"{record.step}.record").read_text())
        assert (told["state"], told["start_unix_s"]) == (record.state, record.start_unix_s)
        ran = tmp_path / f"{record.step}.ran"
        if not ran.exists():  # the launcher died while the task was held, so it ran nothing
            assert record.state in ("LOST", "FAILED") and record.cpu.total_s < 0.02
            continue
        assert [task.pid for task in record.tasks] == list(map(int, ran.read_text().split()))
        assert not (left := procfs.status(record.tasks[0].pid)) or left.ended
        assert (record.cpu.total_s >= 0.03, record.quality.sources["cpu.total_s"]) == (True, "exact")
        if record.step.startswith("short"):  # nobody sees the exit of a task that ends while its launcher is dead
            assert record.state == "COMPLETED" or (record.state == "LOST" and not record.quality.complete)
        elif record.step.startswith("lasting"):
            assert (record.state, record.exit.code) == ("FAILED", 3)
            assert 8 * MIB <= record.memory.peak_bytes < 12 * MIB
        else:
            assert (record.state, record.elapsed_s >= 1) == ("TIMEOUT", True)
