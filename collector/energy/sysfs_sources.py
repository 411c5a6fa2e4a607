"""The counters that the kernel shows as files, and that cannot hang."""

import os
from typing import ClassVar

from jobacct.collector.config import Settings
from jobacct.collector.energy.scope import NODE
from jobacct.collector.energy.source import (
    BadReadingError,
    Counter,
    DeniedError,
    NoSensorError,
    Sample,
    Source,
    read_label,
    read_number,
)
from jobacct.collector.host.folders import names_in, sysfs


def _require_counter(path: str) -> None:
    try:
        read_number(path)
    except BadReadingError as error:
        if isinstance(error.__cause__, PermissionError):
            raise DeniedError(str(error), "run jobacct as root") from error
        if error.__cause__:
            raise NoSensorError(str(error), "look for the driver's complaint in dmesg") from error


class Rapl(Source):
    """A package holds its cores but not its DRAM; psys overlaps both; the MMIO driver shows a package again."""

    _SCOPES: ClassVar = {"package": "cpu", "package+dram": "cpu+dram", "psys": "platform"}

    def __init__(self, settings: Settings) -> None:
        root = sysfs("class/powercap")
        zones = self._zones(root, "intel-rapl")
        if not any(name.startswith("package") for name in zones.values()):
            zones |= self._zones(root, "intel-rapl-mmio")
        packages = [folder for folder, name in zones.items() if name.startswith("package")]
        psys = [folder for folder, name in zones.items() if name.startswith("psys")]
        if packages and settings.rapl_zones == "packages":
            dram = [folder for folder, name in zones.items() if name == "dram"]
            folders, self._detail = packages + dram, "package+dram" if dram else "package"
        elif psys:
            folders, self._detail = psys[:1], "psys"  # every package shows the same platform counter
        elif packages:
            raise NoSensorError(f"there is no psys zone in {root}", 'set rapl_zones = "packages"')
        else:
            raise NoSensorError(
                f"there is no RAPL zone in {root}", "on an Intel or AMD host, not a VM, run 'modprobe intel_rapl_msr'"
            )
        self._ranges = {folder: self._range(folder) for folder in folders}
        for folder in folders:
            _require_counter(f"{folder}/energy_uj")

    @staticmethod
    def _zones(root: str, driver: str) -> dict[str, str]:
        """Names by folder. A subzone is listed both in the class and in its parent, and names repeat."""
        folders: dict[str, str] = {}
        parents = [root, f"{root}/{driver}"]
        for parent in parents:
            for entry in sorted(names_in(parent)):
                if entry.startswith(f"{driver}:") and entry not in folders:
                    folders[entry] = f"{parent}/{entry}"
                    parents.append(folders[entry])
        return {folder: read_label(f"{folder}/name") for _, folder in sorted(folders.items())}

    @staticmethod
    def _range(folder: str) -> int | None:
        try:
            return read_number(f"{folder}/max_energy_range_uj") or None
        except BadReadingError:
            return None

    def read(self) -> Sample:
        counters = {
            os.path.basename(folder): Counter(read_number(f"{folder}/energy_uj"), wraps_at)
            for folder, wraps_at in self._ranges.items()
        }
        return Sample(counters=counters, detail=self._detail, scope=self._SCOPES[self._detail])


class PmCounters(Source):
    """HPE Cray's node counter, in whole joules."""

    def __init__(self, settings: Settings) -> None:
        self._path = sysfs("cray/pm_counters/energy")
        if not os.path.exists(self._path):
            raise NoSensorError(f"there is no {self._path}", "only HPE Cray nodes have it; use another source")
        _require_counter(self._path)

    def read(self) -> Sample:
        return Sample(counters={"node": Counter(read_number(self._path) * 1_000_000)}, scope=NODE)
