"""NVIDIA's GPUs, through NVML. Only the reader process imports this."""

import contextlib
import ctypes
import os
import time
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import pynvml

from jobacct.collector.core.record import Gpu
from jobacct.collector.gpu.detect import callers_variables, named_library
from jobacct.collector.gpu.driver import Card, Client, Deadline, Device, DriverError
from jobacct.collector.host import procfs

_MAJOR = 195
_NO_PERMISSION, _NOT_FOUND, _TOO_SMALL, _NO_FUNCTION, _BLOCKED = 4, 6, 7, 13, 17
_CAUSES = {
    3: "the driver does not support it",
    _NO_PERMISSION: "permission was denied",
    9: "NVIDIA's driver is not loaded",
    12: "libnvidia-ml.so.1 was not found",
    _NO_FUNCTION: "NVML lacks a function",
    15: "the GPU is lost",
    16: "the GPU needs a reset",
    18: "NVML and the driver are of different versions",
}
_FATAL = (9, 15, 16, 18)
_SAMPLE_S = 1.0  # the longest that the driver takes over one sample of utilisation
_GPM_S = 0.11  # two of GPM's samples must be further apart than 100 ms
_MPS_SERVER = "nvidia-cuda-mps"  # as far as the kernel keeps its name


class NvmlError(DriverError):
    def __init__(self, code: int) -> None:
        super().__init__(_CAUSES.get(code, f"NVML gave error {code}"))
        self.code = code


