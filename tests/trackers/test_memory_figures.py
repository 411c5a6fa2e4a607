"""The peak in the hard cases, when it was and who held it, and the figures beside it."""

import json
import os
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE

import pytest

from jobacct.collector import Gather
from jobacct.collector.host import shares
from jobacct.collector.trackers import bpf_memory
from tests.support.advised import changed
from tests.support.kernel import HAS_BATCH_POINTS
from tests.support.memory_workloads import MEMORY_WORKLOAD, memory_workload
from tests.support.steps import jobacct, near, run_here, started
from tests.support.trackers import running, without_cgroup
from tests.support.workloads import MIB, WORKLOAD, workload

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("hooks_kept_ready")]
host, guest, full = pytest.mark.host, pytest.mark.guest, pytest.mark.full

SETTINGS = {
    "bpf": {},
    "bpf sampled": {"memory_peak": "sampled"},
    "netlink": {"tracker": "netlink"},
    "proc": {"tracker": "proc"},
}
every_way = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
# In the guest, a step has its own memcg.
here_and_in_guest = pytest.mark.parametrize(
    "place", [pytest.param("host", marks=host), pytest.param("guest", marks=[guest, full])]
)


def source_of(record, name="peak"):
    return record.quality.sources[f"memory.{name}_bytes"]


@pytest.fixture
def no_memcg(monkeypatch):
    monkeypatch.setattr("jobacct.collector.trackers.bpf.has_memcg", lambda cgroup: False)


@here_and_in_guest
@pytest.mark.brief
def test_lazily_freed_pages_neither_count_nor_kill(place):
    record, _ = run_here(memory_workload("lazy", 100, 4), mem="250M")
    assert (record.state, source_of(record)) == ("COMPLETED", "attributed")
    assert near(record.memory.peak_bytes, 100 * MIB, 0.02) and record.memory.peak_bound_bytes > 200 * MIB


@here_and_in_guest
@every_way
def test_lazily_freed_pages_count_once_they_are_written_again(place, settings):
    record, _ = run_here(memory_workload("lazy-reused", 50, 4, 3000 if place == "guest" else 600), **settings)
    assert near(record.memory.peak_bytes, 200 * MIB, 0.02)


@host
def test_lazily_freed_pages_are_no_way_around_a_limit():
    record, _ = run_here(memory_workload("lazy-reused", 50, 4, 20000), mem="120M")
    assert record.state == "OUT_OF_MEMORY"


@host
@every_way
def test_no_way_counts_lazily_freed_pages_that_it_has_seen(settings):
    record, _ = run_here(memory_workload("lazy", 50, 6), **settings)
    assert (record.memory.peak_bytes or 0) < 60 * MIB


@here_and_in_guest
@every_way
@pytest.mark.brief
def test_a_mapped_file_is_a_figure_of_its_own(place, settings, scratch):
    script = '{ "$0" hold 30 <&3 & } 3<&0; "$0" map 120 "$1"'
    with running(["sh", "-c", script, WORKLOAD, scratch / "file"], **settings) as job:
        assert job.stdout.readline() == job.stdout.readline() == "ready\n"
        job.sample()
    assert near(job.record.memory.peak_bytes, 30 * MIB, 0.05)
    assert near(job.record.memory.mapped_peak_bytes, 120 * MIB, 0.03)


@host
def test_a_file_that_is_unmapped_before_any_reading_still_counts(scratch):
    run_here(memory_workload("write", scratch / "file", 100))
    record, _ = run_here(memory_workload("mapped", scratch / "file", 1), freq="0")
    assert record.memory.peak_bytes < 2 * MIB and near(record.memory.mapped_peak_bytes, 100 * MIB, 0.03)


