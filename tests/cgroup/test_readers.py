import pytest

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup
from tests.support.sensors import put


@pytest.fixture
def cgroup(tmp_path):
    opened = Cgroup(str(tmp_path))
    yield opened
    opened.close()


def test_absent_is_none(cgroup):
    assert readers.read_cpu_stat(cgroup) == (None,) * 4
    assert readers.read_memory_stat(cgroup) == (None,) * 13
    assert readers.read_number(cgroup, "memory.peak") is None
    assert readers.read_io_stat(cgroup) is None
    assert readers.read_pressure(cgroup, "io") == (None, None)


def test_keys_are_matched_whole_and_in_any_order(cgroup, tmp_path):
    (tmp_path / "memory.stat").write_text("inactive_anon 9\nanon_thp 8\nfile 30\nanon 10\nshmem junk\nnew_key 1 2\n")
    (tmp_path / "cpu.stat").write_text("usage_usec 5\nuser_usec 3\nsystem_usec 2\n")
    (tmp_path / "memory.events").write_text("oom_group_kill 7\noom_kill 2\noom 1\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "pids.peak").write_text("12\n")
    (tmp_path / "cpu.pressure").write_text("some avg10=0.00 avg60=0.00 avg300=0.00 total=42\n")
    assert readers.read_memory_stat(cgroup) == (10, None, 30, None, 9, *[None] * 8)
    assert readers.read_cpu_stat(cgroup) == (5, 3, 2, None)
    assert readers.read_memory_events(cgroup) == (1, 2)
    assert (readers.read_number(cgroup, "memory.max"), readers.read_number(cgroup, "pids.peak")) == (None, 12)
    assert readers.read_pressure(cgroup, "cpu") == (42, None)


def test_odd_io_rows_and_loop_devices_spoil_no_others(cgroup, tmp_path):
    rows = "7:0 7:1 8:0 rbytes=1 wbytes=2 rios=1\n(unknown) rbytes=10 wbytes=x\n8:32 \n\n"
    rows += "7:2 rbytes=1000 wbytes=1000\n8:16 rbytes=100 wbytes=200 cost.vrate=1.5\n"
    (tmp_path / "io.stat").write_text(rows)
    assert readers.read_io_stat(cgroup, str(tmp_path)) == (111, 202, True, True)


LVM, STRIPES = {"dm-0": "sda1"}, {"md0": "raid0 sda1 sdb1"}
MIRROR, DEEP = {"md0": "raid1 sda1 sdb1"}, {"dm-0": "md0", "md0": "raid1 sda1 sdb"}
LVM_MIRROR = {"dm-0": "lv_rimage_0 lv_rimage_1", "lv_rimage_0": "sda1", "lv_rimage_1": "sdb1"}


@pytest.mark.parametrize(
    ("stacks", "rows", "read", "written"),
    [
        (LVM, "dm-0 4 0, sda 4 100000", 4, 100000),
        (LVM, "dm-0 4 8, sda 4 8", 4, 8),
        (LVM, "dm-0 4 8, sda 54 100008", "about 54", "about 100008"),
        (LVM, "dm-0 4 100, sda 4 0", 4, 100),
        (LVM, "dm-0 4 100, sda 4 30", 4, "about 100"),
        ({"dm-0": "sda"}, "dm-0 0 100, sda 7 130", 0, 100),
        (LVM | {"dm-1": "sda1"}, "dm-0 0 100, dm-1 0 20, sda 0 120", 0, 120),
        (STRIPES, "md0 10 100, sda 5 50, sdb 5 50", 10, 100),
        (STRIPES, "md0 10 100, sda 5 80, sdb 5 50", 10, "about 130"),
        ({"dm-0": "sda1 sdb"}, "dm-0 0 100, sda 0 80, sdb 0 50", 0, "about 130"),
        (MIRROR, "md0 10 100, sda 7 100, sdb 3 100", 10, 100),
        (MIRROR, "md0 10 100, sda 27 130, sdb 3 100", "about 30", "about 130"),
        (LVM_MIRROR, "dm-0 0 100, lv_rimage_0 0 100, lv_rimage_1 0 100, sda 0 100, sdb 0 100", 0, 100),
        (LVM_MIRROR, "dm-0 0 100, sda 0 100, sdb 0 100", 0, 100),
        (DEEP, "dm-0 0 100, md0 0 100, sda 0 100, sdb 0 100, sdc 5 0", 5, 100),
        (DEEP, "dm-0 0 100, sda 0 130, sdb 0 100", 0, "about 130"),
    ],
)
def test_a_stack_counts_once_and_hides_no_other_use_of_its_disks(cgroup, tmp_path, stacks, rows, read, written):
    """Names stand for device numbers. Each disk has a partition."""
    (devices := tmp_path / "dev/block").mkdir(parents=True)
    for name in ("sda", "sdb", "sdc", *stacks):
        for file in ("dev", f"{name}1/partition", "dm/name"):
            put(devices / name / file, name)
        (devices / name / "slaves").mkdir()
    for name, words in stacks.items():
        for word in words.split():
            if word.startswith("raid"):
                put(devices / name / "md/level", word)
            else:
                below = f"{word[:3]}/{word}" if word in ("sda1", "sdb1") else word
                (devices / name / "slaves" / word).symlink_to(devices / below)
    lines = ("{} rbytes={} wbytes={}\n".format(*row.split()) for row in rows.split(", "))
    (tmp_path / "io.stat").write_text("".join(lines))
    io = readers.read_io_stat(cgroup, str(tmp_path))
    assert [n if exact else f"about {n}" for n, exact in zip(io[:2], io[2:], strict=True)] == [read, written]


def test_a_process_of_another_namespace_is_never_pid_0(cgroup, tmp_path):
    (tmp_path / "below").mkdir()
    (tmp_path / "cgroup.procs").write_text("0\n12\n")
    (tmp_path / "below/cgroup.procs").write_text("13\n0\n")
    assert cgroup.pids() == [12, 13]
