"""Old and new kernels, libraries and Pythons: each gives the best that it can, and says why it gives no more."""

import contextlib
import os
import resource
import signal
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from jobacct.bpf import kernel_types, libbpf, loader, places
from jobacct.bpf.hooks import Hooks
from jobacct.cgroup import linux
from jobacct.collector.config import load_settings
from jobacct.collector.launch import doctor
from tests.support import kernel
from tests.support.memory_workloads import memory_workload
from tests.support.steps import near, run_here, started
from tests.support.unprivileged import entering, own_cgroup
from tests.support.workloads import MIB, WORKLOAD, workload

pytestmark = pytest.mark.kernel
host, guest, brief = pytest.mark.host, pytest.mark.guest, pytest.mark.brief


@guest
@brief
@pytest.mark.full
def test_the_hooks_load_at_the_first_try_and_leave_the_limit_on_locked_memory(private):
    lib, before = libbpf.library(), resource.getrlimit(resource.RLIMIT_MEMLOCK)
    stdin = os.fstat(0)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, small := (65536, 65536))
    try:
        with (
            mock.patch.object(loader, "_refusal", wraps=loader._refusal) as refusal,
            contextlib.closing(Hooks(loader.LibbpfLoader())) as hooks,
        ):
            hooks.stay()
            assert hooks.links.attach(*places.TRAFFIC_GROUPS, "hugetlb") and not refusal.called
            assert bool(hooks.follow_memory(lib.WATCH_BATCHES)) == kernel.HAS_BATCH_POINTS
            assert hooks.follow_memory(lib.WATCH_CHANGES)
            record, _ = run_here(["sh", "-c", '[ "$(ulimit -l)" = 64 ]'])
        assert (record.state, record.quality.tracker, record.quality.notes) == ("COMPLETED", "bpf", [])
        assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == small and os.path.samestat(os.fstat(0), stdin)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)


@guest
@brief
@pytest.mark.full
@pytest.mark.parametrize("tracker", ["auto", "netlink", "proc"])
def test_each_tracker_works_and_leaves_no_warning_in_the_kernels_log(tracker):
    record, _ = run_here(["sh", "-c", '"$0" spike 50; "$0" burn 200', WORKLOAD], tracker=tracker)
    assert (record.state, record.quality.tracker) == ("COMPLETED", tracker.replace("auto", "bpf"))
    assert record.cpu.total_s >= 0.2 and near(record.memory.peak_bytes, 50 * MIB, 0.05)
    assert [line for line in kernel.log().splitlines() if "WARNING:" in line or "run-time allocation" in line] == []


@guest
@brief
def test_the_charged_peak_and_the_major_faults_are_exact_whatever_files_the_kernel_has(scratch):
    subprocess.run(memory_workload("write", scratch / "file", 2), check=True)
    code = f"""if True:
        import mmap, os, resource
        os.fsync(fd := os.open("{scratch}/file", os.O_RDONLY))
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        (pages := mmap.mmap(fd, 0, prot=mmap.PROT_READ)).madvise(mmap.MADV_RANDOM)
        pages[: 20 * mmap.PAGESIZE]
        mmap.mmap(-1, 60 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    """
    record, _ = run_here(["python", "-SIc", code], freq="0")
    sources = record.quality.sources
    assert sources["memory.charged_peak_bytes"] == sources["memory.major_faults"] == "exact"
    assert record.memory.charged_peak_bytes >= record.memory.peak_bytes > 60 * MIB and record.memory.major_faults >= 20


@host
def test_the_build_for_old_kernels_counts_alike(private, monkeypatch):
    monkeypatch.setattr(kernel_types, "names_among", lambda *names: set())
    with contextlib.closing(Hooks(loader.LibbpfLoader())) as hooks, own_cgroup() as top:
        hooks.stay()
        record, tree = run_here(["sh", "-c", '"$0" pair 50; "$0" orphans 20 1', WORKLOAD])
        folders = [top, top / "a", top / "a/b", deepest := top / "a/b" / "/".join("c" * 40)]
        deepest.mkdir(parents=True)
        watches = [hooks.watch(folder.stat().st_ino, 0) for folder in folders[:3] for _ in range(3)]
        subprocess.run([*entering(deepest), *workload("brief", 5)], check=True)
        counted = [(watch.started, bool(watch.crowded)) for watch in watches]
    assert counted == [(6, False)] * 2 + [(0, True)] + [(6, False)] * 6
    assert (record.quality.tracker, record.quality.lost_events, record.processes.count) == ("bpf", 0, len(tree))
    assert near(record.memory.peak_bytes, 100 * MIB, 0.02) and near(record.io.write_bytes, 20 * MIB, 0.001)


