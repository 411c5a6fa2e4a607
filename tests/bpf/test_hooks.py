"""One set of hooks a node, and none after the last step."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobacct.bpf import registry
from jobacct.bpf.hooks import Hooks
from jobacct.bpf.libbpf import library
from jobacct.bpf.loader import LibbpfLoader
from tests.support.leaks import alive, keys_in, private_hooks, published, rings_in
from tests.support.steps import jobacct, run_here, started, wait_until
from tests.support.unprivileged import entering, own_cgroup
from tests.support.workloads import workload

pytestmark = pytest.mark.kernel


def hooks():
    return contextlib.closing(Hooks(LibbpfLoader()))


@pytest.mark.brief
def test_hooks_are_shared_and_the_memory_hook_comes_and_goes(private):
    changes = library().WATCH_CHANGES
    with hooks() as first:
        first.stay()
        before = published(private)
        with hooks() as second, hooks() as third:
            assert second.follow_memory(changes) == third.follow_memory(changes) == changes
            shared = published(private)
        assert {name.partition(".")[0] for name in shared.keys() - before.keys()} == {"link:changes"}
        assert before.items() <= shared.items()
        wait_until(lambda: alive(shared) == list(before), "the memory hook to go")
        with hooks() as fourth:
            assert fourth.follow_memory(changes) == changes
    wait_until(lambda: not alive(shared), "the hooks to go")
    assert private.stat().st_mode & 0o777 == 0o700


@pytest.mark.host
def test_a_killed_collector_is_purged_and_the_last_takes_the_hooks_along(tmp_path):
    program, folder = private_hooks(tmp_path)
    command = [sys.executable, program, "run", "-q", "--", *workload("hold")]
    with started(command) as survivor, started(command) as victim:
        ids = published(folder)
        assert (keys_in(ids["map:cgroups"], 8), rings_in(ids["map:rings"])) == (4, 2)
        victim.kill()
        victim.wait()
        with started(command):
            assert published(folder) == ids
        assert (keys_in(ids["map:cgroups"], 8), rings_in(ids["map:rings"])) == (2, 1)
        survivor.kill()
        wait_until(lambda: not alive(ids), "the hooks to go")
    wait_until(lambda: jobacct("stat", "--json").stdout.strip() == "[]", "the orphans to be finished")


@pytest.mark.host
@pytest.mark.parametrize("content", [b"", b"\xff junk=\n", b"another-boot map:watches=1\n"])
def test_a_stale_or_damaged_registry_is_started_afresh(private, content):
    private.mkdir(parents=True, mode=0o700)
    private.parent.chmod(0o700)
    (private / LibbpfLoader().build_name()).write_bytes(content)
    with hooks():
        assert "link:fork" in alive(published(private))


@pytest.mark.host
def test_a_stopped_collector_does_not_keep_others_from_starting(private, monkeypatch):
    monkeypatch.setattr(registry.Registry.mutex.__wrapped__, "__defaults__", (0.05,))
    stopped = registry.Registry(LibbpfLoader().build_name())
    with contextlib.closing(stopped), stopped.mutex():
        record, _ = run_here(workload("brief", 3))
    assert (record.quality.tracker, record.processes.count, record.quality.complete) == ("bpf", 4, True)
    assert any("hooks of its own" in note for note in record.quality.notes)


@pytest.mark.host
def test_a_pass_that_adopts_counts_no_newborn_twice(private):
    with hooks() as held, own_cgroup() as cgroup:
        watch = held.watch(cgroup.stat().st_ino, 0)
        with started([*entering(cgroup), *workload("brief", 20000)], ready=0) as job:
            while job.poll() is None:
                held.adopt()
        assert (watch.started, watch.running) == (20001, 0)


@pytest.mark.host
def test_another_collectors_pass_adopts_nothing(private):
    with (
        hooks() as adopter,
        hooks() as other,
        own_cgroup() as cgroup,
        started([*entering(cgroup), *workload("idle", 30)]),
    ):
        watch, own_pass, seen = adopter.watch(cgroup.stat().st_ino, 0), adopter.visit, []

        def after_anothers_pass():
            with ThreadPoolExecutor(1) as thread:
                thread.submit(other.visit).result()
            seen.append(watch.started)
            own_pass()

        adopter.visit = after_anothers_pass
        adopter.adopt()
        assert (seen, watch.started, watch.running) == ([0], 30, 30)
