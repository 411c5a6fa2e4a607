import contextlib
import errno
import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.core.record import Cpu, Memory
from jobacct.collector.history import journal, offspring, series
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.store import Store
from jobacct.collector.history.writer import store_final
from jobacct.collector.host import procfs
from tests.support.history import HOSTILE, details_of, new_writer, process, running, step, store, stored_records
from tests.support.steps import wait_until


def folder():
    return place_to_write(os.geteuid()).folder


def standing(record):
    version = Store(place_to_write(record.uid)).find(journal.step_name(record))
    return version and version.record


def recover(record):
    store_final(record, Policy())


def test_a_step_comes_back_as_it_went_in():
    processes = [process(n, n - 1 or None, HOSTILE, argv=[HOSTILE, str(n)], exit_code=n % 3) for n in range(1, 1235)]
    record = store(step(command=[HOSTILE], node=HOSTILE), processes)
    assert stored_records() == [record]
    assert details_of("1").processes == processes
    assert sorted(os.listdir(folder())) == ["history.db"]


def test_a_step_is_readable_from_its_start_and_at_each_checkpoint():
    record, writer = step(), new_writer()
    writer.started(running(record))
    assert stored_records() == [running(record)]
    writer.sampled(running(record, 5.0))
    assert stored_records() == [running(record, 5.0)]


def test_a_killed_writer_leaves_a_step_that_recovery_can_finish():
    record = step()
    if (pid := os.fork()) == 0:
        try:
            writer = new_writer()
            writer.started(running(record))
            writer.processes_ended([process(n, None, "a") for n in range(700)])
            writer.sampled(running(record, 2.0))
            writer.processes_ended([process(n, None, "a") for n in range(700, 1100)])
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    assert standing(record) == running(record, 2.0)
    assert standing(replace(record, step="1")) is None
    recover(record)
    assert stored_records() == [standing(record)] == [record]
    details = details_of("1")
    assert [p.id for p in details.processes] == list(range(1000))
    assert [point.time_s for point in details.series] == [2.0, 10.0]


@pytest.mark.parametrize("first_frame", [None, False, True], ids=["no file yet", "an empty file", "a checkpoint"])
def test_the_true_end_survives_a_reader_that_is_moving_the_lost_one(monkeypatch, first_frame):
    store(step("0"))  # with a database in place, a short step waits in the journal
    record, writer = step(), new_writer(takes_over=True)
    recover(replace(running(record, 0.5), state="LOST"))
    if first_frame is not None:
        writer.started(running(record, 0.4))
    if first_frame is False:
        os.truncate(file := next(iter(writer._files.values())).path, 0)
        writer._files[folder()] = journal.FrameFile(file, 0o600)
    ender = threading.Thread(target=writer.finished, args=[record])
    remove = journal.remove

    def remove_after_the_end_has_come(paths):
        monkeypatch.setattr(journal, "remove", remove)
        ender.start()
        ender.join(0.5)
        remove(paths)

    monkeypatch.setattr(journal, "remove", remove_after_the_end_has_come)
    Store(place_to_write(record.uid)).tidy()
    ender.join()
    assert standing(record) == record


def test_a_recovery_that_was_overtaken_by_the_true_end_leaves_it_alone():
    store(step("0"))  # with a database in place, a short step waits in the journal
    record = store(step(elapsed_s=0.5))
    recover(replace(running(record, 0.2), state="LOST"))
    assert standing(record) == record


def test_a_true_end_keeps_the_tree_and_series_of_the_lost_entry_that_it_replaces():
    store(step("0"))
    record, writer, processes = step(elapsed_s=0.5), new_writer(), [process(n, None, "a") for n in range(3)]
    writer.started(running(record))
    writer.processes_ended(processes)
    writer.sampled(running(record, 0.2))
    recover(replace(running(record, 0.2), state="LOST"))
    recover(record)
    details = details_of(record.job)
    assert (details.processes, [point.time_s for point in details.series]) == (processes, [0.2, 0.5])


@pytest.mark.parametrize(
    ("lost_at_s", "locked"), [(0.2, False), (5, False), (5, True)], ids=["journal", "database", "locked database"]
)
def test_a_lost_step_that_is_reopened_runs_again_and_keeps_both_halves(lost_at_s, locked):
    store(step("0"))
    record, processes = step(elapsed_s=9), [process(n, None, "a") for n in range(1300)]
    first, second = new_writer(), new_writer(takes_over=True)
    first.started(running(record))
    first.processes_ended(processes[:700])
    first.sampled(running(record, lost_at_s))
    recover(replace(running(record, lost_at_s), state="LOST"))
    with contextlib.closing(sqlite3.connect(place_to_write(record.uid).database)) as reader:
        if locked:
            reader.executescript("BEGIN; SELECT * FROM steps")
        second.started(running(record, lost_at_s + 0.1))
    Store(place_to_write(record.uid)).tidy()
    assert standing(record) == running(record, lost_at_s + 0.1)
    second.processes_ended(processes[700:])
    second.sampled(running(record, 7))
    second.finished(record)
    details = details_of(record.job)
    assert (details.processes, [point.time_s for point in details.series]) == (processes, [lost_at_s, 7, 9])
    assert standing(record) == record


