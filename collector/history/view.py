"""A store as a query sees it. Root reads a user's own through a child (untrusted.py), and checks every answer."""

import importlib
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal, untrusted
from jobacct.collector.history.database import Selection
from jobacct.collector.history.places import Place
from jobacct.collector.history.store import Problem, Store
from jobacct.collector.host.users import user_name

_JOBS_A_CHILD = 2000
_A_CHILD_S = 0.1
_STEPS_AT_ONCE, _PACKED_BYTES_AT_ONCE = 500, 1 << 20
_NUMBER = (int, float)


class View:
    def __init__(self, place: Place, problems: list[Problem]) -> None:
        self.place, self._problems = place, problems
        self.foreign = place.keeper not in (0, os.geteuid())
        self.user = user_name(place.uid) or str(place.uid) if self.foreign else None
        self._store = Store(place)
        self._patience_s = untrusted.DEADLINE_S
        self._fetched: dict[str, bytes] = {}  # by job
        self._notices: list[tuple[str, float]] = []

    def jobs(self, selection: Selection) -> list[tuple[str, float, int]]:
        self._store.tidy()
        self._store.problems[:] = map(Problem, self._store.changes)  # the rest is told if the query meets it
        match self._ask(lambda: [self._store.jobs(selection), [notice[:2] for notice in self._store.notices]]):
            case [jobs, notices]:
                self._notices = _sound(notices, str, _NUMBER)
                return _sound(jobs, str, _NUMBER, int)
        return []

    def tell_losses(self, since: float) -> None:
        self._problems += [Problem(text[:500]) for text, until in self._notices[:20] if until >= since]

    def expect(self, jobs: Iterable[str]) -> None:
        """A child for each small batch would be slow, so a foreign store's rows are read ahead, and kept packed."""
        self._fetched, rest = {}, iter(jobs)
        while self.foreign and (some := list(itertools.islice(rest, _JOBS_A_CHILD))):
            rows = defaultdict(list)
            for row in _sound(self._ask(lambda: self._store.rows(some)), str, str):
                rows[journal.job_of(row[0])].append(row)
            self._fetched |= {job: journal.pack(its_rows) for job, its_rows in rows.items()}

    def rows(self, jobs: list[str]) -> list[tuple[str, str]]:
        if self.foreign:
            return [row for job in jobs if job in self._fetched for row in journal.unpack(self._fetched.pop(job))]
        return _sound(self._ask(lambda: self._store.rows(jobs)), str, str)

    def details(self, name: str) -> object:
        self._patience_s += _A_CHILD_S * (self._patience_s > 0)
        return self._ask(lambda: self._store.details(self._store.find(name)))

    def finished(self) -> Iterator[tuple[StepRecord, dict[str, Any]]]:
        """The record of each ended step that stands, with its plain details. What a user can edit is on their word."""
        listed = self._ask(lambda: [[name] for name in self._store.names()])
        names, done = [name for (name,) in _sound(listed, str)], 0
        while some := names[done : done + _STEPS_AT_ONCE]:
            self._patience_s = untrusted.DEADLINE_S
            if not (steps := _sound(self._ask(lambda: self._first_of(some)), dict, dict)):
                return
            done += len(steps)
            for plain, details in (step for step in steps if step[0]):
                try:
                    record = StepRecord.from_dict(plain)
                except InputError as error:
                    self._problems.append(Problem(f"a record in {self.place.folder} was left out: {error}"))
                    continue
                if self.foreign:
                    record.uid, record.user, record.unverified = self.place.uid, self.user, True
                yield record, details

    def _first_of(self, names: list[str]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """As many as fit in one answer. A step that has not ended is a pair of empty ones."""
        steps, size = list[tuple[dict[str, Any], dict[str, Any]]](), 0
        for name in names:
            if size >= _PACKED_BYTES_AT_ONCE:
                break
            version, _ = self._store.find_as_seen(name)
            if version and version.record.state not in LIVE_STATES:
                steps.append((version.record.to_dict(), self._store.details(version)))
                size += sum(map(len, version.chunks)) + len(version.head or b"") + 100 * len(version.record.tasks)
            else:
                steps.append(({}, {}))
        return steps

    def _ask(self, question: Callable[[], object]) -> Any:
        if not self.foreign:
            answer = question()
            self._problems += self._store.problems
            self._store.problems.clear()
            return answer
        importlib.import_module("jobacct.collector.history.salvage")  # the child may be unable to
        began, reply = time.monotonic(), None
        try:
            reply = untrusted.call_as_user(self.place.uid, lambda: [question(), self._store.problems], self._patience_s)
        except (JobacctError, OSError) as error:
            reply = [None, [[f"the history in {self.place.folder} was left out: {error}", False]]]
        self._patience_s -= time.monotonic() - began
        match reply:
            case [answer, problems]:  # never passing, or any user could make root's query fail
                self._problems += [Problem(text[:500]) for text, _ in _sound(problems, str, bool)[:20]]
                return answer
        return None


def _sound(rows: object, *types: Any) -> list[Any]:
    """Those rows that have these types."""
    shaped = (row for row in rows if isinstance(row, list | tuple)) if isinstance(rows, list) else ()
    return [row for row in shaped if len(row) == len(types) and all(map(isinstance, row, types))]
