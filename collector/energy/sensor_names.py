"""Which watt sensors, of a BMC or of ACPI, make up the node. Only their names tell, and each vendor has its own."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jobacct.collector.energy.scope import NODE, joined_scope

SUPPLY = "supply"
_NO_DRAW = r"lim(it)?|cap(acity)?|max|min|peak|rated|budget"
# The first that matches a word decides.
_PARTS = {
    "gpu": r"gpus?",
    "dram": r"mem(ory)?|dimms?|dram|ddr",
    "cpu": r"cpus?|proc(essor)?s?|pkg|package|socket|soc|v?core",
    "fan": r"fans?",
    "storage": r"storage|disks?|hdd|ssd|nvme|raid",
    "io": r"io|pcie?|nic|riser|pch",
}
_SUPPLY = r"psu?|pws|suppl(?:y|ies)"
_TOTAL = r"sys(tem)?|total|node|platform|chassis|server"
# These name no part. Any other word might, as in "FPGA Total Power".
_PLAIN = (
    r"power|pwr?|watts?|consum\w*|usage|draw|level|meter|monitor|measures|domain|reading|sensor|avg|average|current"
    r"|p?in|input|ac|p?out|output|dc"
)


class WattSensor(NamedTuple):
    scope: str | None
    supply: str | None  # its number or letter
    side: int  # 0 for an input, 2 for an output, and 1 where the name does not say


def classify(name: str) -> WattSensor:
    words = " ".join(re.findall(r"\d+|[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))

    def has(pattern: str) -> re.Match[str] | None:
        return re.search(rf"\b(?:{pattern})\b", words)

    side = 0 if has("p?in|input|ac") else 2 if has("p?out|output|dc") else 1
    if has(_NO_DRAW):
        return WattSensor(None, None, side)
    if supply := has(rf"(?:{_SUPPLY}) (\d+|[a-d])"):
        return WattSensor(SUPPLY, supply[1], side)
    rest = " ".join(word for word in words.split() if not re.fullmatch(_PLAIN, word))
    if supply := re.fullmatch(rf"(?:{_SUPPLY})(?: (\d+|[a-d]))?", rest):
        return WattSensor(SUPPLY, supply[1], side)
    if all(re.fullmatch(f"{_TOTAL}|{_SUPPLY}", word) for word in rest.split()):
        return WattSensor(NODE, None, side)
    return WattSensor(next((scope for scope, pattern in _PARTS.items() if has(pattern)), None), None, side)


def classify_all(names: Sequence[str]) -> list[WattSensor]:
    """Totals that share a name cannot each be the node. Supplies are numbered in turn, if none has a number."""
    sensors = [classify(name) for name in names]
    has_numbers = any(sensor.supply for sensor in sensors)
    for index, (name, sensor) in enumerate(zip(names, sensors, strict=True)):
        if sensor.scope == NODE and names.count(name) > 1:
            sensors[index] = sensor._replace(scope=None)
        elif sensor.scope == SUPPLY and not has_numbers:
            sensors[index] = sensor._replace(supply=str(names[:index].count(name)))
    return sensors


def node_meters(sensors: Sequence[WattSensor]) -> list[list[int]]:
    """Each set of sensors whose sum is the node, by index and the best first: a total, then one for each supply."""
    inputs_first = sorted(range(len(sensors)), key=lambda index: sensors[index].side)
    supplies = {sensors[index].supply: index for index in reversed(inputs_first) if sensors[index].supply}
    totals = [[index] for index in inputs_first if sensors[index].scope == NODE]
    return totals + [sorted(supplies.values())] * bool(supplies)


def scope_of(chosen: Sequence[WattSensor], sensors: Sequence[WattSensor]) -> str | None:
    """What the sum of some of a BMC's sensors covers."""
    supplies = sorted({sensor.supply for sensor in sensors if sensor.supply})
    if supplies and sorted(sensor.supply or "" for sensor in chosen) == supplies:
        return NODE
    return joined_scope(sensor.scope for sensor in chosen)
