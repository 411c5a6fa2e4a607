"""`jobacct hub --import`."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from jobacct.collector.history import view
from jobacct.collector.history.untrusted import call_as_user
from tests.support.history import jobacct, new_writer, process, running, step, store
from tests.support.hub_node import at_hub, elsewhere

pytestmark = [pytest.mark.kernel, pytest.mark.host]

ANN, BOB = 61001, 61002
ARCHIVES = sorted(Path(__file__).parents[1].glob("history/*.tar.gz"))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name[:7])
def test_a_released_history_and_spool_folder_arrive_whole_and_stay_as_they_are(hub, archive, tmp_path, monkeypatch):
    subprocess.run(["tar", "xzf", archive, "-C", tmp_path], check=True)
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "another-host", "", "", "")))
    monkeypatch.setenv("JOBACCT_STATE_DIR", str(tmp_path / "state"))
    spool, before = ("--spool", tmp_path / "spool"), files_in(tmp_path)
    first, again = (jobacct("hub", "--import", *spool) for _ in range(2))
    assert (first.status, first.err, first.out.endswith("; refused: 0\n"), again) == (0, "", True, first)
    assert files_in(tmp_path) == before

    def shown(*source):
        records = json.loads(jobacct("acct", "-S2020-01-01", "--json", *source).out)
        return [
            (one, jobacct("tree", one["job"], "--json", *source), jobacct("report", one["job"], *source))
            for one in records
        ]

    ended = [found for found in shown("--no-hub", *spool) if found[0]["state"] != "RUNNING"]
    assert len(ended) > 4
    with elsewhere():
        assert shown() == ended


@pytest.mark.full
def test_what_a_user_can_edit_is_on_their_word_and_what_is_away_is_an_error(hub, state_dir, scratch, monkeypatch):
    monkeypatch.setattr(view, "_STEPS_AT_ONCE", 2)
    assert jobacct("hub", "--import").out.endswith(": 0; refused: 0\n")  # and the user finds the command loaded
    state_dir.chmod(0o1777)
    real = store(step("1", uid=ANN), [process(1, None, "real")])
    new_writer().started(running(step("goes-on", uid=ANN)))
    (short := new_writer(max_age_days=1)).finished(old := step("old", start=time.time() - 9 * 86400))
    short.close()

    def forge():
        store(replace(real, elapsed_s=99.0, user="root"), [process(1, None, "forged")])
        for job in "234":
            store(step(job, uid=0))
        store(step("never", start=1e13))
        return jobacct("hub", "--import").err

    assert "only from root" in call_as_user(BOB, forge)
    status, out, err = jobacct("hub", "--import")
    assert (status, out.endswith(": 6; refused: 1\n"), "does not take step never.0" in err) == (1, True, True)
    found = at_hub(hub)
    assert [record for record, _ in found if not record.unverified] == [old, real]
    assert [(record.job, record.uid, record.user) for record, _ in found if record.unverified] == [
        (job, BOB, str(BOB)) for job in "1234"
    ]
    assert {record.uid: details.processes[0].comm for record, details in found if record.job == "1"} == {
        **{ANN: "real", BOB: "forged"}
    }

    shutil.rmtree(state_dir / f"history-{BOB}")
    status, out, err = jobacct("hub", "--import", "--spool", scratch / "unmounted")
    assert (status, out.endswith(": 2; refused: 0\n"), "cannot read the spool folder" in err) == (125, True, True)
    hub.stop()
    status, out, err = jobacct("hub", "--import")
    assert (status, out.endswith(": 0; refused: 0\n"), "does not answer" in err) == (125, True, True)
