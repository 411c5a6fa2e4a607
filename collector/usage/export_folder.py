"""The folder of an export, which is replaced whole or not at all, and in which nobody else's file is touched.

A new export is written to `new` in a hidden draft. Once it is whole, `old` is made beside that, and each table changes
places by two renames. So a draft that has `old` was killed in between, and the next export finishes the renames.
"""

import contextlib
import os
import re
import shutil
import signal
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.history import folder_lock
from jobacct.collector.host.output import open_folder_of
from jobacct.collector.usage import export_trino
from jobacct.collector.usage.export_stream import EMPTY_MONTH, MONTH, MonthFile
from jobacct.collector.usage.tables import TABLES

_FILE = "jobacct.parquet"
_STATEMENTS = "trino.sql"
_NAMES = (*TABLES, _STATEMENTS)
_LOCK = ".jobacct-lock"
_DRAFT = re.compile(r"\.jobacct-draft-[0-9a-f]{16}")


class ExportDraft:
    """Only its owner may read it, and the group `gid` if there is one, whatever the umask and the folder around it."""

    def __init__(self, draft: str, gid: int | None) -> None:
        self._new, self.scratch, self._gid = f"{draft}/new", f"{draft}/scratch", gid
        self.rows = Counter[str]()  # by table
        for folder in self.scratch, self._new, *(f"{self._new}/{table}" for table in TABLES):
            self._make_folder(folder)

    def add(self, files: Iterable[MonthFile]) -> None:
        for file in files:
            self._make_folder(f"{self._new}/{file.table}/month={file.month}")
            self.write(f"{file.table}/month={file.month}/{_FILE}", file.chunks)
            self.rows[file.table] += file.rows

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        with open(f"{self._new}/{name}", "xb") as file:
            _admit(file.fileno(), self._gid, 0o640)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def _make_folder(self, path: str) -> None:
        os.mkdir(path)
        _admit(path, self._gid, 0o750)


@contextlib.contextmanager
def replacing(path: str, gid: int | None = None) -> Iterator[ExportDraft]:
    """The draft takes the place of the export in `path`, unless the block raises."""
    try:
        with _opened(path, gid) as folder, _locked(folder, path) as check_lock:
            _check_all_is_ours(folder, path)
            _clear_drafts(folder)
            with _new_draft(folder) as draft:
                yield (new := ExportDraft(draft, gid))
                new.write(_STATEMENTS, [os.fsencode(export_trino.declarations(os.path.abspath(path)))])
                check_lock()
                _check_all_is_ours(folder, path)
                if not new.rows.total() and _has_rows(folder):
                    cause = f"no job was found, so the export in {path!r} stays as it is"
                    raise InputError(cause, "check the source, or delete that export first")
                _put_in_place(folder, draft)
    except OSError as error:
        cause = f"cannot export to {path!r}: {error.strerror or error}"
        raise UnavailableError(cause, "put that right, or choose another folder") from error


@contextlib.contextmanager
def _held(name: str, parent: int | None = None) -> Iterator[str]:
    """A path that keeps leading to this folder, whatever others rename or link."""
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)


@contextlib.contextmanager
def _opened(path: str, gid: int | None) -> Iterator[str]:
    """A folder that exists keeps its permissions, and those above a new one get the usual ones."""
    if not path:
        raise InputError("the folder's name is empty", "name one, as in --parquet export")
    with _entered(path, 0o700) as (folder, is_new):
        if is_new:
            _admit(folder, gid, 0o750)
        yield folder


