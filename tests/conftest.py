"""Which test runs where (docs/testing.md), and the surroundings that every test gets."""

import os
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.support import kernel
from tests.support.guest import in_guest, require_guest, under_systemd
from tests.support.hub import hub, munge_socket  # noqa: F401
from tests.support.slurm_cluster import slurm  # noqa: F401

IN_GUEST = in_guest()
GUEST_ONLY = {"guest", "systemd", "slurm"}

if not IN_GUEST:
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "jobacct", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("jobacct")


def pytest_addoption(parser):
    group = parser.getgroup("jobacct")
    group.addoption("--full", action="store_true", help="also run the tests marked full")
    group.addoption("--slurm", action="store_true", help="in a guest, run the slurm tests in place of the others")
    group.addoption("--plan-for", choices=["guest", "systemd"], help="for scripts/vm: select as that guest would")
    group.addoption("--plan", type=Path, help="for scripts/vm: the selected files, written with --plan-for, else read")


def _markers(item):
    return {marker.name for marker in item.iter_markers()}


def _homes(markers):
    """Where scripts/test runs a test."""
    for place in "systemd", "slurm", "guest":
        if place in markers:
            return {place}
    return {"host", "guest"} if "kernel" in markers and "host" not in markers else {"host"}


def _machine(config):
    return config.option.plan_for or ("host" if not IN_GUEST else "systemd" if under_systemd() else "guest")


def _named(config):
    """The files, and the tests in them, that the command line names."""
    files, tests = set(), []
    for argument in config.args:
        path, _, name = argument.partition("::")
        path = (config.invocation_params.dir / path).resolve()
        files.add(path)
        if name:
            tests.append((path, name))
    return files, tests


def pytest_collection_modifyitems(config, items):
    machine = _machine(config)
    usual = {"slurm"} if machine == "guest" and config.option.slurm else {machine}
    possible = {"host"} if machine == "host" else {"guest", "slurm", machine}
    files, tests = _named(config)

    def selected(item):
        markers = _markers(item)
        homes = _homes(markers)
        name = item.nodeid.partition("::")[2]
        path = item.path.resolve()
        if any(path == file and (name == test or name.startswith((f"{test}[", f"{test}::"))) for file, test in tests):
            return bool(homes & (possible | {"host"}))
        if "full" in markers and not config.option.full:
            return False
        if markers & {"avx2", "package"} and path not in files:
            return False
        return bool(homes & (possible if path in files else usual))

    kept, dropped = [], []
    for item in items:
        (kept if selected(item) else dropped).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


def pytest_report_collectionfinish(config, items):
    if not items and not config.option.plan_for:
        return "nothing selected: slow tests need --full; guest, systemd and slurm tests need scripts/vm --pytest"
    return None


def pytest_collection_finish(session):
    if session.config.option.plan_for:
        if not session.config.option.collectonly:
            raise pytest.UsageError("--plan-for needs --collect-only")
        if plan := session.config.option.plan:
            plan.write_text("".join(f"{path}\n" for path in {item.path for item in session.items}))


PLANNED = pytest.StashKey()


def pytest_configure(config):
    if config.option.plan and not config.option.plan_for:
        files = [Path(line) for line in config.option.plan.read_text().splitlines()]
        config.stash[PLANNED] = {path for file in files for path in (file, *file.parents)}


def pytest_ignore_collect(collection_path, config):
    if PLANNED in config.stash and collection_path not in config.stash[PLANNED]:
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A hook and not a fixture, so that it comes before fixtures of every scope."""
    markers = _markers(item)
    if markers & GUEST_ONLY:
        require_guest()
    if "kernel" in markers and os.geteuid() != 0:
        pytest.fail("kernel tests need root; use sudo, or scripts/vm", pytrace=False)


def _fail_if_skipped(report):
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure; mark the test with the place where it can run\n{reason}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@contextmanager
def _folder(parent, mode):
    # The name is short because Unix sockets go in it, and their paths end at 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="ja", dir=parent))
    try:
        folder.chmod(mode)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _isolated():
    with _folder("/tmp", 0o755) as folder, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("SLURM_", "SLURMD_", "JOBACCT_")) and name != "JOBACCT_GUEST":
                patch.delenv(name)
        state, config = folder / "state", folder / "config"
        state.mkdir()
        state.chmod(0o755)
        config.touch()
        config.chmod(0o644)
        patch.setenv("JOBACCT_STATE_DIR", str(state))
        patch.setenv("JOBACCT_CONFIG", str(config))
        if not os.environ.get("JOBACCT_GUEST"):  # or a service on mock cgroups would ask this machine's own Slurm
            patch.setenv("SLURM_CONF", str(folder / "no-slurm.conf"))
        yield state


@pytest.fixture(scope="session", autouse=True)
def _isolated_session():
    """Fixtures of a wider scope than one test stay out of the machine's own state too."""
    with _isolated():
        yield


@pytest.fixture(autouse=True)
def state_dir():
    """This test's own JOBACCT_STATE_DIR."""
    with _isolated() as state:
        yield state


@pytest.fixture(scope="module")
def hooks_kept_ready():
    """In the guest, where each load takes seconds. The hook on every change still comes and goes."""
    if not IN_GUEST:
        yield
        return
    from jobacct.bpf.hooks import Hooks
    from jobacct.bpf.loader import LibbpfLoader

    with closing(Hooks(LibbpfLoader())) as hooks:
        hooks.stay()
        hooks.attach("calls", "rings", "sockets")
        yield


WARNED = pytest.StashKey()


@pytest.fixture(autouse=IN_GUEST)
def _no_kernel_warning(pytestconfig):
    """Under panic_on_warn, which some clusters set, a warning would bring the node down."""
    yield
    if kernel.has_warned() and WARNED not in pytestconfig.stash:
        pytestconfig.stash[WARNED] = True
        pytest.fail(f"the kernel warned:\n{kernel.log()[-6000:]}", pytrace=False)


@pytest.fixture(scope="session")
def _disk():
    parent = os.environ.get("SCRATCH", "/var/tmp")
    if subprocess.check_output(["stat", "-f", "-c", "%T", parent], text=True).strip() in ("tmpfs", "ramfs"):
        pytest.fail(f"{parent} is in memory; set SCRATCH to a folder on a disk", pytrace=False)
    return parent


@pytest.fixture
def scratch(_disk):
    """A folder on a disk, which any user can write. In the guest, tmp_path is memory."""
    with _folder(_disk, 0o1777) as folder:
        yield folder
