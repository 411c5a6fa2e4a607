import threading

import pytest

from jobacct.collector.energy import sampler
from tests.support.sensors import SimulatedBmc, SiteSource, helpers
from tests.support.steps import wait_until


@pytest.fixture(autouse=True)
def sysfs(tmp_path, monkeypatch, state_dir):
    """An empty /sys. Afterwards nothing of the meters may be left."""
    folder = tmp_path / "sys"
    folder.mkdir()
    monkeypatch.setenv("JOBACCT_SYSFS", str(folder))
    yield folder
    wait_until(lambda: not helpers() and all(thread.name != "jobacct-energy" for thread in threading.enumerate()))


@pytest.fixture
def patient(monkeypatch):
    """However this process is held up, it makes no gap and loses no lease. test_attribution.py has the true limits."""
    for name in (
        "attribution._BRIDGE_S",
        "attribution._HOLD_S",
        "sampler._SLOW_LEASE_S",
        "shared._PATIENCE_S",
        "shared._LONGEST_WAIT_S",
    ):
        monkeypatch.setattr(f"jobacct.collector.energy.{name}", 100)
    monkeypatch.setitem(sampler._FIRST_READING_S, "hwmon", 100)


@pytest.fixture
def bmc(tmp_path):
    simulator = SimulatedBmc(tmp_path / "bmc")
    yield simulator
    if simulator.process.returncode is None:
        simulator.stop()


@pytest.fixture
def pdu(tmp_path, monkeypatch):
    return SiteSource(tmp_path / "site", monkeypatch)
