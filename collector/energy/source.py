"""What a source of energy readings is. Sites add one under the entry point group `jobacct.energy_sources`."""

import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from jobacct.collector.core.errors import JobacctError, UnavailableError

_MOST_WATTS = 65535  # what a 16-bit field holds when it holds nothing


class Counter(NamedTuple):
    microjoules: int
    wraps_at: int | None = None


class Sample(NamedTuple):
    """The power now, or else counters, by name, whose increases add up to the energy."""

    watts: float | None = None
    counters: Mapping[str, Counter] | None = None
    detail: str = ""  # which sensors these are; the record shows it after the source's name
    scope: str | None = None  # "node", or the parts that they cover, as in "cpu+dram"


class Source(Protocol):
    def read(self) -> Sample:
        """Any exception makes a gap. Its text goes into the record, so it must hold no secret."""

    def close(self) -> None:
        return None


class NoSensorError(UnavailableError):
    """The source cannot work on this host."""


class DeniedError(NoSensorError):
    """The sensor is there, but not for this user."""


class BadReadingError(JobacctError):
    """The sensor answered, but not with a measurement."""


def checked_watts(watts: float | None, sensor: str = "the sensor") -> float:
    if watts is None or not 0 < watts < _MOST_WATTS:
        raise BadReadingError(f"{sensor} gave {watts} W, which is not a measurement")
    return float(watts)


def as_reply(sample: Sample) -> dict[str, Any]:
    """What the sampler takes of a slow sensor's sample."""
    scope = sample.scope and str(sample.scope)[:100]
    reply: dict[str, Any] = {"detail": str(sample.detail)[:100], "scope": scope or None, "time": time.monotonic()}
    if sample.counters:
        counters = sample.counters.items()
        return reply | {"counters": {str(key): [int(value), int(top or 0)] for key, (value, top) in counters}}
    return reply | {"watts": checked_watts(sample.watts)}


def read_words(path: str) -> list[str]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, 256).decode("ascii", "replace").split()
    finally:
        os.close(descriptor)


def read_label(path: str) -> str:
    """Empty if there is none."""
    try:
        return " ".join(read_words(path))
    except OSError:
        return ""


def read_number(path: str) -> int:
    """The number that a sysfs file starts with."""
    try:
        words = read_words(path)
    except OSError as error:
        raise BadReadingError(f"cannot read {path}: {error.strerror}") from error
    if not words or not words[0].isdecimal():
        raise BadReadingError(f"{path} does not hold a number")
    return int(words[0])
