"""Workloads whose truth is known, at the default interval, so that no periodic sample helps."""

import ctypes
import os
import shlex

import pytest

from tests.support.guest import in_guest
from tests.support.steps import near, run_here
from tests.support.trackers import running
from tests.support.workloads import MIB, WORKLOAD, workload

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("hooks_kept_ready"), pytest.mark.brief]
GUEST = in_guest()


def measure(command, **options):
    record, tree = run_here(command, **options)
    assert (record.state, record.quality.tracker) == ("COMPLETED", "bpf")
    assert (record.quality.lost_events, record.quality.notes) == (0, [])
    assert not os.path.exists(record.container.path)
    return record, tree


@pytest.mark.parametrize(
    ("words", "truth_mib"),
    [(("spike", 300), 300), (("pair", 150), 300), (("share", 200, 8), 200), (("inherit", 200, 8), 200)],
    ids=["spike", "two at one instant", "shared mapping", "copy on write"],
)
def test_peak(words, truth_mib):
    record, _ = measure(workload(*words))
    assert near(record.memory.peak_bytes, truth_mib * MIB, 0.02)
    assert near(record.tasks[0].memory.peak_bytes, truth_mib * MIB, 0.02)
    own_memcg = record.memory.charged_peak_bytes is not None
    assert record.quality.sources["memory.peak_bytes"] == ("exact" if own_memcg else "attributed")
    assert own_memcg or not GUEST


def test_spikes_one_after_another_do_not_add_up():
    record, _ = measure(["sh", "-c", f"for i in 1 2 3; do {WORKLOAD} spike 100 2; {WORKLOAD} share 60 2; done"])
    assert near(record.memory.peak_bytes, 100 * MIB, 0.02)
    assert record.memory.current_bytes < MIB


def test_page_cache_is_not_memory(scratch):
    record, _ = measure(workload("file", 300, scratch / "file"))
    assert record.memory.peak_bytes < 10 * MIB
    assert record.io.write_bytes == 300 * MIB
    assert near(record.io.read_bytes, 300 * MIB, 0.001)
    assert near(record.io.block_write_bytes, 300 * MIB, 0.02)
    if GUEST:
        assert record.quality.sources["io.block_read_bytes"] == "exact"
        assert record.quality.sources["io.block_write_bytes"] != "sampled"  # fsync may leave an inode table dirty
        assert record.memory.charged_peak_bytes > 300 * MIB


def test_tmpfs_is_memory_until_it_is_removed():
    path = f"/dev/shm/jobacct-test-{os.getpid()}"
    record, _ = measure(["sh", "-c", f"{WORKLOAD} file 80 {path}; {WORKLOAD} spike 40; rm {path}; {WORKLOAD} spike 90"])
    assert near(record.memory.peak_bytes, 120 * MIB, 0.02)
    assert record.io.write_bytes == 80 * MIB
    assert record.io.block_write_bytes < MIB


def test_removing_an_outsiders_tmpfs_file_earns_no_credit():
    with open(path := f"/dev/shm/jobacct-test-{os.getpid()}", "wb") as file:
        file.write(bytes(60 * MIB))
    record, _ = measure(["sh", "-c", f"rm {path}; {WORKLOAD} share 100 1"])
    assert near(record.memory.peak_bytes, 100 * MIB, 0.02)


def test_a_daemon_is_billed_under_its_true_parent():
    """A virtual machine that stalls adds to the two seconds, so the truth is what wait4 tells a subreaper."""
    prctl, set_child_subreaper = ctypes.CDLL(None).prctl, 36
    assert prctl(set_child_subreaper, 1, 0, 0, 0) == 0
    try:
        with running(workload("daemon", 2000)) as job:
            pass
    finally:
        prctl(set_child_subreaper, 0, 0, 0, 0)
    record, (first, middle, daemon) = job.record, job.tree
    daemon_s, rest_s = (one.ru_utime + one.ru_stime for one in (os.wait4(daemon.pid, 0)[2], *job.launcher.rusages))
    assert (record.state, record.quality.tracker, record.quality.notes) == ("COMPLETED", "bpf", [])
    assert [process.comm for process in job.tree] == ["workload", "middle", "daemon"]
    assert (first.parent, middle.parent, daemon.parent) == (None, first.id, middle.id)
    assert middle.end_s < daemon.end_s
    for measured, truth in (record.cpu.total_s, daemon_s + rest_s), (daemon.cpu_s, daemon_s):
        assert measured >= 2 and near(measured, truth, 0.1 if GUEST else 0.03)
    assert near(record.cpu.user_s + record.cpu.system_s, record.cpu.total_s, 0.001)


