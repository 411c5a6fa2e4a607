import csv
import json
import math
import os
import signal
import subprocess
import sys
import tracemalloc
from contextlib import closing

import h5py
import pytest

from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.record import (
    Cpu,
    Energy,
    Exit,
    Filesystem,
    Io,
    Memory,
    Network,
    Pressure,
    StepRecord,
    Usage,
)
from jobacct.collector.profiles import open_profile, writer_process
from tests.support.devices import gpu
from tests.support.sensors import helpers
from tests.support.slurm_oracle import installed
from tests.support.steps import wait_until

MIB = 2**20


def sample(seconds, node="n1"):
    """Task 0 uses half a CPU and task 1 a quarter. Each reads 3 MiB a second. Virtual size is unknown."""

    def figures(cpus, tasks=1):
        return {
            "cpu": Cpu(total_s=cpus * seconds, throttled_s=seconds / 10, frequency_khz=2_400_000),
            "memory": Memory(
                current_bytes=tasks * 10 * MIB, interval_peak_bytes=tasks * 50 * MIB, major_faults=seconds
            ),
            "io": Io(read_bytes=tasks * 3 * MIB * seconds),
        }

    return StepRecord(
        job="7",
        step="0",
        node=node,
        start_unix_s=1_700_000_000.0,
        elapsed_s=float(seconds),
        pressure=Pressure(io_some_s=seconds / 4),
        energy=Energy(200.0 * seconds, 50.0 * seconds, 200.0, 1.0, "rapl:package"),
        tasks=[Usage(0, **figures(0.5)), Usage(1, **figures(0.25))],
        **figures(0.75, 2),
    )


def with_devices(seconds, mount="/scratch"):
    """Task 0 keeps one GPU 80% busy, and holds 2 GiB on it. The other GPU is idle, and so is "/" after its start."""
    record = sample(seconds)
    record.gpus = [gpu(0, 0.8 * seconds, 2), gpu(1)]
    record.tasks[0].gpus, record.tasks[1].gpus = record.gpus[:1], []
    record.io.filesystems = [Filesystem(mount, "nfs", 5 * MIB * seconds, 0), Filesystem("/", "ext4", MIB, 0)]
    record.network = Network(MIB * seconds, 2 * MIB * seconds)
    return record


def write(path, *records):
    profile = open_profile(path)
    profile.started(records[0])
    for record in records[1:-1]:
        profile.sampled(record)
    profile.finished(records[-1])
    profile.close()
    return path


def writer_of(path):
    return "hdf5_main" if path.suffix == ".h5" else "text_main"


def count_samples(path):
    if path.suffix != ".h5":
        return sum(row["Series"] == "Step" for row in json_rows(path))
    with h5py.File(path) as file:
        return len(file["n1/Step"])


def json_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_json_lines_hold_slurms_fields_and_ours(tmp_path):
    rows = json_rows(write(tmp_path / "p.jsonl", *map(sample, (0, 2, 6))))
    assert [(row["Series"], row["Task"]) for row in rows] == [
        ("Step", None),
        ("Task", 0),
        ("Task", 1),
        ("Energy", None),
    ] * 2
    assert rows[5] == {
        **{"Job": "7", "Step": "0", "Node": "n1", "Series": "Task", "Task": 0},
        **{"ElapsedTime": 6, "EpochTime": 1_700_000_006, "CPUFrequency": 2_400_000, "CPUTime": 2, "CPUUtilization": 50},
        **{"RSS": 10240, "VMSize": None, "Pages": 6, "ReadMB": 12, "WriteMB": None, "PeakRSS": 51200},
    }
    assert (rows[4]["CPUThrottled"], rows[4]["IOPressure"], rows[4]["MemoryPressure"]) == (0.4, 1, None)
    assert [rows[7][key] for key in ("Power", "NodeJoules", "Joules", "Coverage")] == [200, 1200, 300, 1]


