import json
from collections import defaultdict
from itertools import pairwise

import pytest

from jobacct.collector.core.record import CommandTotal, Cpu, Quality
from jobacct.collector.history import offspring
from tests.support.history import HOSTILE, MIB, jobacct, process, running, step, store


@pytest.fixture
def build():
    processes = [
        process(3, 2, "cc1", 2.0, 0.1, 3.0, peak_rss_bytes=50 * MIB, argv=["cc1", "a.c"]),
        process(2, 1, "cc", 0.25, 0.0, 3.1),
        process(4, 1, "cc", 0.25, 1.0, 6.0, exit_code=1),
        process(5, 4, "cc1", 4.0, 1.1, 5.9, peak_rss_bytes=60 * MIB, argv=["cc1", "b c.c"]),
        process(6, 1, "ld", 1.0, 6.0, 9.0, peak_rss_bytes=90 * MIB, write_bytes=2048),
        process(1, None, "make", 0.5, 0.0, 10.0, argv=["make", "-j2"]),
    ]
    record = step()
    store(record, processes, [running(record, 5.0, cpu=Cpu(total_s=7.5))])


def shape(*arguments):
    rows = json.loads(jobacct("tree", "1", "--json", *arguments).out)["steps"][0]["tree"]
    return [(row["depth"], row["comm"], row["own"]["count"], row["subtree"]["cpu_s"]) for row in rows]


def test_repeats_are_folded_and_totals_reconciled(build):
    assert jobacct("tree", "1").out.splitlines() == [
        "Step 1.0 on n1: COMPLETED",
        "    PROCS    TREE CPU     OWN CPU    MAX RSS       READ    WRITTEN  COMMAND",
        "        6      8.00 s      500 ms          -          -          -  make -j2",
        "        4      6.50 s      500 ms          -          -          -  |- cc x2  [1 failed]",
        "        2      6.00 s      6.00 s   60.0 MiB          -          -  |  `- cc1 x2",
        "        1      1.00 s      1.00 s   90.0 MiB          -    2.0 KiB  `- ld",
        "",
        "    PROCS         CPU       SHARE    MAX RSS       READ    WRITTEN  COMMAND",
        "        2      6.00 s       75.0%   60.0 MiB          -          -  cc1",
        "        1      1.00 s       12.5%   90.0 MiB          -    2.0 KiB  ld",
        "        2      500 ms        6.2%          -          -          -  cc",
        "        1      500 ms        6.2%          -          -          -  make",
        "The processes account for 8.00 s of the 8.00 s of CPU that the job used in all (100.0%).",
    ]


def test_sorting_depth_and_unfolding(build):
    assert shape("--sort", "memory", "--depth", "1") == [(0, "make", 1, 8), (1, "ld", 1, 1), (1, "cc", 2, 6.5)]
    assert [row[3] for row in shape("--no-fold")] == [8, 4.25, 4, 2.25, 2, 1]
    assert [row[3] for row in shape("--no-fold", "--sort", "start")] == [8, 2.25, 2, 4.25, 4, 1]


def test_a_short_table_keeps_the_costliest_lines(build):
    lines = jobacct("tree", "1", "--no-fold", "--lines", "3").out.splitlines()
    assert [line[68:] for line in lines[2:5]] == ["make -j2", "`- cc  [exit 1]", "   `- cc1 'b c.c'"]
    assert lines[5].startswith("(3 more lines")


def test_what_the_tree_lost_is_made_up_from_the_trackers_totals_or_owned_up_to():
    lossy = step(quality=Quality(lost_events=5), commands=[CommandTotal("a", 3, 6.0)])
    store(lossy, [process(1, None, "a", 2.0)])
    answer = json.loads(jobacct("tree", "1", "--json").out)
    assert (answer["commands"][0]["count"], answer["unattributed_cpu_s"]) == (3, 2)
    assert "2.00 s went to processes whose events were lost" in " ".join(jobacct("tree", "1").out.split())


