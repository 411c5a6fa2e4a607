"""Readings and times are made up, so that every figure is known exactly. The processes are real."""

import os
import struct
import subprocess
import sys

import pytest
from pytest import approx

from jobacct.collector.config import load_settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.record import Gpu
from jobacct.collector.core.units import parse_gpus
from jobacct.collector.gpu.allocation import allocated
from jobacct.collector.gpu.attribution import Followed, GpuAttribution
from jobacct.collector.gpu.detect import find_vendors
from jobacct.collector.gpu.driver import Card, Client, Device
from jobacct.collector.gpu.folder import SILENCE, KnownProcess, StepEntry, StepUse
from jobacct.collector.host.clock import now_s
from tests.support.steps import started

ME, PARENT, NO_PID = os.getpid(), os.getppid(), 2**22 + 1


def followed(pid, born_by_s=None):
    entry = StepEntry(ME, None, 100, ["nvidia"], 1, 30, processes={str(pid): KnownProcess("0", born_by_s or now_s())})
    return Followed(entry, StepUse())


def card(clients=None, joules=None, watts=None, busy=None, index=0):
    gpu = Gpu(f"GPU-{index}", index=index, minor=7 - index)
    return Card(gpu.uuid, 195, [Device(gpu, clients or {}, busy)], joules, watts)


def fed(steps, *cards, times=(100, 101, 102, 103, 104, 105), attribution=None):
    attribution = attribution or GpuAttribution()
    for time, one in zip(times, cards, strict=False):
        attribution.add(time, {"nvidia": [one]}, steps)
    return attribution.totals(steps)


def figures(step):
    return [(tally.gpu.busy_s, tally.gpu.joules, tally.gpu.memory_peak_bytes) for tally in step.use.tallies.values()]


def test_steps_other_work_and_idle_add_up_and_a_nested_step_counts_once():
    with started(["cat"], ready=0) as child:
        steps = {"inner": followed(child.pid), "outer": followed(ME)}
        totals = fed(
            steps,
            card(joules=1000),
            card(joules=1050),  # idle
            card({child.pid: Client(5, 0.5), ME: Client(2, 0.25), PARENT: Client(9, 0.25)}, 1250),
            card({child.pid: Client(5, 0), PARENT: Client(9, 1)}, 1550),  # beside a busy one, holding memory is free
            card({child.pid: Client(6, 0), PARENT: Client(9, 0)}, 1630),
            card(joules=1700, busy=0.3),  # by the two that have just gone
        )
    assert figures(steps["inner"]) == [(0.5, 175, 6)]
    assert figures(steps["outer"]) == [(0.75, 225, 7)]
    assert totals[1:] == (105, 700, 225, 50 + 300 + 40 + 35, {"inner": 175, "outer": 225}, 0)


def test_power_stands_in_for_a_counter_that_falls_and_a_long_silence_is_a_gap():
    steps, clients = {"step": followed(ME)}, {ME: Client(1, 1)}
    readings = [card(clients, *pair) for pair in ((900, 100), (5, 200), (9000, 50), (9010, 50))]
    fed(steps, *readings, times=(100, 102, 200, 201))
    assert figures(steps["step"]) == [(3, 310, 1)]
    assert steps["step"].use.gaps_s == {SILENCE: 98}


def test_a_process_that_has_just_left_pays_for_its_last_stretch():
    steps = {"step": followed(ME)}
    totals = fed(steps, card({ME: Client(1, 1)}, 100), card({ME: Client(1, 1)}, 400), card({}, 700), card({}, 750))
    assert figures(steps["step"]) == [(1, 600, 1)] and totals.all_j == 650


@pytest.mark.parametrize(
    ("clients", "cause", "missed_s"),
    [
        ({NO_PID: Client(0, 0.5, has_left=True)}, "ended before", 2),
        ({}, "ended before", 2),
        ({PARENT: Client(1, 0.5)}, "outside", 0),
    ],
)
def test_work_on_an_allocated_gpu_that_goes_to_no_step_is_a_gap(clients, cause, missed_s):
    steps, attribution = {"step": followed(ME), "other": followed(NO_PID + 1)}, GpuAttribution()
    steps["step"].entry.given, steps["other"].entry.given = ["0"], []
    fed(steps, card(), *(card(dict(clients), busy=0.5) for _ in range(2)), attribution=attribution)
    use = steps["step"].use
    assert [cause in text for text in use.gaps_s] == [True]
    assert (use.gap_s, use.tallies["GPU-0"].missed_s, steps["other"].use.gap_s) == (2, missed_s, 0)
    assert (attribution.hurried_until_s > 102) == bool(missed_s)


def test_a_pid_that_is_reused_is_not_the_steps():
    born_by_s = now_s() - 0.1
    with started(["cat"], ready=0) as newcomer:
        steps = {"step": followed(newcomer.pid, born_by_s)}
        totals = fed(steps, *(card({newcomer.pid: Client(1, 1)}, watts=10) for _ in range(2)))
    assert (figures(steps["step"]), totals.other_j) == ([], 10)