def test_intervals_add_up_across_a_missing_reading_and_an_ended_task_stops(tmp_path):
    records = [sample(seconds) for seconds in (100, 102, 104, 106, 108)]
    records[2].tasks[0].cpu.total_s = None
    for record in records[3:]:
        record.tasks[1].exit = Exit(code=0)
    rows = json_rows(write(tmp_path / "p.jsonl", *records))
    first = [(row["CPUTime"], row["CPUUtilization"]) for row in rows if row["Task"] == 0]
    assert first == [(1, 50), (None, None), (2, 50), (1, 50)]
    assert [row["ElapsedTime"] for row in rows if row["Task"] == 1] == [102, 104, 106]


def test_what_was_used_before_an_attach_is_in_no_interval(tmp_path):
    records = [sample(seconds) for seconds in (100, 102)]
    for record in records:
        record.elapsed_s -= 99
    rows = json_rows(write(tmp_path / "p.jsonl", StepRecord(elapsed_s=0.0), *records))
    figures = [(row["CPUTime"], row["CPUUtilization"]) for row in rows if row["Series"] != "Energy"]
    assert figures == [(None, None)] * 3 + [(1.5, 75), (1, 50), (0.5, 25)]


def test_csv_leaves_the_unknown_empty_and_names_inert(tmp_path):
    with write(tmp_path / "p.CSV", sample(0), sample(2, node='=cmd,"x"\n\udcff')).open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["CPUTime"], row["VMSize"], row["Power"]) for row in rows[2:]] == [("0.5", "", ""), ("", "", "200")]
    assert rows[0]["Node"] == '\'=cmd,"x"\\n\\xff'


def test_influx_lines(tmp_path):
    lines = write(tmp_path / "p.influx", sample(0), sample(2, node="a b,c=d\n\\")).read_text().splitlines()
    ending = r"host=a\ b\,c\=d/n/ value={} 1700000002000000000"
    assert f"RSS,job=7,step=0,task=1,{ending.format(10240)}" in lines
    assert f"StepRSS,job=7,step=0,task=Step,{ending.format(20480)}" in lines
    assert f"Power,job=7,step=0,task=Energy,{ending.format(200)}" in lines
    assert not [line for line in lines if "VMSize" in line]


def test_hdf5_has_slurms_layout(tmp_path):
    with h5py.File(write(tmp_path / "p.h5", *map(sample, (0, 2, 6)))) as file:
        node = file["n1"]
        assert (list(node.attrs["Number of Tasks"]), list(node.attrs["Node Name"])) == ([2], [b"n1"])
        task = node["Tasks/1"][:]
        assert task.dtype.names[:4] == ("ElapsedTime", "EpochTime", "CPUFrequency", "CPUTime")
        assert (list(task["ElapsedTime"]), list(task["CPUTime"])) == ([2, 6], [0.5, 1])
        assert task["VMSize"][0] == 2**64 - 2
        assert math.isnan(task["WriteMB"][0])
        assert list(node["Energy"]["Power"]) == [200, 200]


def test_slurms_sh5util_merges_and_extracts_it(tmp_path):
    (tmp_path / "root").mkdir()
    write(tmp_path / "root/7_0_n1.h5", *map(with_devices, (0, 2, 6)))
    conf = tmp_path / "slurm.conf"
    conf.write_text(f"ClusterName=c\nSlurmctldHost=localhost\nPluginDir={installed()[0].parent}\n")
    common = ["sh5util", "-j", "7", "-p", tmp_path, "--user", "root"]
    for arguments in (
        ["-S", "-o", "job.h5"],
        ["-E", "-i", "job.h5", "-l", "Node:TimeSeries", "-s", "Tasks", "-o", "t.csv"],
        *(
            ["-E", "-i", "job.h5", "-l", "Node:TimeSeries", "-s", series, "-o", f"{series}.csv"]
            for series in ("Network", "Filesystem")
        ),
    ):
        subprocess.run([*common, *arguments], cwd=tmp_path, env=os.environ | {"SLURM_CONF": str(conf)}, check=True)
    with (tmp_path / "t.csv").open() as file:
        rows = [(row["Series"], float(row["CPUTime"]), row["RSS"]) for row in csv.DictReader(file)]
    assert rows == [("0", 1, "10240"), ("0", 2, "10240"), ("1", 0.5, "10240"), ("1", 1, "10240")]
    for series, field, expected in ("Network", "InMB", [4, 8]), ("Filesystem", "ReadMB", [10, 20]):
        with (tmp_path / f"{series}.csv").open() as file:
            assert [float(row[field]) for row in csv.DictReader(file)] == expected


