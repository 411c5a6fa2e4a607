"""GPUs, file systems, the network and the meter's scope in the summary, the tables and the text report."""

import csv
import io
import json
from dataclasses import replace

import pytest

from jobacct.collector.cli import stat
from jobacct.collector.core.record import Energy, Filesystem, Io, Network, Processes, Quality
from jobacct.collector.reports import live
from jobacct.collector.reports.summary import summary
from jobacct.collector.service import comment
from jobacct.collector.step.control_server import Answer
from tests.support.devices import GIB, START, gpu, gpu_step, training
from tests.support.history import HOSTILE, MIB, details_of, jobacct, running, step, store, task


def rows(record):
    return [" ".join(line.split()) for line in summary(record).splitlines()]


def acct(columns, *options):
    return jobacct("acct", "-nP", "-j1", "-o", columns, *options).out.splitlines()


def test_the_summary_of_eight_gpus_and_many_file_systems_is_short():
    record, _ = training([*(gpu(index, 80 + index, 30 + index) for index in range(6)), gpu(6), gpu(7)])
    record.io.filesystems[1:] = [Filesystem(None, "tmpfs", 0, 9 * MIB), Filesystem(None, None, 5 * MIB, 0)]
    record.io.filesystems += [Filesystem(f"/mnt/{n}", "nfs", 2 * MIB, 0) for n in range(62)]
    assert rows(record)[5:13] == [
        "gpu 8 x NVIDIA H100: busy 8m 15s (80% to 85% each), peak 35.0 GiB of 80.0 GiB on one, 148,500.0 J",
        "2 never used: GPU 6, 7",
        "i/o read 800.0 MiB, wrote 100.0 MiB",
        "files /scratch (lustre): read 800.0 MiB, wrote 100.0 MiB",
        "(tmpfs): read 0 B, wrote 9.0 MiB",
        "(others): read 5.0 MiB, wrote 0 B",
        "62 more: 124.0 MiB in all",
        "network sent 100.0 MiB, received 400.0 MiB",
    ]


def test_the_summary_has_no_row_where_there_is_nothing_to_say():
    quiet = step(gpus=[], network=Network(0, 0), io=Io(filesystems=[Filesystem("/", "ext4", 4096, 0)]))
    assert rows(quiet) == rows(step())
    assert "gpu NVIDIA H100: never used" in rows(gpu_step("0", [gpu(0)]))
    gap = Quality(gpu_gap_s=9.0)
    assert "gpu NVIDIA H100: never used" in rows(gpu_step("0", [gpu(0)], quality=Quality(gpu_gap_s=0.5)))
    assert "gpu NVIDIA H100: not seen in use" in rows(gpu_step("0", [gpu(0)], quality=gap))
    assert "H100: busy at least 50.00 s (50%)" in summary(gpu_step("0", [gpu(0, 50, 1)], quality=gap))
    assert "gpu NVIDIA H100: busy unknown, peak 5.0 GiB of 80.0 GiB" in rows(gpu_step("0", [gpu(0, None, 5)]))


@pytest.mark.parametrize(
    ("count", "line", "remark"),
    [
        ("exact", "i/o read 1.0 MiB, wrote 0 B", True),
        ("sampled", "i/o read at least 1.0 MiB, wrote at least 0 B", False),
    ],
)
def test_sampled_io_is_marked_once(count, line, remark):
    record = step(io=Io(MIB, 0), processes=Processes(1))
    record.quality.sources = {"io.read_bytes": "sampled", "io.write_bytes": "sampled", "processes.count": count}
    assert (line in rows(record), "i/o a lower bound" in summary(record)) == (True, remark)
    store(record)
    assert "0 B written; lower bounds" in jobacct("report", "1").out


def test_sampled_traffic_is_marked():
    record = step(network=Network(MIB, 0), quality=Quality(sources={"network.received_bytes": "sampled"}))
    assert "network a lower bound" in summary(store(record))
    assert "1.0 MiB sent; lower bounds" in jobacct("report", "1").out


