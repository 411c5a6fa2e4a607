"""`acct` beside sacct, with a real Slurm. One mix of jobs is submitted at once, and most tests look at it."""

import json
import os
import re
import shutil
import signal
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.history import jobacct
from tests.support.service import jobs_in
from tests.support.slurm_cluster import PATIENCE_S, wait_for
from tests.support.slurm_service import HOME, LOGIN, SPOOL, account, built_plugins, services
from tests.support.unprivileged import AS_NOBODY

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(2 * PATIENCE_S)]

built_plugins()

COLUMNS = "JobID,JobIDRaw,JobName,State,Timelimit,NNodes,AllocCPUS,Account,Partition,QOS,Cluster"
JOB_COLUMNS = "JobID,Submit,Start,End,Elapsed,ReqMem,ReqCPUS,ReqNodes,ReqTRES,AllocTRES,DerivedExitCode,User"
FORGERY = "x|\n1|1|jobacct|0|FAILED|1:0|0:0|n1|1|1|1|2|1|00:00:00|1|||1|forged|"


@pytest.fixture(scope="module")
def site(slurm):
    slurm.configure()
    with services("--sacct-period=3") as running, running.plugin():
        yield running
        for daemon in running.daemons.values():
            assert "sacct" not in daemon.log()


def await_script(job, node):
    wait_for(lambda: any((HOME / node / "history").glob(f"*/{job}.batch.*")), f"the script of job {job}")


def await_joins(*runs):
    """Each is a raw id, as often as it ran."""
    wait_for(lambda: all(len(list(SPOOL.glob(f"history/*/{job}.*.job"))) >= runs.count(job) for job in runs), "joins")
    wait_for(lambda: not any(HOME.glob("n?/outbox-*/*")), "the copies")


def allocate(slurm, *words):
    return re.search(r"allocation (\d+)", slurm.run("salloc", *words, **AS_NOBODY).stderr)[1]


@pytest.fixture(scope="module")
def mix(slurm, site):
    ids = SimpleNamespace(timeout=site.sbatch("exec sleep 900", "-wn1", "--time=1"))
    ids.requeued = site.sbatch('[ "$SLURM_RESTART_COUNT" ] || exec sleep 900; srun true', "-wn2", "--requeue")
    ids.cancelled = site.sbatch("exec sleep 900", "-wn2")
    ids.array = site.sbatch("exit $((SLURM_ARRAY_TASK_ID - 1))", "--array=1-2", "-Jsweep", "-Aphysics", "-qfast")
    ids.idle = site.sbatch("true", "-N2", "--mem=300M", "-Jpipeline", "-t10", "-pdebug")
    ids.het = site.sbatch("srun true : true", "-wn1", "-Jleft", ":", "-wn2", "-Jright")
    ids.half_idle = site.sbatch("true", "-wn1", ":", "-wn2")
    ids.hostile = site.sbatch("true", "-J", FORGERY)
    for job in ids.requeued, ids.cancelled:
        await_script(job, "n2")
    slurm.run("scancel", ids.cancelled)
    slurm.run("scontrol", "requeue", ids.requeued)
    wait_for(lambda: slurm.run("squeue", "-hj", ids.requeued, "-o%T").stdout.strip() == "PENDING")
    slurm.run("scontrol", "update", f"job={ids.requeued}", "ReqNodeList=n1", "StartTime=now")
    ids.salloc = allocate(slurm, "-N2", "-Jshell", "sh", "-c", "sleep 2; srun -Jinner true; sleep 2")
    ids.stepless = allocate(slurm, "true")
    wait_for(lambda: not slurm.run("squeue", "--noheader").stdout, "the end of the mix")
    ids.joined = ",".join(job for name, job in vars(ids).items() if name != "stepless")
    await_joins(*slurm.run("sacct", "-nPDX", "-j", ids.joined, "-oJobIDRaw").stdout.split())
    return ids


