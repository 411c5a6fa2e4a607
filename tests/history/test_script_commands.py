"""A Slurm script that starts several `jobacct run`, on a node without the service, is one job."""

import json
import time
from dataclasses import replace

import pytest

from jobacct.collector.config import Settings
from jobacct.collector.core.record import Exit, Request
from jobacct.collector.history.database import Selection
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.reader import History
from jobacct.collector.history.writer import store_final
from jobacct.collector.launch.caller import this_thread
from jobacct.collector.launch.request import make_request
from jobacct.collector.usage.rows import job_row
from tests.support.history import MIB, jobacct, step, task

DAY = 86400
T = int(time.time()) - 30 * DAY
HELD = Request(cpus=8, mem_bytes=4096 * MIB, nodes=1)


def keep(start, step_id="batch", **changes):
    assert store_final(step("77", step_id, start=T + start, **{"request": HELD} | changes), Policy(), None) == []


def jobs():
    return list(History().jobs(Selection()))


@pytest.mark.parametrize(("second", "held_s", "peak_mib", "cpus"), [(0.5, 10.5, 1100, "2"), (10.5, 20, 1000, "1")])
def test_the_request_is_held_once_and_the_advice_covers_every_command(second, held_s, peak_mib, cpus):
    keep(0, peak_mib=1000)
    keep(second, peak_mib=100)
    (job,) = jobs()
    assert (list(job.steps), job.total.request) == (["batch-1", "batch-2"], HELD)
    row = job_row(job)
    assert (row["cpu_s"], row["peak_bytes"]) == (16, peak_mib * MIB)
    assert (row["allocated_cpu_s"], row["wasted_cpu_s"]) == pytest.approx((8 * held_s, 8 * held_s - 16))
    advice = {one["option"]: one["value"] for one in json.loads(jobacct("report", "77", "--json").out)["suggestions"]}
    assert (int(advice["--mem"].removesuffix("M")) > peak_mib, advice["--cpus-per-task"]) == (True, cpus)
    assert json.loads(jobacct("report", "77.batch-2", "--json").out)["steps"][0]["memory"]["peak_bytes"] == 100 * MIB


@pytest.mark.parametrize(("later", "name"), [("batch", "batch-2"), ("0", "0")])
def test_a_command_that_completed_does_not_hide_a_later_failure(later, name):
    keep(0)
    keep(20, later, state="FAILED", exit=Exit(3))
    (job,) = jobs()
    assert (list(job.steps), job.total.state, job.total.exit) == (["batch-1", name], "FAILED", Exit(3))


def test_one_nodes_share_is_not_held_against_the_steps_of_several():
    keep(0, request=replace(HELD, nodes=2))
    keep(20, "0", node="n2", request=replace(HELD, nodes=2))
    assert jobs()[0].total.request.cpus is None


def test_commands_that_sruns_tasks_start_are_matched_by_their_order():
    for start, rank in [(0, 0), (0.1, 1), (1, 1), (1.1, 0)]:
        keep(start, "0", attempt=0, tasks=[task(rank, 8.0)])
    (job,) = jobs()
    assert {name: [one.task_id for one in its.record.tasks] for name, its in job.steps.items()} == {
        "0-1": [0, 1],
        "0-2": [0, 1],
    }
    assert job_row(job)["allocated_cpu_s"] == pytest.approx(8 * 11, abs=1)
    advice = json.loads(jobacct("report", "77", "--json").out)["suggestions"]
    assert "shared between a node's 2 tasks" in advice[1]["reason"]


def test_another_launchers_step_that_comes_again_is_another_run():
    keep(0, "0")
    keep(20, "0")
    assert len(jobs()) == 2


@pytest.mark.parametrize(("start", "attempt"), [(20, 1), (20 * DAY, 0)])
def test_a_requeue_or_a_reused_id_is_another_run(start, attempt):
    keep(0, attempt=0)
    keep(start, attempt=attempt)
    assert [list(job.steps) for job in jobs()] == [["batch"], ["batch"]]


@pytest.mark.parametrize(("variables", "attempt"), [({}, 0), ({"SLURM_RESTART_COUNT": "2"}, 2)])
def test_run_takes_the_attempt_from_slurm(variables, attempt):
    plan = make_request(["work"], Settings(), this_thread({"SLURM_JOB_ID": "77"} | variables)).plan
    assert dict(plan.identity)["attempt"] == attempt