def test_the_trackers_catch_all_is_not_added_to_the_processes_that_it_sums():
    lossy = step(quality=Quality(lost_events=1), commands=[CommandTotal("(other)", 2, 8.0)])
    store(lossy, [process(1, None, "a", 4.0), process(2, None, "b", 4.0)])
    assert json.loads(jobacct("tree", "1", "--json").out)["unattributed_cpu_s"] == 0


def test_a_capped_tree_still_adds_up(monkeypatch):
    monkeypatch.setattr(offspring, "MAX_ROWS", 10)
    store(step(cpu_s=501), [*(process(n, 1, "true", 0.5) for n in range(2, 1002)), process(1, None, "sh")])
    assert shape() == [(0, "sh", 1, 501), (1, "true", 1000, 500)]


def test_deep_circular_and_orphaned_trees():
    chain = [process(n, n - 1 or None, "sh") for n in range(1, 3001)]
    store(step(), [*chain, process(5000, 5001, "a"), process(5001, 5000, "b"), process(6000, 9999, "orphan")])
    assert [row for row in shape() if row[0] == 0] == [(0, "sh", 1, 3000), (0, "a", 1, 2), (0, "orphan", 1, 1)]
    assert max(map(len, jobacct("tree", "1", "--lines", "0").out.splitlines())) < 200


def test_names_cannot_drive_the_terminal():
    store(step(node=HOSTILE), [process(1, None, HOSTILE, argv=["a", HOSTILE])])
    lines = jobacct("tree", "1").out.split("\n")
    assert all(line.isprintable() for line in lines)
    assert sum("\\x1b[2J" in line for line in lines) == 3


def test_a_trace_has_every_process_and_no_overlap_within_a_track(build, tmp_path):
    assert jobacct("tree", "1", "--trace", tmp_path / "trace.json") == (0, "", "")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"], event["name"]))
    assert sum(map(len, tracks.values())) == 6
    assert [(0, 3_100_000, "cc"), (6_000_000, 9_000_000, "ld")] in tracks.values()
    assert all(one[1] <= other[0] for track in tracks.values() for one, other in pairwise(track))
    assert [(e["ts"], e["args"]["cores"]) for e in events if e["name"] == "CPU"] == [(0, 1.5), (5e6, 0.1), (10e6, 0)]


def test_an_unknown_job_is_one_line(build):
    for name in ("2", "1.5"):
        result = jobacct("tree", name)
        assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)


def test_unknown_cpu_time_is_not_shown_as_zero():
    store(step("5"), [process(1, None, "sh", cpu_s=None)])
    assert jobacct("tree", "5").out.endswith("No process's CPU time is on record; the job's is 8.00 s.\n")


def test_a_trace_that_cannot_be_written_is_named():
    store(step("5"), [process(id, None, "sh") for id in range(1, 500)])
    assert "cannot write '/dev/full': No space" in jobacct("tree", "5", "--trace", "/dev/full").err


def scripts():
    lines = [["python3", "a.py"], ["python3", "-u", "/x/a.py"], ["python3", "b.py"], ["python3", "-c", "pass"]]
    return [process(n, None, "python3", 4.0 - n, argv=argv) for n, argv in enumerate(lines)]


def test_an_interpreter_s_scripts_are_told_apart():
    store(step(cpu_s=10), scripts())
    answer = json.loads(jobacct("tree", "1", "--json").out)
    expected = [("python3", "a.py", 2), ("python3", "b.py", 1), ("python3", None, 1)]
    assert [(row["comm"], row["script"], row["own"]["count"]) for row in answer["steps"][0]["tree"]] == expected
    assert [(total["comm"], total["script"], total["count"]) for total in answer["commands"]] == expected
    assert [line[68:] for line in jobacct("tree", "1").out.splitlines() if "a.py" in line] == [
        "python3 a.py x2",
        "python3 a.py",
    ]


def test_totals_that_were_kept_without_scripts_are_not_counted_twice():
    store(step(cpu_s=10, quality=Quality(lost_events=1), commands=[CommandTotal("python3", 4, 10.0)]), scripts())
    assert json.loads(jobacct("tree", "1", "--json").out)["unattributed_cpu_s"] == 0