def on_login(*words, spool=SPOOL):
    with mock.patch.dict(os.environ, JOBACCT_STATE_DIR=str(LOGIN)):
        return jobacct(*words, "--spool", spool)


def acct(*words):
    status, out, err = on_login("acct", "-nP", *words)
    assert (status, err) == (0, "")
    return out.splitlines()


def sacct(slurm, *words):
    return re.sub(r"CANCELLED by \d+", "CANCELLED", slurm.run("sacct", "-anPD", *words).stdout).splitlines()


def test_acct_agrees_with_sacct_on_every_job_and_step(slurm, mix):
    plain = ("-j", ",".join(job for job in mix.joined.split(",") if job != mix.hostile))
    assert sorted(acct(*plain, "-o", COLUMNS)) == sorted(sacct(slurm, *plain, "-o", COLUMNS))
    assert sorted(acct(*plain, "-Xo", JOB_COLUMNS)) == sorted(sacct(slurm, *plain, "-Xo", JOB_COLUMNS))
    assert set(acct(*plain, "-o", "Complete")) == {"yes"}


def test_the_mix_is_what_it_was_meant_to_be(mix):
    def rows(job):
        return acct("-Xj", job, "-o", "JobID,JobName,State,NodeList")

    assert acct("-Xj", mix.timeout, "-o", "State,Timelimit") == ["TIMEOUT|00:01:00"]
    assert rows(mix.cancelled) == [f"{mix.cancelled}|wrap|CANCELLED|n2"]
    assert acct("-Xj", mix.requeued, "-o", "State,NodeList,Restarts") == ["REQUEUED|n2|0", "COMPLETED|n1|1"]
    assert acct("-Xj", mix.idle, "-o", "JobName,NodeList,AllocCPUS,ReqMem") == ["pipeline|n1,n2|2|600M"]
    assert rows(mix.het) == [f"{mix.het}+0|left|COMPLETED|n1", f"{mix.het}+1|right|COMPLETED|n2"]
    assert acct("-j", mix.salloc, "-o", "JobName,NNodes") == ["shell|2", "inner|2"]
    (job,) = jobs_in(LOGIN, mix.salloc, SPOOL)
    assert job.total.elapsed_s > job.steps["0"].record.elapsed_s + 3


def test_ids_and_filters_select_what_saccts_do(slurm, mix):
    for words in (
        *(("-j", job) for job in (mix.array, f"{mix.array}_1", f"{mix.array}_2", mix.het, f"{mix.het}+1")),
        *(("-j", mix.joined, *more) for more in (("-A", "physics"), ("-r", "debug"), ("-q", "fast"))),
        *(("-j", mix.joined, "-s", state) for state in ("TO", "RQ", "CA,F")),
    ):
        assert sorted(acct(*words, "-oJobID")) == sorted(sacct(slurm, *words, "-oJobID")) != [], words
    assert on_login("report", f"{mix.array}_1").status == on_login("tree", f"{mix.het}+1").status == 0


def test_the_long_list_has_saccts_columns(slurm, mix):
    ours = on_login("acct", "-lP", "-j", mix.idle).out
    assert ours.splitlines()[0] == slurm.run("sacct", "-lP", "-j", mix.idle).stdout.splitlines()[0]


def test_a_name_forges_no_row(mix):
    (job,) = jobs_in(LOGIN, mix.hostile, SPOOL)
    assert (job.total.name, job.total.state) == (FORGERY, "COMPLETED")


