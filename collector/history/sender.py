"""Copies finished steps from this node's history to the cluster's shared spool folder.

A pending step has a marker beside the history, outbox-KEEPER-SPOOL_SUM/UID.NAME, which outlasts a crash.
Its copy is a journal file of one frame, renamed into SPOOL/history/UID (root's collectors) or SPOOL/history-UID.
The spool folder itself is never made: if it is missing, its file system is away.
"""

import contextlib
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator

from jobacct.collector.core.errors import JobacctError, UnavailableError, describe_fault
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.database import Version
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.notices import prune_files
from jobacct.collector.history.places import place_to_write, shared_place
from jobacct.collector.history.store import Store
from jobacct.collector.host import folders
from jobacct.collector.host.worker import Worker, signals_blocked

PATIENCE_S = 10
_RETRY_S = 10
_PRUNE_ONE_IN = 64
_MARKER = re.compile(r"\d+\.[^.]+\..+\.\d+\.\d+", re.ASCII)


class _UnreadableError(Exception):
    """The history cannot give one step, which says nothing of the spool folder or of the others."""


class Sender:
    def __init__(self, policy: Policy, warn: Callable[[str], None], lasting: bool = False) -> None:
        """A `lasting` one tries again until it succeeds. Any other leaves that to the next collector."""
        assert policy.spool
        self._policy, self._spool, self._warn, self._lasting = policy, policy.spool, warn, lasting
        name = f"outbox-{os.geteuid()}-{zlib.crc32(os.fsencode(self._spool)):08x}"
        self._folder = os.path.join(folders.state_dir(), name)
        self._worker = Worker("sender", lambda error: warn(describe_fault(error)))
        self._running: set[str] = set()
        self._problem: str | None = None

    def enqueue(self, record: StepRecord) -> None:
        """At a step's start, so that whoever ends it sends it, and again once its final record is stored."""
        marker = f"{record.uid or 0}.{journal.step_name(record)}"
        (self._running.add if record.state in LIVE_STATES else self._running.discard)(marker)
        try:
            self._mark(marker)
        except (OSError, JobacctError) as error:
            self._warn(f"step {record.job}.{record.step} may not reach the spool folder: {error}")

    def send(self, patience_s: float = PATIENCE_S) -> None:
        """Copy all that has ended. Only one that is about to exit waits, and not for long: a file server can hang."""
        with signals_blocked():  # the worker may outlast the wait
            self._worker.submit(self._send_all)
        if not self._lasting and not self._worker.wait(patience_s):
            self._report(f"the spool folder {self._spool} does not answer")

    def pending(self) -> list[str]:
        return sorted(set(filter(_MARKER.fullmatch, folders.names_in(self._folder))) - self._running)

    def _mark(self, marker: str) -> None:
        open(os.path.join(folders.make_own_dir(self._folder, 0o700), marker), "wb").close()

    def _report(self, problem: str | None) -> None:
        if problem != self._problem:
            later = (
                "records are kept here meanwhile"
                if self._lasting
                else "the next run with it will send what is kept here"
            )
            self._warn(f"{problem}; {later}" if problem else "the spool folder is back")
        self._problem = problem

    def _send_all(self) -> None:
        problem, unreadable, failed_users = None, None, set()
        for marker in self.pending():
            uid, _, name = marker.partition(".")
            try:
                if uid not in failed_users:
                    self._send(int(uid), name)
            except _UnreadableError as error:
                unreadable = (
                    unreadable or f"step {name.rsplit('.', 3)[0]} cannot be copied to the spool folder ({error})"
                )
            except (OSError, JobacctError) as error:
                failed_users.add(uid)
                cause = error.cause if isinstance(error, JobacctError) else error  # its fix is for the state folder
                problem = problem or f"the spool folder {self._spool} cannot be written ({cause})"
                if not os.path.isdir(self._spool):
                    break
        self._report(problem or unreadable)
        if self._problem and self._lasting:
            self._worker.submit(self._send_all, _RETRY_S)

    def _send(self, uid: int, name: str) -> None:
        store, marker = Store(place_to_write(uid)), f"{uid}.{name}"
        version, path = store.find(name), os.path.join(self._folder, marker)
        if passing := [problem.text for problem in store.problems if problem.passing and not version]:
            raise _UnreadableError(passing[0])
        while version and version.record.state not in LIVE_STATES:
            self._put(uid, name, store, sent := version)
            with contextlib.suppress(FileNotFoundError):  # with a shared home, another node may have sent it too
                os.unlink(path)
            if sent.record.quality.complete or not (version := store.find(name)) or version.record == sent.record:
                return
            self._mark(marker)  # a better record came meanwhile, and the marker that we removed may have been its
        with contextlib.suppress(FileNotFoundError):
            if not version and os.stat(path).st_mtime < time.time() - journal.DAY_S:
                os.unlink(path)

    def _put(self, uid: int, name: str, store: Store, version: Version) -> None:
        details = store.details(version)
        rows = details.pop("rows")
        data = journal.frame(journal.new_entry(version.record, details, rows, 0, Policy()))
        with self._open_folder(uid) as (folder, path):
            mode = 0o600 if os.fstat(folder).st_uid == uid else 0o640
            marked = mode | journal.GOES_FIRST * version.record.unverified
            journal.write_whole(folder, name + journal.spool_suffix(name), data, marked)
            if os.urandom(1)[0] % _PRUNE_ONE_IN == 0:
                with contextlib.suppress(OSError):  # another node is at it too
                    if news := prune_files(folder, path, self._policy, mode):
                        self._warn(news)

    @contextlib.contextmanager
    def _open_folder(self, uid: int) -> Iterator[tuple[int, str]]:
        os.stat(self._spool + "/")
        place = shared_place(self._spool, uid, os.geteuid())
        if not place.prepare(place.folder):
            # No POSIX ACLs here, as on NFSv4. Only a folder of the user's own is closed to others and open to them.
            with contextlib.suppress(OSError):
                os.rmdir(place.folder)
            place = shared_place(self._spool, uid, uid)
            with contextlib.suppress(FileExistsError):
                os.mkdir(place.folder, 0o700)
        with journal.opened(place.folder, os.O_DIRECTORY | os.O_NOFOLLOW) as folder:
            if (owner := os.fstat(folder).st_uid) not in (0, place.keeper):
                raise UnavailableError(f"{place.folder} belongs to another user, so remove it")
            if owner != place.keeper:
                os.fchown(folder, uid, -1)
            yield folder, place.folder