class Nvidia:
    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._cards: dict[int, Card] = {}  # by index, as last read
        self._described: dict[str, tuple[Gpu, int]] = {}  # these three are by uuid
        self._sampled: dict[str, tuple[int, float, dict[int, float]]] = {}  # the newest stamp, its arrival, its rates
        self._gpm: dict[str, tuple[float, Any, Any, float | None]] = {}  # when, that sample, a spare, the result
        with deadline(), contextlib.suppress(OSError):  # failing that, the binding looks for the system's
            if path := named_library():  # the caller's library gets the caller's variables
                os.environ.update({k: v for k, v in callers_variables().items() if k and k not in os.environ})
                pynvml.nvmlLib = ctypes.CDLL(path)
        self._call("Init")

    def close(self) -> None:
        with contextlib.suppress(NvmlError):
            self._call("Shutdown")

    def _call(self, name: str, *arguments: object) -> Any:
        if not (function := getattr(pynvml, f"nvml{name}", None)):
            raise NvmlError(_NO_FUNCTION)
        try:
            with self._deadline():
                return function(*arguments)
        except pynvml.NVMLError as error:
            raise NvmlError(error.value) from None

    def _optional(self, name: str, *arguments: object) -> Any:
        try:
            return self._call(name, *arguments)
        except NvmlError as error:
            if error.code in _FATAL:
                raise
        except (TypeError, UnicodeError):  # the binding's, for a peak that is unavailable and a name that is not text
            pass
        return None

    def read(self) -> list[Card]:
        cards = {}
        for index in range(self._call("DeviceGetCount")):
            try:
                cards[index] = self._card(index, self._call("DeviceGetHandleByIndex", index))
            except NvmlError as error:
                if error.code not in (_NO_PERMISSION, _BLOCKED):  # those are other jobs'
                    cards[index] = self._unread(index, str(error))
        self._cards = cards
        return list(cards.values())

    def _unread(self, index: int, problem: str) -> Card:
        uuid = f"GPU-unknown-{index}"
        last = self._cards.get(index) or Card(uuid, _MAJOR, [Device(Gpu(uuid, index=index))])
        return Card(last.uuid, _MAJOR, [Device(device.gpu, problem=problem) for device in last.devices])

    def _card(self, index: int, handle: object) -> Card:
        whole = self._describe(handle, index)
        is_split = (self._optional("DeviceGetMigMode", handle) or [0])[0]
        devices = self._instances(handle, index, whole.gpu) if is_split else [self._fill_whole(whole, handle)]
        millijoules = _known(self._optional("DeviceGetTotalEnergyConsumption", handle))
        milliwatts = _known(self._optional("DeviceGetPowerUsage", handle))
        celsius = _known(self._optional("DeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU))
        joules, watts = (value / 1000 if value else None for value in (millijoules, milliwatts))
        return Card(whole.gpu.uuid, _MAJOR, devices, joules, watts, celsius)

    def _describe(self, handle: object, index: int, parent: Gpu | None = None) -> Device:
        if (uuid := self._call("DeviceGetUUID", handle)) not in self._described:
            memory, size = self._optional("DeviceGetMemoryInfo", handle), 1
            gpu = Gpu(uuid, self._optional("DeviceGetName", handle), memory_total_bytes=_known(memory and memory.total))
            gpu.minor = parent.minor if parent else self._optional("DeviceGetMinorNumber", handle)
            if parent:
                gpu.instance = self._optional("DeviceGetGpuInstanceId", handle)
                size = getattr(self._optional("DeviceGetAttributes", handle), "multiprocessorCount", 0) or 1
            self._described[uuid] = gpu, size
        gpu, size = self._described[uuid]
        return Device(replace(gpu, index=index), size=size)

    def _listed(self, kind: str, handle: object) -> dict[int, int | None]:
        """Bytes by pid. Only the list of compute processes is indispensable."""
        for version in ("_v3", "_v3", "_v2"):  # a list can outgrow its buffer, and drivers before 510 have no _v3
            try:
                found = self._call(f"DeviceGet{kind}RunningProcesses{version}", handle)
                return {process.pid: process.usedGpuMemory for process in found}
            except NvmlError as error:
                failure = error
                if error.code not in (_TOO_SMALL, _NO_FUNCTION):
                    break
        if kind == "Compute" or failure.code in _FATAL:
            raise failure
        return {}

    def _held(self, device: Device, handle: object) -> tuple[dict[int, int | None], set[int]]:
        """Bytes by pid, and those of the pids that are MPS's clients. A process can be in several lists."""
        try:
            compute, graphics, mps = (self._listed(kind, handle) for kind in ("Compute", "Graphics", "MPSCompute"))
        except NvmlError as error:
            device.problem = f"its processes cannot be listed: {error}" if error.code not in _FATAL else str(error)
            return {}, set()
        return graphics | compute | mps, set(mps)

    def _fill_whole(self, device: Device, handle: object) -> Device:
        held, mps = self._held(device, handle)
        whole = self._optional("DeviceGetUtilizationRates", handle)
        device.pooled_busy = whole.gpu / 100 if whole and whole.gpu <= 100 else None
        rates = self._rates(device.gpu.uuid, handle, bool(device.pooled_busy))
        pooled = set(held) if rates is None else set() if any(map(rates.get, mps)) else mps
        if rates is not None and pooled:  # the driver charges the clients' work to their server
            servers = [pid for pid in rates if (found := procfs.status(pid)) and found.comm == _MPS_SERVER]
            device.pooled_busy = sum(rates[pid] for pid in servers)
            rates = {pid: rate for pid, rate in rates.items() if pid not in servers}
        device.clients = {pid: Client(0, rate, has_left=True) for pid, rate in (rates or {}).items() if rate}
        for pid, held_bytes in held.items():
            stats = self._optional("DeviceGetAccountingStats", handle, pid)
            peak_bytes = stats.maxMemoryUsage or 0 if stats and stats.isRunning else 0
            device.clients[pid] = Client(held_bytes, None if pid in pooled else (rates or {}).get(pid, 0), peak_bytes)
        return device

    def _rates(self, uuid: str, handle: object, is_busy: bool) -> dict[int, float] | None:
        """The part of the time in which each process had a kernel running. Idle ones are absent."""
        stamp, came_s, rates = self._sampled.get(uuid, (0, 0.0, {}))
        try:
            samples = self._call("DeviceGetProcessUtilization", handle, stamp)
        except NvmlError as error:
            if error.code in _FATAL:
                raise
            if error.code not in (0, _NOT_FOUND, _TOO_SMALL):  # the binding raises 0 if its sizing call succeeds
                return None
            samples = []
        if not (samples := [sample for sample in samples if sample.pid and sample.smUtil <= 100]):
            return rates if is_busy and time.monotonic() - came_s < _SAMPLE_S else {}  # the next is not ready
        rates, rounds = defaultdict(float), max(Counter(sample.pid for sample in samples).values())
        for sample in samples:
            rates[sample.pid] += sample.smUtil / 100 / rounds
        self._sampled[uuid] = max(sample.timeStamp for sample in samples), time.monotonic(), rates
        return rates

    def _instances(self, parent: object, index: int, whole: Gpu) -> list[Device]:
        devices = []
        for number in range(self._call("DeviceGetMaxMigDeviceCount", parent)):
            if handle := self._optional("DeviceGetMigDeviceHandleByIndex", parent, number):
                devices.append(device := self._describe(handle, index, whole))
                device.clients = {pid: Client(held, None) for pid, held in self._held(device, handle)[0].items()}
        sharers = Counter(device.gpu.instance for device in devices)
        for device in devices:
            if device.gpu.instance is not None and sharers[device.gpu.instance] == 1:  # GPM sees no compute instance
                device.pooled_busy = self._gpm_busy(parent, device.gpu)
        return devices

    def _gpm_busy(self, parent: object, gpu: Gpu) -> float | None:
        """Hopper and later."""
        if gpu.uuid not in self._gpm:
            self._gpm[gpu.uuid] = 0, self._optional("GpmSampleAlloc"), self._optional("GpmSampleAlloc"), None
        taken_s, last, new, busy = self._gpm[gpu.uuid]
        if time.monotonic() - taken_s < _GPM_S:
            return busy
        if not (last and new and self._optional("GpmMigSampleGet", parent, gpu.instance, new)):
            return None
        query = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, 1, last, new)
        (metric := query.metrics[0]).metricId = pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL
        is_good = taken_s and self._optional("GpmMetricsGet", query) and not metric.nvmlReturn
        busy = metric.value / 100 if is_good and 0 <= metric.value <= 100 else None
        self._gpm[gpu.uuid] = time.monotonic(), new, last, busy
        return busy


def _known(value: int | None) -> int | None:
    return None if value in (2**32 - 1, 2**64 - 1) else value
