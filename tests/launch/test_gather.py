import contextlib
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jobacct.cgroup import readers
from jobacct.collector import CommandError, Gather, InputError, JobacctError, run, slurm
from jobacct.collector.host.clock import now_s
from jobacct.collector.step.measurement import Measurement
from jobacct.collector.trackers import procstat
from tests.support.leaks import open_descriptors
from tests.support.steps import innards, near, started, wait_until, wait_until_asleep
from tests.support.unprivileged import own_cgroup
from tests.support.workloads import MIB, WORKLOAD, workload

pytestmark = pytest.mark.kernel


@contextlib.contextmanager
def held(*command, enter=None):
    """A launcher's task: it runs the command once `release` is called."""
    join = f"echo $$ > {enter}/cgroup.procs; " if enter else ""
    with started(["sh", "-c", join + 'echo held; read go; exec "$@"', "sh", *command]) as process:
        wait_until_asleep(process.pid)
        yield process


def release(process, until_ready=True):
    os.write(process.stdin.fileno(), b"\n")
    if until_ready:
        assert process.stdout.readline() == b"ready\n"
        wait_until_asleep(process.pid)


def poll_threads():
    return [thread for thread in threading.enumerate() if thread.name == "jobacct-poll"]


def test_the_life_of_a_task():
    descriptors = open_descriptors()
    with Gather(job="42", step="0") as gather, held(*workload("hold", 50, 200, 7)) as task:
        gather.start_poll(30)
        gather.add_task(task.pid, task_id=3, node_id=2)
        release(task)
        usage = gather.stat_task(task.pid)
        assert (usage.task_id, usage.node_id, usage.pid, usage.exit.code) == (3, 2, task.pid, None)
        assert near(usage.memory.current_bytes, 50 * MIB, 0.02)
        assert usage.cpu.total_s >= 0.2
        assert usage.io.write_bytes == 7 * MIB + len("ready\n")
        assert [one.pid for one in gather.stat_all_tasks()] == [task.pid]
        folder = gather.record().container.path
        assert gather.container_id == os.stat(folder).st_ino
        task.stdin.close()
        task.wait()
        usage = gather.remove_task(task.pid)
        assert (usage.exit.code, usage.processes.running) == (0, 0)
        assert near(usage.memory.peak_bytes, 50 * MIB, 0.02)
        assert {"cpu", "memory", "io", "exit"} <= usage.to_dict().keys()
        assert (gather.stat_task(task.pid), gather.remove_task(task.pid), gather.stat_all_tasks()) == (None, None, [])
    record = gather.record()
    assert (record.state, record.tasks) == ("COMPLETED", [usage])
    assert (os.path.exists(folder), open_descriptors(), poll_threads()) == (False, descriptors, [])


def test_a_task_forked_from_a_large_launcher_owes_it_nothing():
    ballast = b"x" * (400 * MIB)
    wait_end, release_end = os.pipe()
    with Gather() as gather:
        if (pid := os.fork()) == 0:
            os.read(wait_end, 1)
            os.execv(WORKLOAD, workload("spike", 1))
        gather.add_task(pid)
        os.write(release_end, b"!")
        usage = gather.remove_task(pid, os.waitpid(pid, 0)[1])
    del ballast
    os.close(wait_end)
    os.close(release_end)
    assert MIB / 2 < usage.memory.peak_bytes < 5 * MIB  # each CPU may hold back a few pages
    assert gather.record().commands[0].peak_rss_bytes < 5 * MIB


def test_disabled_does_nothing():
    descriptors = open_descriptors()
    with Gather(enabled=False) as gather:
        gather.start_poll(1)
        gather.set_container("/nowhere")
        gather.set_mem_limit("1G")
        gather.add_task(1)
        gather.suspend_poll()
        assert (gather.container_id, gather.stat_task(1), gather.stat_all_tasks(), gather.remove_task(1)) == (
            None,
            None,
            [],
            None,
        )
        assert (open_descriptors(), poll_threads()) == (descriptors, [])


