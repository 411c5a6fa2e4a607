"""What a node does to get its records to the hub, and to keep them until then."""

import contextlib
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.core.ending import Exits, Unwatched, conclude
from jobacct.collector.history import courier, hub_protocol, journal
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.hub_delivery import HubDelivery
from jobacct.collector.history.journal import Policy, policy_from, policy_of
from jobacct.collector.history.outbox import Outbox
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.spool_delivery import SpoolDelivery
from jobacct.collector.history.untrusted import call_as_user
from jobacct.collector.history.writer import HistoryWriter, store_final
from jobacct.collector.launch.gather import Gather
from jobacct.collector.service import comment
from jobacct.collector.service.claims import Claims, plan_of
from jobacct.collector.service.join import Joiner
from tests.support import steps
from tests.support.fake_sacct import fake_sacct, row  # noqa: F401
from tests.support.history import allocation, jobacct, process, running, slurm_step, step, stored_records
from tests.support.hub import nobody_runs
from tests.support.hub_node import at_hub, elsewhere
from tests.support.service import Daemon, MockStep, own_slice
from tests.support.workloads import workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]

DAY = 86400
POLICY = Policy(hub=HubAddress("127.0.0.1", 0))  # for the stand-in, which opens no connection


class StandIn:
    """In place of `HubClient.submit`."""

    def __init__(self):
        self.batches, self.meanwhile = [], lambda: None

    def __call__(self, parcels):
        self.meanwhile()
        self.batches.append(parcels)
        return {}

    @property
    def records(self):
        return [journal.unpack(parcel.record) for batch in self.batches for parcel in batch]

    @property
    def jobs(self):
        return [record["job"] for record in self.records]


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(HubClient, "submit", made := StandIn())
    return made


