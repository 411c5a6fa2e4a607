import re
import resource
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobacct.collector import slurm
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import Cpu, Energy, Gpu, Io, Memory, StepRecord, Usage
from jobacct.collector.core.slurm.tres import CPU, DISK, ENERGY, MEM, PAGES, VMEM
from jobacct.collector.slurm import AcctRecord, Extreme, Tally, Tres
from tests.support.slurm_oracle import SITE_TRES, random_record


def task(rank, peak, current=1, cpu_s=1.0):
    memory = Memory(peak_bytes=peak, current_bytes=current, major_faults=3)
    return Usage(rank, 5, cpu=Cpu(cpu_s, 0.0, cpu_s, frequency_khz=2_000_000), memory=memory, io=Io(10, 20))


def figures(record):
    tallies = {s.id: [(t.max.value, t.min.value, t.total) for t in (s.input, s.output)] for s in record.usage}
    return record.user_us, record.system_us, record.cpu_frequency_khz, record.energy_joules, tallies


@given(st.randoms(use_true_random=True), st.integers(2, 5))
def test_figures_do_not_depend_on_order_or_grouping(rng, count):
    records = [random_record(rng, rng.sample(SITE_TRES, rng.randint(0, 11))) for _ in range(count)]
    shuffled = rng.sample(records, count)
    cut = rng.randint(0, count)
    tree = slurm.aggregate([slurm.aggregate(shuffled[:cut]), slurm.aggregate(shuffled[cut:])])
    assert figures(tree) == figures(slurm.aggregate(records))


def test_sums_do_not_wrap():
    record = AcctRecord.new().with_sample(DISK, 2**63)
    assert slurm.aggregate([record] * 3).tres(DISK).input.total == 3 * 2**63


def test_different_tables_merge_by_id():
    gpu, fabric = Tres(1001, "gres", "gpumem"), Tres(1002, "ic", "ofed")
    first = AcctRecord.new(0, 0, [*slurm.STANDARD_TRES, gpu]).with_sample(1001, 7)
    second = AcctRecord.new(1, 1, [*slurm.STANDARD_TRES, fabric]).with_sample(1002, 8, 9)
    merged = slurm.unpack(slurm.pack(slurm.aggregate([first, second])))
    assert merged.tres_table[8:] == (gpu, fabric)
    strings = slurm.stats_strings(merged)
    assert (strings["tres_usage_in_tot"], strings["tres_usage_out_max_taskid"]) == (
        "1001=7,1002=8",
        ",".join(f"{tres_id}=0" for tres_id in (*range(1, 9), 1001)) + ",1002=1",
    )


def test_samples_keep_the_peak_and_the_end_makes_it_the_total():
    start = record = AcctRecord.new(2, 1, SITE_TRES)
    for value in 5, 9, None, 4:
        for tres_id in MEM, 1001, 1002:
            record = record.with_sample(tres_id, value)
    assert record.tres(MEM).input == Tally(Extreme(9, 1, 2), Extreme(9, 1, 2), 4)
    assert [record.finished().tres(tres_id).input.total for tres_id in (MEM, 1001, 1002, VMEM)] == [9, 9, 4, None]
    assert start.total_rss_bytes is None
    with pytest.raises(InputError, match="no TRES 77"):
        record.with_sample(77, 1)


def test_rusage_is_taken_whole_or_not_at_all():
    record = replace(AcctRecord.new(), user_us=10_900_000, system_us=5).with_sample(MEM, 4096).with_sample(PAGES, 3)
    rusage = record.with_rusage(resource.struct_rusage((3.25, 0.5, *[0] * 14))).to_rusage()
    assert (rusage.ru_utime, rusage.ru_stime, rusage.ru_maxrss, rusage.ru_majflt) == (10.9, 0.5, 4, 3)
    assert rusage.ru_nvcsw is None


def test_a_task_live_and_finished():
    live, final = slurm.from_usage(task(2, 900, 40), live=True), slurm.from_usage(task(2, 900, 40))
    assert (live.total_rss_bytes, final.total_rss_bytes, live.total_virtual_bytes) == (40, 900, None)
    assert live.finished() == final
    assert slurm.stats_strings(final)["tres_usage_in_max"] == "1=1000,2=900,6=10,8=3"
    assert slurm.stats_strings(final)["tres_usage_out_tot"] == "6=20"
    assert final.energy_joules is None
    metered = final.with_energy(60, 30)
    assert (metered.energy_joules, metered.tres(ENERGY).output.total) == (60, 30)


def test_a_step():
    step = StepRecord(
        state="COMPLETED",
        elapsed_s=10,
        cpu=Cpu(10.000001, 0.5, 10.500001, frequency_khz=2_400_000),
        energy=Energy(node_joules=1000.4, joules=3),
        tasks=[task(0, 200, cpu_s=4), task(1, 400, cpu_s=1), task(2, 100, cpu_s=3), task(3, 400, cpu_s=2)],
    )
    record = slurm.unpack(slurm.pack_step(step, "22.05"), "22.05")
    assert record.tres(MEM).input == Tally(Extreme(400, 5, 1), Extreme(100, 5, 2), 1100)
    assert record.tres(CPU).input == Tally(Extreme(4000, 5, 0), Extreme(1000, 5, 1), 10_000)
    assert (record.user_us, record.system_us, record.cpu_frequency_khz) == (10_000_001, 500_000, 4 * 2_400_000)
    assert (record.energy_joules, record.tres(ENERGY).output.max) == (1000, Extreme(100, 5, None))
    assert record.tres_table is None


def test_a_step_with_no_tasks_or_figures():
    assert slurm.from_step(StepRecord(state="FAILED", memory=Memory(peak_bytes=7))).total_rss_bytes == 7
    unknown = slurm.unpack(slurm.pack_step(StepRecord()))
    assert unknown.energy_joules is None
    assert set(slurm.stats_strings(unknown).values()) == {None}


def test_every_public_name_is_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/slurm-compatibility.md").read_text()
    names = [*slurm.__all__, *(name for name in vars(AcctRecord) if not name.startswith("_"))]
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", manual)] == []


def test_gpu_tres_add_up_over_a_tasks_gpus_under_the_clusters_own_ids():
    table = [*slurm.STANDARD_TRES, Tres(1002, "gres", "gpumem"), Tres(1001, "gres", "gpuutil")]
    gpus = [Gpu("a", busy_s=8, memory_peak_bytes=300, busy_percent=10, memory_bytes=100)] * 2
    tasks = [Usage(0, gpus=gpus), Usage(1, gpus=[]), Usage(2)]

    def gpu_figures(record):
        tallies = figures(slurm.unpack(slurm.pack(record)))[-1]
        return tallies[1002][0], tallies[1001][0]

    for state, totals in ("RUNNING", (200, 20)), ("COMPLETED", (600, 160)):
        step = StepRecord(state=state, elapsed_s=10, tasks=tasks)
        assert gpu_figures(slurm.from_step(step, tres_table=table)) == ((600, 0, totals[0]), (160, 0, totals[1]))
    assert gpu_figures(slurm.from_usage(tasks[0], tres_table=table)) == ((600, 600, 600), (20, 20, 20))
    assert gpu_figures(slurm.from_usage(tasks[2], tres_table=table)) == ((None,) * 3,) * 2
    assert slurm.from_step(step).tres(1002).input.total is None
