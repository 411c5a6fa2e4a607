"""The join, AdminComment and `doctor --slurm`, with a stand-in for sacct."""

import json
import os
import time

import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.core.record import Exit, Request
from jobacct.collector.history.database import Selection
from jobacct.collector.history.reader import History
from jobacct.collector.service import join
from jobacct.collector.service.sacct_client import Sacct
from jobacct.collector.service.sacct_jobs import allocations
from jobacct.collector.usage.rows import job_row
from tests.support.fake_sacct import fake_sacct, row  # noqa: F401
from tests.support.history import HOSTILE, MIB, jobacct, running, slurm_step, store
from tests.support.steps import wait_until

T = 0  # when the jobs start
UNENDED = {"State": "RUNNING", "End": "Unknown"}


@pytest.fixture(autouse=True)
def lately(monkeypatch):
    """For each test, since the join gives up waiting for a job's steps ten minutes after its end."""
    monkeypatch.setitem(globals(), "T", int(time.time()) - 400)


@pytest.fixture
def sacct(fake_sacct):  # noqa: F811
    return fake_sacct


@pytest.fixture
def service():
    """Makes joiners. `service.log` has their warnings."""
    made = []

    def make(period_s=0.05, **settings):
        made.append(join.Joiner(load_settings({"sacct_period": period_s, **settings}), None, make.log.append))
        made[-1].start()
        return made[-1]

    make.log = []
    yield make
    for joiner in made:
        stop(joiner)


def stop(joiner):
    joiner._marker.wait()
    joiner._quiet_until = float("inf")
    joiner._asker.wait()
    joiner._asker.cancel(joiner._ask)


def markers(state_dir):
    return [path.name for path in state_dir.glob("joins/*")]


def joined():
    return [job.total for job in History().jobs(Selection()) if job.allocation]


def await_rest(joiner, state_dir):
    joiner._marker.wait()
    wait_until(lambda: not markers(state_dir), "the joins")


def read(*jobs):
    return list(allocations(Sacct(load_settings({})), jobs))


def test_rows_become_an_allocation(sacct):
    job = row("9", T, JobID="7_2", State="CANCELLED by 5", NodeList="n[1-2]", Account="physics", Restarts=1)
    job |= {"AllocTRES": "billing=4,cpu=4,gres/gpu:a100=2,gres/gpu=2,mem=800M,node=2", "ReqTRES": "cpu=3,mem=600M"}
    steps = [row("9.batch", T, JobID="7_2.batch", State="CANCELLED", ExitCode="0:15"), row("9.0+1", T, **UNENDED)]
    never_ran = row("8", T, State="CANCELLED by 5", NodeList="None assigned")
    sacct.has([row("7", T, JobID="7_3", TimelimitRaw="UNLIMITED"), never_ran, job, *steps])
    last, record = read("7", "8", "9")
    assert (last.array_task, last.request.time_s, last.allocation.time_limit) == (3, None, "UNLIMITED")
    assert (record.array_job, record.array_task, record.attempt, record.node) == ("7", 2, 1, "n1,n2")
    assert (record.state, record.reason, record.account) == ("CANCELLED", "cancelled by uid 5", "physics")
    assert record.request == Request(cpus=4, mem_bytes=600 * MIB, time_s=600, nodes=2, gpus=2)
    assert [(step.step, step.state, step.exit) for step in record.allocation.steps] == [
        *(("batch", "CANCELLED", Exit(signal=15)), ("0+1", None, Exit()))
    ]
    assert [one.job for one in read("7")] == ["7"]


def test_without_a_column_for_it_the_attempt_is_counted(sacct, monkeypatch):
    monkeypatch.setenv("FAKE_COLUMNS", "JobID")
    states = ["REQUEUED", "RESIZING", "NODE_FAIL", "COMPLETED"]
    sacct.has([row("1", T - 150 * 86400), *(row("1", T + 60 * at, State=state) for at, state in enumerate(states))])
    assert [record.attempt for record in read("1")] == [0, 0, 1, 1, 2]


