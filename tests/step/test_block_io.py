"""Buffered writes, which reach a disk late or never."""

import contextlib

import pytest

from jobacct.cgroup.group import Cgroup
from jobacct.collector.host import procfs
from jobacct.collector.step.account import Account
from jobacct.collector.trackers.base import ScopeReading
from jobacct.collector.trackers.table import ProcessTable, Scope
from tests.support.steps import near, run_here
from tests.support.workloads import MIB

KEY = "io.block_write_bytes"


@pytest.mark.parametrize(
    ("mount", "readings", "figures"),
    [
        (
            "nfs4",
            [(10, 0, 10, 1), (10, 90, 100, 1), (100, 0, 100, 0)],
            [(10, "exact"), (10, "sampled"), (100, "exact")],
        ),
        ("nfs4", [(10, 90, 100, 1), (10, 90, 100, 0)], [(10, "sampled"), (100, "attributed")]),
        ("nfs4", [(0, 90, 90, 1), (0, 0, 0, 0)], [(0, "sampled"), (0, "exact")]),
        ("nfs4", [(0, 90, 90, 0), (0, 0, 0, 1)], [(90, "attributed"), (90, "attributed")]),
        ("nfs4", [(0, 0, 90, 0)], [(0, "sampled")]),
        ("lustre", [(10, 90, 100, 0)], [(10, "sampled")]),
    ],
    ids=["flushed", "left dirty", "deleted", "deleted by a later task", "sent to a server", "perhaps to be sent"],
)
def test_unwritten_pages_are_added_at_the_end_or_make_a_lower_bound(tmp_path, monkeypatch, mount, readings, figures):
    read, mounts = procfs.read, f"/dev/sda / ext4 rw 0 0\nserver:/ /work {mount} rw,flock 0 0\n".encode()
    monkeypatch.setattr(procfs, "read", lambda pid, name, *more: mounts if name == "mounts" else read(pid, name, *more))
    (tmp_path / "cpu.stat").write_text("usage_usec 1\n")
    with contextlib.closing(Cgroup(str(tmp_path))) as cgroup:
        account, seen = Account(Scope(cgroup)), []
        for written, dirty, dirtied, populated in readings:
            (tmp_path / "io.stat").write_text(f"4095:0 rbytes=0 wbytes={written}\n")
            (tmp_path / "memory.stat").write_text(f"anon 0\nshmem 0\nfile_dirty {dirty}\n")
            (tmp_path / "cgroup.events").write_text(f"populated {populated}\n")
            account.update(ScopeReading({KEY: (dirtied, "attributed")}), ProcessTable(account.scope, print), {})
            seen.append(account.figures[KEY])
    assert seen == figures


@pytest.mark.guest
@pytest.mark.parametrize(("then", "mib"), [("true", 24), ("rm $0", 0)])
@pytest.mark.brief
def test_a_buffered_write_counts_although_the_step_ends_before_it_is_flushed(scratch, then, mib):
    record, _ = run_here(["sh", "-c", f"dd if=/dev/zero of=$0 bs=1M count=24 status=none; {then}", str(scratch / "f")])
    assert near(record.io.block_write_bytes + 24 * MIB - mib * MIB, 24 * MIB, 0.02)
    assert record.quality.sources[KEY] == "attributed" or not mib
