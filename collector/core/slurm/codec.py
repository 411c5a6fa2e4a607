"""`jobacctinfo` on the wire. docs/slurm-compatibility.md has the layout and what is refused."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.slurm.convert import from_step
from jobacct.collector.core.slurm.record import AcctRecord, Extreme, Tally, TresUsage, add, complete_table
from jobacct.collector.core.slurm.tres import Tres
from jobacct.collector.core.slurm.wire import (
    DEFAULT_RELEASE,
    INFINITE64,
    NO_VAL,
    NO_VAL64,
    DecodeError,
    Unpacker,
    known,
    pack_number,
    pack_string,
    parse_release,
)

MOST_TRES = 4096
LONGEST_RECORD = 4 << 20  # room for MOST_TRES with the longest names
FRAME_HEADER = struct.Struct("=i")  # in host order: a frame never leaves its node

_STATISTICS = ("max", "max_nodeid", "max_taskid", "min", "min_nodeid", "min_taskid", "tot")
ARRAYS = tuple(f"tres_usage_{side}_{statistic}" for side in ("in", "out") for statistic in _STATISTICS)


def arrays(record: AcctRecord) -> dict[str, list[int | None]]:
    """The usage arrays under Slurm's names, in wire order."""
    rows = [(*i.max, *i.min, i.total, *o.max, *o.min, o.total) for _, i, o in record.usage]
    return {name: [row[column] for row in rows] for column, name in enumerate(ARRAYS)}


def _seconds_code(release: str | int) -> str:
    return "I" if parse_release(release) == "20.11" else "Q"


def pack(record: AcctRecord | None, release: str | int = DEFAULT_RELEASE) -> bytes:
    """A bare record. None, which is what a launcher with gathering disabled sends, is one zero byte."""
    seconds_code = _seconds_code(release)
    if record is None:
        return b"\0"
    ids = [slot.id for slot in record.usage]
    if len(ids) > MOST_TRES or len(set(ids)) < len(ids):
        raise InputError(f"a record must have at most {MOST_TRES} TRES, each with its own id")
    parts = [b"\1"]
    for what, time_us in (("user", record.user_us), ("system", record.system_us)):
        whole, fraction = divmod(time_us or 0, 1_000_000)
        parts += pack_number(seconds_code, whole, f"the {what} time"), pack_number("I", fraction, f"the {what} time")
    # The sum of about 1,600 tasks' frequencies overflows. That wraps in Slurm, and must not cost the whole record.
    parts.append(pack_number("I", (record.cpu_frequency_khz or 0) % 2**32, "the frequency"))
    parts.append(pack_number("Q", record.energy_joules, "the energy", NO_VAL64))
    count = pack_number("I", len(ids), "the TRES count")
    parts += count, *(pack_number("I", tres_id, "a TRES id") for tres_id in ids), _pack_table(record.tres_table, ids)
    for name, values in arrays(record).items():
        parts += count, *(pack_number("Q", value, name, INFINITE64) for value in values)
    return b"".join(parts)


def _pack_table(table: Sequence[Tres] | None, ids: list[int]) -> bytes:
    if table and sorted(row.id for row in table) != sorted(ids):
        raise InputError("the TRES table must have one row for each TRES of the record")
    parts = [pack_number("I", None if table is None else len(table), "the TRES count", NO_VAL)]
    for row in table or ():
        parts += (
            pack_number("Q", row.alloc_seconds, "a TRES's allocated time"),
            pack_number("Q", row.count, "a TRES's count"),
            pack_number("I", row.id, "a TRES id"),
            pack_string(row.name, "a TRES's name"),
            pack_string(row.type, "a TRES's type"),
        )
    return b"".join(parts)


def pack_step(step: StepRecord, release: str | int = DEFAULT_RELEASE) -> bytes:
    """What `jobacct run --pack` writes: one bare record, with a null TRES list."""
    return pack(from_step(step), release)


def unpack(data: bytes, release: str | int = DEFAULT_RELEASE) -> AcctRecord | None:
    """The record that fills `data`, or None if it says that there is no record."""
    return _read_whole(Unpacker(data), release)


def unpack_from(data: bytes, offset: int, release: str | int = DEFAULT_RELEASE) -> tuple[AcctRecord | None, int]:
    """A record inside a longer message, and the offset that follows it."""
    reader = Unpacker(data, offset)
    return _read(reader, release), reader.offset


def _read_whole(reader: Unpacker, release: str | int) -> AcctRecord | None:
    record = _read(reader, release)
    reader.finish()
    return record


def _read(reader: Unpacker, release: str | int) -> AcctRecord | None:
    seconds_code = _seconds_code(release)
    if not reader.number("B", "the presence flag"):
        return None
    user_us, system_us = (
        reader.number(seconds_code, f"the {what} time") * 1_000_000
        + reader.number("I", f"the {what} time's microseconds", most=999_999)
        for what in ("user", "system")
    )
    frequency = known(reader.number("I", "the frequency"), 0)
    energy = known(reader.number("Q", "the energy"), NO_VAL64)
    ids = _read_ids(reader)
    table = _read_table(reader, ids)
    columns = [_read_array(reader, name, len(ids)) for name in ARRAYS]
    usage = (TresUsage(row[0], _tally(row[1:8]), _tally(row[8:])) for row in zip(ids, *columns, strict=True))
    return AcctRecord(user_us, system_us, frequency, energy, tuple(usage), table)


