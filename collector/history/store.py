"""One place's steps, in its journal and in its database, and the move from the first to the second."""

import contextlib
import math
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from jobacct.collector.core.ending import Exits, Unwatched, conclude, standing
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.database import Database, Selection, Version, parse_record
from jobacct.collector.history.database_file import DatabaseFile
from jobacct.collector.history.journal import DONE, DRAFT, OPEN, TREE, Entry, Policy
from jobacct.collector.history.notices import Notice, dropped, prune_files, read_notices
from jobacct.collector.history.places import Place
from jobacct.collector.host import procfs
from jobacct.collector.host.folders import is_dir_of

T = TypeVar("T")

_MOST_MOVED_AT_ONCE = 256
_LEFTOVER_AGE_S = 3600
_CLOCK_SLACK_S = 3600  # between a file server and its nodes
_FAILURES = (sqlite3.Error, OSError, JobacctError)


class Problem(NamedTuple):
    text: str
    passing: bool = False  # steps are missing that a later try may find. Otherwise waiting will not help


class Store:
    """What cannot be read is left out, and named in `problems`."""

    def __init__(self, place: Place, read_only: bool = False) -> None:
        self.place = place
        self.problems: list[Problem] = []
        self.changes: list[str] = []  # those of them that we caused: a repair, or steps dropped
        self._is_keeper = place.keeper == os.geteuid() and not read_only
        self._database = DatabaseFile(place, self._is_keeper, self._changed)
        self._boot = procfs.boot_id()
        self._folders: list[str] = []
        self.notices: list[Notice] = []
        self._files: dict[str, list[str]] | None = None  # by job, as of the last look

    def _warn(self, text: str, passing: bool = False) -> None:
        self.problems.append(Problem(text, passing))

    def _changed(self, text: str | None) -> None:
        if text:
            self.changes.append(text)
            self._warn(text)

    def _look(self) -> dict[str, list[str]]:
        self._files, self._folders, self.notices = defaultdict(list), [], []
        by_root = not self.place.keeper  # in a shared folder, anybody can take a user's name
        for folder in dict.fromkeys((self.place.folder, self.place.spare)):
            try:
                os.lstat(folder)
                if not is_dir_of(folder, self.place.keeper):
                    self._warn(f"{folder} does not belong to uid {self.place.keeper}, so it was passed over", by_root)
                    continue
                names = os.listdir(folder)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                fix = "; root's next 'jobacct acct' restores the ACLs that a copy drops" * by_root
                self._warn(f"cannot read {folder}: {error.strerror}{fix}", passing=True)
                continue
            self._folders.append(folder)
            self.notices += read_notices(folder, names)
            for name in names:
                if name.endswith((OPEN, DONE, TREE, DRAFT)):
                    self._files[journal.job_of(name)].append(name)
        return self._files

    # Reading. Files come first: one that has gone by the time we open it is in the database by then.

    def jobs(self, selection: Selection) -> list[tuple[str, float, int]]:
        """The id, first start and rough number of steps of each job that may be selected. It opens no journal file."""
        found = []
        for job, files in self._look().items():
            start = min(journal.start_in(_stem(file)) for file in files)
            if selection.jobs is not None:
                wanted = job in selection.jobs
            else:
                wanted = any(self._may_run_after(file, selection.since) for file in files)
            if wanted and (selection.until is None or start <= selection.until):
                found.append((job, start, len(files)))
        return found + (self._read(lambda database: database.jobs(selection)) or [])

    def _may_run_after(self, file: str, since: float | None) -> bool:
        with contextlib.suppress(OSError):
            if since and file.endswith(DONE):
                return os.stat(f"{self.place.folder}/{file}").st_mtime >= since - _CLOCK_SLACK_S
        return True

    def rows(self, jobs: Collection[str]) -> list[tuple[str, str]]:
        """The name and unchecked JSON of every record of these jobs. A step may have more than one."""
        files = self._look() if self._files is None else self._files
        stems = {_stem(file) for job in jobs for file in files.get(job, ())}
        entries = ((stem, entry) for stem in sorted(stems) for entry in self._entries(stem))
        found = [(journal.name_of(stem), journal.to_json(entry["record"]).decode()) for stem, entry in entries]
        return found + (self._read(lambda database: database.rows(jobs)) or [])

    def find(self, name: str) -> Version | None:
        """The record of a step that stands, with its series, and the processes that any of its collectors saw."""
        stems = {_stem(file) for file in self._look().get(journal.job_of(name), ())}
        versions = [
            version for stem in sorted(stems) if journal.name_of(stem) == name for version in self._versions(stem)
        ]
        versions += filter(None, [self._read(lambda database: database.find(name))])
        chunks = list(dict.fromkeys(chunk for version in versions for chunk in version.chunks))
        return _standing(versions)._replace(chunks=chunks) if versions else None

    def records(self, selection: Selection) -> Iterator[StepRecord]:
        """Every sound record of the jobs that may be selected, superseded ones too."""
        for _, text in self.rows({job for job, *_ in self.jobs(selection)}):
            with contextlib.suppress(InputError):
                if selection.has_words([text]):
                    yield parse_record(text)

    def details(self, version: Version | None) -> dict[str, Any]:
        """Its plain, unchecked "series", "folds" and "rows"."""
        details: dict[str, Any] = {"series": [], "folds": []}
        rows: dict[object, Any] = {}  # by id
        for part in filter(None, [version.head, *version.chunks]) if version else ():
            try:
                plain = journal.unpack(part)
                details.update(plain) if isinstance(plain, dict) else rows.update((row[0], row) for row in plain)
            except (ValueError, TypeError, LookupError):
                self._warn("a part of the step's series or tree is damaged, and was left out")
        return details | {"rows": list(rows.values())}

    def _read(self, query: Callable[[Database], T]) -> T | None:
        path = self.place.database
        try:
            if self.place.folder in self._folders and not self.place.shared and os.path.lexists(path):
                return self._database.read(query)
        except InputError as error:
            self._warn(f"a record in {path} was left out: {error}")
        except _FAILURES as error:
            self._warn(f"cannot read {path} ({error}), so older steps are missing; try again later", passing=True)
        return None

    def _entries(self, stem: str) -> Iterator[Entry]:
        """The last entry of each of one collector's files."""
        for path in self._paths(stem, *([DONE] if self.place.shared else [OPEN, DONE])):
            try:
                entry = journal.read_entry(path)
                is_live = entry is None or entry["record"].get("state", "RUNNING") in LIVE_STATES
                if cut_short := is_live and path.endswith(DONE):
                    outcome = "its last checkpoint stands" if entry else "the step was left out"
                    self._warn(f"{path} is cut short or damaged, so {outcome}")
                if entry and is_live and (cut_short or self._was_before_reboot(entry)):
                    unwatched = Unwatched.DAMAGE if cut_short else Unwatched.REBOOT
                    entry["record"] = conclude(StepRecord.from_dict(entry["record"]), {}, Exits(), unwatched).to_dict()
            except FileNotFoundError:
                continue
            except (OSError, InputError) as error:
                self._warn(f"{path} was left out: {error}", passing=isinstance(error, OSError))
                continue
            if entry:
                yield entry

    def _was_before_reboot(self, entry: Entry) -> bool:
        """A home folder may be shared with other hosts, whose boots say nothing about ours."""
        return bool(self._boot) and entry["host"] == os.uname().nodename and entry["boot"] not in ("", self._boot)

    def _versions(self, stem: str, entries: Iterable[Entry] | None = None) -> Iterator[Version]:
        for entry in self._entries(stem) if entries is None else entries:
            chunks: list[bytes] = []
            for path in self._paths(stem, TREE):
                with contextlib.suppress(FileNotFoundError):
                    chunks += journal.read_frames(path)
            chunks += [journal.pack(entry["rows"])] if entry["rows"] and len(chunks) <= entry["chunks"] else []
            try:
                yield Version(StepRecord.from_dict(entry["record"]), journal.pack(entry["details"]), chunks)
            except InputError as error:
                self._warn(f"a record in {self.place.folder} was left out: {error}")

    def _paths(self, stem: str, *suffixes: str) -> list[str]:
        return [f"{folder}/{stem}{suffix}" for suffix in suffixes for folder in self._folders]

    # Upkeep

    def tidy(self, quickly: bool = False) -> None:
        """Move finished steps from the journal to the database. What cannot be moved now stays, and is read there."""
        if not self._is_keeper:
            return
        with contextlib.suppress(*_FAILURES):
            if not self.place.keeper and is_dir_of(self.place.folder, 0):
                self.place.prepare(self.place.folder)  # restores the ACLs
            if self.place.shared:
                return
            files, stems = [file for files in self._look().values() for file in files], defaultdict(set)
            for stem in map(_stem, files):
                stems[journal.name_of(stem)].add(stem)
            names = sorted({journal.name_of(_stem(file)) for file in files if file.endswith(DONE) or not quickly})
            for first in range(0, len(names), _MOST_MOVED_AT_ONCE)[: 1 if quickly else None]:
                self._move([stems[name] for name in names[first : first + _MOST_MOVED_AT_ONCE]])

    def _move(self, steps: list[set[str]]) -> None:
        """Each step is the stems of its collectors. One that runs, or has a damaged file, keeps all its files."""
        ended: dict[str, list[Entry]] = {}
        for stems in steps:
            known = len(self.problems)
            found = {stem: list(self._entries(stem)) for stem in sorted(stems)}
            entries = [entry for its_entries in found.values() for entry in its_entries]
            try:
                records = [Version(StepRecord.from_dict(entry["record"]), None, []) for entry in entries]
            except InputError:
                continue
            sound = len(self.problems) == known
            if sound and not entries:
                self._sweep(stems)
            elif sound and _standing(records).record.state not in LIVE_STATES:
                ended |= found
        if not ended:
            return
        newest = max((entry for entries in ended.values() for entry in entries), key=lambda entry: entry["written"])
        policy, mode = Policy(newest["max_age_days"], newest["max_bytes"]), self.place.file_mode

        def put(database: Database) -> str | None:
            for stem, entries in ended.items():
                for version in self._versions(stem, entries):
                    database.put(journal.name_of(stem), version)
            if (until := database.prune(policy)) is None:
                return None
            with journal.opened(self.place.folder) as folder:
                return dropped(self.place.database, policy, until).post(folder, "dropped", mode)

        try:
            self._changed(self._database.write(put))
        except _FAILURES:  # or a user could fill root's disk by keeping their database locked
            for path in self._folders:
                with journal.opened(path) as folder:
                    self._changed(prune_files(folder, path, policy, mode))
            raise
        self._remove(ended)

    def _remove(self, stems: Collection[str]) -> None:
        """Checkpoints go first, since one that outlived its final record would never move. Trees go last."""
        for suffix in (OPEN, DONE, DRAFT, TREE):
            for path in (path for stem in stems for path in self._paths(stem, suffix)):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)

    def _sweep(self, stems: Collection[str]) -> None:
        """Remove what a collector left when it was killed before its first frame, or a mover before its last unlink."""
        paths = filter(os.path.exists, (path for stem in stems for path in self._paths(stem, OPEN, DONE, DRAFT, TREE)))
        if max(map(os.path.getmtime, paths), default=math.inf) < time.time() - _LEFTOVER_AGE_S:
            self._remove(stems)


def _stem(file: str) -> str:
    return file.rpartition(".")[0]


def _standing(versions: Iterable[Version]) -> Version:
    return max(versions, key=lambda version: standing(version.record))
