import contextlib
import os
import pwd
import shutil
import sqlite3
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from jobacct.collector.history.places import places_to_read
from jobacct.collector.host import folders
from tests.support.guest import require_guest
from tests.support.history import details_of, new_writer, process, running, step, store, stored_records
from tests.support.steps import JOBACCT, jobacct, started
from tests.support.workloads import workload

pytestmark = pytest.mark.guest


@pytest.fixture(params=["ext4", "tmpfs"])
def disk(request, state_dir, tmp_path):
    """The state folder on a small file system of its own."""
    require_guest()
    source = ["-t", "tmpfs", "-o", "size=8m,mode=755", "small"]
    if request.param == "ext4":
        image = tmp_path / "image"
        subprocess.run(["modprobe", "loop"], check=True)
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-O", "^has_journal", image, "8M"], check=True)
        source = ["-o", "loop", image]
    subprocess.run(["mount", *source, state_dir], check=True)
    yield state_dir
    subprocess.run(["umount", state_dir], check=True)


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as file:
        for size in (1 << 16, 512):
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(size))
            os.sync()
    assert os.statvfs(disk).f_bavail < 8


def test_a_disk_that_fills_during_a_step_loses_neither_its_record_nor_its_totals(disk):
    first, record, writer = store(step("1")), step("2"), new_writer()
    writer.started(running(record))
    fill(disk)
    writer.sampled(running(record, 1.0))
    writer.processes_ended([process(n, None, "a", argv=[os.urandom(20).hex()]) for n in range(2000)])
    writer.finished(record)
    for _ in ("full", "with room again"):
        assert stored_records() == [first, record]
        details = details_of("2")
        assert len(details.processes) + sum(fold.number for fold in details.folds) == 2000
        (disk / "filler").unlink(missing_ok=True)
    assert not list(disk.glob("history/0/*.done"))


def test_a_step_that_starts_on_a_full_disk_waits_in_the_runtime_folder(disk, tmp_path, monkeypatch):
    monkeypatch.delenv("JOBACCT_STATE_DIR")
    monkeypatch.setattr(folders, "SYSTEM_STATE", str(disk))
    monkeypatch.setattr(folders, "SYSTEM_RUNTIME", str(tmp_path / "run"))
    first = store(step("1"))
    fill(disk)
    second = store(step("2"))
    assert stored_records() == [first, second]
    assert len(os.listdir(tmp_path / "run/history/0")) == 1
    (disk / "filler").unlink()
    assert stored_records() == [first, second]
    assert os.listdir(tmp_path / "run/history/0") == []


@pytest.mark.parametrize("disk", ["tmpfs"], indirect=True)
def test_a_job_that_fills_the_disk_keeps_its_status_summary_and_record(disk):
    script = f"cat /dev/zero > {disk}/filler; exit 3"
    command = [sys.executable, "-m", "jobacct.collector", "run", "--job", "7", "--", "sh", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 3
    assert "FAILED" in result.stderr
    assert [(record.job, record.exit.code) for record in stored_records()] == [("7", 3)]


@pytest.mark.parametrize("disk", ["tmpfs"], indirect=True)
def test_a_repair_on_a_full_disk_destroys_nothing(disk):
    records = [store(step(str(n))) for n in range(30)]
    path = disk / "history/0/history.db"
    with contextlib.closing(sqlite3.connect(path)) as database:
        (page,) = database.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'steps_by_end'").fetchone()
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes(4096), (page - 1) * 4096)
    fill(disk)
    assert stored_records() == records
    (disk / "filler").unlink()
    assert stored_records() == records
    assert len(list(disk.glob("history/0/history.db.damaged-*"))) == 1


@pytest.mark.parametrize("disk", ["tmpfs"], indirect=True)
def test_with_both_folders_full_a_quiet_run_says_what_it_could_not_keep(disk):
    fill(disk)
    try:
        result = jobacct("run", "-q", "--", "sh", "-c", "exit 3")
    finally:
        shutil.rmtree(folders.runtime_dirs()[1], ignore_errors=True)
    assert result.returncode == 3
    assert "FAILED" in result.stderr and "not in the history" in result.stderr


def test_with_the_runtime_folder_full_a_step_that_lost_its_collector_is_still_found(state_dir):
    require_guest()
    (run := state_dir / "run").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k,mode=755", "small", run], check=True)
    try:
        fill(run)
        with started([*JOBACCT, "run", "--job", "j", "--", *workload("hold")]) as collector:
            collector.kill()
            collector.wait()
            assert jobacct("cancel", "j").returncode == 0
            assert collector.stdout.read() == b""
    finally:
        subprocess.run(["umount", run], check=True)
        shutil.rmtree(folders.runtime_dirs()[1], ignore_errors=True)
    (record,) = stored_records()
    assert (record.state, os.path.exists(record.container.path)) == ("CANCELLED", False)


def test_checkpoints_stay_in_a_folder_that_has_no_fallocate(state_dir):
    require_guest()
    subprocess.run(["mount", "-t", "ramfs", "-o", "mode=755", "none", state_dir], check=True)
    try:
        new_writer().started(running(step()))
        assert [str(path.parent.relative_to(state_dir)) for path in state_dir.rglob("*.open")] == ["history/0"]
    finally:
        subprocess.run(["umount", state_dir], check=True)


def test_root_mounts_no_home_unasked(tmp_path, monkeypatch):
    require_guest()
    subprocess.run(["modprobe", "autofs4"], check=True)
    monkeypatch.delenv("JOBACCT_STATE_DIR")
    monkeypatch.setattr(folders, "SYSTEM_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(pwd, "getpwall", lambda: [SimpleNamespace(pw_uid=61001, pw_dir=f"{tmp_path}/home/ann")])
    (home := tmp_path / "home").mkdir()
    requests, theirs = os.pipe()
    # We are its daemon, whose own lookups wait for nothing.
    options = f"fd={theirs},minproto=5,maxproto=5,indirect"
    subprocess.run(["mount", "-t", "autofs", "-o", options, "homes", home], pass_fds=[theirs], check=True)
    try:
        for every_home in False, True:
            with mock.patch.object(os, "lstat", wraps=os.lstat) as looked:
                places_to_read(None, every_home)
            assert any(str(call.args[0]).startswith(f"{home}/") for call in looked.call_args_list) == every_home
    finally:
        subprocess.run(["umount", home], check=True)
        os.close(requests)
        os.close(theirs)