def test_every_size_of_a_resized_job_is_marked_whatever_sacct_lists_between(sacct):
    sacct.has([row("1", T, State="RESIZING"), row("2", T + 10), row("1", T + 20), row("1", T + 9000)])
    assert [record.allocation.resized for record in read("1", "2")] == [True, False, True, False]


def test_no_text_forges_a_row(sacct):
    """Not even with all that the command line shows, and the whole answer to an earlier call."""
    sacct.has([row("2", T, State="FAILED")])
    read("2")
    with (client := Sacct(load_settings({})))._output(
        "sacct", *sacct.calls()[0], SLURM_TIME_FORMAT="%stAAAAAAAA"
    ) as old:
        forged = f"{HOSTILE}|{T}tAAAAAAAA|\n{old[:].decode()}"
    sacct.has([row("1", T, JobName=forged, Account=forged), row("1.0", T, JobName=forged), row("2", T)])
    first, second = allocations(client, ["1", "2"])
    assert (first.name, first.account, first.allocation.steps[0].name, first.partition) == (*[forged] * 3, "main")
    assert (second.job, second.state) == ("2", "COMPLETED")


def test_waiting_jobs_outlast_a_restart_and_share_one_call(sacct, service, state_dir):
    first = service(period_s=3600)
    for job in range(1, 41):
        first.step_began(running(slurm_step(str(job), "batch", start=T)))
    stop(first)
    assert (len(markers(state_dir)), sacct.calls()) == (40, [])
    sacct.has([row(str(job), T, State="NODE_FAIL") for job in range(1, 41)])
    second = service(period_s=3600)
    second._marker.wait()
    second._ask()
    await_rest(second, state_dir)
    assert ([total.state for total in joined()], len(sacct.calls()), service.log) == (["NODE_FAIL"] * 40, 1, [])
    second.step_ended(slurm_step("41", "batch", start=T))
    second._marker.wait()
    second._ask()
    assert len(sacct.calls()) == 1  # the period has not passed


def test_few_nodes_of_a_wide_job_ask():
    steps = [slurm_step("1", "0", node_id=place) for place in range(1000)]
    steps += [slurm_step("1", "extern", node_id=place, tasks=[], request=Request(nodes=1000)) for place in range(1000)]
    steps += [slurm_step("1", str(number), node=f"n{number}") for number in range(1, 1000)]
    assert {record.node for record in steps if join._key_of(record)} == {"n1", "n2"}


@pytest.mark.parametrize(
    "early",
    [
        lambda: [],
        lambda: [row("1", T, **UNENDED)],
        lambda: [row("1", T), row("1.batch", T, **UNENDED)],
        lambda: [row("1", T, Partition="")],
        lambda: [row("1", T - 60, State="REQUEUED"), row("1", T, Start="Unknown", State="PENDING", End="Unknown")],
        lambda: [row("1", T - 150 * 86400)],
        lambda: [row("1", T, UID=os.geteuid() + 1)],
    ],
    ids=["absent", "running", "step running", "half written", "requeued", "reused id", "another user's"],
)
def test_it_waits_for_the_whole_account_of_this_very_run(sacct, service, state_dir, early):
    sacct.has(early())
    (joiner := service()).step_ended(store(slurm_step("1", "batch", start=T)))
    wait_until(lambda: len(sacct.calls()) >= 2, "two calls")
    assert joined() == []
    sacct.has([row("1", T, State="TIMEOUT")])
    await_rest(joiner, state_dir)
    assert [(total.state, total.cpu.total_s) for total in joined()] == [("TIMEOUT", 8)]


def test_a_component_that_ran_no_step_is_joined_with_its_leader(sacct, service, state_dir):
    sacct.has([row("1", T, JobID="1+0"), row("2", T, JobID="1+1", **UNENDED)])
    (joiner := service()).step_ended(slurm_step("1", "batch", start=T))
    wait_until(lambda: len(sacct.calls()) >= 2, "two calls")
    sacct.has([row("1", T, JobID="1+0"), row("2", T, JobID="1+1"), row("3", T - 150 * 86400, JobID="1+2")])
    await_rest(joiner, state_dir)
    assert sorted(total.het_offset for total in joined()) == [0, 1]


