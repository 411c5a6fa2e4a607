import json
import re
import shutil
import time
from dataclasses import fields, is_dataclass
from typing import get_args

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jobacct.collector.core import record as model
from jobacct.collector.core.record import (
    Cpu,
    Energy,
    Exit,
    Limits,
    Memory,
    Oom,
    OomProcess,
    Pressure,
    Processes,
    Quality,
)
from jobacct.collector.core.units import parse_duration, parse_size
from tests.support.history import (
    HOSTILE,
    MIB,
    allocation,
    details_of,
    jobacct,
    new_writer,
    process,
    running,
    step,
    store,
    task,
)

GIB = 1024 * MIB


def report(*records, **options):
    for record in records:
        store(record, **options)
    answer = json.loads(jobacct("report", "1", "--json").out)
    answer["findings"] = {finding["kind"]: finding["evidence"] for finding in answer["findings"]}
    answer["suggestions"] = {item["option"]: item["value"] for item in answer["suggestions"]}
    return answer


def test_a_well_sized_job_has_no_findings():
    answer = report(step(elapsed_s=1000, cpu_s=3800, peak_mib=3072, limits=Limits(mem_bytes=4 * GIB, cpus=4)))
    assert (answer["cpu_efficiency"], answer["memory_efficiency"], answer["findings"]) == (0.95, 0.75, {})
    assert answer["suggestions"] == {"--mem": "3840M", "--cpus": "4", "--time": "00:25:00"}
    assert "Next time: --mem 3840M --cpus 4 --time 00:25:00" in jobacct("report", "1").out


def test_without_a_request_efficiency_is_unknown():
    answer = report(step())
    assert (answer["cpu_efficiency"], answer["memory_efficiency"]) == (None, None)


def test_idle_cores_and_unused_memory():
    record = step(elapsed_s=100, cpu_s=190, limits=Limits(mem_bytes=8 * GIB, cpus=8))
    samples = [running(record, t, cpu=Cpu(total_s=t + 3 * min(t, 30))) for t in range(10, 100, 10)]
    answer = report(record, samples=samples)
    assert answer["findings"] == {
        "idle_cores": "It kept 1.90 of its 8 CPUs busy on average. For 70% of the run it used one core or less.",
        "memory_unused": "The peak was 100.0 MiB, 1% of the 8.0 GiB requested.",
    }
    assert answer["suggestions"] == {"--mem": "176M", "--cpus": "4", "--time": "00:03:00"}


def test_imbalance_names_the_rank_and_its_node():
    start = time.time() - 20
    one = step(start=start, tasks=[task(0, 2), task(1, 1)])
    other = step(start=start, node="n2", peak_mib=1000, tasks=[task(2, 9), task(3, 4, 900)])
    answer = report(one, other)
    assert "9.00 s, by rank 2 on n2: 2.2 times" in answer["findings"]["cpu_imbalance"]
    assert "least was 1.00 s, by rank 1 on n1" in answer["findings"]["cpu_imbalance"]
    assert "900.0 MiB, by rank 3 on n2" in answer["findings"]["memory_imbalance"]
    assert answer["suggestions"]["--mem"] == "1280M"
    assert "most memory: 900.0 MiB, rank 3 on n2" in jobacct("report", "1").out


@pytest.mark.parametrize(
    ("changes", "kind", "evidence"),
    [
        ({"cpu": Cpu(total_s=10, throttled_s=9), "limits": Limits(cpus=1)}, "throttling", "1 CPU held"),
        ({"pressure": Pressure(memory_some_s=3, memory_full_s=2)}, "memory_pressure", "30% of the run; all"),
        ({"pressure": Pressure(io_some_s=5)}, "io_pressure", "5.00 s, 50%"),
        ({"pressure": Pressure(cpu_some_s=5)}, "cpu_pressure", "50%"),
        ({"memory": Memory(swap_peak_bytes=GIB)}, "swap", "1.0 GiB"),
        ({"limits": Limits(mem_bytes=105 * MIB)}, "memory_tight", "95%"),
        ({"cpu": Cpu(1, 7, 8)}, "system_time", "7.00 s of its 8.00 s"),
        ({"processes": Processes(count=8000)}, "short_processes", "8,000 processes, which used 1.0 ms"),
        ({"quality": Quality(lost_events=7)}, "lost_events", "7 process events"),
        ({"quality": Quality(complete=False, notes=["a gap", "Two."])}, "incomplete", "A gap. Two."),
        ({"state": "FAILED", "exit": Exit(2)}, "failed", "exit code 2"),
        ({"state": "CANCELLED", "exit": Exit(signal=11)}, "cancelled", "SIGSEGV"),
        ({"state": "TIMEOUT", "limits": Limits(time_s=10)}, "timeout", "limit on time was 10.00 s"),
        ({"state": "LOST", "exit": Exit()}, "lost", "last seen after 10.00 s"),
    ],
)
def test_each_finding_stands_alone_with_its_evidence(changes, kind, evidence):
    findings = report(step(**changes))["findings"]
    assert list(findings) == [kind]
    assert evidence in findings[kind]


