"""One suite for all four trackers. The BCC cases share one compilation, so they all live in this file."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from jobacct.bpf.bcc_loader import BccLoader
from jobacct.bpf.hooks import Hooks
from jobacct.bpf.libbpf import library
from jobacct.collector import Gather
from jobacct.collector.host import procfs
from jobacct.collector.trackers import procstat
from jobacct.collector.trackers.proc_scan import ProcScan
from tests.support.guest import in_guest
from tests.support.steps import jobacct, near, run_here, started, wait_until, wait_until_asleep
from tests.support.trackers import running, without_cgroup
from tests.support.unprivileged import own_cgroup
from tests.support.workloads import MIB, WORKLOAD, workload

GUEST = in_guest()
CPU_TOLERANCE = 0.1 if GUEST else 0.03
_BCC = [pytest.mark.guest, pytest.mark.full, pytest.mark.timeout(1200)]
_KERNEL = [pytest.mark.kernel]
WITH_CGROUP = ("bpf", "bcc", "netlink", "proc")
ALL = (*WITH_CGROUP, "netlink alone", "proc alone")  # alone: with no cgroup
EVERY_EXIT = ("bpf", "bcc", "netlink", "netlink alone")


def trackers(names, also_in_guest=(), marks=None):
    """Other files take the bpf tracker through the guest, and emulation is slow, so most cases stay on the host."""

    def where(name):
        return _BCC if name == "bcc" else marks or (_KERNEL if name in also_in_guest else [*_KERNEL, pytest.mark.host])

    return pytest.mark.parametrize("tracker", [pytest.param(name, marks=where(name)) for name in names], indirect=True)


@pytest.fixture(scope="module")
def bcc_hooks():
    with contextlib.closing(Hooks(BccLoader())):
        yield


@pytest.fixture
def tracker(request):
    name, _, alone = request.param.partition(" ")
    if name == "bcc":
        request.getfixturevalue("bcc_hooks")
    with without_cgroup() if alone else contextlib.nullcontext():
        yield name


def figures_of(record):
    plain = record.to_dict()
    parts = ("cpu", "memory", "io", "network", "processes", "pressure")
    return {f"{part}.{name}" for part in parts for name, value in plain[part].items() if value is not None}


@trackers(ALL, also_in_guest=("netlink", "proc"))
def test_a_steady_job_agrees_with_psutil(tracker):
    script = f"exec 3<&0; {WORKLOAD} hold 60 400 30 <&3 & exec {WORKLOAD} hold 90 600 20"
    with running(["sh", "-c", script], tracker=tracker) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        wait_until_asleep(job.pid)
        record = job.sample()
        family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        assert sorted(job.living_pids()) == sorted(process.pid for process in family)
        assert near(record.memory.current_bytes, sum(process.memory_info().rss for process in family), 0.03)
        assert near(record.memory.virtual_bytes, sum(process.memory_info().vms for process in family), 0.03)
        assert near(record.io.write_bytes, sum(process.io_counters().write_chars for process in family), 0.03)
        cpu_s = sum(sum(process.cpu_times()[:2]) for process in family)
        assert abs(record.cpu.total_s - cpu_s) <= 0.03 * cpu_s + 0.04  # psutil drops up to four part-ticks
        assert record.processes.running == 2
    assert (job.record.state, job.record.quality.tracker) == ("COMPLETED", tracker)
    assert near(job.record.memory.peak_bytes, 150 * MIB, 0.03)
    assert near(job.record.io.write_bytes, 50 * MIB, 0.001)
    assert near(job.record.tasks[0].io.write_bytes, 50 * MIB, 0.001)
    assert figures_of(job.record) - {"memory.peak_processes"} == job.record.quality.sources.keys()
    assert [(process.parent, process.argv[1:3]) for process in job.tree] == [
        (None, ["hold", "90"]),
        (1, ["hold", "60"]),
    ]


@trackers(ALL)
def test_a_short_job_is_not_missed(tracker):
    record, _ = run_here(["sh", "-c", f"{WORKLOAD} spike 200; {WORKLOAD} burn 300; exit 3"], tracker=tracker)
    assert near(record.memory.peak_bytes, 200 * MIB, 0.03)
    assert record.cpu.total_s >= 0.3
    assert (record.state, record.exit.code) == ("FAILED", 3)
    assert (record.quality.sources["memory.peak_bytes"] == "sampled") == (tracker != "bpf")
    assert (record.quality.sources["cpu.total_s"] == "exact") == (record.container.path is not None)


@trackers(ALL)
def test_a_reaped_child_is_counted_once(tracker):
    with running(["sh"], tracker=tracker) as job:
        child = job.ask(f"sleep 200 | {WORKLOAD} hold 0 300 40 & wait; echo reaped")
        assert child == "ready"
        before = job.sample()
        (sleeper,) = (one for one in psutil.Process(job.pid).children() if one.name() != "workload")
        sleeper.kill()
        assert job.stdout.readline() == "reaped\n"
        after = job.sample()
        truth_s = sum(psutil.Process(job.pid).cpu_times()[:4])
    for record in (before, after, job.record):
        assert near(record.io.write_bytes, 40 * MIB, 0.001)
        assert 0.28 <= record.cpu.total_s < truth_s + 0.2  # twice would be 0.3 more
    assert job.tree[0].write_bytes < MIB


@trackers(ALL)
def test_a_zombie_keeps_its_figures_while_brief_children_come_and_go(tracker):
    count = 300 if GUEST else 3000
    script = f"{WORKLOAD} hold 0 0 50 </dev/null & exec {WORKLOAD} brief-unwaiting {count}"
    with running(["sh", "-c", script], tracker=tracker, freq="0.5" if GUEST else "0.01") as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        wait_until(lambda: psutil.STATUS_ZOMBIE in [one.status() for one in psutil.Process(job.pid).children()])
        assert near(job.sample().io.write_bytes, 50 * MIB, 0.001)
    assert near(job.record.io.write_bytes, 50 * MIB, 0.001)
    assert near(job.tree[1].write_bytes, 50 * MIB, 0.001)
    assert not [note for note in job.record.quality.notes if "fault" in note or "failed" in note or "left" in note]
    assert job.record.processes.running == 0


@trackers(ALL)
def test_a_process_whose_main_thread_has_exited_is_still_running(tracker):
    with running(workload("headless", 40, 1000), tracker=tracker) as job:
        assert job.stdout.readline() == "ready\n"
        wait_until(lambda: procfs.status(job.pid).state == "Z")
        assert job.sample().processes.running == 1
        assert job.living_pids() == [job.pid]
        clock_s = procstat.cpu_clock_s(job.pid)
    (process,) = job.tree
    assert near(process.peak_rss_bytes, 41 * MIB, 0.05)
    assert process.exit_code == 0
    (rusage,) = job.launcher.rusages
    for measured in (process.cpu_s, job.record.cpu.total_s):  # between two of the kernel's own readings
        assert 1 <= clock_s <= measured * (1 + CPU_TOLERANCE)
        assert measured <= (rusage.ru_utime + rusage.ru_stime) * (1 + CPU_TOLERANCE)


@trackers(EVERY_EXIT, also_in_guest=("netlink",))
def test_threads_that_exit_together_end_their_process_once(tracker):
    rounds = 3 if GUEST else 15
    record, tree = run_here(workload("threads", 64, 1, rounds), tracker=tracker)
    assert record.processes.count == len(tree) == rounds + 1
    assert all(process.cpu_s >= 0.064 and process.exit_code == 0 for process in tree[1:])


@trackers(EVERY_EXIT, also_in_guest=("netlink",))
def test_each_process_has_its_parent_peak_and_status(tracker):
    script = f"{WORKLOAD} spike 80; sh -c 'exit 3'; sh -c 'kill $$'; {WORKLOAD} thread-exec; {WORKLOAD} daemon 300; :"
    record, tree = run_here(["sh", "-c", script], tracker=tracker)
    shell, spike, failed, killed, threaded, first, middle, daemon = tree
    assert near(spike.peak_rss_bytes, 81 * MIB, 0.03)
    assert (failed.exit_code, failed.signal, killed.exit_code, killed.signal) == (3, None, None, signal.SIGTERM)
    assert (threaded.comm, threaded.exit_code) == ("true", 0)
    assert (first.parent, middle.parent, daemon.parent) == (shell.id, first.id, middle.id)
    assert daemon.comm == "daemon"
    assert 0.27 < daemon.cpu_s < record.cpu.total_s  # no fixed bound: a virtual machine that stalls adds to both
    assert record.quality.lost_events == 0


@trackers(EVERY_EXIT)
def test_orphans_are_all_counted(tracker):
    record, tree = run_here(workload("orphans", 200, 1), tracker=tracker)
    assert record.io.write_bytes == 200 * MIB
    assert record.processes.count == record.tasks[0].processes.count == len(tree) == 202
    assert [(process.parent, process.write_bytes) for process in tree[2:]] == [(tree[1].id, MIB)] * 200


@trackers(("bcc", "netlink"))
def test_brief_children_are_all_counted(tracker):
    count = 1000 if GUEST else 20000
    record, tree = run_here(workload("brief", count), tracker=tracker)
    assert (record.processes.count, len(tree), record.quality.lost_events) == (count + 1, count + 1, 0)
    assert all(process.parent == 1 and process.exit_code == 0 for process in tree[1:])


@trackers(("bcc", "netlink", "netlink alone"))
def test_an_overflow_is_counted_and_leaves_no_phantom(tracker):
    with running(["sh"], tracker=tracker, plan={"ring_bytes": 4096}) as job:
        doomed = int(job.ask("sleep 200 & echo $!"))
        job.sample()
        with job.locked():  # the reader is paused
            newcomer = int(job.ask(f"{WORKLOAD} brief 500; kill {doomed}; wait; sleep 200 & echo $!"))
        record = job.sample()
        assert record.quality.lost_events > 0
        assert sorted(job.living_pids()) == sorted([job.pid, newcomer])
        assert (record.processes.running, job.sample().processes.running) == (2, 2)
        assert (record.quality.sources["processes.count"] == "exact") == (record.processes.count == 504)


@trackers(ALL)
def test_what_is_left_is_killed_even_if_it_was_never_seen(tracker, tmp_path):
    script = f"(setsid sh -c 'echo $$ > {tmp_path}/pid; exec sleep 200' &); until [ -s {tmp_path}/pid ]; do :; done"
    record, _ = run_here(["sh", "-c", script], tracker=tracker)
    found = procfs.status(int((tmp_path / "pid").read_text()))
    assert found is None or found.state in "ZX"
    assert record.state == "COMPLETED"


@trackers(ALL)
def test_a_memory_limit_kills_the_largest_and_names_it(tracker):
    record, _ = run_here(["sh", "-c", f"{WORKLOAD} hog 200; :"], tracker=tracker, mem="64M")
    assert (record.state, record.exit.code, record.memory.oom_kills) == ("OUT_OF_MEMORY", 0, 1)
    (victim,) = record.oom.victims
    assert (victim.comm, victim.ancestors[0].partition("[")[0]) == ("workload", "sh")


@trackers(ALL)
def test_a_child_between_vfork_and_exec_doubles_nothing(tracker):
    with running(workload("vfork", 60), tracker=tracker, mem="100M") as job:
        assert job.stdout.readline() == "ready\n"
        job.enforce()
        assert near(job.sample().memory.current_bytes, 60 * MIB, 0.03)
    assert job.record.state == "COMPLETED"


@trackers(ALL)
def test_a_mapped_file_does_not_count_against_the_limit(tracker, scratch):
    with running(workload("map", 40, scratch / "file"), tracker=tracker, mem="20M") as job:
        assert job.stdout.readline() == "ready\n"
        job.enforce()
    assert job.record.state == "COMPLETED"


@trackers(("netlink", "netlink alone", "proc alone"))
def test_a_process_whose_main_thread_has_exited_still_has_its_limit(tracker):
    with running(workload("headless", 40, 0), tracker=tracker) as job:
        assert job.stdout.readline() == "ready\n"
        wait_until(lambda: procfs.status(job.pid).state == "Z")
        with job.locked():
            job.enforcer.change_limits({"mem": 20})
        job.enforce()
    assert job.record.state == "OUT_OF_MEMORY"


@trackers(("netlink", "proc"), marks=[pytest.mark.guest])
def test_the_kernels_victim_is_named(tracker):
    record, (process,) = run_here(workload("hog", 200), tracker=tracker, mem="32M")
    assert (record.oom.enforced_by, record.oom.limit) == ("kernel", "step")
    assert [(victim.pid, victim.comm) for victim in record.oom.victims] == [(process.pid, "workload")]
    assert process.oom_killed


@trackers(("netlink", "proc"), marks=[pytest.mark.guest])
def test_a_plain_kill_is_no_oom(tracker):
    record, (process,) = run_here(["sh", "-c", "kill -KILL $$"], tracker=tracker, mem="32M")
    assert (record.state, record.oom, process.signal, process.oom_killed) == ("CANCELLED", None, 9, False)


@trackers(("netlink alone", "proc alone"))
def test_a_cpu_time_limit_needs_no_cgroup(tracker):
    record, _ = run_here(["sh", "-c", f"{WORKLOAD} burn 20000; :"], tracker=tracker, cpu_time="0.3s")
    assert record.state == "TIMEOUT"
    assert 0.3 <= record.cpu.total_s < 5


@trackers(ALL)
def test_tasks_are_kept_apart(tracker):
    script = f"{WORKLOAD} hold 0 0 $((10 + 20 * JOBACCT_RANK)) </dev/null >/dev/null; :"
    record, _ = run_here(["sh", "-c", script], tracker=tracker, ntasks=2)
    assert [round(task.io.write_bytes / MIB) for task in record.tasks] == [10, 30]
    assert round(record.io.write_bytes / MIB) == 40


@trackers(WITH_CGROUP)
def test_a_process_that_leaves_the_cgroup_is_flagged(tracker):
    with own_cgroup() as elsewhere, running(["sh"], tracker=tracker) as job:
        pid = int(job.ask("sleep 200 >/dev/null & echo $!"))
        job.sample()
        (elsewhere / "cgroup.procs").write_text(str(pid))
        assert job.sample().processes.running == 1
    assert [process.left for process in job.tree] == [False, True]
    assert (job.record.processes.left, job.record.quality.complete) == (1, False)


@trackers(WITH_CGROUP)
def test_processes_that_were_there_first_are_followed(tracker):
    script = f'echo $$ > "$0/cgroup.procs"; {WORKLOAD} hold 50 0 20; {WORKLOAD} hold 0 0 10 </dev/null; :'
    with own_cgroup() as cgroup, Gather(tracker=tracker, history=False) as gather:
        with started(["sh", "-c", script, cgroup]):
            gather.set_container(cgroup)
            record = gather.record()
            assert (record.processes.running, record.processes.count) == (2, 2)
            assert near(record.memory.current_bytes, 50 * MIB, 0.06)
            assert near(record.io.write_bytes, 20 * MIB, 0.001)
        record = gather.close()
    assert record.processes.running == 0
    assert record.processes.count == (2 if tracker == "proc" else 3)
    assert near(record.io.write_bytes, (20 if tracker == "proc" else 30) * MIB, 0.001)
    assert not record.quality.lost_events


@trackers(("netlink", "proc"))
def test_attach_follows_a_pid_and_kills_nothing(tracker, tmp_path):
    with started(["sh", "-c", f"{WORKLOAD} burn 500; {WORKLOAD} hold 50 0 20; :"]) as process:
        done = jobacct("attach", "--pid", process.pid, "--tracker", tracker, "--duration", "0.2s", "--json", "-")
        assert process.poll() is None
        living_s = sum(map(procstat.cpu_clock_s, procfs.offspring(process.pid)))
    record = json.loads(done.stdout)
    assert (record["state"], record["processes"]["running"]) == ("RUNNING", 2)
    assert near(record["memory"]["current_bytes"], 50 * MIB, 0.06)
    assert record["cpu"]["total_s"] < living_s + 0.05  # the 0.5 s that it had reaped before we came are not counted


@trackers(ALL)
def test_a_step_of_the_wall_clock_changes_no_identity(tracker, monkeypatch):
    with running(workload("idle", 3), tracker=tracker) as job:
        job.stdout.readline()
        job.sample()
        booted, real_time = psutil.boot_time(), time.time
        monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: booted + 3600)
        monkeypatch.setattr(time, "time", lambda: real_time() + 3600)
        assert job.sample().processes.running == 3
    assert job.record.processes.count == len(job.tree) == 3
    assert job.record.elapsed_s < 600


def give_next(pid):
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))


@trackers(("bcc", "netlink", "proc", "netlink alone", "proc alone"), marks=[pytest.mark.guest])
def test_a_reused_pid_is_a_new_process(tracker):
    with running(["sh"], tracker=tracker) as job:
        pid = int(job.ask("sleep 200 & echo $!"))
        job.sample()
        job.ask(f"kill {pid}; wait; echo")
        give_next(pid)
        assert int(job.ask("sleep 201 & echo $!")) == pid
        assert job.sample().processes.running == 2
    assert [process.pid for process in job.tree] == [job.pid, pid, pid]


@trackers(("netlink alone", "proc alone"), marks=[pytest.mark.guest])
def test_an_outsider_with_a_reused_pid_is_not_signalled(tracker):
    with running(["sh"], tracker=tracker) as job:
        pid = int(job.ask("sleep 200 & echo $!"))
        job.sample()
        start_ticks = procfs.status(pid).start_ticks
        job.ask(f"kill {pid}; wait; echo")
        give_next(pid)
        outsider = subprocess.Popen(["sleep", "200"])
    try:
        assert outsider.pid == pid
        assert not procfs.send_signal(pid, start_ticks, signal.SIGKILL)
        assert procfs.status(pid).state in "RSD"
        assert job.record.processes.count == 2
    finally:
        os.kill(outsider.pid, signal.SIGKILL)
        outsider.wait()


@trackers(("bpf",))
def test_a_process_that_comes_and_goes_around_one_pass_is_in_the_tree_once(tracker, monkeypatch):
    def slow_visit(hooks):
        if not due or not any(watch.flags & library().WATCH_LIST for watch in hooks._watches.values()):
            return visit(hooks)
        due.clear()
        pid = int(job.ask("sleep 200 >/dev/null & echo $!"))
        rows = visit(hooks)
        job.ask(f"kill {pid}; wait; echo")
        time.sleep(0.3)  # the kernel frees it meanwhile
        return rows

    visit, due = Hooks.visit, []
    monkeypatch.setattr(Hooks, "visit", slow_visit)
    with running(["sh"], tracker=tracker) as job:
        due.append(True)
        job.sample()
        wait_until(lambda: not due, "the pass")
    assert (job.record.processes.count, len(job.tree)) == (2, 2)


@trackers(("bcc",))
def test_a_process_that_leaves_just_after_a_scan_is_in_the_tree_once(tracker, monkeypatch):
    def slow_take(scan, *arguments):
        sightings = take(scan, *arguments)
        if due:
            (elsewhere / "cgroup.procs").write_text(due.pop())
        return sightings

    take, due = ProcScan.take, []
    monkeypatch.setattr(ProcScan, "take", slow_take)
    with own_cgroup() as elsewhere, running(["sh"], tracker=tracker) as job:
        due.append(job.ask("sleep 200 >/dev/null & echo $!"))
        assert job.living_pids() == [job.pid]
    assert [process.left for process in job.tree] == [False, True]
