"""How the collectors of a node find and share one set of hooks.

Nothing is pinned. Every collector holds a descriptor for each map and link, so the kernel detaches the hooks when the
last one exits, however it exits. The registry is one file for each build, which only root can open. It holds the
objects' kernel ids, as the line "BOOT_ID NAME=ID...". A lock on byte 0 is a mutex, and a lock on byte N owns watch slot
N. These are open-file-description locks: they die with their holder and need no pid, so they work across namespaces.
"""

import contextlib
import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator

from jobacct.bpf.libbpf import BpfError, library, object_id

FOLDER = "/run/jobacct-bpf/v1"
_MUTEX_PATIENCE_S = 20
_FLOCK = struct.Struct("hhqqi4x")


class Registry:
    def __init__(self, build_name: str | None) -> None:
        """With no name, a registry that nobody shares."""
        self._fd = os.memfd_create("jobacct-registry") if build_name is None else _open(build_name)

    def close(self) -> None:
        os.close(self._fd)

    def take(self, slot: int) -> bool:
        try:
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, slot, 1, 0))
        except (BlockingIOError, PermissionError):
            return False
        return True

    def give_up(self, slot: int) -> None:
        fcntl.fcntl(self._fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, slot, 1, 0))

    def others_are_here(self) -> bool:
        answer = fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

    @contextlib.contextmanager
    def mutex(self, patience_s: float = _MUTEX_PATIENCE_S) -> Iterator[None]:
        """Raises TimeoutError rather than wait for ever on a collector that somebody stopped."""
        deadline, pause = time.monotonic() + patience_s, 0.0005
        while not self.take(0):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another collector has kept the lock in {FOLDER} for {patience_s:g} s")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        try:
            yield
        finally:
            self.give_up(0)

    def ids(self) -> dict[str, int]:
        boot, *entries = os.pread(self._fd, 4096, 0).decode(errors="replace").partition("\n")[0].split(" ")
        pairs = [entry.partition("=") for entry in entries]
        if boot != _boot_id() or not all(number.isdecimal() for _, _, number in pairs):
            return {}
        return {name: int(number) for name, _, number in pairs}

    def publish(self, fds: dict[str, int]) -> None:
        line = " ".join([_boot_id(), *(f"{name}={object_id(fd)}" for name, fd in fds.items())])
        os.pwrite(self._fd, f"{line}\n".encode(), 0)


def open_by_id(name: str, number: int) -> int | None:
    """A descriptor for the object, or None if it has gone. The kernel reuses an id only after 2^31 others."""
    fd: int = getattr(library(), f"bpf_{name.partition(':')[0]}_get_fd_by_id")(number)
    return fd if fd >= 0 else None


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().decode().strip()


def _open(build_name: str) -> int:
    for folder in (os.path.dirname(FOLDER), FOLDER):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        info = os.lstat(folder)
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
            raise BpfError(f"{folder} must be a folder for root alone", "remove it")
    return os.open(os.path.join(FOLDER, build_name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
