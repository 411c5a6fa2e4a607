"""One sampler for many meters, whatever happens to the process that samples, or to the sensor."""

import fcntl
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.core.meter import Subject
from jobacct.collector.energy import EnergyMeter, shared
from jobacct.collector.energy.shared import SharedAttribution
from jobacct.collector.energy.step import StepMeter
from tests.support.sensors import Powercap, helpers, put
from tests.support.steps import wait_until


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def other_collector(source, lease_s=None):
    code = f"""import sys
from jobacct.collector.config import load_settings
from jobacct.collector.energy import EnergyMeter
from jobacct.collector.energy import sampler
sampler._SLOW_LEASE_S = {lease_s} or sampler._SLOW_LEASE_S
EnergyMeter(load_settings({{"energy": "{source}"}}), interval=0.1).start()
print(flush=True)
sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_128_meters_are_one_client(pdu, state_dir, patient):
    settings = load_settings({"energy": "pdu"})
    with ExitStack() as stack:
        meters = [stack.enter_context(EnergyMeter(settings, interval=0.1)) for _ in range(128)]
        wait_until(lambda: all(meter.read().watts == 250 for meter in meters))
        assert len(helpers()) == len({query[0] for query in pdu.queries()}) == 1
    assert meters[0].read().source == "pdu:outlet 7"
    assert not list(state_dir.glob("*/energy/*.json"))


def test_sampling_passes_on_when_the_sampler_is_killed(pdu, patient):
    with other_collector("pdu", lease_s=3600) as first:
        [first_reader] = wait_until(pdu.queries)[0]
        with EnergyMeter(load_settings({"energy": "pdu"}), interval=0.1) as node:
            before = wait_until(lambda: node.read().joules)
            assert [reader.pid for reader in helpers()] == [int(first_reader)]
            first.kill()
            wait_until(lambda: gone(first_reader))
            pdu.set(100)
            wait_until(lambda: node.read().watts == 100)
    assert node.read().joules > before


def test_sampling_passes_on_when_the_sampler_is_stopped(pdu):
    with other_collector("pdu") as first:
        wait_until(pdu.queries)
        with EnergyMeter(load_settings({"energy": "pdu"}), interval=0.1) as node:

            def stopped_without_the_mutex():
                first.send_signal(signal.SIGSTOP)
                wait_until(
                    lambda: all(
                        psutil.Process(thread.id).status() == psutil.STATUS_STOPPED
                        for thread in psutil.Process(first.pid).threads()
                    )
                )
                with open(f"/proc/{first.pid}/fdinfo/3") as locks:
                    if " 0 0\n" not in locks.read():
                        return True
                first.send_signal(signal.SIGCONT)

            wait_until(stopped_without_the_mutex)
            pdu.set(100)
            wait_until(lambda: node.read().watts == 100)
            first.send_signal(signal.SIGCONT)
            wait_until(lambda: len(helpers()) == 1)


def test_no_joule_is_lost_when_the_sampler_of_a_counter_is_killed(sysfs, patient):
    tree = Powercap(sysfs, range_joules=100)
    with other_collector("rapl") as first, EnergyMeter(load_settings({})) as node:
        for turn in range(6):
            if turn == 2:
                first.kill()
            tree.use(130)
            wait_until(lambda: node.read().joules == pytest.approx(tree.joules))
    assert node.read().coverage == 1


def test_a_hung_sensor_is_killed_with_its_child_and_tried_again(pdu, patient):
    with EnergyMeter(load_settings({"energy": "pdu", "energy_timeout": 1}), interval=0.05) as node:
        wait_until(lambda: node.read().watts)
        pdu.set("hang 100")
        hung = wait_until(lambda: [query for query in pdu.queries() if len(query) > 1])[0]
        wait_until(lambda: len(helpers()) > 1 or node.read().watts == 100)
        assert gone(hung[0])
        wait_until(lambda: gone(hung[1]))
    assert node.read().coverage < 1
    assert node.read().problem == "the sensor gave no answer in 1 s"


def test_a_sensor_that_never_starts_is_given_up_on(pdu):
    pdu.set("hang")
    with EnergyMeter(load_settings({"energy": "pdu", "energy_start_timeout": 0.3})) as node:
        assert wait_until(lambda: node.read().problem) == "the sensor gave no answer in 0.3 s"


def test_a_step_does_not_wait_for_a_hung_sensor(pdu):
    pdu.set("hang")
    step = StepMeter(load_settings({"energy": "pdu", "energy_start_timeout": 3600}))
    step.start(Subject("step"))
    [hung] = wait_until(pdu.queries)
    assert step.read(1.0).node_joules is None
    assert not any(map(gone, hung))
    step.stop()
    assert (step.read(1.0).joules, step.read(1.0).coverage) == (None, 0)
    assert step.notes[0].endswith("had not yet given its first reading")
    wait_until(lambda: all(map(gone, hung)))
    assert pdu.queries() == [hung]


def test_a_hung_reader_does_not_outlive_a_killed_collector(pdu):
    pdu.set("hang")
    with other_collector("pdu"):
        [hung] = wait_until(pdu.queries)
    wait_until(lambda: all(map(gone, hung)))


def test_a_lost_file_keeps_what_was_counted(sysfs, state_dir):
    tree = Powercap(sysfs)
    with EnergyMeter(load_settings({}), interval=3600) as node:
        tree.use(40)
        node.update()

        def lost():
            put(next(state_dir.glob("*/energy/*.json")), "{torn")
            return node.update().problem

        assert wait_until(lost) == "the node's energy file was lost"
        tree.use(2)
    assert node.read().joules == pytest.approx(42)


def test_a_stuck_holder_of_the_lock_makes_a_late_start_and_a_gap(sysfs, state_dir):
    tree, settings = Powercap(sysfs), load_settings({})
    step = StepMeter(settings)
    with EnergyMeter(settings), next(state_dir.glob("*/energy/*.lock")).open("r+") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX, 1)
        step.start(Subject("step"))
        assert step.notes == ["energy: another collector holds the lock on the node's energy file"]
        tree.use(1000)
        fcntl.lockf(lock, fcntl.LOCK_UN, 1)
        wait_until(lambda: step.read().source)
        tree.use(7)
        step.stop()
    assert step.read().node_joules == pytest.approx(7)
    assert step.read().coverage < 1


def test_a_stall_of_the_whole_machine_is_not_taken_for_a_stuck_holder(state_dir, monkeypatch):
    ours, turns = SharedAttribution("rapl", ""), []
    with next(state_dir.glob("*/energy/*.lock")).open("r+") as lock:

        def stall(_):
            turns.append(60)
            if len(turns) == 2:
                fcntl.lockf(lock, fcntl.LOCK_UN, 1)

        monkeypatch.setattr(shared, "time", SimpleNamespace(monotonic=lambda: sum(turns), sleep=stall))
        fcntl.lockf(lock, fcntl.LOCK_EX, 1)
        with closing(ours), ours.mutex():
            assert len(turns) == 2


def test_an_unusable_state_folder_is_a_note_and_not_an_error(sysfs, state_dir):
    Powercap(sysfs)
    shutil.rmtree(state_dir)
    state_dir.touch()
    step = StepMeter(load_settings({}))
    step.start(Subject("step"))
    step.stop()
    assert step.read(1.0).joules is None
    assert "cannot create" in step.notes[0]


@pytest.mark.parametrize("by_cgroup", [True, False])
def test_two_steps_share_by_cpu_time(sysfs, tmp_path, by_cgroup, patient):
    tree, settings = Powercap(sysfs), load_settings({"freq": "energy=3600"})
    steps = {3: StepMeter(settings), 1: StepMeter(settings)}
    with EnergyMeter(settings) as node:
        before = time.monotonic()
        for weight, step in steps.items():
            put(tmp_path / f"{weight}/cpu.stat", "usage_usec 500")
            step.start(Subject(str(weight), str(tmp_path / str(weight)) if by_cgroup else None))
        started = time.monotonic()
        with tree.drawing(200):
            wait_until(lambda: tree.joules > 100)
        for weight in steps:
            put(tmp_path / f"{weight}/cpu.stat", f"usage_usec {500 + weight * 1000}")
        both_s = time.monotonic() - started
        for step in steps.values():
            step.stop()
        either_s = time.monotonic() - before
    three, one = (step.read(weight / 1000) for weight, step in steps.items())
    assert three.node_joules == one.node_joules == pytest.approx(tree.joules)
    # Without a cgroup, each is billed at the mean price over its own time.
    skew = 1.001 * (1 if by_cgroup else either_s / both_s)
    assert 3 / skew <= three.joules / one.joules <= 3 * skew
    assert node.read().steps_joules == pytest.approx((three.joules + one.joules) * by_cgroup, abs=1e-5)
