import json
import random
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from jobacct.collector import slurm
from jobacct.collector.cli.main import main
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import CommandTotal, Cpu, Memory, StepRecord, Usage
from jobacct.collector.core.slurm.files import parse_records
from tests.support.slurm_oracle import Oracle, random_record


def step(node, peak):
    cpu, memory = Cpu(1.25, 0.5, 1.75), Memory(peak_bytes=peak)
    return StepRecord(
        job="7", step="0", node=node, state="COMPLETED", cpu=cpu, memory=memory, tasks=[Usage(cpu=cpu, memory=memory)]
    )


A, B = step("a", 100), step("é", 300)
PACKED = slurm.pack_step(A)


def text(record, **changes):
    return json.dumps(record.to_dict() | changes, ensure_ascii=False)


@pytest.fixture
def merge(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def merge(contents, options=""):
        for index, data in enumerate(contents):
            Path(f"in{index}").write_bytes(data.encode() if isinstance(data, str) else data)
        status = main(["merge", *(f"in{index}" for index in range(len(contents))), *options.split()])
        return status, *capfd.readouterr()

    return merge


@pytest.mark.parametrize(
    "contents",
    [
        [text(A), text(B)],
        [f"[{text(A)}, {text(B)}]"],
        [f"\r\n{text(A)}\r\n{text(B)}\r\n"],
        [text(A).encode("utf-8-sig"), json.dumps(B.to_dict(), indent=2).replace("\n", "\r\n")],
        [PACKED, b"\0", slurm.pack_frame(slurm.from_step(B))],
        [PACKED, text(B)],
    ],
    ids=["files", "list", "lines", "windows", "packed", "mixed"],
)
def test_every_form_gives_the_same_totals(merge, contents):
    status, out, err = merge(contents)
    merged = StepRecord.from_dict(json.loads(out))
    assert (status, merged.cpu, merged.memory.peak_bytes) == (0, Cpu(2.5, 1.0, 3.5), 400)
    assert merged.energy.node_joules is None
    assert "need not have coincided" in err


def test_both_outputs_name_the_node_that_set_the_peak(merge):
    assert merge([text(A), text(B)], "--json in0 --pack out -q") == (0, "", "")
    assert [task["node"] for task in json.loads(Path("in0").read_text())["tasks"]] == ["a", "é"]
    assert slurm.unpack(Path("out").read_bytes()).tres(2).input.max == (300, 1, 0)
    assert json.loads(merge([Path("out").read_bytes()])[1])["slurm"]["tres_usage_in_max"] == "1=1750,2=300"


def test_packed_files_merge_as_in_slurm(merge, tmp_path):
    rng = random.Random(3)
    with closing(Oracle(tmp_path)) as oracle:
        for case in range(20):
            packed = [slurm.pack(random_record(rng, extreme=case % 2), oracle.release) for _ in range(3)]
            status, _, err = merge(packed, f"--pack out --slurm-protocol {oracle.release}")
            assert (status, Path("out").read_bytes().hex()) == (0, oracle.aggregate(packed, oracle.version))
            assert ("wrapped" in err) == bool(case % 2)


def test_no_record_stays_no_record(merge):
    assert merge([b"\0", b"\0"], "--pack out -q") == (0, "", "")
    assert Path("out").read_bytes() == b"\0"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (PACKED[:5], "offset 1: it is truncated"),
        (PACKED[:500], "offset 489: it is truncated"),
        (PACKED * 2, "offset 1029"),
        (slurm.pack_frame(slurm.from_step(A))[:500], "offset 500: it is truncated"),
        (slurm.pack_step(A, "20.11"), "--slurm-protocol 20.11"),
        ("JobID|MaxRSS\n7.0|1M\n", "neither JSON nor"),
        (text(A)[:-9], "line 1, column"),
        (text(B).encode("latin-1"), "save the file as UTF-8"),
        *((text(A).encode(encoding), "as UTF-8") for encoding in ("utf-16", "utf-16-le", "utf-16-be")),
        ("[" * 20_000, "nested too deeply"),
        ('{"schema": 1, "uid": ' + "9" * 5000 + "}", "too long a number"),
        ("[]", "no records"),
        ('{"id": 1, "comm": "sh"}', "not a step record"),
        ('{"schema": 1, "job": "1", "job": "2"}', "appears twice"),
        (text(A, schema=2), "upgrade"),
        (text(A, cpu={"user_s": "1"}), "cpu.user_s must be a number"),
        (text(A, elapsed_s=float("nan")), "elapsed_s must be a finite number"),
        (text(A) + text(A, tasks=[{"io": {"read_bytes": -1}}]), "record 2: tasks[0].io.read_bytes is -1"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_bad_input_gets_one_line_and_loses_nothing(merge, data, message):
    Path("out").write_text("earlier")
    status, out, err = merge([text(A), data], "--json out")
    assert (status, out, err.count("\n"), Path("out").read_text()) == (125, "", 1, "earlier")
    assert err.startswith("jobacct: in1: ")
    assert message in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("missing", "cannot read 'missing'"),
        (".", "Is a directory"),
        ("/dev/zero", "limit of 64 MiB"),
        ("--slurm-protocol 17.11", "not a supported Slurm release"),
        ("--json out --pack ./out", "give each its own file"),
        ("--pack out --json nowhere/out", "cannot write"),
    ],
)
def test_bad_arguments(merge, options, message):
    status, _, err = merge([text(A)], options)
    assert status == 125
    assert message in err
    assert not Path("out").exists()


