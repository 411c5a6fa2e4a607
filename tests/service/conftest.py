import pytest

from tests.support.service import Daemon, own_slice
from tests.support.slurm_service import cluster  # noqa: F401


@pytest.fixture
def top():
    with own_slice() as folder:
        yield folder


@pytest.fixture
def daemon(top, state_dir):
    """Not yet started."""
    daemon = Daemon(state_dir, "--slice", top, "--freq=0.1")
    yield daemon
    if daemon.process and daemon.process.poll() is None:
        assert daemon.stop() == 0
        assert "Traceback" not in daemon.log()
