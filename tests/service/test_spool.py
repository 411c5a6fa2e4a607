"""The shared spool folder. Each node is a state folder."""

import errno
import json
import os
import sqlite3
import subprocess
import time
from contextlib import closing
from dataclasses import replace

import pytest

from jobacct.collector.cli import acct, report, tree  # noqa: F401  (the users may be unable to read the checkout)
from jobacct.collector.core.record import Container
from jobacct.collector.history import spool_delivery
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.untrusted import call_as_user
from jobacct.collector.history.writer import store_final
from jobacct.collector.service import comment
from tests.support import steps
from tests.support.history import allocation, jobacct, new_writer, process, running, step, store, task
from tests.support.service import MockStep, ended_job
from tests.support.workloads import MIB, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]

ANN, BOB = 61001, 61002
SLURMS = Container(9, "/sys/fs/cgroup/system.slice/slurmstepd.scope/job_1/step_0/user")


@pytest.fixture
def spool(scratch):
    (folder := scratch / "spool").mkdir()
    folder.chmod(0o1777)
    jobacct("acct", "-nP")  # loads what the command loads late
    return folder


def publish(spool, record, processes=(), **policy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JOBACCT_STATE_DIR", str(spool.parent / f"{record.node}-{os.geteuid()}"))
        writer = new_writer(spool=str(spool), **policy)
        writer.started(running(record))
        writer.processes_ended(processes)
        writer.finished(record)
        warnings = writer.hand_over()
        return "\n".join(warnings) or None


def listed(spool, uid=0):
    return call_as_user(uid, lambda: jobacct("acct", "-nPX", "-j1,2", "-oJobID,UID,TotalCPU", "--spool", spool))


@pytest.mark.parametrize("acls", [True, False])
def test_a_user_reads_all_nodes_of_their_job_and_nobody_else_s(spool, monkeypatch, acls):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "no ACLs")

    if not acls:
        monkeypatch.setattr(os, "setxattr", unsupported)
    for rank, node in enumerate(["n1", "n2"]):
        record = step(uid=ANN, node=node, tasks=[task(rank, 8.0)])
        assert publish(spool, record, [process(1, None, f"on-{node}")]) is None
    assert publish(spool, step("2", uid=BOB)) is None
    assert listed(spool, ANN) == [0, f"1|{ANN}|00:00:16\n", ""]
    assert listed(spool, BOB) == [0, f"2|{BOB}|00:00:08\n", ""]
    assert len(listed(spool)[1].split()) == 2
    assert "on-n2" in call_as_user(ANN, lambda: jobacct("tree", "1", "--spool", spool))[1]
    files = [str(path) for path in spool.rglob("1.*")]
    assert len(files) == 2
    assert call_as_user(BOB, lambda: [path for path in files if os.access(path, os.R_OK)]) == []
    assert call_as_user(ANN, lambda: os.access(files[0], os.W_OK)) == (not acls)
    assert ("user can edit" in jobacct("acct", "-j1", "--json", "--spool", spool).out) == (not acls)


def test_what_a_user_puts_there_is_only_their_own_word(spool):
    publish(spool, step(uid=ANN, container=SLURMS))
    forged = step(uid=ANN, cpu_s=99.0, container=SLURMS)

    def forge():
        assert publish(spool, replace(forged, uid=BOB)) is None
        os.rename(spool / f"history-{BOB}", spool / f"history-{ANN}")
        (spool / f"history-{BOB}").mkdir()
        (spool / f"history-{BOB}/2.0.00000000.1.000000.done").write_bytes(b"JAH1\x03\0\0\0bad")

    call_as_user(BOB, forge)
    assert listed(spool)[:2] == listed(spool, ANN)[:2] == [0, f"1|{ANN}|00:00:08\n"]
    assert "only you can write" in call_as_user(ANN, lambda: publish(spool, step(uid=ANN)))


def test_a_step_is_counted_once(spool):
    outer = store(step(container=SLURMS))
    publish(spool, outer)
    publish(spool, step(start=outer.start_unix_s + 1, cpu_s=7.0, elapsed_s=8.0))
    assert listed(spool)[1] == "1|0|00:00:08\n"
    publish(spool, step(node="unserved", tasks=[task(1, 8.0)]))
    assert listed(spool)[1] == "1|0|00:00:16\n"


def test_a_user_s_record_hides_none_of_root_s(spool):
    publish(spool, real := step(uid=ANN))
    call_as_user(ANN, lambda: publish(spool, replace(real, container=SLURMS, start_unix_s=real.start_unix_s - 1)))
    assert len(listed(spool)[1].split()) == 2


def test_the_admin_comment_takes_no_figure_from_a_user_s_own_record(spool):
    real = store(step(uid=ANN, container=SLURMS))
    publish(spool, replace(real, node="n2", tasks=[task(1, 8.0)]))
    forged = step(uid=ANN, start=real.start_unix_s + 100, cpu_s=0.5)
    assert call_as_user(ANN, lambda: publish(spool, forged)) is None
    run = allocation(start=real.start_unix_s, elapsed_s=200, uid=ANN, node="n1,n2")
    store_final(run, Policy())
    assert comment._summary_of(run, Policy(spool=str(spool)))[0].startswith("jobacct[nodes:2 cpu_s:16.0 ")


