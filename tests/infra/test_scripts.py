"""scripts/vm and scripts/test."""

import importlib
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return lambda name: importlib.import_module(f"guest.{name}")


def test_each_series_has_its_latest_plain_release_that_can_boot(load):
    releases = (
        "6.12",
        "6.12.9+deb12",
        "6.12.38+deb12.1",
        "6.12.40+deb12-rt",
        "6.2.0-9",
        "6.1.0-0.deb11.52",
        "7.0.4+deb13",
    )
    packages = {f"linux-image-{release}-arm64" for release in (*releases, "7.2.6+deb13", "7.2.9+deb13")}
    packages |= {f"linux-binary-{release}+deb13-arm64" for release in ("7.0.4", "7.2.6", "7.2.9")}
    packages |= {"linux-modules-7.2.6+deb13-arm64", "linux-image-arm64", "linux-image-6.3.0-1-arm64-dbg"}
    assert list(load("kernels").parse_series(packages, "arm64").items()) == [
        ("6.1", "6.1.0-0.deb11.52-arm64"),
        ("6.2", "6.2.0-9-arm64"),
        ("6.12", "6.12.38+deb12.1-arm64"),
        ("7.2", "7.2.6+deb13-arm64"),
    ]


def test_every_series_boots_and_the_default_guest_asks_no_other_suite(load, tmp_path, monkeypatch):
    kernels, asked = load("kernels"), []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    own = {series: kernels.Offer(series, None) for series in ("6.1", "6.12")}
    others = {series: kernels.Offer(series, "sid") for series in ("7.2", "6.16", "6.1", "5.10")}
    monkeypatch.setattr(kernels, "_probe_host", lambda refresh: own)
    monkeypatch.setattr(kernels, "_probe_suites", lambda refresh: asked.append(True) or others)
    monkeypatch.setattr(kernels, "_fetch", lambda offer, headers: offer)
    assert "guest" in load("stages")._choose([], False)
    assert [kernels.fetch(series, headers=False) for series in (None, "6.12")] == list(own.values()) and not asked
    assert [stage for stage in load("stages")._choose([], True) if stage[-1].isdigit() and "slurm" not in stage] == [
        *("guest-5.10", "guest-6.1", "kernel-6.12", "brief-6.16", "brief-7.2"),
        *("libbpf-5.10", "libbpf-7.2", "smp-6.1", "smp-6.12"),
    ]
    assert kernels.available()["6.1"].suite is None


def test_a_release_of_slurm_is_fetched_only_if_it_is_known_and_not_the_host_s(load):
    releases = load("slurm_releases")
    versions = ("24.11.5-4+deb13u1", "1:26.05.0~rc1-1", "")
    assert [releases.parse_release(version) for version in versions] == ["24.11", "26.05", None]
    assert releases.fetch(releases.installed()) is None
    with pytest.raises(load("tools").GuestError, match=r"no Slurm 1\.0; choose from 24\.11"):
        releases.fetch("1.0")


def test_the_full_run_has_a_stage_for_each_release_of_slurm_but_the_host_s(load, monkeypatch):
    stages = load("stages")
    for name in "own", "available":
        monkeypatch.setattr(stages.kernels, name, lambda: {"6.12": "6.12.1"})
    monkeypatch.setattr(stages.slurm_releases, "installed", lambda: "24.11")
    assert [stage for stage in stages._choose([], True) if "slurm" in stage] == ["slurm", "slurm-26.05"]
    assert stages._choose(["slurm-24.11"], False) == ["slurm-24.11"]
    assert "--slurm=26.05" in stages._command("slurm-26.05", False, Path("out"))


def test_a_cache_entry_is_filled_once_and_seen_whole(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached, together, fills = load("tools").cached, threading.Barrier(4), []

    def fill(draft):
        fills.append(draft)
        for number in range(200):
            (draft / str(number)).touch()

    def use(_):
        together.wait()
        return len(list(cached("entry", fill).iterdir()))

    with pytest.raises(ZeroDivisionError):
        cached("entry", lambda draft: (draft / "half").write_text("") / 0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(4))) == [200] * 4
    assert len(fills) == 1


@pytest.mark.parametrize(
    ("status", "cases", "expected"),
    [
        (0, "<testcase/><testcase/>", "2 passed, 0 failed"),
        (1, "<testcase/><testcase><failure/></testcase><testcase><error/></testcase>", "1 passed, 2 failed"),
        (2, "<testcase/>", "1 passed, 1 failed"),
        (5, None, "0 passed, 0 failed"),
        (124, None, "0 passed, 1 failed"),
        (0, None, "0 passed, 1 failed"),
    ],
)
def test_tally(load, tmp_path, status, cases, expected):
    results = tmp_path / "junit.xml"
    if cases:
        results.write_text(f"<testsuite>{cases}</testsuite>")
    assert str(load("stages").tally(status, results)) == expected


@pytest.mark.full
def test_a_command_keeps_its_arguments_streams_status_and_files(tmp_path):
    checkout = tmp_path / "it's a, checkout"
    shutil.copytree(SCRIPTS, checkout / "scripts")
    script = 'seq 50000; echo "$0" > /dev/stderr; pwd > $OUT/kept; touch discarded; sleep 999 & exit 7'
    command = [checkout / "scripts/vm", "--out", tmp_path / "out", "--", "sh", "-c", script, "a 'b' $c"]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 7, done.stderr
    assert done.stdout.split() == [str(number) for number in range(1, 50001)]
    assert done.stderr.endswith("a 'b' $c\n")
    assert (tmp_path / "out/kept").read_text() == f"{checkout}\n"
    assert not (checkout / "discarded").exists()


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--timeout=2", "--", "sleep", "999"], 124, "timed out after 2 s"),
        (
            ["--", "sh", "-c", "grep -qw jobacct_guest /proc/cmdline && echo b > /proc/sysrq-trigger"],
            125,
            "ended before the command did",
        ),
    ],
)
def test_a_guest_that_gives_no_status_is_a_failure(arguments, status, message):
    done = subprocess.run([SCRIPTS / "vm", *arguments], capture_output=True, text=True)
    assert done.returncode == status
    assert message in done.stderr
