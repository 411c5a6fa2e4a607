"""Bytes by file system and through sockets, against known amounts."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobacct.bpf import commands, loader, registry
from jobacct.bpf.hooks import Hooks
from jobacct.bpf.places import TRAFFIC_GROUPS
from jobacct.collector import Gather
from jobacct.collector.config import load_settings
from jobacct.collector.core.record import Filesystem, Network, StepRecord
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.running import RunningStep
from tests.support import kernel
from tests.support.guest import in_guest
from tests.support.io_workloads import IO_WORKLOAD, io_workload
from tests.support.leaks import keys_in, published
from tests.support.steps import near, run_here
from tests.support.trackers import running
from tests.support.unprivileged import for_nobody, own_cgroup
from tests.support.ways import way_named
from tests.support.workloads import MIB

pytestmark = pytest.mark.kernel

SIZES = {"ext4": 2 * MIB, "tmpfs": MIB + 4096, "9p": MIB // 2}
PLAIN, UNCOUNTED_BY_THREADS = ["plain", "positioned", "vectored", "sendfile"], ["aio", "aio-direct", "splice"]
RINGS = ["uring", "uring-vectored", "uring-fixed", "uring-worker"]


@pytest.fixture(scope="module", autouse=True)
def hooks():
    """Held, so that no test waits for them to load."""
    with contextlib.closing(Hooks(loader.LibbpfLoader())) as held:
        held.stay()
        held.attach(*TRAFFIC_GROUPS)
        held.follow_memory(loader.library().WATCH_BATCHES)
        assert not in_guest() or held.links.attached.issuperset(TRAFFIC_GROUPS)
        yield held


@pytest.fixture
def source(scratch):
    (scratch / "source").write_bytes(os.urandom(2 * MIB))
    return scratch / "source"


@pytest.fixture
def places():
    """A file of its own size on each kind of file system, in the guest."""
    with contextlib.ExitStack() as folders:
        found = {}
        for kind, mount in {"ext4": "/scratch", "tmpfs": "/dev/shm", "9p": "/run/guest"}.items():
            folder = Path(folders.enter_context(tempfile.TemporaryDirectory(dir=mount)))
            folder.chmod(0o777)
            (folder / "in").write_bytes(os.urandom(SIZES[kind]))
            found[kind] = SimpleNamespace(mount=mount, source=folder / "in", target=folder / "out")
        yield found


def used(record):
    """Without the guest's root, from which programs load."""
    return {one.type: (one.read_bytes, one.write_bytes) for one in record.io.filesystems if one.mount != "/"}


def copies(how, *pairs):
    return [word for source, target in pairs for word in ("copy", how, source, target, "then")]


@pytest.mark.guest
@pytest.mark.parametrize("how", [*PLAIN, *UNCOUNTED_BY_THREADS, *RINGS])
@pytest.mark.brief
def test_every_call_is_billed_to_its_file_system(places, how):
    ring = ["ext4", "9p"] if how == "aio-direct" else ["ext4", "tmpfs", "9p"]  # tmpfs has no direct I/O until 6.6
    pairs = list(zip(ring, ring[1:] + ring[:1], strict=True))
    words = copies(how, *((places[source].source, places[target].target) for source, target in pairs))
    record, (process,) = run_here(io_workload(*words), filesystems=True)
    for source, target in pairs:
        assert places[target].target.read_bytes() == places[source].source.read_bytes()
    if how in RINGS and not kernel.TELLS_RING_REQUESTS:
        assert record.io.write_bytes == 0 and used(record) == {}
        assert {record.quality.sources[key] for key in ("io.write_bytes", "io.filesystems")} == {"sampled"}
        return
    assert used(record) == {target: (SIZES[target], SIZES[source]) for source, target in pairs}
    assert {one.mount for one in record.io.filesystems} - {"/"} == {places[kind].mount for kind in ring}
    total = sum(SIZES[kind] for kind in ring)
    for counted in record.io, record.tasks[0].io, process:
        assert near(counted.read_bytes, total, 0.001) and counted.write_bytes == total
    sources = record.quality.sources
    expected = ("sampled", "sampled") if how in RINGS else ("exact", "attributed")
    assert (sources["io.read_bytes"], sources["io.filesystems"]) == expected


@pytest.mark.guest
@pytest.mark.brief
def test_a_copy_within_one_file_system_by_the_kernel(places):
    disk = places["ext4"]
    record, _ = run_here(io_workload("copy", "range", disk.source, disk.target), filesystems=True)
    assert used(record) == {"ext4": (2 * MIB, 2 * MIB)}


