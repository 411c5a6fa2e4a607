"""Kills that a step's state hides, figures that need a cause, and findings that repeat."""

import time

import pytest

from jobacct.collector.core.record import Exit, Limits, Memory, Oom, OomProcess, Pressure, Request
from jobacct.collector.reports.finding import steps_text
from jobacct.collector.reports.summary import summary
from tests.support.history import MIB, jobacct, process, slurm_step, step, store

START = time.time() - 5000


def text(*words):
    return " ".join(jobacct(*words).out.split())


@pytest.mark.parametrize(
    ("number", "end_s", "changes", "found"),
    [
        (9, 2.0, {}, True),
        (11, 2.0, {}, True),
        (13, 2.0, {}, False),
        (15, 2.0, {}, False),
        (9, 5.5, {}, False),  # a leftover
        (9, 2.0, {"state": "FAILED", "exit": Exit(1)}, False),
        (9, 2.0, {"step": "extern"}, False),
    ],
)
def test_a_process_killed_in_a_pipeline(reported, number, end_s, changes, found):
    killed = process(2, 1, "python3", end_s=end_s, signal=number, argv=["python3", "make.py"])
    store(step(**changes), [killed, process(1, None, "sh", end_s=5.0, exit_code=0)])
    finding = reported()["findings"].get("killed_process")
    assert bool(finding) == found
    assert not found or finding["evidence"].startswith(f"python3 make.py (pid 102) ended with signal {number} (SIG")


@pytest.mark.parametrize(
    ("shared", "rss", "blamed", "named"), [(98, 2, True, False), (98, 90, True, True), (10, 90, False, True)]
)
def test_a_full_dev_shm_is_blamed_rather_than_a_small_process(reported, shared, rss, blamed, named):
    dd = OomProcess(7, "dd", 0, rss * MIB)
    memory = Memory(100 * MIB, peak_shared_bytes=shared * MIB)
    record = step(state="OUT_OF_MEMORY", memory=memory, oom=Oom("step", 100 * MIB, "kernel", [dd], [dd]))
    for told in (reported(record)["findings"]["out_of_memory"]["evidence"], summary(record)):
        assert ("/dev/shm" in told, "largest" in told) == (blamed, named)


def test_a_figure_of_cpus_busy_that_is_not_the_job_s_says_whose_it_is(reported):
    answer = reported(step(start=START, cpu_s=30), step("1", "1", start=START + 10, elapsed_s=90, cpu_s=0))
    assert answer["--cpus"]["reason"] == "step 0 kept 3.00 cores busy on average"
    assert "0.30 cores busy" in text("report", "1")


def test_where_the_job_s_figure_gives_the_same_advice_it_is_the_only_one(reported):
    answer = reported(step(start=START, cpu_s=3), step("1", "1", start=START + 10, elapsed_s=20, cpu_s=0))
    assert answer["--cpus"]["reason"] == "it kept 0.10 cores busy on average"


@pytest.mark.parametrize(("cpus", "kinds"), [(1, []), (2, ["idle_cores"])])
def test_one_cpu_cannot_be_given_up(reported, cpus, kinds):
    assert list(reported(step(cpu_s=0.1, limits=Limits(cpus=cpus)))["findings"]) == kinds


@pytest.mark.parametrize(
    ("elapsed_s", "limit", "efficiency", "cause"),
    [
        (0.05, 1, 1, None),  # the quota of a whole period, in a part of one
        (0.005, None, 1, None),  # the launch
        (10, 1, None, None),  # from before the step
        (10, None, 1.48, "148% efficiency, of 1 CPU: no CPU limit held it to that"),
        (10, 2, 1.48, "148% efficiency, of 1 CPU: its limit was 2 CPUs"),
    ],
)
def test_cpu_efficiency_passes_100_percent_only_with_its_cause(reported, elapsed_s, limit, efficiency, cause):
    asked = {"request": Request(cpus=1, nodes=1), "limits": Limits(cpus=limit)}
    answer = reported(slurm_step("1", "batch", elapsed_s=elapsed_s, cpu_s=1.48 * elapsed_s, **asked))
    assert answer["cpu_efficiency"] == pytest.approx(efficiency)
    assert ("cpu_overuse" in answer["findings"]) == bool(cause)
    assert not cause or cause in text("report", "1")
    table = jobacct("acct", "-nPX", "-j1", "-oCPUEff")
    assert (table.out.strip(), "over 100%" in table.err) == (f"{efficiency:.1%}" if efficiency else "", bool(cause))
    assert jobacct("acct", "-j1").err == ""


@pytest.mark.parametrize(
    ("limit", "cause"), [(None, "no memory limit"), (200, "its limit was 200.0 MiB"), (100, "the collector enforced")]
)
def test_memory_efficiency_passes_100_percent_only_with_its_cause(limit, cause):
    store(step(peak_mib=148, request=Request(mem_bytes=100 * MIB), limits=Limits(limit and limit * MIB)))
    assert f"148% efficiency, of 100.0 MiB: {cause}" in text("report", "1")


def test_a_finding_that_repeats_is_given_once(reported):
    slow = [step("1", str(n), start=START + 10 * n, pressure=Pressure(io_some_s=(5 + n) * (n != 3))) for n in range(5)]
    finding = reported(*slow)["findings"]["io_pressure"]
    assert (finding["step"], finding["steps"]) == ("0", ["0", "1", "2", "4"])
    assert finding["evidence"].startswith("Step 0, for one: Some process waited for storage for 5.00 s")
    assert "Slowed by I/O (steps 0-2, 4)" in text("report", "1")


def test_many_steps_are_named_briefly():
    assert steps_text(["10", "9", "batch", "8"]) == "steps batch, 8-10"
    assert steps_text([str(n) for n in range(0, 40, 2)]) == "steps 0, 2, 4, 6, 8, 10, 12, 14 and 12 more"