def test_a_torn_checkpoint_gives_way_to_the_one_before():
    record, writer = step(), new_writer()
    writer.started(running(record))
    writer.sampled(running(record, 5.0))
    (path,) = (os.path.join(folder(), name) for name in os.listdir(folder()))
    whole = sum(8 + len(frame) for frame in journal.read_frames(path))
    for cut in range(1, 200, 13):
        os.truncate(path, whole - cut)
        assert stored_records() == [running(record)]


def test_after_a_reboot_the_last_checkpoint_stands_as_lost(monkeypatch):
    record, writer = step(), new_writer()
    writer.started(running(record))
    writer.sampled(running(record, 5.0))
    monkeypatch.setattr(procfs, "boot_id", lambda: "another boot")
    with monkeypatch.context() as patch:
        patch.setattr(os, "uname", lambda: os.uname_result(("Linux", "another-host", "", "", "")))
        assert [found.state for found in stored_records()] == ["RUNNING"]
    (lost,) = stored_records()
    assert (lost.state, lost.elapsed_s, lost.cpu, lost.quality.complete) == ("LOST", 5.0, record.cpu, False)
    assert sorted(os.listdir(folder())) == ["history.db"]


def test_a_long_series_is_bounded_and_keeps_its_spike_and_its_totals():
    def sample(n):
        memory = Memory(current_bytes=1, interval_peak_bytes=999 if n == 4321 else 1)
        return running(record, n / 100, cpu=Cpu(total_s=n / 200), memory=memory)

    record = step(elapsed_s=200.0, cpu_s=100.0)
    store(record, samples=map(sample, range(1, 20_000)))
    points = details_of("1").series
    assert series.MAX_POINTS / 2 <= len(points) <= series.MAX_POINTS
    assert [point.time_s for point in points if point.peak_bytes == 999] == [pytest.approx(43.21, abs=0.65)]
    assert all(point.cpu_s == pytest.approx(point.time_s / 2) for point in points)
    assert points[-1].time_s == 200


def test_samples_from_after_a_step_s_end_join_its_last_point():
    record = step(elapsed_s=2.0, cpu_s=1.5)
    peaks = {1: 5, 2.1: 999, 2.2: 7}
    store(record, samples=[running(record, at, memory=Memory(interval_peak_bytes=peak)) for at, peak in peaks.items()])
    points = details_of("1").series
    assert ([(point.time_s, point.peak_bytes) for point in points], points[-1].cpu_s) == ([(1, 5), (2, 999)], 1.5)


def test_checkpoints_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(journal, "_COMPACT_AT", 20_000)
    record, writer = step(), new_writer()
    writer.started(running(record))
    for n in range(200):
        writer.sampled(running(record, cpu=Cpu(total_s=n)))
    (name,) = os.listdir(folder())
    assert os.path.getsize(os.path.join(folder(), name)) < 50_000
    assert stored_records()[0].cpu.total_s == 199


def subshells(count):
    """Each subshell ends after its child, and the script ends last."""
    for n in range(1, count + 1):
        yield process(2 * n + 1, 2 * n, "grep", 0.5, read_bytes=3, peak_rss_bytes=n)
        yield process(2 * n, 1, "sh", 0.25)
    yield process(1, None, "script", 0.125)


def test_past_the_cap_processes_are_summed_under_their_nearest_stored_ancestor(monkeypatch):
    monkeypatch.setattr(offspring, "MAX_ROWS", 100)
    store(step(), [*subshells(5000), process(20_000, 1, "late", 30.0)])
    details = details_of("1")
    assert len(details.processes) == 102
    assert {"script", "late"} <= {p.comm for p in details.processes}
    sums = {(f.parent, f.comm): (f.number, f.cpu_s, f.read_bytes, f.peak_rss_bytes) for f in details.folds}
    assert sums == {(1, "grep"): (4950, 2475, 14850, 5000), (1, "sh"): (4950, 1237.5, None, None)}


