"""Writes one step to the history."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jobacct.collector.core.errors import InputError, JobacctError, UnavailableError, describe_fault
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Process, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.journal import FrameFile, Policy
from jobacct.collector.history.offspring import Offspring, Row
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.series import Point, Series
from jobacct.collector.host.folders import names_in
from jobacct.collector.host.worker import Worker

if TYPE_CHECKING:  # imported when needed, since a short step never opens the database
    from jobacct.collector.history.sender import Sender
    from jobacct.collector.history.store import Store

_LONGEST_WAIT_S = 10  # samples that are this far apart are all checkpointed
_CHUNK_ROWS = 500
# Opening the database costs more than a very short step does, so those wait in the journal and go in together.
_SHORT_STEP_S = 1.0
_BATCH = 32

_due: set[str] = set()  # folders with steps to move
_movers: dict[str, object] = {}  # by folder
os.register_at_fork(after_in_child=_movers.clear)


class HistoryWriter(Observer):
    """Keeps one step. Until `hand_over` it only appends to files of its own, so it waits for no lock.

    Only `finished` raises for want of a place to write, as an earlier error would end the calls that may yet succeed.
    One that `takes_over` goes on from the series that an earlier collector of the step left. Between `started` and
    `finished`, a write that takes longer than `patience_s` goes on in the background, and what comes meanwhile is held
    in memory.
    """

    def __init__(
        self, policy: Policy, sender: "Sender | None" = None, takes_over: bool = False, patience_s: float | None = None
    ) -> None:
        self._warnings: list[str] = []
        self._policy, self._sender, self._takes_over, self._patience_s = policy, sender, takes_over, patience_s
        if policy.sends and not sender:
            from jobacct.collector.history.sender import Sender

            self._sender = Sender(policy, self._warnings.append)
        self._worker = Worker("history", lambda error: self._warnings.append(describe_fault(error)))
        self._stem = self._state = ""
        self._files: dict[str, FrameFile] = {}  # by folder
        self._tree: FrameFile | None = None
        self._series, self._offspring = Series(), Offspring()
        self._next_checkpoint = 0.0
        self._unwritten: StepRecord | None = None
        self._refused: list[Row] = []  # by the disk
        self._final: StepRecord | None = None

    @property
    def behind(self) -> bool:
        """Samples that come close together are passed over until `checkpoint`."""
        return self._unwritten is not None

    @property
    def left_running(self) -> bool:
        """Whether the history has a checkpoint of ours, and no final record."""
        return not self._final and any(file.count for file in self._files.values())

    def started(self, record: StepRecord) -> None:
        self._begin(record)
        with self._storing(record):
            self._write_checkpoint(self._payload(record))

    def looked(self, record: StepRecord, peak_bytes: float | None) -> None:
        self._series.add(record, peak_bytes)

    def sampled(self, record: StepRecord) -> None:
        self._series.add(record)
        self._unwritten = record
        if (now := time.monotonic()) >= self._next_checkpoint or _status_of(record) != self._state:
            self._next_checkpoint = now + min((record.elapsed_s or 0) / 20, _LONGEST_WAIT_S)
            self.checkpoint()

    def checkpoint(self) -> None:
        if self._unwritten and self._can_write():
            self._state, payload, self._unwritten = _status_of(self._unwritten), self._payload(self._unwritten), None
            self._run(lambda: self._write_checkpoint(payload))

    def processes_ended(self, processes: Sequence[Process]) -> None:
        offspring = self._offspring
        for process in processes:
            offspring.add(process)
            if len(offspring.rows) >= _CHUNK_ROWS and self._stem and self._can_write():
                self._write_chunk()

    def finished(self, record: StepRecord) -> None:
        """When this returns, the record is on the disk."""
        if not self._stem:
            self._begin(record)
        if record.state != "LOST" and record.end_unix_s is not None:  # or the figures are of an unknown time
            self._series.add(record)
        self._worker.wait()
        self._fold_refused()
        with self._storing(record):
            try:
                self._write(self._payload(record), self._write_final)
            except UnavailableError:
                self._series, self._offspring = Series(), Offspring()  # the bare record may fit in the reserved room
                self._write(self._payload(record), self._write_final)
        self._final = record

    def close(self) -> None:
        self._worker.wait(_LONGEST_WAIT_S)  # for the last checkpoint of a step that is left running

    def hand_over(self, send: bool = True) -> list[str]:
        """What can wait until the record is safe: the move to the database, and the copy. Returns warnings, once."""
        record, self._final = self._final, None
        if record:
            if (record.elapsed_s or 0) >= _SHORT_STEP_S or self._batch_is_due():
                with contextlib.suppress(ImportError):  # an upgrade has taken our code away
                    self._move_batch()
            if self._sender and send:
                self._sender.send()
        warnings, self._warnings[:] = self._warnings[:], []
        return warnings

    def _storing(self, record: StepRecord) -> contextlib.AbstractContextManager[None]:
        return self._sender.storing(record) if self._sender else contextlib.nullcontext()

    def _move_batch(self) -> None:
        """One thread does it for all. If many steps of a service end together, each would read every other's file."""
        folder, mine = self._place.folder, object()
        _due.add(folder)
        while folder in _due and _movers.setdefault(folder, mine) is mine:
            try:
                _due.discard(folder)
                (store := self._store()).tidy(quickly=True)
                self._warnings += store.changes
            finally:
                del _movers[folder]

    def _batch_is_due(self) -> bool:
        done = sum(name.endswith(journal.DONE) for name in names_in(self._place.folder))
        return done >= _BATCH or not os.path.exists(self._place.database)

    def _store(self) -> "Store":
        from jobacct.collector.history.store import Store

        return Store(self._place)

    def _begin(self, record: StepRecord) -> None:
        self._place, self._stem, self._state = place_to_write(record.uid), journal.step_name(record), _status_of(record)
        self._mode = self._place.file_mode | journal.GOES_FIRST * record.unverified
        if self._takes_over:
            with contextlib.suppress(InputError, TypeError, KeyError):
                if (earlier := self._store().find(self._stem)) and earlier.head:
                    head = journal.unpack(earlier.head)
                    self._series = Series([Point(*point) for point in head["series"]])
                    unwritten, self._offspring = (
                        self._offspring,
                        Offspring(len(earlier.chunks) * _CHUNK_ROWS, head["folds"]),
                    )
                    self._offspring.rows = unwritten.rows
            self._stem += f"~{os.urandom(4).hex()}"

    def _run(self, write: Callable[[], None]) -> None:
        if self._patience_s is None:
            write()
        else:
            self._worker.submit(write)
            self._worker.wait(self._patience_s)

    def _can_write(self) -> bool:
        """If so, the last write has ended, and its outcome is in the tree."""
        if self._worker.busy:
            return False
        self._fold_refused()
        return True

    def _fold_refused(self) -> None:
        rows, self._refused = self._refused, []
        self._offspring.fold_rows(rows)

    def _write_chunk(self) -> None:
        """With all the rows in hand, since a reader drops a checkpoint's rows once another chunk follows it."""
        rows, self._offspring.rows = self._offspring.rows, []
        place, payload = self._place, journal.pack(rows)

        def write() -> None:
            try:
                if not self._tree:
                    place.prepare(place.folder)
                    self._tree = FrameFile(f"{place.folder}/{self._stem}{journal.TREE}", place.file_mode)
                self._tree.append(payload)
            except (OSError, JobacctError):
                self._refused = rows

        self._run(write)

    def _payload(self, record: StepRecord) -> bytes:
        details = {"series": self._series.points, "folds": self._offspring.folds()}
        chunks = self._tree.count if self._tree else 0
        return journal.new_entry(record, details, self._offspring.rows, chunks, self._policy)

    def _write_checkpoint(self, payload: bytes) -> None:
        with contextlib.suppress(UnavailableError):
            self._write(payload, FrameFile.checkpoint)

    def _write_final(self, file: FrameFile, payload: bytes) -> None:
        if self._tree and self._tree.count:
            with contextlib.suppress(OSError):
                journal.sync(self._tree.path)
        file.finish(payload)

    def _write(self, payload: bytes, write: Callable[[FrameFile, bytes], None]) -> None:
        place, causes = self._place, []
        for folder in (place.folder, place.spare):
            try:
                if folder not in self._files or not os.path.exists(self._files[folder].path):
                    place.prepare(folder)
                    self._files[folder] = FrameFile(f"{folder}/{self._stem}{journal.OPEN}", self._mode)
                return write(self._files[folder], payload)
            except OSError as error:
                causes.append(f"cannot write in {folder}: {error.strerror}; make room there or set JOBACCT_STATE_DIR")
            except JobacctError as error:
                causes.append(str(error))
        raise UnavailableError(f"the step is not in the history: {causes[0]}")


def _status_of(record: StepRecord) -> str:
    """A change in this is written at once."""
    return f"{record.state} {record.reason}"


def store_final(record: StepRecord, policy: Policy, sender: "Sender | None" = None, send: bool = True) -> list[str]:
    """Keep a record that was concluded with no collector running. Without a `sender`, its copy is left pending."""
    (writer := HistoryWriter(policy, sender, takes_over=True)).finished(record)
    return writer.hand_over(send=send and sender is not None)
