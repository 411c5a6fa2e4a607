import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.core.meter import Subject
from jobacct.collector.energy import EnergyMeter
from jobacct.collector.energy.check import check_sources
from jobacct.collector.energy.ipmi import Ipmi
from jobacct.collector.energy.sensor_names import classify_all, node_meters
from jobacct.collector.energy.step import StepMeter
from tests.support.sensors import PASSWORD, DcmiBmc, Powercap, SimulatedBmc, climb, has_failed, helpers, put
from tests.support.steps import wait_until

VM = Path(__file__).parents[2] / "scripts/vm"


def ipmi_check(flags):
    return next(check for check in check_sources(load_settings(flags)) if check.name == "ipmi")


def test_a_known_curve_integrates_over_lan(bmc, patient):
    settings = load_settings(bmc.settings | {"freq": "energy=0.05"})
    step = StepMeter(settings)
    with EnergyMeter(settings) as node:
        wait_until(lambda: node.read().watts)
        assert PASSWORD not in str([(reader.cmdline(), reader.environ()) for reader in helpers()])
        energy, least, most = climb(node, step, bmc.set)
        step.stop()
    assert least <= energy.node_joules <= most
    assert (energy.source, energy.coverage, step.notes) == ("ipmi:Sys Power", 1, [])


def test_a_bmc_that_dies_and_comes_back_leaves_a_gap(bmc, state_dir, patient):
    with EnergyMeter(load_settings(bmc.settings), interval=0.1) as node:
        wait_until(lambda: node.read().watts)
        bmc.stop()
        wait_until(lambda: node.read().problem)
        assert node.read().watts is None
        bmc.start()
        wait_until(lambda: node.read().watts)
        assert PASSWORD not in next(state_dir.glob("*/energy/*.json")).read_text()
    assert 0 < node.read().coverage < 1
    assert node.read().slurm.average_watts == 300


def test_a_bmc_that_freezes_leaves_a_gap(bmc):
    step = StepMeter(load_settings(bmc.settings | {"freq": "energy=0.1", "energy_timeout": 0.5}))
    step.start(Subject("step"))
    wait_until(lambda: step.read().node_watts)
    bmc.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: step.read().node_watts is None and has_failed(" ".join(step.notes)))
    step.stop()
    assert step.read().node_joules > 0
    assert step.read().coverage < 1
    assert step.notes[0].startswith("energy: the meter covered")


def test_sensors_by_name_and_id_add_up_over_ipmi_1_5(bmc, tmp_path):
    put(tmp_path / "password", PASSWORD)
    flags = {"ipmi_password": None, "ipmi_password_file": tmp_path / "password", "ipmi_interface": "lan"}
    check = ipmi_check(bmc.settings | flags | {"ipmi_sensors": ["ps1 output", 3]})
    assert (check.usable, check.detail) == (True, "PS1 Output+Sys Power: 350 W, of unknown scope")


def test_a_wrong_sensor_or_password_is_explained(bmc):
    check = ipmi_check(bmc.settings | {"ipmi_sensors": "Inlet"})
    assert check.detail == "the BMC has no watt sensor 'Inlet'"
    assert "'Sys Power' (3)" in check.fix
    check = ipmi_check(bmc.settings | {"ipmi_password": "wrong-one"})
    assert not check.usable
    assert "wrong-one" not in str(check)


def test_dcmi_answers_that_are_not_measurements_become_gaps(patient):
    with DcmiBmc([0, 65535, "error", "inactive", 300] * 4 + [0] * 10_000) as bmc:
        with EnergyMeter(load_settings(bmc.settings), interval=0.05) as node:
            wait_until(lambda: len(bmc.answers) > 21)
        wait_until(lambda: bmc.logouts)
    reading = node.read()
    assert (reading.source, reading.slurm.average_watts, bmc.logins) == ("ipmi:dcmi", 300, 1)
    assert 0 < reading.coverage < 0.4


def test_a_bmc_that_only_says_zero_gives_null():
    with DcmiBmc([0]) as bmc, EnergyMeter(load_settings(bmc.settings), interval=0.05) as node:
        wait_until(lambda: len(bmc.answers) > 4)
    assert (node.read().joules, node.read().coverage) == (None, 0)
    assert node.read().problem == "the sensor gave 0 W, which is not a measurement"


def test_true_watts_count_although_the_bmc_never_sets_dcmis_active_bit():
    with DcmiBmc(["inactive"]) as bmc:
        for sensors in "dcmi", None:
            with closing(Ipmi(load_settings(bmc.settings | {"ipmi_sensors": sensors}))) as source:
                assert source.read() == (300, None, "dcmi", "node")