@contextlib.contextmanager
def silent_hub():
    """It accepts connections, and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield HubAddress(*listener.getsockname())


def keep(record, processes=(), policy=POLICY, send=False, sender=None, **changes):
    writer = HistoryWriter(policy._replace(**changes), sender)
    writer.processes_ended(processes)
    writer.finished(record)
    return writer.hand_over(send)


def send(policy=POLICY):
    (sender := Sender(policy, (warnings := []).append)).send(steps.PATIENCE_S)
    return sender.unsent("hub"), warnings


def given_up(record):
    return conclude(running(record, 1.0), {}, Exits(), Unwatched.KILLED)


def noise(count):
    return [process(n, None, "a", argv=[os.urandom(100).hex()]) for n in range(count)]


def kept():
    return [record.job for record in stored_records()]


def outbox_line():
    return next(one for one in json.loads(jobacct("doctor", "--json").out) if one["topic"] == "hub outbox")["detail"]


def test_roots_runs_outlast_an_outage_and_follow_the_hub_to_another_address(hub):
    assert steps.jobacct("run", "-q", "--job=1", "--", "true").stderr == ""
    assert nobody_runs("run", "-q", "--job=mine", "--", "true").stderr == ""
    hub.stop()
    away = steps.jobacct("run", "-q", "--job=2", "--", "sh", "-c", "exit 3")
    assert (away.returncode, "does not answer" in away.stderr, away.stderr.count("\n")) == (3, True, 1)
    HistoryWriter(policy_of(load_settings({}))).started(running(step("goes-on")))
    assert re.search(r"warn hub .* does not answer", jobacct("doctor").out)
    assert outbox_line().endswith(": 1")
    hub.port = 0
    Path(os.environ["JOBACCT_CONFIG"]).write_text(hub.start().config)
    with Gather(job="3") as gather:
        gather.remove_task((task := gather.popen(["true"], task_id=0)).pid, returncode=task.wait())
    assert [(record.job, record.state, bool(details.processes)) for record, details in at_hub(hub)] == [
        *(("1", "COMPLETED", True), ("2", "FAILED", True), ("3", "COMPLETED", True))
    ]
    assert outbox_line().endswith(": 0")


@pytest.mark.full
def test_the_service_sends_slurms_steps_and_what_waited(hub, state_dir):
    keep(step("waited"), policy=policy_of(load_settings({})))
    with own_slice() as top:
        daemon = Daemon(state_dir, "--slice", top, "--hub", hub.address).start()
        try:
            MockStep(top, 1).fork(0, workload("hold")).start(daemon).end(daemon)
            steps.wait_until(lambda: len(at_hub(hub)) == 2 and daemon.metric("jobacct_service_hub_unsent") == 0)
        finally:
            assert daemon.stop() == 0
    assert sorted(record.job for record, _ in at_hub(hub)) == ["1", "waited"]
    assert "drop --no-history" in jobacct("daemon", "--no-history").err


@pytest.mark.full
def test_a_killed_run_is_sent_by_the_command_that_finishes_it(hub):
    with steps.started([*steps.JOBACCT, "run", "--job=1", "--", *workload("hold")]) as run:
        run.kill()
    steps.wait_until(lambda: jobacct("acct").status == 0 and at_hub(hub))
    assert [(record.job, record.state) for record, _ in at_hub(hub)] == [("1", "LOST")]


@pytest.mark.full
def test_a_refusal_is_told_once_and_the_rest_is_corrected_mended_and_commented(hub, fake_sacct, monkeypatch):  # noqa: F811
    policy, start = policy_of(load_settings({})), int(time.time()) - 4000
    final = slurm_step("2", start=start, node_id=1)
    with elsewhere():
        keep(step("1", start=1e13), policy=policy)
        keep(given_up(final), [process(1, None, "cc")], policy)
        unsent, (warning,) = send(policy)
        assert (unsent, "does not take step 1.0 of uid 0: its times are out of range" in warning) == (0, True)
        assert [record.state for record, _ in at_hub(hub)] == ["LOST"]
        assert store_final(final, policy, Sender(policy, pytest.fail)) == []
    assert [(record, details.processes[0].comm) for record, details in at_hub(hub)] == [(final, "cc")]

    keep(slurm_step("2", start=start), policy=Policy())
    store_final(run := allocation("2", start=start, node="n1,n2"), Policy())
    assert comment._summary_of(run, policy)[0].startswith("jobacct[nodes:2 cpu_s:16.0 ")

    fake_sacct.has([row("7", start, NodeList="n9")])
    assert "1 joined now" in jobacct("doctor", "--slurm", "--mend").out
    with elsewhere():
        assert jobacct("doctor", "--slurm").out == "Jobs in sacct that ended in this time: 1; 0 lacking here\n"


def test_a_hub_that_hangs_holds_up_neither_the_spool_nor_the_next_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(HubDelivery, "patience_s", 0.1)
    with silent_hub() as address:
        policy = Policy(spool=str(tmp_path), hub=address)
        (first,), (second,) = (keep(step(job), policy=policy, send=True) for job in "12")
    assert ("does not answer;" in first, "did not answer a moment ago;" in second) == (True, True)
    assert (len(list(tmp_path.rglob("*.done"))), Sender(policy, print).unsent("hub")) == (2, 2)


def test_a_spool_that_hangs_does_not_hold_up_the_hub(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(SpoolDelivery, "deliver", lambda *_: back.wait())
    back, sender = threading.Event(), Sender(POLICY._replace(spool=str(tmp_path)), [].append)
    keep(step("1"), sender=sender)
    sender.send(0)
    steps.wait_until(lambda: sender.unsent("hub") == 0)
    assert (stand_in.jobs, sender.unsent("spool")) == (["1"], 1)
    back.set()


def test_a_service_backs_off_at_random_and_new_steps_do_not_hurry_it(stand_in, monkeypatch):
    def refuse():
        tries.append(1)
        raise hub_protocol.InputError("only root may submit")

    monkeypatch.setattr(courier, "Worker", mock.Mock())
    tries, pauses, stand_in.meanwhile = [], [], refuse
    sender = Sender(POLICY, (warnings := []).append, lasting=True)
    keep(step("1"), sender=sender)
    one = sender._couriers["hub"]
    for _ in range(12):
        one._quiet_until = 0
        one._try()
        pauses.append(one._worker.submit.call_args[0][1])
    assert all(min(2**n, 120) / 2 <= pause <= min(2**n, 120) for n, pause in enumerate(pauses, 1))
    assert len(set(pauses[-5:])) > 1
    one._try()
    assert (len(tries), len(warnings), sender.unsent("hub")) == (12, 1, 1)


@pytest.mark.parametrize("stored", ["while the hub answers", "after the hub has answered"])
def test_a_better_record_keeps_its_marker_though_its_writer_does_no_more(stand_in, stored):
    final = step("1")
    keep(given_up(final))
    writer = HistoryWriter(POLICY, takes_over=True)
    if stored == "while the hub answers":
        stand_in.meanwhile = lambda: writer.finished(final)
        assert send() == (1, [])
    else:
        with contextlib.ExitStack() as writing:
            stand_in.meanwhile = lambda: writing.enter_context(Sender(POLICY, print).storing(final))
            assert send() == send() == (1, [])
            store_final(final, Policy())
    stand_in.meanwhile = lambda: None
    assert send() == (0, [])
    assert [record["state"] for record in stand_in.records] == ["LOST", "COMPLETED"]


def test_a_marker_is_on_the_disk_before_its_record(monkeypatch):
    synced = []
    monkeypatch.setattr(journal, "sync", lambda path: synced.append(os.path.realpath(path)))
    HistoryWriter(POLICY).finished(step("1"))
    assert [Path(path).name.rpartition(".")[2] for path in synced[:3]] == ["state", "outbox-0-hub", "done"]


def test_a_step_that_a_restart_cut_short_is_sent(stand_in, monkeypatch):
    HistoryWriter(POLICY).started(running(step("1")))
    assert (send(), stand_in.jobs, len(Outbox.of_hub().markers())) == ((0, []), [], 1)
    monkeypatch.setattr(journal.procfs, "boot_id", lambda: "the next")
    assert (send(), [record["state"] for record in stand_in.records]) == ((0, []), ["LOST"])


def test_a_marker_waits_in_the_runtime_folder_and_leaves_it_before_its_record(stand_in, state_dir):
    for name in "history", "outbox-0-hub":
        (state_dir / name).touch()  # so that neither folder can be made
    HistoryWriter(POLICY).finished(step("1"))
    assert Sender(POLICY, print).unsent("hub") == 1
    (state_dir / "history").unlink()
    assert (kept(), len(list(state_dir.glob("run/history/0/*.done")))) == (["1"], 1)
    (state_dir / "outbox-0-hub").unlink()
    assert (kept(), [path for path in state_dir.glob("run/**/*") if path.is_file()]) == (["1"], [])
    assert (send(), stand_in.jobs) == ((0, []), ["1"])


@pytest.mark.parametrize("locked", [False, True], ids=["in the database", "in the journal"])
def test_retention_spares_what_the_hub_lacks_but_not_a_users_flood(stand_in, state_dir, locked, monkeypatch):
    monkeypatch.setattr("jobacct.collector.history.database_file._WRITE_WAIT_S", 0)
    limits, long_ago = {"max_age_days": 30, "max_bytes": 100_000}, time.time() - 40 * DAY
    keep(step("first"), policy=Policy())
    with contextlib.closing(sqlite3.connect(state_dir / "history/0/history.db")) as reader:
        reader.executescript("BEGIN EXCLUSIVE" * locked)
        keep(step("old", start=long_ago))
        for path in state_dir.glob("history/0/old.*"):
            os.utime(path, (long_ago, long_ago))
        for n in range(4):
            keep(step(f"slurm{n}"), noise(500), **limits)
            keep(step(f"flood{n}", unverified=True), noise(500), **limits)
    assert send() == (0, [])
    assert [job for job in stand_in.jobs if job != "flood3"] == ["old", "slurm0", "slurm1", "slurm2", "slurm3"]
    keep(step("last"), **limits)
    assert not {"old", "slurm0", "slurm1"} & set(kept())


def test_a_backlog_goes_in_batches_with_few_looks_at_the_journal(stand_in, monkeypatch):
    monkeypatch.setattr(journal, "sync", lambda _: None)
    monkeypatch.setattr(hub_protocol, "MOST_RECORDS_A_REQUEST", 100)
    for n in range(400):
        HistoryWriter(POLICY).finished(step("1", str(n)))
    with mock.patch("os.listdir", wraps=os.listdir) as listed:
        assert send() == (0, [])
    assert [len(batch) for batch in stand_in.batches] == [16, 32, 64, 100, 28, 100, 60]
    assert listed.call_count < 10


def test_what_is_too_large_goes_without_its_tree_or_not_at_all(stand_in, monkeypatch):
    monkeypatch.setattr(hub_protocol, "LARGEST_DETAILS", 10_000)
    monkeypatch.setattr(hub_protocol, "LARGEST_RECORD", 10_000)
    keep(step("1"), noise(500))
    keep(replace(step("2"), command=["x" * 10_000]))
    unsent, (no_tree, refusal) = send()
    assert (unsent, "1.0 of uid 0 goes to the hub without its tree" in no_tree, "take step 2.0" in refusal) == (0, 1, 1)
    ((parcel,),) = stand_in.batches
    assert {part: len(rows) for part, rows in journal.unpack(parcel.details).items()} == {
        **{"series": 1, "folds": 0, "rows": 0}
    }


def test_only_root_and_the_site_choose_the_hub():
    settings = load_settings({"hub": "127.0.0.1:1", "hub_user": "nobody"})
    assert {policy_from(json.loads(json.dumps(policy := policy_of(settings))))} == {policy}
    assert (policy.hub, policy_from([1, 2, None])) == (HubAddress.of(settings), Policy(1, 2))
    assert call_as_user(61001, lambda: policy_of(settings).sends) is False
    assert plan_of(Claims([("hub", "127.0.0.1:2")]), 61001, settings).settings.hub == settings.hub


@pytest.mark.parametrize(
    ("given", "period_s"), [({}, 0), ({"sacct_period": 60}, 60), ({"admin_comment": True}, 60), ({"hub": None}, 60)]
)
def test_a_node_leaves_the_join_to_the_hub(given, period_s):
    assert Joiner(load_settings({"hub": "127.0.0.1:1"} | given), None, pytest.fail)._period_s == period_s


def test_a_launch_without_a_hub_loads_nothing_of_it(tmp_path):
    script = "import sys; from jobacct.collector.cli.main import main; main(['run', '-q', 'true'])"
    script += "; open('modules', 'w').write(' '.join(sys.modules))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    loaded = (tmp_path / "modules").read_text().split()
    assert "jobacct.collector.history.writer" in loaded
    assert [name for name in loaded if re.search("hub|sender|courier|^ssl|^http", name)] == []
