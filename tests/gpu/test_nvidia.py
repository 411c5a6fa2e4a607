"""The real pynvml, over the stand-in library."""

import os
import signal
import subprocess

import pytest
from pytest import approx

from jobacct.collector import Gather
from jobacct.collector.gpu.totals import read_totals
from jobacct.collector.host import procfs
from tests.support.gpus import LOST, NO_DRIVER, NO_PERMISSION, NOT_SUPPORTED, UNAVAILABLE
from tests.support.steps import started, wait_until
from tests.support.workloads import MIB

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def gaps(record):
    return [note.partition("unmetered: ")[2] for note in record.quality.notes if "unmetered" in note]


def growth(step, watts):
    """The joules and busy seconds of a stretch in which it drew these watts, over many readings."""
    first = step.gpu(lambda gpu: gpu.watts == approx(watts) and gpu.joules)
    last = step.gpu(lambda gpu: gpu.joules > first.joules + watts / 2)
    return last.joules - first.joules, last.busy_s - first.busy_s


def test_two_steps_and_other_work_share_a_gpu(nvidia, new_step):
    nvidia.add(), nvidia.add(watts=200)
    one, two = new_step(), new_step()
    with started(["cat"], ready=0) as other:
        for pid, mib, percent in (one.pid, 300, 50), (two.pid, 100, 20), (other.pid, 900, 10):
            nvidia.use(1, pid, mib=mib, percent=percent)
        for step, watts in (one, 125), (two, 50):
            joules, busy_s = growth(step, watts)
            assert joules / busy_s == approx(200 / 0.8, rel=0.2)
        totals = read_totals()
    assert totals.steps_j == approx(sum(totals.by_step.values())) and len(totals.by_step) == 2
    assert 0 < totals.other_j < totals.steps_j and totals.steps_j + totals.other_j < totals.all_j
    assert [(gpu.busy_percent, gpu.memory_bytes, gpu.celsius) for gpu in (one.gpu(), two.gpu())] == [
        (50, 300 * MIB, 55),
        (20, 100 * MIB, 55),
    ]
    (gpu,) = (record := one.end()).gpus
    assert (gpu.uuid, gpu.name, gpu.node, gpu.index, gpu.minor) == ("GPU-1", "Stand-in", record.node, 1, 6)
    assert (gpu.memory_peak_bytes, gpu.memory_total_bytes, gpu.instance, gpu.allocated) == (
        300 * MIB,
        16 << 30,
        None,
        None,
    )
    assert gpu.busy_s <= record.elapsed_s / 2
    assert {key: source for key, source in record.quality.sources.items() if key.startswith("gpus.")} == {
        "gpus.busy_s": "sampled",
        "gpus.memory_peak_bytes": "sampled",
        "gpus.joules": "attributed",
    }
    assert len(nvidia.pids("init")) == len(nvidia.attached()) == 1  # the first step started it, and it stays
    before = two.gpu()
    two.gpu(lambda gpu: gpu.joules > before.joules)
    two.end()
    wait_until(lambda: not nvidia.attached())
    assert nvidia.pids("shutdown") == nvidia.pids("init")
    assert read_totals() is None
    assert os.listdir(f"{os.environ['JOBACCT_STATE_DIR']}/run/gpu") == []


