import csv
import io
import json
import os
import subprocess
import time
from datetime import datetime

import pytest

from jobacct.collector.core.hostlist import parse_nodes
from jobacct.collector.core.record import Exit, Limits
from jobacct.collector.reports.sacct_times import parse_time
from tests.support.history import HOSTILE, MIB, jobacct, step, store, task
from tests.support.steps import JOBACCT

T = datetime(2026, 3, 1, 8).timestamp()


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.delenv("SACCT_FORMAT", raising=False)
    limits = Limits(mem_bytes=1024 * MIB, cpus=2, time_s=3600)
    return [
        store(record, max_age_days=0)
        for record in (
            step("1", "0", start=T, elapsed_s=100.5, cpu_s=150.75, peak_mib=512, limits=limits),
            step("2", "0", start=T + 3600, state="FAILED", exit=Exit(3)),
            step("2", "1", start=T + 3700, tasks=[task(0, 1, 10)]),
            step("2", "1", start=T + 3701, node="n2", tasks=[task(1, 7, 30)]),
        )
    ]


def cells(*arguments):
    result = jobacct("acct", "-nP", *arguments)
    assert (result.status, result.err) == (0, "")
    return result.out.splitlines()


def test_the_default_table_is_saccts(jobs):
    assert jobacct("acct", "-j", "1").out.splitlines() == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        "1                  work                                2  COMPLETED      0:0 ",
        "1.0                work                                2  COMPLETED      0:0 ",
    ]


def test_accounting_columns(jobs):
    columns = "Start,End,Elapsed,ElapsedRaw,CPUTime,TotalCPU,MaxRSS,NTasks,ReqMem,Timelimit,AllocTRES,CPUEff,MemEff"
    times = "2026-03-01T08:00:00|2026-03-01T08:01:40|00:01:40|100|00:03:20|02:30.750"
    assert cells("-j", "1", "-o", columns) == [
        f"{times}|||1G|01:00:00|cpu=2,mem=1G,node=1|75.0%|50.0%",
        f"{times}|512M|1|1G||cpu=2,mem=1G,node=1|75.0%|50.0%",
    ]
    assert cells("-j", "1.0", "-o", "MaxRSS,ReqMem", "--units=G")[1] == "0.50G|1G"
    assert cells("-j", "1.0", "-o", "MaxRSS,ReqMem", "--noconvert")[1] == "536870912|1024M"


def test_a_step_over_two_nodes_names_the_node_and_rank_of_its_maxima(jobs):
    columns = "JobID,State,ExitCode,NNodes,MaxRSS,MaxRSSNode,MaxRSSTask,MinCPUNode"
    assert cells("-j", "2.1", "-o", columns) == ["2|FAILED|3:0|2||||", "2.1|COMPLETED|0:0|2|30M|n2|1|n1"]
    assert cells("-j", "2.1", "--per-node", "-o", "NodeList")[1:] == ["n1", "n2"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-S", "2026-03-01"], "1 2"),
        (["-S", "2026-03-01T08:01"], "1 2"),
        (["-S", "2026-03-01T08:02"], "2"),
        (["-E", "2026-03-01T08:30"], "1"),
        (["-j", "2,1"], "1 2"),
        (["-j", "1,2", "-s", "f,pd"], "2"),
        (["-j", "1,2", "--state=completed"], "1"),
        (["-j", "1,2", "-u", os.geteuid()], "1 2"),
        (["-j", "1,2", "--name", "other"], ""),
        (["-j", "2.5,3"], ""),
        (["-j", "1,", "-j", "2", "-s", "F", "-s", "CD", "-L"], "1 2"),
        (["--start=2026-03-01", "--end=2026-03-01T08:30"], "1"),
        (["-E", "2026-03-01T08:01", "-s", "CD"], ""),
        (["-S", "2026-03-01T08:01", "-E", "2026-03-01T08:02", "-s", "CD"], "1"),
        (["-S", "2026-03-01T08:01", "-E", "2026-03-01T08:01", "-s", "R"], "1"),
        (["-j", "1,2", "-s", "R"], ""),
        (["-j", "1,2", "-N", "n[2-5]"], "2"),
        (["-j", "1,2", "-i", "1"], "1"),
        (["-j", "1,2", "-I", "3-9"], ""),
    ],
)
def test_filters(jobs, arguments, expected):
    assert cells("-X", "-o", "JobID", *arguments) == expected.split()


