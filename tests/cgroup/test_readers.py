import pytest

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup

MIB = 1 << 20


@pytest.fixture
def cgroup(tmp_path):
    opened = Cgroup(str(tmp_path))
    yield opened
    opened.close()


def test_absent_is_none(cgroup):
    assert readers.read_cpu_stat(cgroup) == (None,) * 4
    assert readers.read_memory_stat(cgroup) == (None,) * 12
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
    assert readers.read_memory_stat(cgroup) == (10, None, 30, None, 9, *[None] * 7)
    assert readers.read_cpu_stat(cgroup) == (5, 3, 2, None)
    assert readers.read_memory_events(cgroup) == (1, 2)
    assert (readers.read_number(cgroup, "memory.max"), readers.read_number(cgroup, "pids.peak")) == (None, 12)
    assert readers.read_pressure(cgroup, "cpu") == (42, None)


def test_odd_io_rows_spoil_no_others(cgroup, tmp_path):
    rows = "7:0 7:1 8:0 rbytes=1 wbytes=2 rios=1\n(unknown) rbytes=10 wbytes=x\n8:32 \n\n"
    rows += "8:16 rbytes=100 wbytes=200 cost.vrate=1.5\n"
    (tmp_path / "io.stat").write_text(rows)
    assert readers.read_io_stat(cgroup, str(tmp_path)) == (111, 202)


def test_a_stack_of_devices_counts_once(cgroup, tmp_path):
    (tmp_path / "dev/block").mkdir(parents=True)
    devices = {"dm-0": "253:0", "md0": "9:0", "sda": "8:0", "sda/sda1": "8:1", "sdb": "8:16", "sdc": "8:32"}
    for name, number in devices.items():
        (tmp_path / name / "slaves").mkdir(parents=True)
        (tmp_path / name / "dev").write_text(f"{number}\n")
        (tmp_path / "dev/block" / number).symlink_to(tmp_path / name)
    (tmp_path / "sda/sda1/partition").write_text("1\n")
    for index, (upper, lower) in enumerate([("dm-0", "md0"), ("md0", "sda/sda1"), ("md0", "sdb")]):
        (tmp_path / upper / f"slaves/{index}").symlink_to(tmp_path / lower)
    rows = [f"{number} rbytes=0 wbytes={100 * MIB}\n" for number in ("8:0", "8:16", "9:0", "253:0")]
    (tmp_path / "io.stat").write_text("".join(rows) + "8:32 rbytes=5 wbytes=0\n")
    assert readers.read_io_stat(cgroup, str(tmp_path)) == (5, 100 * MIB)


def test_a_process_of_another_namespace_is_never_pid_0(cgroup, tmp_path):
    (tmp_path / "below").mkdir()
    (tmp_path / "cgroup.procs").write_text("0\n12\n")
    (tmp_path / "below/cgroup.procs").write_text("13\n0\n")
    assert cgroup.pids() == [12, 13]