@host
@every_way
def test_files_that_several_processes_map_add_up(settings, scratch):
    script = 'for name in a b c; do "$0" map 40 "$1/$name" <&3 & done 3<&0; wait'
    with running(["sh", "-c", script, WORKLOAD, scratch], **settings) as job:
        assert [job.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
        job.sample()
    assert near(job.record.memory.mapped_peak_bytes, 120 * MIB, 0.04)


@host
@every_way
def test_every_way_sees_a_spike_in_one_process(settings):
    record, _ = run_here(memory_workload("sleepy", 300, 300, 0), **settings, freq="0.1")
    assert near(record.memory.peak_bytes, 300 * MIB, 0.01)
    assert [one.comm for one in record.memory.peak_processes] == ["memory_workload"]


@here_and_in_guest
def test_the_peak_has_its_time_and_its_holders(place):
    record, tree = run_here(memory_workload("phases"))
    workers, memory = [process for process in tree if process.comm == "worker"], record.memory
    assert near(memory.peak_bytes, 600 * MIB, 0.01)
    assert max(one.start_s for one in workers) < memory.peak_at_s < min(one.end_s for one in workers)
    assert [one.comm for one in memory.peak_processes] == ["worker"] * 4 + ["memory_workload"]
    assert {(one.id, one.pid) for one in memory.peak_processes[:4]} == {(one.id, one.pid) for one in workers}


@host
def test_a_holder_is_ranked_by_its_size_at_the_peak_and_the_list_is_bounded():
    script = 'for n in $(seq 20); do "$0" hold 10 <&3 & done 3<&0; "$0" hold 30'
    with running(["sh", "-c", script, WORKLOAD]) as job:
        assert [job.stdout.readline() for _ in range(21)] == ["ready\n"] * 21
        while_running = job.sample().memory.peak_processes
    for holders in while_running, job.record.memory.peak_processes:
        assert [round(one.rss_bytes / (10 * MIB)) for one in holders] == [3] + [1] * 7  # read within 1% of the peak


@host
def test_a_holder_has_the_size_and_the_name_that_it_had_at_the_peak():
    first = "import mmap, subprocess, sys, time; m = mmap.mmap(-1, 100 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
    then = "time.sleep(0.5); m.close(); subprocess.run(sys.argv[1:])"
    record, _ = run_here([sys.executable, "-Sc", f"{first}; {then}", *memory_workload("keep", 103, 600)])
    assert [one.rss_bytes // (50 * MIB) for one in record.memory.peak_processes] == [2, 0]
    record, _ = run_here([sys.executable, "-Sc", f"{first}; import os; os.execvp('sleep', ['sleep', '0.2'])"])
    assert [one.comm[:6] for one in record.memory.peak_processes] == ["python"]


@host
@pytest.mark.parametrize("tracker", ["bpf", "proc"])
def test_the_peak_s_time_and_tmpfs_files_outlast_a_collector(tracker):
    script = '"$0" write "$1/left" 60; "$0" keep 40 400; echo; read go; "$0" keep 80 400'
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        gather = Gather(job="j", step="0", tracker=tracker)
        with gather.popen(["sh", "-c", script, MEMORY_WORKLOAD, tmpfs], stdin=PIPE, stdout=PIPE) as task:
            task.stdout.readline()
            before = gather.record().memory
            gather.detach()
            with Gather.reattach("j", "0") as again:
                after = again.record().memory
                task.communicate(b"\n")
            last = again.record().memory
    assert before.peak_at_s and (after.peak_at_s, after.peak_processes) == (before.peak_at_s, before.peak_processes)
    assert near(last.peak_bytes + (last.tmpfs_bound_bytes or 0), 140 * MIB, 0.03) and last.peak_at_s > before.peak_at_s


@host
def test_a_spike_from_before_a_collector_came_is_not_taken_for_mapped_files():
    code = "import mmap, sys; mmap.mmap(-1, 200 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close(); print(flush=True)"
    with started([sys.executable, "-Sc", f"{code}; sys.stdin.read()"]) as task, Gather() as gather:
        gather.add_task(task.pid)
        assert gather.record().memory.mapped_peak_bytes < 30 * MIB


@here_and_in_guest
@pytest.mark.brief
def test_page_tables_are_a_figure_of_their_own(place):
    script = 'exec "$0" forks 200 100' if place == "guest" else 'exec "$1" inherit 200 100 600'
    record, _ = run_here(["sh", "-c", script, MEMORY_WORKLOAD, WORKLOAD])
    assert 30 * MIB < record.memory.kernel_peak_bytes < 60 * MIB


@host
def test_a_short_job_has_a_series_that_shows_its_shape(tmp_path):
    assert jobacct("run", "-q", "--job", "j", "--", *memory_workload("sleepy", 2000, 200, 0)).returncode == 0
    assert jobacct("tree", "j", "--trace", tmp_path / "trace").returncode == 0
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    points = [(one["ts"] / 1e6, max(one["args"].values())) for one in events if one["name"] == "memory"]
    top = max(value for _, value in points)
    assert len(points) > 10 and all(value < top / 50 for time_s, value in points if time_s < 1.5)
    assert points[-1][1] < top / 50


@host
def test_what_a_step_leaves_in_tmpfs_is_in_its_jobs_peak():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        for words in ("write", f"{tmpfs}/left", 100), ("keep", 100, 0):
            assert jobacct("run", "-q", "--job", "j", "--", *memory_workload(*words)).returncode == 0
        report = jobacct("report", "j").stdout
    assert "200." in next(line for line in report.splitlines() if "Peak memory" in line)


@host
def test_polling_bounds_the_tmpfs_files_that_it_cannot_see():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs, without_cgroup():
        record, _ = run_here(memory_workload("write", f"{tmpfs}/left", 100), tracker="proc")
        mapped, _ = run_here(["sh", "-c", 'sleep 0.5 | "$0" map 100 "$1/file"', WORKLOAD, tmpfs], tracker="proc")
    assert record.memory.peak_bytes < 5 * MIB and near(record.memory.tmpfs_bound_bytes, 100 * MIB, 0.05)
    assert near(mapped.memory.peak_bytes + mapped.memory.tmpfs_bound_bytes, 100 * MIB, 0.05)


@guest
@full
@pytest.mark.parametrize("name", ["bpf", "bpf sampled"])
@pytest.mark.brief
def test_hugetlb_pages_are_a_figure_of_their_own(name):
    with changed(Path("/proc/sys/vm/nr_hugepages"), 110):
        record, _ = run_here(memory_workload("huge", 200, 20), **SETTINGS[name])
    assert record.memory.hugetlb_peak_bytes == 200 * MIB and near(record.memory.peak_bytes, 20 * MIB, 0.05)


@guest
@full
@pytest.mark.parametrize("own_memcg", [True, False], ids=["own memcg", "attributed"])
@pytest.mark.brief
def test_what_khugepaged_adds_counts(own_memcg, request):
    if not own_memcg:
        request.getfixturevalue("no_memcg")
    with changed(Path("/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs"), 10):
        record, _ = run_here(memory_workload("collapse", 80))
    assert record.state == "COMPLETED" and near(record.memory.peak_bytes, 80 * MIB, 0.03)


@guest
@full
@pytest.mark.brief
def test_huge_pages_that_many_threads_touch_are_exact():
    record, _ = run_here(["sh", "-c", 'for n in 1 2 3 4; do "$0" thp 50 3000 & done; wait', MEMORY_WORKLOAD])
    assert source_of(record) == "exact" and near(record.memory.peak_bytes, 200 * MIB, 0.01)


@guest
@pytest.mark.brief
def test_the_peak_of_swap_is_the_kernels_even_where_it_has_no_file_for_it():
    record, _ = run_here(workload("spike", 90), mem="30M", swap="200M", freq="0")
    assert source_of(record, "swap_peak") == "exact" and 58 * MIB < record.memory.swap_peak_bytes < 92 * MIB
    assert record.memory.peak_bytes <= record.memory.charged_peak_bytes


@guest
@full
def test_on_many_cpus_a_small_peak_is_not_called_exact(monkeypatch):
    monkeypatch.setattr(bpf_memory, "_CPUS", 144)
    alone, _ = run_here(workload("spike", 100))
    many, _ = run_here(memory_workload("threads", 32, 3))
    page = os.sysconf("SC_PAGE_SIZE")
    assert (source_of(alone) == "exact") == (alone.memory.peak_bound_bytes is None) == HAS_BATCH_POINTS
    assert source_of(many) == "attributed"
    error = 33 * 64 * page if HAS_BATCH_POINTS else 144 * (65536 - page)
    assert many.memory.peak_bound_bytes - many.memory.peak_bytes == error


@host
def test_a_kernel_with_no_shares_by_kind_still_gives_what_is_held():
    status = b"Name: x\nRssAnon: 3000 kB\nRssFile: 9000 kB\nRssShmem: 0 kB\n"

    def held_kib(pss_kib):
        return shares.parse(b"0-1 [rollup]\nRss: 12000 kB\nPss: %d kB\n" % pss_kib, status).held // 1024

    assert (held_kib(12000), held_kib(1000), shares.parse(None, status).held // 1024) == (3000, 1000, 3000)
    assert shares.parse(None, None) is None
