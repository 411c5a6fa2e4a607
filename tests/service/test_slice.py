"""Where the service looks for Slurm's cgroups."""

import os

import pytest

from jobacct.cgroup.container import hand_down_controllers
from jobacct.cgroup.hierarchy import find_hierarchy
from tests.support.service import Daemon, MockStep, ended_job

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def test_the_slice_of_cgroup_conf_is_watched_though_it_comes_later(top, state_dir, tmp_path):
    hierarchy, later = find_hierarchy(), top / "later"
    name = os.path.join(hierarchy.root, later.relative_to(hierarchy.mount_point)).lstrip("/")
    (tmp_path / "slurm.conf").touch()
    (tmp_path / "cgroup.conf").write_text(f"CgroupSlice={name}\n")
    daemon = Daemon(state_dir, "--slurm-conf", tmp_path, "--freq=0.1").start()
    try:
        assert f"watching {later}, which does not exist yet" in daemon.log()
        hand_down_controllers(top)
        later.mkdir()
        step = MockStep(later, 42).fork(0, ["/bin/cat"]).start(daemon)
        step.end(daemon)
        assert ended_job(state_dir, 42).total.state == "COMPLETED"
    finally:
        daemon.stop()
