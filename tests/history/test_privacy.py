"""Real users, real permissions. The uids need no accounts."""

import contextlib
import errno
import json
import os
import signal
import sqlite3
import time
from pathlib import Path
from unittest import mock

import pytest

from jobacct.collector.cli import acct, report, tree  # noqa: F401  (the users may be unable to read the checkout)
from jobacct.collector.core.errors import JobacctError
from jobacct.collector.history import untrusted
from jobacct.collector.history.places import kept_by_root, kept_by_user
from jobacct.collector.history.untrusted import call_as_user
from tests.support.history import jobacct, new_writer, process, running, step, store

pytestmark = pytest.mark.kernel

ANN, BOB = 61001, 61002
LIST = ("acct", "-nPX", "-S", "now-1day", "-o", "JobID,UID")


@pytest.fixture(autouse=True)
def _shared(state_dir):
    state_dir.chmod(0o1777)
    jobacct(*LIST)  # loads what the command loads late


def as_user(uid, *arguments):
    return call_as_user(uid, lambda: jobacct(*arguments))


def store_as(uid, record, processes=()):
    call_as_user(uid, lambda: store(record, processes).job)


def own_database(uid, state_dir):
    return Path(kept_by_user(uid, str(state_dir)).database)


def allowed(uid, paths, mode):
    return call_as_user(uid, lambda: [path for path in paths if os.access(path, mode)])


def test_users_see_their_own_steps_and_root_sees_all(state_dir):
    store(step("root", uid=0))
    store(step("for-ann", uid=ANN), [process(1, None, "cc1")])
    new_writer().started(running(step("ann-live", uid=ANN)))
    store_as(ANN, step("by-ann", uid=ANN), [process(1, None, "ld")])
    store(step("for-bob", uid=BOB))
    assert as_user(ANN, *LIST) == [0, f"for-ann|{ANN}\nann-live|{ANN}\nby-ann|{ANN}\n", ""]
    assert as_user(BOB, *LIST) == [0, f"for-bob|{BOB}\n", ""]
    assert len(jobacct(*LIST).out.split()) == 5
    assert jobacct(*LIST, "-u", BOB).out == f"for-bob|{BOB}\n"
    assert "cc1" in as_user(ANN, "tree", "for-ann")[1]
    assert "ld" in jobacct("tree", "by-ann").out
    assert as_user(BOB, "report", "for-ann")[0] == 1
    assert "only root" in as_user(BOB, "acct", "-u", ANN)[2]

    bobs = kept_by_root(BOB).folder
    paths = [str(path) for path in state_dir.glob("history*/**/*")]
    assert sorted(allowed(BOB, paths, os.R_OK)) == [bobs, f"{bobs}/history.db"]
    assert allowed(BOB, paths, os.W_OK) == []
    assert {os.stat(path).st_uid for path in paths if "/history/" in path} == {0}


def test_root_writes_nothing_in_a_users_store(state_dir):
    store_as(ANN, step("1", uid=ANN))
    store_as(ANN, step("2", uid=ANN, elapsed_s=0.01))
    folder = own_database(ANN, state_dir).parent
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert len(jobacct(*LIST).out.split()) == 2
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_root_refuses_a_state_folder_in_which_a_user_could_swap_files(state_dir):
    os.chown(state_dir, ANN, ANN)
    with pytest.raises(JobacctError, match="only you can write"):
        store(step(uid=ANN))
    assert not list(state_dir.glob("**/history"))


def test_a_users_record_cannot_pass_for_anothers(state_dir):
    store(step("1", uid=BOB, cpu_s=5))
    store_as(ANN, step("1", uid=BOB, user="bob", cpu_s=999))
    assert jobacct(*LIST, "-o", "KeptBy").out == f"1|{BOB}|0\n1|{ANN}|{ANN}\n"
    assert json.loads(jobacct("report", "1", "--json").out)["steps"][0]["cpu"]["total_s"] == 5
    assert "the user can edit" in jobacct("report", "1", "-u", ANN).out


@pytest.mark.parametrize("kind", ["link", "fifo", "rubbish", "bad values"])
def test_a_broken_store_costs_root_only_a_warning(state_dir, kind, monkeypatch):
    store(step("root", uid=0))
    store_as(ANN, step("1", uid=ANN, **({"start_unix_s": 1e18} if kind == "bad values" else {})))
    path = own_database(ANN, state_dir)
    if kind == "rubbish":
        path.write_bytes(b"x" * 5000)
    elif kind != "bad values":
        path.unlink()
        path.symlink_to(kept_by_root(0).database) if kind == "link" else os.mkfifo(path, 0o644)
        monkeypatch.setattr(untrusted, "DEADLINE_S", 0.3 if kind == "fifo" else 20)
    result = jobacct("acct", "-nPX", "-j", "1,root", "-o", "JobID,UID")
    assert (result.status, result.out) == (0, "root|0\n")
    assert not list(path.parent.glob("*.damaged-*"))
    assert kind == "link" or str(path.parent) in result.err


def test_root_does_not_wait_for_a_reader_that_outlives_sigkill(monkeypatch):
    spared = []
    with monkeypatch.context() as patch, pytest.raises(JobacctError, match="took more than"):
        patch.setattr(untrusted, "_REAPING_S", 0.01)
        patch.setattr(os, "kill", lambda pid, _: spared.append(pid))
        call_as_user(ANN, lambda: time.sleep(280), 0.01)
    os.kill(spared[0], signal.SIGKILL)
    assert os.waitpid(spared[0], 0)[1] == signal.SIGKILL


def test_a_user_can_read_after_roots_writer_died_in_a_transaction():
    store(step("1", uid=ANN))
    path = kept_by_root(ANN).database
    if (pid := os.fork()) == 0:
        try:
            connection = sqlite3.connect(path)
            connection.execute("PRAGMA cache_size = 1")
            connection.execute("UPDATE steps SET record = zeroblob(500000)")
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    assert os.path.exists(path + "-journal")
    assert as_user(ANN, *LIST) == [0, f"1|{ANN}\n", ""]
    assert jobacct(*LIST).out == f"1|{ANN}\n"


def test_a_number_too_long_to_read_costs_root_only_a_warning(state_dir):
    store_as(ANN, step("1", uid=ANN))
    with contextlib.closing(sqlite3.connect(own_database(ANN, state_dir))) as database, database:
        database.execute("UPDATE steps SET record = ?", ["9" * 5000])
    status, out, err = jobacct(*LIST)
    assert (status, out, "left out" in err) == (0, "", True)


def test_a_user_who_takes_the_names_of_others_folders_fails_nobody_s_query(state_dir):
    call_as_user(BOB, lambda: [os.makedirs(state_dir / name, 0o700) for name in (f"history/{ANN}", f"run-{ANN}")])
    assert jobacct(*LIST).status == as_user(ANN, *LIST)[0] == 0


def test_where_there_are_no_acls_what_root_keeps_is_only_a_warning_to_its_user(monkeypatch):
    for call in "getxattr", "setxattr":
        monkeypatch.setattr(os, call, mock.Mock(side_effect=OSError(errno.EOPNOTSUPP, "no ACLs")))
    store(step(uid=ANN))
    status, out, err = as_user(ANN, *LIST)
    assert (status, out, "cannot read" in err) == (0, "", True)
