"""Which records the hub keeps, and the rows that it makes of them."""

import random
import zlib
from dataclasses import replace

import pytest

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.record import Exit, Request
from jobacct.collector.history import journal
from jobacct.collector.history.hub_protocol import LARGEST_RECORD, Parcel
from jobacct.collector.hub import packed, runs, schema
from jobacct.collector.hub.keeping import Arrival, Keeper
from jobacct.collector.hub.store import HubStore
from tests.support.history import HOSTILE, allocation, listed, running, slurm_step, step
from tests.support.hub import catch_up, keep, table

T = 1_750_000_000


def two_node_job():
    steps = [slurm_step("7", "0", node_id=node, start=T + 1, cpu_s=10.0 + node) for node in (0, 1)]
    whole = allocation("7", listed("0", "n[1-2]"), start=T, node="n1,n2", request=Request(cpus=4, nodes=2))
    return [*steps, whole]


def test_order_and_repeats_change_nothing(tmp_path):
    final = two_node_job()
    lost = replace(final[0], state="LOST", exit=Exit(), end_unix_s=None, elapsed_s=2.0)
    for seed in range(4):
        chance, records = random.Random(seed), [*final, lost] * 2
        chance.shuffle(records)
        store = HubStore(str(tmp_path / str(seed)))
        while records:
            keep(store, *[records.pop() for _ in range(min(len(records), chance.randint(1, 3)))])
        assert table(store, "SELECT cpu_s, allocated_cpu_s, wasted_cpu_s, complete FROM jobs") == [(21, 120, 99, True)]
        assert table(store, "SELECT state, cpu_s FROM steps") == [("COMPLETED", 21)]
        assert table(store, "SELECT node, cpu_s, wasted_cpu_s FROM nodes ORDER BY 1") == [
            ("n1", 10, 50),
            ("n2", 11, 49),
        ]
        assert table(store, "SELECT count(*) FROM records") == [(3,)]
        store.close()


def test_a_job_that_lacks_a_node_has_its_allocation_and_no_waste(store):
    keep(store, *two_node_job()[1:])
    assert table(store, "SELECT cpu_s, allocated_cpu_s, wasted_cpu_s, complete FROM jobs") == [(11, 120, None, False)]


def test_a_users_word_never_replaces_roots_record(store):
    own = step("7", start=T, uid=1000)
    keep(store, own)
    keep(store, replace(own, unverified=True, elapsed_s=99.0))
    assert table(store, "SELECT unverified, elapsed_s FROM jobs ORDER BY 1") == [(False, 10), (True, 99)]


def test_large_details_come_back_whole_and_outlast_a_bare_repeat(store):
    record = step("job-a", start=T, name=HOSTILE, tags={"k": HOSTILE})
    parcel = Parcel.of(record)._replace(details=random.Random(1).randbytes(100_000))
    for sent in record, parcel, record, replace(record, elapsed_s=11.0):
        keep(store, sent)
    with store.reading() as sql:
        assert list(packed.of_jobs(sql, "details", [(record.uid, "job-a")]).values()) == [parcel.details]
    assert table(store, "SELECT name, elapsed_s FROM jobs") == [(HOSTILE.replace("\udcff", "\\udcff"), 11)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"junk", "damaged"),
        (journal.pack(step(start=T).to_dict())[:-3], "damaged"),
        (zlib.compress(b" " * (LARGEST_RECORD + 1)), "over 16 MiB"),
        (zlib.compress(b"[" * 100_000), "damaged"),
        (journal.pack({"cpu": {"total_s": "x"}}), "cpu.total_s must be"),
        (Parcel.of(running(step(start=T))).record, "has not ended"),
        (Parcel.of(step("../x", start=T)).record, "not a job id"),
        (Parcel.of(step(start=1e15)).record, "out of range"),
        (Parcel.of(step(start=T, uid=-1)).record, "not a uid"),
        (Parcel.of(replace(allocation(start=T), step="0")).record, "allocation"),
    ],
    ids=range(10),
)
def test_a_bad_record_is_refused_with_its_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        Arrival.of(Parcel(data, None))


def test_a_wide_job_rests_between_sums_and_is_summed_after_a_restart(store):
    keeper, parts = Keeper(), [slurm_step("7", node_id=node, start=T, cpu_s=1.0) for node in range(1002)]
    for some in parts[:1000], parts[1000:1001], parts[1000:]:
        keep(store, *some, keeper=keeper)
    assert table(store, "SELECT cpu_s, (SELECT count(*) FROM stale) FROM jobs") == [(1000, 1)]
    catch_up(store)
    assert table(store, "SELECT cpu_s, (SELECT count(*) FROM stale) FROM jobs") == [(1002, 0)]


def test_a_job_with_too_many_records_is_incomplete(store, monkeypatch):
    monkeypatch.setattr(runs, "MOST_RECORDS_SUMMED", 2)
    keep(store, *(step("7", str(number), start=T + number) for number in range(3)))
    assert table(store, "SELECT cpu_s, complete, (SELECT count(*) FROM records) FROM jobs") == [(16, False, 3)]


def test_a_job_that_cannot_be_summed_keeps_no_record_out(store, monkeypatch):
    rows_of = runs.rows_of
    with monkeypatch.context() as patch:
        patch.setattr(runs, "rows_of", lambda key, found: 1 / 0 if key[1] == "1" else rows_of(key, found))
        keep(store, step("1", start=T), step("2", start=T))
    assert table(store, "SELECT job FROM jobs") == [("2",)]
    catch_up(store)
    assert table(store, "SELECT job FROM jobs ORDER BY 1") == [("1",), ("2",)]


def test_the_folder_is_closed_and_has_one_hub(store, tmp_path):
    assert (tmp_path / "hub").stat().st_mode & 0o777 == 0o700
    with pytest.raises(UnavailableError, match="another hub is using"):
        HubStore(store.folder)
    with pytest.raises(UnavailableError, match="has other files"):
        HubStore(str(tmp_path))


@pytest.mark.parametrize("content", [b"", b"not a database" * 1000], ids=["empty", "junk"])
def test_a_damaged_file_is_neither_served_nor_changed(tmp_path, content):
    (tmp_path / "hub.duckdb").write_bytes(content)
    with pytest.raises(UnavailableError, match=r"hub\.duckdb"):
        HubStore(str(tmp_path))
    assert (tmp_path / "hub.duckdb").read_bytes() == content


def test_a_new_figure_gets_its_column_and_a_newer_file_is_refused(tmp_path):
    store = HubStore(folder := str(tmp_path / "hub"))
    with store.writing() as sql:
        sql.execute("ALTER TABLE steps DROP COLUMN joules")
    store.close()
    keep(store := HubStore(folder), step(start=T))
    assert table(store, "SELECT cpu_s, joules FROM steps") == [(8, None)]
    with store.writing() as sql:
        schema.set_fact(sql, "version", schema.VERSION + 1)
    store.close()
    with pytest.raises(UnavailableError, match="newer jobacct"):
        HubStore(folder)