def test_devices_have_rows_of_their_own_and_the_older_columns_keep_their_places(tmp_path):
    with write(tmp_path / "p.csv", *map(with_devices, (0, 2, 6))).open() as file:
        reader = csv.DictReader(file)
        rows = [row for row in reader if row["ElapsedTime"] == "6.0"]
    assert (reader.fieldnames.index("Coverage"), reader.fieldnames[26]) == (25, "GPUMemMB")
    shown = ("Series", "Device", "GPUMemMB", "GPUUtilization", "ReadMB", "InMB", "OutMB")
    assert [",".join(map(row.get, shown)) for row in rows] == [
        "Step,,2048.0,80.0,24.0,,",
        "Task,,2048.0,80.0,12.0,,",
        "Task,,0.0,0.0,12.0,,",
        "Energy,,,,,,",
        "Network,,,,,8.0,4.0",
        "Filesystem,/scratch,,,20.0,,",
        "GPU,GPU-0,2048.0,80.0,,,",
        "GPU,GPU-1,0.0,0.0,,,",
    ]


def test_a_mount_point_is_data_in_every_format(tmp_path):
    records = [with_devices(seconds, "=a b,c\n\udcff") for seconds in (0, 2)]
    assert ""","'=a b,c\\n\\xff"\n""" in write(tmp_path / "p.csv", *records).read_text()
    assert json_rows(write(tmp_path / "p.jsonl", *records))[5]["Device"] == "=a b,c\n\udcff"
    lines = write(tmp_path / "p.influx", *records).read_text().splitlines()
    assert r"FilesystemReadMB,job=7,step=0,task=Filesystem,host=n1,device=\=a\ b\,c/n/xff value=10.0" in "".join(lines)
    assert [line.split(",")[3] for line in lines if line.startswith(("ReadMB", "GPUMemMB"))] == ["task=0"] * 2 + [
        "task=1"
    ] * 2
    with h5py.File(write(tmp_path / "p.h5", *records)) as file:
        assert list(file["n1/Filesystem/0"].attrs["Device"]) == [rb"=a b,c\n\xff"]
        assert (list(file["n1/GPU/0"]["GPUUtilization"]), list(file["n1/Tasks/0"]["GPUMemMB"])) == ([80], [2048])


def test_memory_stays_flat(tmp_path):
    profile = open_profile(tmp_path / "p.csv")
    profile.started(sample(0))
    tracemalloc.start()
    try:
        held = []
        for seconds in range(1, 1001):
            profile.sampled(sample(seconds))
            if seconds in (200, 1000):
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        profile.close()
    assert held[1] - held[0] < 16_000


def in_child(path, code):
    start = """import os, resource, sys
from jobacct.collector.profiles import open_profile
from jobacct.collector.core.record import *
def sample(seconds): return StepRecord(node="n1", elapsed_s=seconds, cpu=Cpu(total_s=seconds), tasks=[Usage()])
profile = open_profile(sys.argv[1])
"""
    return subprocess.run([sys.executable, "-c", start + code, path], capture_output=True, text=True)


