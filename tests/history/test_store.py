import contextlib
import os
import sqlite3
import time
from pathlib import Path
from unittest import mock

import pytest

from jobacct.collector.core.record import StepRecord
from jobacct.collector.history import database, database_file, reader, spool_delivery
from jobacct.collector.history.places import place_to_write
from tests.support.history import details_of, jobacct, new_writer, process, running, step, store, stored_records

DAY = 86400


@pytest.fixture
def path():
    return Path(place_to_write(os.geteuid()).database)


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(database_file, "_READ_WAIT_S", 0.01)
    monkeypatch.setattr(database_file, "_WRITE_WAIT_S", 0.01)


@contextlib.contextmanager
def sql(path, *statements):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        for statement in statements:
            connection.execute(statement)
        yield connection


def jobs():
    return [record.job for record in stored_records()]


def noise(count):
    return [process(n, None, "a", argv=[os.urandom(100).hex()]) for n in range(count)]


def test_a_locked_database_loses_nothing(path):
    store(step("1"))
    with sql(path, "BEGIN EXCLUSIVE"):
        store(step("2"), [process(1, None, "a")])
        result = jobacct("acct", "-nPX", "-o", "JobID", "-S", "now-1hour")
        assert (result.status, result.out) == (125, "2\n")
        assert "locked" in result.err
        assert len(details_of("2").processes) == 1
    assert jobs() == ["1", "2"]
    assert sorted(os.listdir(path.parent)) == ["history.db"]


def test_a_database_that_stays_locked_cannot_make_the_journal_outgrow_the_limit(path):
    store(step("0"))
    with sql(path, "BEGIN EXCLUSIVE"):
        for n in range(1, 20):
            store(step(str(n)), max_bytes=100_000)
        assert sum(file.stat().st_size for file in path.parent.glob("*.done")) < 130_000
    assert "19" in jobs()


@pytest.mark.parametrize("who", ["writer", "reader"])
def test_a_file_that_is_no_database_is_set_aside(path, who):
    store(step("1"))
    path.write_bytes(b"rubbish" * 1000)
    if who == "reader":
        assert "was damaged" in jobacct("acct").err
    store(step("2"))
    assert jobs() == ["2"]
    assert [file.read_bytes() for file in path.parent.glob("*.damaged-*")] == [b"rubbish" * 1000]


def test_a_database_that_is_cut_short_keeps_what_can_be_read(path):
    for n in range(60):
        # With times of one length, so that the same records share a page in every run.
        store(step(f"j{n}", start=1e9 + n, elapsed_s=0.5), [process(1, None, f"p{n}")], max_age_days=0)
    assert len(jobs()) == 60
    path.write_bytes(path.read_bytes()[:-8192])
    assert 54 <= len(jobs()) < 60
    assert details_of("j3").processes[0].comm == "p3"


def test_one_bad_record_hides_no_other(path):
    for job in "123":
        store(step(job))
    with sql(
        path, "UPDATE steps SET record = '{' WHERE job = '1'", """UPDATE steps SET record = '[]' WHERE job = '2'"""
    ):
        result = jobacct("acct", "-nPX", "-o", "JobID", "-j", "1,2,3")
    assert (result.status, result.out, result.err.count("left out")) == (0, "3\n", 2)


def test_a_newer_schema_is_left_alone(path):
    store(step("1"))
    with sql(path, "PRAGMA user_version = 99"):
        before = path.read_bytes()
    store(step("2"))
    assert "newer jobacct" in jobacct("acct").err
    assert (jobs(), path.read_bytes()) == (["2"], before)


def test_an_older_schema_is_migrated(path, monkeypatch):
    store(step("1"))
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, ("ALTER TABLE steps ADD COLUMN later TEXT",)])
    store(step("2"))
    with sql(path) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (len(database.MIGRATIONS),)
        assert connection.execute("SELECT job, later FROM steps").fetchall() == [("1", None), ("2", None)]


def test_old_steps_are_dropped_but_not_running_ones(path):
    new_writer().started(running(step("running", start=time.time() - 50 * DAY)))
    store(step("old", start=time.time() - 40 * DAY), noise(5), max_age_days=0)
    store(step("recent", start=time.time() - 20 * DAY), max_age_days=0)
    assert jobs() == ["running", "old", "recent"]
    store(step("new"), max_age_days=30)
    assert jobs() == ["running", "recent", "new"]
    with sql(path) as connection:
        assert connection.execute("SELECT count(*) FROM parts").fetchone() == (2,)


def test_the_size_limit_drops_the_oldest_and_shrinks_the_file(path):
    for n in range(10):
        store(step(str(n)), noise(500))
    assert path.stat().st_size > 500_000
    store(step("10"), max_bytes=200_000)
    assert path.stat().st_size <= 200_000
    assert jobs() == ["8", "9", "10"]
    store(step("11"), noise(500), max_bytes=1)
    assert jobs() == ["11"]


