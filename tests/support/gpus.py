"""GPUs whose truth is known: a stand-in for NVIDIA's library (nvml.c), and AMD's files in a fake sysfs.

    def test_it(nvidia):                              # the fixture, imported from here, sets the environment
        gpu = nvidia.add(watts=200)                   # its uuid is "GPU-0", and the next device's ends in 1
        run_cli(["--gpu-period=0.05"], nvidia.using(gpu, "sleep", 2, mib=100, percent=50))
        nvidia.use(gpu, pid, mib=100, percent=50)     # or for a process that runs already

A use lasts until its process ends. A process that does not inherit the environment needs `nvidia.variables`.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import pytest

from jobacct.collector.host import procfs

UNAVAILABLE = 2**64 - 1
NOT_SUPPORTED, NO_PERMISSION, NO_DRIVER, LOST = 3, 4, 9, 15
_SOURCE = Path(__file__).with_name("nvml.c")
_LISTS = {"compute": "c", "graphics": "g", "mps": "m"}
_USING = 'echo "$1 $$ $2" > "$0/.$$" && mv "$0/.$$" "$0/$1-$$" && shift 2 && exec "$@"'


def _built(without=()):
    checksum = zlib.crc32(_SOURCE.read_bytes() + " ".join(without).encode())
    library = Path(__file__).parents[2] / f"build/nvml/{checksum:08x}/libnvidia-ml.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft, flags = library.with_suffix(f".{os.getpid()}"), [f"-DWITHOUT_{name}" for name in without]
        subprocess.run(["gcc", "-Wall", "-shared", "-fPIC", *flags, _SOURCE, "-o", draft], check=True)
        draft.replace(library)
    return library


_LIBRARY = _built()  # on import, so on the host, where a guest's run is planned


def _put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f".{path.name}")).write_text(str(text))
    draft.chmod(0o644)
    draft.replace(path)


class StandIn:
    """Devices are numbered from 0 as they are added. Each has 16 GiB and is at 55 degrees. Minors count down from 7."""

    def __init__(self, folder):
        self.folder, self._devices = folder, []
        self.variables = {"LD_LIBRARY_PATH": str(folder), "STAND_IN_GPUS": str(folder)}
        (folder / "use").mkdir()
        (folder / "log").touch()
        for path, mode in (folder, 0o755), (folder / "use", 0o777), (folder / "log", 0o666):
            path.chmod(mode)
        shutil.copy(_LIBRARY, folder)
        self._write()

    def _write(self):
        _put(self.folder / "devices", "".join(" ".join(map(str, device)) + "\n" for device in self._devices))

    def add(self, watts=100):
        self._devices.append([-1, -1, 0, 7 - len(self._devices) % 8, 0, 0, 0])
        self.set_watts(number := len(self._devices) - 1, watts)
        return number

    def add_instance(self, gpu, instance, sms=14):
        """A MIG instance, whose uuid is "MIG-" and its number. Its busy time comes through GPM."""
        self._devices.append([gpu, instance, sms, 0, 0, 0, 0])
        self._write()
        return len(self._devices) - 1

    def set_watts(self, gpu, watts):
        """The energy counter goes on from where it was."""
        milliwatts, millijoules, since_us = self._devices[gpu][4:]
        now_us = time.monotonic_ns() // 1000
        self._devices[gpu][4:] = round(watts * 1000), millijoules + milliwatts * (now_us - since_us) // 10**6, now_us
        self._write()

    @staticmethod
    def _figures(mib=0, percent=0, kind="compute", peak_bytes=0):
        """`mib` of None is unavailable. `peak_bytes` is accounting mode's. `kind` may be "graphics" or "mps"."""
        return f"{_LISTS[kind]} {UNAVAILABLE if mib is None else mib << 20} {percent} {peak_bytes}"

    def use(self, device, pid, **figures):
        _put(self.folder / f"use/{device}-{pid}", f"{device} {pid} {self._figures(**figures)}")

    def release(self, device, pid):
        (self.folder / f"use/{device}-{pid}").unlink()

    def using(self, device, *command, **figures):
        """A command line that runs `command` as a process on this device."""
        return [
            "/bin/sh",
            "-c",
            _USING,
            f"{self.folder}/use",
            str(device),
            self._figures(**figures),
            *map(str, command),
        ]

    def fail(self, call, result, device=None):
        """`result` is NVML's code, "hang", or None to mend it. `call` is a C name or, with a device, "any"."""
        path = self.folder / "fault" / (call if device is None else f"{call}.{device}")
        path.unlink() if result is None else _put(path, result)

    def leave_out(self, *functions):
        """For readers that start from now on. nvml.c shows which can be left out."""
        (self.folder / _LIBRARY.name).unlink()
        shutil.copy(_built(functions), self.folder)

    def pids(self, event):
        """Of the processes that have come to an "init", a "shutdown" or a "hang", once for each time."""
        lines = (line.split() for line in (self.folder / "log").read_text().splitlines())
        return [int(pid) for name, pid in lines if name == event]

    def attached(self):
        return [pid for pid in dict.fromkeys(self.pids("init")) if procfs.is_alive(pid)]


@contextlib.contextmanager
def stand_in():
    """With its variables in this process's environment. Any user can reach it. A hung call returns at the end."""
    with tempfile.TemporaryDirectory(prefix="gpus", dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        gpus = StandIn(Path(folder))
        for name, value in gpus.variables.items():
            patch.setenv(name, value)
        yield gpus


@pytest.fixture
def nvidia():
    with stand_in() as gpus:
        yield gpus


class FakeAmd:
    """Give JOBACCT_SYSFS the same `root`. A use lasts until it is released."""

    def __init__(self, root):
        self._root, self._kfd, self._count = root, root / "class/kfd/kfd", 0
        _put(self._kfd / "topology/nodes/0/gpu_id", 0)  # a CPU

    def add(self, watts=100, bus=None):
        number, self._count = self._count, self._count + 1
        node, location = self._kfd / f"topology/nodes/{self._count}", (bus or self._count) << 8
        _put(node / "gpu_id", 5000 + number)
        _put(
            node / "properties", f"location_id {location}\ndrm_render_minor {128 + number}\nunique_id {0xA0 + number}\n"
        )
        self.put(number, product_name="Fake Instinct\n", mem_info_vram_total=16 << 30, gpu_busy_percent=0)
        self.put(number, **{"hwmon/hwmon3/power1_average": watts * 10**6, "hwmon/hwmon3/temp1_input": 55000})
        return number

    def put(self, gpu, **files):
        for name, text in files.items():
            _put(self._root / f"class/drm/renderD{128 + gpu}/device/{name}", text)

    def use(self, gpu, pid, mib=0, occupancy=None):
        if occupancy is not None:
            _put(self._kfd / f"proc/{pid}/stats_{5000 + gpu}/cu_occupancy", occupancy)
        _put(self._kfd / f"proc/{pid}/vram_{5000 + gpu}", mib << 20)

    def release(self, pid):
        shutil.rmtree(self._kfd / f"proc/{pid}")