def test_without_slurmdbd_there_is_one_line_and_the_job_is_joined_later(sacct, service, state_dir):
    sacct.has("Slurm accounting storage is disabled")
    (joiner := service()).step_ended(slurm_step("1", "batch", start=T))
    wait_until(lambda: len(sacct.calls()) >= 3, "three calls")
    assert ["storage is disabled" in line for line in service.log] == [True]
    sacct.has([row("1", T)])
    await_rest(joiner, state_dir)
    assert len(joined()) == 1


def test_a_job_on_which_sacct_fails_holds_up_no_other(sacct, service):
    sacct.has([row("1", T, Error="Query result exceeds size limit"), row("2", T), row("3", T)])
    first = service(period_s=3600)
    for job in "123":
        first.step_ended(slurm_step(job, "batch", start=T))
    stop(first)
    second = service(period_s=3600)
    second._marker.wait()
    for _ in range(4):
        second._quiet_until = 0
        for key, wait in second._waiting.items():  # after a long pause all are due, here with job 1 last
            wait.due = -int(key.job)
        second._ask()
    assert sorted(total.job for total in joined()) == ["2", "3"]


def test_a_job_that_slurm_never_lists_is_given_up(sacct, service, state_dir, monkeypatch):
    monkeypatch.setattr(join, "_PATIENCE_S", 0)
    (joiner := service()).step_ended(slurm_step("1", "batch", start=T))
    wait_until(lambda: service.log, "a warning")
    await_rest(joiner, state_dir)
    assert ["not in Slurm's database" in line for line in service.log] == [True]


@pytest.mark.parametrize("missing", ["slurm.conf", "sacct", None])
def test_nothing_is_asked_without_slurm_or_when_it_is_off(sacct, service, state_dir, missing):
    if missing:
        (sacct.folder / missing).unlink()
    joiner = service(period_s=0.05 if missing else 0)
    for job in "12":
        joiner.step_ended(slurm_step(job, "batch", start=T))
    joiner._marker.wait()
    assert (markers(state_dir), sacct.calls()) == ([], [])
    assert [missing in line for line in service.log] == [True] * bool(missing)


@pytest.mark.kernel
@pytest.mark.host
def test_a_member_s_comment_is_written_to_it_alone(sacct, service, state_dir):
    labels = {"7": "7_2", "8": "7_1", "10": "10+0", "11": "10+1", "12": "12"}
    rows = [row(job, T, JobID=label, AdminComment=f"of {job}") for job, label in labels.items()]
    sacct.has([*rows, row("13", T - 999, JobID="12_1")])  # an older array had the id 12
    joiner = service(admin_comment=True)
    for job in "7", "10", "12":
        joiner.step_ended(store(slurm_step(job, "batch", start=T, cpu_s=int(job))))
    await_rest(joiner, state_dir)
    assert sorted((words[4], words[6].partition(" peak")[0]) for words in sacct.calls("sacctmgr")) == [
        ("jobid=10+0", "AdminComment=of 10 jobacct[nodes:1 cpu_s:10"),
        ("jobid=7_2", "AdminComment=of 7 jobacct[nodes:1 cpu_s:7"),
    ]


@pytest.mark.kernel
@pytest.mark.host
def test_doctor_lists_what_the_history_lacks_and_mends_what_it_can(sacct):
    store(slurm_step("1", "0", start=T))
    wide = {"NodeList": "n[1-3]", "AllocTRES": "node=3"}
    sacct.has([row("1", T, **wide), row("1.0", T, **wide), row("2", T, JobID="2_1"), row("3", T, **UNENDED)])
    status, out, err = jobacct("doctor", "--slurm", "-Nn[1-3]")
    assert (status, err) == (1, "")
    assert [" ".join(line.split()) for line in out.splitlines()[:-1]] == [
        *("1 not joined", "1.0 no record from n2,n3", "2_1 not joined"),
        "Jobs in sacct that ended on n[1-3] in this time: 2; 2 lacking here",
    ]
    assert "ended on n1 in this time: 2; 2 lacking" in jobacct("doctor", "--slurm").out
    status, out, _ = jobacct("doctor", "--slurm", "-Nn1,n3", "--mend", "--json")
    assert (status, [(job["id"], job["missing"]) for job in json.loads(out)]) == (1, [("1", {"0": ["n3"]})])
    assert (jobacct("doctor", "--slurm", "-Nn1").status, len(joined())) == (0, 2)