def test_a_process_that_has_ended_gets_its_last_sample():
    attribution = GpuAttribution()
    with started(["cat"], ready=0) as child:
        steps = {"step": followed(child.pid)}
        fed(steps, card({child.pid: Client(8, 0)}, watts=10), attribution=attribution)
    last = {child.pid: Client(0, 0.6, has_left=True), NO_PID: Client(0, 0.2, has_left=True)}
    fed(steps, card(last, watts=10), times=[101], attribution=attribution)
    assert figures(steps["step"]) == [(0.6, approx(7.5), 8)]


def test_in_a_container_pids_that_cannot_be_seen_are_a_gap(monkeypatch):
    monkeypatch.setattr("jobacct.collector.host.procfs.pid_namespace", lambda: 1)
    fed(steps := {"step": followed(ME)}, *(card({NO_PID: Client(1, 1)}, watts=10) for _ in range(3)))
    assert steps["step"].use.gaps_s == {"GPU 0: the driver names processes that this pid namespace cannot see": 2}


def program(rules):
    """For each minor of major 195, whether it is allowed. Anything else is."""
    code = [(0x61, 0x14, 4, 0), (0x61, 0x15, 8, 0)]
    for minor, allows in rules.items():
        code += [(0x55, 4, 3, 195), (0x55, 5, 2, minor), (0xB7, 0, 0, allows), (0x95, 0, 0, 0)]
    return b"".join(struct.pack("<BBhi", *one) for one in [*code, (0xB7, 0, 0, 1), (0x95, 0, 0, 0)])


@pytest.mark.parametrize(
    ("given", "code", "expected"),
    [
        (None, None, None),
        ([], None, []),
        (["0", "2"], None, ["GPU-0", "GPU-2"]),
        (["GPU-1"], None, ["GPU-1"]),
        (["4", "5", "6"], None, ["GPU-0", "GPU-1", "GPU-2"]),  # seen from inside a confined job
        (["0"], program({7: False, 6: True}), ["GPU-1"]),
        (None, program({7: False, 6: False}), []),
        (None, program({99: True}), None),
        (["2"], b"\xff" * 64, ["GPU-2"]),
    ],
    ids=range(9),
)
def test_which_gpus_are_allocated(given, code, expected):
    assert allocated([card(index=index) for index in range(3)], given, code) == expected


def test_mig_instances_are_counted_as_slurm_counts_them():
    split = Card("GPU-0", 195, [Device(Gpu(f"MIG-{name}", index=0, minor=7)) for name in "ab"])
    cards = [split, card(index=1)]
    assert allocated(cards, ["1", "2"], None) == ["MIG-b", "GPU-1"]
    assert allocated(cards, ["MIG-a"], program({7: True, 6: False})) == ["MIG-a"]


def test_slurms_lists():
    assert parse_gpus("2,3", "0,1") == parse_gpus("2,3", "MIG-a") == ("2", "3")
    assert parse_gpus("2", "MIG-a") == ("MIG-a",)
    assert parse_gpus("") == ()
    assert parse_gpus(None, "GPU-a") is parse_gpus("1,,2") is parse_gpus("1\n") is parse_gpus("1," * 999 + "1") is None


@pytest.mark.kernel
@pytest.mark.host
def test_settings(monkeypatch, tmp_path):
    monkeypatch.setattr("jobacct.collector.gpu.detect._has_library", bool)
    monkeypatch.setattr("jobacct.collector.gpu.detect._NVIDIA_SIGNS", ())
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", f":/nonexistent:{tmp_path}")
    for vendor in ("nvidia", "amd"):
        with pytest.raises(UnavailableError, match=f"cannot meter {vendor} GPUs: .*; install it, or use --gpu auto"):
            find_vendors(load_settings({"gpu": vendor}))
    (tmp_path / "libnvidia-ml.so.1").touch()
    (tmp_path / "class/kfd/kfd").mkdir(parents=True)
    found = [find_vendors(load_settings({"gpu": word})) for word in ("auto", "amd", "none")]
    assert found == [["nvidia", "amd"], ["amd"], []]
    (tmp_path / "libnvidia-ml.so.1").chmod(0o666)  # root loads no library that a user could replace
    assert find_vendors(load_settings({})) == ["amd"]
    (tmp_path / "libnvidia-ml.so.1").chmod(0o644)
    os.chown(tmp_path, 12345, 0)
    assert find_vendors(load_settings({})) == ["amd"]


def test_a_launch_with_no_gpu_imports_one_small_module(tmp_path, monkeypatch):
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    code = """import sys
from jobacct.collector import run
from jobacct.collector.gpu import detect
detect._NVIDIA_SIGNS = ()
assert run(["true"], history=False, tracker="proc").gpus is None
print(*(name for name in sys.modules if "gpu." in name or "nvml" in name))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "jobacct.collector.gpu.detect\n"
