"""The hub's folder and its DuckDB file: one writer at a time, and readers that each see one moment."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator

import duckdb

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.text import clipped, format_bytes
from jobacct.collector.history import journal
from jobacct.collector.host import folders
from jobacct.collector.hub import schema
from jobacct.collector.hub.access import TooBusyError
from jobacct.collector.usage import duck
from jobacct.collector.usage.duck import Cursor

LONGEST_QUERY_S = 300
_GRACE_S = 3  # for the queries that run when the file is to be replaced
_ROWS_A_GROUP = 32768  # a checkpoint may write the last group anew
_RESERVE_BYTES, _RESERVE_SHARE = 1 << 30, 0.05  # the less of the two is left free, for checkpoints and for upkeep
# After one of these DuckDB may serve nothing more until the file is opened again.
_BREAKING = (duckdb.FatalException, duckdb.InternalException, duckdb.IOException, duckdb.TransactionException)


def attach(sql: Cursor, path: str, name: str) -> None:
    sql.execute(f"ATTACH {duck.quoted(path)} AS {name} (TYPE duckdb, ROW_GROUP_SIZE {_ROWS_A_GROUP})")


def first_line(error: Exception) -> str:
    return clipped(str(error).partition("\n")[0], 300)


class HubStore:
    """Safe from any thread. DuckDB's errors come out as UnavailableError."""

    def __init__(self, folder: str) -> None:
        self.folder, self.path = folder, os.path.join(folder, "hub.duckdb")
        self._scratch = os.path.join(folder, "scratch")
        self._writer, self._changed = threading.RLock(), threading.Condition()
        self._cursors: set[Cursor] = set()
        self._held = threading.local()
        self._sql: Cursor | None = None
        self._is_broken = self._is_closed = False
        self._lock = _claim(folder)
        try:
            shutil.rmtree(self._scratch, ignore_errors=True)
            os.mkdir(self._scratch, 0o700)
            with self.reading():
                pass
        except BaseException as error:
            self.close()
            if isinstance(error, UnavailableError) and not error.fix:
                fix = f"if it is damaged, move {folder} aside, start the hub, and restore a backup"
                raise UnavailableError(error.cause, fix) from error
            raise

    def close(self) -> None:
        """Queries are cut short. A write that is cut short was never acknowledged."""
        with self._changed:
            self._is_closed = True
            self._cut_short()
        os.close(self._lock)

    def _cut_short(self) -> None:
        while self._cursors:
            self._is_broken = True
            for cursor in self._cursors:
                cursor.interrupt()
            self._changed.wait(0.1)
        self._disconnect()

    @contextlib.contextmanager
    def reading(self, limit_s: float | None = LONGEST_QUERY_S) -> Iterator[Cursor]:
        with self.cursor() as sql:
            timer = threading.Timer(limit_s or 0, sql.interrupt)
            if limit_s:
                timer.start()
            try:
                sql.begin()
                yield sql
            except (duckdb.InterruptException, duckdb.OutOfMemoryException) as error:
                if self._is_closed:
                    raise
                if self._is_broken:
                    raise TooBusyError("its database is being replaced", "ask again") from error
                cause = "the hub's memory" if isinstance(error, duckdb.OutOfMemoryException) else f"{limit_s} s"
                raise InputError(f"the answer needs more than {cause}", "ask about fewer jobs") from error
            finally:
                timer.cancel()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Cursor]:
        """One transaction, which is on the disk when this ends."""
        with self._writer, self.cursor() as sql:
            sql.begin()
            yield sql
            sql.commit()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Only this thread can write meanwhile."""
        with self._writer:
            yield

    @contextlib.contextmanager
    def cursor(self) -> Iterator[Cursor]:
        """With no transaction. What it has not committed is undone."""
        is_nested = getattr(self._held, "cursor", False)
        try:
            with self._changed:
                self._changed.wait_for(lambda: is_nested or not (self._is_broken and self._cursors))
                if self._is_closed:
                    raise UnavailableError("it is stopping")
                if not self._cursors and (self._is_broken or not self._sql):
                    self._connect()
                assert self._sql
                self._cursors.add(sql := self._sql.cursor())
            try:
                self._held.cursor = True
                sql.execute("USE hub")
                yield sql
            finally:
                self._held.cursor = is_nested
                with self._changed:
                    self._cursors.remove(sql)
                    self._changed.notify_all()
                    sql.close()
        except duckdb.Error as error:
            self._is_broken |= isinstance(error, _BREAKING) and not self._works()
            raise UnavailableError(f"{self.path} failed ({first_line(error)})") from error

    def _works(self) -> bool:
        """A reader's scratch file can fail too, which is no reason to make everybody wait."""
        with self._changed, contextlib.suppress(duckdb.Error):
            if self._sql:
                return bool(self._sql.execute("SELECT count(*) FROM hub.facts").fetchall())
        return False

    def replace(self, path: str) -> None:
        """Put a detached file of the scratch folder in the place of the database. Call it while `paused`."""
        journal.sync(path)
        with self.cursor() as sql:  # so that the old file is whole without its log, if we are killed in between
            sql.execute("FORCE CHECKPOINT hub")
        with self._changed:
            self._is_broken = True  # which holds back new readers
            self._changed.wait_for(lambda: not self._cursors, _GRACE_S)
            self._cut_short()
            if os.path.exists(log := f"{self.path}.wal") and os.path.getsize(log):
                raise UnavailableError(f"{log} could not be written back", "make room on its disk")
            journal.remove([log])
            journal.sync(self.folder)
            os.rename(path, self.path)
            journal.sync(self.folder)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """A new folder on the database's file system. A file in it that is open can still be read afterwards."""
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield folder

    def check_room(self, needed_bytes: int = 0) -> None:
        if (lack := needed_bytes + self._reserve_bytes() - shutil.disk_usage(self.folder).free) > 0:
            raise UnavailableError(f"the disk of {self.folder} is full", f"free {format_bytes(lack)} or more")

    def check_room_for_records(self) -> None:
        """They can also go where expired ones were, since the file never shrinks. Its log still needs the disk."""
        try:
            self.check_room()
        except UnavailableError:
            with self.reading() as sql:
                query = "SELECT free_blocks * block_size FROM pragma_database_size() WHERE database_name = 'hub'"
                [(reusable,)] = sql.execute(query).fetchall()
            self.check_room(-min(reusable // 2, self._reserve_bytes() // 2))

    def _reserve_bytes(self) -> int:
        return min(_RESERVE_BYTES, int(_RESERVE_SHARE * shutil.disk_usage(self.folder).total))

    def _connect(self) -> None:
        self._disconnect()
        if not os.path.lexists(self.path):
            self._create()
        sql = duck.connect(os.path.join(self._scratch, "spill"))
        try:
            attach(sql, self.path, "hub")
            sql.execute("USE hub")
            schema.prepare(sql, self.path)
        except BaseException:
            sql.close()
            raise
        self._sql = sql

    def _create(self) -> None:
        """Elsewhere, since a kill would leave a file that cannot be told from one that is damaged."""
        with self.scratch() as folder:
            with duck.connect(folder) as sql:
                attach(sql, path := os.path.join(folder, "new.duckdb"), "hub")
                sql.execute("USE hub")
                schema.prepare(sql, path)
                sql.execute("CHECKPOINT hub")
            os.rename(path, self.path)
        journal.sync(self.folder)

    def _disconnect(self) -> None:
        sql, self._sql, self._is_broken = self._sql, None, False
        self._changed.notify_all()
        if sql:
            with contextlib.suppress(duckdb.Error):  # what it cannot write back stays in the log
                sql.close()


def _claim(folder: str) -> int:
    """The folder, closed to all others and locked."""
    try:
        fd = os.open(folders.make_own_dir(folder, 0o700), os.O_RDONLY | os.O_DIRECTORY)
    except UnavailableError as error:
        raise UnavailableError(error.cause, "fix that, or name another folder in hub_dir") from error
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise UnavailableError(f"another hub is using {folder}", "stop it, or give this one its own hub_dir") from None
    if not os.path.lexists(os.path.join(folder, "hub.duckdb")) and set(os.listdir(fd)) - {"scratch", "lost+found"}:
        os.close(fd)
        raise UnavailableError(f"{folder} has other files and no hub.duckdb", "name an empty folder in hub_dir")
    os.fchmod(fd, 0o700)
    return fd
