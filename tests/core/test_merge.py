import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.merge import merge_records
from jobacct.collector.core.record import (
    CommandTotal,
    Cpu,
    Energy,
    Exit,
    Filesystem,
    Gpu,
    Io,
    Limits,
    Memory,
    Pressure,
    Quality,
    StepRecord,
    Usage,
)


def part(node="a", step="0", start=0, end=10, peak=100, joules=None, **more):
    usual = {
        "job": "7",
        "state": "COMPLETED",
        "exit": Exit(code=0),
        "elapsed_s": None if None in (start, end) else end - start,
        "memory": Memory(peak_bytes=peak),
        "energy": Energy(node_joules=joules),
        "limits": Limits(mem_bytes=1000, time_s=60),
        "quality": Quality(tracker="bpf", lost_events=1, sources={"memory.peak_bytes": "exact"}),
        "tasks": [Usage()],
    }
    return StepRecord(node=node, step=step, start_unix_s=start, end_unix_s=end, **usual | more)


def says_summed(record):
    return any("need not have coincided" in note and "memory.peak_bytes" in note for note in record.quality.notes)


def test_the_nodes_of_a_step():
    first = part("a", cpu=Cpu(3, 0, 3, frequency_khz=1000), joules=5, tasks=[Usage(2), Usage(0)])
    second = part("b", start=500, end=512, cpu=Cpu(1, 0, 1, frequency_khz=3000), joules=6, tasks=[Usage(1)])
    first.pressure, second.pressure = Pressure(io_some_s=2), Pressure(io_some_s=3)
    merged = merge_records([first, second])
    assert (merged.job, merged.step, merged.node, merged.elapsed_s) == ("7", "0", "a,b", 12)
    assert merged.cpu == Cpu(4, 0, 4, frequency_khz=1500)
    assert (merged.memory.peak_bytes, merged.energy.node_joules, merged.pressure.io_some_s) == (200, 11, 3)
    assert merged.limits == Limits(mem_bytes=2000, time_s=60)
    assert [(task.task_id, task.node, task.node_id) for task in merged.tasks] == [(0, "a", 0), (1, "b", 1), (2, "a", 0)]
    assert says_summed(merged)
    assert merged.quality.sources == {"memory.peak_bytes": "attributed"}
    assert (merged.quality.tracker, merged.quality.lost_events) == ("bpf", 2)


def test_node_ids_that_a_launcher_gave_are_kept():
    merged = merge_records([part("a", tasks=[Usage(0, 9)]), part("b", tasks=[Usage(1, 4)])])
    assert [task.node_id for task in merged.tasks] == [9, 4]


@pytest.mark.parametrize(
    ("spans", "peak", "elapsed_s"),
    [
        ([(0, 10), (10, 20), (25, 30)], 400, 25),
        ([(0, 30), (5, 10), (20, 25)], 500, 30),
        ([(0, 10), (5, 20), (7, 8)], 700, 20),
        ([(0, 10), (20, 30), (5, 5)], 500, 20),
        ([(0, None), (10, 20), (25, 30)], 500, None),
        ([(None, None), (10, 20), (25, 30)], 500, None),
        ([(50, 40), (10, 20), (25, 30)], 500, None),
    ],
)
def test_only_steps_that_may_have_overlapped_add_their_peaks(spans, peak, elapsed_s):
    merged = merge_records(part("a", str(n), *span, peak=100 << n) for n, span in enumerate(spans))
    assert (merged.step, merged.memory.peak_bytes, merged.elapsed_s) == ("", peak, elapsed_s)
    assert says_summed(merged) == (peak > 400)
    assert (merged.quality.sources["memory.peak_bytes"] == "exact") == (peak == 400)


@pytest.mark.parametrize(
    ("span", "joules", "estimated"), [((10, 20), 140, False), ((2, 6), 100, False), ((5, 15), 120, True)]
)
def test_a_nodes_energy_is_counted_once(span, joules, estimated):
    merged = merge_records([part(joules=100), part("a", "1", *span, joules=40)])
    assert merged.energy.node_joules == joules
    assert any("estimate" in note for note in merged.quality.notes) == estimated


def test_unknown_stays_unknown():
    merged = merge_records([part("a", joules=50, cpu=Cpu(total_s=1)), part("b", peak=None, limits=Limits())])
    assert (merged.cpu, merged.memory, merged.energy, merged.limits) == (Cpu(), Memory(), Energy(), Limits())
    assert merged.quality.notes == ["energy.node_joules is unknown on 1 of 2 nodes; the others used 50 J"]


def test_the_worst_ending_stands():
    failed, lost = part("b", state="FAILED", exit=Exit(code=3)), part("c", state="LOST", exit=Exit())
    lost.quality = Quality(complete=False, notes=["the collector was killed"])
    merged = merge_records([part(), lost, failed])
    assert (merged.state, merged.exit, merged.quality.complete) == ("FAILED", Exit(code=3), False)
    assert "7.0 on c: the collector was killed" in merged.quality.notes
    assert merge_records([part(), lost]).state == "LOST"


def test_only_running_steps_hold_memory():
    running = part("a", "1", 5, None, state="RUNNING", exit=Exit(), elapsed_s=15, memory=Memory(100, 30))
    merged = merge_records([part(state="FAILED", exit=Exit(code=1)), running])
    assert (merged.state, merged.exit, merged.end_unix_s) == ("RUNNING", Exit(), None)
    assert (merged.memory.current_bytes, merged.elapsed_s) == (30, 20)


