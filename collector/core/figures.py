"""The record's figures by dotted key, such as "io.read_bytes", as record.py declares them."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from operator import attrgetter

from jobacct.collector.core.record import Figure, Filesystem, Source, StepRecord, Usage

# Measured values, each with how it was got. What is unknown is left out.
Figures = dict[str, tuple[float, Source]]

FIGURES: dict[str, Figure] = {
    f"{section.name}.{one.name}": one.metadata[Figure]
    for section in fields(StepRecord)
    if is_dataclass(section.type)
    for one in fields(section.type)
    if one.metadata
}


def merged_by(*rules: str) -> list[str]:
    return [key for key, figure in FIGURES.items() if figure.merge in rules]


COUNTERS = frozenset(merged_by("sum", "worst node"))
PEAKS = {key: figure.level for key, figure in FIGURES.items() if figure.level}


def fill(target: StepRecord | Usage, figures: Figures) -> None:
    """A level that the record does not keep is passed over."""
    for key, (value, _) in figures.items():
        if key in FIGURES:
            section, _, name = key.partition(".")
            setattr(getattr(target, section), name, value)


def sources_of(figures: Figures) -> dict[str, Source]:
    return {key: source for key, (_, source) in sorted(figures.items()) if key in FIGURES}


def sum_filesystems(filesystems: Iterable[Filesystem]) -> list[Filesystem]:
    """One for each place and type, the busiest first."""
    totals: dict[tuple[str | None, str | None], Filesystem] = {}
    for one in filesystems:
        total = totals.setdefault((one.mount, one.type), Filesystem(one.mount, one.type))
        total.read_bytes += one.read_bytes
        total.write_bytes += one.write_bytes
    return sorted(totals.values(), key=lambda one: (-one.read_bytes - one.write_bytes, one.mount or "", one.type or ""))


def lower_bounds(source: StepRecord | Usage, keys: Iterable[str]) -> Figures:
    """Those of the keys that an earlier reading knew."""
    values = ((key, attrgetter(key)(source)) for key in keys if hasattr(source, key.partition(".")[0]))
    return {key: (value, "sampled") for key, value in values if value is not None}
