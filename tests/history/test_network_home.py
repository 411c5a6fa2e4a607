"""A home folder whose locks are local to each node, or missing. A preloaded library stands in for the file system."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jobacct.collector.history import folder_lock, places
from jobacct.collector.history.places import place_to_write
from tests.support.history import step, stored_records

# Each process is a node: with ANSWER 0 it is granted every lock, and otherwise it gets that error.
LOCKS = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
static int answer(void) { errno = ANSWER; return ANSWER ? -1 : 0; }
int flock(int fd, int operation) { return answer(); }
int lock_or_call(int fd, int command, struct flock *lock) {
    if (command == F_GETLK) lock->l_type = F_UNLCK;
    return command == F_GETLK || command == F_SETLK ? answer() : syscall(SYS_fcntl, fd, command, lock);
}
int fcntl(int, int, ...) __attribute__((alias("lock_or_call")));
int fcntl64(int, int, ...) __attribute__((alias("lock_or_call")));
"""
WRITER = """
import json, sys
from jobacct.collector.core.record import StepRecord
from tests.support.history import store
for plain in json.load(sys.stdin):
    store(StepRecord.from_dict(plain), max_age_days=30)
"""


def write_from_nodes(tmp_path, answer, records_by_node):
    library = tmp_path / "locks.so"
    build = ["gcc", "-w", "-shared", "-fPIC", f"-DANSWER={answer}", "-o", library, "-xc", "-"]
    subprocess.run(build, input=LOCKS, text=True, check=True)
    options = {"env": os.environ | {"LD_PRELOAD": str(library)}, "cwd": Path(__file__).parents[2], "text": True}
    nodes = [
        subprocess.Popen([sys.executable, "-c", WRITER], stdin=subprocess.PIPE, **options) for _ in records_by_node
    ]
    for node, records in zip(nodes, records_by_node, strict=True):
        with node.stdin:
            json.dump([record.to_dict() for record in records], node.stdin)
    assert [node.wait(200) for node in nodes] == [0] * len(nodes)


@pytest.mark.parametrize("answer", ["0", "ENOSYS"], ids=["local locks", "no locks"])
def test_four_nodes_that_write_at_once_lose_nothing(tmp_path, answer):
    write_from_nodes(tmp_path, answer, [[step(str(node), str(n)) for n in range(25)] for node in range(4)])
    assert len(stored_records()) == 100
    assert os.listdir(place_to_write(os.geteuid()).folder) == ["history.db"]


def test_retention_runs_without_locks(tmp_path):
    write_from_nodes(tmp_path, "ENOSYS", [[step("old", start=time.time() - 40 * 86400), step("new")]])
    assert os.listdir(place_to_write(os.geteuid()).folder) == ["history.db"]
    assert [record.job for record in stored_records()] == ["new"]


def test_a_lock_is_taken_from_a_dead_holder_at_once_and_from_another_node_s_in_time(tmp_path):
    path = str(tmp_path / "lock")
    if (pid := os.fork()) == 0:
        with folder_lock.locked(path):
            os._exit(0)
    os.waitpid(pid, 0)
    with folder_lock.locked(path), pytest.raises(BlockingIOError), folder_lock.locked(path):
        pass
    os.symlink("elsewhere 1 1 0", path)
    with pytest.raises(BlockingIOError), folder_lock.locked(path):
        pass
    os.utime(path, (0, 0), follow_symlinks=False)
    with folder_lock.locked(path) as check:
        check()
    assert os.listdir(tmp_path) == []


def test_a_holder_that_was_given_up_finds_out_and_leaves_the_new_lock_alone(tmp_path):
    with folder_lock.locked(path := str(tmp_path / "lock")) as check:
        os.unlink(path)
        os.symlink("elsewhere 1 1 0", path)
        with pytest.raises(BlockingIOError):
            check()
    assert os.readlink(path) == "elsewhere 1 1 0"


def test_a_home_is_known_to_be_automounted_without_a_look_inside_the_mount(tmp_path, monkeypatch):
    (tmp_path / "home").symlink_to("net/homes")
    looked, readlink = [], os.readlink
    monkeypatch.setattr(os, "readlink", lambda path: looked.append(path) or readlink(path))
    assert places._is_below(f"{tmp_path}/home/ann", [f"{tmp_path}/net"])
    assert not places._is_below(f"{tmp_path}/network/ann", [f"{tmp_path}/net"])
    assert not [path for path in looked if path.startswith(f"{tmp_path}/net/")]
