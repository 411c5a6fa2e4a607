"""Where a query finds records: the stores on this host and in the spool folder, or the hub. Each spans users."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from jobacct.collector.history.database import Selection
from jobacct.collector.history.jobs import Stored
from jobacct.collector.history.places import Place, places_to_read, shared_places_to_read
from jobacct.collector.history.store import Problem
from jobacct.collector.history.view import View

UsersJob = tuple[int, str]  # a uid and a job id


class Found(NamedTuple):
    """One record, unchecked."""

    place: Place
    name: str
    text: str  # JSON
    editor: str | None = None  # the user's name, if it is from a store of theirs and they are not the reader


class RecordSource(Protocol):
    """What cannot be read is left out, and named in the list of problems that it was made with."""

    def jobs(self, selection: Selection) -> Iterable[tuple[int, str, float, int]]:
        """The uid, id, first start and rough number of steps of each job that may be selected."""

    def tell_losses(self, since: float) -> None:
        """After `jobs`: what it no longer has of the time since then."""

    def expect_rows(self, jobs: Collection[UsersJob]) -> None:
        """All that `rows` will be asked for."""

    def rows(self, jobs: Sequence[UsersJob]) -> Iterable[Found]: ...

    def holds(self, place: Place) -> bool: ...

    def expect_details(self, parts: Sequence[Stored]) -> None:
        """What `details` will be asked for, in order."""

    def details(self, part: Stored) -> object:
        """Plain and unchecked. It may raise InputError."""

    def close(self) -> None: ...


class Stores:
    """As root this forks, so use it without threads."""

    def __init__(
        self, uids: frozenset[int] | None, spool: str | None, every_home: bool, problems: list[Problem]
    ) -> None:
        places = places_to_read(uids, every_home)
        try:
            places += shared_places_to_read(spool, uids) if spool else []
        except OSError as error:
            text = f"cannot read the spool folder {spool}: {error.strerror}, so other nodes' steps are missing"
            problems.append(Problem(text, passing=True))
        self.views = {place: View(place, problems) for place in places}
        self._of_user = defaultdict(list)
        for place, view in self.views.items():
            self._of_user[place.uid].append(view)

    def jobs(self, selection: Selection) -> Iterator[tuple[int, str, float, int]]:
        for place, view in self.views.items():
            yield from ((place.uid, *job) for job in view.jobs(selection))

    def tell_losses(self, since: float) -> None:
        for view in self.views.values():
            view.tell_losses(since)

    def expect_rows(self, jobs: Collection[UsersJob]) -> None:
        for view, job_ids in self._shares(jobs):
            view.expect(job_ids)

    def rows(self, jobs: Sequence[UsersJob]) -> Iterator[Found]:
        for view, job_ids in self._shares(jobs):
            yield from (Found(view.place, name, text, view.user) for name, text in view.rows(job_ids))

    def holds(self, place: Place) -> bool:
        return place in self.views

    def expect_details(self, parts: Sequence[Stored]) -> None:
        """They are read one at a time."""

    def details(self, part: Stored) -> object:
        return self.views[part.place].details(part.name)

    def close(self) -> None:
        """Nothing stays open."""

    def _shares(self, jobs: Iterable[UsersJob]) -> Iterator[tuple[View, list[str]]]:
        job_ids = defaultdict(list)
        for uid, job_id in jobs:
            job_ids[uid].append(job_id)
        return ((view, its_ids) for uid, its_ids in job_ids.items() for view in self._of_user.get(uid, ()))