def test_a_limit_that_was_hit_is_never_suggested_again():
    limits = Limits(cpus=1, time_s=600)
    answer = report(step(elapsed_s=600, cpu=Cpu(total_s=600, throttled_s=1800), state="TIMEOUT", limits=limits))
    assert answer["suggestions"]["--cpus"] == "4"
    assert parse_duration(answer["suggestions"]["--time"]) == 1200


@pytest.mark.parametrize(("cpu_s", "waited_s", "cpus"), [(6.4, 8.1, "2"), (5, 5, "1")])
def test_a_job_on_a_crowded_node_is_not_told_to_ask_for_the_little_that_it_got(cpu_s, waited_s, cpus):
    assert report(step(cpu_s=cpu_s, pressure=Pressure(cpu_some_s=waited_s)))["suggestions"]["--cpus"] == cpus


def chart(tmp_path, title):
    assert jobacct("report", "1", "--html", tmp_path / "page.html").status == 0
    text = (tmp_path / "page.html").read_text().partition(f"<h2>{title}</h2>")[2].partition("</figure>")[0]
    return text, re.findall(r'class="y".*?<span>(.*?)</span>', text)[-1].strip()


def test_a_running_step_is_drawn_from_its_samples_and_not_from_the_few_processes_that_ended(tmp_path):
    record, writer = step(), new_writer()
    writer.started(running(record))
    writer.processes_ended([process(2, 1, "mkdir", 0.001)])
    writer.sampled(running(record, 30.0, cpu=Cpu(total_s=105)))
    text, top = chart(tmp_path, "CPU")
    assert ("estimated" in text, top) == (False, "4")


def test_estimated_memory_does_not_pass_the_measured_peak(tmp_path):
    store(step(peak_mib=90), [process(n, None, "worker", end_s=5, peak_rss_bytes=80 * MIB) for n in range(8)])
    text, top = chart(tmp_path, "Memory")
    assert ("estimated" in text, top) == (True, "100 MiB")


def test_suggestions_follow_the_step_that_hit_its_limit():
    start = time.time() - 1000
    throttled = step(start=start, cpu=Cpu(total_s=10, throttled_s=20), limits=Limits(mem_bytes=4 * GIB, cpus=1))
    killed = step("1", "1", start=start + 20, elapsed_s=900, state="OUT_OF_MEMORY", limits=Limits(mem_bytes=GIB))
    assert report(throttled, killed)["suggestions"] == {"--mem": "2G", "--cpus": "3", "--time": None}


def test_a_cpu_time_limit_is_not_taken_for_the_time_limit():
    answer = report(step(elapsed_s=80, cpu_s=600.1, state="TIMEOUT", limits=Limits(time_s=7200, cpu_time_s=600)))
    assert (answer["suggestions"]["--time"], answer["suggestions"]["--cpu-time"]) == (None, "00:21:00")


def test_a_small_job_that_was_killed_gets_a_guess():
    store(step(peak_mib=50, state="OUT_OF_MEMORY", limits=Limits(mem_bytes=50 * MIB)))
    assert "--mem   a guess: the 50.0 MiB at which it was killed, plus 64 MiB" in jobacct("report", "1").out


@pytest.mark.parametrize("state", ["LOST", "CANCELLED"])
def test_counters_that_ran_on_after_the_collector_died_give_no_rates(state):
    """Recovery reads the cgroup at the end, but the elapsed time is that of the last checkpoint."""
    late = {"cpu_s": 5000.0, "pressure": Pressure(io_some_s=90), "limits": Limits(cpus=4)}
    answer = report(step(state=state, end_unix_s=None, exit=Exit(), **late))
    assert (answer["cpu_efficiency"], answer["suggestions"]["--cpus"]) == (None, None)
    assert list(answer["findings"]) == [state.lower()]
    assert jobacct("acct", "-nPX", "-j1", "-o", "TotalCPU,CPUEff").out == "01:23:20|\n"
    assert details_of("1").series == []


