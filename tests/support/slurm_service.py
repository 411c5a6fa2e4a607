"""The service and its plugins beside the guest's Slurm. Each node has a daemon and a state folder of its own."""

import contextlib
import os
import shutil
import zlib
from pathlib import Path

import pytest

from jobacct.collector.service.plugins import build
from jobacct.collector.service.plugins.build import ENERGY, GATHER, SPANK
from tests.support.service import Daemon, ended_job
from tests.support.slurm_cluster import Cluster, wait_for
from tests.support.unprivileged import AS_NOBODY
from tests.support.workloads import WORKLOAD

HOME, PLUGINS = Path("/tmp/service"), Path("/tmp/plugins")
WORK, SPOOL, LOGIN = (HOME / name for name in ("workload", "spool", "login"))
SOCKETS = f"{HOME}/sockets/%n"
LONG_WAIT_MS = 120_000  # Python is too slow in the guest for the default
UNTIL_TOLD = f"until [ -e {HOME}/go/$SLURM_JOB_ID ]; do sleep 0.3; done"


def built_plugins():
    """Compiling takes a minute in the guest. A call on import is made on the host, where a guest's run is planned."""
    sources = sorted(Path(build.__file__).parent.glob("*.[chp]*"))
    header = Path("/usr/include/slurm/slurm_version.h")
    checksum = zlib.crc32(b"".join(path.read_bytes() for path in [*sources, header]))
    folder = Path(__file__).parents[2] / f"build/plugins/{checksum:08x}"
    if not folder.exists():
        (draft := folder.with_suffix(f".{os.getpid()}")).mkdir(parents=True)
        for name in SPANK, GATHER, ENERGY:
            (draft / name).write_bytes(build.build(name))
        with contextlib.suppress(OSError):  # another run was quicker
            draft.rename(folder)
    return folder


def use_our_plugins(*params, folder=PLUGINS, **more):
    """`params` join JobAcctGatherParams, and `more` are lines of slurm.conf."""
    settings = {
        "PluginDir": f"{Cluster.plugin_dir}:{folder}",
        "JobAcctGatherType": "jobacct_gather/jobacct",
        "AcctGatherEnergyType": "acct_gather_energy/jobacct",
        "JobAcctGatherParams": ",".join([f"jobacct_dir={SOCKETS}", f"jobacct_wait_ms={LONG_WAIT_MS}", *params]),
        "AcctGatherNodeFreq": 5,
        "PrologFlags": "Contain",
    }
    return Cluster().configure(**settings | more)


def account(job, parts):
    """As a login node sees it, once this many of its steps' records are final."""
    return ended_job(LOGIN, job, parts, SPOOL, wait_for)


class Services:
    def __init__(self, *options):
        self.daemons = {node: Daemon(HOME / node, "--node", node, *options) for node in Cluster.nodes}
        self.n1 = self.daemons["n1"]

    def plugin(self, arguments=f"wait_ms={LONG_WAIT_MS}"):
        return Cluster().plugstack(f"optional {PLUGINS / SPANK} dir={SOCKETS} {arguments}")

    def sbatch(self, script, *options):
        command = ("sbatch", "--parsable", "-o/dev/null", *options, "--wrap", script)
        return Cluster().run(*command, **AS_NOBODY).stdout.strip()

    def let_go(self, job):
        """Ends the job's UNTIL_TOLD."""
        (HOME / "go" / job).touch()


@contextlib.contextmanager
def services(*options, spool=True):
    """Jobs stay as the nodes saw them, unless `options` give a --sacct-period."""
    shutil.rmtree(HOME, ignore_errors=True)
    for name in ("spool", "login", "sockets", "go", *Cluster.nodes):
        (HOME / name).mkdir(parents=True)
    shutil.copy(WORKLOAD, WORK)
    if not PLUGINS.exists():
        shutil.copytree(built_plugins(), PLUGINS)
    running = Services("--sacct-period=0", *options, *["--spool", SPOOL] * spool)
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
