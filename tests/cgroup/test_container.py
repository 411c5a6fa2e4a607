import contextlib
import os
import signal

import pytest

from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import CgroupError
from tests.support.steps import started
from tests.support.unprivileged import own_cgroup
from tests.support.workloads import workload

pytestmark = pytest.mark.kernel


@pytest.fixture
def container():
    with own_cgroup() as folder, contextlib.closing(OwnCgroup.make(f"{folder}/ours")) as made:
        yield made


def test_a_new_cgroup_of_the_same_name_is_left_alone(container):
    os.rmdir(container.path)
    os.mkdir(container.path)
    assert OwnCgroup.reopen(container.path, container.id) is None
    assert container.kill() == []
    assert container.remove()
    assert os.path.isdir(container.path)


def test_pid_0_is_refused(container):
    with pytest.raises(CgroupError):
        container.join(0)
    assert not container.populated()


def test_an_outsider_is_not_signalled(container):
    with started(workload("hold")) as outsider:
        container.signal_some([outsider.pid], signal.SIGKILL)
    assert outsider.returncode == 0


@pytest.mark.parametrize("with_kill_file", [True, False])
@pytest.mark.brief
def test_a_large_process_is_killed_and_waited_for(container, with_kill_file, monkeypatch):
    if not with_kill_file:
        monkeypatch.setattr(container, "has", lambda name: name != "cgroup.kill")
    enter = ["sh", "-c", 'mkdir "$0/a"; echo $$ > "$0/a/cgroup.procs"; sleep 200 & exec "$@"', container.path]
    with started([*enter, *workload("hold", 1024 if with_kill_file else 1)]) as process:
        assert len(container.pids()) == 2
        assert not container.remove(patience_s=0)
        assert container.kill() == []
        assert container.remove()
    assert process.returncode == -signal.SIGKILL
    assert not os.path.exists(container.path)


@pytest.mark.host
def test_a_thousand_teardowns_leave_nothing(container):
    for _ in range(1000):
        with contextlib.closing(container.make_child("again")) as child:
            pid = os.posix_spawn(workload()[0], workload("hog", 0), {})
            child.join(pid)
            assert child.kill() == []
            assert child.remove()
            os.waitpid(pid, 0)
    assert list(container.subtree()) == ["."]
