"""AMD's GPUs, through the files of KFD, their compute driver, and of amdgpu."""

import os

from jobacct.collector.core.record import Gpu
from jobacct.collector.gpu.driver import Card, Client, Deadline, Device, DriverError
from jobacct.collector.host.folders import names_in, sysfs

_DRM_MAJOR = 226


class Amd:
    def __init__(self, deadline: Deadline) -> None:
        self._deadline, self._kfd = deadline, sysfs("class/kfd/kfd")
        self._gpus: dict[int, Gpu] = {}  # by KFD's id
        nodes = (f"{self._kfd}/topology/nodes/{name}" for name in names_in(f"{self._kfd}/topology/nodes"))
        # A CPU's id is 0, and the node of a GPU that a device cgroup denies us cannot be read.
        found = [(self._properties(node), gpu_id) for node in nodes if (gpu_id := self._number(f"{node}/gpu_id"))]
        found.sort(key=lambda one: [one[0].get(key, 0) for key in ("domain", "location_id", "drm_render_minor")])
        serials = [properties.get("unique_id") for properties, _ in found]
        for index, ((properties, gpu_id), serial) in enumerate(zip(found, serials, strict=True)):
            # The partitions of one GPU share its serial number, and older GPUs have none.
            uuid = f"GPU-{serial:016x}" if serial and serials.count(serial) == 1 else f"GPU-kfd-{gpu_id}"
            gpu = self._gpus[gpu_id] = Gpu(uuid, index=index, minor=properties.get("drm_render_minor"))
            gpu.name = self._text(f"{_folder(gpu)}/product_name") or None
            gpu.memory_total_bytes = self._number(f"{_folder(gpu)}/mem_info_vram_total")

    def close(self) -> None:
        """Nothing is held open."""

    def _text(self, path: str) -> str:
        try:
            with self._deadline(), open(path, errors="replace") as file:
                return file.read(8192).strip()
        except OSError:
            return ""

    def _number(self, path: str) -> int | None:
        return _whole(self._text(path))

    def _properties(self, node: str) -> dict[str, int]:
        lines = (line.partition(" ") for line in self._text(f"{node}/properties").splitlines())
        return {key: number for key, _, text in lines if (number := _whole(text)) is not None}

    def read(self) -> list[Card]:
        if not os.path.exists(self._kfd):
            raise DriverError("AMD's compute driver is not loaded")
        pids = [int(name) for name in names_in(f"{self._kfd}/proc") if name.isdecimal()]
        return [self._card(gpu_id, gpu, pids) for gpu_id, gpu in self._gpus.items()]

    def _card(self, gpu_id: int, gpu: Gpu, pids: list[int]) -> Card:
        folder, device = _folder(gpu), Device(gpu)
        card = Card(gpu.uuid, _DRM_MAJOR, [device])
        if not os.path.exists(folder):
            device.problem = "the GPU is lost"
            return card
        if (percent := self._number(f"{folder}/gpu_busy_percent")) is not None and percent <= 100:
            device.pooled_busy = percent / 100
        device.clients = self._clients(gpu_id, pids, device.pooled_busy)
        for name in names_in(f"{folder}/hwmon")[:1]:
            chip = f"{folder}/hwmon/{name}"
            microwatts = self._number(f"{chip}/power1_average") or self._number(f"{chip}/power1_input")
            millidegrees = self._number(f"{chip}/temp1_input") or self._number(f"{chip}/temp2_input")
            card.watts = microwatts / 1e6 if microwatts else None
            card.celsius = millidegrees / 1000 if millidegrees else None
        return card

    def _clients(self, gpu_id: int, pids: list[int], busy: float | None) -> dict[int, Client]:
        """Occupancy is no percentage, so it only shares out the device's. A process has files for unused GPUs too."""
        found = {}
        for pid in pids:
            held = self._number(f"{self._kfd}/proc/{pid}/vram_{gpu_id}")
            occupancy = self._number(f"{self._kfd}/proc/{pid}/stats_{gpu_id}/cu_occupancy") or 0
            if held or occupancy:
                found[pid] = held, occupancy
        total = sum(occupancy for _, occupancy in found.values())
        return {
            pid: Client(held, busy * occupancy / total if total and busy is not None else None)
            for pid, (held, occupancy) in found.items()
        }


def _folder(gpu: Gpu) -> str:
    return sysfs(f"class/drm/renderD{gpu.minor}/device")


def _whole(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= 20 and int(text) < 2**64 else None
