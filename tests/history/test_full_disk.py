import contextlib
import os
import subprocess
import sys

import pytest

from jobacct.collector.host import folders
from tests.support.guest import require_guest
from tests.support.history import details_of, new_writer, process, running, step, store, stored_records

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
