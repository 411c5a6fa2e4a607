"""The service and its plugins beside the guest's Slurm. Each node has a daemon and a state folder of its own."""

import contextlib
import functools
import pwd
import shutil
from pathlib import Path

import pytest

from jobacct.collector.service.plugins.build import SPANK, build
from tests.support.service import Daemon, ended_job
from tests.support.slurm_cluster import Cluster, wait_for
from tests.support.workloads import WORKLOAD

NOBODY = pwd.getpwnam("nobody")
AS_NOBODY = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []}
HOME, PLUGINS = Path("/tmp/service"), Path("/tmp/plugins")
WORK, SPOOL, LOGIN = (HOME / name for name in ("workload", "spool", "login"))
SOCKETS = f"{HOME}/sockets/%n"
LONG_WAIT_MS = 120_000  # Python is too slow in the guest for the default
UNTIL_TOLD = f"until [ -e {HOME}/go/$SLURM_JOB_ID ]; do sleep 0.3; done"


@functools.cache
def spank_plugin():
    PLUGINS.mkdir(exist_ok=True)
    (PLUGINS / SPANK).write_bytes(build(SPANK))
    return PLUGINS / SPANK


def account(job, parts):
    """As a login node sees it, once this many of its steps' records are final."""
    return ended_job(LOGIN, job, parts, SPOOL, wait_for)


class Services:
    def __init__(self, *options):
        self.daemons = {node: Daemon(HOME / node, "--node", node, "--spool", SPOOL, *options) for node in Cluster.nodes}
        self.n1 = self.daemons["n1"]

    def plugin(self, arguments=f"wait_ms={LONG_WAIT_MS}"):
        return Cluster().plugstack(f"optional {spank_plugin()} dir={SOCKETS} {arguments}")

    def sbatch(self, script, *options):
        command = ("sbatch", "--parsable", "-o/dev/null", *options, "--wrap", script)
        return Cluster().run(*command, **AS_NOBODY).stdout.strip()

    def let_go(self, job):
        """Ends the job's UNTIL_TOLD."""
        (HOME / "go" / job).touch()


@contextlib.contextmanager
def services(*options):
    shutil.rmtree(HOME, ignore_errors=True)
    for name in ("spool", "login", "sockets", "go", *Cluster.nodes):
        (HOME / name).mkdir(parents=True)
    shutil.copy(WORKLOAD, WORK)
    running = Services(*options)
    with contextlib.ExitStack() as stack:
        for node, daemon in running.daemons.items():
            daemon.launch()
            stack.callback(daemon.stop)
            (HOME / "sockets" / node).symlink_to(daemon.folder)
        for daemon in running.daemons.values():
            daemon.wait_until_ready()
        yield running
        for daemon in running.daemons.values():
            assert daemon.metric("jobacct_service_faults_total") == 0, daemon.log()


@pytest.fixture(scope="module")
def cluster(slurm):
    """With the base slurm.conf, and a sample every 2 s."""
    slurm.configure()
    with services("--freq=2") as running:
        yield running
