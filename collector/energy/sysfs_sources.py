"""The sensors that the kernel shows as files. Making a source finds its files and reads no slow sensor."""

import os
import re

from jobacct.collector.config import Settings
from jobacct.collector.energy.source import (
    BadReadingError,
    Counter,
    DeniedError,
    NoSensorError,
    Sample,
    Source,
    read_number,
    read_words,
)
from jobacct.collector.host.folders import names_in, sysfs


def _name(folder: str) -> str:
    try:
        return " ".join(read_words(f"{folder}/name"))
    except OSError:
        return ""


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
        return {folder: _name(folder) for _, folder in sorted(folders.items())}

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
        return Sample(counters=counters, detail=self._detail)


class PmCounters(Source):
    """HPE Cray's node counter, in whole joules."""

    def __init__(self, settings: Settings) -> None:
        self._path = sysfs("cray/pm_counters/energy")
        if not os.path.exists(self._path):
            raise NoSensorError(f"there is no {self._path}", "only HPE Cray nodes have it; use another source")
        _require_counter(self._path)

    def read(self) -> Sample:
        return Sample(counters={"node": Counter(read_number(self._path) * 1_000_000)})


class Hwmon(Source):
    """Most hwmon power files belong to a GPU, a fan or one supply, so only whole-node meters are found unasked."""

    _NODE_METERS = ("power_meter/power1_average", "aem/energy1_input")

    def __init__(self, settings: Settings) -> None:
        self._root = sysfs("class/hwmon")
        self._sensors = settings.hwmon_sensors or [name for name in self._NODE_METERS if self._find(name)][:1]
        if not self._sensors:
            raise NoSensorError(
                f"there is no meter of the whole node in {self._root}",
                "run 'modprobe acpi_power_meter', or name the files in hwmon_sensors",
            )
        self._paths: list[str] = []
        for sensor in self._sensors:
            if not (paths := self._find(sensor)):
                raise NoSensorError(
                    f"there is no readable {sensor!r} in {self._root}",
                    "in hwmon_sensors, write a chip's name and a power or energy file, as in pmbus/power1_input",
                )
            self._paths += paths if settings.hwmon_sensors else paths[:1]
        kinds = {os.path.basename(path).startswith("energy") for path in self._paths}
        if len(kinds) > 1:
            raise NoSensorError("hwmon_sensors mixes power and energy files", "name one kind")
        self._counts = kinds.pop()

    def _find(self, sensor: str) -> list[str]:
        chip, _, file = sensor.partition("/")
        if not re.fullmatch(r"power\d+_(input|average)|energy\d+_input", file):
            return []
        found = []
        for entry in sorted(names_in(self._root)):
            # Drivers older than hwmon's present interface, ACPI's among them, keep their files on the device.
            for folder in (f"{self._root}/{entry}", f"{self._root}/{entry}/device"):
                name = _name(folder) or _name(f"{self._root}/{entry}")
                if chip in (entry, "aem" if name in ("aem1", "aem2") else name) and os.access(
                    f"{folder}/{file}", os.R_OK
                ):
                    found.append(f"{folder}/{file}")
                    break
        return found

    def read(self) -> Sample:
        detail = "+".join(self._sensors)
        if self._counts:
            return Sample(counters={path: Counter(read_number(path)) for path in self._paths}, detail=detail)
        return Sample(watts=sum(read_number(path) for path in set(self._paths)) / 1e6, detail=detail)
