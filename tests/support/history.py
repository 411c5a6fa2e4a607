"""Steps of known cost, and ways to store and read them."""

import contextlib
import io
import os
import time
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from jobacct.collector.cli import stderr
from jobacct.collector.cli.main import main
from jobacct.collector.config import Settings
from jobacct.collector.core.hostlist import parse_nodes
from jobacct.collector.core.identity import allocation_step
from jobacct.collector.core.record import (
    Allocation,
    Container,
    Cpu,
    Exit,
    ListedStep,
    Memory,
    Process,
    Quality,
    Request,
    StepRecord,
    Usage,
)
from jobacct.collector.history.database import Selection
from jobacct.collector.history.journal import policy_of
from jobacct.collector.history.reader import History
from jobacct.collector.history.writer import HistoryWriter

MIB = 1 << 20
HOSTILE = '<img src=x>"\x1b[2J\u202e\udcff\n'


def task(rank, cpu_s, peak_mib=100):
    return Usage(task_id=rank, exit=Exit(0), cpu=Cpu(total_s=cpu_s), memory=Memory(peak_bytes=peak_mib * MIB))


def step(job="1", step="0", *, start=None, elapsed_s=10.0, cpu_s=8.0, peak_mib=100, **changes):
    """A finished step. By default it ends now."""
    start = time.time() - elapsed_s if start is None else start
    record = StepRecord(job=job, step=step, node="n1", command=["/bin/work", "-x"], uid=os.geteuid())
    record.state, record.exit, record.quality = "COMPLETED", Exit(0), Quality(tracker="bpf", lost_events=0)
    record.start_unix_s, record.end_unix_s, record.elapsed_s = start, start + elapsed_s, elapsed_s
    record.cpu, record.memory = Cpu(cpu_s, 0.0, cpu_s), Memory(peak_bytes=peak_mib * MIB)
    return replace(record, **{"tasks": [task(0, cpu_s, peak_mib)], **changes})


def slurm_step(job="1", step_id="0", *, node_id=0, **changes):
    """As the node service records it without the plugin."""
    path = f"/sys/fs/cgroup/system.slice/slurmstepd.scope/job_{job}/step_{step_id}/user"
    made = {"node": f"n{node_id + 1}", "tasks": [replace(task(node_id, 8.0), node_id=node_id)]}
    return step(job, step_id, container=Container(1, path), **made | changes)


def listed(step_id, nodes="n1", **changes):
    request = Request(nodes=len(parse_nodes(nodes)))
    return replace(ListedStep(step_id, step_id, nodes, "COMPLETED", Exit(0), request=request), **changes)


def allocation(job="1", *steps, start, elapsed_s=30, **changes):
    """As it is made from sacct's rows."""
    record = StepRecord(job=job, node="n1", uid=os.geteuid(), name="pipeline", state="COMPLETED", exit=Exit(0))
    record.start_unix_s, record.end_unix_s, record.elapsed_s = int(start), int(start) + elapsed_s, elapsed_s
    steps = [replace(one, start_unix_s=one.start_unix_s or int(start)) for one in steps]
    record = replace(record, allocation=Allocation(steps=steps), **changes)
    return replace(record, step=allocation_step(record))


def running(record, elapsed_s=0.0, **changes):
    return replace(record, state="RUNNING", exit=Exit(), end_unix_s=None, elapsed_s=elapsed_s, **changes)


def process(id, parent, comm, cpu_s=1.0, start_s=0.0, end_s=1.0, **changes):
    return Process(id, parent, 100 + id, 0, comm, start_s=start_s, end_s=end_s, cpu_s=cpu_s, **changes)


def new_writer(takes_over=False, patience_s=None, **policy):
    return HistoryWriter(policy_of(Settings())._replace(**policy), None, takes_over, patience_s)


def store(record, processes=(), samples=(), **policy):
    writer = new_writer(**policy)
    writer.started(running(record))
    for sample in samples:
        writer.sampled(sample)
    writer.processes_ended(processes)
    writer.finished(record)
    writer.hand_over()
    return record


def stored_records():
    return [part.record for job in History().jobs(Selection()) for part in job.parts]


def details_of(job):
    history = History()
    return history.details(history.job(job).parts[0])


class Result(NamedTuple):
    status: int
    out: str
    err: str


def jobacct(*arguments):
    """The command line, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(stderr, "tell", err.write),
    ):
        status = main([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())
