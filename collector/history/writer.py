"""Writes one step to the history."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jobacct.collector.core.errors import JobacctError, UnavailableError
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Process, StepRecord
from jobacct.collector.history import journal as spool
from jobacct.collector.history.offspring import Offspring, Row
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.series import Point, Series
from jobacct.collector.host import procfs
from jobacct.collector.host.errand import Errand

if TYPE_CHECKING:
    from jobacct.collector.history.store import Store

DEFAULT_MAX_AGE_DAYS = 365.0
DEFAULT_MAX_BYTES = 1 << 30
LONGEST_WAIT_S = 10  # samples that are this far apart are all checkpointed

_CHUNK_ROWS = 500
# Opening the database costs more than a very short step does, so those wait in the spool and go in together.
_SHORT_STEP_S = 1.0
_BATCH = 32
_MOVER_PATIENCE_S = 20


class HistoryWriter(Observer):
    """Keeps one step. Until `finished` it only appends to the step's own files, so it waits for no lock.

    Only `finished` raises for want of a place to write, as an earlier error would end the calls that may yet succeed.
    Starting a step that is already in the spool takes it up again, with its series and tree. Retention is for each
    user, and 0 turns a limit off. Between `started` and `finished`, a write that takes longer than `patience_s` goes on
    in the background, and what comes meanwhile is held in memory.
    """

    def __init__(
        self,
        max_age_days: float = DEFAULT_MAX_AGE_DAYS,
        max_bytes: int = DEFAULT_MAX_BYTES,
        patience_s: float | None = None,
    ) -> None:
        self._max_age_days = max_age_days
        self._max_bytes = max_bytes
        self._name = ""
        self._supersedes = False  # what another writer left in the spool, which may be final: a guess of LOST
        self._reopened = False
        self._files: dict[str, spool.FrameFile] = {}
        self._tree: spool.FrameFile | None = None
        self._series = Series()
        self._offspring = Offspring()
        self._next_checkpoint = 0.0
        self._unwritten: StepRecord | None = None
        self._errand = Errand(patience_s)
        self._refused: list[Row] = []  # by the disk

    def reopen(self, record: StepRecord) -> None:
        """Before `started`, for a step that was given up as LOST but still runs: go on from its series and tree."""
        self._place = place_to_write(record.uid)
        store = self._store()
        with contextlib.suppress(OSError, JobacctError, TypeError, ValueError), store.lock(_MOVER_PATIENCE_S):
            self._begin(record)
            if not self._supersedes:  # it has been moved to the database
                details = store.details(self._name)
                rows = details["rows"]
                self._series = Series([Point(*point) for point in details["series"]])
                self._offspring = Offspring(len(rows), details["folds"])
                for first in range(0, len(rows), _CHUNK_ROWS):
                    self._tree_file().append(spool.pack(rows[first : first + _CHUNK_ROWS]))
            self._reopened = True
            self._write(self._payload(record), final=False)
            store.withdraw_lost(self._name)

    def started(self, record: StepRecord) -> None:
        self._begin(record)
        self._checkpoint(self._payload(record))

    def sampled(self, record: StepRecord) -> None:
        self._begin(record)
        self._series.add(record)
        self._unwritten = record
        if (now := time.monotonic()) >= self._next_checkpoint:
            self._next_checkpoint = now + min((record.elapsed_s or 0) / 20, LONGEST_WAIT_S)
            self.paused()

    def paused(self) -> None:
        if self._unwritten and self._can_write():
            payload, self._unwritten = self._payload(self._unwritten), None
            self._errand.run(lambda: self._checkpoint(payload))

    def processes_ended(self, processes: Sequence[Process]) -> None:
        offspring = self._offspring
        for process in processes:
            offspring.add(process)
            if len(offspring.rows) >= _CHUNK_ROWS and self._name and self._can_write():
                self._write_chunk()

    def finished(self, record: StepRecord) -> None:
        self._begin(record)
        if record.state != "LOST" and record.end_unix_s is not None:  # or the figures are of an unknown time
            self._series.add(record)
        self._errand.wait()
        self._fold_refused()
        with contextlib.ExitStack() as held:
            if self._supersedes:  # whoever is moving that to the database will then remove the step's files
                with contextlib.suppress(OSError, JobacctError, ImportError):
                    held.enter_context(self._store().lock(_MOVER_PATIENCE_S))
                if record.state == "LOST" and self._has_true_end():  # it came after the caller read the checkpoint
                    return
            self._write_final(record)
        with contextlib.suppress(OSError, JobacctError, ImportError):  # the record is safe in the spool
            if (record.elapsed_s or 0) >= _SHORT_STEP_S or self._batch_is_due():
                self._store().take_in(quickly=True)

    def _store(self) -> "Store":
        from jobacct.collector.history.store import Store

        return Store(self._place)

    def _has_true_end(self) -> bool:
        with contextlib.suppress(OSError):
            if entry := spool.latest_entry((self._place.folder, self._place.spare), self._name):
                return entry["record"].get("state", "LOST") not in (*spool.LIVE_STATES, "LOST")
        return False

    def _write_final(self, record: StepRecord) -> None:
        try:
            file = self._write(self._payload(record), final=True)
        except UnavailableError:
            self._series, self._offspring = Series(), Offspring()  # the bare record may fit in the reserved room
            file = self._write(self._payload(record), final=True)
        with contextlib.suppress(OSError):  # a reading command finds the final frame under either name
            os.rename(file.path, file.path.removesuffix(spool.OPEN) + spool.DONE)

    def _begin(self, record: StepRecord) -> None:
        if self._name:
            return
        self._name = spool.step_name(record.node, record.job, record.step, record.start_unix_s)
        self._place = place = place_to_write(record.uid)
        self._boot = procfs.boot_id()
        for folder in (place.folder, place.spare):
            if any(os.path.exists(f"{folder}/{self._name}{end}") for end in (spool.OPEN, spool.DONE)):
                self._supersedes = True
                with contextlib.suppress(OSError, JobacctError, TypeError, ValueError):
                    place.prepare(folder)
                    self._resume(folder)

    def _resume(self, folder: str) -> None:
        if (entry := spool.latest_entry((folder,), self._name)) is None:
            return
        chunks, self._reopened = self._tree_file().count, entry.get("reopened", False)
        self._series = Series([Point(*point) for point in entry["details"].get("series", ())])
        self._offspring = Offspring(chunks * _CHUNK_ROWS, entry["details"].get("folds", ()))
        if chunks <= entry["chunks"]:
            self._offspring.rows = entry["rows"]

    def _tree_file(self) -> spool.FrameFile:
        if self._tree is None:
            place = self._place
            place.prepare(place.folder)
            self._tree = spool.FrameFile(os.path.join(place.folder, self._name + spool.TREE), place.file_mode)
        return self._tree

    def _can_write(self) -> bool:
        """If so, the last write has ended, and its outcome is in the tree."""
        if self._errand.busy:
            return False
        self._fold_refused()
        return True

    def _fold_refused(self) -> None:
        rows, self._refused = self._refused, []
        self._offspring.fold_rows(rows)

    def _write_chunk(self) -> None:
        """With all the rows in hand, since a reader drops a checkpoint's rows once another chunk follows it."""
        rows, self._offspring.rows = self._offspring.rows, []
        payload = spool.pack(rows)

        def write() -> None:
            try:
                self._tree_file().append(payload)
            except (OSError, JobacctError):
                self._refused = rows

        self._errand.run(write)

    def _payload(self, record: StepRecord) -> bytes:
        entry: spool.Entry = {
            "record": record.to_dict(),
            "details": {"series": self._series.points, "folds": self._offspring.folds()},
            "chunks": self._tree.count if self._tree else 0,
            "rows": self._offspring.rows,
            "host": os.uname().nodename,
            "boot": self._boot,
            "written": time.time(),
            "max_age_days": self._max_age_days,
            "max_bytes": self._max_bytes,
            "reopened": self._reopened,
        }
        return spool.pack(entry)

    def _checkpoint(self, payload: bytes) -> None:
        with contextlib.suppress(UnavailableError):
            self._write(payload, final=False)

    def _write(self, payload: bytes, final: bool) -> spool.FrameFile:
        place, causes = self._place, []
        for folder in (place.folder, place.spare):
            try:
                if folder not in self._files or not os.path.exists(self._files[folder].path):
                    place.prepare(folder)
                    path = os.path.join(folder, self._name + spool.OPEN)
                    self._files[folder] = spool.FrameFile(path, place.file_mode)
                file = self._files[folder]
                if final:
                    file.append(payload)
                else:
                    file.checkpoint(payload)
                return file
            except OSError as error:
                causes.append(f"cannot write in {folder}: {error.strerror}; make room there or set JOBACCT_STATE_DIR")
            except JobacctError as error:
                causes.append(str(error))
        raise UnavailableError(f"the step is not in the history: {causes[0]}")

    def _batch_is_due(self) -> bool:
        place = self._place
        if not os.path.exists(place.database):
            return True
        return sum(name.endswith(spool.DONE) for name in os.listdir(place.folder)) >= _BATCH