def test_node_lists():
    assert parse_nodes("login,n[08-10,3],r[1-2]n[1-2]x") == [
        *("login", "n08", "n09", "n10", "n3", "r1n1x", "r1n2x", "r2n1x", "r2n2x")
    ]


@pytest.fixture
def script():
    """The rows that the tests expect of it are what sacct 22.05 printed for such a job."""
    for record in (
        step("9", "batch", start=T, elapsed_s=15, cpu_s=6, limits=Limits(cpus=2)),
        step("9", "0", start=T + 1, elapsed_s=1, cpu_s=0, state="FAILED", exit=Exit(3)),
        step("9", "1", start=T + 2, elapsed_s=8, cpu_s=0),
        step("9", "2", start=T + 10, elapsed_s=1, cpu_s=0, state="CANCELLED", exit=Exit(signal=9)),
    ):
        store(record, max_age_days=0)


def test_the_derived_exit_code_is_the_highest_of_the_steps_without_the_script(script):
    store(step("8", "batch", start=T - 1, state="FAILED", exit=Exit(4)), max_age_days=0)
    assert cells("-j", "8,9.0", "-o", "JobID,ExitCode,DerivedExitCode") == [
        *("8|4:0|0:0", "8.batch|4:0|", "9|0:0|3:0", "9.0|3:0|")
    ]


def test_a_window_leaves_out_other_steps_and_truncates_only_times(script, monkeypatch):
    monkeypatch.setenv("SLURM_TIME_FORMAT", "%S")
    window = ("-S", "2026-03-01T08:00:06", "-E", "2026-03-01T08:00:12", "-o", "JobID,Start,End,ElapsedRaw")
    assert cells(*window) == ["9|00|15|15", "9.batch|00|15|15", "9.1|02|10|8", "9.2|10|11|1"]
    assert cells(*window, "-T") == ["9|06|12|6", "9.batch|06|12|6", "9.1|06|10|4", "9.2|10|11|1"]
    assert cells(*window, "-TXo", "Submit,CPUTimeRAW,TotalCPU,CPUEff") == ["9|06|12|6|00|12|00:00:06|20.0%"]


def test_the_schedulers_columns_keep_their_places(jobs):
    assert cells("-Xj1", "-o", "JobID,Reserved,Planned,WCKey,AdminComment,Constraints", "-b") == [
        "1||||||1|COMPLETED|0:0"
    ]


def test_the_spool_folder_can_come_from_a_named_file(tmp_path):
    (tmp_path / "site.toml").write_text('spool = "away"')
    assert f"spool folder {tmp_path}/away" in jobacct("acct", "--config", tmp_path / "site.toml").err


def test_the_default_window_starts_at_midnight():
    store(step("old", start=time.time() - 2 * 86400))
    store(step("new", elapsed_s=600, start=time.time()))
    assert cells("-Xo", "JobID") == ["new"]


def test_json_is_a_list_of_the_records(jobs):
    assert json.loads(jobacct("acct", "-j", "1", "--json").out) == [jobs[0].to_dict()]
    assert [record["step"] for record in json.loads(jobacct("acct", "-j", "2", "--json").out)] == ["0", "1"]
    assert json.loads(jobacct("acct", "-j", "9", "--json").out) == []


@pytest.mark.parametrize("columns", [["-l"], ["-b"], ["--usage"], ["-o", "ALL"]])
def test_every_set_of_columns_prints(jobs, columns):
    header, *rows = jobacct("acct", "-P", "-j", "1,2", *columns).out.splitlines()
    assert [row.count("|") for row in rows] == [header.count("|")] * 5


