import shutil

import pytest
from pytest import approx

from tests.support.gpus import FakeAmd
from tests.support.workloads import MIB

pytestmark = [pytest.mark.kernel, pytest.mark.host]


@pytest.fixture
def amd(tmp_path, monkeypatch):
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    return FakeAmd(tmp_path)


def test_occupancy_shares_out_the_busy_time_and_the_power(amd, new_step):
    gpu, unused = amd.add(watts=400, bus=9), amd.add(bus=2)
    amd.put(gpu, gpu_busy_percent=80)
    one, two = new_step(gpu="amd"), new_step(gpu="amd")
    amd.use(gpu, one.pid, mib=64, occupancy=30)
    amd.use(gpu, two.pid, mib=32, occupancy=10)
    amd.use(unused, one.pid, mib=0, occupancy=0)
    two.gpu(lambda gpu: (gpu.busy_percent, gpu.watts) == (20, 100))
    first = one.gpu(lambda gpu: (gpu.busy_percent, gpu.watts) == (60, 300))
    last = one.gpu(lambda gpu: gpu.joules > first.joules + 30)
    assert (last.joules - first.joules) / (last.busy_s - first.busy_s) == approx(300 / 0.6, rel=1e-3)
    (gpu,) = one.end().gpus
    assert (gpu.uuid, gpu.name, gpu.index, gpu.minor) == ("GPU-00000000000000a0", "Fake Instinct", 1, 128)
    assert (gpu.memory_peak_bytes, gpu.memory_total_bytes, gpu.celsius) == (64 * MIB, 16 << 30, 55)


def test_no_occupancy_bad_files_and_a_gpu_that_goes(amd, new_step, tmp_path):
    gpu = amd.add()
    amd.put(gpu, gpu_busy_percent=30, **{"hwmon/hwmon3/power1_average": "-x"})
    one, two = new_step(gpu="amd"), new_step(gpu="amd")
    amd.use(gpu, one.pid, mib=1)
    assert one.gpu(lambda gpu: gpu.busy_s).joules is None
    amd.use(gpu, two.pid, mib=2)
    assert two.gpu(lambda gpu: gpu.memory_bytes).busy_s is None
    shutil.rmtree(tmp_path / "class/drm")
    two.until(lambda record: any("GPU 0: the GPU is lost" in note for note in record.quality.notes))
    assert two.end().gpus[0].memory_peak_bytes == 2 * MIB
