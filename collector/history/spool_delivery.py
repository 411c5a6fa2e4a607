"""Copies finished steps to the cluster's shared spool folder.

A copy is a journal file of one frame, renamed into SPOOL/history/UID (root's collectors) or SPOOL/history-UID.
The spool folder itself is never made: if it is missing, its file system is away.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

from jobacct.collector.core.errors import JobacctError, UnavailableError
from jobacct.collector.history import journal
from jobacct.collector.history.delivery import AwayError, Outgoing
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.notices import prune_files
from jobacct.collector.history.places import shared_place

_PRUNE_ONE_IN = 64


class SpoolDelivery:
    patience_s, rest_s, longest_pause_s = 10.0, 0.0, 10.0
    idle_s: float | None = None

    def __init__(self, spool: str, policy: Policy, warn: Callable[[str], None]) -> None:
        self.name = f"the spool folder {spool}"
        self.taken = self.refused = 0
        self._spool, self._policy, self._warn = spool, policy, warn

    def deliver(self, steps: Iterable[Outgoing]) -> None:
        problems: dict[int, str] = {}  # by user
        for step in steps:
            uid = step.record.uid or 0
            try:
                if uid not in problems:
                    self._put(uid, step)
                    self.taken += 1
                    step.settled()
            except (OSError, JobacctError) as error:
                cause = error.cause if isinstance(error, JobacctError) else error  # its fix is for the state folder
                problems[uid] = f"{self.name} cannot be written ({cause})"
                if not os.path.isdir(self._spool):
                    raise AwayError(problems[uid]) from error
        if problems:
            raise UnavailableError(next(iter(problems.values())))

    def close(self) -> None:
        """Nothing stays open."""

    def _put(self, uid: int, step: Outgoing) -> None:
        name, details = journal.step_name(step.record), dict(step.details)
        rows = details.pop("rows")
        data = journal.frame(journal.new_entry(step.record, details, rows, 0, Policy()))
        with self._open_folder(uid) as (folder, path):
            mode = 0o600 if os.fstat(folder).st_uid == uid else 0o640
            marked = mode | journal.GOES_FIRST * step.record.unverified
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
