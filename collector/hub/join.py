"""Stores Slurm's account of every job that ends, whether or not a node has a record of it."""

import itertools
import logging
import time
from collections.abc import Iterable

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError, describe_fault
from jobacct.collector.history.hub_protocol import Parcel
from jobacct.collector.history.journal import DAY_S
from jobacct.collector.host.worker import Worker
from jobacct.collector.hub import schema
from jobacct.collector.hub.intake import Intake
from jobacct.collector.hub.store import HubStore
from jobacct.collector.service.sacct_client import Sacct
from jobacct.collector.service.sacct_jobs import MOST_JOBS_A_CALL, allocations, is_settled

# With these, sacct's window selects by the end. Without, it would list every waiting and running job too.
_ENDED = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,RV,TO"
# After an outage, slurmdbd answers before slurmctld has told it all. So a time is asked about for this long at least.
_LOOK_BACK_S = 3600
_MOST_OLDER_A_PERIOD, _MOST_TRIED_AGAIN = 5000, 10


class HubJoiner:
    def __init__(self, store: HubStore, intake: Intake, settings: Settings) -> None:
        self._store, self._intake, self._settings = store, intake, settings
        self._worker = Worker("join", lambda error: self._tell(describe_fault(error)))
        self._sacct: Sacct | None = None
        self._answering_since: float | None = None
        self._most_jobs = MOST_JOBS_A_CALL
        self._problem: str | None = None
        self._aside: list[str] = []  # the jobs that sacct fails on, each by itself

    def start(self) -> None:
        if self._settings.sacct_period:
            self._worker.submit(self._run)

    def _tell(self, problem: str | None) -> None:
        if problem and not self._problem:
            logging.warning("jobs lack Slurm's names, limits and states, since %s", problem)
        elif self._problem and not problem:
            logging.info("sacct answers now")
        self._problem = problem

    def _run(self) -> None:
        try:
            self._sacct = self._sacct or Sacct(self._settings)
            self._join(self._sacct)
            self._tell(None)
        except Exception:
            self._answering_since = None
            raise
        finally:
            self._worker.submit(self._run, self._settings.sacct_period)

    def _join(self, sacct: Sacct) -> None:
        now = int(time.time())
        with self._store.reading() as sql:
            since, asked_until = (schema.fact(sql, name) for name in ("joined_until_unix_s", "asked_until_unix_s"))
            self._aside = schema.fact(sql, "jobs_set_aside") or []
        if since is None:  # what ended before the hub's first start is joined only if a node has a record of it
            self._note("joined_until_unix_s", since := now)
        for first in range(since, now + 1, DAY_S):
            self._keep(sacct, self._ended(sacct, first, min(first + DAY_S, now)))
        self._join_older(sacct, since, asked_until or 0)
        self._most_jobs = min(2 * self._most_jobs, MOST_JOBS_A_CALL)
        self._answering_since = self._answering_since or now
        if now - self._answering_since >= _LOOK_BACK_S:
            self._note("joined_until_unix_s", max(since, int(self._answering_since)))
            self._answering_since = now
            self._try_again(sacct)

    def _ended(self, sacct: Sacct, since: int, until: int) -> Iterable[str]:
        """The jobs that ran, ended in this time, and are not joined."""
        with self._store.reading() as sql:
            query = "SELECT job, start_unix_s FROM jobs WHERE joined AND end_unix_s BETWEEN ? AND ?"
            joined = set(sql.execute(query, [since - 60, until + 60]).fetchall())
        now = int(time.time())
        window = f"--starttime=now-{max(now - since, 0) + 2}", f"--endtime=now-{max(now - until, 0)}"
        options = "--allocations", "--duplicates", "--allusers", f"--state={_ENDED}", *window
        return dict.fromkeys(
            row["JobIDRaw"]
            for row in sacct.rows(("JobIDRaw", "Start", "End", "NodeList"), *options)
            if row["Start"].isdecimal() and row["End"].isdecimal() and " " not in row["NodeList"]  # "None assigned"
            if (row["JobIDRaw"], int(row["Start"])) not in joined
        )

    def _join_older(self, sacct: Sacct, since: float, asked_until: float) -> None:
        """Jobs that no window will have, as from an import, are asked about once after each change."""
        older = (
            "FROM jobs WHERE scheduled AND NOT joined AND end_unix_s < ? AND number < 4294967296"
            " AND changed_unix_s > ? ORDER BY changed_unix_s LIMIT ?"
        )
        with self._store.reading() as sql:
            rows = sql.execute(f"SELECT job, changed_unix_s {older}", [since, asked_until, _MOST_OLDER_A_PERIOD])
            found = rows.fetchall()
        if found:
            self._keep(sacct, dict.fromkeys(job for job, _ in found))
            self._note("asked_until_unix_s", found[-1][1])

    def _keep(self, sacct: Sacct, jobs: Iterable[str]) -> None:
        """A failure halves the next call, since one job may be its cause. One that fails alone is set aside."""
        rest, failure = (job for job in jobs if job not in self._aside), None
        while batch := frozenset(itertools.islice(rest, self._most_jobs)):
            try:
                runs = _runs(sacct, batch)
            except UnavailableError as error:
                self._most_jobs = max(len(batch) // 2, 1)
                if len(batch) == 1:
                    logging.warning("job %s is not joined, and is tried again each hour: %s", *batch, error.cause)
                    self._set_aside([*self._aside, *batch])
                if failure:
                    raise
                failure = error
                continue
            self._submit(runs)
        if failure:
            raise failure

    def _try_again(self, sacct: Sacct) -> None:
        for job in self._aside[:_MOST_TRIED_AGAIN]:
            try:
                self._submit(_runs(sacct, frozenset([job])))
                self._set_aside(self._aside[1:])
            except UnavailableError:
                self._set_aside([*self._aside[1:], job])

    def _submit(self, runs: list[Parcel]) -> None:
        for _, cause in self._intake.submit(runs).result() if runs else ():
            logging.warning("Slurm's account of a job was left out: %s", cause)

    def _set_aside(self, jobs: list[str]) -> None:
        self._note("jobs_set_aside", jobs)
        self._aside = jobs

    def _note(self, name: str, value: object) -> None:
        with self._store.writing() as sql:
            schema.set_fact(sql, name, value)


def _runs(sacct: Sacct, jobs: frozenset[str]) -> list[Parcel]:
    return [Parcel.of(run) for run in allocations(sacct, jobs) if is_settled(run, time.time())]
