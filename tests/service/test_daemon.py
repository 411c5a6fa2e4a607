"""The service on real cgroups of Slurm's shape, with a stand-in for slurmstepd."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from unittest import mock

import psutil
import pytest

from jobacct.bpf.hooks import Hooks
from jobacct.collector.history.reader import History
from jobacct.collector.history.untrusted import call_as_user
from tests.support import service
from tests.support.history import jobacct
from tests.support.sensors import Powercap
from tests.support.service import InProcess, MockStep, checkpoint, ended_job, jobs_in, leave, send
from tests.support.steps import near, wait_until
from tests.support.workloads import MIB, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]

ANN = 61001


def test_an_announced_step_is_whole_and_slurm_s_cgroups_are_only_read(top, daemon):
    daemon.start()
    step = MockStep(top, 7, uid=ANN).fork(4, workload("spike", 60)).fork(5, workload("hold", 20, 200, 30))
    before = sorted(top.rglob("*")), [file.read_text() for file in top.rglob("cgroup.subtree_control")]
    step.start(daemon)
    wait_until(lambda: daemon.metric("jobacct_task_written_bytes_total", task="5") == 30 * MIB + 6)
    (live,) = json.loads(jobacct("stat", "7.0", "--json").out)
    assert (live["state"], len(live["tasks"])) == ("RUNNING", 2)
    assert "only reads" in jobacct("cancel", "7").err
    assert (sorted(top.rglob("*")), [file.read_text() for file in top.rglob("cgroup.subtree_control")]) == before
    assert (step.user / "task_1/cgroup.procs").read_text().split() == [str(step.tasks[5]["pid"])]
    step.end(daemon)

    record = ended_job(daemon.state_dir, 7).steps["0"].record
    assert (record.state, record.node, record.uid, record.quality.notes) == ("COMPLETED", "n1", ANN, [])
    assert (record.quality.complete, record.processes.count, record.limits.mem_bytes) == (True, 2, 500 * MIB)
    assert [task.task_id for task in record.tasks] == [4, 5]
    assert near(record.tasks[0].memory.peak_bytes, 60 * MIB, 0.03)
    assert 0.2 <= record.tasks[1].cpu.total_s < 0.6
    assert "workload" in jobacct("tree", "7").out


@pytest.mark.parametrize("stored", [False, True])
def test_arguments_are_kept_only_if_the_site_asks(top, daemon, stored):
    daemon.start(*["--store-argv"] * stored)
    MockStep(top, 1).fork(0, workload("burn", 1, "s3cret")).start(daemon).end(daemon)
    job = ended_job(daemon.state_dir, 1)
    (process,) = History().details(job.parts[0]).processes
    assert ("s3cret" in job.total.command, "s3cret" in (process.argv or ())) == (stored, stored)


def test_without_the_plugin_steps_are_found_even_by_sluid_and_the_missed_are_recorded(top, daemon):
    daemon.start()
    sluid = "s8FJ3ZQ1K0AB00"
    step = MockStep(top, 0, uid=ANN, folder=sluid).fork(9, workload("hold", 30, 300)).release()
    checkpoint(daemon, sluid)
    too_short = MockStep(top, 0, "1", folder=sluid)
    wait_until(lambda: daemon.metric("jobacct_service_steps") == 2)
    too_short.remove()
    wait_until(lambda: "s8FJ3ZQ1K0AB00.1 ended before it could be followed" in daemon.log())
    with daemon.stopped():  # so that the cgroup is gone before the last reading
        step.reap()
        step.remove()
    steps = ended_job(daemon.state_dir, sluid).steps
    record = steps["0"].record
    assert (record.state, record.uid, record.tasks[0].task_id) == ("COMPLETED", ANN, 9)
    assert 0.3 <= record.cpu.total_s < 0.8
    assert not record.quality.complete
    assert "did not announce" in " ".join(record.quality.notes)
    assert (steps["1"].record.state, steps["1"].record.uid, steps["1"].record.cpu.total_s) == ("LOST", ANN, None)


def test_a_sluid_s_job_number_comes_from_slurmstepd_s_title(top, daemon):
    step = MockStep(top, 0, folder="s8FJ3ZQ1K0AB00").fork(0, workload("hold")).release()
    with subprocess.Popen(["slurmstepd: [512.0]"], executable="cat", stdin=subprocess.PIPE) as stepd:
        (step.user.parent / "slurm/cgroup.procs").write_text(str(stepd.pid))
        daemon.start()
        assert checkpoint(daemon, 512).container.id == step.id
    step.reap()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_takes_up_a_step_with_what_was_known_and_marks_the_gap(top, daemon, number):
    daemon.start()
    step = MockStep(top, 3).fork(0, workload("hold", 70, 0, 40)).fork(1, workload("brief", 20, 1)).start(daemon)
    step.reap(0)
    start = checkpoint(daemon, 3, lambda r: r.tasks and r.tasks[0].exit.code == 0 and r.commands).start_unix_s
    daemon.stop(number)
    daemon.start()
    checkpoint(daemon, 3, lambda record: not record.quality.complete)
    step.end(daemon)

    job = ended_job(daemon.state_dir, 3)
    record = job.total
    assert (len(job.parts), record.start_unix_s, record.state) == (1, start, "COMPLETED")
    assert near(record.memory.peak_bytes, 70 * MIB, 0.03)
    assert near(record.tasks[0].io.write_bytes, 40 * MIB, 0.001)
    assert near(record.io.write_bytes, 40 * MIB, 0.001)
    assert (record.processes.count, record.commands[0].count) == (22, 22)
    assert (record.quality.sources["processes.count"], record.quality.sources["cpu.total_s"]) == ("sampled", "exact")
    assert "restarted" in job.parts[0].record.quality.notes[-1]
    assert len({process.id for process in History().details(job.parts[0]).processes}) == 22


def test_energy_is_shared_out_and_goes_on_after_a_restart(top, daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    rapl = Powercap(tmp_path)
    daemon.start("--energy=rapl", "--freq=30")
    step = MockStep(top, 1).fork(0, workload("hold", 0, 100)).start(daemon)
    rapl.use(30)
    wait_until(lambda: (daemon.metric("jobacct_step_cpu_seconds_total") or 0) >= 0.1)
    daemon.stop()
    rapl.use(500)
    daemon.start("--energy=rapl", "--freq=30")
    checkpoint(daemon, 1, lambda record: not record.quality.complete)
    rapl.use(12)
    step.end(daemon)
    energy = ended_job(daemon.state_dir, 1).total.energy
    assert near(energy.node_joules, 42, 0.001)
    assert 0 < energy.joules < 42
    assert 0 < energy.coverage < 1


def test_an_idle_stretch_is_not_sampled_yet_stays_flat_in_the_series(top, daemon):
    daemon.start()
    idle = MockStep(top, 1).fork(0, workload("brief", 200, 1)).start(daemon)
    clock = MockStep(top, 2).fork(0, workload("burn", 1500)).start(daemon)
    checkpoint(daemon, 2, lambda record: (record.cpu.total_s or 0) >= 1.5)
    for step in clock, idle:
        step.end(daemon)
    series = History().details(ended_job(daemon.state_dir, 1).parts[0]).series
    assert [point.time_s for point in series] == sorted(point.time_s for point in series)
    assert any(b.time_s - a.time_s > 0.5 and b.cpu_s == a.cpu_s for a, b in itertools.pairwise(series))


def test_a_step_that_ends_while_the_service_is_away_is_finished_from_the_plugin_s_copy(top, daemon):
    daemon.start()
    seen = MockStep(top, 1).fork(0, workload("hold", 40)).start(daemon)
    checkpoint(daemon, 1, lambda record: near(record.memory.peak_bytes, 40 * MIB, 0.03))
    daemon.stop(signal.SIGKILL)
    for step in seen, MockStep(top, 2).fork(0, workload("burn", 200)).release():
        leave(step, daemon)
    daemon.start()
    first, second = (ended_job(daemon.state_dir, job).total for job in (1, 2))
    assert (first.state, second.state, second.memory.peak_bytes) == ("COMPLETED", "COMPLETED", None)
    assert near(first.memory.peak_bytes, 40 * MIB, 0.03)
    assert 0.2 <= second.cpu.total_s < 0.6
    for record in first, second:
        assert (record.io.block_read_bytes, record.quality.sources.get("io.block_read_bytes")) == (4096, "exact")
        assert [note[:20] for note in record.quality.notes] == ["the service was away", "Slurm has not yet sa"]
    wait_until(lambda: not os.listdir(daemon.folder / "left"))


@pytest.mark.parametrize("away", [False, True])
def test_the_plugin_s_copy_ends_a_step_whose_cgroup_slurm_fails_to_remove(top, daemon, away):
    """Slurm gives up at the first folder that is still busy."""
    daemon.start()
    step = MockStep(top, 1).fork(0, ["/bin/sh", "-c", "read _; exit 4"]).start(daemon)
    checkpoint(daemon, 1)
    if away:
        daemon.stop(signal.SIGKILL)
    leave(step, daemon, removed=False)
    if away:
        daemon.start()
    record = ended_job(daemon.state_dir, 1).total
    assert (record.state, record.exit.code) == ("FAILED", 4)
    wait_until(lambda: not os.listdir(daemon.folder / "left") and daemon.metric("jobacct_service_steps") == 0)
    assert step.user.exists()


def test_the_plugin_s_copy_is_kept_until_the_history_can_take_it(top, daemon):
    daemon.start()
    blocked = [daemon.state_dir / "history", daemon.state_dir / "run/history"]
    for path in blocked:
        path.touch()
    with daemon.stopped():
        leave(MockStep(top, 1).fork(0, workload("burn", 1)).release(), daemon)
    wait_until(lambda: "not in the history" in daemon.log())
    for path in blocked:
        path.unlink()
    (daemon.folder / "left/.another").mkdir()  # spares the wait for the next try
    assert ended_job(daemon.state_dir, 1).total.state == "COMPLETED"


def test_an_end_is_answered_only_once_the_history_has_it(top, daemon):
    daemon.start()
    blocked = [daemon.state_dir / "history", daemon.state_dir / "run/history"]
    for path in blocked:
        path.touch()
    unwritten = MockStep(top, 1).fork(0, workload("burn", 1)).start(daemon)
    unwritten.reap()
    assert unwritten.tell(daemon, "end") == b""  # so the plugin keeps its copy
    wait_until(lambda: "step 1.0: the step is not in the history" in daemon.log())
    for path in blocked:
        path.unlink()
    step = MockStep(top, 2).fork(0, workload("burn", 1)).start(daemon)
    step.reap()
    assert step.tell(daemon, "end")
    daemon.stop(signal.SIGKILL)
    (job,) = jobs_in(daemon.state_dir, 2)
    assert (job.total.state, job.total.quality.complete) == ("COMPLETED", True)


def test_a_restart_records_no_step_twice(top, daemon):
    """Slurm has yet to remove one step that has ended, and the extern step of a newer Slurm holds no process."""
    daemon.start()
    extern = MockStep(top, 1, "extern").start(daemon)
    batch, ended = (MockStep(top, 1, name).fork(0, workload("hold")).start(daemon) for name in ("batch", "0"))
    ended.reap()
    assert ended.tell(daemon, "end")
    daemon.stop()
    daemon.start()
    wait_until(lambda: daemon.metric("jobacct_step_cpus", step="extern"))
    ended.remove()
    for step in batch, extern:
        step.end(daemon)
    wait_until(lambda: daemon.metric("jobacct_service_steps") == 0)
    job = ended_job(daemon.state_dir, 1, 3)
    assert [part.record.state for part in job.parts] == ["COMPLETED"] * 3
    assert [note[:25] for note in job.steps["extern"].record.quality.notes] == ["the service was restarted"]
    assert daemon.metric("jobacct_service_steps_missed_total") == 0


def test_a_step_that_ends_unseen_while_the_service_starts_is_lost_and_sent(top, daemon, scratch, tmp_path, monkeypatch):
    (spool := scratch / "spool").mkdir()
    daemon.start("--spool", spool)
    step = MockStep(top, 1).fork(0, workload("hold")).start(daemon)
    daemon.stop()
    step.reap()
    step.remove()
    # As if it had still run when the command line looked for orphans.
    code = "from jobacct.collector.cli import main as m; m.recover_orphans = lambda **_: []; raise SystemExit(m.main())"
    monkeypatch.setattr(service, "JOBACCT", [sys.executable, "-P", "-c", code])
    daemon.start("--spool", spool)
    (job,) = wait_until(lambda: jobs_in(tmp_path, 1, spool))
    assert job.total.state == "LOST"
    wait_until(lambda: not os.listdir(daemon.state_dir / "run/live"), "the lock file to go")


def test_a_process_that_is_reaped_after_its_step_went_idle_reaches_the_checkpoint(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("hold")).start(daemon)
    parent = step.tasks[0]["parent"]
    parent.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, parent.pid, os.WSTOPPED)
        os.kill(step.tasks[0]["pid"], signal.SIGTERM)
        checkpoint(daemon, 1, lambda record: record.tasks and record.tasks[0].exit.signal)
    finally:
        parent.send_signal(signal.SIGCONT)
    assert checkpoint(daemon, 1, lambda record: record.commands).commands[0].count == 1
    step.end(daemon)


def test_steps_past_the_limit_on_descriptors_cost_the_others_nothing(top, daemon):
    daemon.start()
    psutil.Process(daemon.process.pid).rlimit(psutil.RLIMIT_NOFILE, (320, 320))
    steps = [MockStep(top, job).fork(0, workload("hold")) for job in range(1, 17)]
    followed = [step for step in steps if step.tell(daemon, "start")]
    assert 0 < len(followed) < len(steps)
    for step in steps:
        step.release().end(daemon) if step in followed else leave(step.release(), daemon)
    for step in steps:
        record = ended_job(daemon.state_dir, step.job).total
        assert (record.state, record.quality.complete) == ("COMPLETED", step in followed)
    assert "raise LimitNOFILE" in daemon.log()
    assert "Too many open files" not in daemon.log()


def test_a_job_s_cgroup_that_is_made_again_before_the_service_looks_loses_no_step(top, daemon):
    """Slurm removes it after each step, on a node that has no batch or extern step."""
    daemon.start()
    first = MockStep(top, 1).fork(0, workload("burn", 1)).start(daemon)
    first.reap()
    assert first.tell(daemon, "end")
    wait_until(lambda: daemon.metric("jobacct_service_steps") == 0)
    with daemon.stopped():
        first.remove()
        second = MockStep(top, 1, "1").fork(0, workload("burn", 1))
    assert daemon.metric("jobacct_service_faults_total") == 0
    second.start(daemon).end(daemon)
    assert [part.record.quality.complete for part in ended_job(daemon.state_dir, 1, 2).parts] == [True, True]
    assert "before it could be followed" not in daemon.log()


def test_a_step_that_did_not_wait_says_so(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("hold"))
    with daemon.stopped():
        step.tell(daemon, "start", wait=False)
    checkpoint(daemon, 1)
    step.release().end(daemon)
    record = ended_job(daemon.state_dir, 1).total
    assert not record.quality.complete
    assert "did not wait" in record.quality.notes[0]


def test_a_rank_that_has_gone_before_it_is_placed_costs_the_others_nothing(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("burn", 1)).fork(1, workload("hold"))
    start = step.message("start")
    with daemon.stopped():
        send(daemon, start, wait=False)
        step.release().reap(0)
    placed = checkpoint(daemon, 1, lambda record: len(record.tasks) == 2).tasks
    assert [task.pid for task in placed] == [task["pid"] for task in step.tasks.values()]
    step.end(daemon)
    assert not ended_job(daemon.state_dir, 1).total.quality.complete
    assert daemon.metric("jobacct_service_faults_total") == 0


def test_a_wide_step_s_start_takes_no_pass_over_the_node_for_each_rank(top):
    step = MockStep(top, 1)
    for rank in range(8):
        step.fork(rank, workload("hold", 3))
    in_process = InProcess(step)
    with mock.patch.object(Hooks, "adopt", autospec=True, side_effect=Hooks.adopt) as adopt:
        in_process.tell("start")
    step.release().reap()
    record = in_process.end()
    assert adopt.call_count <= 2
    assert [(task.processes.count, task.io.write_bytes) for task in record.tasks] == [(1, 6)] * 8


def test_frozen_time_is_suspended_time(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("hold")).start(daemon)
    for frozen, state in ("1", "SUSPENDED"), ("0", "RUNNING"):
        (step.user / "cgroup.freeze").write_text(frozen)
        checkpoint(daemon, 1, lambda record: record.state == state)  # noqa: B023
        assert json.loads(jobacct("stat", "1", "--json").out)[0]["state"] == state
    step.end(daemon)
    assert ended_job(daemon.state_dir, 1).total.suspended_s > 0


def test_many_steps_leave_nothing_behind(top, daemon):
    daemon.start()
    process = psutil.Process(daemon.process.pid)
    fds, threads = process.num_fds(), process.num_threads()
    steps = [MockStep(top, 1, str(number)).fork(0, workload("brief", 3, 1)).start(daemon) for number in range(30)]
    for step in steps:
        step.end(daemon)
    job = ended_job(daemon.state_dir, 1, 30)
    assert {(part.record.quality.complete, part.record.processes.count) for part in job.parts} == {(True, 4)}
    wait_until(lambda: process.num_fds() <= fds and process.num_threads() <= threads, "descriptors and threads to go")
    assert os.listdir(daemon.state_dir / "run/live") == []
    assert daemon.metric("jobacct_service_faults_total") == 0


def test_only_root_is_heard_and_nonsense_is_refused(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("hold"))

    def as_ann():
        try:
            return send(daemon, step.message("start")).decode()
        except OSError as error:
            return type(error).__name__

    assert call_as_user(ANN, as_ann) == "PermissionError"
    daemon.folder.chmod(0o755)
    (daemon.folder / "socket").chmod(0o666)
    assert call_as_user(ANN, as_ann) in ("", "BrokenPipeError", "ConnectionResetError")
    good = step.message("start")
    for bad in b"\xff", good.replace(b"uid=0", b"uid=x"), good.replace(b"/job_1/", b"/job_1/../job_1/"):
        assert b"status=ok" not in send(daemon, bad)
    step.start(daemon).end(daemon)
    assert ended_job(daemon.state_dir, 1).total.quality.complete
    assert all(cause in daemon.log() for cause in ("rebuild the plugin", "malformed", "not watched"))


def test_the_spool_is_retried_until_it_is_back(top, daemon, scratch, tmp_path):
    daemon.start("--spool", spool := scratch / "spool")
    MockStep(top, 1, uid=ANN).fork(0, workload("burn", 1)).start(daemon).end(daemon)
    wait_until(lambda: daemon.metric("jobacct_service_spool_unsent") == 1)
    wait_until(lambda: "records are kept here meanwhile" in daemon.log())
    daemon.stop(signal.SIGKILL)
    daemon.start("--spool", spool)
    wait_until(lambda: "records are kept here meanwhile" in daemon.log())
    spool.mkdir()
    MockStep(top, 1, node="n2", uid=ANN).fork(1, workload("burn", 1)).start(daemon).end(daemon)
    assert ended_job(tmp_path, 1, 2, spool).total.node == "n1,n2"


@pytest.mark.parametrize("tracker", ["bpf", "proc"])
def test_a_forced_tracker_is_used(top, daemon, tracker):
    daemon.start("--tracker", tracker)
    MockStep(top, 1).fork(0, workload("burn", 1)).start(daemon).end(daemon)
    record = ended_job(daemon.state_dir, 1).total
    assert (record.state, record.quality.tracker) == ("COMPLETED", tracker)


def test_mistakes_get_one_line(top, daemon, monkeypatch):
    daemon.start()
    monkeypatch.setitem(sys.modules, "jobacct.collector.trackers.bcc", None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for options, cause in (
            (["--slice", top], "another jobacct daemon"),
            (["--slice", "/no/such"], "is not a cgroup"),
            (["--slice", f"{top}{'/..' * 20}/etc"], "is not a cgroup"),
            (["--slice", top, "--tracker", "bcc"], "--tracker bcc is unavailable"),
            (["--node", "a/b"], "NodeName"),
            (["--spool", "/tmp", "--no-history"], "drop --no-history"),
        ):
            status, _, error = jobacct("daemon", *options)
            assert (status, error.count("\n")) == (125, 1)
            assert cause in error
        daemon.stop()
        daemon.launch(f"--metrics=:{port}")
        assert daemon.process.wait(120) == 125
    assert "choose another --metrics" in daemon.log()


def test_a_job_that_keeps_claiming_new_ranks_gets_no_more_tasks_than_the_limit(top, monkeypatch):
    monkeypatch.setattr("jobacct.collector.step.tasks.MOST_FOUND", 2)
    step = MockStep(top, 1)
    follower = service.InProcess(step)
    for rank in range(4):
        step.fork(rank, workload("hold"))
        follower.tell("start")
    assert [usage.task_id for usage in follower.read().tasks] == [0, 1]
    step.release().reap()
    follower.end()
