"""What the service answers. docs/protocol.md defines it."""

import contextlib
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Literal

from jobacct.collector.core.ending import wall_s
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import StepRecord
from jobacct.collector.energy.meter import Reading
from jobacct.collector.service.messages import VERSION

Field = tuple[str, object]
Refusal = Literal["version", "malformed", "unknown-step"]

_AS_THEY_ARE = (
    *("cpu.frequency_khz", "io.read_bytes", "io.write_bytes", "processes.running", "memory.major_faults"),
    *("memory.current_bytes", "memory.peak_bytes", "memory.virtual_bytes", "memory.virtual_peak_bytes"),
)
_FOLLOWED = ("cpu.user_s", "memory.peak_bytes", "io.read_bytes", "io.write_bytes", "processes.running")


def answer(connection: socket.socket, fields: Iterable[Field] = ()) -> bool:
    """Closes the connection. False if the caller had stopped waiting, or has had its answer."""
    return _send(connection, [("status", "ok"), *fields])


def refuse(connection: socket.socket, refusal: Refusal, message: str) -> None:
    _send(connection, [("status", "error"), ("error", refusal), ("message", message.replace("\0", ""))])


def _send(connection: socket.socket, fields: list[Field]) -> bool:
    known = (f"{key}={value}\0" for key, value in [("version", VERSION), *fields, ("end", "")] if value is not None)
    with connection, contextlib.suppress(OSError):
        return bool(connection.send(os.fsencode("".join(known)), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT))
    return False


def _scaled(value: float | None, factor: int = 1) -> int | None:
    return None if value is None else round(value * factor)


def usage_fields(figures: Figures) -> Iterator[Field]:
    values = {key: value for key, (value, _) in figures.items()}
    yield "cpu.user_us", _scaled(values.get("cpu.user_s"), 10**6)
    yield "cpu.system_us", _scaled(values.get("cpu.system_s"), 10**6)
    yield from ((key, _scaled(values.get(key))) for key in _AS_THEY_ARE)
    yield "complete", int(all(key in figures and figures[key][1] != "sampled" for key in _FOLLOWED))


def energy_fields(record: StepRecord, job_joules: float | None) -> Iterator[Field]:
    energy = record.energy
    yield "energy.mj", _scaled(energy.joules, 1000)
    yield "energy.job_mj", _scaled(job_joules, 1000)
    yield from _meter_fields(energy.node_joules, energy.node_watts, energy.coverage, wall_s(record))


def node_fields(reading: Reading, since_start_s: float) -> Iterator[Field]:
    return _meter_fields(reading.joules, reading.watts, reading.coverage, since_start_s)


def _meter_fields(joules: float | None, watts: float | None, coverage: float | None, span_s: float) -> Iterator[Field]:
    yield "energy.node_mj", _scaled(joules, 1000)
    yield "energy.node_watts", _scaled(watts)
    yield "energy.metered_ms", _scaled(coverage and coverage * span_s, 1000)
