"""The hub's own calls of sacct, which here is a stand-in. tests/hub/test_slurm.py has the real one."""

import contextlib
import json
import time

from jobacct.collector.config import load_settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.record import Request
from jobacct.collector.hub import join, schema
from jobacct.collector.hub.intake import Intake
from jobacct.collector.service.sacct_client import Sacct
from tests.support.fake_sacct import fake_sacct, row  # noqa: F401
from tests.support.history import HOSTILE, jobacct, slurm_step
from tests.support.hub import table
from tests.support.steps import wait_until


def test_the_hub_joins_every_job_once_and_outlasts_a_failing_sacct(hub, fake_sacct):  # noqa: F811
    def joined():
        jobs = json.loads(jobacct("acct", "-X", "--json").out)
        return {job["job"]: job for job in jobs if job["allocation"]}

    start = int(time.time()) - 30
    fake_sacct.has("slurmdbd is away")
    hub.start(sacct_period=0.05)
    hub.send(slurm_step("7", start=start + 1, request=Request(nodes=1)))
    wait_until(lambda: "slurmdbd is away" in hub.log(), "a line in the log")
    never_started = row("9", start, NodeList="None assigned", State="CANCELLED by 0")
    fake_sacct.has(
        [row("7", start, JobName=HOSTILE, State="TIMEOUT"), row("7.0", start), row("8", start), never_started]
    )
    wait_until(lambda: len(joined()) == 2, "the join")
    job = joined()["7"]
    assert (job["name"], job["state"], job["cpu"]["total_s"], job["quality"]["complete"]) == (
        HOSTILE,
        "TIMEOUT",
        8,
        True,
    )
    wait_until(lambda: "answers now" in hub.log(), "a line in the log")
    calls = len(fake_sacct.calls())
    wait_until(lambda: len(fake_sacct.calls()) > calls + 2, "later calls")
    assert not any("--jobs" in word for call in fake_sacct.calls()[calls:] for word in call)
    assert hub.log().count("slurmdbd is away") == 1


def test_a_job_that_sacct_fails_on_holds_up_no_other_and_is_tried_again(store, fake_sacct, monkeypatch):  # noqa: F811
    def joined():
        return sorted(job for (job,) in table(store, "SELECT job FROM jobs WHERE joined"))

    start, settings = int(time.time()) - 30, load_settings({})
    with store.writing() as sql:
        schema.set_fact(sql, "joined_until_unix_s", start - 86400)
    fake_sacct.has([row("5", start, Error="too large", Listed=True), row("6", start), row("9", start)])
    monkeypatch.setattr(join, "_LOOK_BACK_S", 0)
    joiner = join.HubJoiner(store, intake := Intake(store), settings)
    try:
        for _ in range(2):
            with contextlib.suppress(UnavailableError):
                joiner._join(Sacct(settings))
        joiner._join(Sacct(settings))
        with store.reading() as sql:
            assert (joined(), schema.fact(sql, "joined_until_unix_s") >= start) == (["6", "9"], True)
        fake_sacct.has([row("5", start)])
        join.HubJoiner(store, intake, settings)._join(Sacct(settings))
        assert joined() == ["5", "6", "9"]
    finally:
        intake.stop()
