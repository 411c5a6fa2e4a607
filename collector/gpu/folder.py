"""The private folder through which a user's steps and their GPU reader talk. Neither ever waits for the other.

    KEY.step      a `StepEntry`, which the step writes        totals    `GpuJoules`, which the reader writes
    KEY.use       its `StepUse`, which the reader writes      reader    a `ReaderState`
    bell          a FIFO that asks for a reading

The first three are JSON, and replaced whole. The reader holds a lock on the folder for life, and removes the folder as
it goes. The version in its name changes with these formats. Times are by the monotonic clock.
"""

import contextlib
import json
import os
import re
import struct
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from jobacct.collector.core.plain import from_plain, to_plain
from jobacct.collector.core.record import Gpu
from jobacct.collector.host import procfs
from jobacct.collector.host.folders import make_own_dir, names_in, runtime_dir

T = TypeVar("T")
SILENCE = "the driver or its reader did not answer"
LATE_S = 2.0  # a reading that is overdue by more than this leaves a gap
STATE = struct.Struct("dqqdd")
_VERSION = 1
_SLURM_STEP = rb"(?:slurmstepd\.scope|/uid_\d+)/[^/\n]+/step_[^/\n]+"


@dataclass
class KnownProcess:
    task: str | None
    born_by_s: float  # since boot. A process with its pid that began later is another


@dataclass
class StepEntry:
    """What the reader must know of a step."""

    pid: int  # its collector, with which the entry lapses
    start_ticks: int | None
    since_s: float
    vendors: list[str]
    period_s: float
    timeout_s: float
    cgroup: str | None = None
    given: list[str] | None = None  # by the scheduler: indexes or uuids
    task_cgroups: dict[str, str] = field(default_factory=dict)  # tasks, by folder
    processes: dict[str, KnownProcess] = field(default_factory=dict)  # by pid, where no cgroup tells
    ended_s: float | None = None


@dataclass
class DeviceUse:
    """One step's or task's use of one device."""

    gpu: Gpu
    was_used: bool = False
    held_s: float = 0  # in which it had a process there
    unknown_s: float = 0  # the part of that in which its own busy time could not be told
    missed_s: float = 0  # in which the device was not read


@dataclass
class StepUse:
    read_s: float | None = None  # when the latest reading began
    found: dict[str, int] | None = None  # how many devices of each name could be read. None: no driver ever answered
    allocated: list[str] | None = None
    tallies: dict[str, DeviceUse] = field(default_factory=dict)  # by uuid
    tasks: dict[str, dict[str, DeviceUse]] = field(default_factory=dict)
    gaps_s: dict[str, float] = field(default_factory=dict)  # by cause
    gap_s: float = 0  # with any cause


class ReaderState(NamedTuple):
    calling_s: float = 0  # when its present call to the driver began, or 0. It writes this, and its starter the rest
    pid: int = 0
    start_ticks: int = 0
    started_s: float = 0
    pause_s: float = 0  # from then until another may be started

    def is_running(self) -> bool:
        return procfs.is_running(self.pid, self.start_ticks)


def own_path() -> str:
    """A reader inside a Slurm step sees only that step's GPUs and ends with it, so it serves nobody outside."""
    step = re.search(_SLURM_STEP, procfs.read("self", "cgroup") or b"")
    view = zlib.crc32(b"%d %b" % (procfs.pid_namespace(), step[0] if step else b""))
    return f"{runtime_dir()}/gpu/v{_VERSION}-{view:08x}"


class GpuFolder:
    def __init__(self, path: str) -> None:
        self.path = path

    def make(self) -> None:
        parent = os.path.dirname(self.path)
        make_own_dir(os.path.dirname(parent))
        make_own_dir(parent, 0o700)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)

    def read(self, name: str) -> bytes:
        try:
            with open(f"{self.path}/{name}", "rb", buffering=0) as file:
                return file.read()
        except OSError:
            return b""

    def load(self, name: str, kind: type[T]) -> T | None:
        return parse(self.read(name), kind)

    def save(self, name: str, value: Any) -> None:
        with open(f"{self.path}/{name}.new", "w") as file:
            file.write(json.dumps(value if isinstance(value, tuple) else to_plain(value)))
        os.rename(f"{self.path}/{name}.new", f"{self.path}/{name}")

    def remove(self, *names: str) -> None:
        for name in names:
            for path in (f"{self.path}/{name}", f"{self.path}/{name}.new"):
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def has_steps(self) -> bool:
        return any(name.endswith(".step") for name in names_in(self.path))

    def reader(self) -> ReaderState:
        data = self.read("reader")
        return ReaderState(*STATE.unpack(data)) if len(data) == STATE.size else ReaderState()

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            bell = os.open(f"{self.path}/bell", os.O_RDWR | os.O_NONBLOCK)  # read too, so that no SIGPIPE can come
            try:
                os.write(bell, b"!")
            finally:
                os.close(bell)


def parse(data: bytes, kind: type[T]) -> T | None:
    try:
        return from_plain(kind, json.loads(data))
    except ValueError:
        return None