@pytest.mark.host
def test_polling_starts_changes_pauses_and_ends(monkeypatch):
    samples, sample = [], Measurement.sample
    monkeypatch.setattr(Measurement, "sample", lambda step: samples.append(sample(step)))
    with Gather() as gather, held(*workload("hold")) as task:
        gather.start_poll(0)
        gather.add_task(task.pid)

        def stays_put():
            """Through a turn of the poll thread that is an hour from now."""
            count = len(samples)
            with monkeypatch.context() as patch, innards(gather._step).locked():
                for later_s in (0, 3600):
                    patch.setattr("jobacct.collector.step.running.now_s", lambda later_s=later_s: now_s() + later_s)
                    gather._step._turn(())
            return len(samples) == count

        assert stays_put() and not samples
        gather.change_poll(0.01)
        wait_until(lambda: len(samples) > 2)
        gather.suspend_poll()
        assert stays_put()
        gather.resume_poll()
        timer = gather._step._duties.timer
        gather.resume_poll()
        assert gather._step._duties.timer is timer
        wait_until(lambda: not stays_put())
        gather.change_poll(3600)
        assert len(poll_threads()) == 1
        gather.end_poll()
        assert poll_threads() == []
        assert gather.stat_task(task.pid).processes.running == 1


def test_the_launcher_hears_of_a_memory_breach():
    heard = []
    with Gather() as gather, held(*workload("hog", 200)) as task:
        gather.set_mem_limit("60M", callback=lambda oom: heard.append((oom, gather.stat_all_tasks())))
        gather.add_task(task.pid)
        release(task, until_ready=False)
        assert task.wait(60) == -signal.SIGKILL
        oom, _ = wait_until(lambda: heard)[0]
    assert (oom.limit, oom.limit_bytes, oom.victims[0].pid) == ("step", 60 * MIB, task.pid)
    assert (gather.record().state, len(heard)) == ("OUT_OF_MEMORY", 1)


@pytest.mark.parametrize("own_folders", [True, False], ids=["a cgroup each", "one cgroup for all"])
def test_an_existing_cgroup_is_only_read(own_folders):
    heard = []
    with own_cgroup() as folder:
        homes = [folder / "a", folder / "b"] if own_folders else [folder, folder]
        for home in homes:
            home.mkdir(exist_ok=True)
        family = ["sh", "-c", '"$0" hold 70 300 5; :', WORKLOAD]
        with held(*workload("hold", 20), enter=homes[0]) as small, held(*family, enter=homes[1]) as large:
            with Gather() as gather:
                gather.start_poll(0)
                gather.set_container(folder)
                gather.set_mem_limit(50, callback=heard.append)
                assert gather.container_id == folder.stat().st_ino
                for rank, task in enumerate((small, large)):
                    gather.add_task(task.pid, rank)
                    release(task)
                first, second = gather.stat_all_tasks()
                small_cpu_s = procstat.cpu_clock_s(small.pid)
                wait_until(lambda: heard)
            assert (small.poll(), large.poll()) == (None, None)
        assert len([path for path in folder.iterdir() if path.is_dir()]) == 2 * own_folders
    assert near(first.memory.peak_bytes, 20 * MIB, 0.05) and near(second.memory.peak_bytes, 70 * MIB, 0.05)
    assert 0 < first.cpu.total_s < small_cpu_s + 0.001 and second.cpu.total_s >= 0.3
    assert (first.processes.count, second.processes.count) == (1, 2)
    assert near(second.io.write_bytes, 5 * MIB, 0.001)
    assert (heard[0].limit_bytes, heard[0].victims, len(heard)) == (50 * MIB, [], 1)


