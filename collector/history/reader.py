"""Reading the history: every store that the caller may see, as a stream of jobs."""

import heapq
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.identity import ids_of, job_label
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.database import Selection, parse_record
from jobacct.collector.history.details import Details
from jobacct.collector.history.grouping import each_once, group_jobs
from jobacct.collector.history.jobs import Job, Stored, ran_within
from jobacct.collector.history.journal import job_of
from jobacct.collector.history.places import places_to_read, shared_places_to_read
from jobacct.collector.history.store import Problem
from jobacct.collector.history.view import View

_BATCH_STEPS = 256
_LATEST_TIME = 250e9  # the year 9892; dates end with 9999
_UNTRUSTED_NOTE = "This record comes from the user's own store, which the user can edit."

_Key = tuple[int, str]  # a user's job id
_Row = tuple[View, str, str]  # a step's name and JSON


class NoSuchJobError(InputError):
    exit_status = 1


class History:
    """What cannot be read is left out, and named in `problems`. As root this forks, so call it without threads."""

    def __init__(self, uids: frozenset[int] | None = None, spool: str | None = None, every_home: bool = False) -> None:
        self.problems: list[Problem] = []
        places = places_to_read(uids, every_home)
        try:
            places += shared_places_to_read(spool, uids) if spool else []
        except OSError as error:
            text = f"cannot read the spool folder {spool}: {error.strerror}, so other nodes' steps are missing"
            self.problems.append(Problem(text, passing=True))
        self._views = {place: View(place, self.problems) for place in places}

    def warn(self, text: str) -> None:
        self.problems.append(Problem(text))

    def jobs(self, selection: Selection) -> Iterator[Job]:
        """The jobs that `selection` touches, each with all of its steps, in order of their start."""
        views, candidates = defaultdict(list), dict[_Key, tuple[float, int]]()
        for view in self._views.values():
            views[view.place.uid].append(view)
            for job_id, start, count in view.jobs(selection):
                first, others = candidates.get((view.place.uid, job_id), (start, 0))
                candidates[view.place.uid, job_id] = min(start, first), count + others
        for uid, job_ids in _by_user(candidates).items():
            for view in views[uid]:
                view.expect(job_ids)
        since = selection.since or 0
        if selection.jobs and selection.jobs <= {job for _, job in candidates}:
            since = min(start for start, _ in candidates.values())
        for view in self._views.values():
            view.tell_losses(since)
        waiting: list[tuple[float, int, str, int, Job]] = []  # a reused id's later runs are read with its first
        order = itertools.count()
        for batch, next_start in _batches(candidates):
            for rows in _rows(batch, views):
                for job in self._jobs_of(rows, selection):
                    label = job_label(job.identity)  # Slurm's times are whole seconds, so members often tie
                    heapq.heappush(waiting, (start_of(job.stored[0].record), len(label), label, next(order), job))
            while waiting and waiting[0][0] < next_start:
                yield heapq.heappop(waiting)[-1]

    def _jobs_of(self, rows: list[_Row], selection: Selection) -> list[Job]:
        if not selection.has_words([text for _, _, text in rows]):
            return []
        jobs = group_jobs(each_once(filter(None, itertools.starmap(self._stored, rows))))
        if selection.jobs is not None:
            jobs = [job for job in jobs if selection.jobs & (ids_of(job.identity) if selection.families else {job.id})]
        return [job for job in jobs if ran_within([part.record for part in job.stored], selection)]

    def _stored(self, view: View, name: str, text: str) -> Stored | None:
        try:
            record = parse_record(text)
            if not name.startswith(f"{record.job}.{record.step}."):
                raise InputError("it is filed under another job's id")
            if not all(0 <= (time or 0) < _LATEST_TIME for time in _times_in(record)):
                raise InputError("its times are out of range")
        except InputError as error:
            self.warn(f"a record in {view.place.folder} was left out: {error}")
            return None
        if view.foreign:
            record.uid, record.user = view.place.uid, view.user
            record.quality.notes.append(_UNTRUSTED_NOTE)
        return Stored(record, view.place, name)

    def job(self, job_id: str, step: str | None = None, earlier: int = 0) -> Job:
        """The latest run of a job id, or the one `earlier` runs before it; with `step`, that step of it alone."""
        found, member = [], None
        for run in self.jobs(Selection(frozenset([job_id])).with_members()):
            if job_id in (run.id, job_label(run.identity)):
                found.append(run)
            else:
                member = member or job_label(run.identity)
        if member and not found:
            raise NoSuchJobError(f"job {job_id} has several members; name one, such as {member}")
        while len(found) > 1 and not found[-1].steps and found[-2].total.state == "RESIZING":
            found.pop()  # a step stays with the size at which it started
        runs = [run if step is None else run.only(step) for run in found if step is None or step in run.steps]
        # A user must not be able to hide one of root's records behind a later one of their own making.
        runs.sort(key=lambda run: run.stored[0].author in (0, os.geteuid()))
        label = job_id if step is None else f"{job_id}.{step}"
        if not runs:
            raise NoSuchJobError(f"job {label} is not in the history that you can read; 'jobacct acct' lists today's")
        if earlier >= len(runs):
            raise NoSuchJobError(f"job {label} has {len(runs)} run(s) in the history; --earlier must be less than that")
        if len(runs) > 1 and not earlier:
            self.warn(f"{len(runs)} runs had the id {label}; --earlier N or --user picks another")
        if not (run := runs[-1 - earlier]).steps:
            raise NoSuchJobError(f"job {label} has no step on record; 'jobacct acct -j {label}' has Slurm's account")
        return run

    def last_job(self, step: str | None = None, earlier: int = 0) -> Job:
        """The job that started last, or the one `earlier` before it; with `step`, that step of it alone."""
        firsts = sorted(start for view in self._views.values() for _, start, _ in view.jobs(Selection()))
        reach = earlier + 1
        while True:  # the index has only each id's first start, which tells how far back to read
            since = firsts[-reach] if reach < len(firsts) else None
            runs = [run for run in self.jobs(Selection(since=since)) if run.steps and _begun(run) >= (since or 0)]
            if len(runs) > earlier or since is None:
                break
            reach *= 2
        if not runs:
            raise NoSuchJobError("the history has no job of yours; run one with 'jobacct run -- COMMAND'")
        if earlier >= len(runs):
            raise NoSuchJobError(f"the history has {len(runs)} job(s) of yours; --earlier must be less than that")
        run = sorted(runs, key=_begun)[-1 - earlier]
        if step is not None and step not in run.steps:
            raise NoSuchJobError(f"job {job_label(run.identity)} has no step {step} on record")
        return run if step is None else run.only(step)

    def details(self, part: Stored) -> Details:
        plain = self._views[part.place].details(part.name)
        try:
            return Details.from_plain(plain) if plain else Details()
        except InputError as error:
            self.warn(f"the series and tree of step {part.name} were left out: {error}")
            return Details()