@pytest.mark.parametrize("junk", ["[]", "{}", "[[[{}]]]", '{"schema":1}', "0", "1.5", '"ab"', r'"\\",[]'])
@pytest.mark.parametrize(
    "place", ["[%s]", '{"schema":1,"x":[%s]}', '{"schema":1,"cpu":[%s]}', '{"schema":1,"tasks":[%s]}']
)
def test_dense_junk_is_refused_before_it_is_built(place, junk):
    data = (place % ",".join([junk] * ((8 << 20) // len(junk + ",")))).encode()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="too many for step records of its size"):
            parse_records(data, "26.05")
        assert tracemalloc.get_traced_memory()[1] < 2 * len(data)
    finally:
        tracemalloc.stop()


def test_a_list_is_refused_at_its_first_bad_item():
    data = ("[" + ",".join(['{"a": 1.5, "b": "xy"}'.ljust(100)] * 50_000) + "]").encode()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="record 1: it is not a step record"):
            parse_records(data, "26.05")
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["[%s", "[%s,", "[%s,]", "[,%s]", "[%s 1]", "[%s]]", "[%s}"])
def test_a_broken_list_is_bad_json(form):
    with pytest.raises(InputError, match="bad JSON at line"):
        parse_records((form % text(A)).encode(), "26.05")


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (lambda: '{"schema":1}\n' * 5000, "records and tasks"),
        (lambda: '{"schema":1,"tasks":[' + ",".join(["{}".ljust(50)] * 50_000) + "]}", "records and tasks"),
        (lambda: '{"schema":1' + "".join(f',"{key:x}":0' for key in range(600_000)) + "}", "keys"),
    ],
)
def test_empty_records_and_needless_keys_are_bounded_too(merge, data, kind):
    status, _, err = merge([data()])
    assert (status, f" {kind}, too many" in err) == (125, True)


@pytest.mark.parametrize(
    "record",
    [
        StepRecord(),
        StepRecord(tasks=[Usage(0, 0, "a", 1, cpu=Cpu(0, 0, 0, 0, 0), memory=Memory(*[0] * 10))] * 50),
        StepRecord(commands=[CommandTotal("a", 1, 0, 0, 0, 0)] * 50),
        StepRecord(command=['\\"' + "[{:," * 20_000 + "\\", "[" * 20_000]),
        StepRecord(command=["a"] * 200_000),
    ],
    ids=["bare", "tasks", "commands", "brackets", "arguments"],
)
def test_the_densest_real_records_need_no_allowance(monkeypatch, record):
    monkeypatch.setattr("jobacct.collector.core.slurm.files._ALLOWANCE", 0)
    data = json.dumps([record.to_dict()] * 3, separators=(",", ":")).encode()
    assert parse_records(data, "26.05") == [record] * 3


def test_as_a_filter():
    command = [sys.executable, "-m", "jobacct.collector", "merge", "-", "--pack", "-"]
    assert subprocess.run(command, input=text(A).encode(), capture_output=True, check=True).stdout == PACKED


def test_slurms_zeros_for_no_meter_and_no_times_become_null(merge):
    status, out, _ = merge([slurm.pack_frame(slurm.from_usage(Usage(memory=Memory(peak_bytes=5))))])
    merged = StepRecord.from_dict(json.loads(out))
    assert (status, merged.memory.peak_bytes, merged.energy.node_joules, merged.cpu) == (0, 5, None, Cpu())


@pytest.mark.kernel
@pytest.mark.host
def test_what_run_wrote_merges_alike_from_json_from_packed_and_from_the_history(tmp_path):
    def jobacct(*words, **options):
        command = [sys.executable, "-m", "jobacct.collector", *words]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True, **options).stdout

    for name, tasks, mib in (("a", "2", 20), ("b", "1", 60)):
        outputs = ("--json", f"{name}.json", "--pack", f"{name}.pack")
        jobacct("run", "-q", "--job", "7", "-n", tasks, *outputs, "--", sys.executable, "-c", f"b'x' * ({mib} << 20)")
    a, b = (json.loads((tmp_path / f"{name}.json").read_text()) for name in "ab")
    assert json.loads(jobacct("merge", "a.json")) == a
    assert jobacct("merge", "a.json", "--pack", "-") == (tmp_path / "a.pack").read_bytes()
    assert jobacct("merge", "a.json", "b.json", "--pack", "-") == jobacct("merge", "a.pack", "b.pack", "--pack", "-")
    merged, packed = (json.loads(jobacct("merge", f"a.{kind}", f"b.{kind}")) for kind in ("json", "pack"))
    assert json.loads(jobacct("merge", "-", input=jobacct("acct", "-j", "7", "--json"))) == merged
    for record in (merged, packed):
        assert record["cpu"]["total_s"] == pytest.approx(a["cpu"]["total_s"] + b["cpu"]["total_s"], abs=1e-4)
    assert merged["memory"]["peak_bytes"] == max(a["memory"]["peak_bytes"], b["memory"]["peak_bytes"])
    assert len(merged["tasks"]) == 3
