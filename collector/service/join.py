"""Learns from Slurm's database what a node cannot know of its jobs, and stores it as one more record of each.

A job that is waited on has a marker beside the history, joins/UID.JOB.START.LEADS, which outlasts a crash.
"""

import os
import random
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.errors import JobacctError, UnavailableError, describe_fault
from jobacct.collector.core.identity import ONE_NODE_STEPS, job_label
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.grouping import CLOCK_SLACK_S, distance_s
from jobacct.collector.history.journal import policy_of
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.writer import store_final
from jobacct.collector.host import folders
from jobacct.collector.host.worker import Worker
from jobacct.collector.service.comment import write_comment
from jobacct.collector.service.sacct_client import Sacct
from jobacct.collector.service.sacct_jobs import MOST_JOBS_A_CALL, allocations, is_settled

# In periods: the longest pause between two questions about one job, and that while its step runs or sacct fails.
_LONGEST_PAUSE, _LONGEST_SILENCE = 15, 60
_PATIENCE_S = 7 * journal.DAY_S
_COMMENT_PATIENCE_S = 7200
_MOST_WAITING = 50_000
_MARKER = re.compile(r"([0-9]+)\.([0-9]+)\.([0-9]+)\.([01])")


class _Key(NamedTuple):
    """A run of a job, by the start of one of its steps here."""

    uid: int
    job: str
    start_unix_s: int
    leads: int  # 0 on the node that asks in case the first one has failed


@dataclass
class _Wait:
    due: float
    expires: float
    pause: int  # in periods


def _key_of(record: StepRecord) -> _Key | None:
    """None if it is for other nodes to ask. However wide a job is and however many steps it has, few do."""
    if record.uid is None or not re.fullmatch("[0-9]+", record.job):
        return None
    if record.step in ONE_NODE_STEPS:
        place = 0
    elif record.step in ("0", "0+0"):
        place = min((task.node_id for task in record.tasks), default=2)
    elif record.step == "extern" and record.request.nodes in (1, 2):  # it has no task to tell its place
        place = 1
    else:
        return None
    return _Key(record.uid, record.job, int(start_of(record)), int(place == 0)) if place < 2 else None