def test_old_files_go(spool, monkeypatch):
    monkeypatch.setattr(spool_delivery, "_PRUNE_ONE_IN", 1)
    publish(spool, step("1"))
    (old,) = spool.rglob("1.*")
    os.utime(old, (0, time.time() - 3 * 86400))
    publish(spool, step("2"), max_age_days=2)
    assert listed(spool)[1] == "2|0|00:00:08\n"


@pytest.mark.parametrize(
    ("damage", "copied"),
    [
        ("UPDATE parts SET data = x'00' WHERE number = 1", ["1", "2"]),
        ("UPDATE steps SET record = '{'", ["2"]),
        ("UPDATE steps SET record = '[1]'", ["2"]),
    ],
)
def test_a_damaged_step_holds_up_no_other(spool, state_dir, damage, copied):
    box = Sender(Policy(spool=str(spool)), (warnings := []).append)
    with box.storing(first := step("1")):
        store(first, [process(1, None, "cc")])
    with closing(sqlite3.connect(state_dir / "history/0/history.db")) as database, database:
        database.execute(damage)
    (folder,) = state_dir.glob("outbox-*")
    (folder / "0.0-stray").touch()
    with box.storing(second := step("2")):
        store(second)
    box.send()
    assert sorted(path.name[0] for path in spool.rglob("*.done")) == copied
    for marker in folder.iterdir():
        os.utime(marker, (0, time.time() - 2 * 86400))
    box.send()
    assert (warnings, box.unsent("spool")) == ([], 0)


def slurm_environment(scratch, rank):
    ids = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank)}
    return os.environ | ids | {"SLURMD_NODENAME": f"n{rank + 1}", "JOBACCT_STATE_DIR": str(scratch / f"node{rank}")}


def test_run_under_srun_needs_no_service_and_sends_later_what_it_could_not(scratch):
    spool = scratch / "spool"

    def run(rank, *command):
        return steps.jobacct("run", "-q", "--spool", spool, *command, env=slurm_environment(scratch, rank))

    away = run(1, "--", *workload("spike", 50))
    assert (away.returncode, spool.exists()) == (0, False)
    assert "will send what is kept here" in away.stderr
    assert "cannot read the spool folder" in jobacct("acct", "--spool", spool).err
    spool.mkdir()
    assert run(0, "--", *workload("spike", 10)).stderr == run(1, "--job=other", "--", "true").stderr == ""
    shown = jobacct("acct", "-nP", "-j1.0", "-oJobID,NTasks,MaxRSSNode,MaxRSSTask", "--spool", spool)
    assert shown.out.splitlines()[-1] == "1.0|2|n2|1"
    assert jobacct("report", "1", "--spool", spool).status == 0


def test_run_inside_a_served_step_is_counted_once_live_and_afterwards(top, daemon):
    daemon.start()
    inner = ["/usr/bin/env", "SLURM_JOB_ID=1", "SLURM_STEP_ID=0", "SLURMD_NODENAME=n1"]
    inner += [f"{key}={os.environ[key]}" for key in ("JOBACCT_STATE_DIR", "JOBACCT_CONFIG")]
    served = MockStep(top, 1).fork(0, [*inner, *steps.JOBACCT, "run", "-q", "--", *workload("hold", 0, 0, 100)])
    served.start(daemon)
    steps.wait_until(lambda: (daemon.metric("jobacct_step_written_bytes_total") or 0) > 100 * MIB)
    (live,) = json.loads(jobacct("stat", "1", "--json").out)
    served.end(daemon)
    steps.wait_until(lambda: daemon.metric("jobacct_service_steps") == 0)
    total = ended_job(daemon.state_dir, 1).total
    assert total.container.id == live["container"]["id"] == served.id
    assert steps.near(total.io.write_bytes, 100 * MIB, 0.05)


def test_a_copy_that_dropped_the_acls_fails_the_user_s_query_until_root_has_looked(spool, scratch):
    publish(spool, step(uid=ANN))
    (copy := scratch / "copy").mkdir()
    subprocess.run(f"tar cf - -C {spool} . | tar xf - -C {copy}", shell=True, check=True)
    status, out, err = listed(copy, ANN)
    assert (status, out, "root's next 'jobacct acct' restores" in err) == (125, "", True)
    assert listed(copy) == listed(copy, ANN) == [0, f"1|{ANN}|00:00:08\n", ""]
    assert listed(copy, BOB) == [0, "", ""]


def test_the_size_limit_says_when_it_drops_young_files(spool, monkeypatch):
    monkeypatch.setattr(spool_delivery, "_PRUNE_ONE_IN", 1)
    publish(spool, step("1"))
    assert "has dropped steps" in publish(spool, step("2", node="n2"), max_bytes=1)
    assert listed(spool)[:2] == [0, "2|0|00:00:08\n"]
    assert "has dropped steps" in listed(spool)[2]
