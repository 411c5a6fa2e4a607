"""What each kind of job counts for, from its records to the command's figures."""

import json
from dataclasses import replace

import pytest

from jobacct.collector.core.plain import copied
from jobacct.collector.core.record import Energy, Limits, Memory, Quality, Request
from jobacct.collector.history import journal
from jobacct.collector.history.grouping import group_jobs
from jobacct.collector.history.jobs import Stored
from jobacct.collector.history.places import Place
from jobacct.collector.hub.runs import outline
from jobacct.collector.usage.rows import job_row, node_rows, step_rows
from jobacct.collector.usage.tables import SUMS
from tests.support.devices import gpu
from tests.support.history import MIB, allocation, jobacct, listed, slurm_step, step, store, task
from tests.usage.flat import DAY, GIB, HOUR, at

START = int(at("2026-11-02T12:00"))
TWO_NODES = {"start": START, "elapsed_s": 100, "node": "n1,n2", "request": Request(8, GIB, 600, 2)}


def figures(columns, *options):
    status, out, err = jobacct("usage", "--json", "-S", "2026-11-01", "-E", "2027-01-01", *options)
    assert (status, err) == (0, "")
    return [tuple(row[name] for name in columns.split()) for row in json.loads(out)]


def job_of(records):
    [job] = group_jobs(Stored(one, Place(0, 0, "", ""), journal.step_name(one)) for one in records)
    return job


def nightly():
    first = {"limits": Limits(cpus=8, mem_bytes=GIB), "gpus": [gpu(0, 600.0)], "energy": Energy(joules=1.0)}
    later = {"limits": Limits(cpus=1, mem_bytes=2 * GIB), "gpus": [], "energy": Energy(joules=2.0)}
    return [
        step("nightly", "0", start=START, elapsed_s=3600.0, cpu_s=28_800.0, peak_mib=512, **first),
        step("nightly", "1", start=START + 48 * DAY, elapsed_s=36_000.0, cpu_s=36_000.0, peak_mib=1024, **later),
    ]


def uneven():
    steps = [slurm_step(node_id=n, start=START, elapsed_s=100.0, cpu_s=cpu_s) for n, cpu_s in ((0, 600.0), (1, 150.0))]
    return [*steps, allocation("1", listed("0", "n1,n2"), **TWO_NODES)]


def idle():
    return [allocation(start=START, elapsed_s=10 * HOUR, node="n1,n2", request=Request(64, 8 * GIB, DAY, 2, 4))]


def lacking():
    exact = Quality(sources={"memory.peak_bytes": "exact"})
    return [slurm_step(start=START, quality=exact), allocation("1", listed("0", "n1,n2"), **TWO_NODES)]


def ranks():
    return [step(start=START, tasks=[task(rank, 2.0) for rank in range(4)])]


def other_arguments():
    return [step(start=START, node=f"n{n}", tasks=[task(n, 2.0)], command=["work", str(n)]) for n in range(2)]


def wide():
    return [slurm_step(start=START, tasks=[task(rank, 2.0) for rank in range(4)], request=Request(4))]


KINDS = [nightly, uneven, idle, lacking, ranks, other_arguments, wide]


@pytest.mark.parametrize("kind", KINDS)
def test_the_nodes_add_up_to_the_job(kind):
    whole = job_row(job := job_of(kind()))
    nodes = list(node_rows(job, whole))
    for column in SUMS:
        known = [row[column] for row in nodes if row.get(column) is not None]
        assert (sum(known) if known else None) == pytest.approx(whole[column]), column


@pytest.mark.parametrize("kind", KINDS)
def test_outlines_give_the_rows_of_whole_records(kind):
    def rows(job):
        return (whole := job_row(job)), [*step_rows(job)], [*node_rows(job, whole)]

    assert rows(job_of(outline(copied(record)) for record in kind())) == rows(job_of(kind()))


def test_the_hub_counts_a_cpu_for_each_task(hub):
    hub.send(*ranks())
    assert figures("job", "--by=job", "-I4") == [("1",)]
    hub.send(step("1", "1", start=START + 20))  # which has the first read again
    assert figures("job cpu_s", "--by=job", "-I4") == [("1", 16)]