@pytest.mark.guest
@pytest.mark.brief
def test_a_copy_within_an_overlay_counts_once(tmp_path):
    (tmp_path / "in").write_bytes(bytes(MIB))
    record, (process,) = run_here(io_workload("copy", "range", tmp_path / "in", tmp_path / "out"), filesystems=True)
    (root,) = record.io.filesystems
    assert (root.mount, root.type) == ("/", "overlay")
    for counted in record.io, root, process:
        assert near(counted.read_bytes, MIB, 0.01) and counted.write_bytes == MIB


@pytest.mark.guest
def test_pipes_devices_the_kernels_files_and_neighbours_are_left_out(source):
    script = f"cd {source.parent}; mkfifo fifo; cat source /proc/cpuinfo > fifo & cat fifo > /dev/null; "
    script += "head -c 1M /dev/zero | cat > /dev/null; wait"
    with subprocess.Popen(io_workload("cached", 10**9, source)) as neighbour:
        try:
            record, _ = run_here(["sh", "-c", script], filesystems=True)
        finally:
            neighbour.kill()
    assert used(record) == {"ext4": (2 * MIB, 0)} and record.io.read_bytes > 6 * MIB


@pytest.mark.guest
@pytest.mark.brief
def test_a_running_step_shows_its_bytes_once(places):
    disk, memory = places["ext4"], places["tmpfs"]
    once = [*copies("plain", (disk.source, memory.target)), "messages", "plain", "udp", 10, 100, "then", "wait", "then"]
    with running(io_workload(*once, *once), filesystems=True) as job:
        job.stdout.readline()
        samples = [job.sample(), job.sample()]
        job.stdin.write("x"), job.stdin.flush(), job.stdout.readline()
        samples.append(job.sample())
    for record, turns in zip([*samples, job.record], (1, 1, 2, 2), strict=True):
        assert used(record) == {"ext4": (turns * 2 * MIB, 0), "tmpfs": (0, turns * 2 * MIB)}
        assert record.network == Network(turns * 1000, turns * 1000)


@pytest.mark.guest
@pytest.mark.parametrize("where", [[], ["thread", "then"]], ids=["leader", "thread"])
@pytest.mark.brief
def test_what_a_process_did_before_it_came_or_after_it_left_is_not_the_steps(source, where):
    read_it = copies("plain", (source, "/dev/null"))
    with Gather(filesystems=True) as outer, Gather(filesystems=True) as inner:
        words = io_workload(*where, *read_it, "wait", "then", "cached", 10, source)
        with outer.popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            inner.add_task(process.pid)
            process.stdin.close()
        records = [gather.close() for gather in (inner, outer)]
    assert list(map(used, records)) == [{"ext4": (40960, 0)}, {"ext4": (2 * MIB, 0)}]


@pytest.mark.guest
def test_a_private_mount_is_named_as_the_job_sees_it_and_too_many_are_lumped(scratch):
    folder = scratch / "a \x1b[31m\nb"
    folder.mkdir()
    write = "mount -t tmpfs none $0; printf 12345 > $0/f".replace("$0", shlex.quote(str(folder)))
    script = f"{write}; echo; read line; for n in $(seq 70); do {write}; done"
    with running(["unshare", "-m", "sh", "-ec", f"{script} || true"], filesystems=True) as job:
        job.stdout.readline()
        assert Filesystem(str(folder), "tmpfs", 0, 5) in job.sample().io.filesystems
        job.stdin.write("\n")
    found = job.record.io.filesystems
    assert sum(one.write_bytes for one in found if one.type in ("tmpfs", None)) == 71 * 5
    assert any((one.mount, one.type) == (None, None) for one in found)


@pytest.mark.guest
def test_a_step_leaves_no_entry_behind(source):
    before = keys_in(published()["map:filesystems"], 8)
    record, _ = run_here(io_workload("cached", 1, source), filesystems=True)
    assert used(record) == {"ext4": (4096, 0)} and keys_in(published()["map:filesystems"], 8) == before


@pytest.mark.guest
@pytest.mark.full
def test_a_user_gets_them_from_the_service(places):
    words = [*copies("splice", (places["ext4"].source, places["tmpfs"].target)), "messages", "plain", "tcp", 10, 100]
    with way_named("served", "--filesystems") as way:
        _, plain = way.run([], [for_nobody(IO_WORKLOAD), *words])
    record = StepRecord.from_dict(plain)
    assert used(record) == {"ext4": (2 * MIB, 0), "tmpfs": (0, 2 * MIB)} and record.network == Network(1000, 1000)


