"""The two ways to follow memory, held against each other and against a known truth."""

import contextlib
import mmap
import os
import subprocess
import tempfile
from unittest import mock

import pytest

from jobacct.bpf import memory
from jobacct.bpf.hooks import Hooks
from jobacct.bpf.libbpf import ffi, library
from jobacct.bpf.links import Links
from jobacct.bpf.loader import LibbpfLoader
from jobacct.cgroup.group import Cgroup
from jobacct.collector.trackers.bpf_memory import WatchedMemory
from jobacct.collector.trackers.table import Scope
from tests.support import kernel
from tests.support.leaks import alive, published
from tests.support.memory_workloads import memory_workload
from tests.support.steps import near, run_here, started, wait_until
from tests.support.trackers import running
from tests.support.unprivileged import entering, own_cgroup
from tests.support.workloads import MIB, WORKLOAD, workload

BATCHES, CHANGES, OWN = library().WATCH_BATCHES, library().WATCH_CHANGES, library().WATCH_OWN_MEMCG
METHOD = BATCHES if kernel.HAS_BATCH_POINTS else CHANGES
BEST = METHOD | OWN


def mib(pages):
    return pages * mmap.PAGESIZE / MIB


@pytest.fixture(scope="module")
def hooks():
    with contextlib.closing(Hooks(LibbpfLoader())) as held:
        assert (held.follow_memory(BATCHES), held.follow_memory(CHANGES)) == (
            BATCHES * kernel.HAS_BATCH_POINTS,
            CHANGES,
        )
        yield held


@contextlib.contextmanager
def watched(hooks, folder, *methods):
    with contextlib.closing(Cgroup(str(folder))) as cgroup:
        watches = [hooks.watch(cgroup.id, method) for method in methods]
        try:
            hooks.memory.sweep(cgroup.fd)
            yield watches
        finally:
            for watch in watches:
                hooks.unwatch(watch)


@pytest.mark.guest
@pytest.mark.parametrize(
    "seed",
    [pytest.param(1, marks=pytest.mark.brief), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 9))],
)
def test_a_random_mix_agrees_between_the_methods_and_with_the_truth(hooks, seed):
    with (
        own_cgroup() as folder,
        tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs,
        watched(hooks, folder, BEST, CHANGES | OWN, CHANGES) as watches,
    ):
        said = subprocess.check_output([*entering(folder), *memory_workload("mix", seed, 300, tmpfs)], text=True)
        truth = int(said.partition("peak_bytes=")[2]) / MIB
        peaks = [mib(watch.peak_pages) for watch in watches]
        print(f"{os.cpu_count()} CPUs: truth {truth:.2f} MiB, peaks {peaks}")
        assert max(truth, *peaks) <= 1.01 * min(truth, *peaks)
        assert abs(mib(watches[0].anon_pages + watches[0].shmem_pages)) < 2


@pytest.mark.guest
@pytest.mark.brief
def test_a_late_watch_starts_from_what_is_held_whatever_each_cpu_has_counted(hooks):
    """One CPU's counter has risen by 120 MiB, and the other's has fallen by as much."""
    hopper = """if True:
        import mmap, os, sys
        for _ in range(3):
            os.sched_setaffinity(0, {0})
            block = mmap.mmap(-1, 40 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
            os.sched_setaffinity(0, {1})
            block.close()
        block = mmap.mmap(-1, 30 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        print(flush=True)
        sys.stdin.read()
    """
    with (
        own_cgroup() as folder,
        started([*entering(folder), "python", "-SIc", hopper]),
        contextlib.closing(Cgroup(str(folder))) as cgroup,
    ):
        held = int((folder / "memory.stat").read_text().split()[1]) / MIB
        for _ in range(2):  # the second finds the first's tally
            with watched(hooks, folder, BEST) as (watch,):
                (followed := WatchedMemory(hooks, watch, Scope(cgroup), None)).seed()
                peak_pages = max(watch.peak_pages, followed.level_pages)  # as a reading has it
                assert held > 30 and abs(mib(followed.level_pages) - held) < 1 and abs(mib(peak_pages) - held) < 1


@pytest.mark.guest
@pytest.mark.brief
def test_a_nested_memcg_counts_and_so_does_what_it_leaves_in_tmpfs(hooks):
    with own_cgroup() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        (folder / "cgroup.subtree_control").write_text("+memory")
        with watched(hooks, folder, BEST) as (watch,):
            for name, command in ("a", memory_workload("write", f"{tmpfs}/left", 30)), ("b", workload("spike", 40)):
                (folder / name).mkdir()
                subprocess.run([*entering(folder / name), *command], check=True)
                (folder / name).rmdir()
            assert near(mib(watch.peak_pages), 70, 0.01) and near(mib(watch.peak_shmem_pages), 30, 0.01)
            os.remove(f"{tmpfs}/left")
            assert abs(mib(watch.shmem_pages)) < 1


