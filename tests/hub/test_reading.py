"""`acct`, `report` and `tree` through the hub."""

import json
import os
import pwd
import time
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest

from jobacct.collector.cli import acct, report, tree  # noqa: F401  (the users may be unable to read the checkout)
from jobacct.collector.config import load_settings
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.hub_protocol import Parcel
from jobacct.collector.history.journal import policy_of
from jobacct.collector.history.offspring import Offspring
from jobacct.collector.history.untrusted import call_as_user
from jobacct.collector.history.writer import store_final
from tests.support.history import (
    HOSTILE,
    allocation,
    jobacct,
    listed,
    process,
    running,
    slurm_step,
    step,
    store,
)
from tests.support.hub_node import elsewhere

pytestmark = [pytest.mark.kernel, pytest.mark.host]

T = int(time.time()) - 20_000
ANN, BOB = 61001, 61002
EVER = "-S2020-01-01"


def with_tree(record, *processes):
    offspring = Offspring()
    for one in processes:
        offspring.add(one)
    return Parcel.of(record, {"series": [], "folds": [], "rows": offspring.rows})


def fill_history(hub):
    on_two = {"node": "n1,n2", "account": "physics"}
    runs = [
        allocation("1", listed("batch"), listed("0", "n[1-2]"), start=T, uid=ANN, name=f"{HOSTILE}.", **on_two),
        allocation("2", listed("batch"), start=T + 1000, uid=BOB, state="REQUEUED", attempt=0),
        allocation("2", listed("batch"), start=T + 2000, uid=BOB, state="TIMEOUT", attempt=1),
        *(allocation(str(9 - n), listed("batch"), start=T + 3000, array_job="7", array_task=n) for n in range(3)),
        allocation("12", listed("0", "n[1-2]"), start=T + 4000, **on_two),  # one node's record is missing
    ]
    records = [slurm_step(run.job, "batch", start=run.start_unix_s, uid=run.uid) for run in runs[:-1]]
    records += [slurm_step("1", node_id=n, start=T + 1, uid=ANN, cpu_s=3.0 + n) for n in range(2)]
    records += [slurm_step("12", start=T + 4000), step("own", start=T + 5000, uid=ANN, unverified=True)]
    records += [step("odd", start=T + 6000, name=HOSTILE, command=[HOSTILE], tags={"k": HOSTILE}, node=HOSTILE)]
    for run in runs:
        store_final(run, policy_of(load_settings({})))
    for record in records:
        processes = [process(1, None, HOSTILE, argv=[HOSTILE]), process(2, 1, f"on-{record.node}")]
        store(record, processes, [running(record, 1.0)], hub=hub.address)


def test_the_hub_gives_the_answers_of_the_history_that_sent_to_it(hub):
    fill_history(hub)
    filters = [
        *(
            [EVER],
            [EVER, "--per-node"],
            [EVER, "-X"],
            ["-j7"],
            ["-j7_1,2,1.0"],
            [f"-Suts{T + 1500}", f"-Euts{T + 3500}"],
        ),
        *([EVER, "-sTO"], [EVER, "-Aphysics"], [EVER, "-Nn2"], [EVER, f"-u{BOB}"], [EVER, "--name", f"{HOSTILE}."]),
        [EVER, "--name=work"],
    ]
    commands = [["acct", "--json", *words] for words in filters] + [["acct", "-l", EVER], ["acct", "--csv", EVER]]
    for job in ["1"], ["1.0"], ["2"], ["2", "--earlier=1"], ["7_2"], ["12"], ["own"], ["odd"], ["last"]:
        commands += [["report", *job], ["tree", *job, "--json"]]
    local = [jobacct(*words, "--no-hub") for words in commands]
    assert [words for words, (status, out, _) in zip(commands, local, strict=True) if status or len(out) < 99] == []
    assert [jobacct(*words) for words in commands] == local
    with elsewhere():
        for words, expected in zip(commands, local, strict=True):
            assert jobacct(*words) == expected, words
        assert jobacct("report", "404").status == 1

    hub.stop()
    status, out, err = jobacct("acct", "-nPoJobID", "-j7")
    assert (status, out) == (125, jobacct("acct", "-nPoJobID", "-j7", "--no-hub").out)
    assert ("does not answer" in err, err.count("\n")) == (True, 1)
    assert [jobacct(command, "404").status for command in ("report", "tree")] == [125, 125]


