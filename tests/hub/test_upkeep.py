"""Backup, restore, retention and forgetting."""

import json
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.record import Container
from jobacct.collector.history.hub_protocol import Parcel
from jobacct.collector.hub import backup, retention
from jobacct.collector.hub.access import TooBusyError
from tests.support.history import allocation, jobacct, listed, slurm_step, step
from tests.support.hub import keep, table

OLD = datetime(2020, 3, 10).timestamp()
DETAILS = {"series": [], "folds": [], "rows": [[1]]}


def expire(store, patient=False, **settings):
    return retention.expire(store, load_settings(settings), patient)


def backed_up(store, path):
    with backup.back_up(store) as file, open(path, "wb") as copy:
        shutil.copyfileobj(file, copy)
    return str(path)


def test_old_jobs_become_totals_and_are_never_counted_again(store):
    old = [slurm_step("7", start=OLD + 0.5), allocation("7", listed("0"), start=OLD)]
    keep(store, *old, Parcel.of(slurm_step("7"), DETAILS))
    assert expire(store, patient=True, hub_max_age_days=100)["jobs"] == 0  # more of them may be on their way
    assert expire(store, hub_max_age_days=100)["jobs"] == 1
    keep(store, *old, slurm_step("7", "1", start=OLD + 20))
    assert expire(store, hub_max_age_days=100)["jobs"] == 0
    counts = ", ".join(f"(SELECT count(*) FROM {name})" for name in ("records", "details", "jobs", "steps", "nodes"))
    assert table(store, f"SELECT {counts}") == [(1, 1, 1, 1, 1)]  # the id's later run
    keep(store, step("8", start=OLD))  # as old, but never seen
    assert expire(store, hub_max_age_days=100)["jobs"] == 1
    assert table(store, "SELECT sum(jobs), sum(cpu_s) FROM months") == [(2, 16)]


def test_a_slurm_job_that_may_still_run_stays(store):
    start = int(time.time()) - 45 * 86400
    keep(store, slurm_step("7", start=start + 1), slurm_step("8", start=OLD))
    assert expire(store, hub_max_age_days=1)["jobs"] == 1  # no job runs for years
    keep(store, slurm_step("7", "batch", start=start + 0.5, elapsed_s=45 * 86400.0 - 9, cpu_s=1000.0))
    assert table(store, "SELECT job, cpu_s FROM jobs") == [("7", 1008)]


def test_runs_of_one_id_that_overlap_go_together(store):
    edge = datetime.fromtimestamp(time.time() - 100 * 86400).replace(day=1, hour=0, minute=0).timestamp()
    spans = (-9e6, 10.0), (-9000, 2500.0), (-7200, 3600.0), (-5400, 9000.0)
    keep(store, *(step("sweep", start=edge + offset, elapsed_s=elapsed_s) for offset, elapsed_s in spans))
    assert expire(store, hub_max_age_days=100)["jobs"] == 1
    keep(store, step("sweep"))
    assert table(store, "SELECT count(*), sum(cpu_s), (SELECT sum(cpu_s) FROM months) FROM jobs") == [(4, 32, 8)]


def test_only_a_run_whose_own_records_are_new_is_left_for_a_day(store):
    keep(store, step("nightly", start=OLD), step("other", start=OLD))
    with store.writing() as sql:
        sql.execute("UPDATE records SET came_unix_s = came_unix_s - 2 * 86400")
    keep(store, step("nightly"), step("imported", start=OLD))
    assert expire(store, patient=True, hub_max_age_days=100)["jobs"] == 2
    assert table(store, "SELECT job FROM jobs ORDER BY 1") == [("imported",), ("nightly",)]


def test_a_users_run_inside_a_slurm_step_goes_with_it(store):
    outer = slurm_step("7", "batch", start=OLD, uid=1000, elapsed_s=100.0)
    inner = step("7", start=OLD + 5, uid=1000, unverified=True, container=Container(2, f"{outer.container.path}/a"))
    keep(store, outer, Parcel.of(inner, DETAILS))
    assert expire(store, hub_max_age_days=100)["jobs"] == 1
    assert table(store, "FROM records UNION ALL FROM details") == []


def test_the_room_of_what_expired_is_room_for_records(store, monkeypatch):
    details = random.Random(0).randbytes
    keep(store, *(Parcel.of(step(str(job), start=OLD))._replace(details=details(100_000)) for job in range(100)))
    with store.cursor() as sql:
        sql.execute("CHECKPOINT hub")
    nearly_full = shutil.disk_usage("/")._replace(total=1 << 40, free=(1 << 30) - (3 << 20))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(UnavailableError, match="is full"):
        store.check_room_for_records()
    assert expire(store, hub_details_days=30)["details"] == 100
    store.check_room_for_records()


def test_a_long_query_does_not_hold_up_an_erasure(store, monkeypatch):
    monkeypatch.setattr("jobacct.collector.hub.store._GRACE_S", 0)
    keep(store, step("1", uid=1000))
    started = threading.Event()

    def read_for_long():
        with store.reading(60) as sql:
            started.set()
            sql.execute("SELECT max(hash(range)) FROM range(1000000000000)").fetchall()

    with ThreadPoolExecutor() as threads:
        reading = threads.submit(read_for_long)
        started.wait()
        assert backup.forget(store, 1000) == 1
        assert isinstance(reading.exception(), TooBusyError)


