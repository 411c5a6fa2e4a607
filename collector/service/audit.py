"""What `jobacct doctor --slurm` finds: the jobs, steps and nodes that sacct has and the history lacks."""

import contextlib
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.collector.core.ending import end_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.hostlist import parse_nodes
from jobacct.collector.core.identity import job_label
from jobacct.collector.core.joined import Gap
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.database import Selection
from jobacct.collector.history.grouping import group_jobs
from jobacct.collector.history.jobs import Job, Stored
from jobacct.collector.history.journal import step_name
from jobacct.collector.history.places import kept_by_root
from jobacct.collector.history.reader import History
from jobacct.collector.service.sacct_client import Sacct
from jobacct.collector.service.sacct_jobs import MOST_JOBS_A_CALL, allocations, is_settled


class Audited(NamedTuple):
    """One run of a job that sacct has."""

    allocation: StepRecord
    joined: bool  # the history has the allocation
    missing: dict[str, list[str]]  # by step, the nodes that have no record of it

    def to_dict(self) -> dict[str, object]:
        record = self.allocation
        ids = {"id": job_label(record), "job": record.job, "uid": record.uid, "start_unix_s": record.start_unix_s}
        return ids | {"joined": self.joined, "missing": self.missing}


def audit(sacct: Sacct, history: History, since: float, until: float, nodes: set[str] | None) -> Iterator[Audited]:
    """Every job that ended in this time, and ran on one of `nodes` if they are given."""
    # Slurm leaves out the steps that are outside a window, so the first call only finds the ids.
    options = [
        f"--{name}=now-{max(int(time.time() - at), 0)}" for name, at in (("starttime", since), ("endtime", until))
    ]
    options += ["--allusers"] * (os.geteuid() == 0) + ([f"--nodelist={','.join(sorted(nodes))}"] if nodes else [])
    rows = sacct.rows(("JobIDRaw", "End"), "--allocations", "--duplicates", *options)
    ids = iter(dict.fromkeys(row["JobIDRaw"] for row in rows if row["End"].isdecimal()))
    while batch := frozenset(itertools.islice(ids, MOST_JOBS_A_CALL)):
        runs = defaultdict(list)
        for record in allocations(sacct, batch):
            if record.job in batch and is_settled(record, time.time()) and os.geteuid() in (0, record.uid):
                runs[record.uid, record.job].append(record)
        stored: dict[tuple[int, str], list[Stored]] = defaultdict(list)
        for job in history.jobs(Selection(batch)):
            stored[job.place.uid, job.id] += job.stored
        for (uid, job_id), its_runs in runs.items():
            for found in _compare(its_runs, stored[uid or 0, job_id], nodes):
                if since <= end_of(found.allocation) <= until:
                    yield found


def _compare(runs: list[StepRecord], stored: list[Stored], nodes: set[str] | None) -> Iterator[Audited]:
    """What a user kept counts only where root kept nothing, as in a spool folder without ACLs."""
    place = min((part.place for part in stored), key=lambda one: one.keeper, default=kept_by_root(runs[0].uid or 0))
    stored = [part for part in stored if part.place.keeper == place.keeper]
    names = {part.name for part in stored if part.record.allocation}
    steps = [part for part in stored if not part.record.allocation]
    for job in group_jobs([*steps, *(Stored(run, place, step_name(run)) for run in runs)]):
        if job.allocation and (not nodes or not nodes.isdisjoint(job.allocation.record.node.split(","))):
            yield Audited(job.allocation.record, job.allocation.name in names, _missing(job, nodes))


def _missing(job: Job, nodes: set[str] | None) -> dict[str, list[str]]:
    lacking = {gap.step: [node for node in _nodes_without(gap) if not nodes or node in nodes] for gap in job.gaps}
    return {step: its_nodes for step, its_nodes in lacking.items() if its_nodes}


def _nodes_without(gap: Gap) -> list[str]:
    recorded = set(gap.recorded)
    with contextlib.suppress(InputError):
        return [node for node in parse_nodes(gap.nodes or "") if node not in recorded]
    return []
