"""Stand-ins for power sensors: a powercap tree, OpenIPMI's simulator, a BMC with DCMI, and a site's source."""

import itertools
import os
import re
import socket
import struct
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from jobacct.collector.core.meter import Subject
from tests.support.steps import wait_until

PASSWORD = "s3cret-Pw"


def put(path, value):
    """Readers of sysfs never see half a value."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    draft.write_text(f"{value}\n")
    draft.replace(path)


def has_failed(problem):
    """Whether a failure has been recorded. A reading that is only late may yet come, and close the gap."""
    return "gave no answer" in (problem or "") or "sensor failed" in (problem or "")


def helpers(module="reader_main|jobacct-hwmon"):
    """This test's processes that run a module: by default, those that read a sensor."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            mine = re.search(module, " ".join(process.info["cmdline"] or ()))
            if mine and process.environ().get("JOBACCT_STATE_DIR") == os.environ["JOBACCT_STATE_DIR"]:
                found.append(process)
    return found


def acpi_meters(sysfs, watts_by_label):
    for index, (label, watts) in enumerate(watts_by_label.items()):
        for name, value in {"name": "power_meter", "power1_oem_info": label, "power1_average": watts * 10**6}.items():
            put(sysfs / f"class/hwmon/hwmon{index}/device/{name}", value)


class Powercap:
    """Two packages with cores and DRAM, psys, and the MMIO twin of package 0, linked as the kernel links them."""

    # The name of each zone, and its microjoules for each joule of packages and DRAM together.
    ZONES = (
        ("intel-rapl/intel-rapl:0", "package-0", 400_000),
        ("intel-rapl/intel-rapl:0/intel-rapl:0:0", "core", 300_000),
        ("intel-rapl/intel-rapl:0/intel-rapl:0:1", "dram", 150_000),
        ("intel-rapl/intel-rapl:1", "package-1", 350_000),
        ("intel-rapl/intel-rapl:1/intel-rapl:1:0", "core", 250_000),
        ("intel-rapl/intel-rapl:1/intel-rapl:1:1", "dram", 100_000),
        ("intel-rapl/intel-rapl:2", "psys", 1_250_000),
        ("intel-rapl-mmio/intel-rapl-mmio:0", "package-0", 400_000),
        ("intel-rapl-mmio/intel-rapl-mmio:0/intel-rapl-mmio:0:0", "dram", 150_000),
    )

    def __init__(self, sysfs, range_joules=262_143, range_files=True):
        self._root, self._range = sysfs / "devices/virtual/powercap", range_joules * 1_000_000
        self.joules = 0
        (sysfs / "class/powercap").mkdir(parents=True)
        for folder, name, _ in self.ZONES:
            put(self._root / folder / "name", name)
            if range_files:
                put(self._root / folder / "max_energy_range_uj", self._range)
        for folder in ("intel-rapl", "intel-rapl-mmio", *(zone[0] for zone in self.ZONES)):
            (sysfs / "class/powercap" / Path(folder).name).symlink_to(self._root / folder)
        self.use(0)

    def use(self, joules):
        self.joules += joules
        for folder, _, rate in self.ZONES:
            put(self._root / folder / "energy_uj", (7_000_000 + round(self.joules * rate)) % self._range)

    @contextmanager
    def drawing(self, watts, every_s=0.02):
        done, start, base = threading.Event(), time.monotonic(), self.joules

        def draw():
            while not done.wait(every_s):
                self.use(base + watts * (time.monotonic() - start) - self.joules)

        thread = threading.Thread(target=draw)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _free_port(kind):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _sensor_record(number, name, unit):
    """A full sensor record (IPMI 2.0, table 43-1) whose value is twice the raw byte."""
    body = bytearray(42)
    body[0:9] = 0x20, 0, number, 7, 1, 0x67, 0x40, 0x0B, 1
    body[16], body[19], body[29] = unit, 2, 0xFF
    body += bytes([0xC0 | len(name)]) + name.encode()
    return " ".join(f"{byte:#04x}" for byte in bytes([0, 0, 0x51, 1, len(body)]) + body)