def test_outside_slurm_nothing_is_held_between_steps():
    for record in nightly():
        store(record)
    columns = "jobs cpu_s allocated_cpu_s wasted_cpu_s wasted_memory_byte_s wasted_gpu_s joules"
    first, second = (1, 28_800, 28_800, 0, 1800 * GIB, 3000, 1), (1, 36_000, 36_000, 0, 36_000 * GIB, 0, 2)
    assert figures(columns) == figures(columns, "--by=node") == [(1, 64_800, 64_800, 0, 37_800 * GIB, 3000, 3)]
    assert figures(columns, "--by=month") == [first, second]
    assert figures(columns, "-E", "2026-11-10") == [first]
    assert figures(columns, "-S", "2026-11-10", "-E", "2026-12-10") == []
    assert figures(columns, "-S", "2026-12-10", "--by=job,node") == [second]
    assert figures("cpu_s", "-E", f"uts{START + 900}") == [(7200,)]


def test_an_allocation_wastes_all_only_if_slurm_lists_no_step():
    store(*idle())
    store(allocation("2", listed("batch"), start=START, request=Request(32, 200 * GIB, 600, 1)))
    assert figures("job cpu_s wasted_cpu_s wasted_memory_byte_s wasted_gpu_s incomplete_jobs", "--by=job") == [
        ("1", 0, 640 * HOUR, 80 * GIB * HOUR, 40 * HOUR, 0),
        ("2", None, None, None, None, 1),
    ]


def test_a_node_wastes_only_what_its_job_did():
    for record in uneven():
        store(record)
    assert figures("node wasted_cpu_s", "--by=node") == [("n2", 50), ("n1", 0)]


def test_a_missing_node_does_not_make_a_job_sampled():
    row = job_row(job_of(lacking()))
    assert (row["complete"], row["sampled"]) == (False, False)
    records = lacking()
    records[0].quality.sources["memory.peak_bytes"] = "sampled"
    assert job_row(job_of(records))["sampled"]


def test_what_a_limit_must_hold_beside_the_peak_is_not_waste():
    memory = Memory(peak_bytes=GIB, mapped_peak_bytes=60 * GIB, tmpfs_bound_bytes=GIB)
    store(step(start=START, limits=Limits(mem_bytes=64 * GIB), memory=memory))
    assert figures("wasted_memory_byte_s memory_efficiency") == [(20 * GIB, 62 / 64)]


def test_windows_add_up_for_a_state():
    store(step(start=at("2026-11-28"), elapsed_s=4.0 * DAY, cpu_s=400.0))
    assert figures("cpu_s", "-sCD", "-E", "2026-12-01") + figures("cpu_s", "-sCD", "-S", "2026-12-01") == [
        (300,),
        (100,),
    ]
    assert figures("cpu_s", "-sR") == []


def test_fewer_cpus_come_with_the_time_that_they_may_take():
    store(step(start=START, elapsed_s=1000.0, cpu_s=64 * 300 + 700.0, limits=Limits(cpus=64)))
    [(cpus, time_s)] = figures("suggested_cpus suggested_time_s", "--by=name")
    assert (cpus, time_s) == (20, 42 * 60)
    assert time_s > 64 * 300 / cpus + 700


def test_no_record_breaks_the_page(tmp_path):
    odd = [{"elapsed_s": 1e-310, "cpu_s": 1e18}, {"elapsed_s": -5.0}, {"cpu_s": 5e-324}, {"peak_mib": 2**43}]
    odd += [{"limits": Limits(cpus=cpus, mem_bytes=2**64 - 1)} for cpus in (-1.0, 1e-310, 1e19)]
    for number, changes in enumerate([{}, *odd]):
        store(step(str(number), **changes))
    assert jobacct("usage", "--by=name,node", "--html", tmp_path / "page") == (0, "", "")


def test_a_lone_machine_counts_users_own_runs_and_tells_root_how_many():
    store(record := step(start=START, limits=Limits(mem_bytes=200 * MIB)))
    store(replace(record, job="2", uid=4001, unverified=True))
    status, out, err = jobacct("usage", "--json", "-S", "2026-11-01")
    assert (status, len(json.loads(out)), "counted: 1 job " in err) == (0, 2, True)
    assert figures("jobs", "--unverified") == [(1,), (1,)]
