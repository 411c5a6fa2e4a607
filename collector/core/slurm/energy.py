"""Slurm's energy record, `acct_gather_energy`, in its three layouts."""

from dataclasses import dataclass

from jobacct.collector.core.slurm.wire import (
    DEFAULT_RELEASE,
    NO_VAL,
    NO_VAL64,
    Unpacker,
    known,
    pack_number,
    parse_release,
)


@dataclass(frozen=True, slots=True)
class EnergyRecord:
    """A node's meter. A field that a release lacks is left out when packing, and is None after unpacking."""

    base_consumed_joules: int | None = None
    average_watts: int | None = None  # from 19.05
    consumed_joules: int | None = None
    current_watts: int | None = None
    previous_consumed_joules: int | None = None
    poll_unix_s: int | None = None
    slurmd_start_unix_s: int | None = None  # from 24.11
    base_watts: int | None = None  # in 18.08


def _layout(release: str | int) -> list[tuple[str, str, int]]:
    """Each field's name, struct code and mark for "unknown"."""
    name = parse_release(release, oldest="18.08")
    layout = [
        ("base_consumed_joules", "Q", NO_VAL64),
        ("base_watts" if name == "18.08" else "average_watts", "I", NO_VAL),
        ("consumed_joules", "Q", NO_VAL64),
        ("current_watts", "I", NO_VAL),
        ("previous_consumed_joules", "Q", NO_VAL64),
        ("poll_unix_s", "q", 0),
    ]
    return [*layout, ("slurmd_start_unix_s", "q", 0)] if name >= "24.11" else layout


def pack_energy(record: EnergyRecord | None, release: str | int = DEFAULT_RELEASE) -> bytes:
    """None is all zeros, as there is no presence flag."""
    return b"".join(
        pack_number(code, 0 if record is None else getattr(record, name), name, unknown)
        for name, code, unknown in _layout(release)
    )


def unpack_energy(data: bytes, release: str | int = DEFAULT_RELEASE) -> EnergyRecord:
    reader = Unpacker(data)
    values = {name: known(reader.number(code, name), unknown) for name, code, unknown in _layout(release)}
    reader.finish()
    return EnergyRecord(**values)
