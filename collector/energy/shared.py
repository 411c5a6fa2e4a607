"""The files through which a user's collectors on one node share their `Attribution`.

`NAME.json` holds it, and is replaced whole, so reading it takes no lock. `NAME.lock` holds the lease, which says
who samples and until when; a lease, unlike a lock, also passes on when its holder is only stopped. Locks on single
bytes of that file, which the kernel drops at any death, are the mutex (byte 0) and each meter's sign of life (byte
`id`). The version in NAME changes with the fields of `Attribution`.
"""

import binascii
import contextlib
import fcntl
import json
import os
import struct
import time
from collections.abc import Iterator

from jobacct.cgroup import linux
from jobacct.collector.energy.attribution import Attribution
from jobacct.collector.host.folders import make_own_dir, runtime_dir

_VERSION = 5
_FLOCK = struct.Struct("hhqqi4x")
_LEASE = struct.Struct("qd")
_PATIENCE_S = 0.5
_LONGEST_WAIT_S = 3.0
_LONGEST_TURN_S = 0.05  # a sleep that lasts longer was a stall of the machine, which held up the holder too


class BusyError(Exception):
    """Another collector has the mutex and keeps it: it is stopped, or starved."""


class SharedAttribution:
    def __init__(self, name: str, identity: str) -> None:
        # Private: fine-grained power readings leak secrets, which is why the kernel keeps RAPL from users.
        folder = make_own_dir(os.path.join(make_own_dir(runtime_dir()), "energy"), 0o700)
        self._base = f"{folder}/v{_VERSION}-{name}-{binascii.crc32(identity.encode()):08x}"
        self._file = os.open(f"{self._base}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._id = int.from_bytes(os.urandom(7)) + 1
        self.key = str(self._id)
        try:
            self._lock(linux.F_OFD_SETLK, fcntl.F_WRLCK, self._id)
        except OSError:
            os.close(self._file)
            raise

    def _lock(self, command: int, kind: int, byte: int) -> int:
        answer: int = _FLOCK.unpack(fcntl.fcntl(self._file, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)))[0]
        return answer

    def is_alive(self, key: str) -> bool:
        return key == self.key or self._lock(linux.F_OFD_GETLK, fcntl.F_WRLCK, int(key)) != fcntl.F_UNLCK

    @contextlib.contextmanager
    def mutex(self) -> Iterator[None]:
        """Waits its turn in a crowd that is moving, but not for a holder that is stuck."""
        now = moved_at = 0.0
        stamp = None
        while True:
            try:
                self._lock(linux.F_OFD_SETLK, fcntl.F_WRLCK, 0)
                break
            except (BlockingIOError, PermissionError):
                if stamp != (stamp := self.stamp()):
                    moved_at = now
                if now > min(moved_at + _PATIENCE_S, _LONGEST_WAIT_S):
                    raise BusyError("another collector holds the lock on the node's energy file") from None
                before = time.monotonic()
                time.sleep(0.002)
                now += min(time.monotonic() - before, _LONGEST_TURN_S)
        try:
            yield
        finally:
            self._lock(linux.F_OFD_SETLK, fcntl.F_UNLCK, 0)

    def load(self) -> Attribution | None:
        try:
            with open(f"{self._base}.json", "rb") as file:
                return Attribution.from_dict(json.load(file))
        except (FileNotFoundError, ValueError, TypeError, KeyError):  # a crash of the node can leave it torn
            return None

    def stamp(self) -> tuple[int, int, int] | None:
        """Differs after a save."""
        try:
            info = os.stat(f"{self._base}.json")
        except FileNotFoundError:
            return None
        return info.st_ino, info.st_mtime_ns, info.st_size

    def save(self, state: Attribution) -> None:
        if not state.shares:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._base}.json")
            return
        with open(f"{self._base}.new", "wb") as file:
            file.write(json.dumps(state.to_dict()).encode())
        os.rename(f"{self._base}.new", f"{self._base}.json")

    def leased_until(self) -> float:
        """When another living meter's lease ends; 0 if there is none."""
        holder, until = _LEASE.unpack(os.pread(self._file, _LEASE.size, 0).ljust(_LEASE.size, b"\0"))
        return float(until) if holder > 0 and holder != self._id and self.is_alive(str(holder)) else 0.0

    def lease(self, until: float) -> None:
        """Call under the mutex."""
        os.pwrite(self._file, _LEASE.pack(self._id, until), 0)

    def close(self) -> None:
        self._lock(linux.F_OFD_SETLK, fcntl.F_UNLCK, self._id)  # a forked child may have the file open too
        os.close(self._file)