def test_a_run_too_short_for_a_rate_has_none():
    assert report(step(elapsed_s=5e-324))["suggestions"]["--cpus"] is None


def test_a_gap_of_the_meter_is_not_drawn_as_no_power(tmp_path):
    record = step(elapsed_s=6, energy=Energy(node_joules=400.0, joules=40.0, coverage=0.667))
    counts = enumerate([100.0, 200.0, 200.0, 200.0, 300.0], 1)
    store(record, samples=[running(record, t, energy=Energy(joules, joules / 10)) for t, joules in counts])
    assert "its share of 400.0 J, in the 66.7% of the run that was metered" in jobacct("report", "1").out
    jobacct("report", "1", "--html", tmp_path / "page.html")
    chart = (tmp_path / "page.html").read_text().partition("<h2>Power</h2>")[2]
    for line in re.findall(r'class="line" d="([^"]*)"', chart)[:2]:
        assert re.findall(r"[MH]([0-9]+)", line) == ["0", "16", "33", "66", "83", "100"]
    jobacct("tree", "1", "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["watts"] for event in events if event["name"] == "node power"][:-1] == [100] * 4


def test_the_out_of_memory_story():
    victim = OomProcess(42, "cc1plus", 0, 900 * MIB, ["g++[41]", "make[40]"])
    oom = Oom("step", GIB, "kernel", [victim], [victim, OomProcess(43, HOSTILE, 0, MIB)])
    answer = report(step(peak_mib=1000, state="OUT_OF_MEMORY", oom=oom, limits=Limits(mem_bytes=GIB)))
    assert answer["findings"]["out_of_memory"].startswith(
        "The step reached its memory limit of 1.0 GiB. "
        "The kernel killed cc1plus (pid 42, rank 0, 900.0 MiB), started by g++[41] < make[40]. The largest then:"
    )
    assert (parse_size(answer["suggestions"]["--mem"]), answer["suggestions"]["--time"]) == (2 * GIB, None)
    assert all(line.isprintable() for line in jobacct("report", "1").out.split("\n"))


def anything(kind):
    """Any value that the record's types allow, however senseless."""
    if is_dataclass(kind):
        return st.builds(kind, **{field.name: anything(field.type) for field in fields(kind)})
    if kind in (int, float):
        return st.sampled_from([0, 1, -1, 5000, 2**63] + [1e-300, 0.5] * (kind is float))
    if kind is str:
        return st.sampled_from(["", "step", "{x}", HOSTILE])
    if str(kind).endswith("| None"):
        return st.none() | anything(get_args(kind)[0])
    if str(kind).startswith("list"):
        return st.lists(anything(get_args(kind)[0]), max_size=2)
    return st.from_type(kind)


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(anything(model.StepRecord), min_size=1, max_size=2), st.lists(anything(model.Process), max_size=4))
def test_no_stored_values_can_crash_a_command(state_dir, records, processes):
    for folder in state_dir.iterdir():
        shutil.rmtree(folder)
    for index, record in enumerate(records):
        record.job, record.step, record.uid, record.start_unix_s = "1", str(index), None, 1e9
        record.end_unix_s = record.end_unix_s and 1e9 + 5
        store(record, processes, [record] * index * 6, max_age_days=0)
    for command in (["report", "1"], ["report", "1", "--html", "/dev/null"], ["tree", "1"], ["acct", "-j1", "-oALL"]):
        result = jobacct(*command)
        assert result.status in (0, 1)
        assert all(line.isprintable() for line in (result.out + result.err).split("\n"))


@pytest.mark.parametrize("command", ["report", "tree"])
def test_last_is_what_ran_last_even_under_an_id_that_was_used_before(command):
    def last(*words):
        status, out, err = jobacct(command, *words, "--json")
        return (json.loads(out)["job"], len(json.loads(out)["steps"]), err) if status == 0 else status

    start = time.time() - 1000
    assert last("last") == 1
    for place, (job, name) in enumerate(["a0", "b0", "c0", "b1", "a0"]):
        store(step(job, name, start=start + 20 * place))
    store(allocation("9", start=start + 200, state="CANCELLED"))  # it never ran a step
    assert [last("last", "--earlier", n) for n in range(5)] == [
        ("a", 1, ""),
        ("b", 2, ""),
        ("c", 1, ""),
        ("a", 1, ""),
        1,
    ]
    assert (last("last.1"), last("last.1", "--earlier", 1)) == (1, ("b", 1, ""))
