"""`jobacct run` by an ordinary user, with no cgroup and no service, inherits the job's orphans."""

import json
import os
import resource
import shlex
import signal
import subprocess

import pytest

from jobacct.collector.host import procfs
from tests.support.steps import near
from tests.support.unprivileged import as_nobody, for_nobody, state_of_nobody
from tests.support.workloads import WORKLOAD

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def run(script, before=()):
    """The record, and the numbers that were printed."""
    path = state_of_nobody() / f"{os.urandom(4).hex()}.json"
    *start, program = as_nobody()
    command = [*start, *before, program, "run", "-q", "--grace=0", "--json", path, "--", "sh", "-c", script]
    done = subprocess.run([*command, for_nobody(WORKLOAD)], capture_output=True, text=True, timeout=120, check=True)
    record = json.loads(path.read_text())
    assert (record["quality"]["tracker"], record["container"]["path"]) == ("proc", None)
    return record, [int(word) for word in done.stdout.split()]


def test_a_daemon_that_hides_its_origin_is_ended_with_the_step():
    record, (daemon,) = run("env -i setsid sh -c 'sleep 100 >/dev/null 2>&1 & echo $!'")
    assert not procfs.is_alive(daemon)
    assert record["processes"]["killed"] == 1


@pytest.mark.parametrize(("count", "each_ms"), [(1, 1500), (100, 15)])
def test_all_the_time_of_orphans_counts_once(count, each_ms):
    before_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    record, _ = run(f'for i in $(seq {count}); do (env -i setsid "$0" burn {each_ms} &) | cat; done; sleep 0.3')
    truth_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before_s - record["quality"]["collector_cpu_s"]
    assert record["cpu"]["total_s"] >= 1.5 and near(record["cpu"]["total_s"], truth_s, 0.12)
    assert record["tasks"][0]["cpu"]["total_s"] == record["cpu"]["total_s"]
    assert record["processes"]["killed"] == 0


def test_the_orphans_of_a_child_that_jobacct_began_with_are_left_alone():
    stranger = shlex.quote("sleep 0.7; sleep 100 >/dev/null 2>&1 & echo $!")
    record, (orphan,) = run("sleep 1.5", before=["sh", "-c", f'sh -c {stranger} & exec "$@"', "sh"])
    assert procfs.is_alive(orphan) and record["processes"]["killed"] == 0
    os.kill(orphan, signal.SIGKILL)


@pytest.mark.parametrize("processes", [2, 3])
def test_a_job_that_runs_unmeasured_is_no_subreaper(processes):
    ask = "import ctypes as c; c.CDLL(None).prctl(37, c.byref(it := c.c_int())); print(it.value)"
    *start, program = as_nobody()
    limited = ["unshare", "--user", "prlimit", f"--nproc={processes}"]  # which counts no other process of this user's
    command = [*start, *limited, program, "run", "-q", "--", "/usr/bin/python3", "-c", ask]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout == "0\n"
