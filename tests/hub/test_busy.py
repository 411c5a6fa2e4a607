"""A busy hub leaves sums to a second process, and waits for a Slurm job's allocation. It finds such jobs meanwhile."""

import json
import time

import pytest

from jobacct.collector.history.hub_protocol import Parcel
from jobacct.collector.hub import backup, lookup, stale
from jobacct.collector.hub.intake import Intake
from jobacct.collector.hub.keeping import Arrival, Keeper
from jobacct.collector.usage.scope import EVERYONE, ReaderScope
from tests.support.history import allocation, listed, slurm_step, step
from tests.support.hub import catch_up, keep, table
from tests.support.steps import wait_until


def keep_busily(store, keeper, *records):
    with store.writing() as sql:
        keeper.keep(sql, [Arrival.of(Parcel.of(record)) for record in records], busy=True)


def summed(store):
    return [job for (job,) in table(store, "SELECT job FROM jobs ORDER BY 1")]


def found(store, scope=EVERYONE, **question):
    return sorted(job for _, job, *_ in json.loads(lookup.index(store, scope, question))["jobs"])


def test_only_a_slurm_job_that_has_just_ended_waits_and_its_allocation_ends_the_wait(store):
    keeper, now = Keeper(), int(time.time()) - 30
    keep_busily(store, keeper, slurm_step("7", start=now), slurm_step("8", start=now - 9000), step("own", start=now))
    assert (summed(store), found(store)) == ([], ["7", "8", "own"])
    catch_up(store, keeper, busy=True)
    assert summed(store) == ["8", "own"]
    keep_busily(store, keeper, allocation("7", listed("0", "n1"), start=now))
    catch_up(store, keeper, busy=True)
    assert table(store, "SELECT records, (SELECT count(*) FROM stale) FROM jobs WHERE job = '7'") == [(2, 0)]


def test_what_happens_to_a_job_while_it_is_summed_stands(store):
    keeper, jobs = Keeper(), {"grown": 1000, "summed": 1000, "forgotten": 1001}
    keep_busily(store, keeper, *(step(job, start=1e9, uid=uid) for job, uid in jobs.items()))
    with store.writing() as sql:
        assert keeper.stale.catch_up(sql)
    keep_busily(store, keeper, step("grown", "1", start=1e9 + 20, uid=1000))
    keep(store, step("summed", "1", start=1e9 + 20, uid=1000), keeper=keeper)
    backup.forget(store, 1001)
    catch_up(store, keeper)
    assert table(store, "SELECT job, records FROM jobs ORDER BY 1") == [("grown", 2), ("summed", 2)]
    assert table(store, "FROM stale") == []


def test_jobs_are_summed_after_their_summer_was_killed(store, monkeypatch):
    monkeypatch.setattr(stale, "_REST_AFTER_KILL_S", 0)
    keep_busily(store, keeper := Keeper(), step("1"))
    with store.writing() as sql:
        assert keeper.stale.catch_up(sql)
    keeper.stale._summer._process.kill()
    catch_up(store, keeper)
    assert summed(store) == ["1"]


def test_a_job_that_waits_is_found_by_its_owner_and_by_nobody_else(store):
    member = slurm_step("7", start=time.time() - 30, uid=1000, array_job="5", array_task=2, account="physics")
    keep_busily(store, Keeper(), member)
    assert summed(store) == []
    for question in {}, {"jobs": ["7"]}, {"jobs": ["5"], "families": ["5"]}:
        assert found(store, **question) == found(store, ReaderScope(1000), **question) == ["7"]
        assert found(store, ReaderScope(1001), **question) == []
        assert found(store, ReaderScope(1001, accounts=frozenset(["biology"])), **question) == []
    assert found(store, jobs=["8"]) == found(store, uids=[1001]) == []


@pytest.mark.parametrize("cause", ["calm", "time", "restart"])
def test_the_wait_ends_without_an_allocation(store, monkeypatch, cause):
    monkeypatch.setattr(stale, "_LONGEST_WAIT_S", 0 if cause == "time" else 1000)
    monkeypatch.setattr(stale, "_MOST_RECORDS_AT_ONCE", 2)
    keep_busily(store, keeper := Keeper(), *(slurm_step(job, start=time.time() - 30) for job in "789"))
    if cause != "time":
        catch_up(store, keeper, busy=True)
        assert summed(store) == []
    catch_up(store, None if cause == "restart" else keeper, busy=cause != "calm")
    assert summed(store) == ["7", "8", "9"]


def test_a_flood_makes_the_hub_busy_and_the_calm_after_it_sums_all(store, monkeypatch):
    monkeypatch.setattr("jobacct.collector.hub.intake._BURST_S", 0.02)
    seen, real = [], Keeper.keep
    monkeypatch.setattr(Keeper, "keep", lambda *arguments: seen.append(arguments[-1]) or real(*arguments))
    parcels = [Parcel.of(slurm_step(str(job), start=time.time() - 30)) for job in range(20)]
    intake = Intake(store)
    try:
        assert [intake.submit(some).result() for some in (parcels[:1], parcels[1:])] == [[], []]
        wait_until(lambda: len(summed(store)) == 20, "the sums")
    finally:
        intake.stop()
    assert seen == [False, True]


def test_ids_of_every_kind_are_found_and_replaced_together(store):
    ids = ["007", "7", "b4s7f2clrv", "my-run", "1234567890", "1234567890123"]
    for elapsed_s in 10.0, 11.0:
        keep(store, *(step(job, start=1e9, elapsed_s=elapsed_s) for job in ids))
    assert table(store, "SELECT count(*), min(elapsed_s), (SELECT count(*) FROM records) FROM jobs") == [(6, 11, 6)]
    assert found(store, jobs=ids) == sorted(ids)
    assert found(store, jobs=["my-run"]) == ["my-run"]
