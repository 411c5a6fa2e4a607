"""The power and energy files in /sys/class/hwmon. An ACPI meter is often a BMC in disguise, so none is read here."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.energy.scope import NODE, joined_scope
from jobacct.collector.energy.sensor_names import classify, classify_all, node_meters
from jobacct.collector.energy.source import BadReadingError, Counter, NoSensorError, Sample, checked_watts, read_label
from jobacct.collector.host.folders import names_in, sysfs

# Most power files belong to a GPU, a fan or one supply, so only these are found unasked.
_METERS = ("power_meter/power1_average", "aem/energy1_input")
_SCOPES = dict.fromkeys(_METERS, NODE) | dict.fromkeys(("amdgpu", "nouveau", "i915", "xe"), "gpu")
_SCOPES |= dict.fromkeys(("amd_energy", "amd_hsmp_hwmon", "fam15h_power", "zenpower"), "cpu")
# NVIDIA Grace's meters of one socket, by the first word of their label: how deep each lies within the others, and
# what it covers.
_GRACE = {"module": (0, "cpu+dram+gpu"), "grace": (1, "cpu+dram"), "cpu": (2, "cpu"), "sysio": (2, "cpu")}


class _SensorFile(NamedTuple):
    path: str
    sensor: str  # as CHIP/FILE
    scope: str | None
    label: str = ""
    socket: str | None = None
    depth: int = 0


def _describe(path: str, chip: str, sensor: str) -> _SensorFile:
    label = read_label(f"{path.rpartition('_')[0]}_oem_info")
    if words := re.fullmatch(r"(\w+) .*socket (\d+)", label.lower()):
        depth, scope = _GRACE.get(words[1], (len(_GRACE), None))
        return _SensorFile(path, sensor, scope, label, words[2], depth)
    by_chip = _SCOPES.get(f"{chip}/{os.path.basename(path)}") or _SCOPES.get(chip)
    return _SensorFile(path, sensor, classify(label).scope if label else by_chip, label)


def _find(root: str, sensor: str) -> list[_SensorFile]:
    chip, _, file = sensor.partition("/")
    if not re.fullmatch(r"power\d+_(input|average)|energy\d+_input", file):
        return []
    found = []
    for entry in sorted(names_in(root)):
        # Drivers older than hwmon's present interface, ACPI's among them, keep their files on the device.
        for folder in (f"{root}/{entry}", f"{root}/{entry}/device"):
            name, path = read_label(f"{folder}/name") or read_label(f"{root}/{entry}/name"), f"{folder}/{file}"
            name = "aem" if name in ("aem1", "aem2") else name
            if chip in (entry, name) and os.path.isfile(path) and os.access(path, os.R_OK):
                found.append(_describe(path, name, sensor))
                break
    return found


def _listed(root: str, sensors: Sequence[str]) -> list[_SensorFile]:
    files: dict[str, _SensorFile] = {}
    for sensor in sensors:
        if not (found := _find(root, sensor)):
            raise NoSensorError(
                f"there is no readable {sensor!r} in {root}",
                "in hwmon_sensors, write a chip's name and a power or energy file, as in pmbus/power1_input",
            )
        files |= {file.path: file for file in found}
    return list(files.values())


def _unasked(root: str) -> list[_SensorFile]:
    files = next(filter(None, (_find(root, sensor) for sensor in _METERS)), None)
    if not files:
        raise NoSensorError(
            f"there is no meter of the node or its sockets in {root}",
            "run 'modprobe acpi_power_meter', or name the files in hwmon_sensors",
        )
    others = [file for file in files if file.socket is None]
    kinds = classify_all([file.label for file in others])
    if meters := node_meters(kinds):
        return [others[index] for index in meters[0]]
    # Nothing says whether the others overlap.
    return [file for file in files if file.socket] or [others[0]._replace(scope=kinds[0].scope)]


def _layers(files: list[_SensorFile]) -> list[list[_SensorFile]]:
    """Each set of files that has every socket once, the outermost first."""
    layers = []
    for depth in sorted({file.depth for file in files}):
        inner = [file for file in files if file.depth >= depth or not file.socket]
        if {file.socket for file in inner} == {file.socket for file in files}:
            top = {file.socket: file.depth for file in sorted(inner, key=lambda file: -file.depth)}
            layers.append([file for file in inner if file.depth == top[file.socket]])
    return layers


class Hwmon:
    def __init__(self, settings: Settings) -> None:
        root = sysfs("class/hwmon")
        self._layers = _layers(_listed(root, settings.hwmon_sensors) if settings.hwmon_sensors else _unasked(root))
        self.paths = list(dict.fromkeys(file.path for layer in self._layers for file in layer))
        self.scope = joined_scope(file.scope for file in self._layers[0])
        kinds = {os.path.basename(path).startswith("energy") for path in self.paths}
        if len(kinds) > 1:
            raise NoSensorError("hwmon_sensors mixes power and energy files", "name one kind")
        self._counts = kinds.pop()

    def sample(self, texts: Sequence[str]) -> Sample:
        """From what each of `paths` holds: the outermost layer that measures."""
        by_path, errors = dict(zip(self.paths, texts, strict=True)), []
        for layer in self._layers:
            try:
                return self._sum(layer, by_path)
            except BadReadingError as error:
                errors.append(error)
        raise errors[0]

    def _sum(self, files: list[_SensorFile], texts: Mapping[str, str]) -> Sample:
        values = {}
        for file in files:
            if not texts[file.path].isdecimal():
                raise BadReadingError(f"{file.path} cannot be read, or does not hold a number")
            values[file.path] = int(texts[file.path])
            if file.socket:  # a spare supply may rightly read 0 W, but no socket does
                checked_watts(values[file.path] / 1e6, file.label)
        detail = "+".join(dict.fromkeys(file.sensor for file in files))
        scope = joined_scope(file.scope for file in files)
        if self._counts:
            return Sample(None, {path: Counter(value) for path, value in values.items()}, detail, scope)
        return Sample(sum(values.values()) / 1e6, None, detail, scope)