def _begun(job: Job) -> float:
    """Outside Slurm, each step is a command that the user has just run."""
    return (min if job.scheduled else max)(start_of(part.record) for part in job.parts)


def _times_in(record: StepRecord) -> list[float | None]:
    times: list[float | None] = [start_of(record), end_of(record)]
    if allocation := record.allocation:
        times += allocation.submit_unix_s, allocation.eligible_unix_s
        times += (time for step in allocation.steps for time in (step.start_unix_s, step.end_unix_s))
    return times


def _batches(candidates: dict[_Key, tuple[float, int]]) -> Iterator[tuple[list[_Key], float]]:
    """In order of their first start, each with the first start of the next."""
    batch, steps = list[_Key](), 0
    for key in sorted(candidates, key=candidates.__getitem__):
        if steps >= _BATCH_STEPS:
            yield batch, candidates[key][0]
            batch, steps = [], 0
        batch.append(key)
        steps += candidates[key][1]
    yield batch, math.inf


def _by_user(keys: Iterable[_Key]) -> dict[int, list[str]]:
    job_ids = defaultdict(list)
    for uid, job_id in keys:
        job_ids[uid].append(job_id)
    return job_ids


def _rows(batch: list[_Key], views: dict[int, list[View]]) -> Iterable[list[_Row]]:
    """For each of the batch, its rows in all of its user's stores."""
    rows = {key: list[_Row]() for key in batch}
    for uid, its_jobs in _by_user(batch).items():
        for view in views[uid]:
            for name, text in view.rows(its_jobs):
                rows.get((uid, job_of(name)), []).append((view, name, text))
    return rows.values()
