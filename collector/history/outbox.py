"""The steps that one destination has yet to get. Each has a marker, OUTBOX/UID.NAME, which outlasts a crash.

A writer stamps a step's marker anew, and holds its lock, while it stores a record. A sender removes a marker only if
it was free, and had the same stamp, both before the record was read and after it was delivered. So whoever is killed,
and whenever, a record that has not been delivered has a marker.
"""

import contextlib
import fcntl
import os
import re
import time
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.history import journal
from jobacct.collector.host import folders

_MARKER = re.compile(r"\d+\.[^.]+\..+\.\d+\.\d+", re.ASCII)
_LOCK_TRIES, _LOCK_PAUSE_S = 100, 0.002  # a sender holds the lock for an instant, unless it has been stopped


class Stamp(NamedTuple):
    inode: int
    size: int  # of a hole, which takes no room on a full disk
    modified_unix_s: float


class Marker(NamedTuple):
    uid: int
    name: str
    folder: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.uid}.{self.name}"

    def stamp(self) -> Stamp | None:
        """None if it has gone, or if a record is being stored."""
        with contextlib.suppress(FileNotFoundError, BlockingIOError), self._locked(0, fcntl.LOCK_EX) as fd:
            return _stamp_of(fd)
        return None

    def remove(self, stamp: Stamp | None) -> None:
        """Unless it has been renewed since it had this stamp."""
        with contextlib.suppress(FileNotFoundError, BlockingIOError), self._locked(0, fcntl.LOCK_EX) as fd:
            if _stamp_of(fd) == stamp:
                os.unlink(self.path)

    @contextlib.contextmanager
    def renewed(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for _ in range(_LOCK_TRIES):
                with contextlib.suppress(BlockingIOError):
                    fd = held.enter_context(self._locked(os.O_CREAT, fcntl.LOCK_SH))
                    break
                time.sleep(_LOCK_PAUSE_S)
            else:
                raise BlockingIOError(f"{self.path} is held")
            os.ftruncate(fd, os.fstat(fd).st_size + 1)
            yield

    @contextlib.contextmanager
    def _locked(self, flags: int, lock: int) -> Iterator[int]:
        fd = os.open(self.path, os.O_RDWR | flags, 0o600)
        try:
            _lock(fd, lock)
            if not os.fstat(fd).st_nlink:
                raise BlockingIOError(f"{self.path} was removed")
            yield fd
        finally:
            _lock(fd, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
            os.close(fd)


def _lock(fd: int, operation: int) -> None:
    """Where a file system has no locks, the stamp is all there is."""
    try:
        fcntl.flock(fd, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass


def _stamp_of(fd: int) -> Stamp:
    info = os.fstat(fd)
    return Stamp(info.st_ino, info.st_size, info.st_mtime)


class Outbox:
    """This user's. Like the journal, it has a spare folder for when the state folder is full."""

    def __init__(self, destination: str) -> None:
        name = f"outbox-{os.geteuid()}-{destination}"
        self.folder, self.spare = f"{folders.state_dir()}/{name}", f"{folders.runtime_dir()}/{name}"
        self._delivered = f"{folders.state_dir()}/delivered-{os.geteuid()}-{destination}"

    @classmethod
    def of_spool(cls, spool: str) -> Self:
        return cls(f"{zlib.crc32(os.fsencode(spool)):08x}")

    @classmethod
    def of_hub(cls) -> Self:
        """One for any address, so that the records follow a hub that moves."""
        return cls("hub")

    def make(self, folder: str) -> str:
        if folder == self.spare and os.geteuid():
            folders.make_own_dir(os.path.dirname(folder), 0o700)
        if not os.path.lexists(folder):
            journal.sync(os.path.dirname(folders.make_own_dir(folder, 0o700)))
        return folders.make_own_dir(folder, 0o700)

    @contextlib.contextmanager
    def marking(self, uid: int, name: str, sync: bool = False) -> Iterator[None]:
        """Store the record inside this. Raises OSError or JobacctError, at its start, if there can be no marker."""
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(Marker(uid, name, self.make(self.folder)).renewed())
                if sync:
                    journal.sync(self.folder)
            except (OSError, JobacctError):
                held.enter_context(Marker(uid, name, self.make(self.spare)).renewed())
            yield

    def markers(self) -> list[Marker]:
        return sorted(self._markers_in(self.folder) + self._markers_in(self.spare))

    def empty_spare(self) -> None:
        """The spare folder does not outlast a restart. Raises OSError or JobacctError while there is still no room."""
        self.take(self._markers_in(self.spare))

    def take(self, markers: list[Marker]) -> None:
        """Move these here from another folder."""
        stamps = {marker: marker.stamp() for marker in markers}
        for marker in stamps:
            with marker._replace(folder=self.make(self.folder)).renewed():
                pass
        if stamps:
            journal.sync(self.folder)
        for marker, stamp in stamps.items():
            marker.remove(stamp)

    def note_delivery(self) -> None:
        open(self._delivered, "wb").close()

    def delivered_unix_s(self) -> float | None:
        """When the destination last took a step from here."""
        with contextlib.suppress(OSError):
            return os.stat(self._delivered).st_mtime
        return None

    def _markers_in(self, folder: str) -> list[Marker]:
        names = os.listdir(folder) if folders.is_dir_of(folder, os.geteuid()) else ()
        parts = (name.partition(".") for name in names if _MARKER.fullmatch(name))
        return [Marker(int(uid), name, folder) for uid, _, name in parts]


class Unsent:
    """The names of one user's steps that the hub has yet to get. The outbox is read at the first question."""

    def __init__(self, uid: int) -> None:
        self._uid = uid

    @cached_property
    def _markers(self) -> dict[object, Marker]:
        return {marker.name: marker for marker in Outbox.of_hub().markers() if marker.uid == self._uid}

    def __contains__(self, name: object) -> bool:
        return name in self._markers

    def give_up(self, name: str) -> None:
        """The step has been dropped all the same."""
        if marker := self._markers.get(name):
            marker.remove(marker.stamp())