def test_doctor_lists_what_only_sacct_has_and_mends_the_job_that_ran_no_step(slurm, mix, tmp_path):
    def doctor(*words):
        status, out, err = on_login("doctor", "--slurm", "--json", "-Enow", *words, spool=spool)
        assert (status, err) == (1, "")
        ours = (job for job in json.loads(out) if int(job["job"]) >= int(mix.timeout))
        return {job["id"]: (job["joined"], job["missing"]) for job in ours}

    shutil.copytree(SPOOL, spool := tmp_path / "spool")
    (lost,) = (part for part in jobs_in(LOGIN, mix.salloc, SPOOL)[0].parts if part.record.node == "n2")
    next(spool.rglob(f"{lost.name}.done")).unlink()
    assert doctor() == {mix.salloc: (True, {"0": ["n2"]}), mix.stepless: (False, {})}
    _, out, err = on_login("acct", "-nPXj", mix.salloc, "-oNNodes,Complete", spool=spool)
    assert (out, f"missing from job {mix.salloc};" in err) == ("2|no\n", True)
    assert doctor("--mend") == {mix.salloc: (True, {"0": ["n2"]})}
    assert acct("-j", mix.stepless, "-o", COLUMNS) == sacct(slurm, "-j", mix.stepless, "-o", COLUMNS)


@pytest.mark.full
def test_each_member_gets_its_own_admin_comment_and_keeps_what_others_wrote(slurm, site):
    def comments():
        rows = sacct(slurm, "-Xj", f"{array},{het}", "-oJobID,AdminComment")
        return all("jobacct[" in row for row in rows) and dict(row.split("|") for row in rows)

    for daemon in site.daemons.values():
        daemon.stop()
        daemon.start("--admin-comment")

    def start(script, *options, suffixes):
        job = site.sbatch(
            f"until [ -e {HOME}/go/${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}} ]; do sleep 0.3; done; {script}", *options
        )
        wait_for(lambda: len(slurm.run("squeue", "-htR", "-j", job).stdout.splitlines()) == 2)
        for suffix in suffixes:
            slurm.run("scontrol", "update", f"job={job}{suffix}", f"AdminComment=theirs, a={len(members)}")
            members.append(job + suffix)
        site.let_go(job)
        return job

    members = []
    array = start("head -c ${SLURM_ARRAY_TASK_ID}M /dev/zero > /dev/null", "--array=1-2", suffixes=("_1", "_2"))
    het = start("srun true : true", "-n1", ":", "-n1", suffixes=("+0", "+1"))
    found = wait_for(comments)
    assert [found[member].partition(" jobacct[nodes:1 ")[0] for member in members] == [
        f"theirs, a={n}" for n in range(4)
    ]
    assert [int(re.search(r"write_bytes:(\d+)", found[member])[1]) >> 20 for member in members] == [1, 2, 0, 0]


@pytest.mark.full
def test_extern_and_interactive_steps_and_a_step_of_two_components_agree_too(slurm, site):
    slurm.configure(
        PrologFlags="Contain", LaunchParameters="use_interactive_step", InteractiveStepOptions='"--interactive true"'
    )
    stepless, shell = (allocate(slurm, "-N2", *command) for command in (["true"], []))
    parted = site.sbatch("srun -N1 -n1 true : -N1 -n1 true", "-N2")
    await_joins(stepless, shell, parted)
    words = ("-j", f"{stepless},{shell},{parted}", "-o", COLUMNS)
    for job, parts in (stepless, 2), (shell, 3), (parted, 5):
        account(job, parts)
    assert sorted(acct(*words)) == sorted(sacct(slurm, *words))


@pytest.mark.full
def test_a_failed_node_joins_its_job_when_it_is_back(slurm, site):
    job, n2 = site.sbatch("exec sleep 900", "-wn2", "--no-requeue"), site.daemons["n2"]
    wait_for(lambda: any((n2.state_dir / "joins").glob(f"*.{job}.*")))
    n2.stop(signal.SIGKILL)
    try:
        slurm.run("scontrol", "update", "node=n2", "state=down", "reason=test")
        assert slurm.sacct(job)[job]["State"] == "NODE_FAIL"
    finally:
        slurm.run("scontrol", "update", "node=n2", "state=resume", check=False)  # it may be back by itself
        n2.start()
    account(job, 1)
    await_joins(job)
    assert sorted(acct("-j", job, "-s", "NF", "-o", COLUMNS)) == sorted(sacct(slurm, "-j", job, "-o", COLUMNS))