@pytest.mark.parametrize(
    ("source", "scope", "words"),
    [
        ("rapl", "cpu+dram", "the CPUs and memory"),
        ("rapl+nvml", "cpu+dram+gpu", "the CPUs, memory and GPUs"),
        ("nvml", "gpu", "the GPUs"),
        ("rapl:package", None, "part of the node"),
        ("ipmi:PS1 Power", None, "the metered hardware"),
        ("ipmi,rapl", "node,cpu", "the metered parts of the nodes"),
    ],
)
def test_a_meter_of_part_of_a_node_is_not_called_the_node(tmp_path, source, scope, words):
    record = step(energy=Energy(900.0, 300.0, source=source, scope=scope))
    assert f"energy 300.0 J of 900.0 J used by {words} ({source})" in rows(record)
    store(record)
    assert f"its share of 900.0 J used by {words}" in jobacct("report", "1").out
    jobacct("tree", "1", "--trace", tmp_path / "trace.json")
    assert f'"power of {words}"' in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize(("source", "scope"), [("ipmi", "node"), ("pm_counters", None)])
def test_a_meter_of_the_whole_node_is(source, scope):
    assert f"energy the node's 900.0 J ({source})" in rows(step(energy=Energy(900.0, source=source, scope=scope)))


def test_acct_has_columns_for_each_device():
    store(gpu_step("batch", [gpu(0), gpu(1)], network=Network(0, 0), io=Io(filesystems=[]), start=START - 0.001))
    store(training([gpu(0, 90, 30), gpu(1, 10, 2)])[0])
    assert acct("GPUs,GPUModel,GPUTime,GPUUtil,GPUEff,PeakGPUMem,GPUEnergy,AllocTRES") == [
        "2|2 x NVIDIA H100|00:01:40|50.0%|50.0%|30G|30K|gres/gpu=2",
        "2|2 x NVIDIA H100|00:00:00|0.0%|0.0%|0|0|gres/gpu=2,node=1",
        "2|2 x NVIDIA H100|00:01:40|50.0%|50.0%|30G|30K|gres/gpu=2",
    ]
    assert acct("FSRead,FSWrite,NetSent,NetReceived", "-X") == ["/scratch=800M,/=4K|/scratch=100M|100M|400M"]
    assert acct("Elapsed,GPUUtil,GPUEff", "-XT", "-S", f"uts{int(START) + 50}")[0].endswith("|50.0%|50.0%")


def test_what_is_not_metered_is_blank_and_adds_no_tres():
    store(step())
    assert acct("GPUs,GPUTime,GPUUtil,GPUEff,PeakGPUMem,FSRead,NetSent,EnergyScope") == ["|||||||"] * 2
    assert "gres" not in "".join(acct("ALL"))


def test_tres_usage_sums_each_task_s_gpus():
    gpus = [gpu(0, 90, 30, busy_percent=10, memory_bytes=GIB), gpu(1, 60, 10, busy_percent=20, memory_bytes=GIB)]
    record = gpu_step("0", gpus, tasks=[replace(task(0, 1), gpus=[]), replace(task(1, 1), gpus=gpus)])
    names = [f"TRESUsage{name}" for name in ("InMax", "InMaxTask", "InMin", "InAve", "InTot", "OutTot")]

    def cells(line):
        return [[cell[5:] for cell in column.split(",") if cell.startswith("gres/")] for column in line.split("|")]

    store(record)
    assert cells(acct(",".join(names))[1]) == [
        ["gpumem=40G", "gpuutil=150"],
        ["gpumem=1", "gpuutil=1"],
        ["gpumem=0", "gpuutil=0"],
        ["gpumem=20G", "gpuutil=75"],
        ["gpumem=40G", "gpuutil=150"],
        [],
    ]


