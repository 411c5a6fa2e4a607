"""A real Trino on loopback: a coordinator that runs no tasks, and a worker. The catalog `hive` reads local files."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
import trino

from tests.support.downloads import downloaded
from tests.support.steps import wait_until

_PACKAGE = "trino-server=434"
_MANUAL = Path(__file__).parents[2] / "docs/export.md"
_JAVA_OPTIONS = (
    *("-Xmx1G", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:+ExitOnOutOfMemoryError", "-XX:-UsePerfData"),
    *("-Djdk.attach.allowAttachSelf=true", "-Dfile.encoding=UTF-8", "-Djava.net.preferIPv4Stack=true"),
    "-Duser.timezone=UTC",
)


def _install(folder):
    if not shutil.which("micromamba"):
        pytest.fail(f"install micromamba, which fetches {_PACKAGE} from conda-forge", pytrace=False)
    create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge"]
    subprocess.run([*create, "-p", folder / "env", _PACKAGE], check=True, stdin=subprocess.DEVNULL)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Trino:
    def __init__(self, folder):
        self._folder, self._env = folder, downloaded(_PACKAGE.replace("=", "-"), _install) / "env"
        self._ports = dict(zip(("coordinator", "worker"), _free_ports(2), strict=True))
        self.processes = {}
        self.port = self._ports["coordinator"]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self.__exit__)
            self._write_shared_files()
            for name in self._ports:
                self.processes[name] = self._start(name)
            wait_until(self._has_started, "Trino to start", 400, 0.5)
            nodes = "SELECT count(*) FROM system.runtime.nodes WHERE state = 'active'"
            wait_until(lambda: self.query(nodes) == [[2]], "the worker to join", 120, 0.5)
            stack.pop_all()
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def _write_shared_files(self):
        """The catalog is the manual's. Loading the other forty connectors would only take time."""
        for name in "catalog", "plugin", "metastore":
            (self._folder / name).mkdir()
        (self._folder / "plugin/hive").symlink_to(self._env / "opt/trino-server/plugin/hive")
        catalog = re.search(r"connector\.name=hive\n( +.+\n)+", _MANUAL.read_text())[0]
        (self._folder / "catalog/hive.properties").write_text(catalog.replace("/var/lib/trino", str(self._folder)))

    def _start(self, name):
        (home := self._folder / name).mkdir()
        settings = {
            "node.id": name,
            "node.environment": "test",
            "node.bind-ip": "127.0.0.1",
            "node.internal-address": "127.0.0.1",
            "coordinator": str(name == "coordinator").lower(),
            "http-server.http.port": self._ports[name],
            "http-server.log.enabled": "false",
            "discovery.uri": f"http://127.0.0.1:{self.port}",
            "plugin.dir": self._folder / "plugin",
            "catalog.config-dir": self._folder / "catalog",
        }
        if name == "coordinator":
            settings |= {"node-scheduler.include-coordinator": "false", "query.max-history": 1000}
        (home / "config").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        java = [self._env / "lib/jvm/bin/java", *_JAVA_OPTIONS, f"-Djava.io.tmpdir={home}", "-Dconfig=config"]
        server = ["-cp", self._env / "opt/trino-server/lib/*", "io.trino.server.TrinoServer"]
        with open(home / "log", "wb") as log:
            command = ["setpriv", "--pdeathsig=KILL", *java, *server]
            return subprocess.Popen(command, cwd=home, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _has_started(self):
        for name, process in self.processes.items():
            assert process.poll() is None, (self._folder / name / "log").read_text()[-4000:]
            try:
                with urllib.request.urlopen(f"http://127.0.0.1:{self._ports[name]}/v1/info", timeout=10) as answer:
                    if json.load(answer)["starting"]:
                        return False
            except OSError:
                return False
        return True

    def query(self, statement):
        with trino.dbapi.connect("127.0.0.1", self.port, user="test", catalog="hive") as connection:
            return connection.cursor().execute(statement).fetchall()

    def load(self, path):
        for statement in path.read_text().split(";\n")[:-1]:
            self.query(statement)