def test_a_flood_of_a_users_own_runs_pushes_no_other_step_out(tmp_path, monkeypatch):
    monkeypatch.setattr(spool_delivery, "_PRUNE_ONE_IN", 1)
    for n in range(10):
        writer = new_writer(max_bytes=200_000, spool=str(tmp_path))
        writer.processes_ended(noise(500))
        writer.finished(step(str(n), unverified=n > 0))
        writer.hand_over()
    in_spool = sorted(path.name[0] for path in tmp_path.glob("history*/**/*.done"))
    assert [(kept[0], kept[-1], len(kept) < 6) for kept in (jobs(), in_spool)] == [("0", "9", True)] * 2


def test_a_job_is_found_by_index(path, monkeypatch):
    store(step("1"))
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    assert jobacct("acct", "-j", "1", "-S", "2020-01-01").status == jobacct("tree", "1").status == 0
    queries = [text for text in statements if text.startswith("SELECT")]
    with sql(path) as connection:
        plans = [row[3] for query in queries for row in connection.execute(f"EXPLAIN QUERY PLAN {query}")]
    assert len(queries) >= 3
    assert not [plan for plan in plans if "SCAN steps" in plan or "SCAN parts" in plan or "by_end" in plan]


def test_leftovers_of_a_killed_writer_are_swept_in_time(path):
    store(step("1"))
    for name in ("2.0.0.0.open", "3.0.0.0.tree", "4.0.0.0.open"):
        (path.parent / name).write_bytes(bytes(100))
        if name[0] != "4":
            os.utime(path.parent / name, (0, 0))
    assert jobs() == ["1"]
    assert sorted(os.listdir(path.parent)) == ["4.0.0.0.open", "history.db"]


def test_the_size_limit_says_when_it_drops_young_steps(path):
    for n in range(4):
        store(step(str(n), start=time.time() - (5 - n) * DAY), noise(500))
    writer = new_writer(max_bytes=150_000)
    writer.finished(step("new"))
    warnings = writer.hand_over()
    assert "raise history_max_bytes" in warnings[0]
    assert "has dropped steps that ended by" in jobacct("acct", "-S", "now-7days").err
    assert "has dropped steps" in jobacct("report", "0").err
    assert jobacct("acct").err == jobacct("report", "new").err == ""


def test_the_age_limit_needs_no_word(path):
    store(step("old", start=time.time() - 40 * DAY), max_age_days=0)
    store(step("new"), max_age_days=30)
    assert jobacct("acct", "-nPX", "-oJobID", "-S", "2001-01-01") == (0, "new\n", "")


@pytest.mark.parametrize("wanted", [("-s", "OOM"), ("--name", "rare"), ("-N", "n7")])
def test_a_query_builds_the_records_of_no_other_job(wanted, monkeypatch):
    for n in range(40):
        store(step(str(n), elapsed_s=0.1))
    store(step("j", state="OUT_OF_MEMORY", command=["/bin/rare"], node="n7"))
    stored_records()
    with mock.patch.object(StepRecord, "from_dict", wraps=StepRecord.from_dict) as built:
        assert jobacct("acct", "-nPX", "-oJobID", "-S", "now-1day", *wanted).out == "j\n"
    assert built.call_count == 1


def test_jobs_stream_in_order_of_their_start_also_where_ids_are_reused(monkeypatch):
    monkeypatch.setattr(reader, "_BATCH_STEPS", 2)
    ids = ["a", "b", "c", "a", "d", "e", "f", "b", "g", "h"]
    for n, job in enumerate(ids):
        store(step(job, start=time.time() - DAY + 1000 * n))
    assert jobs() == ids
    with mock.patch.object(StepRecord, "from_dict", wraps=StepRecord.from_dict) as built:
        next(reader.History().jobs(database.Selection()))
    assert built.call_count == 2


def test_an_old_step_that_comes_late_does_not_hide_what_the_size_limit_dropped(path):
    for n in range(4):
        store(step(str(n), start=time.time() - DAY + n), noise(500), max_bytes=150_000)
    store(step("late", start=time.time() - 30 * DAY), noise(500), max_bytes=150_000)
    assert "has dropped steps" in jobacct("acct", "-S", "now-2days").err


def test_a_job_takes_its_place_by_its_first_step_also_outside_the_window(monkeypatch):
    monkeypatch.setattr(reader, "_BATCH_STEPS", 1)
    store(step("long", start=time.time() - 5 * DAY))
    store(step("other"))
    new_writer().started(running(step("long", "1", elapsed_s=0)))
    assert jobacct("acct", "-nPX", "-oJobID", "-S", "now-1hour").out == "long\nother\n"


def test_a_locked_database_is_waited_for_once(path, monkeypatch):
    monkeypatch.setattr(reader, "_BATCH_STEPS", 1)
    store(step("0"))
    with sql(path, "BEGIN EXCLUSIVE"):
        for job in "123":
            store(step(job))
        history = reader.History()
        assert (len(list(history.jobs(database.Selection()))), len(history.problems)) == (3, 1)