class SimulatedBmc:
    """ipmi_sim on loopback. Its records are a temperature, one supply at 50 W, and "Sys Power", which the test sets.

    `sensors` gives others instead: the watts of each name, or None for one that has no reading.
    """

    def __init__(self, folder, watts=300, sensors=None):
        self._folder, self.port, self.guest_port = folder, _free_port(socket.SOCK_DGRAM), _free_port(socket.SOCK_STREAM)
        lan = ["startlan 1", f"addr 127.0.0.1 {self.port}", "priv_limit admin", f"guid {'a1' * 16}"]
        lan += [f"allowed_auths_{level} md5" for level in ("callback", "user", "operator", "admin")]
        lan += ["endlan", f"serial 15 127.0.0.1 {self.guest_port} codec VM", "startnow false"]
        lan += [f'user 2 true "meter" "{PASSWORD}" user 10 md5']
        put(folder / "lan.conf", "\n".join(['name "bmc"', "set_working_mc 0x20", *lan]))
        commands = ["mc_setbmc 0x20", "mc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02"]
        sensors = {"Inlet": 50} | (sensors or {"PS1 Output": 50, "Sys Power": watts})
        for number, (name, value) in enumerate(sensors.items(), 1):
            put(folder / name, value or 0)
            scanning = "no-scanning" if value is None else "scanning"
            commands += [
                f'sensor_add 0x20 0 {number} 0x0b 0x01 poll 20 file "{folder / name}" div=2',
                f"sensor_set_event_support 0x20 0 {number} enable {scanning} per-state" + f" {'0' * 15}" * 4,
                f"main_sdr_add 0x20 {_sensor_record(number, name, 1 if name == 'Inlet' else 6)}",
            ]
        put(folder / "sim.emu", "\n".join([*commands, "mc_enable 0x20"]))
        self.settings = {"energy": "ipmi", "ipmi_host": "127.0.0.1", "ipmi_port": self.port}
        self.settings |= {"ipmi_user": "meter", "ipmi_password": PASSWORD}
        self.start()

    def set(self, watts):
        put(self._folder / "Sys Power", watts)

    def start(self):
        command = ["ipmi_sim", "-c", "lan.conf", "-f", "sim.emu", "-s", ".", "-n", "-p"]
        self.process = subprocess.Popen(command, cwd=self._folder, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        wait_until(lambda: len(psutil.Process(self.process.pid).net_connections()) >= 2)

    def stop(self):
        self.process.kill()
        self.process.communicate()


def climb(node, step, set_watts):
    """Start the step, raise the power from 300 W, and return its energy with the least and most joules that are right.

    The power moves on only once the node's meter has seen it, and by 2% at most, so the bounds hold under any load.
    """
    before = time.monotonic()
    step.start(Subject("step"))
    times, levels = [time.monotonic()], range(300, 424, 6)
    for watts in levels:
        set_watts(watts)
        wait_until(lambda watts=watts: node.read().watts == watts)
        times.append(time.monotonic())
    energy = step.read()
    edges = 300 * (times[0] - before) + 420 * (time.monotonic() - times[-1])
    truth = sum(watts * (end - start) for watts, (start, end) in zip(levels, itertools.pairwise(times), strict=True))
    return energy, 0.98 * truth, 1.02 * truth + edges


class DcmiBmc:
    """IPMI 1.5 on loopback, without authentication. It answers DCMI with each of `script` in turn, for ever."""

    def __init__(self, script):
        self._script = itertools.cycle(script)
        self.answers, self.logins, self.logouts = [], 0, 0
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        port = self._socket.getsockname()[1]
        self.settings = {"energy": "ipmi", "ipmi_host": "127.0.0.1", "ipmi_port": port, "ipmi_interface": "lan"}
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._socket.sendto(b"", self._socket.getsockname())
        self._thread.join()
        self._socket.close()

    def _serve(self):
        while (received := self._socket.recvfrom(512))[0]:
            packet, client = received
            if packet[3] == 6:  # a presence ping
                self._socket.sendto(
                    packet[:4] + struct.pack("!IBBxBIIBB6x", 4542, 0x40, 0, 16, 4542, 0, 129, 0), client
                )
                continue
            responder, function, _, requester, sequence, command = packet[14:20]
            parts = (bytes([requester, function + 4]), bytes([responder, sequence, command]) + self._answer(command))
            message = b"".join(part + bytes([-sum(part) % 256]) for part in parts)
            self._socket.sendto(packet[:13] + bytes([len(message)]) + message, client)

    def _answer(self, command):
        self.logins += command == 0x3A
        self.logouts += command == 0x3C
        if command != 2:
            session = {0x38: b"\0\1\1\4" + bytes(5), 0x39: b"\0\1" + bytes(19), 0x3A: b"\0\0\1\0\0\0\1\0\0\0\2"}
            return (session | {0x3B: b"\0\2", 0x3C: b"\0"}).get(command, b"\xc1")
        self.answers.append(answer := next(self._script))
        if answer == "error":
            return b"\xd5"
        watts, state = (300, 0) if answer == "inactive" else (answer, 0x40)
        return struct.pack("<BB4HIIB", 0, 0xDC, watts, 1, 1, 1, 0, 1000, state)


_SITE_SOURCE = '''
import os, subprocess, time
from jobacct.collector.energy import Sample

class Pdu:
    """Gives the watts in a file. If the file says "hang" it never returns, and leaves a child with its pipes.

    A number after "hang" is what the file says from then on.
    """

    def __init__(self, settings):
        self.folder = os.path.dirname(__file__)
        print("chatter on standard output", flush=True)

    def read(self):
        value, *then = open(self.folder + "/watts").read().split()
        if then:
            with open(self.folder + "/watts", "w") as file:
                file.write(then[0])
        pids = [os.getpid()]
        if value == "hang":
            pids.append(subprocess.Popen(["sleep", "240"], close_fds=False).pid)
        with open(self.folder + "/queries", "a") as log:
            print(*pids, file=log)
        if value == "hang":
            time.sleep(240)
        return Sample(watts=float(value), detail="outlet 7")

    def close(self):
        pass
'''


class SiteSource:
    """The source "pdu", installed by entry point for this process and its children."""

    def __init__(self, folder, monkeypatch):
        self._folder = folder
        put(folder / "site_pdu.py", _SITE_SOURCE)
        put(folder / "site_pdu-1.dist-info/METADATA", "Name: site-pdu\nVersion: 1")
        put(folder / "site_pdu-1.dist-info/entry_points.txt", "[jobacct.energy_sources]\npdu = site_pdu:Pdu")
        (folder / "queries").touch()
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        self.set(250)

    def set(self, watts):
        put(self._folder / "watts", watts)

    def queries(self):
        """For each query, the pid that served it and those that it left."""
        return [[int(pid) for pid in line.split()] for line in (self._folder / "queries").read_text().splitlines()]