def test_the_peak_is_what_the_tasks_held_together(nvidia, new_step):
    nvidia.add()
    step = new_step(tasks=3)
    first, second, _ = (task.pid for task in step.tasks)
    for held in (100, 0), (100, 50), (10, 50), (10, 120):
        for pid, mib, kind in zip((first, second), held, ("compute", "graphics"), strict=True):
            nvidia.use(0, pid, mib=mib, percent=70, kind=kind)
        step.gpu(lambda gpu, held=held: gpu.memory_bytes == sum(held) * MIB and gpu.busy_percent == 100)
    (gpu,) = step.gather.stat_task(second).gpus
    assert (gpu.memory_bytes, gpu.busy_percent) == (120 * MIB, 70)
    record = step.end()
    assert record.gpus[0].memory_peak_bytes == 150 * MIB
    assert [[gpu.memory_peak_bytes // MIB for gpu in task.gpus] for task in record.tasks] == [[100], [120], []]
    assert sum(gpu.joules for task in record.tasks for gpu in task.gpus) == approx(record.gpus[0].joules)


def test_the_bindings_traps(nvidia, new_step):
    for _ in range(4):
        nvidia.add()
    nvidia.fail("nvmlDeviceGetProcessUtilization", 0, device=0)
    nvidia.fail("nvmlDeviceGetHandleByIndex_v2", NO_PERMISSION, device=3)
    step = new_step()
    nvidia.use(0, step.pid, mib=10, peak_bytes=UNAVAILABLE)
    nvidia.use(1, step.pid, mib=None, percent=30)
    nvidia.use(2, step.pid, mib=10, peak_bytes=70 * MIB)
    step.gpu(at=2)
    record = step.end()
    assert [gpu.memory_peak_bytes for gpu in record.gpus] == [10 * MIB, None, 70 * MIB]
    assert [gpu.busy_s > 0 for gpu in record.gpus] == [False, True, False]
    assert not gaps(record)


@pytest.mark.parametrize("has_gpm", [True, False])
def test_mig(nvidia, new_step, has_gpm):
    gpu = nvidia.add(watts=300)
    small, large, _ = nvidia.add_instance(gpu, 9), nvidia.add_instance(gpu, 3, sms=28), nvidia.add_instance(gpu, 10)
    if not has_gpm:
        nvidia.fail("nvmlGpmMigSampleGet", NOT_SUPPORTED)
    one, two = new_step(), new_step()
    nvidia.use(small, one.pid, mib=10, percent=80)
    nvidia.use(large, two.pid, mib=20, percent=10)
    for step, watts, percent in (
        (one, 240, 80) if has_gpm else (one, 100, None),
        (two, 60, 10) if has_gpm else (two, 200, None),
    ):
        step.gpu(lambda gpu: gpu.watts == watts and gpu.busy_percent == percent and gpu.joules > watts / 2)  # noqa: B023
    gpus = [*one.end().gpus, *two.end().gpus]
    assert [(gpu.uuid, gpu.index, gpu.minor, gpu.instance, gpu.memory_peak_bytes // MIB) for gpu in gpus] == [
        ("MIG-1", 0, 7, 9, 10),
        ("MIG-2", 0, 7, 3, 20),
    ]
    assert all(gpu.busy_s > 0 if has_gpm else gpu.busy_s is None for gpu in gpus)


def test_the_work_of_an_mps_server_is_its_clients(nvidia, new_step, tmp_path):
    nvidia.add()
    (program := tmp_path / "nvidia-cuda-mps-server").symlink_to("/bin/cat")
    one, two = new_step(), new_step()
    with started([program], ready=0) as server:
        nvidia.use(0, one.pid, mib=200, kind="mps")
        nvidia.use(0, server.pid, mib=30, percent=60)
        one.gpu(lambda gpu: (gpu.busy_percent, gpu.watts, gpu.memory_bytes) == (60, 100, 200 * MIB))
        nvidia.use(0, two.pid, mib=50, kind="mps")
        gpu = two.gpu()
    assert (gpu.busy_s, gpu.busy_percent, gpu.watts, gpu.memory_peak_bytes) == (None, None, 50, 50 * MIB)


def test_missing_functions(nvidia, new_step):
    nvidia.add(watts=80)
    nvidia.leave_out(
        *(
            f"nvmlDeviceGet{name}"
            for name in ("ProcessUtilization", "TotalEnergyConsumption", "ComputeRunningProcesses_v3")
        )
    )
    one, two = new_step(), new_step()
    nvidia.use(0, one.pid, mib=5, percent=40)
    joules, busy_s = growth(one, 80)  # alone, it has the device's busy time
    assert joules / busy_s == approx(80 / 0.4, rel=1e-3)
    nvidia.use(0, two.pid, mib=7, percent=10)
    two.gpu()
    nvidia.fail("nvmlDeviceGetPowerUsage", NOT_SUPPORTED)
    two.gpu(lambda gpu: gpu.watts is None)
    (gpu,) = (record := two.end()).gpus
    assert (gpu.busy_s, gpu.memory_peak_bytes) == (None, 7 * MIB)
    assert "gpus.busy_s" not in record.quality.sources
    assert any("busy time on GPU-0 is unknown" in note for note in record.quality.notes)


def test_with_no_sensor_joules_are_null(nvidia, new_step):
    nvidia.add()
    for name in ("PowerUsage", "TotalEnergyConsumption"):
        nvidia.fail(f"nvmlDeviceGet{name}", NOT_SUPPORTED)
    nvidia.use(0, (step := new_step()).pid, percent=10)
    assert step.gpu(lambda gpu: gpu.busy_s).joules is None
    assert read_totals() is None


def test_a_lost_gpu_keeps_what_was_measured_and_spares_the_other(nvidia, new_step):
    nvidia.add(), nvidia.add()
    step = new_step()
    for gpu in (0, 1):
        nvidia.use(gpu, step.pid, mib=10, percent=50)
    step.gpu(at=1)
    nvidia.fail("any", LOST, device=0)
    lost, other = step.until(gaps).gpus
    step.gpu(lambda gpu: gpu.joules > other.joules, at=1)
    record = step.end()
    assert record.gpus[0] == lost and lost.joules > 0 and lost.memory_peak_bytes == 10 * MIB
    assert lost.memory_bytes is lost.watts is None
    assert gaps(record) == ["GPU 0: the GPU is lost"]


def test_a_task_beside_a_gpu_that_was_never_read_has_no_zeros(nvidia, new_step):
    nvidia.add(), nvidia.add()
    nvidia.fail("any", LOST, device=0)
    (step := new_step()).until(gaps)
    record = step.end()
    assert record.tasks[0].gpus is None and 0 < record.quality.gpu_gap_s <= record.elapsed_s


def test_sigterm_ends_a_reader_only_if_it_is_stuck(nvidia, new_step):
    nvidia.add()
    nvidia.use(0, (step := new_step(gpu_timeout=3600)).pid, percent=50)
    before, (reader,) = step.gpu(), nvidia.attached()
    os.kill(reader, signal.SIGTERM)
    step.gpu(lambda gpu: gpu.joules > before.joules + 20)
    assert nvidia.pids("init") == [reader]
    nvidia.fail("nvmlDeviceGetPowerUsage", "hang")
    wait_until(lambda: reader not in nvidia.attached(), "the reader to end")
    nvidia.fail("nvmlDeviceGetPowerUsage", None)


def test_a_driver_that_will_not_start_gives_null(nvidia, new_step):
    nvidia.fail("nvmlInitWithFlags", NO_DRIVER)
    (step := new_step()).until(gaps)
    assert (step.end().gpus, step.final.tasks[0].gpus, gaps(step.final)) == (
        None,
        None,
        ["NVIDIA's driver is not loaded"],
    )


@pytest.mark.parametrize("call", ["nvmlInitWithFlags", "nvmlDeviceGetPowerUsage"])
def test_steps_come_and_go_while_the_driver_hangs(nvidia, new_step, call, monkeypatch):
    monkeypatch.setattr("jobacct.collector.gpu.reader._PATIENCE_S", 3600)
    monkeypatch.setattr("jobacct.collector.gpu.reader._SLOW_CALL_S", 0.25)
    nvidia.add()
    nvidia.fail(call, "hang")
    first = new_step(gpu_timeout=3600)
    (reader,) = wait_until(lambda: nvidia.pids("hang"))
    with Gather(time="0.1s", history=False, gpu_timeout=3600) as limited:
        assert limited.popen(["sleep", "100"]).wait() == -signal.SIGTERM
    records = [limited.record(), first.end()]
    assert [(record.state, record.gpus) for record in records] == [("TIMEOUT", None), ("COMPLETED", None)]
    assert all(gaps(record) == ["the driver or its reader did not answer"] for record in records)
    assert nvidia.pids("init") == nvidia.attached() == [reader]
    nvidia.fail(call, None)
    wait_until(lambda: nvidia.pids("shutdown") == [reader])


def test_a_reader_that_misses_its_deadline_is_replaced_and_totals_go_on(nvidia, new_step):
    nvidia.add()
    nvidia.use(0, (step := new_step(gpu_timeout=0.5)).pid, mib=90, percent=50)
    before, epoch = step.gpu(), read_totals().epoch
    nvidia.fail("nvmlDeviceGetPowerUsage", "hang")
    reader = wait_until(lambda: nvidia.pids("hang"))[0]
    nvidia.use(0, step.pid, mib=20, percent=50)
    wait_until(lambda: not procfs.is_alive(reader))
    nvidia.fail("nvmlDeviceGetPowerUsage", None)
    wait_until(lambda: (totals := read_totals()) and totals.epoch != epoch)  # with nobody asking for a reading
    gpu = step.gpu(lambda gpu: gpu.memory_bytes == 20 * MIB)
    assert gpu.memory_peak_bytes == 90 * MIB and gpu.joules >= before.joules
    assert gaps(step.end()) == ["the driver or its reader did not answer"]


def test_no_second_reader_starts_while_one_cannot_be_killed(nvidia, new_step):
    """A stopped process stands for one that is stuck in the kernel: the alarm cannot end it."""
    nvidia.add()
    nvidia.use(0, (step := new_step(gpu_timeout=0.5)).pid, mib=9, percent=50)
    step.gpu()
    os.kill(reader := nvidia.attached()[-1], signal.SIGSTOP)
    try:
        readers = nvidia.pids("init")
        new_step()
        (gpu,) = step.until(gaps).gpus
        assert gpu.joules > 0 and gpu.watts is None
        assert nvidia.pids("init") == readers
    finally:
        os.kill(reader, signal.SIGCONT)


def test_the_last_stretch_is_read_whatever_the_period(nvidia, new_step):
    nvidia.add()
    step = new_step(gpu_period=3600)
    assert step.end().gpus == [] and not gaps(step.final)
    with Gather(history=False, gpu_period=3600) as gather:
        task = gather.popen(nvidia.using(0, "cat", mib=3, percent=100), stdin=subprocess.PIPE)
        before = wait_until(lambda: [gpu for gpu in gather.record().gpus or () if gpu.busy_s])[0]
        task.communicate()
    assert gather.record().gpus[0].busy_s >= before.busy_s
    assert gather.record().gpus[0].memory_bytes == 0 and not gaps(gather.record())


def test_a_reattached_step_adds_to_its_earlier_figures(nvidia):
    nvidia.add()
    gather = Gather("job", "0", gpu_period=0.03)
    task = gather.popen(nvidia.using(0, "cat", mib=80, percent=50), stdin=subprocess.PIPE)
    before = wait_until(lambda: [gpu for gpu in gather.record().gpus or () if (gpu.joules or 0) > 20])[0]
    gather.detach()
    nvidia.use(0, task.pid, mib=30, percent=50)
    with Gather.reattach("job", "0") as gather:
        assert gather.record().gpus[0].joules >= before.joules
        record = wait_until(lambda: (now := gather.record()).gpus[0].memory_bytes == 30 * MIB and now)
        task.communicate()
    assert record.gpus[0].busy_s >= before.busy_s
    assert record.gpus[0].memory_peak_bytes == record.tasks[0].gpus[0].memory_peak_bytes == 80 * MIB
