"""Steps whose end, or whose cgroup's removal, comes at an awkward time for the service."""

import contextlib
import os
import signal
import subprocess
import time

import pytest

from jobacct.collector.history.reader import History
from jobacct.collector.service import recovery
from jobacct.collector.service.messages import Facts
from jobacct.collector.service.slurm_cgroups import Site
from jobacct.collector.step.recovery import recover_orphans
from tests.support.service import InProcess, MockStep, checkpoint, ended_job, jobs_in, leave
from tests.support.steps import PATIENCE_S, wait_until
from tests.support.workloads import workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]


@pytest.fixture
def held(top, daemon):
    """A running step that the service has checkpointed."""
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("hold")).start(daemon)
    checkpoint(daemon, 1)
    return step


@pytest.fixture
def unattended(top, daemon):
    """A job whose service has stopped. Its extern step's cgroup is empty, which passes for ended."""
    daemon.start()
    extern = MockStep(top, 1, "extern").start(daemon)
    batch = MockStep(top, 1, "batch").fork(0, workload("hold")).start(daemon)
    daemon.stop()
    return extern, batch


@contextlib.contextmanager
def leftover(step, burnt_ms):
    """A process that Slurm failed to kill, once it has used this much CPU."""
    script = 'echo $$ > "$0" && "$@" > /dev/null && echo && read _'
    command = ["/bin/sh", "-c", script, step.user / "task_0/cgroup.procs", *workload("burn", burnt_ms)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        process.communicate(timeout=PATIENCE_S)


def test_what_a_leaked_cgroup_uses_after_its_step_s_end_is_not_billed(held, daemon):
    daemon.stop(signal.SIGKILL)
    leave(held, daemon, removed=False)
    with leftover(held, 500):
        daemon.start()
        job = ended_job(daemon.state_dir, 1)
        assert (job.total.state, job.total.io.block_read_bytes) == ("COMPLETED", 4096)
        assert job.total.cpu.total_s < 0.5
        assert History().details(job.parts[0]).series[-1].cpu_s == job.total.cpu.total_s
        wait_until(lambda: not os.listdir(daemon.state_dir / "run/live"), "the lock file to go")


def test_nor_is_it_billed_by_a_service_that_was_stalled(held, daemon):
    with contextlib.ExitStack() as running:
        with daemon.stopped():
            held.reap()
            held.tell(daemon, "end", wait=False)
            leave(held, daemon, removed=False)
            running.enter_context(leftover(held, 500))
        record = ended_job(daemon.state_dir, 1).parts[0].record
    assert (record.state, record.quality.complete, record.tasks[0].cpu.total_s) == ("COMPLETED", False, None)
    assert record.cpu.total_s < 0.5


def test_nor_is_it_billed_to_a_task_by_recovery(held, daemon):
    daemon.stop(signal.SIGKILL)
    leave(held, daemon, removed=False)
    with leftover(held, 500):
        pass
    daemon.start()
    record = ended_job(daemon.state_dir, 1).parts[0].record
    assert record.cpu.total_s < 0.5
    assert record.tasks[0].cpu.total_s is None


def test_a_requeued_job_in_its_leaked_cgroup_gets_a_record_of_its_own_use(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("burn", 600)).start(daemon)
    step.reap()
    assert step.tell(daemon, "end")
    for _ in range(2):
        (step.user / "task_0").rmdir()
        step.tasks.clear()
        step.fork(0, workload("burn", 200)).release()
        leave(step, daemon, removed=False)
        wait_until(lambda: not os.listdir(daemon.folder / "left"), "the copy to be read")
    records = [part.record for run in jobs_in(daemon.state_dir, 1) for part in run.parts]
    assert [record.cpu.total_s for record in records] == pytest.approx([0.6, 0.2, 0.2], abs=0.1)


def test_a_leaked_cgroup_s_record_is_found_by_its_sluid_alone(top, daemon):
    daemon.start()
    sluid = "s8FJ3ZQ1K0AB00"
    step = MockStep(top, 42, folder=sluid).fork(0, workload("burn", 1)).start(daemon)
    step.end(daemon)
    ended_job(daemon.state_dir, 42)
    (found,) = recovery.stored_runs(Facts(sluid, 0, time.time()), Site(str(step.user), "n1", sluid, "0"), step.id)
    assert found.job == "42"


def test_the_end_of_a_leaked_cgroup_s_step_is_found_however_late_the_service_meets_it(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("burn", 1)).start(daemon)
    step.end(daemon)
    record = ended_job(daemon.state_dir, 1).total
    met_later, site = Facts("1", 0, time.time() + 3600), Site(str(step.user), "n1", "1", "0")
    assert recovery.stored_runs(met_later, site, step.id)[-1].end_unix_s == record.end_unix_s
    assert recovery.stored_runs(met_later, site, step.id + 1) == []


def test_a_step_that_was_given_up_as_lost_runs_again_and_keeps_its_whole_series(unattended, daemon):
    extern, batch = unattended
    recover_orphans(kill_leftovers=False)
    assert jobs_in(daemon.state_dir, 1)[0].steps["extern"].record.state == "LOST"
    daemon.start()
    wait_until(lambda: daemon.metric("jobacct_step_cpus", step="extern"))
    assert jobs_in(daemon.state_dir, 1)[0].steps["extern"].record.state == "RUNNING"
    for step in batch, extern:
        step.end(daemon)
    (part,) = [part for part in ended_job(daemon.state_dir, 1, 2).parts if part.record.step == "extern"]
    times = [point.time_s for point in History().details(part).series]
    assert times == sorted(times)
    assert times[-1] == pytest.approx(part.record.elapsed_s, abs=0.002)


def test_a_lost_step_whose_cgroup_goes_as_it_is_reopened_still_ends(unattended, daemon):
    extern, batch = unattended
    recover_orphans(kill_leftovers=False)
    daemon.start()
    wait_until(lambda: any('"start"' in lock.read_text() for lock in daemon.state_dir.glob("run/live/1.extern.*")))
    extern.remove()
    batch.end(daemon)
    assert ended_job(daemon.state_dir, 1, 2).steps["extern"].record.state == "COMPLETED"


def test_a_cgroup_that_goes_during_a_late_answer_has_been_read_by_then(top):
    step = MockStep(top, 1).fork(0, workload("burn", 200))
    service = InProcess(step, read_left=lambda _: step.remove())
    service.tell("start")
    step.release().reap()
    assert service.end().cpu.total_s >= 0.2


def test_two_restarts_add_no_task(top, daemon):
    daemon.start()
    step = MockStep(top, 1).fork(0, workload("hold")).fork(1, workload("hold")).start(daemon)
    step.reap(0)
    daemon.stop()
    daemon.start()
    checkpoint(daemon, 1, lambda record: not record.quality.complete)
    daemon.stop()
    leave(step, daemon)
    daemon.start()
    record = ended_job(daemon.state_dir, 1).total
    assert (record.state, [usage.task_id for usage in record.tasks]) == ("COMPLETED", [0, 1])
