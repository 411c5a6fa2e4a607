"""Under load, nothing is lost or leaked. The long versions are marked full."""

import contextlib
import json
import os
import signal

import pytest

from jobacct.bpf import registry
from jobacct.bpf.hooks import Hooks
from jobacct.bpf.libbpf import library
from jobacct.bpf.loader import LibbpfLoader
from jobacct.bpf.places import TRAFFIC_GROUPS
from jobacct.collector import Gather, run
from tests.support.leaks import keys_in, open_descriptors, published, rings_in
from tests.support.steps import JOBACCT, innards, jobacct, near, run_here, started, wait_until
from tests.support.workloads import MIB, WORKLOAD, workload

pytestmark = pytest.mark.kernel


def history():
    return json.loads(jobacct("acct", "--json").stdout)


@pytest.fixture
def ids(tmp_path, monkeypatch):
    """Hooks of this test's own, held throughout so that what is left in their maps shows."""
    monkeypatch.setattr(registry, "FOLDER", str(tmp_path / "registry/v1"))
    with contextlib.closing(Hooks(LibbpfLoader())) as hooks:
        hooks.watch(2**62, 0)
        hooks.attach(*TRAFFIC_GROUPS)
        hooks.follow_memory(library().WATCH_CHANGES)
        yield published(registry.FOLDER)


def assert_nothing_left(ids, records):
    assert (keys_in(ids["map:cgroups"], 8), rings_in(ids["map:rings"])) == (1, 0)
    assert not any(os.path.exists(os.path.dirname(record["container"]["path"])) for record in records)
    assert os.listdir(f"{os.environ['JOBACCT_STATE_DIR']}/run/live") == []


@pytest.mark.host
@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.full)])
def test_steps_in_a_row(count, ids):
    descriptors = open_descriptors()
    jobs = {run(["true"]).job for _ in range(count)}
    records = history()
    assert len(jobs) == count and jobs == {record["job"] for record in records if record["state"] == "COMPLETED"}
    assert open_descriptors() == descriptors
    assert_nothing_left(ids, records)


@pytest.mark.host
def test_many_steps_in_one_launcher(ids):
    with contextlib.ExitStack() as stack:
        steps = [(stack.enter_context(Gather()), stack.enter_context(started(workload("hold")))) for _ in range(32)]
        for gather, task in steps:
            gather.add_task(task.pid)
        assert (published(registry.FOLDER), rings_in(ids["map:rings"])) == (ids, 32)
    records = history()
    assert [record["state"] for record in records] == ["COMPLETED"] * 32
    assert_nothing_left(ids, records)


@pytest.mark.host
@pytest.mark.parametrize("count", [12, pytest.param(128, marks=pytest.mark.full)])
def test_many_collectors_at_once(count):
    command = [*JOBACCT, "run", "-q", "--", "sh", "-c", '"$0" hold; "$0" spike 20; "$0" brief 20', WORKLOAD]
    with contextlib.ExitStack() as stack:
        collectors = [stack.enter_context(started(command, ready=0)) for _ in range(count)]
        assert {collector.stdout.readline() for collector in collectors} == {b"ready\n"}
        for collector in collectors:
            collector.stdin.close()
    records = history()
    assert len({record["job"] for record in records}) == count
    for record in records:
        assert (record["state"], record["processes"]["count"], record["quality"]["lost_events"]) == ("COMPLETED", 24, 0)
        assert near(record["memory"]["peak_bytes"], 20.2 * MIB, 0.03)
        assert not os.path.exists(record["container"]["path"])


@pytest.mark.host
def test_a_stopped_collector_loses_detail_and_no_totals(tmp_path):
    script = '"$0" brief 20000 1; "$0" orphans 5 1; "$0" spike 50; echo ready'
    outputs = ["--json", tmp_path / "record", "--tree", tmp_path / "tree"]
    with started([*JOBACCT, "run", "-q", *outputs, "--", "sh", "-c", script, WORKLOAD]) as collector:
        collector.send_signal(signal.SIGSTOP)
        collector.stdin.close()
        collector.stdout.readline()
        collector.send_signal(signal.SIGCONT)
    record = json.loads((tmp_path / "record").read_text())
    assert (record["state"], record["processes"]["count"], record["processes"]["running"]) == ("COMPLETED", 20010, 0)
    assert record["quality"]["lost_events"] > 0
    assert record["quality"]["sources"]["processes.count"] == "exact"
    assert record["io"]["write_bytes"] == 5 * MIB + 12
    assert near(record["memory"]["peak_bytes"], 50 * MIB, 0.02)
    assert 1000 < len((tmp_path / "tree").read_text().splitlines()) < 20010


