import mmap
import os
import signal
from pathlib import Path

import pytest

from jobacct.collector import UnavailableError
from tests.support.guest import in_guest
from tests.support.steps import Recorder, launcher_for, near, run_here, wait_until
from tests.support.trackers import running
from tests.support.unprivileged import own_cgroup
from tests.support.workloads import MIB, WORKLOAD, shell, workload

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("hooks_kept_ready")]


@pytest.mark.brief
def test_an_out_of_memory_end_tells_the_story():
    # A bystander that still grew while the victim died could be killed too.
    grown = f"until read _ pages _ < /proc/$!/statm && [ $pages -ge {20 * MIB // mmap.PAGESIZE} ]; do :; done"
    record, tree = run_here(shell(f'"$0" hog 20 & {grown}; sh -c \'"$0" hog 300; exit $?\' "$0"'), mem="100M")
    assert (record.state, record.memory.oom_kills) == ("OUT_OF_MEMORY", 1)
    oom = record.oom
    assert (oom.limit, oom.limit_bytes) == ("step", 100 * MIB)
    assert oom.enforced_by == ("collector" if record.memory.charged_peak_bytes is None else "kernel")
    (victim,) = oom.victims
    (hog,) = (process for process in tree if process.oom_killed)
    assert (victim.pid, victim.comm, hog.argv, hog.signal) == (hog.pid, "workload", workload("hog", 300), 9)
    assert victim.ancestors == [f"sh[{tree[hog.parent - 1].pid}]", f"sh[{tree[0].pid}]"]
    assert oom.largest[0].pid == hog.pid
    assert record.memory.peak_bytes > 95 * MIB
    assert not os.path.exists(record.container.path)
    assert all(process.end_s is not None for process in tree)


def test_a_killed_worker_marks_a_step_that_exits_0():
    record, _ = run_here(shell('"$0" hog 300; "$0" spike 50; "$0" hog 300; exit 0'), mem=100)
    assert (record.state, record.exit.code, record.memory.oom_kills) == ("OUT_OF_MEMORY", 0, 2)
    assert len(record.oom.victims) == 2


@pytest.mark.brief
def test_the_whole_step_can_be_killed_instead():
    record, _ = run_here(shell('"$0" hog 300; exit 0'), mem=100, oom_kill_step=True)
    assert (record.state, record.exit.signal) == ("OUT_OF_MEMORY", signal.SIGKILL)


def test_reclaimable_memory_kills_nothing(scratch):
    size, files = (200, 2000) if in_guest() else (1024, 200_000)
    record, _ = run_here(shell(f'cd {scratch}; "$0" file {size} big; seq {files} | xargs touch'), mem=100)
    assert (record.state, record.memory.oom_kills) == ("COMPLETED", 0)
    assert record.io.write_bytes >= size * MIB


@pytest.mark.brief
def test_shared_pages_count_once_against_the_limit():
    record, _ = run_here(workload("share", 256, 8), mem=512)
    assert record.state == "COMPLETED"
    assert near(record.memory.peak_bytes, 256 * MIB, 0.02)


def test_a_sampled_peak_still_has_its_limit():
    record, _ = run_here(workload("hog", 300), mem=100, memory_peak="sampled", freq=0.1)
    assert (record.state, record.exit.signal) == ("OUT_OF_MEMORY", signal.SIGKILL)
    assert record.quality.sources.get("memory.peak_bytes", "sampled") == "sampled"


def test_virtual_size():
    record, _ = run_here(workload("reserve", 400), mem=100, vsize_factor=200)
    assert (record.state, record.oom.limit, record.oom.limit_bytes) == ("OUT_OF_MEMORY", "vsize", 200 * MIB)
    assert record.memory.virtual_peak_bytes > 400 * MIB


def test_time_sends_term_and_then_kill():
    record, _ = run_here(workload("hog", 0), time="1s")
    assert (record.state, record.exit.signal) == ("TIMEOUT", signal.SIGTERM)
    assert record.elapsed_s >= 1
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)  # inherited, so there is no race with a trap
    try:
        record, _ = run_here(workload("hog", 0), time="1s", grace=0.5)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (record.state, record.exit.signal) == ("TIMEOUT", signal.SIGKILL)
    assert record.elapsed_s >= 1.5


@pytest.mark.brief
def test_cpu_time_counts_all_offspring():
    record, _ = run_here(shell('"$0" burn 30000 & "$0" burn 30000'), cpu_time="1s")
    assert (record.state, record.exit.signal) == ("TIMEOUT", signal.SIGTERM)
    assert 1 <= record.cpu.total_s < 10
    assert "CPU time" in record.reason