@pytest.mark.host
@pytest.mark.parametrize("new_limit", [None, "1G"], ids=["lifted", "raised"])
def test_an_alarm_that_outlives_its_limit_kills_nothing(new_limit):
    heard = []
    with Gather() as gather, held(*workload("hold", 70)) as task:
        gather.add_task(task.pid)
        release(task)
        with innards(gather._step).locked():  # keeps the poll thread from acting in between
            gather.set_mem_limit("50M", callback=heard.append)
            gather.set_mem_limit(new_limit, callback=heard.append)
            innards(gather._step).enforcer.check(now_s())
        task.stdin.close()
        assert task.wait(60) == 0
    assert (heard, gather.record().state) == ([], "COMPLETED")


@pytest.mark.host
def test_a_breach_that_both_the_poll_and_the_alarm_see_is_told_once():
    heard = []
    with own_cgroup() as folder, held(*workload("hold", 70), enter=folder) as task, Gather() as gather:
        release(task)
        gather.set_container(folder)
        gather.add_task(task.pid)
        with innards(gather._step).locked():
            gather.set_mem_limit("50M", callback=heard.append)
            inside = innards(gather._step)
            inside.enforcer.memory._poll(50 * MIB, None)
            inside.enforcer.check(now_s())
    assert [oom.limit_bytes for oom in heard] == [50 * MIB]


@pytest.mark.host
def test_an_alarm_that_a_sample_takes_in_is_acted_on(monkeypatch):
    monkeypatch.setattr("jobacct.collector.step.memory_guard.has_memcg", lambda cgroup: False)
    with Gather(mem="30M") as gather, held(*workload("hold", 60)) as task:
        gather.add_task(task.pid)
        step = innards(gather._step).measurement
        sample = step.sample

        def grow_and_sample():
            release(task)
            gather.change_poll(0)
            return sample()

        monkeypatch.setattr(step, "sample", grow_and_sample)
        gather.start_poll(0.01)
        assert task.wait(60) == -signal.SIGKILL


@pytest.mark.host
def test_an_alarm_takes_no_second_victim_while_the_first_is_dying(monkeypatch):
    monkeypatch.setattr("jobacct.collector.step.memory_guard.has_memcg", lambda cgroup: False)
    with Gather() as gather, held(*workload("hold", 70)) as large, held(*workload("hold", 5)) as small:
        for task in (large, small):
            gather.add_task(task.pid)
            release(task)
        with innards(gather._step).locked():
            gather.set_mem_limit("50M")
            inside = innards(gather._step)
            living = inside.measurement.tracker.living()
            inside.enforcer.memory._over_limit(living)
            inside.enforcer.memory._over_limit([one for one in living if one.node.process.pid == small.pid])
            assert large.wait(60) == -signal.SIGKILL
    assert (small.returncode, gather.record().memory.oom_kills) == (0, 1)


@pytest.mark.host
def test_a_kernel_kill_that_is_counted_before_its_victim_dies_is_told_once(monkeypatch):
    heard = []
    with Gather() as gather, held(*workload("hold")) as task:
        gather.set_mem_limit(None, callback=heard.append)
        gather.add_task(task.pid)
        with innards(gather._step).locked():
            step, guard = innards(gather._step).measurement, innards(gather._step).enforcer.memory
            monkeypatch.setattr(readers, "read_memory_events", lambda *_, **__: readers.MemoryEvents(None, 1))
            step.account.figures["memory.oom_kills"] = 1, "exact"
            guard.notice_kernel_kills()
            step.table.oom_victims.append(step.tracker.living()[0].node)
            guard.notice_kernel_kills()
    assert (len(heard), [victim.pid for victim in gather.record().oom.victims]) == (1, [task.pid])


