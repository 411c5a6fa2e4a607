"""Slurm's protocol versions, sentinels and primitives: big-endian, with no padding and no tags."""

import re
import struct

from jobacct.collector.core.errors import InputError

NO_VAL = 2**32 - 2
INFINITE64 = 2**64 - 1
NO_VAL64 = 2**64 - 2
NO_CONSUME_VAL64 = 2**64 - 3

_NAMES = "18.08 19.05 20.02 20.11 21.08 22.05 23.02 23.11 24.05 24.11 25.05 25.11 26.05"
PROTOCOLS = {name: serial * 256 for serial, name in enumerate(_NAMES.split(), start=33)}
DEFAULT_RELEASE = "26.05"

LONGEST_STRING = 255  # bytes, as in the columns of Slurm's database


class DecodeError(InputError):
    """Bytes that are truncated, oversized or inconsistent. `offset` is where the fault begins."""

    def __init__(self, offset: int, problem: str) -> None:
        super().__init__(f"bad Slurm record at offset {offset}: {problem}")
        self.offset, self.args = offset, (offset, problem)  # pickle makes a copy from `args`

    def __str__(self) -> str:
        return self.cause


def parse_release(value: str | int, oldest: str = "20.11") -> str:
    """The release that `24.11`, `24.11.5` or the protocol number `10752` names."""
    accepted = [name for name in PROTOCOLS if name >= oldest]
    text = re.sub(r"^(?:slurm(?:-wlm)?[ -]?)?v?", "", str(value).strip().lower())
    for name in accepted:
        if re.fullmatch(rf"{re.escape(name)}(\.[0-9]+(-\S+)?)?|{PROTOCOLS[name]}", text):
            return name
    raise InputError(f"{value!r} is not a supported Slurm release: use one of {', '.join(accepted)}")


class Unpacker:
    """Takes fields from a buffer. Nothing is allocated for a count until its bytes are known to be there."""

    def __init__(self, data: bytes, offset: int = 0) -> None:
        if not 0 <= offset <= len(data):
            raise DecodeError(offset, f"there are only {len(data)} bytes")
        self._data = data
        self.offset = offset

    def _advance(self, size: int, what: str) -> int:
        start = self.offset
        if start + size > len(self._data):
            raise DecodeError(start, f"it is truncated: {what} needs {size} bytes, and it ends at {len(self._data)}")
        self.offset += size
        return start

    def numbers(self, code: str, count: int, what: str) -> tuple[int, ...]:
        start = self._advance(count * struct.calcsize(">" + code), what)
        return struct.unpack_from(f">{count}{code}", self._data, start)

    def number(self, code: str, what: str, most: int | None = None) -> int:
        start = self.offset
        (value,) = self.numbers(code, 1, what)
        if most is not None and value > most:
            raise DecodeError(start, f"{what} is {value}, above the limit of {most}")
        return value

    def string(self, what: str) -> str | None:
        size = self.number("I", f"the length of {what}", most=LONGEST_STRING + 1)
        if not size:
            return None
        start = self._advance(size, what)
        raw = bytes(self._data[start : self.offset])
        if raw.find(0) != size - 1:
            raise DecodeError(start, f"{what} must have one NUL, at its end")
        return raw[:-1].decode(errors="surrogateescape")

    def finish(self) -> None:
        if extra := len(self._data) - self.offset:
            raise DecodeError(self.offset, f"the record ends here, but {extra} more bytes follow")


def pack_number(code: str, value: int | None, what: str, unknown: int | None = None) -> bytes:
    """None is written as `unknown`. A value that does not fit, or that would be read back as None, is refused."""
    if not unknown or value != unknown:
        try:
            return struct.pack(">" + code, unknown if value is None else value)
        except struct.error:
            pass
    raise InputError(f"{what} is {value!r}, which its {8 * struct.calcsize('>' + code)}-bit field in Slurm cannot hold")


def pack_string(text: str | None, what: str) -> bytes:
    if text is None:
        return bytes(4)
    try:
        raw = text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode") from error
    if len(raw) > LONGEST_STRING or 0 in raw:
        raise InputError(f"{what} must have at most {LONGEST_STRING} bytes, and no NUL")
    return struct.pack(">I", len(raw) + 1) + raw + b"\0"


def known(value: int, unknown: int) -> int | None:
    return None if value == unknown else value
