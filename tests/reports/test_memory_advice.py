"""Advice that a job survives, and findings that agree with it."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobacct.collector.core.record import CommandTotal, Limits, Memory, Pressure, Processes, Quality
from jobacct.collector.history.jobs import Job, JobStep, Stored
from jobacct.collector.reports.memory_advice import advise_memory
from jobacct.collector.reports.need import node_uses
from tests.support.history import MIB, jobacct, step

START = time.time() - 5000


def used(peak, source="exact", *, number=0, limit=None, more=None, **mib):
    """Steps run one after another. Sizes are in MiB, by their keys without `_bytes`."""
    memory = Memory(int(peak * MIB), **{f"{key}_bytes": int(size * MIB) for key, size in mib.items()})
    quality, limits = Quality(tracker="bpf", sources={"memory.peak_bytes": source}), Limits(limit and limit * MIB)
    return step(
        "1", str(number), start=START + 20 * number, memory=memory, quality=quality, limits=limits, **more or {}
    )


def charging_hugetlb(record):
    record.memory.hugetlb_charged = True
    return record


@pytest.mark.parametrize(
    ("record", "advised", "reason"),
    [
        (used(400, kernel_peak=170), "704M", "and 170.0 MiB of page tables and other kernel memory, plus 20%"),
        (used(500, mapped_peak=500), "1064M", "500.0 MiB of mapped files"),
        (used(100, "attributed", peak_bound=400), "176M", "the peak may have been 300.0 MiB higher, as when lazily"),
        (used(100, job_peak=600), "768M", "and 500.0 MiB that the job held outside its steps"),
        (used(100, "attributed", peak_bound=400, job_peak=402), "176M", "the peak of 100.0 MiB, plus 64 MiB"),
        (used(1, "sampled", peak_bound=2, tmpfs_bound=300), None, "may have missed a higher peak"),
        (used(20, mapped_peak=300), "384M", "300.0 MiB of mapped files, plus 20%; a job that passes only once"),
        (used(100, swap_peak=200, tmpfs_bound=100), "480M", ", 200.0 MiB of swap and up to 100.0 MiB of tmpfs files"),
        (charging_hugetlb(used(8, hugetlb_peak=200)), "288M", "and 200.0 MiB of huge pages, plus 64 MiB"),
        (used(16, hugetlb_peak=200, charged_peak=500), "80M", "the peak of 16.0 MiB, plus 64 MiB"),
        (used(16, hugetlb_peak=200), "80M", "the peak of 16.0 MiB, plus 64 MiB"),
        (used(1, mapped_peak=2), "68M", "and 2.0 MiB of mapped files, plus 64 MiB"),
        (used(640, "attributed", peak_bound=4000), "960M", "plus 320.0 MiB, as the peak may have been higher"),
        (used(640, "attributed", peak_bound=830), "832M", "plus 190.0 MiB"),
        (used(640, "attributed", peak_bound=650), "768M", "plus 20%"),
        (used(640, "sampled", peak_bound=700), "960M", "the sampled peak of 640.0 MiB, plus 50%"),
        (used(20, "sampled", mapped_peak=300, peak_bound=330), "480M", "plus 50%"),
        (used(20, "sampled", peak_bound=330), None, "may have missed a higher peak"),
        (used(20, "sampled"), None, "may have missed a higher peak"),
    ],
)
def test_the_advice_holds_each_part_and_names_it(reported, record, advised, reason):
    advice = reported(record)["--mem"]
    assert advice["value"] == advised
    assert reason in advice["reason"]


@pytest.mark.parametrize(("mapped", "advised"), [(300, "480M"), (2, None)])
def test_the_processes_peaks_are_held_against_the_peak_with_its_mapped_files(reported, mapped, advised):
    seen = {"commands": [CommandTotal("a", 1, 8.0, 320 * MIB)], "processes": Processes(count=1)}
    assert reported(used(20, "sampled", mapped_peak=mapped, more=seen))["--mem"]["value"] == advised


@given(st.floats(1, 1e6), st.floats(0, 1e4), st.sampled_from(["exact", "attributed", "sampled"]))
def test_advice_lies_between_the_least_margin_and_twice_the_need(peak, mapped, source):
    record = used(peak, source, mapped_peak=mapped, peak_bound=1.49 * peak)
    job = Job("1", {"0": JobStep("0", [Stored(record, None, "")])})
    need = record.memory.peak_bytes + record.memory.mapped_peak_bytes
    most = 2 * max(record.memory.peak_bytes, record.memory.mapped_peak_bytes) + 64 * MIB  # they may not have coincided
    assert min(max(1.2 * need - 1, need + 64 * MIB), most - MIB) <= advise_memory(job, node_uses(job)).mib * MIB <= most


@pytest.mark.parametrize("writer", [used(300, shared=300), used(1, tmpfs_bound=300)])
def test_files_left_by_one_step_are_held_with_the_next(reported, writer):
    advice = reported(writer, used(300, number=1))["--mem"]
    assert advice["value"] == "768M"
    assert "300.0 MiB that earlier steps left in shared memory" in advice["reason"]


def test_one_step_s_mapped_files_are_not_added_to_a_later_step_s_peak(reported):
    assert reported(used(10, mapped_peak=790), used(790, number=1, mapped_peak=10))["--mem"]["value"] == "960M"


@pytest.mark.parametrize("source", ["exact", "sampled"])
def test_after_a_kill_what_earlier_steps_left_counts(reported, source):
    killed = used(212, source, number=1, limit=212, more={"state": "OUT_OF_MEMORY"})
    answer = reported(used(300, shared=300), killed)
    assert answer["--mem"]["value"] == "1G"
    assert "counting 300.0 MiB that earlier steps left" in answer["--mem"]["reason"]
    assert "Earlier steps had left 300.0 MiB in /dev/shm" in answer["findings"]["out_of_memory"]["evidence"]


@pytest.mark.parametrize(
    ("sizes", "advised", "unused"),
    [
        ({"swap_peak": 1500}, "1920M", False),
        ({"charged_peak": 1024}, "1536M", False),
        ({}, "1536M", False),
        ({"charged_peak": 120}, "176M", True),
    ],
)
def test_a_stall_raises_the_limit_that_caused_it_to_the_need_at_least(reported, sizes, advised, unused):
    answer = reported(used(100, limit=1024, more={"pressure": Pressure(memory_some_s=5)}, **sizes))
    assert (answer["--mem"]["value"], "memory_unused" in answer["findings"]) == (advised, unused)
    assert answer["findings"]["memory_pressure"]["advice"].startswith("Ask for more") != unused


@pytest.mark.parametrize(("mapped", "kinds"), [(2, ["memory_unused"]), (300, []), (380, ["memory_tight"])])
def test_findings_count_mapped_files_as_the_advice_does(reported, mapped, kinds):
    assert list(reported(used(5, limit=400, mapped_peak=mapped))["findings"]) == kinds


def test_a_bound_is_shown_beside_an_attributed_peak(reported):
    reported(used(100, "attributed", peak_bound=400))
    assert "100.0 MiB   no request; at most 400.0 MiB" in jobacct("report", "1").out


@pytest.mark.parametrize(
    ("job_peak", "shown"), [({}, "705.0 MiB   no request; at most, b"), ({"job_peak": 410}, "410.0 MiB   no request\n")]
)
def test_a_peak_that_was_measured_for_the_whole_job_is_not_called_a_sum(reported, job_peak, shown):
    parts = used(5, **job_peak), used(400, number=1), used(300, number=2)
    for part in parts:
        part.start_unix_s, part.end_unix_s = START, START + 10
    assert reported(*parts)["--mem"]["value"] == ("512M" if job_peak else "896M")
    assert shown in jobacct("report", "1").out