def test_old_details_go_and_their_records_stay(store):
    keep(store, Parcel.of(step("1", start=OLD), DETAILS), Parcel.of(step("2"), DETAILS))
    assert expire(store) == {"jobs": 0, "details": 0}
    assert expire(store, hub_details_days=30) == {"jobs": 0, "details": 1}
    assert table(store, "SELECT job, (SELECT count(*) FROM records) FROM details") == [("2", 2)]


def test_a_forgotten_user_is_erased_and_does_not_come_back(store, tmp_path):
    theirs = [step("1", uid=1000, name="secret-name"), step("2", uid=1000, user="secret-user", start=OLD)]
    keep(store, *theirs, step("1", uid=1001, name="other-name"))
    expire(store, hub_max_age_days=100)
    earlier = backed_up(store, tmp_path / "backup")

    def on_disk():
        return b"".join(path.read_bytes() for path in (tmp_path / "hub").rglob("*") if path.is_file())

    assert b"secret-name" in on_disk()
    assert backup.forget(store, 1000) == 1
    for undo in (lambda: keep(store, *theirs), lambda: backup.restore(store, earlier)):
        undo()
        assert table(store, "SELECT uid FROM records UNION ALL SELECT uid FROM months") == [(1001,)]
        assert b"secret-" not in on_disk() and b"other-name" in on_disk()
    keep(store, step("3", uid=1000, start=time.time() + 1))  # the uid has gone to somebody else
    assert table(store, "SELECT job FROM jobs WHERE uid = 1000") == [("3",)]


def test_an_erasure_that_failed_is_made_later(store, monkeypatch):
    keep(store, step("1", uid=1000, name="secret-name"))
    full = shutil.disk_usage("/")._replace(free=0)
    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match=r"not yet erased.*is full"):
        patch.setattr(shutil, "disk_usage", lambda _: full)
        backup.forget(store, 1000)
    assert table(store, "FROM jobs") == []
    backup.erase_deleted(store)
    with open(store.path, "rb") as file:
        assert b"secret-name" not in file.read()


def test_a_restore_keeps_what_came_after_the_backup(store, tmp_path):
    keep(store, step("1", start=OLD), step("2", start=OLD))
    earlier = backed_up(store, tmp_path / "backup")
    keep(store, Parcel.of(step("3"), DETAILS), step("2", start=OLD, elapsed_s=20.0))
    assert backup.restore(store, earlier) == {"jobs": 3, "carried": 2}
    assert table(store, "SELECT job, elapsed_s FROM jobs ORDER BY 1") == [("1", 10), ("2", 20), ("3", 10)]
    assert table(store, "SELECT job FROM details") == [("3",)]


def test_a_restore_that_would_count_jobs_twice_is_refused(store, tmp_path):
    keep(store, step("1", start=OLD))
    earlier = backed_up(store, tmp_path / "backup")
    expire(store, hub_max_age_days=100)
    with pytest.raises(InputError, match="count twice"):
        backup.restore(store, earlier)


@pytest.mark.parametrize("damage", ["empty", "text", "cut", "flipped"])
def test_a_damaged_backup_changes_nothing(store, tmp_path, damage):
    keep(store, step("1", name="marked-name"))
    backed_up(store, path := tmp_path / "backup")
    data = path.read_bytes()
    changed = {"cut": data[: len(data) // 2], "flipped": data.replace(b"marked-name", b"marked-nome")}
    path.write_bytes((changed | {"empty": b"", "text": b"a,b\n1,2\n"})[damage])
    with pytest.raises(InputError, match="restore another"):
        backup.restore(store, str(path))
    keep(store, step("2"))
    assert table(store, "SELECT name FROM jobs ORDER BY job") == [("marked-name",), ("work",)]


def test_a_backup_of_a_busy_hub_gives_a_new_one_the_same_answers(hub, tmp_path):
    def answers():
        commands = ["acct", "-S2020-01-01", "-E2021-01-01", "--json"], ["report", "7", "--json"], ["tree", "7"]
        found = [jobacct(*command) for command in (*commands, ["usage", "-S2020-01-01", "-E2021-01-01", "--json"])]
        assert [one.status for one in found] == [0] * 4, found
        return found

    hub.send(slurm_step("7", start=OLD + 0.5), allocation("7", listed("0"), start=OLD), step("8", start=OLD, uid=1000))
    before, path = answers(), tmp_path / "backup"
    path.touch(0o644)
    assert "in the hub's own folder" in jobacct("hub", "--backup", hub.folder / "hub" / "hub.duckdb").err
    assert "cannot change a hub that runs" in jobacct("hub", "--expire", "--hub-max-age-days", "1").err
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(lambda: [hub.send(step(f"later{number}")) for number in range(10)])
        assert jobacct("hub", "--backup", path).status == 0
        sending.result()
    assert path.stat().st_mode & 0o777 == 0o600
    hub.start(hub_dir=str(tmp_path / "new"))
    hub.send(step("meanwhile"))
    assert "1 of its records were not in the backup" in jobacct("hub", "--restore", path).out
    assert answers() == before
    hub.kill()
    hub.start()
    assert answers() == before and "meanwhile" in jobacct("acct", "-P").out
    assert jobacct("hub", "--forget", "1000").out.startswith("Erased 1 records")
    assert json.loads(jobacct("hub", "--status").out)["jobs_not_joined"] == 0
    assert "keeps everything" in jobacct("hub", "--expire").err