@host
def test_a_kernel_that_would_warn_is_offered_no_batch_points(monkeypatch):
    monkeypatch.setattr("builtins.open", mock.mock_open(read_data=b"0::/\n"))
    for signs, expected in (places.SIGNS, True), ({places.CALLBACKS}, False):
        tries = loader._tries(set(signs), places.wanted_here(signs, allows_fentry=True))
        assert any("sweep" in places.choose(wanted, lambda name: True) for _, wanted in tries) == expected


@host
def test_the_copy_for_an_old_libbpf_has_only_old_kinds_and_every_id():
    words = [1, 1 << 24, 4, 32, 1, 16 << 24, 8, 1, 17 << 24, 1, 0, 1, 18 << 24, 1, 1, 19 << 24 | 1, 8, 1, 5, 6]
    types = struct.pack(f"{len(words) + 3}I", *words, 1, 8 << 24, 5)
    longer = struct.pack("HBB7I", 0xEB9F, 1, 0, 32, 0, len(types), len(types), 3, 0, 0)
    copy = kernel_types.in_old_kinds(longer + types + b"\0a\0")
    assert struct.unpack_from("5I", copy, 4) == (24, 0, len(types), len(types), 3) and copy.endswith(b"\0a\0")
    kinds = [struct.unpack_from("I", copy, 24 + 4 * at)[0] >> 24 for at in (1, 5, 8, 12, 15, 21)]
    assert kinds == [1, 4, 1, 10, 5, 8]
    real = Path(kernel_types.PATH).read_bytes()
    assert kernel_types.in_old_kinds(once := kernel_types.in_old_kinds(real)) == once


@host
@pytest.mark.parametrize(("stand_in", "cause"), [("libm.so.6", "is too old"), ("libabsent.so.0", "is not installed")])
def test_without_a_fit_libbpf_the_next_tracker_says_why(stand_in, cause, monkeypatch):
    real = libbpf.ffi
    monkeypatch.setattr(libbpf, "ffi", mock.Mock(dlopen=lambda name: real.dlopen(stand_in), error=real.error))
    libbpf.library.cache_clear()
    quality = run_here(["true"])[0].quality
    assert quality.tracker == "netlink" and cause in quality.tracker_reason


@host
def test_doctor_loads_bcc_only_if_it_is_asked_for_or_needed():
    def tried(**settings):
        with mock.patch.object(doctor, "open_named", wraps=doctor.open_named) as opening:
            list(doctor.check_host(load_settings(settings)))
        return [call.args[0] for call in opening.call_args_list]

    with mock.patch("jobacct.bpf.bcc_loader.BccLoader.load", side_effect=libbpf.BpfError("this test allows none")):
        assert tried() == tried(tracker="proc") == ["bpf", "netlink", "proc"] and "bcc" in tried(tracker="bcc")
        with mock.patch.object(kernel_types, "PATH", "/nonexistent"):
            assert "bcc" in tried()


@host
def test_a_python_that_was_built_without_these_calls_still_has_them(monkeypatch):
    for module, name in (os, "pidfd_open"), (os, "memfd_create"), (signal, "pidfd_send_signal"):
        monkeypatch.delattr(module, name, raising=False)
    with open(linux.memfd_create("test")) as file:
        assert not os.get_inheritable(file.fileno())
    with started(workload("hold")) as process, open(linux.pidfd_open(process.pid)) as pidfd:
        linux.pidfd_send_signal(pidfd.fileno(), signal.SIGTERM)
        assert process.wait() == -signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        linux.pidfd_open(process.pid)
    record, _ = run_here(workload("hog", 0), time="1s")
    assert (record.state, record.exit.signal) == ("TIMEOUT", signal.SIGTERM)
