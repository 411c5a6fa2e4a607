"""The journal: files in which a step is written, with no lock and no database, until `Store.tidy` moves it on.

Each collector of a step has files of its own, so none ever changes another's. Their stem is the step's name, followed
by "~" and a random word if the collector took the step over.

STEM.open (STEM.done once final) is a row of frames, each a whole `Entry`; the last sound frame stands, so a torn
write costs one checkpoint. STEM.tree is a row of frames that each hold a chunk of processes. A frame is the magic
"JAH1", a 32-bit little-endian length, and that many bytes of zlib-compressed JSON. Zeros may follow the last frame.
"""

import contextlib
import errno
import json
import os
import stat
import struct
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.identity import ALLOCATION
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.units import check_id
from jobacct.collector.host import procfs

if TYPE_CHECKING:
    from jobacct.collector.history.hub_address import HubAddress
else:
    HubAddress = tuple

OPEN, DONE, TREE, DRAFT = ".open", ".done", ".tree", ".draft"
# In place of DONE for an allocation in the spool folder, so that a reader that would take it for a step passes it over.
JOB = ".job"
DAY_S = 86400

_MAGIC = b"JAH1"
_HEADER = struct.Struct("<4sI")
_LARGEST = 256 << 20
_RESERVE = 16 << 10
_COMPACT_AT = 1 << 20

# In the mode of a step's file: the step is a user's own run, and a flood of those must not push Slurm's out.
GOES_FIRST = stat.S_ISVTX


class Policy(NamedTuple):
    """How long, and where else, a user's steps are kept. 0 turns a limit off."""

    max_age_days: float = 0
    max_bytes: int = 0
    spool: str | None = None
    hub: HubAddress | None = None

    @property
    def sends(self) -> bool:
        return bool(self.spool or self.hub)


def policy_of(settings: Settings) -> Policy:
    """The hub takes records only from root."""
    hub = (*settings.hub, settings.hub_user, settings.munge_socket) if settings.hub and not os.geteuid() else None
    return policy_from((settings.history_max_age_days, settings.history_max_bytes, settings.spool, hub))


def policy_from(written: Sequence[Any]) -> Policy:
    """From its JSON list, which an earlier release ends sooner."""
    if not (policy := Policy(*written)).hub:
        return policy
    from jobacct.collector.history.hub_address import HubAddress

    return policy._replace(hub=HubAddress(*policy.hub))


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


_ENTRY_TYPES: dict[str, type | tuple[type, ...]] = {
    **{"record": dict, "details": dict, "chunks": int, "rows": list, "host": str, "boot": str},
    **dict.fromkeys(("written", "max_age_days", "max_bytes"), (int, float)),
}


def new_entry(record: StepRecord, details: dict[str, Any], rows: list[Any], chunks: int, policy: Policy) -> bytes:
    entry: Entry = {
        "record": record.to_dict(),
        "details": details,
        "chunks": chunks,
        "rows": rows,
        "host": os.uname().nodename,
        "boot": procfs.boot_id(),
        "written": time.time(),
        "max_age_days": policy.max_age_days,
        "max_bytes": policy.max_bytes,
    }
    return pack(entry)


def step_name(record: StepRecord) -> str:
    """JOB.STEP.NODE.START, where NODE is a checksum."""
    node_sum = zlib.crc32(record.node.encode(errors="backslashreplace"))
    step = record.step if record.allocation else check_id(record.step, "step")
    return f"{check_id(record.job, 'job')}.{step}.{node_sum:08x}.{record.start_unix_s or 0:.6f}"


def spool_suffix(name: str) -> str:
    return JOB if step_of(name).startswith(ALLOCATION) else DONE


def step_of(name: str) -> str:
    return name.partition(".")[2].partition(".")[0]


def name_of(stem: str) -> str:
    return stem.partition("~")[0]


def job_of(name: str) -> str:
    return name.partition(".")[0]


def start_in(name: str) -> float:
    try:
        return float(name_of(name).split(".", 3)[-1])
    except ValueError:
        return 0.0


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def pack(value: object) -> bytes:
    return zlib.compress(to_json(value), 1)


def inflate(data: bytes) -> bytes:
    inflater = zlib.decompressobj()
    with contextlib.suppress(zlib.error, TypeError):
        text = inflater.decompress(data, _LARGEST)
        if inflater.eof:
            return text
    raise InputError("stored data is damaged")


def unpack(data: bytes) -> Any:
    try:
        return json.loads(inflate(data))
    except (ValueError, RecursionError) as error:
        raise InputError("stored data is damaged") from error


def frame(payload: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, len(payload)) + payload


def read_frames(path: str) -> Iterator[bytes]:
    """The payloads of a file's whole frames."""
    with open(path, "rb") as file:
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


@contextlib.contextmanager
def opened(path: str, flags: int = 0) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | flags)
    try:
        yield fd
    finally:
        os.close(fd)


def sync(path: str) -> None:
    """Put a file, or the names in a folder, on the disk."""
    try:
        with opened(path) as fd:
            os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a file system that has no way to
            raise


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def write_whole(folder: int, name: str, data: bytes, mode: int) -> None:
    """Make a file appear, whole and on the disk, in an open folder. It belongs to the folder's owner."""
    draft = f".{os.urandom(8).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
            if (owner := os.fstat(folder).st_uid) != os.geteuid():
                os.fchown(file.fileno(), owner, -1)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise
    sync(f"/proc/self/fd/{folder}")


class FrameFile:
    """Appends frames to a new file. It keeps no descriptor: a service has hundreds of these."""

    def __init__(self, path: str, mode: int) -> None:
        self.path = path
        self._mode = mode
        self.count = self._end = 0

    def append(self, payload: bytes, reserve: int = 0) -> None:
        """Add a frame, but only if `reserve` more bytes of disk can be had after it."""
        data = frame(payload)
        flags = os.O_WRONLY | os.O_NOFOLLOW | (0 if self.count else os.O_CREAT)
        with open(os.open(self.path, flags, self._mode), "wb") as file:
            if reserve:  # by writing zeros, since many network file systems lack fallocate
                file.write(bytes(max(self._end + len(data) + reserve - file.seek(0, os.SEEK_END), 0)))
            file.seek(self._end)
            file.write(data)
        self.count += 1
        self._end += len(data)

    def checkpoint(self, payload: bytes) -> None:
        """Add a frame that supersedes the others, keeping room for the final one in case the disk fills."""
        reserve = _RESERVE + 2 * len(payload)
        if self._end < max(_COMPACT_AT, 8 * len(payload)):
            self.append(payload, reserve)
            return
        draft_path = os.path.splitext(self.path)[0] + DRAFT
        remove([draft_path])
        draft = FrameFile(draft_path, self._mode)
        draft.append(payload, reserve)
        sync(draft_path)
        os.rename(draft_path, self.path)
        self.count, self._end = draft.count, draft._end

    def finish(self, payload: bytes) -> None:
        """Add the final frame, and put it on the disk. With the rename first, one commit of the file system does."""
        self.append(payload)
        with opened(self.path) as fd:
            try:
                os.rename(self.path, self.path.removesuffix(OPEN) + DONE)
            except OSError as error:  # a reader finds the final frame under either name, but not under none
                if error.errno == errno.ENOENT:
                    raise
            sync(f"/proc/self/fd/{fd}")
        sync(os.path.dirname(self.path))
