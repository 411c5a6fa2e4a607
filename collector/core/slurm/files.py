"""The files that `jobacct merge` reads: step records as JSON, or one accounting record, bare or framed."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import SCHEMA, StepRecord
from jobacct.collector.core.slurm.codec import FRAME_HEADER, LONGEST_RECORD, unpack, unpack_frame
from jobacct.collector.core.slurm.record import AcctRecord
from jobacct.collector.core.slurm.wire import DEFAULT_RELEASE, DecodeError

AnyRecord = StepRecord | AcctRecord

LARGEST_FILE = 64 << 20
# Parsed JSON takes memory by the piece and not by the byte. So a file must have this many bytes for each piece, as
# real records do even without their spaces. It counts as _ALLOWANCE larger, which lets small files be as they like.
_BYTES_EACH = {"objects and lists": 48, "keys": 12, "items of lists": 64, "records and tasks": 400}
_ALLOWANCE = 1 << 20
_FREE = {"items of lists": 1 << 20}  # a command's arguments can be tiny, but execve takes fewer than this
_SPACE = re.compile(r"\s*")
_WHAT_TO_GIVE = "give a file that --json, --pack or 'acct --json' wrote"


def parse_records(data: bytes, release: str) -> list[AnyRecord]:
    """The records in a file's contents. A packed "no record" gives none."""
    if len(data) > LARGEST_FILE:
        raise InputError(f"it goes on past offset {LARGEST_FILE}, the limit of {LARGEST_FILE >> 20} MiB: split it")
    if not data:
        raise InputError(f"it is empty, so there is no record at offset 0: {_WHAT_TO_GIVE}")
    framed = _is_framed(data)
    if not framed and data[0] != 1 and data[:4096].decode("utf-8-sig", "replace").lstrip().startswith(("{", "[")):
        return _parse_json(data)
    record = _parse_packed(data, release, framed)
    return [] if record is None else [record]


def _is_framed(data: bytes) -> bool:
    """Whether a length comes first, and then the presence flag. Text cannot start so, as a length holds a NUL."""
    if len(data) <= FRAME_HEADER.size or data[FRAME_HEADER.size] != 1:
        return False
    length: int = FRAME_HEADER.unpack_from(data)[0]
    return length == len(data) - FRAME_HEADER.size > 1 or (data[0] != 1 and 0 < length <= LONGEST_RECORD)


def _parse_packed(data: bytes, release: str, framed: bool) -> AcctRecord | None:
    decode = unpack_frame if framed else unpack
    try:
        return decode(data, release)
    except DecodeError as error:
        fault = error
    other = DEFAULT_RELEASE if release == "20.11" else "20.11"
    try:
        decode(data, other)
    except DecodeError:
        if data[0] != 1 and not framed:
            fix = f"{_WHAT_TO_GIVE}, and save JSON as UTF-8"
            raise InputError(f"it is neither JSON nor, from offset 0, a packed record: {fix}") from fault
        raise InputError(fault.cause, "copy or write the file again") from fault
    raise InputError(fault.cause, f"it would be whole with --slurm-protocol {other}") from fault


def _parse_json(data: bytes) -> list[AnyRecord]:
    """One record, a list of them, or several of either in a row."""
    if (offset := data.find(0)) >= 0:
        raise InputError(f"the byte at offset {offset} is not text: save the file as UTF-8")
    pieces: Counter[str] = Counter()

    def count(kind: str, more: int) -> None:
        pieces[kind] += more
        if pieces[kind] > (most := (len(data) + _ALLOWANCE) // _BYTES_EACH[kind] + _FREE.get(kind, 0)):
            raise InputError(f"it has over {most:,} {kind}, too many for step records of its size: {_WHAT_TO_GIVE}")

    for structure in _without_strings(data):
        objects, lists, keys, commas = map(structure.count, b"{[:,")
        count("objects and lists", objects + lists)
        count("keys", keys)
        count("items of lists", commas - keys + objects)  # an object has a comma for each key but one
    records: list[AnyRecord] = []
    for item, alone in _items(data):
        tasks = item.get("tasks") if isinstance(item, dict) else None
        count("records and tasks", 1 + len(tasks) if isinstance(tasks, list) else 1)
        try:
            records.append(_step_record(item))
        except InputError as error:
            raise InputError(f"record {len(records) + 1}: {error}" if records or not alone else str(error)) from error
    if not records:
        raise InputError(f"its list has no records: {_WHAT_TO_GIVE}")
    return records


def _without_strings(data: bytes) -> Iterator[bytes]:
    """A stretch at a time. A job's arguments may hold any number of brackets."""
    data, in_string = data.replace(b"\\\\", b"").replace(b'\\"', b""), 0
    for start in range(0, len(data), 1 << 16):
        parts = data[start : start + (1 << 16)].split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2


def _items(data: bytes) -> Iterator[tuple[object, bool]]:
    """Each would-be record, and whether the file has no other after it. A list is parsed an item at a time."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    try:
        text = data.decode("utf-8-sig")
        position = _skip_space(text, 0)
        while position < len(text):
            if text[position] != "[":
                value, end = decoder.raw_decode(text, position)
                yield value, (position := _skip_space(text, end)) == len(text)
                continue
            position = _skip_space(text, position + 1)
            more = not text.startswith("]", position)
            while more:
                value, end = decoder.raw_decode(text, position)
                position = _skip_space(text, end)
                if not (more := text.startswith(",", position)) and not text.startswith("]", position):
                    raise json.JSONDecodeError("Expecting ',' delimiter", text, position)
                yield value, not more and _skip_space(text, position + 1) == len(text)
                position = _skip_space(text, position + more)
            position = _skip_space(text, position + 1)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"the byte at offset {error.start} is not UTF-8: save the file as UTF-8") from error
    except json.JSONDecodeError as error:
        raise InputError(
            f"bad JSON at line {error.lineno}, column {error.colno}, offset {error.pos}: {error.msg}"
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"its JSON is nested too deeply, or has too long a number: {_WHAT_TO_GIVE}") from error


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        if key in members:
            raise InputError(f"the key {key[:40]!r} appears twice in one object: keep one")
        members[key] = value
    return members


def _step_record(item: object) -> StepRecord:
    if not isinstance(item, dict) or "schema" not in item:
        raise InputError(f"it is not a step record, as it has no 'schema' key: {_WHAT_TO_GIVE}")
    if type(item["schema"]) is int and item["schema"] != SCHEMA:
        raise InputError(f"it has schema {str(item['schema'])[:20]}, and this jobacct reads {SCHEMA}: upgrade jobacct")
    record = StepRecord.from_dict(item)
    if "state" not in item:
        record.state = "LOST"
    _refuse_negative(record.to_dict(), "")
    return record


def _refuse_negative(value: Any, key: str) -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            _refuse_negative(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _refuse_negative(item, f"{key}[{index}]")
    elif isinstance(value, int | float) and value < 0:
        raise InputError(f"{key} is {value}: it must not be negative; write null if it is unknown")