def test_adoption_takes_the_offspring_along():
    script = 'exec 3<&0; "$0" hold 40 0 9 <&3 & "$0" hold 0 <&3; wait; "$0" burn 200'
    with Gather(step="extern") as gather, started(["sh", "-c", script, WORKLOAD], ready=2) as login:
        wait_until_asleep(login.pid)
        gather.adopt(login.pid)
        usage = gather.stat_task(login.pid)
        assert (usage.processes.running, usage.io.write_bytes) == (3, 0)
        assert near(usage.memory.peak_bytes, 40 * MIB, 0.03)
        login.stdin.close()
        login.wait()
        usage = gather.remove_task(login.pid)
    assert (usage.exit.code, usage.processes.running) == (0, 0)
    assert usage.cpu.total_s >= 0.2


@pytest.mark.host
def test_bad_calls_are_refused_and_change_nothing():
    with pytest.raises(InputError, match="not a setting"):
        Gather(memory="4G")
    with Gather() as gather, held("true") as task:
        for pid in (0, -1, os.getpid(), 2**22 + 1):
            with pytest.raises(InputError):
                gather.add_task(pid)
        with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="is a thread of"):
            gather.add_task(pool.submit(threading.get_native_id).result())
        with pytest.raises(InputError, match="not a wait status"):
            gather.remove_task(task.pid, -signal.SIGKILL)
        with pytest.raises(InputError, match="not a v2 cgroup"):
            gather.set_container("/etc")
        gather.add_task(task.pid)
        with pytest.raises(InputError, match="already"):
            gather.add_task(task.pid)
        with pytest.raises(JobacctError, match="already has a container"):
            gather.set_container("/")
    with pytest.raises(JobacctError, match="has ended"):
        gather.start_poll(1)
    assert len(gather.record().tasks) == 1


@pytest.mark.host
def test_a_step_that_never_had_a_task_has_no_times():
    with Gather() as gather:
        assert gather.container_id
    assert gather.record().start_unix_s is gather.record().end_unix_s is None


@pytest.mark.host
def test_a_cgroup_that_another_state_folder_knows_is_left_alone_and_blocks_nothing(monkeypatch, state_dir):
    with Gather(job="twin", step="0") as first:
        taken = first.container_id
        with pytest.raises(InputError, match="already running"), Gather(job="twin", step="0") as clash:
            clash.set_mem_limit(None)
        monkeypatch.setenv("JOBACCT_STATE_DIR", str(state_dir / "other"))
        record = run(["true"], job="twin", step="0")
        assert (record.state, record.step) == ("COMPLETED", "0")
        assert record.container.id != taken == os.stat(first.record().container.path).st_ino


@pytest.mark.host
def test_children_get_no_descriptor_and_cannot_end_the_step():
    before = set(os.listdir("/proc/self/fd"))
    with Gather() as gather, held(*workload("hold")) as task:
        gather.add_task(task.pid)
        inherited = subprocess.run(
            ["ls", "-l", "/proc/self/fd"], close_fds=False, capture_output=True, text=True
        ).stdout
        assert not any(word in inherited for word in ("bpf", "cgroup", "jobacct", "eventfd"))
        if (pid := os.fork()) == 0:
            kept = [
                os.readlink(path)
                for path in Path("/proc/self/fd").iterdir()
                if path.name not in before and path.exists()
            ]
            gather.close()
            own = run(["true"])
            os._exit(any(not name.startswith("pipe:") for name in kept) or own.state != "COMPLETED")
        assert os.waitpid(pid, 0)[1] == 0
        release(task)
        assert gather.stat_task(task.pid).processes.running == 1


@pytest.mark.host
def test_many_gathers_and_many_threads():
    def one_step(mib):
        with Gather() as gather, held(*workload("hold", mib)) as task, ThreadPoolExecutor(4) as readers:
            gather.start_poll(0.01)
            gather.add_task(task.pid)
            release(task)
            return [usage.memory.peak_bytes for usage in readers.map(gather.stat_task, [task.pid] * 20)]

    sizes = range(20, 100, 10)
    with ThreadPoolExecutor(len(sizes)) as pool:
        for mib, peaks in zip(sizes, pool.map(one_step, sizes), strict=True):
            assert all(near(peak, mib * MIB, 0.03) for peak in peaks)


