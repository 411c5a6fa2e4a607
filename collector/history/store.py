"""One place's steps, in its journal and in its database, and the move from the first to the second."""

import contextlib
import errno
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from jobacct.collector.core.ending import Exits, Unwatched, conclude, standing
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.identity import ALLOCATION, family_of
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.database import Database, Selection, Version, is_busy, is_damage, parse_record
from jobacct.collector.history.database_file import DatabaseFile
from jobacct.collector.history.journal import DONE, DRAFT, JOB, OPEN, TREE, Entry, Policy
from jobacct.collector.history.notices import Notice, dropped, prune_files, read_notices
from jobacct.collector.history.outbox import Outbox, Unsent
from jobacct.collector.history.places import Place, has_acls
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

    def __init__(self, place: Place) -> None:
        self.place = place
        self.problems: list[Problem] = []
        self.changes: list[str] = []  # those of them that we caused: a repair, or steps dropped
        self._is_keeper = place.keeper == os.geteuid()
        self._database = DatabaseFile(place, self._is_keeper, self._changed)
        self._away: list[str] = []  # why a folder could not be read at the last look
        self._database_away: str | None = None
        self._boot = procfs.boot_id()
        self._folders: list[str] = []
        self.notices: list[Notice] = []
        self._files: dict[str, list[str]] | None = None  # by job, as of the last look
        self._stems: dict[str, set[str]] = {}  # by name, likewise

    def _warn(self, text: str, passing: bool = False) -> None:
        self.problems.append(Problem(text, passing))

    def _changed(self, text: str | None) -> None:
        if text:
            self.changes.append(text)
            self._warn(text)

    def _find_folders(self) -> list[str]:
        """What another user can bring about, by taking a folder's name, must not count as passing."""
        keeper, self._folders, known = self.place.keeper, [], len(self.problems)
        for folder in dict.fromkeys((self.place.folder, self.place.spare)):
            try:
                os.lstat(folder)
                if is_dir_of(folder, keeper):
                    os.scandir(folder).close()
                    self._folders.append(folder)
                else:
                    self._warn(f"{folder} does not belong to uid {keeper}, so it was passed over")
            except PermissionError:
                lost_acl = not keeper and is_dir_of(folder, 0) and has_acls(folder)
                fix = "root's next 'jobacct acct' restores the ACLs that a copy drops" if lost_acl else "ask its owner"
                self._warn(f"cannot read {folder}: Permission denied; {fix}", passing=lost_acl)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    self._warn(f"cannot read {folder}: {error.strerror}", passing=True)
        self._away = [problem.text for problem in self.problems[known:] if problem.passing]
        return self._folders

    def _look(self) -> dict[str, list[str]]:
        self._files, self._stems, self.notices = defaultdict(list), {}, []
        for folder in self._find_folders():
            names = os.listdir(folder)
            self.notices += read_notices(folder, names)
            for name in names:
                if name.endswith((OPEN, DONE, TREE, DRAFT, JOB)):
                    self._files[journal.job_of(name)].append(name)
                    self._stems.setdefault(journal.name_of(stem := _stem(name)), set()).add(stem)
        return self._files

    # Reading. Files come first: one that has gone by the time we open it is in the database by then.

    def jobs(self, selection: Selection) -> list[tuple[str, float, int]]:
        """The id, first start and rough number of steps of each job that may be selected."""
        found, by_job = [], self._look()
        if selection.jobs and (families := selection.families):
            members = [job for job, files in by_job.items() if self._is_member(job, files, families)]
            members += self._read(lambda database: database.members(families)) or []
            selection = selection._replace(jobs=selection.jobs.union(members))
        for job, files in by_job.items():
            start = min(journal.start_in(_stem(file)) for file in files)
            if selection.jobs is not None:
                wanted = job in selection.jobs
            else:
                wanted = any(self._may_run_after(file, selection.since) for file in files)
            if wanted and (selection.until is None or start <= selection.until):
                found.append((job, start, len(files)))
        return found + (self._read(lambda database: database.jobs(selection, [job for job, *_ in found])) or [])

    def _is_member(self, job: str, files: list[str], families: Collection[str]) -> bool:
        """An allocation's name tells. Until there is one, only the batch step's record can."""
        steps = {journal.step_of(file): file for file in files}
        if labels := [step.removeprefix(f"{ALLOCATION}-") for step in steps if step.startswith(ALLOCATION)]:
            return any(family_of(label) in families for label in labels)
        if "batch" not in steps or family_of(job) != job or all(int(job) < int(family) for family in families):
            return False
        known, entries = len(self.problems), self._entries(_stem(steps["batch"])).values()
        del self.problems[known:]  # it may be a job that nobody asked about
        return any(str(entry["record"].get("array_job")) in families for entry in entries)

    def _may_run_after(self, file: str, since: float | None) -> bool:
        with contextlib.suppress(OSError):
            if since and not file.endswith(OPEN):
                return os.stat(f"{self.place.folder}/{file}").st_mtime >= since - _CLOCK_SLACK_S
        return True

    def rows(self, jobs: Collection[str]) -> list[tuple[str, str]]:
        """The name and unchecked JSON of every record of these jobs. A step may have more than one."""
        files = self._look() if self._files is None else self._files
        stems = {_stem(file) for job in jobs for file in files.get(job, ())}
        entries = ((stem, entry) for stem in sorted(stems) for entry in self._entries(stem).values())
        found = [(journal.name_of(stem), journal.to_json(entry["record"]).decode()) for stem, entry in entries]
        return found + (self._read(lambda database: database.rows(jobs)) or [])

    def find(self, name: str) -> Version | None:
        """The record of a step that stands, with its series, and the processes that any of its collectors saw."""
        self._files = None
        return self.find_as_seen(name)[0]

    def find_as_seen(self, name: str) -> tuple[Version | None, str | None]:
        """As `find`, with one look at the folder for all calls. Also what, if anything, may hide a record for now."""
        if self.place.shared:  # it has one file a step, and may have a year of them
            self._find_folders()
        elif self._files is None:
            self._look()
        known, stems = len(self.problems), {name} if self.place.shared else self._stems.get(name, ())
        versions = [version for stem in sorted(stems) for version in self._versions(stem, self._entries(stem))]
        versions += filter(None, [self._read(lambda database: database.find(name))])
        chunks = list(dict.fromkeys(chunk for version in versions for chunk in version.chunks))
        best = max(versions, key=lambda one: standing(one.record))._replace(chunks=chunks) if versions else None
        doubts = [*self._away, *(problem.text for problem in self.problems[known:] if problem.passing)]
        return best, next(iter(doubts), self._database_away)

    def names(self) -> list[str]:
        """Of all its steps, with those of a job together."""
        self._look()
        return sorted({*self._stems, *(self._read(Database.names) or ())})

    def ended_names(self) -> set[str]:
        """Of the steps that have a final record, which is told without reading it."""
        done = (file for files in self._look().values() for file in files if file.endswith(DONE))
        return {*(journal.name_of(_stem(file)) for file in done), *(self._read(Database.names) or ())}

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
            usable = self.place.folder in self._folders and not (self.place.shared or self._database_away)
            if usable and os.path.lexists(path):
                return self._database.read(query)
        except InputError as error:
            self._warn(f"a record in {path} was left out: {error}")
        except _FAILURES as error:
            # It is not tried again, or each batch would wait for it.
            self._database_away = f"cannot read {path} ({error}), so older steps are missing; try again later"
            self._warn(self._database_away, passing=True)
        return None

    def _entries(self, stem: str) -> dict[str, Entry]:
        """The last entry of each of one collector's files, by path."""
        entries = {}
        for path in self._paths(stem, *([journal.spool_suffix(stem)] if self.place.shared else [OPEN, DONE])):
            try:
                entry = journal.read_entry(path)
                is_live = entry is None or entry["record"].get("state", "RUNNING") in LIVE_STATES
                unreadable = not entry and _is_old(path) and _has_content(path)
                if cut_short := unreadable or (is_live and not path.endswith(OPEN)):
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
                entries[path] = entry
        return entries

    def _was_before_reboot(self, entry: Entry) -> bool:
        """A home folder may be shared with other hosts, whose boots say nothing about ours."""
        return bool(self._boot) and entry["host"] == os.uname().nodename and entry["boot"] not in ("", self._boot)

    def _versions(self, stem: str, entries: dict[str, Entry]) -> Iterator[Version]:
        for entry in entries.values():
            try:
                yield self._version(stem, entry, StepRecord.from_dict(entry["record"]))
            except InputError as error:
                self._warn(f"a record in {self.place.folder} was left out: {error}")

    def _version(self, stem: str, entry: Entry, record: StepRecord) -> Version:
        chunks: list[bytes] = []
        for path in self._paths(stem, TREE):
            with contextlib.suppress(FileNotFoundError):
                chunks += journal.read_frames(path)
        chunks += [journal.pack(entry["rows"])] if entry["rows"] and len(chunks) <= entry["chunks"] else []
        return Version(record, journal.pack(entry["details"]), chunks)

    def _paths(self, stem: str, *suffixes: str) -> list[str]:
        return [f"{folder}/{stem}{suffix}" for suffix in suffixes for folder in self._folders]

    # Upkeep

    def tidy(self, quickly: bool = False) -> None:
        """Move finished steps from the journal to the database. What cannot be moved now stays, and is read there.

        `quickly` is for a collector, which its job's caller waits for: it moves one batch, and repairs nothing.
        """
        if not self._is_keeper:
            return
        with contextlib.suppress(*_FAILURES):
            if not self.place.keeper and is_dir_of(self.place.folder, 0):
                self.place.prepare(self.place.folder)  # restores the ACLs
            if self.place.shared:
                return
            files, stems = [file for files in self._look().values() for file in files], self._stems
            names = list({journal.name_of(_stem(file)) for file in files if file.endswith(DONE) or not quickly})
            for first in range(0, len(names), _MOST_MOVED_AT_ONCE)[: 1 if quickly else None]:
                self._move([stems[name] for name in names[first : first + _MOST_MOVED_AT_ONCE]], repair=not quickly)

    def _move(self, steps: list[set[str]], repair: bool) -> None:
        """Each step is the stems of its collectors. One that runs, or has a damaged file, keeps all its files."""
        ended: dict[str, dict[str, Entry]] = {}
        parsed: dict[str, StepRecord] = {}  # by path
        for stems in steps:
            known = len(self.problems)
            found = {stem: entries for stem in sorted(stems) if (entries := self._entries(stem))}
            with contextlib.suppress(InputError):
                records = {
                    path: StepRecord.from_dict(one["record"]) for its in found.values() for path, one in its.items()
                }
                if len(self.problems) > known:
                    continue
                if not records:  # of a collector that was killed before its first frame, or a mover before its end
                    paths = (path for stem in stems for path in self._paths(stem, OPEN, DRAFT, TREE))
                    journal.remove(filter(_is_old, paths))
                elif max(records.values(), key=standing).state not in LIVE_STATES:
                    parsed |= records
                    ended |= found
        if not ended:
            return
        read = {path: entry for entries in ended.values() for path, entry in entries.items()}
        newest = max(read.values(), key=lambda entry: entry["written"])
        policy, mode = Policy(newest["max_age_days"], newest["max_bytes"]), self.place.file_mode
        unsent = Unsent(self.place.uid)

        def put(database: Database) -> str | None:
            for stem, entries in ended.items():
                for path, entry in entries.items():
                    database.put(journal.name_of(stem), self._version(stem, entry, parsed[path]))
            if (until := database.prune(policy, unsent)) is None:
                return None
            with journal.opened(self.place.folder) as folder:
                return dropped(self.place.database, policy, until).post(folder, "dropped", mode)

        try:
            Outbox.of_hub().empty_spare()  # or a restart would leave these steps without their markers
            self._changed(self._database.write(put, repair=repair))
        except _FAILURES as error:
            if not is_busy(error):
                fix = "; 'jobacct acct' repairs it" * is_damage(error)
                self._changed(
                    f"steps wait in the journal, since {self.place.database} cannot be written ({error}){fix}"
                )
            for path in self._folders:  # or a user could fill root's disk by keeping their database locked
                with journal.opened(path) as folder:
                    self._changed(prune_files(folder, path, policy, mode, unsent))
            raise
        # Only files that were read. Checkpoints go first, since one that outlived its final record would never move.
        journal.remove(sorted(read, key=lambda path: path.endswith(DONE)))
        journal.remove(path for stem in ended for path in self._paths(stem, DRAFT, TREE))


def _stem(file: str) -> str:
    return file.rpartition(".")[0]


def _is_old(path: str) -> bool:
    return os.path.exists(path) and os.path.getmtime(path) < time.time() - _LEFTOVER_AGE_S


def _has_content(path: str) -> bool:
    with open(path, "rb") as file:
        return any(file.read(4096))
