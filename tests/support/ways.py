"""The three ways in which `run` measures: as root, as a user alone, and as a user whom the node service serves."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from jobacct.collector.core.packets import END, pack_fields, unpack_fields
from tests.support.service import Daemon, own_slice
from tests.support.steps import JOBACCT, PATIENCE_S, started
from tests.support.unprivileged import AS_NOBODY, NOBODY, for_nobody, jobacct_for_nobody
from tests.support.workloads import PROBE, WORKLOAD


class Way:
    def __init__(self, name, folder):
        """`folder` is the state folder, and where commands run. Any user can write it."""
        self.name, self.folder, self.daemon = name, folder, None
        self.jobacct = JOBACCT[0] if name == "root" else jobacct_for_nobody()
        self.workload, self.probe = for_nobody(WORKLOAD), for_nobody(PROBE)
        self.variables = {"PATH": "/usr/bin:/bin", "JOBACCT_STATE_DIR": str(folder), "JOBACCT_CONFIG": "/dev/null"}
        self.popen = {"cwd": folder, "env": self.variables} | ({} if name == "root" else AS_NOBODY)

    def become(self):
        if self.name != "root":
            os.setgroups([])
            os.setgid(NOBODY.pw_gid)
            os.setuid(NOBODY.pw_uid)

    def call(self, *words, **popen):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 280}
        return subprocess.run([self.jobacct, *map(str, words)], **options | self.popen | popen)

    def new_file(self):
        return self.folder / os.urandom(6).hex()

    def run(self, options, command, **popen):
        """The finished process, and its record."""
        done = self.call("run", "--json", path := self.new_file(), *options, "--", *command, **popen)
        assert path.exists(), done.stderr
        return done, json.loads(path.read_text())

    @contextlib.contextmanager
    def started(self, options, command, ready=1, **popen):
        """The process, in a group of its own. Its `record()` can be read once it has ended."""
        words = [self.jobacct, "run", "-q", "--json", path := self.new_file(), *options, "--", *command]
        with started(words, ready, **{"process_group": 0, "bufsize": 0} | self.popen | popen) as process:
            process.record = lambda: json.loads(path.read_text())
            yield process


@contextlib.contextmanager
def way_named(name, *daemon_options):
    with contextlib.ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="ja", dir="/tmp")))
        folder.chmod(0o1777)
        way = Way(name, folder)
        if name == "served":
            way.daemon = Daemon(folder, "--slice", held.enter_context(own_slice()), "--sacct-period=0", *daemon_options)
            held.callback(lambda: way.daemon.process.poll() is None and way.daemon.stop())
            way.daemon.start()
        yield way
        if way.daemon and way.daemon.process.poll() is None:
            assert way.daemon.metric("jobacct_service_faults_total") == 0, way.daemon.log()


@pytest.fixture(scope="module", params=["root", pytest.param("user", marks=pytest.mark.full), "served"])
def way(request):
    with way_named(request.param) as found:
        yield found


class Client:
    """Speaks the launchers' protocol. The service knows a peer by the effective uid with which it connected."""

    def __init__(self, folder, uid=NOBODY.pw_uid):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE_S)
        os.seteuid(uid)
        try:
            self.socket.connect(f"{folder}/run/socket")
        finally:
            os.seteuid(0)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.socket.close()

    def send(self, packet, fds=()):
        data = b""
        with contextlib.suppress(BrokenPipeError):
            socket.send_fds(self.socket, [packet], fds)
        while not data.endswith(END):
            with contextlib.suppress(ConnectionResetError):
                piece = self.socket.recv(1 << 18)
                assert piece, "the service hung up"
                data += piece
        return dict(reversed(unpack_fields(data)))

    def ask(self, event, *pairs, fds=(), **fields):
        return self.send(pack_fields([("event", event), *pairs, *fields.items()]), fds)

    def add(self, pid, task=0):
        try:
            return self.ask("add", task=task, fds=[pidfd := os.pidfd_open(pid)])
        finally:
            os.close(pidfd)
