"""`prepare` saves a start some time, and changes nothing else."""

import signal
import subprocess

import pytest

from jobacct.collector.core.ending import Unwatched
from jobacct.collector.service import slurm_step
from tests.support.service import InProcess, MockStep, ended_job, jobs_in, leave, send
from tests.support.stepd import packet_of
from tests.support.steps import near, wait_until
from tests.support.workloads import MIB, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def lock_files(state_dir):
    return {path.stat().st_ino for path in (state_dir / "run/live").glob("[!.]*")}


@pytest.mark.parametrize("then", ["start", "failure", "restart", "nothing"])
def test_a_step_that_was_prepared_is_recorded_like_any_other_and_leaves_nothing(top, daemon, state_dir, then):
    daemon.start()
    step, command = MockStep(top, 1), workload("orphans", 3, 1)
    assert b"status=ok" in step.prepare(daemon, command)
    if then == "nothing":
        step.remove()
        record = wait_until(lambda: jobs_in(state_dir, 1))[0].total
        assert (record.state, record.quality.notes[:-1], record.cpu.total_s) == ("LOST", [Unwatched.NO_START], None)
    elif then == "failure":
        assert b"status=ok" in send(daemon, step.message("end") + b"launched=0\0")
        assert ended_job(state_dir, 1).total.state == "FAILED"
        step.remove()
    else:
        if then == "restart":
            daemon.stop(signal.SIGKILL)
            daemon.start()
        step.fork(0, workload("spike", 30)).fork(1, command).start(daemon).end(daemon)
        record = ended_job(state_dir, 1).total
        assert (record.quality.complete, record.start_unix_s, record.limits.cpus) == (True, step.start_us / 1e6, 2)
        assert (record.processes.count, [task.processes.count for task in record.tasks]) == (6, [1, 5])
        assert near(record.tasks[0].memory.peak_bytes, 30 * MIB, 0.03)
    wait_until(lambda: not list((state_dir / "run/live").iterdir()))
    assert daemon.metric("jobacct_service_faults_total") == 0
    assert "install the SPANK plugin" not in daemon.log()


def test_the_record_has_what_start_says_and_not_what_prepare_did(top, daemon, state_dir):
    daemon.start()
    step = MockStep(top, 1)
    assert send(daemon, step.message("prepare") + packet_of([("name", "draft"), ("qos", "low")]))
    step.fork(0, ["/bin/true"])
    assert send(daemon, step.message("start") + packet_of([("name", "final")]))
    step.release().end(daemon)
    record = ended_job(state_dir, 1).parts[0].record
    assert (record.command, record.name, record.qos, record.quality.complete) == (["/bin/true"], "final", None, True)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stop_of_the_service_leaves_nothing_of_a_prepared_step(top, daemon, state_dir, stop):
    daemon.start()
    step = MockStep(top, 1, "extern")
    assert step.prepare(daemon, [])
    assert lock_files(state_dir)
    daemon.stop(stop)
    leave(step, daemon, removed=False)
    step.fork(0, workload("hold"))  # it outlives the step, so the cgroup does not look ended
    if stop == signal.SIGKILL:
        daemon.start()
    left = lock_files(state_dir)
    step.release().reap()
    step.remove()
    assert not left


def test_a_step_that_is_slow_to_start_holds_nothing_meanwhile(top, state_dir, monkeypatch):
    monkeypatch.setattr(slurm_step, "_PREPARED_S", 0)
    service = InProcess(step := MockStep(top, 1))
    service.tell("prepare")
    wait_until(lambda: not list((state_dir / "run/live").iterdir()))
    step.fork(0, workload("spike", 30))
    service.tell("start")
    step.release().reap()
    assert near(service.end().memory.peak_bytes, 30 * MIB, 0.03)
    step.remove()


def test_others_forks_before_the_start_cost_the_netlink_tracker_nothing(top, daemon, state_dir):
    daemon.start("--tracker=netlink")
    step, command = MockStep(top, 1), workload("orphans", 3, 1)
    assert step.prepare(daemon, command)
    subprocess.run(["sh", "-c", "for _ in $(seq 4000); do (:); done"], check=True)
    step.fork(0, command).start(daemon).end(daemon)
    record = ended_job(state_dir, 1).total
    assert (record.quality.lost_events, record.processes.count) == (0, 5)


def test_as_many_tasks_fit_the_ring_as_without_it(top, monkeypatch):
    monkeypatch.setattr(slurm_step, "_RING_BYTES", 8192)
    service = InProcess(step := MockStep(top, 1))
    step.command = ["/bin/cat"]
    service.tell("prepare")
    for rank in range(50):
        step.fork(rank, step.command)
    service.tell("start")
    started = service.read()
    step.release().reap()
    service.end()
    step.remove()
    assert (started.quality.tracker, started.quality.lost_events, started.processes.count) == ("bpf", 0, 50)
