"""The gather and energy plugins on the host, under Slurm's own library: stepd.c stands in for slurmstepd.

The stock cgroup plugin would write in this machine's cgroups, so the one that ours wraps here is jobacct_gather/linux.
"""

import contextlib
import os
import re
import select
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from jobacct.collector.service.plugins.build import ENERGY, GATHER, build
from jobacct.collector.slurm import AcctRecord, unpack_frame
from tests.support.service import MockStep
from tests.support.slurm_cluster import Cluster
from tests.support.steps import PATIENCE_S

SANITIZERS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"
_STOCK = Cluster.plugin_dir / "jobacct_gather_linux.so"


def build_all(folder, flags="", include=None):
    """The plugins and the program."""
    with mock.patch.dict(os.environ, CC=f"gcc -Werror {flags}"):
        for name in GATHER, ENERGY:
            (folder / name).write_bytes(build(name, include))
    (folder / "jobacct_gather_cgroup.so").symlink_to(_STOCK)
    (folder / "acct_gather_energy_another.so").symlink_to(ENERGY)  # the stock ones work only in Slurm's daemons
    library, source = Cluster.plugin_dir / "libslurmfull.so", Path(__file__).with_suffix(".c")
    linking = ["-rdynamic", "-pthread", library, f"-Wl,-rpath,{library.parent}", "-ldl"]
    subprocess.run(["gcc", "-O1", *flags.split(), source, *linking, "-o", folder / "stepd"], check=True)
    return folder


def headers_of_another_micro_release(folder):
    header = Path(shutil.copytree("/usr/include/slurm", folder / "include/slurm"), "slurm_version.h")
    header.write_text(re.sub(r"(define SLURM_VERSION_NUMBER)\s+(\w+)", r"\1 (\2 + 1)", header.read_text()))
    return folder / "include"


class Poll(NamedTuple):
    cpu_s: float
    scans: int  # of /proc, so far
    waited_ms: int  # in vain, by the launching thread, so far
    record: AcctRecord


class Stepd:
    def __init__(self, built, top, sockets, command, tasks=1, job=1, step="0", params="", env=(), **settings):
        self.step = MockStep(top, job, step)
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost",
            "PluginDir": f"{built}:{Cluster.plugin_dir}",
            "JobAcctGatherType": "jobacct_gather/jobacct",
            "JobAcctGatherParams": f"jobacct_dir={sockets},{params}",
        } | settings
        (conf := built / f"slurm-{os.urandom(4).hex()}.conf").write_text(
            "".join(f"{key}={value}\n" for key, value in settings.items())
        )
        self.process = subprocess.Popen(
            [built / "stepd", _STOCK, self.step.user.parent, str(tasks), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={"SLURM_CONF": str(conf), "ASAN_OPTIONS": "detect_leaks=0", "PATH": os.defpath, **dict(env)},
        )
        self._heard = b""

    def hear(self):
        while b"\n" not in self._heard:
            assert select.select([self.process.stdout], [], [], 4 * PATIENCE_S)[0], "stepd is silent"
            more = self.process.stdout.read(1 << 16)
            assert more, f"stepd ended with status {self.process.wait()}"
            self._heard += more
        line, _, self._heard = self._heard.partition(b"\n")
        return line.decode()

    def _result(self):
        while not (line := self.hear()).startswith("= "):
            pass
        _, cpu_s, scans, waited_ms, frame = line.split()
        return Poll(float(cpu_s), int(scans), int(waited_ms), unpack_frame(bytes.fromhex(frame)))

    def sstat(self):
        self.process.stdin.write(b"s\n")
        return self._result()

    def tick(self):
        """Its record is empty."""
        self.process.stdin.write(b"t\n")
        return self._result()

    def finish(self):
        self.process.stdin.close()
        result = self._result()
        assert self.process.wait(PATIENCE_S) == 0
        self.process.stdout.close()
        self.step.remove()
        return result


def fields_of(packet):
    return [tuple(field.split("=", 1)) for field in os.fsdecode(packet).split("\0")[:-1]]


def packet_of(fields):
    return os.fsencode("".join(f"{key}={value}\0" for key, value in fields))


def sound_reply(request, figures):
    """With the same figures for the step and for each task."""
    tasks = [field for key, pid in request if key == "pid" for field in [("task", pid), *figures.items()]]
    named = [field for field in request if field[0] == "cgroup_id"]
    return [("version", 1), ("status", "ok"), *named, *figures.items(), *tasks, ("end", "")]


@contextlib.contextmanager
def mock_service(folder, reply):
    """`reply` gets a request's fields, and returns the packet, or None to hang. Yields the requests so far."""
    requests, hung = [], []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()

        def serve():
            with contextlib.suppress(OSError):
                while connection := listener.accept()[0]:
                    requests.append(fields_of(connection.recv(1 << 18)))
                    if (packet := reply(requests[-1])) is None:
                        hung.append(connection)
                        continue
                    with connection, contextlib.suppress(OSError):
                        connection.send(packet)

        (thread := threading.Thread(target=serve)).start()
        try:
            yield requests
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            (folder / "socket").unlink()
            for connection in hung:
                connection.close()


def mutated(fields, random):
    """A reply that is wrong in a few ways, or now and then right."""
    fields = list(fields)
    numbers = [0, 1, -1, "", 2**31, 2**32 - 2, 2**63, 2**64 - 1, 2**64 - 2, 10**18 - 1, "9" * 5000, "1e9", " 7", "%n%s"]
    for _ in range(random.randrange(3)):
        at = random.randrange(len(fields))
        match random.randrange(4):
            case 0 | 1:
                fields[at] = fields[at][0], random.choice(numbers)
            case 2:
                fields[at:at] = [random.choice(fields)] * random.choice([1, 2, 300])
            case 3:
                del fields[at]
    packet = bytearray(packet_of(fields))
    match random.randrange(8):
        case 0:
            del packet[random.randrange(len(packet)) :]
        case 1:
            packet[random.randrange(len(packet))] = random.randrange(256)
        case 2:
            packet = bytearray(random.randbytes(random.choice([1, 30, 5000, 150_000])))
    return bytes(packet[:150_000])
