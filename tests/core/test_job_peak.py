from dataclasses import replace

import pytest

from jobacct.collector.core import joined
from jobacct.collector.core.merge import merge_records
from jobacct.collector.core.record import Memory, PeakProcess, Quality
from tests.support.history import allocation, step

PEAK = "memory.peak_bytes"


def part(name, start, end, peak, source="exact", job_source="exact", node="n1", **memory):
    sources = {PEAK: source, "memory.job_peak_bytes": job_source}
    changes = {"memory": Memory(peak, **memory), "quality": Quality(sources=sources), "node": node}
    return step("1", str(name), start=1000 + start, elapsed_s=end - start, **changes)


def outcome(*parts):
    merged = merge_records(parts)
    is_bound = any("upper bounds" in note and PEAK in note for note in merged.quality.notes)
    return merged.memory.peak_bytes, merged.quality.sources[PEAK], is_bound


@pytest.mark.parametrize(("found", "peak"), [(None, 600), (300, 600), (5000, 600), (100, 400), (0, 300)])
def test_what_a_step_left_in_shared_memory_counts_as_far_as_the_next_finds_it(found, peak):
    writer = part(0, 0, 1, 300, shared_bytes=300, peak_shared_bytes=300, shared_before_bytes=0)
    holder = part(1, 2, 3, 300, shared_bytes=0, peak_shared_bytes=0, shared_before_bytes=found)
    memory = merge_records([holder, writer]).memory
    assert (memory.peak_bytes, memory.shared_bytes, memory.shared_before_bytes) == (peak, peak - 300, 0)
    assert memory.peak_shared_bytes == peak - 300


def test_rounds_of_writing_and_removing_do_not_add_up():
    writers = [part(2 * n, 2 * n, 2 * n + 1, 300, shared_bytes=300, shared_before_bytes=0) for n in range(10)]
    removers = [part(n, n, n + 1, 1, shared_bytes=0, shared_before_bytes=300) for n in range(1, 20, 2)]
    assert outcome(*writers, *removers)[0] == 301


def test_shared_memory_stays_on_its_node():
    parts = part(0, 0, 1, 300, shared_bytes=300), part(1, 2, 3, 200, node="n2"), part(2, 4, 5, 10)
    assert outcome(*parts) == (510, "attributed", True)


def test_files_that_no_peak_saw_outlive_their_step():
    parts = [part(0, 0, 1, 1, tmpfs_bound_bytes=300), part(1, 1, 2, 1), part(2, 2, 3, 1, tmpfs_bound_bytes=200)]
    assert merge_records(parts).memory.tmpfs_bound_bytes == 500
    parts[2].memory.shared_before_bytes = 0
    assert merge_records(parts).memory.tmpfs_bound_bytes == 300


@pytest.mark.parametrize(
    ("end", "job_peak", "source", "expected"),
    [
        (20, 410, "exact", (410, "exact", False)),
        (9.5, 410, "exact", (410, "exact", False)),
        (20, 410, "attributed", (410, "attributed", False)),
        (20, 399, "exact", (400, "exact", False)),
        (20, 410, "sampled", (705, "attributed", True)),
        (5, 410, "exact", (705, "attributed", True)),
        (20, 900, "exact", (705, "attributed", True)),
    ],
)
def test_the_job_s_own_peak_cuts_a_sum_down(end, job_peak, source, expected):
    batch = part("batch", 0, end, 5, job_source=source, job_peak_bytes=job_peak)
    assert outcome(batch, part(0, 1, 10, 400), part(1, 2, 10, 300)) == expected


def test_nodes_whose_peaks_were_measured_still_give_a_sum():
    parts = [part("extern", 0, 9, 5, node=node, job_peak_bytes=101) for node in "ab"]
    parts += [part(0, 1, 8, 100, node=node) for node in "ab"]
    assert outcome(*parts) == (202, "attributed", True)
    assert merge_records(parts).memory.job_peak_bytes == 202


@pytest.mark.parametrize(("source", "bound"), [("exact", 450), ("attributed", 450), ("sampled", None)])
def test_a_peak_that_was_followed_is_its_own_bound(source, bound):
    parts = part(0, 0, 5, 100, "attributed", peak_bound_bytes=400), part(1, 1, 2, 50, source)
    assert merge_records(parts).memory.peak_bound_bytes == bound


@pytest.mark.parametrize(("beside", "at_s"), [(5, 12.5), (300, None)])
def test_time_and_holders_come_from_the_one_part_that_explains_the_peak(beside, at_s):
    holders = [PeakProcess(comm="hog")]
    largest = part(0, 10, 15, 400, peak_at_s=2.5, peak_processes=holders)
    memory = merge_records([part("batch", 0, 20, beside, peak_at_s=1, peak_processes=[]), largest]).memory
    assert (memory.peak_at_s, memory.peak_processes) == (at_s, at_s and holders)


def test_a_slurm_job_dates_its_peak_from_its_allocation_and_has_no_bound_with_a_gap():
    measured = part(0, 3, 9, 100, "sampled", peak_at_s=2, peak_bound_bytes=120)
    before, allocated = replace(measured.memory), allocation(start=1000)
    whole = joined.job_record(measured, allocated, allocated, [measured], []).memory
    lacking = joined.job_record(measured, allocated, allocated, [measured], [joined.Gap("1", None, 1, [])]).memory
    assert (whole.peak_at_s, whole.peak_bound_bytes, lacking.peak_bound_bytes) == (5, 120, None)
    assert measured.memory == before