def test_stat_and_its_live_view_show_the_latest_reading(monkeypatch):
    record = running(training([gpu(0, 90, 30, busy_percent=25, memory_bytes=GIB), gpu(1)])[0], 100.0)
    monkeypatch.setattr(stat, "ask_steps", lambda *_: [Answer(record, [])])
    cells = jobacct("stat", "-nP", "-o", "TRESUsageInTot,TRESUsageInMax,AllocTRES,GPUUtil,NetSent").out.split("|")
    assert "gres/gpumem=1G,gres/gpuutil=25" in cells[0]
    assert "gres/gpumem=30G,gres/gpuutil=90" in cells[1]
    assert cells[2:] == ["cpu=1,gres/gpu=2,node=1", "45.0%", "100M\n"]
    header, line = (" ".join(text.split()) for text in live._frame([record], {}, 500).plain.split("\n"))
    assert "Recv/s Sent/s GPUs GPU mem Procs" in header
    assert "4.0 MiB 1.0 MiB 0.25/2 1.0 GiB" in line
    assert "Write/s  Procs" in live._frame([step()], {}, 500).plain


def test_names_are_data_in_a_terminal_and_a_spreadsheet():
    record, _ = training([gpu(0, 90, 30, name=f"=1+{HOSTILE}"), replace(gpu(1), index=None, uuid=HOSTILE)])
    record.io.filesystems = [Filesystem(f"/a,b=c|{HOSTILE}", HOSTILE, GIB, GIB)]
    record.energy.scope = HOSTILE
    store(replace(record, gpus=record.gpus[:1]))
    texts = [summary(record), jobacct("report", "1").out, *acct("ALL")]
    assert all(line.isprintable() for text in texts for line in text.split("\n"))
    assert acct("FSRead")[0].startswith(r"/a\x2cb\x3dc\x7c<img")
    ((model,),) = csv.reader(io.StringIO(jobacct("acct", "-nXj1", "--csv", "-o", "GPUModel").out))
    assert model.startswith("'=1+<img")


def test_the_text_report_of_many_gpus_names_the_least_busy():
    for node in range(5):
        store(training([gpu(index, 10 * node + index, 30) for index in range(8)], node_id=node)[0])
    lines = [" ".join(line.split()) for line in jobacct("report", "1").out.splitlines()]
    table = [line for line in lines if "H100" in line]
    assert (len(table), table[0]) == (16, "n5 7 NVIDIA H100 47.00 s 30.0 GiB 80.0 GiB 14.1 kJ 47%")
    assert table[-1].startswith("n1 0 ")
    assert "/scratch lustre 3.9 GiB 500.0 MiB 100%" in lines


def test_merge_and_the_admin_comment_cover_all_nodes(tmp_path):
    paths = [tmp_path / f"{node}.json" for node in range(2)]
    for node, path in enumerate(paths):
        path.write_text(json.dumps(training([gpu(0, 40 + node, 30)], node_id=node)[0].to_dict()))
    assert jobacct("merge", *paths, "--json", tmp_path / "all.json").status == 0
    merged = json.loads((tmp_path / "all.json").read_text())
    assert [(one["node"], one["busy_s"]) for one in merged["gpus"]] == [("n1", 40), ("n2", 41)]
    assert (merged["io"]["filesystems"][0]["read_bytes"], merged["network"]["sent_bytes"]) == (1600 * MIB, 200 * MIB)
    assert f" gpus:2 gpu_busy_s:81.0 gpu_peak_bytes:{30 * GIB} " in comment.summary(step().from_dict(merged), 2)
    assert "gpu" not in comment.summary(step(gpus=[]), 1)


def test_a_thinned_series_keeps_a_spike_of_gpu_memory_and_its_totals():
    def sample(n):
        gpus = [gpu(0, n / 20, 70 if n == 777 else 1), gpu(1, n / 40, 1)]
        return running(record, n / 10, gpus=gpus, network=Network(n, 2 * n))

    record = gpu_step(elapsed_s=200.0)
    store(record, samples=map(sample, range(1, 2000)))
    points = details_of("1").series[:-1]
    assert [point.time_s for point in points if point.gpu_memory_bytes == 71 * GIB] == [pytest.approx(77.7, abs=0.5)]
    assert all(point.gpu_busy_s == pytest.approx(0.75 * point.time_s) for point in points)
    assert all(point.received_bytes == 2 * point.sent_bytes == round(20 * point.time_s) for point in points)
