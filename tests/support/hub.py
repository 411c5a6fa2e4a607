"""A real `jobacct hub` on loopback, with a munged and a key of its own."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.hub_protocol import Parcel
from tests.support.steps import JOBACCT, PATIENCE_S, wait_until
from tests.support.unprivileged import as_nobody


@contextlib.contextmanager
def munged():
    """The path of its socket, which every user can reach."""
    folder = Path(tempfile.mkdtemp(prefix="munge", dir="/tmp"))
    folder.chmod(0o755)
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    program = shutil.which("munged", path="/usr/sbin:/usr/bin") or "munged"
    command = [program, "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items())]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((folder / "pid").exists, "munged")
            yield str(folder / "socket")
        finally:
            process.kill()
            process.wait()
            shutil.rmtree(folder)


class Hub:
    """`settings` are those of the hub alone, and take effect at `start`. After a restart it has the same port."""

    def __init__(self, folder, munge_socket, **settings):
        self.folder, self.munge_socket = Path(folder), munge_socket
        self.settings = {"hub_dir": str(self.folder / "hub"), "sacct_period": 0} | settings
        self.port, self.process = 0, None

    @property
    def address(self):
        return HubAddress("127.0.0.1", self.port, None, self.munge_socket)

    @property
    def config(self):
        """TOML that points a node or a reader at it."""
        return _toml({"hub": str(self.address), "munge_socket": self.munge_socket})

    def launch(self):
        (config := self.folder / "hub.toml").write_text(_toml({"munge_socket": self.munge_socket} | self.settings))
        command = [*JOBACCT, "hub", "--listen", f"127.0.0.1:{self.port}", "--config", config]
        with open(self.folder / "hub.log", "wb") as log:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)

    def start(self, **settings):
        self.stop()
        self.settings |= settings
        self.launch()
        wait_until(lambda: "listens" in self.log() or self.process.poll() is not None, "the hub", 8 * PATIENCE_S)
        assert self.process.poll() is None, self.log()
        self.port = int(re.search(r" port (\d+)", self.log())[1])
        return self

    def log(self):
        return (self.folder / "hub.log").read_text()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.terminate()
            assert self.process.wait(PATIENCE_S) == 0, self.log()

    @property
    def pid(self):
        return self.process.pid

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def client(self):
        return contextlib.closing(HubClient(self.address))

    def ask(self, name, question=None):
        with self.client() as client:
            return client.ask(name, question or {})

    def send(self, *records):
        """Each is a record or a Parcel."""
        parcels = list(map(_parcel, records))
        with self.client() as client:
            for first in range(0, len(parcels), 500):
                assert client.submit(parcels[first : first + 500]) == {}


def _parcel(one):
    return one if isinstance(one, Parcel) else Parcel.of(one)


def _toml(settings):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value is not None)


def nobody_runs(*arguments):
    """`jobacct`, as an ordinary user."""
    command = [*as_nobody(), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE_S, check=False)


@pytest.fixture(scope="session")
def munge_socket():
    with munged() as socket:
        yield socket


@pytest.fixture
def hub(tmp_path_factory, munge_socket, state_dir):
    """A new, empty one, which this test's configuration names."""
    made = Hub(tmp_path_factory.mktemp("hub"), munge_socket)
    try:
        made.start()
        Path(os.environ["JOBACCT_CONFIG"]).write_text(made.config)
        yield made
        assert "Traceback" not in made.log()
    finally:
        made.kill()


@pytest.fixture
def store(tmp_path):
    """The hub's database, in this process."""
    from jobacct.collector.hub.store import HubStore

    with contextlib.closing(HubStore(str(tmp_path / "hub"))) as made:
        yield made


def keep(store, *records, keeper=None):
    from jobacct.collector.hub.keeping import Arrival, Keeper

    with store.writing() as sql:
        (keeper or Keeper()).keep(sql, [Arrival.of(_parcel(one)) for one in records])


def catch_up(store, keeper=None, busy=False):
    """Sum the jobs that are due."""
    from jobacct.collector.hub.keeping import Keeper

    def is_done():
        with store.writing() as sql:
            return not stale.catch_up(sql, busy)

    with contextlib.closing((keeper or Keeper()).stale) as stale:
        wait_until(is_done, "the sums")


def table(store, query):
    with store.reading() as sql:
        return sql.execute(query).fetchall()
