"""The hub as a query sees it. It decides whose jobs the caller may see."""

import itertools
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.history import journal
from jobacct.collector.history.database import Selection
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.hub_protocol import MOST_JOBS_A_REQUEST, MOST_RECORDS_A_REQUEST, from_text
from jobacct.collector.history.jobs import Stored
from jobacct.collector.history.places import Place
from jobacct.collector.history.source import Found, UsersJob
from jobacct.collector.history.store import Problem

_RecordId = tuple[int, bool, str]  # the uid, whether it is unverified, and the name


class HubSource:
    """Raises InputError for a question that the hub refuses. Once it has been found away, it is not asked again."""

    def __init__(self, address: HubAddress, uids: frozenset[int] | None, problems: list[Problem]) -> None:
        self._client, self._uids, self._problems = HubClient(address), uids, problems
        self._name = f"the hub at {address}"
        self._is_away = False
        self._kept_since: float | None = None
        self._expected: deque[_RecordId] = deque()
        self._fetched: dict[_RecordId, str | None] = {}

    def jobs(self, selection: Selection) -> list[tuple[int, str, float, int]]:
        question = {
            "jobs": _listed(selection.jobs),
            "families": _listed(selection.families),
            "since": selection.since,
            "until": selection.until,
            "states": _listed(selection.states),
            "words": [_listed(words) for words in selection.words],
            "uids": _listed(self._uids),
        }
        answer = self._ask("index", question)
        self._kept_since = answer.get("kept_since")
        return list(answer.get("jobs", ()))

    def tell_losses(self, since: float) -> None:
        if self._kept_since is not None and self._kept_since > since:
            when = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(self._kept_since))
            text = f"{self._name} has dropped jobs that ended before {when}; 'jobacct usage' has their monthly totals"
            self._problems.append(Problem(text))

    def expect_rows(self, jobs: Collection[UsersJob]) -> None:
        """Each batch is one request."""

    def rows(self, jobs: Sequence[UsersJob]) -> Iterator[Found]:
        rest = (job for job in jobs if job[1].isascii())  # a user's own store may list any id
        while some := list(itertools.islice(rest, MOST_JOBS_A_REQUEST)):
            for uid, name, packed in self._ask("rows", {"jobs": some}).get("rows", ()):
                try:
                    text = journal.inflate(from_text(packed)).decode(errors="replace")
                except InputError as error:
                    self._problems.append(Problem(f"a record in {self._name} was left out: {error}"))
                    continue
                yield Found(self._place_of(uid), name, text)

    def holds(self, place: Place) -> bool:
        return place == self._place_of(place.uid)

    def expect_details(self, parts: Sequence[Stored]) -> None:
        self._expected = deque(map(_id_of, parts))

    def details(self, part: Stored) -> object:
        if (wanted := _id_of(part)) not in self._fetched:
            while self._expected and self._expected.popleft() != wanted:
                pass
            some = [wanted, *itertools.islice(self._expected, MOST_RECORDS_A_REQUEST - 1)]
            asked = [dict(zip(("uid", "unverified", "name"), one, strict=True)) for one in some]
            answer = self._ask("details", {"records": asked}).get("details", ())  # as many as fit
            self._fetched = dict(zip(some, answer, strict=False))
        packed = self._fetched.pop(wanted, None)
        return packed and journal.unpack(from_text(packed))

    def close(self) -> None:
        self._client.close()

    def _place_of(self, uid: int) -> Place:
        """Only root submits, and a record says itself if it stands on its user's word."""
        return Place(uid, 0, self._name, self._name, shared=True)

    def _ask(self, name: str, question: object) -> dict[str, Any]:
        try:
            return {} if self._is_away else dict(self._client.ask(name, question))
        except UnavailableError as error:
            self._is_away = True
            text = f"the hub's jobs are missing, since {error}; --no-hub reads without it"
            self._problems.append(Problem(text, passing=True))
            return {}


def _listed(items: Collection[Any] | None) -> list[Any] | None:
    return None if items is None else sorted(items)


def _id_of(part: Stored) -> _RecordId:
    return part.place.uid, part.record.unverified, part.name
