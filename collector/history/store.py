"""One place's steps: those in its spool files and those in its database, and the move from the first to the second."""

import contextlib
import fcntl
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history import journal as spool
from jobacct.collector.history.database import Database, Selection, is_damage, span
from jobacct.collector.history.places import DATABASE, Place
from jobacct.collector.host import procfs

T = TypeVar("T")

_READ_WAIT_S = 5.0
_WRITE_WAIT_S = 0.2
_MOST_IN_A_HURRY = 256
_LEFTOVER_AGE_S = 3600
_REBOOT_NOTE = "The node restarted while the step ran: these figures are from its last checkpoint."


class Store:
    """What cannot be read is left out, and named in `warnings`."""

    def __init__(self, place: Place, read_only: bool = False) -> None:
        self.place = place
        self.warnings: list[str] = []
        self._writable = place.keeper == os.geteuid() and not read_only and not place.shared
        self._boot = procfs.boot_id()

    @property
    def _folders(self) -> tuple[str, ...]:
        return tuple(filter(self._is_keepers, dict.fromkeys((self.place.folder, self.place.spare))))

    def _is_keepers(self, folder: str) -> bool:
        try:
            keeper = self.place.keeper
            return os.stat(folder + "/").st_uid == keeper and os.lstat(folder).st_uid in (0, keeper)
        except OSError:
            return False

    def records(self, selection: Selection) -> dict[str, Any]:
        """Plain, unchecked records by name."""
        found: dict[str, Any] = {}
        reopened = set()
        # The spool first: a file that has gone by the time we read it is in the database by then.
        for name in self._names(spool.OPEN, spool.DONE):
            if self._may_be_selected(name, selection) and (entry := self._entry(name)):
                record = entry["record"]
                start, end = span(record)
                end = time.time() if _is_live(record) else end
                if end >= (selection.since or 0) and (selection.until is None or start <= selection.until):
                    found[name] = record
                if entry.get("reopened"):
                    reopened.add(name)
        for name, text in self._read(lambda database: database.records(selection)) or ():
            if name not in found or _is_live(found[name]) or found[name]["state"] == "LOST":
                try:
                    record = json.loads(text)
                    if name not in reopened or record["state"] != "LOST":
                        found[name] = record
                except (ValueError, TypeError, KeyError, RecursionError):
                    self.warnings.append(f"a record in {self.place.database} is damaged, and was left out")
        return found

    def _may_be_selected(self, name: str, selection: Selection) -> bool:
        """Without opening the file, since a shared folder holds a year of them. The slack is for its server's clock."""
        if selection.jobs is not None:
            return name.partition(".")[0] in selection.jobs
        with contextlib.suppress(OSError):
            if self.place.shared and selection.since:
                return os.stat(f"{self.place.folder}/{name}{spool.DONE}").st_mtime >= selection.since - 3600
        return True

    def details(self, name: str) -> dict[str, Any]:
        """One step's plain, unchecked "series", "folds" and "rows"."""
        entry = self._entry(name)
        parts = list(self._parts(name, entry)) if entry else []
        # If the step was taken in meanwhile, its tree file may have gone before we read it.
        parts = self._read(lambda database: database.parts(name)) or parts
        details: dict[str, Any] = {"series": [], "folds": [], "rows": []}
        for number, part in enumerate(parts):
            try:
                if number:
                    details["rows"] += spool.unpack(part)
                else:
                    details.update(spool.unpack(part))
            except (ValueError, TypeError):
                self.warnings.append("a part of the step's series or tree is damaged, and was left out")
        return details

    def take_in(self, quickly: bool = False) -> None:
        """Move finished steps from the spool to the database. What cannot be moved now stays, and is read there."""
        names = self._names(spool.DONE)[:_MOST_IN_A_HURRY] if quickly else self._names(spool.OPEN, spool.DONE)
        if not self._writable or not names:
            return
        with contextlib.suppress(OSError, JobacctError), self.lock():
            for first in range(0, len(names), _MOST_IN_A_HURRY):
                entries = {name: self._entry(name) for name in names[first : first + _MOST_IN_A_HURRY]}
                final = {name: entry for name, entry in entries.items() if entry and not _is_live(entry["record"])}
                if final and not self._move(final):
                    return
            if not quickly:
                self._sweep()

    def withdraw_lost(self, name: str) -> None:
        """Drop the LOST record of a step that has a checkpoint in the spool again. Needs the lock."""
        for folder in self._folders:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, name + spool.DONE))
        with contextlib.suppress(sqlite3.Error), contextlib.closing(self._open_to_write()) as database:
            database.delete_lost(name)

    def _move(self, entries: dict[str, spool.Entry]) -> bool:
        newest = max(entries.values(), key=lambda entry: entry["written"])
        for _ in range(2):
            try:
                with contextlib.closing(self._open_to_write()) as database, database.transaction():
                    for name, entry in entries.items():
                        if entry.get("reopened"):  # a reader's lock may have kept it from being withdrawn
                            database.delete_lost(name)
                        database.put(name, entry["record"], self._parts(name, entry))
                    database.prune(newest["max_age_days"], newest["max_bytes"])
            except (sqlite3.Error, JobacctError) as error:
                if isinstance(error, sqlite3.Error) and is_damage(error):
                    self._repair()
                    continue
                break
            for name in entries:
                self._remove(name)
            return True
        self._prune_spool(newest["max_bytes"])
        return False

    def _names(self, *suffixes: str) -> list[str]:
        names: set[str] = set()
        for folder in self._folders:
            try:
                names.update(os.path.splitext(file)[0] for file in os.listdir(folder) if file.endswith(suffixes))
            except OSError as error:
                self.warnings.append(f"cannot read {folder}: {error.strerror}; ask root for the steps kept there")
        return sorted(names)

    def _entry(self, name: str) -> spool.Entry | None:
        """A step's checked entry. One that an earlier boot left running reads as LOST."""
        try:
            entry = spool.latest_entry(self._folders, name)
            if entry is None:
                return None
            StepRecord.from_dict(entry["record"])
        except (OSError, InputError):
            self.warnings.append(f"the spool file of step {name} in {self.place.folder} is unreadable")
            return None
        record = entry["record"]
        # A home folder may be shared with other hosts, whose boots say nothing about ours.
        rebooted = entry["host"] == os.uname().nodename and self._boot and entry["boot"] not in ("", self._boot)
        if rebooted and _is_live(record):
            quality = record.setdefault("quality", {})
            quality.update(complete=False, notes=[*quality.get("notes", ()), _REBOOT_NOTE])
            record.update(state="LOST", exit={"code": None, "signal": None})
        return entry

    def _parts(self, name: str, entry: spool.Entry) -> Iterator[bytes]:
        yield spool.pack(entry["details"])
        chunks = 0
        if self.place.folder in self._folders:
            for chunk in spool.read_frames(os.path.join(self.place.folder, name + spool.TREE)):
                chunks += 1
                yield chunk
        if entry["rows"] and chunks <= entry["chunks"]:  # otherwise the next chunk took these rows along
            yield spool.pack(entry["rows"])

    def _paths(self, name: str) -> list[str]:
        # The entries go first: a tree without one is swept up, but an entry without its tree would be taken in again.
        suffixes = (spool.OPEN, spool.DONE, spool.DRAFT, spool.TREE)
        folders = self._folders
        return [os.path.join(folder, name + suffix) for suffix in suffixes for folder in folders]

    def _remove(self, name: str) -> None:
        for path in self._paths(name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _stats(self, name: str) -> list[os.stat_result]:
        stats = []
        for path in self._paths(name):
            with contextlib.suppress(FileNotFoundError):
                stats.append(os.stat(path))
        return stats

    def _sweep(self) -> None:
        """Remove what a collector left when it was killed before its first frame, or a mover before its last unlink."""
        for name in self._names(spool.OPEN, spool.TREE, spool.DRAFT):
            old = all(info.st_mtime < time.time() - _LEFTOVER_AGE_S for info in self._stats(name))
            if old and not any(_has_content(path) for path in self._paths(name) if not path.endswith(spool.TREE)):
                self._remove(name)

    def _prune_spool(self, max_bytes: int) -> None:
        """Hold the spool to the size limit too, or a user could fill root's disk by keeping their database locked."""
        stats = {name: found for name in self._names(spool.DONE) if (found := self._stats(name))}
        used = 0
        for name in sorted(stats, key=lambda name: stats[name][0].st_mtime_ns, reverse=True):
            if max_bytes and used > max_bytes:
                self._remove(name)
            used += sum(info.st_size for info in stats[name])

    @contextlib.contextmanager
    def lock(self, patience_s: float = 0) -> Iterator[None]:
        """Be the only one to change the database's files or to move steps there, or raise BlockingIOError."""
        self.place.prepare(self.place.folder)
        fd = os.open(os.path.join(self.place.folder, "lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            _take_lock(fd, patience_s)
            try:
                yield
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock, and would keep it
        finally:
            os.close(fd)

    def _open_to_write(self) -> Database:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.place.database, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.place.file_mode))
        return Database(self.place.database, writable=True, wait_s=_WRITE_WAIT_S)

    def _repair(self) -> None:
        """Set a damaged database aside, and start a new one from what can be read of it. Needs the lock."""
        aside = f"{self.place.database}.damaged-{time.time():.6f}"
        os.rename(self.place.database, aside)
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.place.database + "-journal", aside + "-journal")
        self.warnings.append(f"{self.place.database} was damaged; what could be read was kept, and the file is {aside}")
        with contextlib.suppress(sqlite3.Error), contextlib.closing(self._open_to_write()) as database:
            database.salvage(aside)

    def _read(self, query: Callable[[Database], T]) -> T | None:
        path = self.place.database
        if self.place.folder not in self._folders or not os.path.exists(path):
            return None
        try:
            try:
                return _ask(path, query, writable=False)
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_READONLY_ROLLBACK:
                    return _ask(path, query, writable=True) if self._writable else self._ask_copy(query)
                if not (is_damage(error) and self._writable):
                    raise
            with self.lock():
                with contextlib.suppress(sqlite3.Error):  # somebody else may have repaired it since
                    return _ask(path, query, writable=False)
                self._repair()
            return _ask(path, query, writable=False)
        except (sqlite3.Error, OSError, JobacctError) as error:
            self.warnings.append(f"cannot read {path} ({error}), so older steps are missing; try again later")
            return None

    def _ask_copy(self, query: Callable[[Database], T]) -> T:
        """A writer died in a transaction, and we may not roll it back: do that to a copy."""
        import shutil
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            for suffix in ("-journal", ""):
                shutil.copyfile(self.place.database + suffix, os.path.join(folder, DATABASE + suffix))
            return _ask(os.path.join(folder, DATABASE), query, writable=True)


def _take_lock(fd: int, patience_s: float) -> None:
    deadline = time.monotonic() + patience_s
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)


def _ask(path: str, query: Callable[[Database], T], writable: bool) -> T:
    with contextlib.closing(Database(path, writable=writable, wait_s=_READ_WAIT_S)) as database:
        return query(database)


def _is_live(record: dict[str, Any]) -> bool:
    return record.get("state", "RUNNING") in spool.LIVE_STATES


def _has_content(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return any(file.read(8))
    return False