@pytest.mark.guest
@pytest.mark.parametrize("is_restart", [False, True])
def test_a_step_that_ran_before_it_was_followed_has_lower_bounds(source, is_restart):
    """The first collector leaves its figures in the living thread, and the second must not take them for new."""
    once = ["cached", 10, source, "then", "messages", "plain", "udp", 10, 100, "then", "wait", "then"]
    with running(io_workload(*once, *once), filesystems=True) as job:
        job.stdout.readline()
        plan = Plan(load_settings({"filesystems": True}), "1", "0", 0, published=False, steerable=False)
        plan = plan._replace(borrowed=job.sample().container.path)
        late = RunningStep(plan._replace(earlier=job.sample(), held=True) if is_restart else plan)
        try:
            late.begin()
            job.stdin.write("x"), job.stdin.flush(), job.stdout.readline()
        finally:
            record = late.finish().record
    turns = 1 + is_restart
    assert used(record) == {"ext4": (turns * 40960, 0)} and record.network == Network(turns * 1000, turns * 1000)
    assert {record.quality.sources[key] for key in ("io.read_bytes", "io.filesystems", "network.sent_bytes")} == {
        "sampled"
    }
    assert used(job.record) == {"ext4": (81920, 0)}


@pytest.mark.guest
def test_a_detached_step_can_still_be_read(source):
    with own_cgroup() as folder:
        step = RunningStep(
            Plan(load_settings({"filesystems": True}), "1", "0", 0, published=False, borrowed=str(folder))
        )
        step.begin()
        step.detach()
        assert step.read().io.filesystems == []


@pytest.mark.host
def test_a_user_cannot_turn_on_what_slows_the_neighbours():
    with way_named("served") as way:
        _, record = way.run(["--filesystems"], ["true"])
    assert record["quality"]["tracker"] == "bpf" and record["io"]["filesystems"] is None
    assert any("set filesystems = true" in note for note in record["quality"]["notes"])


def counts_sockets(hooks):
    """Every kernel of the guest's does, and so does any other from 6.5."""
    return "sockets" in hooks.links.attached or kernel.RELEASE >= (6, 5)


@pytest.mark.parametrize("kind", ["tcp", "tcp6", "udp", "udp6", "unix"])
@pytest.mark.brief
def test_messages_on_loopback(hooks, kind):
    ways = ["plain", "vectored", "message", "uring", "uring-message"]
    record, _ = run_here(io_workload(*(word for how in ways for word in ("messages", how, kind, 20, 1000, "then"))))
    truth = None if not counts_sockets(hooks) else 0 if kind == "unix" else 100_000
    assert record.network == Network(truth, truth)


@pytest.mark.guest
@pytest.mark.parametrize("how", ["plain", "sendfile", "splice"])
@pytest.mark.brief
def test_a_file_through_tcp(source, how):
    record, _ = run_here(io_workload("stream", how, "tcp", source), filesystems=True)
    assert record.network == Network(2 * MIB, 2 * MIB) and used(record) == {"ext4": (2 * MIB, 0)}
    assert record.quality.sources["network.sent_bytes"] == "attributed"


@pytest.mark.parametrize("how", ["uring", "splice", "aio"])
@pytest.mark.parametrize(
    "tracker", ["bpf", *(pytest.param(name, marks=pytest.mark.host) for name in ("netlink", "proc"))]
)
def test_by_default_the_totals_are_right_or_called_lower_bounds(hooks, source, tracker, how):
    record, _ = run_here(io_workload("copy", how, source, "/dev/null"), tracker=tracker)
    is_hooked = tracker == "bpf" and ("rings" if how == "uring" else "calls") in hooks.links.attached
    is_hooked &= how != "uring" or kernel.TELLS_RING_REQUESTS
    assert near(record.io.read_bytes, 2 * MIB, 0.01) == is_hooked and record.io.filesystems is None
    assert is_hooked or record.quality.sources["io.read_bytes"] == record.quality.sources["io.write_bytes"] == "sampled"
    assert tracker == "bpf" or record.network == Network()


def test_without_fentry_file_systems_are_unknown(source, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FOLDER", str(tmp_path / "registry/v1"))
    monkeypatch.setattr(commands, "forbids_fentry", lambda: True)
    record, _ = run_here(io_workload("cached", 1, source), filesystems=True, network=False)
    assert record.quality.tracker == "bpf" and record.quality.sources["io.read_bytes"] == "sampled"
    assert record.io.filesystems is None and record.network == Network()
    assert any("bytes by file system are unknown" in note for note in record.quality.notes)
