"""GPU joules from the stand-in for NVIDIA's library to the record."""

import contextlib
import subprocess

import pytest

from jobacct.collector import Gather
from jobacct.collector.config import load_settings
from jobacct.collector.energy import EnergyMeter
from jobacct.collector.energy.check import check_sources
from tests.support.gpus import nvidia  # noqa: F401
from tests.support.sensors import Powercap, acpi_meters
from tests.support.steps import wait_until

pytestmark = pytest.mark.usefixtures("patient")


@contextlib.contextmanager
def step():
    with Gather(freq="energy=0.05", history=False, tracker="proc") as gather:
        with gather.popen(["cat"], task_id=0, stdin=subprocess.PIPE) as task:
            yield gather, task.pid
        gather.remove_task(task.pid, returncode=task.returncode)


@pytest.mark.parametrize(
    ("sensor", "source", "scope"),
    [("acpi", "hwmon", "node"), ("rapl", "rapl", "cpu+dram+gpu"), ("none", "gpu", "gpu"), ("dead", "gpu", "gpu")],
)
def test_the_step_that_uses_a_gpu_pays_for_it_and_its_neighbour_does_not(sysfs, nvidia, sensor, source, scope):  # noqa: F811
    gpu, _ = nvidia.add(watts=300), nvidia.add(watts=50)
    if sensor in ("acpi", "dead"):
        acpi_meters(sysfs, {"": 400 * (sensor == "acpi")})
    tree = Powercap(sysfs) if sensor == "rapl" else None
    with EnergyMeter(load_settings({}), interval=0.05) as node:
        with step() as (neighbour, _), step() as (user, pid):
            wait_until(lambda: user.record().gpus is not None and user.record().energy.node_joules)
            nvidia.use(gpu, pid, mib=10, percent=90)
            if tree:
                tree.use(10)
            wait_until(lambda: any(gpu.joules > 100 for gpu in user.record().gpus))
            nvidia.release(gpu, pid)
            used_j = wait_until(lambda: not (used := user.record().gpus[0]).watts and used.joules)
            wait_until(lambda: node.read().steps_joules >= 0.99 * used_j)
            energy, beside = user.record().energy, neighbour.record().energy
        reading = node.read()
    assert (energy.source.partition(":")[0], energy.scope, beside.scope, reading.scope) == (source, scope, scope, scope)
    assert used_j - 0.001 <= energy.joules <= min(1.05 * used_j, energy.node_joules)
    assert beside.joules < 0.05 * used_j < used_j < beside.node_joules
    assert reading.steps_joules == pytest.approx(used_j, rel=0.05)
    assert reading.steps_joules + reading.other_joules + reading.idle_joules == pytest.approx(reading.joules)
    assert reading.idle_joules >= used_j / 7


def test_doctor_names_the_gpus_where_they_are_the_only_meter(nvidia):  # noqa: F811
    assert [check[:3] for check in check_sources(load_settings({})) if check.usable] == [("gpu", True, "chosen")]
    assert not any(check.usable for check in check_sources(load_settings({"gpu": "none"})))
