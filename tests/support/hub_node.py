"""A node's side of the hub. As a program it is a node that stores and sends steps, and can be killed at any moment."""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from dataclasses import replace
from unittest import mock

from jobacct.collector.config import load_settings
from jobacct.collector.core.ending import Exits, Unwatched, conclude, standing
from jobacct.collector.history.database import Selection
from jobacct.collector.history.hub_delivery import HubDelivery
from jobacct.collector.history.journal import job_of, policy_of, step_name
from jobacct.collector.history.places import kept_by_root
from jobacct.collector.history.reader import History
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.store import Store
from jobacct.collector.history.writer import HistoryWriter
from tests.support.history import process, running, slurm_step

START = 1_750_000_000


@contextlib.contextmanager
def elsewhere():
    """On a host with an empty history of its own."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, mock.patch.dict(os.environ, JOBACCT_STATE_DIR=folder):
        os.chmod(folder, 0o755)
        yield


def at_hub(hub):
    """The record and details of each step that it has."""
    with elsewhere(), contextlib.closing(History(hub=hub.address)) as history:
        parts = [part for job in history.jobs(Selection()) for part in job.parts]
        history.expect_details(parts)
        found = [(part.record, history.details(part)) for part in parts]
        assert history.problems == []
        return found


def final(node_id, job):
    """Each job has one step, on every node. Every other one is too short to move to the database at once."""
    return slurm_step(str(job), node_id=node_id, start=START + job, elapsed_s=0.5 + job % 2, cpu_s=job + node_id / 4)


def tree(job):
    return [process(n, None, f"p{job}") for n in range(600 if job % 10 == 0 else 4)]


def _store(record, processes, policy, sender):
    """What the history has is not stored again, as that would make up for a marker that was lost."""
    known = Store(kept_by_root(0)).find(step_name(record))
    if known and standing(known.record) >= standing(record):
        return
    writer = HistoryWriter(policy, sender, takes_over=bool(known))
    if not known:
        writer.started(running(record))
    writer.processes_ended(processes)
    writer.finished(record)
    writer.hand_over()


def _run_node(node_id, stop_file):
    """Until that file exists. Two jobs in three are first given up, and corrected after the next has been stored."""
    HubDelivery.longest_pause_s = 0.1
    policy = policy_of(load_settings({}))._replace(max_age_days=0)
    (sender := Sender(policy, lambda text: print(text, file=sys.stderr), lasting=True)).send()
    latest = max((int(job_of(name)) for name in Store(kept_by_root(0)).names()), default=1)
    print("ready", flush=True)
    for job in itertools.count(latest):
        record = final(node_id, job)
        if job % 3:
            record = conclude(replace(running(record, 0.25), tasks=[]), {}, Exits(), Unwatched.KILLED)
        _store(record, tree(job)[: 2 if job % 3 else None], policy, sender)
        if job > 1:
            _store(final(node_id, job - 1), tree(job - 1)[2:], policy, sender)
        if os.path.exists(stop_file):
            break
        time.sleep(0.02)
    _store(final(node_id, job), tree(job)[2:], policy, sender)
    while sender.unsent("hub"):
        time.sleep(0.02)
    print(job)


if __name__ == "__main__":
    _run_node(int(sys.argv[1]), sys.argv[2])
