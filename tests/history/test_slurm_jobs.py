"""Slurm's jobs in the history: which records make one run, and what the allocation adds to them."""

import json
import os
import time
from dataclasses import replace

import pytest

from jobacct.collector.config import Settings
from jobacct.collector.core.record import Exit, Limits, Request
from jobacct.collector.history import journal, sender, spool_delivery
from jobacct.collector.history.database import Selection
from jobacct.collector.history.grouping import each_once
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.reader import History
from jobacct.collector.history.writer import store_final
from jobacct.collector.launch.caller import this_thread
from jobacct.collector.launch.request import make_request
from tests.support.history import HOSTILE, MIB, allocation, jobacct, listed, slurm_step, step, store

T = int(time.time()) - 10_000
DAY = 86400


def keep(*records, spool=None):
    policy = Policy(spool=spool and str(spool))
    copier = spool and sender.Sender(policy, pytest.fail)
    for record in records:
        assert store_final(record, policy, copier) == []


def acct(columns, *words, err=""):
    status, out, said = jobacct("acct", "-nPo", columns, "-S2020-01-01", *words)
    assert (status, err in said, bool(said)) == (0, True, bool(err)), said
    return out.splitlines()


def findings(job):
    return [finding["kind"] for finding in json.loads(jobacct("report", job, "--json").out)["findings"]]


def runs():
    jobs = History().jobs(Selection())
    return [sorted(f"{part.record.step}@{part.record.node}" for part in job.parts) for job in jobs]


def test_what_no_one_has_said_is_blank():
    keep(slurm_step("1", "batch", command=["slurm_script"], limits=Limits(cpus=4, mem_bytes=6144 * MIB)))
    keep(slurm_step("1", "0"))
    columns = "JobID,JobName,Timelimit,AllocCPUS,NNodes,ReqMem,CPUTime,AllocTRES,CPUEff,MemEff,Account"
    assert acct(columns) == ["1||||||||||", "1.batch|batch|||1|||node=1|||", "1.0||||||||||"]


def test_the_request_is_slurm_s_and_not_the_cgroup_s():
    asked, enforced = Request(cpus=2, mem_bytes=4096 * MIB, nodes=1), Limits(cpus=4, mem_bytes=6144 * MIB)
    keep(slurm_step("1", "batch", name="mine", request=asked, limits=enforced))
    assert acct("JobName,AllocCPUS,ReqMem,NNodes,CPUEff", "-X") == ["mine|2|4G|1|40.0%"]


def test_without_sacct_the_whole_request_takes_a_word_from_every_node():
    share = Request(cpus=2, mem_bytes=300 * MIB, nodes=2)
    keep(slurm_step("1", "batch", start=T, request=share))
    assert acct("NNodes,AllocCPUS,ReqMem,Complete", "-X") == ["2|||yes"]
    keep(*(slurm_step("1", "extern", start=T, node_id=place, request=share) for place in (0, 1)))
    assert acct("NNodes,AllocCPUS,ReqMem", "-X") == ["2|4|600M"]


@pytest.mark.parametrize("state", ["TIMEOUT", "NODE_FAIL", "PREEMPTED", "DEADLINE", "REQUEUED"])
def test_a_job_has_slurm_s_name_limit_nodes_and_state(state):
    keep(slurm_step("1", "batch", start=T, state="CANCELLED", exit=Exit(signal=15)))
    request = Request(cpus=4, mem_bytes=600 * MIB, time_s=600, nodes=2)
    keep(allocation("1", listed("batch", state="CANCELLED"), start=T, node="n1,n2", state=state, request=request))
    columns = "JobID,JobName,State,ExitCode,Timelimit,NNodes,AllocCPUS,Elapsed,TotalCPU,Complete"
    assert acct(columns, "-s", state, "--name=pipeline", "-Nn2", "-i2", "-I4") == [
        f"1|pipeline|{state}|0:15|00:10:00|2|4|00:00:30|00:00:08|yes",
        "1.batch|batch|CANCELLED|0:15||1||00:00:10|00:00:08|yes",
    ]
    assert acct("JobID", "-sCA") == []
    assert History().job("1").total.request == request
    assert state.lower() in findings("1")


def test_only_slurm_can_say_that_its_job_has_no_time_limit():
    (unlimited := allocation("1", start=T)).allocation.time_limit = "UNLIMITED"
    keep(unlimited)
    assert acct("Timelimit,TotalCPU") == ["UNLIMITED|"]
    status, _, err = jobacct("report", "1")
    assert (status, "has no step on record" in err) == (1, True)


def test_a_missing_node_and_a_missing_step_are_told():
    keep(slurm_step("1", "0", start=T + 1))
    keep(allocation("1", listed("0", "n[1-2]"), listed("1", "n2", start_unix_s=T + 20), start=T, node="n1,n2"))
    node, whole = "step 0 has records from only 1 of its 2 nodes (n[1-2])", "step 1 has no record (n2)"
    assert acct("JobID,State,TotalCPU,Complete,Notes", err="missing from job 1;") == [
        f"1|COMPLETED|00:00:08|no|{node}; {whole}",
        f"1.0|COMPLETED|00:00:08|no|{node}",
        f"1.1|COMPLETED||no|{whole}",
    ]
    assert "missing" in findings("1")