@pytest.fixture
def cramp(tmp_path, monkeypatch):
    """Gives the named maps room for 16 entries, in hooks of this test's own."""
    names = []

    class Cramped:
        def __getattr__(self, function):
            return getattr(library(), function)

        def bpf_object__load(self, opened):
            for name in names:
                found = library().bpf_object__find_map_by_name(opened, name.encode())
                assert library().bpf_map__set_max_entries(found, 16) == 0
            return library().bpf_object__load(opened)

    monkeypatch.setattr(registry, "FOLDER", str(tmp_path / "registry/v1"))
    monkeypatch.setattr("jobacct.bpf.loader.library", Cramped)
    return names.extend


def test_full_pools_lose_nothing(cramp):
    cramp(["processes_pool", "threads_pool"])
    record, tree = run_here(workload("orphans", 100, 1))
    assert (record.processes.count, record.processes.running, record.io.write_bytes) == (102, 0, 100 * MIB)
    assert record.processes.peak > 16
    assert (record.quality.lost_events, len(tree)) == (0, 102)


@pytest.mark.host
@pytest.mark.parametrize("name", ["processes", "threads"])
def test_full_maps_lose_detail_and_say_so(name, cramp):
    cramp([name, f"{name}_pool"])
    record, tree = run_here(workload("orphans", 100, 1))
    assert (record.processes.count, record.processes.running, record.io.write_bytes) == (102, 0, 100 * MIB)
    assert record.quality.lost_events > 0 and len(tree) < 102
    assert record.quality.sources["processes.peak"] == "sampled"


@pytest.mark.host
def test_memory_that_an_outsider_frees_is_written_off(monkeypatch):
    """Without a memcg the counter can drift upward. The drift, put in by hand, must neither last nor kill."""
    monkeypatch.setattr("jobacct.collector.trackers.bpf_memory._DRIFT_PROOF_S", 0.1)
    monkeypatch.setattr("jobacct.collector.trackers.bpf.has_memcg", lambda cgroup: False)
    script = 'echo; read go; "$0" hold 30'
    with Gather(mem="100M") as gather, started(["sh", "-c", script, WORKLOAD]) as task:
        gather.add_task(task.pid)
        step = innards(gather._step).measurement
        step.tracker._watches[step.account.scope].anon_bias += 90 * MIB // os.sysconf("SC_PAGE_SIZE")
        os.write(task.stdin.fileno(), b"\n")
        assert task.stdout.readline() == b"ready\n"
        wait_until(lambda: gather.record().memory.current_bytes < 40 * MIB, "the drift to go")
    assert gather.record().state == "COMPLETED"


@pytest.mark.guest
@pytest.mark.full
@pytest.mark.parametrize("stressor", ["fork", "vfork", "exec", "clone", "pthread", "vm"])
def test_stress_ng(stressor, ids):
    command = [
        "stress-ng",
        f"--{stressor}",
        "2",
        "--vm-bytes",
        "128M",
        "--clone-max",
        "64",
        "--timeout",
        "6",
        "--temp-path",
        "/tmp",
    ]
    record, tree = run_here(
        ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *command], mem="1G", pids=3000
    )
    assert (record.processes.running, record.quality.lost_events, record.quality.notes) == (0, 0, [])
    assert record.processes.count == len(tree) > 2
    assert all(process.end_s is not None for process in tree)
    assert near(sum(process.cpu_s for process in tree), record.cpu.total_s, 0.05)
    assert record.memory.peak_bytes <= record.memory.charged_peak_bytes
    assert abs(record.memory.current_bytes) < 2 * MIB
    assert (keys_in(ids["map:cgroups"], 8), rings_in(ids["map:rings"])) == (1, 0)
    assert not os.path.exists(record.container.path)
