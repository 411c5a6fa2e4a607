"""Energy through the real command."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from jobacct.collector import Gather, slurm
from jobacct.collector.config import load_settings
from jobacct.collector.energy import EnergyMeter
from tests.support.sensors import PASSWORD, Powercap, has_failed
from tests.support.steps import wait_until
from tests.support.unprivileged import as_nobody, state_of_nobody

pytestmark = [pytest.mark.kernel, pytest.mark.host, pytest.mark.usefixtures("patient")]

JOBACCT = [sys.executable, "-m", "jobacct.collector"]
# Says when it is ready, waits for a line, uses so many seconds of CPU, says so, and waits for the end of its input.
BURN = """import sys, time
print(flush=True); sys.stdin.readline()
end = time.process_time() + float(sys.argv[1])
while time.process_time() < end: pass
print(flush=True); sys.stdin.read()"""


class Step:
    def __init__(self, path, *flags, cpu_s=0):
        self._path = path
        command = [*JOBACCT, "run", "-q", "--json", path, *flags, "--", sys.executable, "-S", "-c", BURN, str(cpu_s)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        assert self.process.stdout.readline() == b"\n"

    def go(self):
        self.process.stdin.write(b"\n")

    def finish(self):
        self.process.communicate()
        assert self.process.returncode == 0
        return json.loads(self._path.read_text())


def test_wraps_add_up_exactly_when_only_the_end_is_sampled(sysfs, tmp_path):
    tree = Powercap(sysfs, range_joules=100)
    step = Step(tmp_path / "r.json", "--freq", "0")
    with EnergyMeter(load_settings({})) as witness:
        for _ in range(8):
            tree.use(130)
            wait_until(lambda: witness.read().joules == pytest.approx(tree.joules))
    tree.use(5)
    energy = step.finish()["energy"]
    assert (energy["node_joules"], energy["coverage"], energy["source"]) == (1045, 1, "rapl:package+dram")


def test_two_steps_at_once_share_three_to_one_and_add_up(sysfs, tmp_path):
    """All the work and all the energy fall in one interval, so the price does not depend on when each step ran."""
    tree = Powercap(sysfs, range_joules=10**7)
    with EnergyMeter(load_settings({}), interval=3600) as node:
        steps = [Step(tmp_path / f"{cpu_s}.json", "--freq", "energy=3600", cpu_s=cpu_s) for cpu_s in (1.2, 0.4)]
        node.update()
        for step in steps:
            step.go()
        for step in steps:
            step.process.stdout.readline()
        tree.use(800)
        node.update()
        big, small = (step.finish() for step in steps)
    reading = node.read()
    assert big["energy"]["joules"] / small["energy"]["joules"] == pytest.approx(3, rel=0.1)
    assert big["energy"]["joules"] + small["energy"]["joules"] == pytest.approx(reading.steps_joules, rel=0.001)
    assert reading.steps_joules + reading.other_joules + reading.idle_joules == pytest.approx(reading.joules)
    assert big["energy"]["node_joules"] == small["energy"]["node_joules"] == round(reading.joules, 6) == 800


def test_a_step_is_metered_to_its_end_after_the_sampling_collector_is_killed(sysfs, tmp_path):
    tree = Powercap(sysfs)
    first, second = Step(tmp_path / "1.json"), Step(tmp_path / "2.json")
    tree.use(100)
    first.process.kill()
    first.process.communicate()
    tree.use(23)
    assert second.finish()["energy"]["node_joules"] == 123
    Step(tmp_path / "3.json").finish()  # clears away what the first one left


def test_a_bmc_that_stops_gives_a_gap_and_an_otherwise_whole_record(bmc, tmp_path):
    config = tmp_path / "bmc.toml"
    settings = bmc.settings | {"energy_timeout": 1}
    config.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    step = Step(tmp_path / "r.json", "--config", config, "--freq", "energy=0.1", cpu_s=0.2)
    with EnergyMeter(load_settings({"config": config})) as witness:
        wait_until(lambda: witness.read().joules)
        bmc.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: has_failed(witness.read().problem))
        record = step.finish()
    assert (record["state"], record["cpu"]["total_s"] >= 0.2) == ("COMPLETED", True)
    assert 0 < record["energy"]["coverage"] < 1
    assert record["energy"]["node_joules"] > 0
    assert any(note.startswith("energy: the meter covered") for note in record["quality"]["notes"])
    assert PASSWORD not in json.dumps(record)


def test_no_sensor_is_null_and_a_forced_one_stops_the_launch(tmp_path):
    assert set(Step(tmp_path / "r.json").finish()["energy"].values()) == {None}
    forced = subprocess.run([*JOBACCT, "run", "--energy", "rapl", "--", "echo", "ran"], capture_output=True, text=True)
    assert (forced.returncode, forced.stdout) == (125, "")
    assert "there is no RAPL zone" in forced.stderr


def test_a_sites_file_that_names_roots_source_does_not_stop_a_user():
    folder = state_of_nobody()
    Powercap(folder)
    for counter in folder.rglob("energy_uj"):
        counter.chmod(0o400)
    (folder / "site.toml").write_text('energy = "rapl"')
    command = [*as_nobody(), "run", "-q", "--config", folder / "site.toml", "--json", "-"]
    options = {"env": os.environ | {"JOBACCT_SYSFS": str(folder)}, "capture_output": True, "text": True}
    assert json.loads(subprocess.run([*command, "--", "true"], **options).stdout)["energy"]["node_joules"] is None
    forced = subprocess.run([*command, "--energy", "rapl", "--", "true"], **options)
    assert (forced.returncode, "Permission denied; run jobacct as root" in forced.stderr) == (125, True)


def test_one_task_of_a_gather_carries_the_nodes_energy_and_the_reader_is_no_child(sysfs):
    tree = Powercap(sysfs, range_joules=10**7)
    with Gather() as gather:
        tasks = [gather.popen(["cat"], task_id=rank, stdin=subprocess.PIPE) for rank in (0, 1)]
        wait_until(lambda: gather.record().energy.source)
        assert {child.pid for child in psutil.Process().children()} == {task.pid for task in tasks}
        tree.use(500)
        wait_until(lambda: gather.record().energy.node_joules)
        for task in tasks:
            task.communicate()
        records = [slurm.from_usage(gather.remove_task(task.pid)) for task in tasks]
    total = dict(
        pair.split("=") for pair in slurm.stats_strings(slurm.aggregate(records), 2)["tres_usage_in_tot"].split(",")
    )
    assert total["3"] == "500"
