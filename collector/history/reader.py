"""Reading the history: every source that the caller may see, as a stream of jobs."""

import heapq
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence

from jobacct.collector.core.ending import check_times, start_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.identity import ids_of, job_label
from jobacct.collector.history.database import Selection, parse_record
from jobacct.collector.history.details import Details
from jobacct.collector.history.grouping import each_once, group_jobs
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.jobs import Job, Stored, ran_within
from jobacct.collector.history.journal import job_of
from jobacct.collector.history.source import Found, RecordSource, Stores, UsersJob
from jobacct.collector.history.store import Problem

_BATCH_STEPS = 256
_UNTRUSTED_NOTE = "This record comes from the user's own store, which the user can edit."


class NoSuchJobError(InputError):
    exit_status = 1


class History:
    """What cannot be read is left out, and named in `problems`. As root this forks, so call it without threads."""

    def __init__(
        self,
        uids: frozenset[int] | None = None,
        spool: str | None = None,
        every_home: bool = False,
        hub: HubAddress | None = None,
    ) -> None:
        self.problems: list[Problem] = []
        self._sources: list[RecordSource] = [Stores(uids, spool, every_home, self.problems)]
        if hub:
            from jobacct.collector.history.hub_source import HubSource

            self._sources.append(HubSource(hub, uids, self.problems))

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def warn(self, text: str) -> None:
        self.problems.append(Problem(text))

    def jobs(self, selection: Selection) -> Iterator[Job]:
        """The jobs that `selection` touches, each with all of its steps, in order of their start."""
        candidates = self._candidates(selection)
        for source in self._sources:
            source.expect_rows(candidates)
        since = selection.since or 0
        if selection.jobs and selection.jobs <= {job for _, job in candidates}:
            since = min(start for start, _ in candidates.values())
        for source in self._sources:
            source.tell_losses(since)
        waiting: list[tuple[float, int, str, int, Job]] = []  # a reused id's later runs are read with its first
        order = itertools.count()
        for batch, next_start in _batches(candidates):
            for rows in self._rows(batch):
                for job in self._jobs_of(rows, selection):
                    label = job_label(job.identity)  # Slurm's times are whole seconds, so members often tie
                    heapq.heappush(waiting, (start_of(job.stored[0].record), len(label), label, next(order), job))
            while waiting and waiting[0][0] < next_start:
                yield heapq.heappop(waiting)[-1]

    def _candidates(self, selection: Selection) -> dict[UsersJob, tuple[float, int]]:
        """The first start and the rough number of records of each job that may be selected."""
        candidates: dict[UsersJob, tuple[float, int]] = {}
        for source in self._sources:
            for uid, job_id, start, count in source.jobs(selection):
                first, others = candidates.get((uid, job_id), (start, 0))
                candidates[uid, job_id] = min(start, first), count + others
        return candidates

    def _rows(self, batch: list[UsersJob]) -> Iterable[list[Found]]:
        """For each of the batch, its rows in all sources."""
        rows = {key: list[Found]() for key in batch}
        for source in self._sources:
            for row in source.rows(batch):
                rows.get((row.place.uid, job_of(row.name)), []).append(row)
        return rows.values()

    def _jobs_of(self, rows: list[Found], selection: Selection) -> list[Job]:
        if not selection.has_words([row.text for row in rows]):
            return []
        jobs = group_jobs(each_once(filter(None, map(self._stored, rows))))
        if selection.jobs is not None:
            jobs = [job for job in jobs if selection.jobs & (ids_of(job.identity) if selection.families else {job.id})]
        return [job for job in jobs if ran_within([part.record for part in job.stored], selection)]

    def _stored(self, row: Found) -> Stored | None:
        place, name, text, editor = row
        try:
            record = parse_record(text)
            if not name.startswith(f"{record.job}.{record.step}."):
                raise InputError("it is filed under another job's id")
            check_times(record)
        except InputError as error:
            self.warn(f"a record in {place.folder} was left out: {error}")
            return None
        if editor:
            record.uid, record.user = place.uid, editor
            record.quality.notes.append(_UNTRUSTED_NOTE)
        return Stored(record, place, name)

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
        firsts = sorted(start for start, _ in self._candidates(Selection()).values())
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

    def expect_details(self, parts: Sequence[Stored]) -> None:
        """Tell what `details` will be asked for, in order, so that a source can fetch many at once."""
        for source in self._sources:
            source.expect_details([part for part in parts if source.holds(part.place)])

    def details(self, part: Stored) -> Details:
        try:
            plain = next(source for source in self._sources if source.holds(part.place)).details(part)
            return Details.from_plain(plain) if plain else Details()
        except InputError as error:
            self.warn(f"the series and tree of step {part.name} were left out: {error}")
            return Details()


def _begun(job: Job) -> float:
    """Outside Slurm, each step is a command that the user has just run."""
    return (min if job.scheduled else max)(start_of(part.record) for part in job.parts)


def _batches(candidates: dict[UsersJob, tuple[float, int]]) -> Iterator[tuple[list[UsersJob], float]]:
    """In order of their first start, each with the first start of the next."""
    batch, steps = list[UsersJob](), 0
    for key in sorted(candidates, key=candidates.__getitem__):
        if steps >= _BATCH_STEPS:
            yield batch, candidates[key][0]
            batch, steps = [], 0
        batch.append(key)
        steps += candidates[key][1]
    yield batch, math.inf