def test_what_is_left_running_is_billed_and_killed():
    record, tree = run_here(shell('(setsid "$0" hold < /dev/zero &) | read ready; "$0" burn 300'))
    (daemon,) = (process for process in tree if process.argv == workload("hold"))
    assert (record.state, daemon.signal) == ("COMPLETED", signal.SIGTERM)
    assert record.cpu.total_s >= 0.3 + daemon.cpu_s > 0.3


@pytest.mark.host
@pytest.mark.parametrize(("option", "file"), [("cpus", "cpu.max"), ("pids", "pids.max"), ("swap", "memory.swap.max")])
def test_a_limit_is_set_or_refused_before_launch(option, file, tmp_path):
    try:
        launcher = launcher_for(["touch", str(tmp_path / "ran")], Recorder(), **{option: 2})
    except UnavailableError as error:
        assert f"--{option} cannot be enforced" in str(error)
        return
    try:
        assert Path(launcher.step.container.path, file).read_text().startswith("2")
    finally:
        launcher.finish()
    assert not (tmp_path / "ran").exists()


@pytest.mark.guest
@pytest.mark.brief
def test_cpus_throttles():
    record, _ = run_here(workload("burn", 500), cpus=0.25)
    assert record.elapsed_s > 1.6
    assert record.cpu.throttled_s > 0


@pytest.mark.guest
@pytest.mark.brief
def test_a_fork_bomb_is_held_by_pids_and_ended():
    with running(["bash", "-c", "exec 2> /dev/null; b() { b | b & }; b; while :; do :; done"], pids=40) as job:
        files = list(Path(job.step.cgroups.cgroup.path).rglob("pids.events"))
        wait_until(lambda: any(file.read_text().split()[1] != "0" for file in files), "a fork to be refused")
        job.cancel()
    record, tree = job.record, job.tree
    assert record.processes.peak <= 40 <= record.processes.count == len(tree)
    assert (record.processes.running, record.quality.lost_events) == (0, 0)
    assert not os.path.exists(record.container.path)


@pytest.mark.guest
@pytest.mark.brief
def test_swap_is_allowed_only_on_request_and_is_its_own_figure():
    assert run_here(workload("spike", 150), mem=64)[0].state == "OUT_OF_MEMORY"
    with running(shell('"$0" hold 150; "$0" spike 30'), mem=64, swap=256) as job:
        assert job.stdout.readline() == "ready\n"
        job.sample()  # before 6.5 the kernel keeps no peak of swap
    record = job.record
    assert record.state == "COMPLETED"
    assert record.memory.swap_peak_bytes > 30 * MIB
    assert 45 * MIB < record.memory.peak_bytes <= 65 * MIB
    assert record.memory.current_bytes < MIB  # what the kernel swapped out was not left on the bill


@pytest.mark.guest
def test_hugetlb_pages_are_left_out_of_the_peak():
    pool = Path("/proc/sys/vm/nr_hugepages")
    pool.write_text("16")
    try:
        record, _ = run_here(workload("huge", 32))
    finally:
        pool.write_text("0")
    assert record.state == "COMPLETED"
    assert record.memory.peak_bytes < 5 * MIB


@pytest.mark.host
def test_kills_go_on_until_the_step_is_under_its_limit():
    script = 'exec 3<&0; for i in 1 2 3 4 5 6 7 8; do ("$0" hold 40 <&3 > /dev/null; echo $?) & done; wait'
    with running(shell(script), mem=100) as job:
        assert [job.stdout.readline() for _ in range(6)] == ["137\n"] * 6
    assert job.record.memory.oom_kills >= 6


@pytest.mark.host
def test_a_tracer_cannot_keep_a_step_from_ending():
    record, (_, tracer) = run_here(workload("traced"))
    assert (record.exit.code, tracer.signal) == (7, signal.SIGTERM)


@pytest.mark.host
def test_a_task_that_moves_out_still_has_its_time_limit():
    with own_cgroup() as elsewhere, running(["sh"], time="1h") as job:
        assert job.ask(f"echo $$ > {elsewhere}/cgroup.procs; echo moved; exec {WORKLOAD} hog 0") == "moved"
        with job.locked():
            job.step.limits.time_s = 0.001
    record = job.record
    assert (record.state, record.exit.signal, record.processes.left) == ("TIMEOUT", signal.SIGTERM, 1)