@contextlib.contextmanager
def _entered(path: str, mode: int) -> Iterator[tuple[str, bool]]:
    """The folder, and whether it had to be made."""
    path, is_new = str(PurePath(path)), False  # without any "." or a last "/"
    with contextlib.ExitStack() as stack:
        if not os.path.lexists(above := os.path.dirname(path) or "."):
            stack.enter_context(_entered(above, 0o777))
        parent, name = open_folder_of(path)
        stack.callback(os.close, parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(name or ".", mode, dir_fd=parent)
            is_new = True
        yield stack.enter_context(_held(name or ".", parent)), is_new


@contextlib.contextmanager
def _locked(folder: str, path: str) -> Iterator[Callable[[], None]]:
    try:
        with folder_lock.locked(f"{folder}/{_LOCK}") as check:
            yield check
    except BlockingIOError:
        raise UnavailableError(f"another export is writing to {path!r}", "wait until it has ended") from None


def _check_all_is_ours(folder: str, path: str) -> None:
    if (name := next(_foreign_names(folder), None)) is not None:
        cause = f"{os.path.join(path, name)!r} is in the way, and jobacct did not write it"
        raise InputError(cause, "move it, or export to another folder")


def _has_rows(folder: str) -> bool:
    tables = filter(os.path.isdir, (f"{folder}/{table}" for table in TABLES))
    return any(name != f"month={EMPTY_MONTH}" for table in tables for name in os.listdir(table))


def _foreign_names(folder: str) -> Iterator[str]:
    for table in filter(lambda table: os.path.lexists(f"{folder}/{table}"), TABLES):
        yield from _foreign_below(folder, table, [f"month={MONTH}", re.escape(_FILE)])
    if os.path.lexists(statements := f"{folder}/{_STATEMENTS}"):
        yield from _foreign_below(folder, _STATEMENTS, [])
        with open(statements, errors="replace") as file:
            if file.read(len(export_trino.FIRST_LINE)) != export_trino.FIRST_LINE:
                yield _STATEMENTS


def _foreign_below(folder: str, name: str, levels: list[str]) -> Iterator[str]:
    """`levels` has the pattern of our names at each depth below `name`, which is a file if there is none."""
    if not (stat.S_ISDIR if levels else stat.S_ISREG)(os.lstat(f"{folder}/{name}").st_mode):
        yield name
    elif levels:
        for inner in sorted(os.listdir(f"{folder}/{name}")):
            is_ours = re.fullmatch(levels[0], inner)
            yield from _foreign_below(folder, f"{name}/{inner}", levels[1:]) if is_ours else [f"{name}/{inner}"]


@contextlib.contextmanager
def _new_draft(folder: str) -> Iterator[str]:
    os.mkdir(path := f"{folder}/.jobacct-draft-{os.urandom(8).hex()}", 0o700)
    with _held(path) as draft:
        if os.stat(draft).st_mode & 0o022 or os.listdir(draft):
            raise OSError("somebody else could write to the draft")
        try:
            yield draft
        finally:
            if not _is_half_done(draft):
                shutil.rmtree(path, ignore_errors=True)


def _clear_drafts(folder: str) -> None:
    for path in (f"{folder}/{name}" for name in os.listdir(folder) if _DRAFT.fullmatch(name)):
        info = os.lstat(path)
        if stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid():
            with _held(path) as draft:
                if _is_half_done(draft):
                    _rename_all(_renames(folder, draft))
            shutil.rmtree(path)


def _is_half_done(draft: str) -> bool:
    return os.path.isdir(f"{draft}/old") and any(os.path.lexists(f"{draft}/new/{name}") for name in _NAMES)


def _put_in_place(folder: str, draft: str) -> None:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    try:
        os.mkdir(f"{draft}/old")
        try:
            _rename_all(_renames(folder, draft))
        except OSError:
            with contextlib.suppress(OSError):  # it is empty if every rename was undone
                os.rmdir(f"{draft}/old")
            raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _renames(folder: str, draft: str) -> list[tuple[str, str]]:
    """Those that are still to do."""
    renames = []
    for name in _NAMES:
        if os.path.lexists(new := f"{draft}/new/{name}"):
            renames += [(f"{folder}/{name}", f"{draft}/old/{name}")] * os.path.lexists(f"{folder}/{name}")
            renames.append((new, f"{folder}/{name}"))
    return renames


def _rename_all(renames: list[tuple[str, str]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, target in renames:
            os.rename(source, target)
            undo.callback(os.rename, target, source)
        undo.pop_all()


def _admit(file: str | int, gid: int | None, mode: int) -> None:
    """Without a group, only the owner's part of the mode."""
    if gid is not None:
        os.chown(file, -1, gid)
    os.chmod(file, mode & 0o700 if gid is None else mode)
