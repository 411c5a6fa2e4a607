"""What the service answers. docs/protocol.md defines it."""

import contextlib
import socket
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from jobacct.collector.core.devices import metered_s
from jobacct.collector.core.ending import wall_s
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.packets import Pair, pack_fields
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.slurm.gpu_tres import GpuUse
from jobacct.collector.energy.meter import Reading

Refusal = Literal["version", "malformed", "unknown-step", "exists", "denied", "limit", "unavailable"]

_PIECE_BYTES = 64 << 10
_AS_THEY_ARE = (
    *("cpu.frequency_khz", "io.read_bytes", "io.write_bytes", "processes.running", "memory.major_faults"),
    *("memory.current_bytes", "memory.peak_bytes", "memory.virtual_bytes", "memory.virtual_peak_bytes"),
    *(f"gpu.{name}" for name in GpuUse._fields),
)
# I/O is whole where the processes are, but for the calls that Slurm's own poll cannot see either.
_FOLLOWED = ("cpu.user_s", "memory.peak_bytes", "processes.running")


def answer(connection: socket.socket, fields: Iterable[Pair] = ()) -> bool:
    """Closes the connection. False if the caller had stopped waiting, or has had its answer."""
    return _send(connection, [("status", "ok"), *fields])


def refusal(kind: Refusal, message: str) -> list[Pair]:
    return [("status", "error"), ("error", kind), ("message", message[:1000])]


def refuse(connection: socket.socket, kind: Refusal, message: str) -> None:
    _send(connection, refusal(kind, message))


def _send(connection: socket.socket, fields: list[Pair]) -> bool:
    with connection, contextlib.suppress(OSError):
        return bool(connection.send(pack_fields([*fields, ("end", "")]), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT))
    return False


def stream(connection: socket.socket, fields: list[Pair], fds: Sequence[int]) -> None:
    """On a connection that stays open, where a reply may take several packets."""
    data = pack_fields([*fields, ("end", "")])
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        socket.send_fds(connection, [piece], fds) if fds and not start else connection.send(piece)


def _scaled(value: float | None, factor: int = 1) -> int | None:
    return None if value is None else round(value * factor)


def usage_fields(figures: Figures) -> Iterator[Pair]:
    values = {key: value for key, (value, _) in figures.items()}
    yield "cpu.user_us", _scaled(values.get("cpu.user_s"), 10**6)
    yield "cpu.system_us", _scaled(values.get("cpu.system_s"), 10**6)
    yield from ((key, _scaled(values.get(key))) for key in _AS_THEY_ARE)
    yield "complete", int(all(key in figures and figures[key][1] != "sampled" for key in _FOLLOWED))


def energy_fields(record: StepRecord, job_joules: float | None) -> Iterator[Pair]:
    energy = record.energy
    yield "energy.mj", _scaled(energy.joules, 1000)
    yield "energy.job_mj", _scaled(job_joules, 1000)
    yield from _meter_fields(energy.node_joules, energy.node_watts, energy.coverage, wall_s(record), energy.scope)


def node_fields(reading: Reading, since_start_s: float) -> Iterator[Pair]:
    return _meter_fields(reading.joules, reading.watts, reading.coverage, since_start_s, reading.scope)


def _meter_fields(
    joules: float | None, watts: float | None, coverage: float | None, span_s: float, scope: str | None
) -> Iterator[Pair]:
    yield "energy.node_mj", _scaled(joules, 1000)
    yield "energy.node_watts", _scaled(watts)
    yield "energy.metered_ms", _scaled(None if coverage is None else metered_s(span_s, coverage, scope), 1000)