def test_the_plugin_s_count_of_nodes_tells_of_a_missing_one_too():
    keep(slurm_step("1", "0", request=Request(cpus=1, nodes=2)))
    assert acct("JobID,AllocCPUS,Complete", err="missing from job 1;") == ["1||no", "1.0||no"]
    keep(slurm_step("1", "0", node_id=1, request=Request(cpus=3, nodes=2)))
    assert acct("JobID,AllocCPUS,Complete") == ["1||yes", "1.0|4|yes"]
    assert acct("NodeList,NNodes,AllocCPUS", "--per-node")[1:] == ["n1|1|1", "n2|1|3"]


def test_a_job_of_which_only_steps_are_known_says_that_it_may_go_on():
    keep(slurm_step("1", "0", start=T), slurm_step("2", "0", start=T), slurm_step("2", "batch", start=T))
    keep(slurm_step("3", "0", start=T), allocation("3", start=T, node="n1"))
    notes = {job.id: job.total.quality.notes for job in History().jobs(Selection())}
    assert [job for job in sorted(notes) if any("its steps so far" in note for note in notes[job])] == ["1"]


def test_a_user_s_copy_of_root_s_record_is_not_another_job():
    keep(replace(slurm_step("1"), uid=1000))
    ((roots,),) = (job.parts for job in History().jobs(Selection()))
    copy = roots._replace(record=replace(roots.record, unverified=True))
    assert (each_once([copy, roots]), each_once([copy])) == ([roots], [copy])


@pytest.mark.parametrize("told_by", ["nothing", "the records", "sacct"])
def test_a_job_that_is_soon_requeued_to_another_node_is_two_runs(told_by):
    for attempt in 0, 1:
        start, known = T + 20 * attempt, {"attempt": attempt} if told_by == "the records" else {}
        keep(
            *(
                slurm_step("1", name, start=start + at, node_id=attempt, **known)
                for at, name in enumerate(["batch", "0"])
            )
        )
        if told_by == "sacct":
            keep(allocation("1", start=start, elapsed_s=12, node=f"n{attempt + 1}"))
    assert runs() == [["0@n1", "batch@n1"], ["0@n2", "batch@n2"]]


def test_a_run_that_has_not_ended_takes_no_earlier_run_s_allocation():
    keep(allocation("1", start=T), slurm_step("1", "batch", start=T), slurm_step("1", "0", start=T + 60, node_id=1))
    assert runs() == [["batch@n1"], ["0@n2"]]


def test_a_node_s_clock_may_differ_from_the_controller_s():
    keep(allocation("1", start=T), slurm_step("1", "batch", start=T - 100))
    assert acct("JobName", "-X") == ["pipeline"]


@pytest.mark.parametrize(
    ("old", "new", "gap_s", "count"),
    [("0", "1", 150 * DAY, 2), ("batch", "0", DAY, 2), ("0", "batch", DAY, 2), ("0", "1", DAY, 1)],
)
def test_a_reused_id_joins_no_older_job(old, new, gap_s, count):
    keep(slurm_step("1", old, start=T - gap_s), slurm_step("1", new, start=T))
    assert len(runs()) == count


def test_two_clusters_jobs_do_not_mix():
    for place, cluster in enumerate(["east", "west"]):
        keep(slurm_step("1", "0", start=T, node_id=place, cluster=cluster))
        keep(allocation("1", start=T, node=f"n{place + 1}", cluster=cluster, name=f"in {cluster}"))
    assert acct("Cluster,JobName,TotalCPU", "-XMwest") == ["west|in west|00:00:08"]
    assert len(acct("Cluster", "-XMall")) == 2


def test_a_step_s_components_are_told_apart_by_their_nodes():
    keep(*(slurm_step("1", "0", start=T, node_id=place) for place in range(3)))
    keep(allocation("1", listed("0+0"), listed("0+1", "n[2-3]"), start=T, node="n1,n2,n3"))
    assert sorted(acct("JobID,TotalCPU")) == ["1.0+0|00:00:08", "1.0+1|00:00:16", "1|00:00:24"]
    assert "Step 1.0+1 on n2,n3" in jobacct("tree", "1.0+1").out


def test_an_interactive_step_does_not_count_the_allocation_twice():
    limits = Limits(cpus=2, mem_bytes=500 * MIB)
    keep(*(slurm_step("1", name, start=T, limits=limits) for name in ("interactive", "0")))
    assert History().job("1").total.limits == limits