@pytest.mark.parametrize(
    ("names", "best"),
    [
        ("PS1 Input Power|PS1 Output Power|PS2 Input Power|PS2 Output Power", "PS1 Input Power|PS2 Input Power"),
        ("PSU1_POUT|PSU1_PIN|PSU2_POUT|PSU2_PIN", "PSU1_PIN|PSU2_PIN"),
        ("PS 1 Output|Power Supply 1|PS 2 Output|Power Supply 2", "Power Supply 1|Power Supply 2"),
        ("PS1 Consumption|PS2 Consumption", "PS1 Consumption|PS2 Consumption"),
        ("PSU A PwrIn|PSU A PwrOut|PSU B PwrIn", "PSU A PwrIn|PSU B PwrIn"),
        ("PSU1 DC Out Pwr|PSU2 DC Out Pwr|CPU1 Power", "PSU1 DC Out Pwr|PSU2 DC Out Pwr"),
        ("PS1 Input|PS2 Input|Pwr Consumption", "Pwr Consumption"),
        ("CPU Total Power|SYS_FAN_PWR|Total GPU Power|Sys Power Limit|Total_Power", "Total_Power"),
        ("Total Power Out|Total Power In", "Total Power In"),
        ("CPU Power|Power Meter", "Power Meter"),
        ("CPU Power|Memory Power|PSU1 Max Power", ""),
        ("Total HBM Power|FPGA Total Power|Node 2 Power", ""),
        ("Sys Power|Sys Power", ""),
        ("GB_Total_Power|Total_Power", "Total_Power"),
        ("PSU Power|PSU Power", "PSU Power|PSU Power"),
        ("PSU Out|PSU In|PSU Out|PSU In", "PSU In|PSU In"),
        ("PSU Power|PS1 Input|PS2 Input", "PS1 Input|PS2 Input"),
        ("PSU1 Power|PSU2 Power|Total PSU Power", "Total PSU Power"),
        ("PSU_Power_1|PSU_Power_2|PSU_Fan_Power_3", "PSU_Power_1|PSU_Power_2"),
        ("PSU_POUT_1|PSU_PIN_1|PSU_POUT_2|PSU_PIN_2", "PSU_PIN_1|PSU_PIN_2"),
    ],
)
def test_the_node_is_a_total_or_else_one_sensor_of_each_supply(names, best):
    names = names.split("|")
    meters = node_meters(classify_all(names))
    assert "|".join(names[index] for index in (meters or [[]])[0]) == best


_SUPPLIES = {"PS1 Output": 180, "PS1 Input": 200, "PS2 Output": 90, "PS2 Input": 100}


@pytest.mark.parametrize(
    ("sensors", "listed", "watts", "scope"),
    [
        (_SUPPLIES, None, 300, "node"),
        (_SUPPLIES | {"PS3 Input": None, "Sys Power": None}, None, 300, "node"),
        (_SUPPLIES, ["PS1 Input", "PS2 Input"], 300, "node"),
        (_SUPPLIES, ["PS1 Input"], 200, "supply"),
        ({"PSU_PIN_1": 200, "PSU_PIN_2": 100}, None, 300, "node"),
        ({"FPGA Total Power": 40}, None, 40, None),
        ({"CPU Power": 120, "Mem Power": 30}, None, 120, "cpu"),
        ({"CPU Power": 120, "Mem Power": 30}, ["Mem Power", "CPU Power"], 150, "cpu+dram"),
    ],
)
def test_supplies_add_up_and_a_part_is_not_called_the_node(tmp_path, sensors, listed, watts, scope):
    bmc = SimulatedBmc(tmp_path, sensors=sensors)
    try:
        settings = load_settings(bmc.settings | {"ipmi_sensors": listed})
        with closing(Ipmi(settings)) as probe:  # the simulator reads its files a moment after it starts
            wait_until(lambda: probe.read().watts)
        with closing(Ipmi(settings)) as first, closing(Ipmi(settings, first.memo)) as next_reader:
            assert first.read() == next_reader.read()
            assert (first.read().watts, first.read().scope) == (watts, scope)
    finally:
        bmc.stop()


@pytest.mark.parametrize(
    ("answer", "source", "scope"), [(300, "ipmi:dcmi", "node"), (0, "rapl:package+dram", "cpu+dram")]
)
def test_auto_takes_the_bmc_before_rapl_unless_it_gives_no_reading(sysfs, patient, answer, source, scope):
    tree = Powercap(sysfs)
    with DcmiBmc([answer]) as bmc:
        with EnergyMeter(load_settings(bmc.settings | {"energy": "auto"}), interval=0.05) as node:
            tree.use(10**5)
            wait_until(lambda: len(bmc.answers) > 3)
        wait_until(lambda: bmc.logouts)
    assert (node.read().source, node.read().scope) == (source, scope)


_IN_GUEST = """
import json
from unittest import mock
from jobacct.collector.config import load_settings
from jobacct.collector.energy import EnergyMeter, attribution
from jobacct.collector.energy.step import StepMeter
from tests.support.sensors import climb
from tests.support.steps import wait_until
settings = load_settings({"freq": "energy=0.05"})
step = StepMeter(settings)
with EnergyMeter(settings) as node:
    wait_until(lambda: node.read().watts)
    with mock.patch.multiple(attribution, _BRIDGE_S=100, _HOLD_S=100):
        energy, least, most = climb(node, step, lambda watts: print(watts, flush=True))
    print("stop", flush=True)
    broken = wait_until(lambda: (now := step.read()).node_watts is None and now.coverage < 1 and now)
    step.stop()
print(json.dumps([energy.to_dict(), least, most, broken.to_dict()]))
"""


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_known_curve_integrates_in_band_and_a_stopped_bmc_is_a_gap(bmc):
    command = [sys.executable, VM, "--bmc", str(bmc.guest_port), "--timeout", "300", "--"]
    command += ["env", f"PYTHONPATH={VM.parents[1]}", sys.executable, "-c", _IN_GUEST]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as guest:
        for watts in iter(guest.stdout.readline, "stop\n"):
            bmc.set(int(watts))
        bmc.process.send_signal(signal.SIGSTOP)
        whole, least, most, broken = json.loads(guest.stdout.readline())
    assert guest.returncode == 0
    assert least <= whole["node_joules"] <= most
    assert (whole["source"], whole["coverage"]) == ("ipmi:Sys Power", 1)
    assert broken["coverage"] < 1
    assert broken["node_joules"] >= whole["node_joules"]