def test_commands_merge_by_name():
    first = part("a", commands=[CommandTotal("cc", 2, 3.0, 50, 1, 1), CommandTotal("ld", 1, 2.0, 70, 1, None)])
    merged = merge_records([first, part("b", commands=[CommandTotal("ld", 4, 2.0, 60, 1, 1)])])
    assert merged.commands == [CommandTotal("ld", 5, 4.0, 70, 2, None), first.commands[0]]


def test_scripts_keep_their_own_totals():
    first = part("a", commands=[CommandTotal("sh", 2, 3.0, script="a.sh"), CommandTotal("sh", 1, 2.0)])
    second = part("b", commands=[CommandTotal("sh", 1, 1.0, script="b.sh"), CommandTotal("sh", 1, 1.0, script="a.sh")])
    totals = merge_records([first, second]).commands
    assert [(total.script, total.count, total.cpu_s) for total in totals] == [
        ("a.sh", 3, 4),
        (None, 1, 2),
        ("b.sh", 1, 1),
    ]


def test_one_record_and_none():
    assert merge_records([part()]) == part()
    assert "7.0 on a was given 2 times, and is counted as often" in merge_records([part(), part()]).quality.notes
    with pytest.raises(InputError):
        merge_records([])


seconds = st.integers(0, 50_000).map(lambda ms: ms / 1000)
parts = st.builds(
    lambda node, step, start, length, peak, cpu_s: part(
        node, step, start, start + length, peak, 7 * length, cpu=Cpu(total_s=cpu_s, frequency_khz=peak)
    ),
    *(st.sampled_from("ab"), st.sampled_from("012"), seconds, seconds, st.integers(0, 999), seconds),
)


@given(st.lists(parts, min_size=2, max_size=6), st.randoms(use_true_random=True))
def test_totals_do_not_depend_on_order(records, rng):
    before = copy.deepcopy(records)
    one, other = merge_records(records), merge_records(rng.sample(records, len(records)))
    assert (one.cpu, one.memory, one.limits, one.elapsed_s) == (other.cpu, other.memory, other.limits, other.elapsed_s)
    assert one.energy.node_joules == pytest.approx(other.energy.node_joules)
    assert StepRecord.from_dict(one.to_dict()) == one

    # Merging in stages may loosen the bound on the peak, but must not fall below it.
    staged = merge_records([merge_records(records[:2]), *records[2:]])
    assert staged.cpu.total_s == pytest.approx(one.cpu.total_s)
    assert one.memory.peak_bytes <= staged.memory.peak_bytes <= sum(record.memory.peak_bytes for record in records)

    one.tasks[0].cpu.total_s = one.exit.code = -1
    assert records == before


def test_no_figure_of_the_record_is_dropped():
    sections = ("cpu", "memory", "io", "network", "processes", "pressure", "energy", "limits")
    data = part(suspended_s=1).to_dict()
    for section in sections:
        data[section] = {key: "x" if key in ("source", "model", "scope") else 1 for key in data[section]}
    data["memory"] |= {"peak_processes": [{"comm": "x"}], "hugetlb_charged": True}
    data["io"]["filesystems"] = []
    large = data | {"node": "b", "memory": data["memory"] | {"peak_bytes": 100}}
    merged = merge_records([StepRecord.from_dict(data), StepRecord.from_dict(large)]).to_dict()
    assert [(section, key) for section in sections for key, value in merged[section].items() if value is None] == []


def test_file_systems_add_up_by_mount():
    first = part("a", io=Io(filesystems=[Filesystem("/home", "nfs4", 5, 1), Filesystem("/tmp", "ext4", 0, 2)]))
    second = part("b", io=Io(filesystems=[Filesystem("/tmp", "ext4", 10, 0), Filesystem("/tmp", "tmpfs", 1, 0)]))
    assert merge_records([first, second]).io.filesystems == [
        Filesystem("/tmp", "ext4", 10, 2),
        Filesystem("/home", "nfs4", 5, 1),
        Filesystem("/tmp", "tmpfs", 1, 0),
    ]
    assert merge_records([first, part("b")]).io.filesystems is None


def test_a_gpu_is_listed_once_with_what_its_steps_held_together():
    def using(step, start, end, peak, **more):
        gpu = Gpu("GPU-1", busy_s=2, memory_peak_bytes=peak, joules=100, **more)
        return part("a", step, start, end, gpus=[gpu], quality=Quality(sources={"gpus.busy_s": "sampled"}))

    steps = [using("batch", 0, 30, 1, allocated=True), using("0", 5, 10, 20), using("1", 15, 20, 300)]
    merged = merge_records([*steps, part("no-gpu-here")])
    assert merged.gpus == [Gpu("GPU-1", node="a", allocated=True, busy_s=6, memory_peak_bytes=301, joules=300)]
    assert merged.quality.sources == {"gpus.busy_s": "sampled"}
    assert [note for note in merged.quality.notes if "upper bounds" in note][-1].endswith(": gpus.memory_peak_bytes")
    assert not any("gpus" in note for note in merge_records(steps[1:]).quality.notes)
    assert merge_records([part("a"), part("b")]).gpus is None
