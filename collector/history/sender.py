"""Copies finished steps from this node's history to the cluster's shared spool folder.

A step that is owed has a marker beside the history, outbox-KEEPER-SPOOL_SUM/UID.NAME, which outlasts a crash.
Its copy is a spool file of one frame, renamed into SPOOL/history/UID (root's collectors) or SPOOL/history-UID.
The spool folder itself is never made: if it is missing, its file system is away.
"""

import contextlib
import os
import re
import stat
import threading
import time
import zlib
from collections.abc import Container
from typing import Any

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import JobacctError, UnavailableError
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history import journal as spool
from jobacct.collector.history.database import Selection
from jobacct.collector.history.places import place_to_write, shared_place
from jobacct.collector.history.store import Store
from jobacct.collector.host import folders

_PATIENCE_S = 10
_FORGET_S = 86400
_PRUNE_ONE_IN = 64
_DEBT = re.compile(r"(\d+)\.(([^.]+)\..+\.(\d+\.\d+))", re.ASCII)  # the uid, and the name with its job and start


class _UnreadableError(Exception):
    """The history cannot give one step, which says nothing of the spool folder or of the others."""


def debt_of(record: StepRecord) -> str:
    return f"{record.uid}.{spool.step_name(record.node, record.job, record.step, record.start_unix_s)}"


def _copy_of(store: Store, name: str, record: dict[str, Any]) -> bytes:
    """Without the parts of its series and tree that are damaged, since waiting will not mend them."""
    store.warnings.clear()
    details = store.details(name)
    if passing := [warning for warning in store.warnings if "damaged" not in warning]:
        raise _UnreadableError(passing[0])
    entry = {"record": record, "rows": details.pop("rows"), "details": details, "written": time.time()}
    entry |= {"chunks": 0, "host": "", "boot": "", "max_age_days": 0, "max_bytes": 0}
    return spool.frame(spool.pack(entry))


class Outbox:
    def __init__(self, settings: Settings) -> None:
        assert settings.spool
        self._settings, self._spool = settings, os.path.abspath(settings.spool)
        name = f"outbox-{os.geteuid()}-{zlib.crc32(os.fsencode(self._spool)):08x}"
        self._folder = os.path.join(folders.state_dir(), name)
        self._marking = threading.Lock()

    def owe(self, record: StepRecord) -> None:
        path = os.path.join(folders.make_own_dir(self._folder, 0o700), debt_of(record))
        with self._marking, open(path, "ab") as marker:
            marker.write(b".")  # so that a sender who has read an older record does not clear the debt

    def debts(self) -> list[str]:
        try:
            return sorted(filter(_DEBT.fullmatch, os.listdir(self._folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def send(self, running: Container[str] = ()) -> str | None:
        """Copy all that has ended, and return what went wrong, if anything. It hangs if the file server does."""
        problem, unreadable, failed_users = None, None, set()
        for debt in self.debts():
            try:
                if debt not in running and debt.partition(".")[0] not in failed_users:
                    self._send(debt)
            except _UnreadableError as error:
                label = ".".join(debt.split(".")[1:3])
                unreadable = unreadable or f"step {label} cannot be copied to the spool folder ({error})"
            except (OSError, JobacctError) as error:
                failed_users.add(debt.partition(".")[0])
                problem = problem or f"the spool folder {self._spool} cannot be written ({error})"
                if not os.path.isdir(self._spool):
                    break
        return problem or unreadable

    def send_now(self, record: StepRecord) -> str | None:
        """For a collector that is about to exit: this step, and any that earlier ones could not send."""
        problems: list[str | None] = [f"the spool folder {self._spool} does not answer"]
        try:
            self.owe(record)
        except (OSError, JobacctError) as error:
            return f"the step is not in the spool folder: {error}"
        sender = threading.Thread(target=lambda: problems.append(self.send()), daemon=True)
        sender.start()
        sender.join(_PATIENCE_S)
        if (problem := problems[-1]) and debt_of(record) in self.debts():
            return f"{problem}; the step is kept here, and the next run with it will send it"
        return problem

    def _send(self, debt: str) -> None:
        match, marker = _DEBT.fullmatch(debt), os.path.join(self._folder, debt)
        assert match
        uid, name, job, start = int(match[1]), match[2], match[3], float(match[4])
        try:
            owed = os.stat(marker)
        except FileNotFoundError:  # with a shared home, another node may have sent it
            return
        store = Store(place_to_write(uid))
        record = store.records(Selection(frozenset([job]), start - 1, start + 1)).get(name)
        if isinstance(record, dict):
            if record.get("state") in spool.LIVE_STATES:
                return
            self._put(uid, name + spool.DONE, _copy_of(store, name, record))
        elif owed.st_mtime > time.time() - _FORGET_S:
            if store.warnings:
                raise _UnreadableError(store.warnings[0])
            return
        with self._marking, contextlib.suppress(FileNotFoundError):
            if os.stat(marker).st_size == owed.st_size:
                os.unlink(marker)

    def _put(self, uid: int, name: str, data: bytes) -> None:
        folder, draft = self._open_folder(uid), f".{os.urandom(8).hex()}"
        try:
            owner = os.fstat(folder).st_uid
            flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if owner == uid else 0o640
            with open(os.open(draft, flags, mode, dir_fd=folder), "wb") as file:
                if owner != os.geteuid():
                    os.fchown(file.fileno(), owner, -1)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            if os.urandom(1)[0] % _PRUNE_ONE_IN == 0:
                with contextlib.suppress(OSError):  # another node is at it too
                    self._prune(folder)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise
        finally:
            os.close(folder)

    def _open_folder(self, uid: int) -> int:
        os.stat(self._spool + "/")
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        place = shared_place(self._spool, uid, os.geteuid())
        try:
            place.prepare(place.folder)
        except UnavailableError as error:  # its advice is for the state folder
            raise UnavailableError(str(error).partition(";")[0]) from error
        if place.keeper == uid or os.stat(place.folder).st_mode & stat.S_IRGRP:
            return os.open(place.folder, flags)
        # No POSIX ACLs here, as on NFSv4. Only a folder of the user's own is closed to others and open to them.
        with contextlib.suppress(OSError):
            os.rmdir(place.folder)
        path = shared_place(self._spool, uid, uid).folder
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        folder = os.open(path, flags)
        try:
            if (owner := os.fstat(folder).st_uid) not in (0, uid):
                raise UnavailableError(f"{path} belongs to another user; remove it")
            if owner == 0:
                os.fchown(folder, uid, -1)
        except BaseException:
            os.close(folder)
            raise
        return folder

    def _prune(self, folder: int) -> None:
        """The history's own limits of age and size. A draft that a crash left goes after a day."""
        max_age_s, max_bytes = self._settings.history_max_age_days * 86400, self._settings.history_max_bytes
        with os.scandir(folder) as entries:
            files = [(entry.stat(follow_symlinks=False), entry.name) for entry in entries]
        used = 0
        for info, name in sorted(files, key=lambda file: -file[0].st_mtime):
            age_s = time.time() - info.st_mtime
            too_much = 0 < max_age_s < age_s or 0 < max_bytes < used
            if too_much if name.endswith(spool.DONE) else name.startswith(".") and age_s > _FORGET_S:
                os.unlink(name, dir_fd=folder)
            used += info.st_size