class Joiner:
    """Any thread may call it, and no call waits. There is at most one call of sacct in a period."""

    def __init__(self, settings: Settings, sender: Sender | None, warn: Callable[[str], None]) -> None:
        self._sender, self._warn = sender, warn
        self.configure(settings)
        self._folder = os.path.join(folders.state_dir(), "joins")
        self._marker, self._asker = (Worker(name, self._faulted) for name in ("join-marks", "join"))
        self._lock = threading.Lock()
        self._waiting: dict[_Key, _Wait] = {}
        self._sacct: Sacct | None = None
        self._quiet_until, self._failures = 0.0, 0
        self._most_jobs = MOST_JOBS_A_CALL
        self._problem_told = False

    def configure(self, settings: Settings) -> None:
        self._settings, self._policy = settings, policy_of(settings)
        by_hub = settings.hub and not settings.admin_comment and "sacct_period" not in settings.origins
        self._period_s = settings.sacct_period if settings.history and not by_hub else 0

    def start(self) -> None:
        """Take up the jobs that were waited on by an earlier service, or under earlier settings."""
        if self._period_s:
            self._marker.submit(self._take_up)

    def step_began(self, record: StepRecord) -> None:
        """With a step's first checkpoint. The marker is for a node that fails, and so never sees the end."""
        if self._period_s and (key := _key_of(record)):
            self._marker.submit(partial(self._wait_for, key, _LONGEST_SILENCE))

    def step_ended(self, record: StepRecord) -> None:
        """With a step's final record, once it is stored."""
        if self._period_s and (key := _key_of(record)):
            self._marker.submit(partial(self._wait_for, key, 1))

    def _faulted(self, error: Exception) -> None:
        self._warn(f"joining jobs with sacct: {describe_fault(error)}")

    def _tell(self, problem: UnavailableError | None) -> None:
        if problem and not self._problem_told:
            self._warn(f"jobs lack Slurm's names, limits and states, since {problem}")
        elif self._problem_told and not problem:
            self._warn("sacct answers now")
        self._problem_told = bool(problem)

    def _jittered(self, periods: float) -> float:
        return time.monotonic() + periods * self._period_s * random.uniform(0.5, 1)

    # What is waited on

    def _take_up(self) -> None:
        for match in filter(None, map(_MARKER.fullmatch, folders.names_in(self._folder))):
            self._wait_for(_Key(int(match[1]), match[2], int(match[3]), int(match[4])), 1)

    def _wait_for(self, key: _Key, periods: int) -> None:
        try:
            self._sacct = self._sacct or Sacct(self._settings)
        except UnavailableError as error:
            self._tell(error)
            return
        due = self._jittered(periods)
        with self._lock:
            if key not in self._waiting and len(self._waiting) >= _MOST_WAITING:
                return
            wait = self._waiting.setdefault(key, _Wait(due, time.monotonic() + _PATIENCE_S, periods))
            wait.due, wait.pause = min(wait.due, due), periods
        self._asker.submit(self._ask, max(due, self._quiet_until) - time.monotonic())
        folders.make_own_dir(self._folder, 0o700)
        open(self._path(key), "wb").close()

    def _path(self, key: _Key) -> str:
        return os.path.join(self._folder, ".".join(map(str, key)))

    def _forget(self, key: _Key) -> None:
        with self._lock:
            del self._waiting[key]
        self._marker.submit(partial(self._unmark, key))

    def _unmark(self, key: _Key) -> None:
        if key not in self._waiting:
            journal.remove([self._path(key)])

    # Asking

    def _ask(self) -> None:
        if not self._period_s:
            return
        try:
            if time.monotonic() >= self._quiet_until and (batch := self._take_batch()):
                self._call(batch)
        finally:
            with self._lock:
                due = min((wait.due for wait in self._waiting.values()), default=None)
            if due is not None:
                self._asker.submit(self._ask, max(due, self._quiet_until) - time.monotonic())

    def _take_batch(self) -> dict[str, list[_Key]]:
        """By job id, those that are due before the next call could be. Each is put off, in case it has not ended."""
        batch, until = defaultdict[str, list[_Key]](list), time.monotonic() + self._period_s
        with self._lock:
            for key, wait in sorted(self._waiting.items(), key=lambda item: item[1].due):
                if key.job in batch or (wait.due <= until and len(batch) < self._most_jobs):
                    batch[key.job].append(key)
                    wait.pause = max(wait.pause, min(wait.pause * 2, _LONGEST_PAUSE))
                    wait.due = self._jittered(wait.pause)
        return batch

    def _call(self, batch: dict[str, list[_Key]]) -> None:
        assert self._sacct
        runs = defaultdict(list)
        try:
            for record in allocations(self._sacct, batch):
                for job in {record.job, record.het_job}:
                    runs[record.uid, job].append(record)
        except UnavailableError as error:
            self._failures = min(self._failures + 1, _LONGEST_SILENCE)
            self._most_jobs = max(len(batch) // 2, 1)  # one job may be the cause, as a huge array's last task can
            self._tell(error)
        else:
            self._failures, self._most_jobs = 0, min(self._most_jobs * 2, MOST_JOBS_A_CALL)
            self._tell(None)
        finally:
            backed_off = self._jittered(min(2**self._failures, _LONGEST_SILENCE))
            self._quiet_until = max(backed_off, time.monotonic() + self._period_s)
        kept: dict[str, bool] = {}  # by run, since several of a job's steps may wait here
        leading = {key.job for keys in batch.values() for key in keys if key.leads}
        for key in (key for keys in batch.values() for key in keys):
            its_runs = runs[key.uid, key.job]
            if ended := {journal.step_name(run): run for run in _ended_runs(key, its_runs)}:
                kept |= {name: self._keep(run, run.job in leading) for name, run in ended.items() if name not in kept}
                if all(kept[name] for name in ended):
                    self._forget(key)
            elif any(run.state in LIVE_STATES for run in its_runs):
                self._waiting[key].expires = time.monotonic() + _PATIENCE_S
            elif time.monotonic() > self._waiting[key].expires:
                self._forget(key)
                if not self._failures:
                    self._warn(f"job {key.job} is not in Slurm's database after a week, so it stays as the node saw it")

    def _keep(self, run: StepRecord, leads: bool) -> bool:
        """False if it is to be tried again."""
        assert self._sacct
        try:
            for warning in store_final(run, self._policy, self._sender):
                self._warn(warning)
        except JobacctError as error:
            self._warn(f"Slurm's account of job {job_label(run)} is not kept yet: {error}")
            return False
        try:
            return not (leads and self._settings.admin_comment) or write_comment(self._sacct, run, self._policy)
        except UnavailableError as error:
            if too_late := time.time() > end_of(run) + _COMMENT_PATIENCE_S:
                self._warn(f"job {job_label(run)} gets no AdminComment: {error}")
            return too_late


def _ended_runs(key: _Key, runs: list[StepRecord]) -> list[StepRecord]:
    """The step's run and that run's other components, which may have had no step. Empty until all are over."""
    by_job: dict[str, list[StepRecord]] = {key.job: []}
    for run in runs:
        if run.state in LIVE_STATES or distance_s(key.start_unix_s, run) <= CLOCK_SLACK_S:
            by_job.setdefault(run.job, []).append(run)
    found = [_with_later_sizes(first, runs) if (first := _run_of(key, near)) else [] for near in by_job.values()]
    return [run for sizes in found for run in sizes] if all(found) else []


def _with_later_sizes(first: StepRecord, runs: list[StepRecord]) -> list[StepRecord]:
    """Slurm ends a job's row when it is resized, and goes on in a new one. Empty until the last is over."""
    sizes = [first]
    for run in runs[runs.index(first) + 1 :]:
        if sizes[-1].state == "RESIZING" and run.job == first.job:
            sizes.append(run)
    now, last = time.time(), sizes[-1]
    more_to_come = last.state == "RESIZING" and now < end_of(last) + CLOCK_SLACK_S
    return sizes if not more_to_come and all(is_settled(run, now) for run in sizes) else []


def _run_of(key: _Key, runs: list[StepRecord]) -> StepRecord | None:
    """The run in which the step started, once it is over. Clocks differ, so failing that it is the nearest."""
    ended = [run for run in runs if run.state not in LIVE_STATES]
    if not (run := min(ended, key=partial(distance_s, key.start_unix_s), default=None)):
        return None
    slack_s = CLOCK_SLACK_S if len(ended) == len(runs) else 0  # or it may be of the run that has yet to end
    return run if distance_s(key.start_unix_s, run) <= slack_s else None
