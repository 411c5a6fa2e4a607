"""The form of the service's requests and replies: `key=value` fields, each ended by a NUL (docs/protocol.md)."""

import os
from collections.abc import Iterable

VERSION = "1"
LARGEST = 256 << 10
END = b"\0end=\0"  # of every reply

Pair = tuple[str, object]


def pack_fields(fields: Iterable[Pair]) -> bytes:
    """After the version. What is unknown is left out."""
    known = ((key, value) for key, value in (("version", VERSION), *fields) if value is not None)
    return os.fsencode("".join(f"{key}={value}".replace("\0", "") + "\0" for key, value in known))


def unpack_fields(data: bytes) -> list[tuple[str, str]]:
    return [field.partition("=")[::2] for field in os.fsdecode(data).split("\0") if field]
