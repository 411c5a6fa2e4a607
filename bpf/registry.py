"""How the collectors of a node find and share one set of hooks.

Nothing is pinned. Every collector holds a descriptor for each map and link, so the kernel detaches the hooks when the
last one exits, however it exits. The registry is one file for each build, which only root can open. It holds the
objects' kernel ids, as the line "BOOT_ID NAME=ID...". A lock on byte 0 is a mutex, and a lock on byte N owns watch slot
N. These are open-file-description locks: they die with their holder and need no pid, so they work across namespaces.
"""

import contextlib
import fcntl
import functools
import os
import stat
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from jobacct.bpf.closing import Loaded
from jobacct.bpf.libbpf import BpfError, check, library, object_id

FOLDER = "/run/jobacct-bpf/v1"
_MUTEX_PATIENCE_S = 20
_OFD_GETLK, _OFD_SETLK = 36, 37  # a Python that was built against old headers lacks these, and memfd_create
_FLOCK = struct.Struct("hhqqi4x")


class _InThisProcess:
    """What a process with thousands of watches need not ask the kernel, whose list of locks is searched in turn."""

    def __init__(self) -> None:
        self.slots: set[int] = set()
        self.mutex = threading.Lock()
        self.loaded: Callable[[], Loaded | None] = lambda: None


_here: dict[tuple[int, int], _InThisProcess] = {}  # by the file's device and inode
os.register_at_fork(after_in_child=_here.clear)


class Registry:
    def __init__(self, build_name: str | None) -> None:
        """With no name, a registry that nobody shares."""
        self._fd = _open_private() if build_name is None else _open(build_name)
        self._here, self._slots, info = _InThisProcess(), set[int](), os.fstat(self._fd)
        if build_name is not None:
            self._here = _here.setdefault((info.st_dev, info.st_ino), self._here)

    def close(self) -> None:
        self._here.slots -= self._slots
        os.close(self._fd)

    def loaded(self) -> Loaded | None:
        """What another collector in this process holds."""
        return self._here.loaded()

    def remember(self, loaded: Loaded) -> None:
        self._here.loaded = weakref.ref(loaded)

    def take(self, slot: int) -> bool:
        """False also if it is ours already."""
        if slot in self._here.slots:
            return False
        try:
            fcntl.fcntl(self._fd, _OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, slot, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        self._slots.add(slot)
        self._here.slots.add(slot)
        return True

    def give_up(self, slot: int) -> None:
        self._slots.discard(slot)
        self._here.slots.discard(slot)
        fcntl.fcntl(self._fd, _OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, slot, 1, 0))

    def others_are_here(self) -> bool:
        answer = fcntl.fcntl(self._fd, _OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

    @contextlib.contextmanager
    def mutex(self, patience_s: float = _MUTEX_PATIENCE_S) -> Iterator[None]:
        """Raises TimeoutError rather than wait for ever on a collector that somebody stopped."""
        deadline, pause = time.monotonic() + patience_s, 0.0005
        refusal = TimeoutError(f"another collector has kept the lock in {FOLDER} for {patience_s:g} s")
        if not self._here.mutex.acquire(timeout=patience_s):  # threads queue here, where polling would starve some
            raise refusal
        with contextlib.ExitStack() as held:
            held.callback(self._here.mutex.release)
            while not self.take(0):
                if time.monotonic() > deadline:
                    raise refusal
                time.sleep(pause)
                pause = min(pause * 1.5, 0.05)
            held.callback(self.give_up, 0)
            yield

    def ids(self) -> dict[str, int]:
        boot, *entries = os.pread(self._fd, 4096, 0).decode(errors="replace").partition("\n")[0].split(" ")
        pairs = [entry.partition("=") for entry in entries]
        if boot != _boot_id() or not all(number.isdecimal() for _, _, number in pairs):
            return {}
        return {name: int(number) for name, _, number in pairs}

    def publish(self, fds: dict[str, int], others: dict[str, int]) -> None:
        ids = others | {name: object_id(fd) for name, fd in fds.items()}
        line = " ".join([_boot_id(), *(f"{name}={number}" for name, number in ids.items())])
        os.pwrite(self._fd, f"{line}\n".encode(), 0)


def open_by_id(name: str, number: int) -> int | None:
    """A descriptor for the object, or None if it has gone. The kernel reuses an id only after 2^31 others."""
    fd: int = getattr(library(), f"bpf_{name.partition(':')[0]}_get_fd_by_id")(number)
    return fd if fd >= 0 else None


@functools.cache
def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().decode().strip()


def _open_private() -> int:
    return check(library().memfd_create(b"jobacct-registry", 1), "make a file in memory")  # MFD_CLOEXEC


def _open(build_name: str) -> int:
    for folder in (os.path.dirname(FOLDER), FOLDER):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        info = os.lstat(folder)
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
            raise BpfError(f"{folder} must be a folder for root alone", "remove it")
    return os.open(os.path.join(FOLDER, build_name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