@pytest.mark.guest
@pytest.mark.full
def test_the_tallies_of_ended_steps_make_room_for_new_ones(private, monkeypatch):
    class Cramped:
        def __getattr__(self, function):
            return getattr(library(), function)

        def bpf_object__load(self, opened):
            for name in (b"tallies", b"tallies_pool") * kernel.HAS_BATCH_POINTS:
                library().bpf_map__set_max_entries(library().bpf_object__find_map_by_name(opened, name), 2)
            return library().bpf_object__load(opened)

    monkeypatch.setattr("jobacct.bpf.loader.library", Cramped)
    with contextlib.closing(Hooks(LibbpfLoader())) as keeper:
        keeper.stay()
        records = [run_here(workload("spike", 20))[0] for _ in range(5)]
        crowded, _ = run_here(["sh", "-c", '"$0" spike 20; sleep 1', WORKLOAD], ntasks=6)
    assert [record.quality.sources["memory.peak_bytes"] for record in records] == ["exact"] * 5
    assert crowded.quality.sources["memory.peak_bytes"] == ("sampled" if kernel.HAS_BATCH_POINTS else "exact")
    assert crowded.memory.peak_bytes > 19 * MIB


@pytest.mark.guest
@pytest.mark.full
def test_a_step_with_its_own_memcg_attaches_only_the_best_method(private):
    with running(workload("hold", 20)) as job:
        job.stdout.readline()
        groups = {name.partition(".")[0] for name in alive(published(private))} & {"link:batches", "link:changes"}
        assert groups == {"link:batches" if kernel.HAS_BATCH_POINTS else "link:changes"}
    wait_until(lambda: not alive(published(private)), "the hooks to go")


def deaden(monkeypatch, prefix):
    """Its programs attach, and never run."""
    link = Links._link

    def to_nothing(self, name, shared_id):
        if not name.startswith(f"link:{prefix}"):
            return link(self, name, shared_id)
        self._fds[name] = os.dup(self._fds["link:living"])
        return True

    monkeypatch.setattr(Links, "_link", to_nothing)


@pytest.mark.guest
@pytest.mark.full
def test_batch_points_that_fail_their_proof_give_way_to_every_change(private, monkeypatch):
    deaden(monkeypatch, "batches")
    record, _ = run_here(workload("pair", 50))
    assert any("at batch points did not work" in note for note in record.quality.notes) == kernel.HAS_BATCH_POINTS
    assert "link:changes.isolate" in published(private)
    assert record.quality.sources["memory.peak_bytes"] == "exact" and near(record.memory.peak_bytes, 100 * MIB, 0.01)


@pytest.mark.guest
@pytest.mark.full
def test_a_dead_charge_hook_is_found_out_by_a_collector_in_the_root_memcg(private, monkeypatch):
    deaden(monkeypatch, "batches.charge")
    with contextlib.closing(Hooks(LibbpfLoader())) as keeper:
        keeper.stay()
        first, second = (run_here(workload("spike", 100))[0] for _ in range(2))
    expected = ["sampled" if kernel.HAS_BATCH_POINTS else "exact", "exact"]
    assert [record.quality.sources["memory.peak_bytes"] for record in (first, second)] == expected
    assert near(first.memory.peak_bytes, 100 * MIB, 0.02) and near(second.memory.peak_bytes, 100 * MIB, 0.01)


@pytest.mark.guest
@pytest.mark.full
def test_the_proof_holds_beside_busy_processes_and_is_tried_again_after_a_passing_fault(private, monkeypatch):
    with contextlib.closing(Hooks(LibbpfLoader())) as held, contextlib.ExitStack() as neighbours:
        with monkeypatch.context() as patch:
            patch.setattr(memory, "_touched", mock.Mock(side_effect=OSError("no memory")))
            assert not held.follow_memory(METHOD)
        for _ in range(4):
            busy = neighbours.enter_context(subprocess.Popen(workload("faults", 8, 100000)))
            neighbours.callback(busy.kill)
        assert held.follow_memory(METHOD) == METHOD


@pytest.mark.guest
@pytest.mark.full
@pytest.mark.brief
def test_huge_pages_that_are_unmapped_in_part_are_seen_to_go(hooks):
    with (
        own_cgroup() as folder,
        watched(hooks, folder, BEST) as (watch,),
        started([*entering(folder), "taskset", "-c", "0", *memory_workload("punched", 60)]),
    ):
        assert mib(watch.anon_pages) < 3 and near(mib(watch.peak_pages), 60, 0.01)


@pytest.mark.kernel
@pytest.mark.host
def test_a_hook_that_never_fires_is_not_trusted(private, monkeypatch):
    deaden(monkeypatch, "batches")
    deaden(monkeypatch, "changes")
    record, _ = run_here(workload("hog", 300), mem="100M")
    assert (record.state, record.quality.sources["memory.peak_bytes"]) == ("OUT_OF_MEMORY", "sampled")
    assert record.memory.peak_bytes > 99 * MIB


@pytest.mark.kernel
@pytest.mark.host
def test_a_watch_fills_whole_cache_lines():
    assert ffi.sizeof("struct watch") % 64 == ffi.offsetof("struct watch", "anon_pages") % 64 == 0