def test_orphans_are_all_counted():
    record, tree = measure(workload("orphans", 500, 1))
    assert record.io.write_bytes == 500 * MIB
    assert record.processes.count == len(tree) == 502
    assert record.processes.peak == 502
    assert [(process.parent, process.write_bytes) for process in tree[2:]] == [(tree[1].id, MIB)] * 500


def test_brief_children_are_all_counted():
    count = 1000 if GUEST else 20000
    record, tree = measure(workload("brief", count))
    assert record.processes.count == len(tree) == count + 1
    assert record.processes.peak == 2
    assert all(process.parent == 1 and process.exit_code == 0 for process in tree[1:])
    # Most of a brief child's time falls after its last tick, so this holds only if that is counted.
    assert near(sum(process.cpu_s for process in tree), record.cpu.total_s, 0.03)


def test_no_fork_is_missed_where_parents_preempt_one_another():
    record, tree = measure(["sh", "-c", 'for n in 1 2 3 4 5 6 7 8; do "$0" brief 100 & done; wait', WORKLOAD])
    assert record.processes.count == len(tree) == 809


def test_true_gets_a_whole_record_and_nothing_of_a_large_launcher():
    ballast = b"x" * (400 * MIB)
    record, (process,) = measure(["true"])
    del ballast
    assert 0 < record.memory.peak_bytes < 5 * MIB
    assert process.peak_rss_bytes < 5 * MIB
    assert (process.comm, process.argv, process.exit_code, process.signal) == ("true", ["true"], 0, None)
    assert 0 < record.cpu.total_s == process.cpu_s
    assert record.processes.to_dict() == {"count": 1, "peak": 1, "running": 0, "left": 0, "killed": 0}
    assert record.memory.virtual_peak_bytes > 0
    assert record.io.write_bytes == 0
    assert record.exit.to_dict() == {"code": 0, "signal": None}


def test_each_process_has_its_own_peak_and_status():
    script = f"{WORKLOAD} spike 80; sh -c 'exit 3'; sh -c 'kill -TERM $$'; {WORKLOAD} thread-exec; true"
    _, (_, spike, failed, killed, threaded) = measure(["sh", "-c", script])
    assert near(spike.peak_rss_bytes, 81 * MIB, 0.03)
    assert spike.argv == shlex.split(f"{WORKLOAD} spike 80")
    assert (failed.exit_code, failed.signal, killed.exit_code, killed.signal) == (3, None, None, 15)
    assert (threaded.argv, threaded.exit_code) == (["true", "from-a-thread"], 0)


def test_a_process_ends_once_with_its_last_thread():
    rounds = 3 if GUEST else 30
    record, tree = measure(workload("threads", 64, 1, rounds))
    assert record.processes.count == len(tree) == rounds + 1
    assert all(process.cpu_s >= 0.064 and process.exit_code == 0 for process in tree[1:])
    assert near(sum(process.cpu_s for process in tree), record.cpu.total_s, 0.03)


def test_a_jobs_own_sub_cgroups_count_and_are_removed():
    script = """
        mount=$(awk '$9 == "cgroup2" || $8 == "cgroup2" {print $5; exit}' /proc/self/mountinfo)
        own=$mount$(sed -n 's/^0:://p' /proc/self/cgroup)
        deep=$own/$(seq -s / 20); mkdir -p $deep; echo $$ > $deep/cgroup.procs
        ! grep -q memory $own/cgroup.controllers || echo +memory > $own/cgroup.subtree_control
        "$0" spike 100; "$0" burn 100"""
    record, tree = measure(["sh", "-ec", script, WORKLOAD])
    assert near(record.memory.peak_bytes, 100 * MIB, 0.02)
    assert tree[-1].argv == workload("burn", 100)
    assert record.processes.left == 0


@pytest.mark.host
def test_a_step_that_ends_before_its_first_sample_has_its_largest_process_for_a_peak():
    record, _ = run_here(workload("spike", 100), memory_peak="sampled")
    assert record.quality.sources["memory.peak_bytes"] == "sampled"
    assert near(record.memory.peak_bytes, 100 * MIB, 0.05)
    assert record.tasks[0].memory.peak_bytes == record.memory.peak_bytes
