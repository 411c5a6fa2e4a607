"""GPU joules from the stand-in for NVIDIA's library to the record."""

import contextlib
import subprocess

import pytest

from jobacct.collector import Gather
from jobacct.collector.config import load_settings
from jobacct.collector.energy import EnergyMeter
from jobacct.collector.energy.check import check_sources
from tests.support.gpus import LOST, nvidia  # noqa: F401
from tests.support.sensors import Powercap, acpi_meters
from tests.support.steps import wait_until

pytestmark = pytest.mark.usefixtures("patient")


@contextlib.contextmanager
def step(period=0.05):
    with Gather(freq=f"energy={period}", history=False, tracker="proc") as gather:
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


def test_steps_that_end_between_two_samples_are_in_the_nodes_split(sysfs, nvidia):  # noqa: F811
    gpu, records = nvidia.add(watts=300), []
    acpi_meters(sysfs, {"": 5000})
    with EnergyMeter(load_settings({"energy": "hwmon"}), interval=3600) as node:
        wait_until(lambda: node.read().watts)
        for _ in range(2):
            with step(3600) as (user, pid):
                nvidia.use(gpu, pid, mib=10, percent=90)
                wait_until(lambda: any(gpu.joules for gpu in user.record().gpus or ()))
            records.append(user.record())
    reading = node.read()
    gpus_j, billed_j = sum(it.gpus[0].joules for it in records), sum(it.energy.joules for it in records)
    assert gpus_j - 0.01 <= reading.steps_joules <= 1.1 * billed_j  # with no cgroup, a step's CPU time is other work
    assert reading.steps_joules + reading.other_joules + reading.idle_joules == pytest.approx(reading.joules)


def test_a_step_whose_gpu_is_lost_has_unknown_energy_and_its_neighbour_has_its_own(nvidia):  # noqa: F811
    lost, working = nvidia.add(), nvidia.add()
    nvidia.fail("any", LOST, lost)
    with step() as (unlucky, pid), step() as (lucky, other_pid):
        nvidia.use(lost, pid, mib=10, percent=90)
        nvidia.use(working, other_pid, mib=10, percent=90)
        wait_until(lambda: lucky.record().energy.joules)
    record = unlucky.record()
    assert record.energy.joules is None
    assert record.energy.coverage < 1
    assert any(note.startswith("energy:") and "1 of the GPUs could not" in note for note in record.quality.notes)
    assert lucky.record().energy.joules == pytest.approx(lucky.record().gpus[-1].joules, abs=0.01)


@pytest.mark.parametrize("node_meter", [False, True])
def test_a_step_that_ends_while_the_driver_hangs_says_what_is_missing(sysfs, nvidia, node_meter):  # noqa: F811
    gpu = nvidia.add()
    acpi_meters(sysfs, {"": 400} if node_meter else {})
    with step() as (user, pid):
        nvidia.use(gpu, pid, mib=10, percent=90)
        wait_until(lambda: any(gpu.joules for gpu in user.record().gpus or ()))
        nvidia.fail("any", "hang", gpu)
        wait_until(lambda: nvidia.pids("hang"))
    nvidia.fail("any", None, gpu)
    record = user.record()
    assert (record.energy.coverage == 1) == node_meter
    assert any(note.startswith("energy:") and "no reading of the GPUs came" in note for note in record.quality.notes)


def test_doctor_names_the_gpus_where_they_are_the_only_meter(nvidia):  # noqa: F811
    assert [check[:3] for check in check_sources(load_settings({})) if check.usable] == [("gpu", True, "chosen")]
    assert not any(check.usable for check in check_sources(load_settings({"gpu": "none"})))
