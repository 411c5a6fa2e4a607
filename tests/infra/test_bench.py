"""scripts/bench: its arithmetic, and that nothing which failed is timed. No test here depends on a duration."""

import importlib
import itertools
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.workloads import MIB

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    names = ("accuracy", "figures", "launch", "main", "peers", "running", "slurm_peer", "supplies")
    return SimpleNamespace(**{name: importlib.import_module(f"benchmarks.{name}") for name in names})


@pytest.fixture
def install(bench, tmp_path, monkeypatch):
    """Puts a shell script in place of one of the peers from PyPI."""
    monkeypatch.setattr(bench.supplies, "python_peers", lambda: tmp_path)
    (tmp_path / "bin").mkdir()

    def write(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.mark.parametrize(("count", "low", "high"), [(1, 1, 1), (5, 1, 5), (6, 1, 6), (10, 2, 9), (100, 40, 61)])
def test_the_interval_has_the_textbook_ranks(bench, count, low, high):
    assert bench.figures.estimate(range(count, 0, -1)) == ((count + 1) / 2, low, high)


def test_a_ratio_is_taken_round_by_round(bench):
    assert bench.figures.ratio([3, 15, 150], [2, 10, 100]) == (1.5, 1.5, 1.5)
    with pytest.raises(ValueError, match="zip"):
        bench.figures.ratio([1, 2], [1])


@pytest.mark.parametrize(
    ("most", "verdict", "status"),
    [(1.05, "held", 0), (1.03, "held, within noise", 0), (1.015, "missed, within noise", 1), (1.0, "missed", 1)],
)
def test_verdicts(bench, most, verdict, status):
    table = bench.figures.Table("Title", "Method.")
    table.judge("a|b\nc", bench.figures.Estimate(1.02, 1.01, 1.04), bench.figures.as_change, most, "little")
    assert table.markdown().endswith(f"|---|---|---|---|\n| a\\|b c | +2.0% (+1.0% to +4.0%) | little | {verdict} |\n")
    assert bench.main.status_of([table]) == status


def test_every_contender_goes_first_in_turn_and_the_warm_up_is_dropped(bench):
    clock = itertools.count().__next__
    rounds = bench.running.Rounds().play(dict.fromkeys("abc", clock), 3)
    assert rounds.values == {"a": [3, 8, 10], "b": [4, 6, 11], "c": [5, 7, 9]}


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("echo it broke >&2; exit 3", "status 3: it broke"),
        ("exit 0", "no usable report"),
        ("""echo '{"execution_summary": {"exit_code": 127}}' > duct-info.json""", "status 127"),
    ],
    ids=["its status", "no report", "the command's status"],
)
def test_a_peer_that_fails_once_is_reported_and_never_timed(bench, install, tmp_path, script, why):
    good = """echo '{"execution_summary": {"exit_code": 0, "peak_rss": 1}}' > duct-info.json"""
    install("duct", f"echo >> {tmp_path}/runs; [ $(wc -l < {tmp_path}/runs) = 3 ] || {{ {good}; exit; }}\n{script}")
    contenders = {"jobacct": lambda: 0.1, "duct": lambda: bench.peers.Duct().measure(["true"]).wall_s}
    table = bench.figures.Table("", "")
    bench.launch.add_rows(table, "idle", bench.running.Rounds().play(contenders, 5))
    assert table.raw == {"idle": {"jobacct": [0.1] * 5}}
    _, (label, result, _, verdict) = table.rows
    assert (label, verdict) == ("idle: duct", "not measured")
    assert why in result
    assert bench.main.status_of([table]) == 2


def test_psrecords_silence_about_a_failed_command_is_noticed(bench, install):
    install("psrecord", 'for last; do :; done; sh -c "$last"; echo mem_real,write_bytes > report; echo 2,5 >> report')
    assert bench.peers.Psrecord().measure(["true"]).reading == {"peak": 2 * MIB, "block_written": 5}
    with pytest.raises(bench.running.Failed, match="did not succeed"):
        bench.peers.Psrecord().measure(["false"])


def test_a_command_that_hangs_or_is_missing_fails(bench):
    with pytest.raises(bench.running.Failed, match="did not end"):
        bench.running.run(["sleep", "200"], timeout_s=0.05)
    with pytest.raises(bench.running.Failed, match="cannot be run"):
        bench.running.run(["/nonexistent"])


def test_prmon_without_micromamba_is_unavailable(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(bench.supplies, "STORE", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(bench.running.Failed, match="unavailable"):
        bench.peers.Prmon().measure(["true"])


def test_runexec_and_slurm_are_refused_outside_the_guest(bench, monkeypatch):
    monkeypatch.delenv("JOBACCT_GUEST", raising=False)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr(bench.peers, "OwnCgroup", None)
    for tool in bench.peers.Runexec(), bench.slurm_peer.Slurm("linux", 1):
        with pytest.raises(bench.running.Failed, match="only in the QEMU guest"):
            tool.measure(["true"])


def test_a_peer_as_good_as_jobacct_is_marked(bench):
    def column(name, spike, true):
        readings = {"spike": {"peak": spike * MIB}, "true": {"peak": true}, "pair": "it broke"}
        return {"name": name, "guest": False, "quantities": ["peak"], "readings": readings}

    columns = [("jobacct", 320, MIB), ("within", 303, 2 * MIB), ("nearer", 290, None), ("worse", 3, 0)]
    table = bench.accuracy.table_of([column(*one) for one in columns])
    assert table.rows[0][1:] == ["300", "320.0", "**303.0**", "**290.0**", "3.0", "missed"]
    assert table.rows[1][2:] == ["failed"] * 4 + ["missed"]
    assert table.rows[-1][1:] == ["under 5", "1.0", "**2.0**", "none", "0.0", "held"]
    assert "worse failed: it broke" in table.notes


def test_the_workplace_is_private_and_goes(bench, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    before = dict(os.environ)
    with bench.running.workplace() as folder:
        assert Path(os.environ["JOBACCT_STATE_DIR"]).parent == folder
        assert "SLURM_JOB_ID" not in os.environ
    assert not folder.exists()
    assert os.environ == before
