"""A place's database file: who may write it and when, and what happens when it is damaged."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

from jobacct.collector.history import journal
from jobacct.collector.history.database import Database, is_damage, is_mid_write
from jobacct.collector.history.folder_lock import locked
from jobacct.collector.history.notices import Notice
from jobacct.collector.history.places import Place

T = TypeVar("T")

_READ_WAIT_S = 5.0
_WRITE_WAIT_S = 0.2
_PAUSES_S = (0, 0.05, 0.2)


class DatabaseFile:
    """Its methods raise sqlite3.Error, OSError and JobacctError. `warn` hears of damage."""

    def __init__(self, place: Place, writable: bool, warn: Callable[[str], None]) -> None:
        self._place, self._path, self._writable, self._warn = place, place.database, writable, warn
        self._copy: Database | None = None

    def read(self, query: Callable[[Database], T]) -> T:
        """Without the folder's lock, which a user cannot take in root's folder. So a write on another node may show."""
        if self._copy:
            return query(self._copy)
        damaged = False
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            try:
                with contextlib.closing(Database(self._path, writable=False, wait_s=_READ_WAIT_S)) as database:
                    before, answer = database.revision(), query(database)
                    if database.revision() == before or pause_s == _PAUSES_S[-1]:
                        return answer
            except sqlite3.Error as error:
                if not ((damaged := is_damage(error)) or is_mid_write(error)):
                    raise
        if self._writable:
            with contextlib.suppress(OSError, sqlite3.Error):  # perhaps for want of room to repair it
                return self.write(query, _READ_WAIT_S)
        from jobacct.collector.history.salvage import private_copy

        self._copy, salvaged = private_copy(self._path, damaged)
        if salvaged:
            self._warn(f"{self._path} is damaged and has yet to be repaired; in a copy of it, {salvaged}")
        return query(self._copy)

    def write(self, work: Callable[[Database], T], patience_s: float = 0, repair: bool = True) -> T:
        """In one transaction, which is on the disk when this returns."""

        def transact() -> T:
            with contextlib.closing(Database(self._path, writable=True, wait_s=_WRITE_WAIT_S)) as database:
                with database.transaction():
                    answer = work(database)
                    check_lock()
                return answer

        self._place.prepare(self._place.folder)
        with locked(f"{self._path}.lock", patience_s) as check_lock:
            if not os.path.lexists(self._path):
                self._replace(lambda _: check_lock())
            try:
                return transact()
            except sqlite3.Error as error:
                if not (repair and is_damage(error)):
                    raise
            self._replace(lambda new: self._repair(new, check_lock))
            return transact()

    def _replace(self, prepare: Callable[[Database], None]) -> None:
        """The new file takes the name only when it is whole, so an empty one is always damage."""
        draft = f"{self._path}.new"
        try:
            journal.remove([f"{draft}-journal", draft])
            with contextlib.closing(Database.create(draft, self._place.file_mode)) as database:
                prepare(database)
            journal.remove([f"{self._path}-journal"])  # SQLite would play it back into the new file
            os.rename(draft, self._path)
            journal.sync(self._place.folder)
        finally:
            journal.remove([f"{draft}-journal", draft])

    def _repair(self, new: Database, check_lock: Callable[[], None]) -> None:
        from jobacct.collector.history.salvage import salvage

        salvaged, now = salvage(self._path, new), time.time()
        subject = f"damaged-{now:.6f}"
        text = f"{self._path} was damaged: {salvaged}. The old file is {self._path}.{subject}"
        harmless = salvaged.certain and not salvaged.lost and not salvaged.bare
        check_lock()
        os.link(self._path, f"{self._path}.{subject}")
        with contextlib.suppress(FileNotFoundError):
            os.link(f"{self._path}-journal", f"{self._path}.{subject}-journal")
        with journal.opened(self._place.folder) as folder:
            Notice(text, now, now + journal.DAY_S * (1 if harmless else 365)).post(
                folder, subject, self._place.file_mode
            )
        self._warn(text)