def _read_ids(reader: Unpacker) -> tuple[int, ...]:
    count = reader.number("I", "the TRES count", most=MOST_TRES)
    start, seen = reader.offset, set()
    ids = reader.numbers("I", count, "tres_ids")
    for index, tres_id in enumerate(ids):
        if tres_id in seen:
            raise DecodeError(start + 4 * index, f"the TRES id {tres_id} appears twice")
        seen.add(tres_id)
    return ids


def _read_table(reader: Unpacker, ids: tuple[int, ...]) -> tuple[Tres, ...] | None:
    start = reader.offset
    count = reader.number("I", "the length of tres_list")
    if count == NO_VAL:
        return None
    if count not in (0, len(ids)):
        raise DecodeError(start, f"tres_list has {count} entries, but there are {len(ids)} TRES ids")
    table, unnamed = [], set(ids)
    for _ in range(count):
        alloc_seconds, amount = reader.numbers("Q", 2, "an entry of tres_list")
        start = reader.offset
        tres_id = reader.number("I", "an id in tres_list")
        if tres_id not in unnamed:
            raise DecodeError(start, f"tres_list repeats the id {tres_id}, or tres_ids lacks it")
        unnamed.remove(tres_id)
        name = reader.string("a TRES's name")
        table.append(Tres(tres_id, reader.string("a TRES's type"), name, amount, alloc_seconds))
    return tuple(table)


def _read_array(reader: Unpacker, name: str, expected: int) -> tuple[int, ...]:
    start = reader.offset
    if (count := reader.number("I", f"the length of {name}")) != expected:
        raise DecodeError(start, f"{name} has {count} entries, but there are {expected} TRES ids")
    return reader.numbers("Q", count, name)


def _tally(raw: Sequence[int]) -> Tally:
    values = [known(value, INFINITE64) for value in raw]
    return Tally(Extreme(*values[:3]), Extreme(*values[3:6]), values[6])


def pack_frame(record: AcctRecord | None, release: str | int = DEFAULT_RELEASE) -> bytes:
    """The pipe's form: a length, then the record with its TRES names filled in."""
    if record is not None and record.tres_table is None:
        record = replace(record, tres_table=complete_table(record.usage))
    body = pack(record, release)
    return FRAME_HEADER.pack(len(body)) + body


def frame_size(start: bytes) -> int:
    """The size, with its header, of the frame that begins with these bytes."""
    if len(start) < FRAME_HEADER.size:
        raise DecodeError(0, f"it is truncated: the frame's length needs 4 bytes, and it ends at {len(start)}")
    length: int = FRAME_HEADER.unpack_from(start)[0]
    if not 0 < length <= LONGEST_RECORD:
        raise DecodeError(0, f"the frame's length is {length}, outside the limits of 1 to {LONGEST_RECORD}")
    return FRAME_HEADER.size + length


def unpack_frame(data: bytes, release: str | int = DEFAULT_RELEASE) -> AcctRecord | None:
    """The record in one whole frame. An error's offset counts from the start of the frame."""
    if (size := frame_size(data)) != len(data):
        problem = "it is truncated" if size > len(data) else "it is too long"
        raise DecodeError(min(size, len(data)), f"{problem}: the frame should have {size} bytes, and has {len(data)}")
    return _read_whole(Unpacker(data, FRAME_HEADER.size), release)


def aggregate_as_slurm(records: Iterable[AcctRecord | None], release: str | int = DEFAULT_RELEASE) -> AcctRecord | None:
    """`aggregate`, but with sums that wrap, and that turn into sentinels on the way, as Slurm's do."""
    present = filter(None, records)
    result = (first := next(present, None)) and reduce(_add_as_slurm, present, first)
    if result is not None and _seconds_code(release) == "I":
        result = replace(result, user_us=_saturated(result.user_us), system_us=_saturated(result.system_us))
    return result


def _saturated(time_us: int | None) -> int | None:
    return time_us and min(time_us // 1_000_000, NO_VAL) * 1_000_000 + time_us % 1_000_000


def _add_as_slurm(into: AcctRecord, source: AcctRecord) -> AcctRecord:
    def add_times(first_us: int | None, second_us: int | None) -> int | None:
        if first_us is None or second_us is None:
            return second_us if first_us is None else first_us
        whole = (first_us // 1_000_000 + second_us // 1_000_000) % 2**64
        fraction = first_us % 1_000_000 + second_us % 1_000_000
        if fraction >= 1_000_000:  # Slurm carries in floating point, which rounds from 2^34 seconds up
            whole = int(whole + fraction / 1e6) % 2**64
        return whole * 1_000_000 + fraction % 1_000_000

    def wrap(value: int | None, unknown: int) -> int | None:
        return None if value is None else known(value % 2**64, unknown)

    def wrap_total(tally: Tally) -> Tally:
        return Tally(tally.max, tally.min, wrap(tally.total, INFINITE64))

    record = add(into, source)
    return AcctRecord(
        add_times(into.user_us, source.user_us),
        add_times(into.system_us, source.system_us),
        known((record.cpu_frequency_khz or 0) % 2**32, 0),
        wrap(record.energy_joules, NO_VAL64),
        tuple(TresUsage(slot.id, wrap_total(slot.input), wrap_total(slot.output)) for slot in record.usage),
        record.tres_table,
    )


def merge_packed(packed: Iterable[bytes], release: str | int = DEFAULT_RELEASE) -> bytes:
    """Fold bare records left to right, starting from the first, into the bytes that Slurm would make of them."""
    return pack(aggregate_as_slurm((unpack(data, release) for data in packed), release), release)