def test_names_stay_text():
    store(step(command=["=cmd|' C calc'!A0,", HOSTILE]))
    rows = list(csv.reader(io.StringIO(jobacct("acct", "-j1", "--csv", "-o", "JobID,JobName,SubmitLine").out)))
    assert [row[:2] for row in rows[:2]] == [["JobID", "JobName"], ["1", "'=cmd|' C calc'!A0,"]]
    for arguments in (["--csv"], ["-P"], []):
        lines = jobacct("acct", "-j1", "-n", "-o", "SubmitLine%200", *arguments).out.split("\n")
        assert len(lines) == 3
        assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize(
    "arguments",
    [
        ["-S", "soon"],
        ["-s", "DONE"],
        ["-o", "Nope"],
        ["-j", "../x"],
        ["-u", "no such"],
        ["-S", "now", "-E", "now-1"],
        ["-j", ","],
        ["-W", "key"],
        ["-T", "--json"],
        ["-i", "3-2"],
        ["-N", "n[1-"],
        ["-N", "n[1-9999]m[1-9999]"],
    ],
)
def test_bad_options_get_one_line(arguments):
    result = jobacct("acct", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (125, "", 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2026-01-02T03:04:05", (1, 2, 3, 4, 5)),
        ("2026-01-02 03:04", (1, 2, 3, 4)),
        ("01/02/26-03:04", (1, 2, 3, 4)),
        ("01.02", (1, 2)),
        ("0102", (1, 2)),
        ("010226", (1, 2)),
        ("7:30", (3, 10, 7, 30)),
        ("7:30 PM", (3, 10, 19, 30)),
        ("noon", (3, 10, 12)),
        ("midnight", (3, 10)),
        ("now-90", (3, 10, 8, 58, 30)),
        ("now-2hours", (3, 10, 7)),
        ("now+1day", (3, 11, 9)),
    ],
)
def test_times(text, expected):
    assert parse_time(text, datetime(2026, 3, 10, 9)) == datetime(2026, *expected).timestamp()


def test_saccts_columns_can_be_shortened_as_in_sacct(jobs):
    header = jobacct("acct", "-j1", "-P", "-o", "job,jobn,part,time%20,elapsed,alloc,exit,cpu,maxvm,node").out.split()[
        0
    ]
    assert header == "JobID|JobName|Partition|Timelimit|Elapsed|AllocCPUS|ExitCode|CPUTime|MaxVMSize|NodeList"


def test_a_spool_folder_that_is_away_fails_the_query_after_its_rows():
    store(step("1"))
    for command in ("acct", "-nPX", "-j1", "-oJobID"), ("report", "1"), ("tree", "1"):
        status, out, err = jobacct(*command, "--spool", "/nonexistent")
        assert (status, "1" in out, err.count("\n")) == (125, True, 1)
        assert "other nodes' steps are missing" in err


@pytest.mark.parametrize("command", ["acct --csv", "acct", "acct --json", "tree 1", "report 1", "stat", "config"])
def test_a_closed_output_is_one_line_and_no_traceback(command):
    store(step("1"))
    done = subprocess.run(["sh", "-c", f'"$0" {command} >&-', *JOBACCT], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert "standard output is closed" in done.stderr


def test_an_exit_that_nobody_saw_is_blank_whatever_the_state():
    store(step("1", state="OUT_OF_MEMORY", exit=Exit(), end_unix_s=None))
    assert cells("-j1", "-Xo", "State,ExitCode,DerivedExitCode") == ["OUT_OF_MEMORY||"]


def test_a_job_that_may_be_in_a_folder_that_is_away_is_not_said_to_be_missing():
    status, _, err = jobacct("report", "77", "--spool", "/nonexistent")
    assert (status, "not in the history" in err) == (125, False)
