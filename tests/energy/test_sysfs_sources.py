import os
import subprocess
import sys
import time

import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.meter import Subject
from jobacct.collector.core.record import Energy
from jobacct.collector.core.slurm.energy import pack_energy, unpack_energy
from jobacct.collector.energy import EnergyMeter, Reading
from jobacct.collector.energy.check import check_sources
from jobacct.collector.energy.step import StepMeter
from tests.support.sensors import Powercap, acpi_meters, put
from tests.support.steps import wait_until

pytestmark = pytest.mark.usefixtures("patient")


def meter(interval=None, **flags):
    return EnergyMeter(load_settings(flags), interval=interval)


@pytest.mark.parametrize("interval", [0, 3600])
def test_wrapping_counters_are_sampled_in_time_whatever_the_interval(sysfs, interval):
    tree = Powercap(sysfs, range_joules=100)
    with meter(interval) as node:
        for _ in range(10):  # package 0 wraps five times
            tree.use(130)
            wait_until(lambda: node.read().joules == pytest.approx(tree.joules, abs=1e-6))
    assert (node.read().joules, node.read().coverage) == (pytest.approx(1300, abs=1e-6), 1)


def test_a_wrap_without_a_range_is_a_flagged_gap(sysfs):
    tree = Powercap(sysfs, range_joules=100, range_files=False)
    with meter(3600) as node:
        for joules in 100, 150, 10:
            tree.use(joules)
            node.update()
    assert node.read().joules == pytest.approx(110)
    assert node.read().coverage < 1
    assert "intel-rapl:0 went back" in node.read().problem


@pytest.mark.parametrize(
    ("zones", "source", "scope", "joules"),
    [("packages", "package+dram", "cpu+dram", 80), ("psys", "psys", "platform", 100)],
)
def test_overlapping_zones_count_once_and_the_choice_is_stated(sysfs, zones, source, scope, joules):
    tree = Powercap(sysfs)
    with meter(rapl_zones=zones) as node:
        tree.use(80)
    assert (node.read().source, node.read().joules) == (f"rapl:{source}", pytest.approx(joules))
    assert node.read().scope == scope


def test_what_is_drawn_after_a_step_s_end_is_not_its_own(sysfs):
    tree, step = Powercap(sysfs), StepMeter(load_settings({}))
    step.start(Subject("step"))
    tree.use(20)
    step.mark_end()
    tree.use(500)
    step.stop()
    assert (step.read(0).node_joules, step.read(0).coverage) == (20, 1)


def test_a_counter_that_stands_still_is_unknown_and_not_zero(sysfs):
    Powercap(sysfs)
    step = StepMeter(load_settings({}))
    step.start(Subject("step"))
    step.stop()
    assert (step.read(1.0).node_joules, step.read(1.0).joules) == (None, None)
    assert step.notes == ["energy: the counter did not advance during the step"]


def test_a_counter_file_that_never_answers_is_a_gap(sysfs):
    tree = Powercap(sysfs)
    with meter() as node:
        tree.use(10)
        node.update()
        os.mkfifo(sysfs / "fifo")
        os.replace(sysfs / "fifo", sysfs / "class/powercap/intel-rapl:1/energy_uj")
    assert node.read().joules == pytest.approx(10)
    assert "does not hold a number" in node.read().problem


def test_cray_counter_and_its_reset(sysfs):
    counter = sysfs / "cray/pm_counters/energy"
    put(counter, "5000 J 1700000000 us")
    with meter() as node:
        for joules in 5400, 20, 120:
            put(counter, f"{joules} J 1700000001 us")
            node.update()
    assert (node.read().source, node.read().joules) == ("pm_counters", pytest.approx(500))
    assert node.read().coverage < 1


def test_the_acpi_meter_is_found_and_a_gpu_is_not_taken_for_the_node(sysfs):
    put(sysfs / "class/hwmon/hwmon0/name", "amdgpu")
    put(sysfs / "class/hwmon/hwmon0/power1_average", 30_000_000)
    assert meter().stop() == Reading()
    put(sysfs / "class/hwmon/hwmon1/device/name", "power_meter")
    put(sysfs / "class/hwmon/hwmon1/device/power1_average", 212_000_000)
    with meter(0.05) as node:
        assert wait_until(lambda: node.read().watts) == 212
        put(sysfs / "class/hwmon/hwmon1/device/power1_average", 0xFFFFFFFF * 1000)  # ACPI's "unknown"
        assert "not a measurement" in wait_until(lambda: node.read().problem)
    assert node.read().slurm.average_watts == 212


def test_named_hwmon_counters_add_up(sysfs):
    files = [sysfs / f"class/hwmon/hwmon{index}/energy1_input" for index in (0, 1)]
    for file in files:
        put(file.with_name("name"), "ina228")
        put(file, 1_000_000)
    with meter(0.05, hwmon_sensors="ina228/energy1_input") as node:
        wait_until(lambda: node.read().coverage)
        for file in files:
            put(file, 4_000_000)
        wait_until(lambda: node.read().joules == pytest.approx(6))
    assert node.read().source == "hwmon:ina228/energy1_input"


def grace(**watts):
    return {f"{kind} Power Socket {socket}": value for socket in (0, 1) for kind, value in watts.items()}