def test_a_user_sees_their_own_jobs_and_staff_see_others_as_root_does(hub):
    staff, lead = pwd.getpwnam("nobody"), pwd.getpwnam("daemon")
    hub.start(hub_staff=[str(staff.pw_gid), f"{lead.pw_gid}:physics"])
    for job, uid, account in ("1", ANN, "physics"), ("2", BOB, "biology"):
        hub.send(with_tree(slurm_step(job, start=T, uid=uid, account=account), process(1, None, f"of-{uid}")))
    store(step("local", uid=BOB))
    as_root = [list(jobacct(*words)) for words in (["acct", "-j2", "--json"], ["report", "2"], ["tree", "2"])]

    def run(uid, *words):
        return call_as_user(uid, lambda: jobacct(*words))

    def jobs(uid, *words):
        status, out, err = run(uid, "acct", EVER, "-nPXoJobID,KeptBy", *words)
        return err if status else out.split()

    assert (jobs(ANN), jobs(ANN, "-a"), jobs(ANN, "-j2"), jobs(BOB)) == (["1|0"], ["1|0"], [], ["2|0", "local|0"])
    assert "only root and the hub's staff" in jobs(ANN, f"-u{BOB}")
    assert "only root can see" in jobs(staff.pw_uid, f"-u{BOB}", "--no-hub")
    assert (run(ANN, "tree", "2")[:2], f"of-{ANN}" in run(ANN, "tree", "last")[1]) == ([1, ""], True)
    assert (jobs(staff.pw_uid), jobs(staff.pw_uid, f"-u{BOB}"), jobs(lead.pw_uid)) == (["1|0", "2|0"], ["2|0"], ["1|0"])
    assert [
        run(staff.pw_uid, *words) for words in (["acct", "-j2", "--json"], ["report", "2"], ["tree", "2"])
    ] == as_root

    rows = hub.ask("rows", {"jobs": [[ANN, "1"], [BOB, "2"]]})["rows"]
    both = {"records": [{"uid": uid, "name": name} for uid, name, _ in sorted(rows)]}
    seen = [call_as_user(uid, lambda: hub.ask("details", both)) for uid in (ANN, BOB, lead.pw_uid, staff.pw_uid)]
    assert [[*map(bool, answer["details"])] for answer in seen] == [[1, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.full
def test_many_users_and_a_wide_job_take_few_requests(hub):
    hub.send(*(step(str(n), start=T, uid=ANN + n) for n in range(100)))
    hub.send(*(with_tree(slurm_step("wide", node_id=n, start=T), process(1, None, f"p{n}")) for n in range(90)))
    large = [process(1, None, "large", argv=[os.urandom(3 << 20).hex()])]
    hub.send(*(with_tree(step("large", str(n), start=T), replace(large[0], comm=f"l{n}")) for n in range(3)))

    def requests(*words):
        with mock.patch.object(HubClient, "ask", autospec=True, side_effect=HubClient.ask) as ask:
            out = jobacct(*words).out
        return out, Counter(call.args[1] for call in ask.call_args_list)

    out, made = requests("acct", EVER, "-nPXoJobID")
    assert (len(out.split()), made) == (102, {"index": 1, "rows": 1})
    for job, count, fetches in ("wide", 90, 1), ("large", 3, 2):
        out, made = requests("tree", job, "--json")
        assert (len(json.loads(out)["commands"]), made["details"]) == (count, fetches)


def test_a_query_that_reaches_back_to_what_the_hub_has_dropped_says_so(monkeypatch):
    monkeypatch.setattr(HubClient, "ask", lambda *_: {"jobs": [], "kept_since": T})
    old, recent = (jobacct("acct", "--hub=127.0.0.1:0", f"-Suts{since}") for since in (T - 1, T + 1))
    assert (old.status, "has dropped jobs that ended before" in old.err, recent.err) == (0, True, "")
