"""Real events, in the orders that a preempted kernel gives them."""

import pytest

from jobacct.collector.trackers.netlink_sockets import EXEC, EXIT, FORK
from tests.support.steps import wait_until
from tests.support.trackers import running
from tests.support.workloads import WORKLOAD

pytestmark = [pytest.mark.kernel, pytest.mark.host]


@pytest.mark.parametrize("place", [0, 1, 2], ids=["before the exec", "after it", "after the new program's exit"])
def test_a_displaced_leader_may_be_announced_late(place, monkeypatch):
    with running(["sh"], tracker="netlink") as job, job.locked():
        listener, events = job.step.tracker._listener, []
        pid = int(job.ask(f"{WORKLOAD} thread-exec & wait; echo $!"))

        def its(kind):
            return [one for one in events if one[0][0] == kind and one[0][5 if kind == FORK else 3] == pid]

        wait_until(lambda: events.extend(iter(listener.next_event, None)) or len(its(EXIT)) == 2)
        thread, (fields, message) = its(FORK)[1][0][4], its(EXIT)[0]
        leader, program = (((*fields[:2], tid, *fields[3:]), message) for tid in (thread, pid))
        ending = [its(EXEC)[1], program]
        ending.insert(place, leader)
        script = [its(FORK)[0], its(EXEC)[0], its(FORK)[1], *ending]
        with monkeypatch.context() as patch:
            patch.setattr(listener, "next_event", lambda: script.pop(0) if script else None)
            job.step.drain()
    assert [(process.comm, process.exit_code) for process in job.tree[1:]] == [("true", 0)]