@pytest.fixture(params=["journal", "database", "spool"])
def members(request, tmp_path, monkeypatch):
    """Array 7 has two tasks that are joined and one that is not. 10 is a heterogeneous job."""
    spool = tmp_path if request.param == "spool" else None
    if request.param == "journal":
        monkeypatch.setattr("jobacct.collector.history.store.Store.tidy", lambda *_, **__: None)
    identities = {
        "8": {"array_job": "7", "array_task": 1, "account": "physics"},
        "7": {"array_job": "7", "array_task": 3, "partition": "debug"},
        "10": {"het_job": "10", "het_offset": 0, "qos": "fast"},
        "11": {"het_job": "10", "het_offset": 1},
    }
    for at, (job, identity) in enumerate(identities.items()):
        keep(slurm_step(job, "0", start=T + at), allocation(job, start=T + at, **identity), spool=spool)
    keep(slurm_step("9", "batch", start=T + 9, array_job="7", array_task=2), step("12"), step("7_9"), spool=spool)
    if spool:
        monkeypatch.setenv("JOBACCT_STATE_DIR", str(tmp_path / "login"))
    return ("--spool", spool) if spool else ()


def test_saccts_ids_and_filters_select_members(members):
    for words, expected in {
        "-j7": "7_1 7_3 7_2",
        "-j7_1,7_2": "7_1 7_2",
        "-j8": "7_1",
        "-j7_9": "7_9",
        "-j10": "10+0 10+1",
        "-j10+1.0": "10+1",
        "-j7_4,11_1,12": "12",
        "-APhysics": "7_1",
        "-rdebug": "7_3",
        "-qfast": "10+0",
    }.items():
        assert acct("JobID", "-X", words, *members) == expected.split(), words
    assert acct("JobID,JobIDRaw", "-j7_1", *members) == ["7_1|8", "7_1.0|8.0"]
    assert json.loads(jobacct("report", "7_1", "--json", *members).out)["job"] == "8"
    assert jobacct("report", "8", *members).out.startswith("Job 7_1:")
    assert "Step 10+1.0 on n1" in jobacct("tree", "10+1", *members).out


def test_members_that_start_in_one_second_are_in_order():
    keep(*(allocation(str(20 - task), start=T, array_job="7", array_task=task) for task in (10, 1, 2)))
    assert acct("JobID") == ["7_1", "7_2", "7_10"]


def test_a_report_of_a_whole_array_asks_for_one_task():
    keep(slurm_step("8", "batch", array_job="7", array_task=1))
    status, _, err = jobacct("report", "7")
    assert (status, "such as 7_1" in err) == (1, True)


def test_in_the_spool_folder_an_allocation_does_not_look_like_a_step_and_goes_when_old(tmp_path, monkeypatch):
    monkeypatch.setattr(spool_delivery, "_PRUNE_ONE_IN", 1)
    keep(allocation("1", start=T), spool=tmp_path)
    (file,) = (path for path in tmp_path.rglob("1.*"))
    assert file.suffix not in (journal.OPEN, journal.DONE, journal.TREE, journal.DRAFT)
    os.utime(file, (0, time.time() - 3 * DAY))
    store(step("2"), spool=str(tmp_path), max_age_days=2)
    assert not file.exists()


def test_slurm_s_names_stay_text():
    keep(slurm_step("1", "0", start=T), allocation("1", listed("0", name=HOSTILE), start=T, name=HOSTILE, qos=HOSTILE))
    for command in ("acct", "-j1", "-oALL"), ("acct", "-j1", "-PoALL"), ("report", "1"):
        status, out, _ = jobacct(*command)
        assert (status, all(line.isprintable() for line in out.split("\n"))) == (0, True)


def test_a_step_that_starts_as_its_job_is_resized_goes_to_the_part_that_lists_it():
    keep(slurm_step("1", "batch", start=T), slurm_step("1", "0", start=T + 30.5))
    keep(allocation("1", listed("batch"), start=T, state="RESIZING"), allocation("1", listed("0"), start=T + 30))
    assert runs() == [["batch@n1"], ["0@n1"]]


def test_usage_that_lacks_a_node_is_not_called_waste():
    keep(slurm_step("1", "0", start=T, elapsed_s=30, cpu_s=30, peak_mib=900))
    request = Request(cpus=4, mem_bytes=4096 * MIB, nodes=4)
    keep(allocation("1", listed("0", "n[1-4]"), start=T, node="n1,n2,n3,n4", request=request))
    assert findings("1") == ["missing", "incomplete"]


@pytest.mark.parametrize(("options", "limit"), [({}, ""), ({"job": "1"}, "UNLIMITED")])
def test_a_run_inside_a_slurm_job_does_not_know_its_time_limit(options, limit):
    environment = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_CLUSTER_NAME": "east"}
    plan = make_request(["work"], Settings(), this_thread(environment), **options).plan
    keep(step("1", limits=Limits(cpus=2), **dict(plan.identity)))
    assert acct("JobName,Timelimit,AllocCPUS,CPUEff", "-X") == [f"work|{limit}|2|40.0%"]