@pytest.mark.parametrize(
    ("meters", "listed", "watts", "scope"),
    [
        (grace(Grace=100, CPU=60, SysIO=6), None, 200, "cpu+dram"),
        (grace(SysIO=6, CPU=60, Grace=100), "power_meter/power1_average", 200, "cpu+dram"),
        (grace(CPU=60, Module=450, Grace=100, SysIO=6), None, 900, "cpu+dram+gpu"),
        (grace(CPU=60, SysIO=6), None, 132, "cpu"),
        (grace(Grace=100, CPU=60), "hwmon1/power1_average,hwmon3/power1_average", 120, "cpu"),
        (grace(Grace=100) | {"Total System": 340}, None, 340, "node"),
        ({"first": 120, "second": 130}, None, 120, None),
        ({"CPU Power": 60}, None, 60, "cpu"),
        ({"CPU Power": 60}, "power_meter/power1_average", 60, "cpu"),
        ({"FPGA Total Power": 60}, None, 60, None),
        ({"PSU1": 60}, None, 60, "supply"),
        ({"PSU1": 60, "PSU2": 70, "PSU3": 0}, None, 130, "supply"),
        ({"CPU Power": 60, "Total Power": 200}, None, 200, "node"),
        (grace(Module=0, Grace=100, CPU=60), None, 200, "cpu+dram"),
        (grace(Module=450, Grace=100) | {"Module Power Socket 1": 0}, None, 200, "cpu+dram"),
        (grace(Grace=100, CPU=60, SysIO=6) | {"Grace Power Socket 1": 0}, None, 132, "cpu"),
    ],
)
def test_overlapping_acpi_meters_count_once_and_say_what_they_cover(sysfs, meters, listed, watts, scope):
    acpi_meters(sysfs, meters)
    with meter(hwmon_sensors=listed) as node:
        assert wait_until(lambda: node.read().watts) == watts
    assert node.read().scope == scope


def test_a_socket_with_no_reading_is_a_gap_and_not_half_the_power(sysfs):
    acpi_meters(sysfs, grace(Grace=100) | {"Grace Power Socket 1": 0})
    step, _ = short_step()
    assert (step.read(0).node_joules, step.read(0).coverage) == (None, 0)
    assert "Grace Power Socket 1 gave 0.0 W" in step.notes[0]


def short_step(**flags):
    """Its meter, and a time that it cannot have lasted longer than."""
    step = StepMeter(load_settings(flags))
    before = time.monotonic()
    step.start(Subject("step"))
    step.stop()
    return step, time.monotonic() - before


def test_every_short_step_has_hwmons_energy(sysfs):
    acpi_meters(sysfs, {"": 200})
    for _ in range(20):
        step, most_s = short_step()
        assert 0 < step.read(0).node_joules <= 200 * most_s
        assert (step.read(0).coverage, step.read(0).scope, step.notes) == (1, "node", [])


def test_auto_takes_the_nodes_meter_before_rapl(sysfs):
    Powercap(sysfs)
    acpi_meters(sysfs, {"": 200})
    assert short_step()[0].read(0).source == "hwmon:power_meter/power1_average"
    assert {check.name: check.role for check in check_sources(load_settings({})) if check.usable} == {
        "hwmon": "chosen",
        "rapl": "standby",
    }


def test_rapl_stands_in_for_a_node_meter_that_gives_no_reading(sysfs):
    tree = Powercap(sysfs)
    acpi_meters(sysfs, {"": 0})
    step = StepMeter(load_settings({"energy_idle_watts": 180}))
    step.start(Subject("step"))
    tree.use(50)
    step.stop()
    energy = step.read(0)
    assert (energy.node_joules, energy.coverage, energy.scope, energy.model) == (50, 1, "cpu+dram", "cpu-time")
    assert step.notes == ["energy: rapl stands in for hwmon: the sensor gave 0.0 W, which is not a measurement"]


def test_slurms_record_is_kept_and_packs(sysfs):
    tree = Powercap(sysfs)
    with meter(3600) as first:
        tree.use(1000)
        with meter(3600) as second:
            tree.use(200)
            second.update()
            tree.use(50)
            record = second.update().slurm
    assert (record.base_consumed_joules, record.previous_consumed_joules, record.consumed_joules) == (1000, 200, 250)
    assert unpack_energy(pack_energy(record, "24.11"), "24.11") == record
    assert first.read().joules == pytest.approx(1250)


def test_no_sensor_gives_null_and_each_source_says_why(sysfs):
    settings = load_settings({"ipmi_device": sysfs / "ipmi0"})
    step = StepMeter(settings)
    step.start(Subject("step"))
    assert step.read(1.0) == Energy()
    step.stop()
    checks = {check.name: check for check in check_sources(settings)}
    assert set(checks) == {"pm_counters", "rapl", "hwmon", "ipmi"}
    assert all(not check.usable and str(sysfs) in check.detail and check.fix for check in checks.values())
    Powercap(sysfs)
    assert [check[:4] for check in check_sources(settings) if check.usable] == [
        ("rapl", True, "chosen", "package+dram, for cpu+dram only")
    ]


@pytest.mark.parametrize("source", ["rapl", "hwmon", "pm_counters", "ipmi"])
def test_a_forced_source_that_is_missing_is_an_error(sysfs, source):
    with pytest.raises(UnavailableError, match=f"energy source {source}: there is no"):
        StepMeter(load_settings({"energy": source, "ipmi_device": sysfs / "ipmi0"}))


def test_an_unknown_source_is_an_error():
    with pytest.raises(InputError, match=r"--energy: 'rpal' is not a source; .*rapl"):
        StepMeter(load_settings({"energy": "rpal"}))


def test_a_launch_with_no_sensor_and_no_file_imports_little(monkeypatch):
    monkeypatch.delenv("JOBACCT_CONFIG")
    code = """import sys
from jobacct.collector import config
from jobacct.collector.core.meter import Subject
from jobacct.collector.energy.step import StepMeter
config.load.SYSTEM_FILE = "/nonexistent"
step = StepMeter(config.load_settings({})); step.start(Subject("step")); step.read(0); step.stop()
print(*(name for name in sys.modules if "energy." in name or "toml" in name))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "jobacct.collector.energy.step\n"