def test_memory_is_flat_and_totals_whole_when_every_name_and_parent_differs(monkeypatch):
    monkeypatch.setattr(offspring, "MAX_ROWS", 100)
    monkeypatch.setattr(offspring, "_MAX_FOLDS", 50)
    record, writer, sizes = step(), new_writer(), []
    writer.started(running(record))
    tracemalloc.start()
    try:
        for batch in range(20):
            writer.processes_ended([process(n, -n, f"p{n}", 0.5) for n in range(batch * 500 + 1, batch * 500 + 501)])
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    writer.finished(record)
    details = details_of("1")
    assert sizes[-1] - sizes[2] < 20_000
    assert len(details.processes) + sum(fold.number for fold in details.folds) == 10_000
    assert sum(item.cpu_s for item in details.processes + details.folds) == 5000


def test_arguments_have_a_budget(monkeypatch):
    monkeypatch.setattr(offspring, "MAX_ARGV_CHARS", 1500)
    processes = [process(n, None, "a", argv=["x" * 1000], signal=9, left=True) for n in (1, 2)]
    store(step(), processes)
    assert details_of("1").processes == [processes[0], replace(processes[1], argv=None, argv_truncated=True)]


@pytest.mark.parametrize("then_full", [False, True])
@pytest.mark.parametrize("hung", [journal.OPEN, journal.TREE])
def test_a_hung_write_holds_up_no_sample_and_loses_nothing(monkeypatch, hung, then_full):
    record, writer = step(), new_writer(patience_s=0.01)
    writer.started(running(record))
    append, entered, thawed = journal.FrameFile.append, [], threading.Event()

    def hang_once(file, *arguments, **options):
        if file.path.endswith(hung) and not entered:
            entered.append(file)
            assert thawed.wait(60)
            if then_full:
                raise OSError(errno.ENOSPC, "No space left on device")
        append(file, *arguments, **options)

    def feed():
        n = len(fed)
        fed.append(batch := [process(id, None, "a") for id in range(600 * n, 600 * n + 600)])
        writer.sampled(running(record, n / 1000))
        writer.processes_ended(batch)
        return entered

    monkeypatch.setattr(journal.FrameFile, "append", hang_once)
    fed = []
    try:
        wait_until(feed)
        for _ in range(3):
            feed()
    finally:
        thawed.set()
    writer.finished(record)
    details = details_of("1")
    assert stored_records() == [record]
    assert len(details.series) == len(fed) + 1
    assert len({p.id for p in details.processes}) + sum(fold.number for fold in details.folds) == 600 * len(fed)
    assert bool(details.folds) == (then_full and hung == journal.TREE)


def test_many_writers_at_once_lose_nothing():
    def write(worker):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: store(step(f"{worker}", f"{n}"), [process(1, None, "a")]), range(40)))

    children = []
    for worker in range(4):
        if (pid := os.fork()) == 0:
            try:
                write(worker)
            finally:
                os._exit(0)
        children.append(pid)
    stored_records()
    for pid in children:
        os.waitpid(pid, 0)
    assert sorted((int(r.job), int(r.step)) for r in stored_records()) == [(j, s) for j in range(4) for s in range(40)]


def test_a_very_short_step_does_not_load_sqlite():
    store(step())
    code = (
        "import json, sys; from jobacct.collector.history.writer import HistoryWriter, Policy, StepRecord;"
        "record = StepRecord.from_dict(json.loads(sys.argv[1])); writer = HistoryWriter(Policy());"
        "writer.started(record); writer.finished(record); writer.hand_over(); print('sqlite3' in sys.modules)"
    )
    short = step("2", elapsed_s=0.01)
    assert subprocess.check_output([sys.executable, "-c", code, json.dumps(short.to_dict())], text=True) == "False\n"
    assert short in stored_records()


def test_short_steps_go_to_the_database_in_batches():
    for n in range(100):
        store(step(str(n), elapsed_s=0.01))
    assert len(os.listdir(folder())) < 35


def test_with_its_folder_unusable_a_step_waits_in_the_spare_one():
    os.makedirs(os.path.dirname(folder()), exist_ok=True)
    with open(folder(), "w"):
        pass
    record = store(step(), [process(n, None, "a") for n in range(600)])
    assert stored_records() == [record]
    details = details_of("1")
    assert len(details.processes) + sum(fold.number for fold in details.folds) == 600
    os.unlink(folder())
    assert stored_records() == [record]
    assert os.listdir(place_to_write(os.geteuid()).spare) == []


def test_with_nowhere_to_write_only_the_end_raises(state_dir, monkeypatch):
    (state_dir / "file").touch()
    monkeypatch.setenv("JOBACCT_STATE_DIR", str(state_dir / "file"))
    record, writer = step(), new_writer()
    writer.started(running(record))
    writer.sampled(running(record, 1.0))
    writer.processes_ended([process(n, None, "a") for n in range(600)])
    with pytest.raises(JobacctError, match=r"not in the history: .*JOBACCT_STATE_DIR"):
        writer.finished(record)