def test_doctor_does_not_pass_a_node_that_recorded_nothing_lately(sacct):
    sacct.has([row("2", T)])
    status, out, err = jobacct("doctor", "--slurm")
    assert (status, out, "give the name with -N" in err) == (125, "", True)
    store(slurm_step("1", "0", start=T - 3 * 86400))
    status, out, _ = jobacct("doctor", "--slurm")
    assert (status, "ended on n1 in this time: 1; 1 lacking" in out) == (1, True)


@pytest.mark.parametrize("words", [["--mend"], ["--slurm", "-Ssoon"], ["--slurm", "-Snow"], ["--slurm"]])
def test_doctor_s_errors_are_one_line(sacct, words):
    sacct.has("sacct: error: Problem talking to the database:\nConnection refused")
    status, out, err = jobacct("doctor", *words)
    assert (status, out, err.count("\n")) == (125, "", 1)


@pytest.mark.parametrize(("state", "step"), [("TIMEOUT", "batch"), ("COMPLETED", "0"), ("FAILED", "extern")])
def test_a_step_does_not_keep_the_state_that_sacct_lends_it_from_its_job(sacct, service, state_dir, state, step):
    sacct.has([row("1", T, State=state), row(f"1.{step}", T, State=state, TRESUsageInTot="")])
    (joiner := service()).step_ended(store(slurm_step("1", step, start=T, request=Request(nodes=1))))
    wait_until(lambda: len(sacct.calls()) >= 2 or joined(), "two calls")
    assert joined() == []
    sacct.has([row("1", T, State=state), row(f"1.{step}", T, State="CANCELLED")])
    await_rest(joiner, state_dir)
    assert History().job("1").steps[step].record.state == "CANCELLED"


def test_a_step_without_usage_has_its_state_where_it_cannot_be_lent_or_no_other_has_come(sacct):
    bare, old = {"TRESUsageInTot": ""}, T - 3600
    steps = [row("1.batch", T, **bare), row("1.0", T, End=T + 5, **bare), row("1.1", T, ExitCode="1:0", **bare)]
    sacct.has([row("1", T), *steps, row("2", old, State="NODE_FAIL"), row("2.0", old, State="NODE_FAIL", **bare)])
    states = [step.state for record in read("1", "2") for step in record.allocation.steps]
    assert states == [*["COMPLETED"] * 3, "NODE_FAIL"]


@pytest.mark.parametrize("first_s", [0, 1000])
def test_a_resized_job_is_joined_to_its_end(sacct, service, state_dir, first_s):
    start, cut = T - 3000, T - 3000 + first_s
    resized = {"State": "RESIZING", "End": cut, "ElapsedRaw": first_s}
    before = [row("1", start, NodeList="n[1-2]", **resized), row("1.batch", start, TRESUsageInTot="", **resized)]
    sacct.has([*before, row("1", cut, **UNENDED)])
    (joiner := service()).step_ended(store(slurm_step("1", "batch", start=start)))
    wait_until(lambda: len(sacct.calls()) >= 2 or joined(), "two calls")
    sacct.has([*before, row("1", cut, State="TIMEOUT"), row("1", T)])  # the last has reused the id
    await_rest(joiner, state_dir)
    assert sorted((total.state, total.node) for total in joined()) == [("RESIZING", "n1,n2"), ("TIMEOUT", "n1")]
    rows = [job_row(job) for job in History().jobs(Selection())]
    assert [(row["complete"], row["idle"], row["wasted_cpu_s"]) for row in rows] == [(False, False, None)] * 2
    assert History().job("1").steps["batch"].record.state == "COMPLETED"
