"""Linux 7 skips a hook now and then. Here the exit hook is taken away, so that every kernel skips every exit."""

import os

import pytest

from jobacct.bpf.loader import LibbpfLoader
from jobacct.collector import Gather
from tests.support.steps import near, run_here
from tests.support.workloads import MIB, shell

pytestmark = [pytest.mark.kernel, pytest.mark.host, pytest.mark.usefixtures("private")]
WRITERS = shell('"$0" hold 0 0 20 </dev/null >/dev/null; "$0" hold 0 0 10 </dev/null >/dev/null; exit 3')


def detach(monkeypatch, *names):
    load = LibbpfLoader.load

    def load_without(loader):
        fds = load(loader)
        for name in names:
            os.dup2(fds["link:living"], fds[f"link:{name}"], inheritable=False)
        return fds

    monkeypatch.setattr(LibbpfLoader, "load", load_without)


@pytest.mark.parametrize("plan", [{}, {"served": True, "contained": False}], ids=["cgroup", "family"])
def test_the_last_reading_waits_for_an_exit_to_be_made_up(monkeypatch, plan):
    detach(monkeypatch, "exit")
    record, tree = run_here(WRITERS, tracker="bpf", plan=plan)
    assert (record.processes.count, record.processes.running, record.quality.lost_events) == (3, 0, 0)
    assert record.quality.sources["processes.count"] == "exact" and near(record.io.write_bytes, 30 * MIB, 0.001)
    assert [process.exit_code for process in tree] == [3, 0, 0]


def test_totals_are_not_exact_if_an_exit_is_never_made_up(monkeypatch):
    detach(monkeypatch, "exit", "free")
    record, _ = run_here(WRITERS, tracker="bpf")
    assert record.processes.running == 0 < record.quality.lost_events
    assert record.quality.sources["processes.count"] == "sampled"


def test_a_reading_of_a_zombie_does_not_use_up_the_wait(monkeypatch):
    detach(monkeypatch, "exit")
    with Gather(tracker="bpf", history=False) as gather:
        process = gather.popen(["true"])
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        gather.stat_all_tasks()
        process.wait()
        record = gather.close()
    assert (record.quality.lost_events, record.quality.sources["processes.count"]) == (0, "exact")