@pytest.mark.parametrize("extension", ["csv", "jsonl", "influx", "h5"])
def test_a_killed_writer_leaves_every_sample(tmp_path, extension):
    path = tmp_path / f"p.{extension}"
    code = "profile.started(sample(0))\nfor s in range(1, 101): profile.sampled(sample(s))\nos.kill(os.getpid(), 9)"
    assert in_child(path, code).returncode == -9
    wait_until(lambda: not helpers(writer_of(path)))
    if extension != "h5":
        assert path.read_text().count("\n") == {"csv": 201, "jsonl": 200, "influx": 200}[extension]
        return
    with h5py.File(path) as file:
        assert list(file["n1/Step"]["ElapsedTime"]) == list(range(1, 101))


@pytest.mark.parametrize("extension", ["jsonl", "h5"])
def test_a_file_that_cannot_grow_is_reported(tmp_path, extension):
    path = tmp_path / f"p.{extension}"
    code = """resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
profile.started(sample(0))
for s in range(1, 1000): profile.sampled(sample(s))
profile.finished(sample(1000))"""
    assert "ends early: File too large" in in_child(path, code).stderr
    if extension == "jsonl":
        assert len(json_rows(path)) > 10


def test_a_bad_path_is_refused_and_an_old_file_stays_until_the_step_starts(tmp_path):
    with pytest.raises(InputError, match=r"end its name in \.csv"):
        open_profile(tmp_path / "p.xlsx")
    with pytest.raises(InputError, match="No such file"):
        open_profile(tmp_path / "missing/p.csv")
    (tmp_path / "p.csv").write_text("old")
    open_profile(tmp_path / "p.csv").close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["step.jsonl", "step.h5"])
def test_a_stalled_writer_holds_up_no_sample_and_misses_none(tmp_path, monkeypatch, name):
    monkeypatch.setattr(writer_process, "PIPE_BYTES", 4096)
    with closing(open_profile(path := tmp_path / name)) as profile:
        profile.started(sample(0))
        (writer,) = wait_until(lambda: helpers(writer_of(path)))
        writer.suspend()
        try:
            for second in range(1, 200):
                profile.sampled(sample(second))
        finally:
            writer.resume()
        if name == "step.jsonl":  # with no further sample to push them on
            wait_until(lambda: path.read_text().count("\n") == 199 * 4)
        profile.finished(sample(200))
    assert count_samples(path) == 200


@pytest.mark.parametrize("name", ["step.jsonl", "step.h5"])
def test_a_signal_to_the_whole_job_leaves_the_profile_its_end(tmp_path, name):
    with closing(open_profile(path := tmp_path / name)) as profile:
        profile.started(sample(0))
        (writer,) = wait_until(lambda: helpers(writer_of(path)))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            writer.send_signal(number)
        profile.finished(sample(1))
    assert count_samples(path) == 1


@pytest.mark.parametrize("name", ["step.jsonl", "step.h5"])
def test_a_forked_child_does_not_keep_the_profile_from_ending(tmp_path, name):
    code = """profile.started(sample(0))
held, holding = os.pipe()
if os.fork() == 0:
    os.close(holding), os.read(held, 1), os._exit(0)
profile.finished(sample(1))"""
    assert in_child(tmp_path / name, code).stderr == ""
    assert count_samples(tmp_path / name) == 1


@pytest.mark.parametrize("samples", [200, 5000], ids=["at the end", "meanwhile"])
def test_a_reader_that_never_reads_ends_the_profile(tmp_path, monkeypatch, samples):
    monkeypatch.setattr(writer_process, "MOST_BACKLOG", 10_000)
    monkeypatch.setattr(writer_process, "PATIENCE_S", 0.1 if samples == 200 else 3600)
    os.mkfifo(path := tmp_path / "step.jsonl")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)), closing(open_profile(path)) as profile:
        profile.started(sample(0))
        with pytest.raises(JobacctError, match=r"ends early: .* its reader does not keep up"):
            for second in range(1, samples):
                profile.sampled(sample(second))
            profile.finished(sample(samples))
    wait_until(lambda: not helpers("text_main"))
