"""What a maker's driver tells of its GPUs at one reading. None means unknown."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from jobacct.collector.core.record import Gpu

Deadline = Callable[[], AbstractContextManager[None]]  # around each call that can hang


class DriverError(Exception):
    """The message is for the record's notes."""


class Client(NamedTuple):
    """One process on one device."""

    memory_bytes: int | None
    busy: float | None  # the part of the time, 0 to 1, since the last reading
    peak_bytes: int = 0  # its own, if the driver keeps that
    has_left: bool = False  # it used the device since the last reading, and is on it no more


@dataclass
class Device:
    """A whole GPU, or a MIG instance."""

    gpu: Gpu  # what it is, with no figure of use
    clients: dict[int, Client] = field(default_factory=dict)  # by pid
    pooled_busy: float | None = None  # of all the clients together whose own `busy` is unknown
    size: int = 1  # beside the card's other devices
    problem: str | None = None  # why it could not be read


@dataclass
class Card:
    """A whole GPU, which is what draws power."""

    uuid: str
    major: int  # of its device file
    devices: list[Device]
    joules: float | None = None  # a counter
    watts: float | None = None
    celsius: float | None = None


class Driver(Protocol):
    """Made from a `Deadline`. That and `read` may raise DriverError."""

    def read(self) -> list[Card]:
        """In PCI order."""

    def close(self) -> None: ...