@pytest.mark.host
def test_run_from_python():
    record = run(["sh", "-c", "exit $CODE"], mem="4G", env={b"CODE": b"5"})
    assert (record.to_dict()["exit"]["code"], record.limits.mem_bytes) == (5, 4 << 30)
    with pytest.raises(CommandError) as caught:
        run(["no-such-command"])
    assert caught.value.exit_status == 127
    with pytest.raises(InputError, match="list of words"):
        run("make -j8")


@pytest.mark.host
def test_frequency_is_weighted_by_cpu_time(tmp_path, monkeypatch):
    def set_speed(khz):
        for cpu in range(os.cpu_count()):
            (folder := tmp_path / f"devices/system/cpu/cpu{cpu}/cpufreq").mkdir(parents=True, exist_ok=True)
            (folder / "scaling_cur_freq").write_text(f"{khz}\n")

    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    script = '"$0" burn 300; echo ready; read go; "$0" burn 100; echo ready; read go'
    with Gather() as gather, held("sh", "-c", script, WORKLOAD) as task:
        gather.add_task(task.pid)
        spent_s = []
        for khz in (1_000_000, 3_000_000):
            set_speed(khz)
            release(task)
            usage = gather.stat_task(task.pid)
            spent_s.append(usage.cpu.total_s - sum(spent_s))
    assert spent_s[0] >= 0.3 and spent_s[1] >= 0.1
    assert near(usage.cpu.frequency_khz, (spent_s[0] * 1e6 + spent_s[1] * 3e6) / sum(spent_s), 0.001)


@pytest.mark.host
def test_tasks_records_add_up_to_slurms_strings():
    with Gather() as gather:
        tasks = [gather.popen(workload("spike", 30 * rank + 30), task_id=rank) for rank in range(3)]
        usages = [gather.remove_task(task.pid, returncode=task.wait()) for task in tasks]
    strings = slurm.stats_strings(slurm.aggregate(map(slurm.from_usage, usages)), 3)
    memory = {
        key: int(dict(pair.split("=") for pair in text.split(","))["2"])
        for key, text in strings.items()
        if "_in_" in key
    }
    assert (memory["tres_usage_in_max_taskid"], memory["tres_usage_in_min_taskid"]) == (2, 0)
    for key, mib in {"max": 90, "min": 30, "ave": 60, "tot": 180}.items():
        assert near(memory[f"tres_usage_in_{key}"], mib * MIB, 0.03)


@pytest.mark.host
@pytest.mark.parametrize("way", ["limit lowered later", "memory brought along"])
def test_an_idle_task_over_the_limit_is_killed(way):
    with Gather() as gather, held(*workload("hold", 120)) as task:
        if way == "limit lowered later":
            gather.add_task(task.pid)
        release(task)
        if way == "memory brought along":
            gather.add_task(task.pid)
        assert near(gather.stat_task(task.pid).memory.peak_bytes, 120 * MIB, 0.02)
        gather.set_mem_limit(50)
        assert task.wait(60) == -signal.SIGKILL


@pytest.mark.host
def test_a_process_that_moves_between_tasks_is_counted_once():
    script = "for i in 1 2; do printf %1000s > /dev/null; echo ready; read go; done"
    with Gather() as gather, held("sh", "-c", script) as task:
        for rank in (0, 1):
            gather.add_task(task.pid, rank)
            release(task)
            gather.remove_task(task.pid)
    record = gather.record()
    assert ([task.io.write_bytes for task in record.tasks], record.io.write_bytes) == ([1006, 1006], 2012)


@pytest.mark.host
def test_a_limit_on_a_cgroup_that_is_only_read_is_refused():
    with own_cgroup() as folder, Gather(time="1s") as gather, pytest.raises(JobacctError, match="only read"):
        gather.set_container(folder)
