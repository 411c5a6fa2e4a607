"""The files that `jobacct merge` reads: step records as JSON, or one accounting record, bare or framed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import SCHEMA, StepRecord
from jobacct.collector.core.slurm.codec import FRAME_HEADER, LONGEST_RECORD, unpack, unpack_frame
from jobacct.collector.core.slurm.record import AcctRecord
from jobacct.collector.core.slurm.wire import DEFAULT_RELEASE, DecodeError

AnyRecord = StepRecord | AcctRecord

LARGEST_FILE = 64 << 20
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
        return list(_parse_json(data))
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
        raise InputError(f"{fault}; copy or write the file again") from fault
    raise InputError(f"{fault}; it would be whole with --slurm-protocol {other}") from fault


def _parse_json(data: bytes) -> Iterator[StepRecord]:
    """One record, a list of them, or several of either in a row."""
    if (offset := data.find(0)) >= 0:
        raise InputError(f"the byte at offset {offset} is not text: save the file as UTF-8")
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    found: list[object] = []
    try:
        text, position = data.decode("utf-8-sig"), 0
        while (position := _skip_space(text, position)) < len(text):
            value, position = decoder.raw_decode(text, position)
            found += value if isinstance(value, list) else [value]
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
    if not found:
        raise InputError(f"its list has no records: {_WHAT_TO_GIVE}")
    for number, item in enumerate(found, start=1):
        try:
            yield _step_record(item)
        except InputError as error:
            raise InputError(f"record {number}: {error}" if len(found) > 1 else str(error)) from error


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
