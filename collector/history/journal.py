"""Spool files: where a step is written, with no lock and no database, until `Store.take_in` moves it on.

NAME.open (NAME.done once final) is a row of frames, each a whole `Entry`; the last sound frame stands, so a torn
write costs one checkpoint. NAME.tree is a row of frames that each hold a chunk of processes. A frame is the magic
"JAH1", a 32-bit little-endian length, and that many bytes of zlib-compressed JSON. Zeros may follow the last frame.
"""

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.units import check_id

OPEN, DONE, TREE, DRAFT = ".open", ".done", ".tree", ".draft"
LIVE_STATES = ("RUNNING", "SUSPENDED")

_MAGIC = b"JAH1"
_HEADER = struct.Struct("<4sI")
_LARGEST = 256 << 20
_RESERVE = 16 << 10
_COMPACT_AT = 1 << 20


class Entry(TypedDict):
    record: dict[str, Any]
    details: dict[str, Any]  # "series" and "folds"
    chunks: int  # frames in the tree file when this was written
    rows: list[Any]  # processes that were not yet in the tree file
    host: str
    boot: str
    written: float
    max_age_days: float
    max_bytes: int
    reopened: NotRequired[bool]  # it holds all of the step's LOST record, and replaces it


_ENTRY_TYPES: dict[str, type | tuple[type, ...]] = {
    **{"record": dict, "details": dict, "chunks": int, "rows": list, "host": str, "boot": str},
    **dict.fromkeys(("written", "max_age_days", "max_bytes"), (int, float)),
}


def step_name(node: str, job: str, step: str, start_unix_s: float | None) -> str:
    node_sum = zlib.crc32(node.encode(errors="backslashreplace"))
    return f"{check_id(job, 'job')}.{check_id(step, 'step')}.{node_sum:08x}.{start_unix_s or 0:.6f}"


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def pack(value: object) -> bytes:
    return zlib.compress(to_json(value), 1)


def unpack(data: bytes) -> Any:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(data, _LARGEST)
        if not inflater.eof:
            raise ValueError("cut short")
        return json.loads(text)
    except (zlib.error, ValueError, TypeError, RecursionError) as error:
        raise InputError("stored data is damaged") from error


def frame(payload: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, len(payload)) + payload


def read_frames(path: str) -> Iterator[bytes]:
    """The payloads of a file's whole frames; none if there is no such file."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            magic, length = _HEADER.unpack(header)
            if magic != _MAGIC or length > _LARGEST or len(payload := file.read(length)) < length:
                return
            yield payload


def read_entry(path: str) -> Entry | None:
    for payload in reversed(list(read_frames(path))):
        with contextlib.suppress(InputError):
            entry = unpack(payload)
            if isinstance(entry, dict) and all(isinstance(entry.get(key), kind) for key, kind in _ENTRY_TYPES.items()):
                return entry  # type: ignore[return-value]
    return None


def latest_entry(folders: tuple[str, ...], name: str) -> Entry | None:
    """The best of a step's copies: a final one, else the newest."""
    entries = []
    for folder in folders:
        for suffix in (OPEN, DONE):  # in this order, so that a rename between the two reads hides nothing
            with contextlib.suppress(NotADirectoryError, PermissionError):
                if entry := read_entry(os.path.join(folder, name + suffix)):
                    entries.append(entry)
    return max(entries, key=lambda e: (e["record"].get("state") not in LIVE_STATES, e["written"]), default=None)


class FrameFile:
    """Appends frames to a file, after any that it holds. It keeps no descriptor: a service has hundreds of these."""

    def __init__(self, path: str, mode: int) -> None:
        self.path = path
        self._mode = mode
        sizes = [_HEADER.size + len(payload) for payload in read_frames(path)]
        self.count, self._end = len(sizes), sum(sizes)

    def append(self, payload: bytes, reserve: int = 0, sync: bool = False) -> None:
        """Add a frame, but only if `reserve` more bytes of disk can be set aside after it."""
        data = frame(payload)
        fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, self._mode)
        try:
            if reserve:
                os.posix_fallocate(fd, self._end, len(data) + reserve)
            done = 0
            while done < len(data):
                done += os.pwrite(fd, data[done:], self._end + done)
            if sync:
                os.fdatasync(fd)
        finally:
            os.close(fd)
        self.count += 1
        self._end += len(data)

    def checkpoint(self, payload: bytes) -> None:
        """Add a frame that supersedes the others, keeping room for the final one in case the disk fills."""
        reserve = _RESERVE + 2 * len(payload)
        if self._end < max(_COMPACT_AT, 8 * len(payload)):
            self.append(payload, reserve)
            return
        draft_path = os.path.splitext(self.path)[0] + DRAFT
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft_path)
        draft = FrameFile(draft_path, self._mode)
        draft.append(payload, reserve, sync=True)
        os.rename(draft_path, self.path)
        self.count, self._end = draft.count, draft._end
