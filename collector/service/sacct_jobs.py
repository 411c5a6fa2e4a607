"""sacct's rows as records of allocations."""

import contextlib
import re
import time
from collections.abc import Collection, Iterator, Sequence
from typing import get_args

from jobacct.collector.core.ending import end_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.hostlist import parse_nodes
from jobacct.collector.core.identity import allocation_step
from jobacct.collector.core.record import LIVE_STATES, Allocation, Exit, ListedStep, Request, State, StepRecord
from jobacct.collector.core.units import parse_duration
from jobacct.collector.host.users import user_name
from jobacct.collector.service.sacct_client import Sacct

MOST_JOBS_A_CALL = 500

_COLUMNS = (
    *("JobIDRaw", "JobID", "Cluster", "UID", "State", "ExitCode", "DerivedExitCode", "NodeList"),
    *("Submit", "Eligible", "Start", "End", "ElapsedRaw", "Suspended", "TimelimitRaw", "ReqTRES", "AllocTRES"),
    *("TRESUsageInTot", "JobName", "Account", "Partition", "QOS"),
)
_LONGEST_NAME = 1024
# Slurm may have a job's end before those of its steps, and in 22.05 before its partition. Some of those never come.
_SETTLING_S = 600
_LATEST_REQUEUE_S = 86400  # after a run's end. Any later, and the id has been reused
_STATES: dict[str, State] = {state: state for state in get_args(State)}

_Cells = dict[str, str]


def allocations(sacct: Sacct, jobs: Collection[str]) -> Iterator[StepRecord]:
    """Every run of these raw ids, and of the other components of the heterogeneous jobs that they lead.

    One that waits is RUNNING, with no start. One that ended without having started is left out.
    """
    if sacct.has_column("Restarts"):
        return _records(sacct, jobs, (*_COLUMNS, "Restarts"))
    return _with_attempts(_records(sacct, jobs, _COLUMNS))


def _with_attempts(records: Iterator[StepRecord]) -> Iterator[StepRecord]:
    """For Slurm 22.05, by counting runs. sacct lists them as they were submitted, and a requeue submits a job anew."""
    latest: dict[tuple[int | None, str], tuple[int, float]] = {}  # the next attempt, and when it would be submitted
    for record in records:
        attempt, since = latest.get((record.uid, record.job), (0, 0))
        submitted = (record.allocation and record.allocation.submit_unix_s) or 0
        record.attempt = attempt if submitted <= since + _LATEST_REQUEUE_S else 0
        latest[record.uid, record.job] = record.attempt + (record.state != "RESIZING"), end_of(record)
        yield record


def _records(sacct: Sacct, jobs: Collection[str], columns: Sequence[str]) -> Iterator[StepRecord]:
    record, states = None, dict[str, State]()  # of each id's latest row
    for cells in sacct.rows(columns, "--duplicates", "--allusers", f"--jobs={','.join(jobs)}"):
        job, _, step = cells["JobIDRaw"].partition(".")
        if not step:
            yield from [record] if record else ()
            wanted = job in jobs or cells["JobID"].partition("+")[0] in jobs  # an array's id selects all its tasks
            if (record := _allocation(cells) if wanted else None) and record.allocation:
                record.allocation.resized = "RESIZING" in (record.state, states.get(job))
                states[job] = record.state
        elif record and record.allocation and record.job == job:
            record.allocation.steps.append(_step(step, cells, record))
    yield from [record] if record else ()


def is_settled(record: StepRecord, now: float) -> bool:
    """Whether Slurm has no more to say of it."""
    if record.state in LIVE_STATES or not record.allocation or record.end_unix_s is None:
        return False
    return (
        bool(record.partition and all(step.state for step in record.allocation.steps))
        or now > record.end_unix_s + _SETTLING_S
    )


def _allocation(cells: _Cells) -> StepRecord | None:
    if (uid := _number(cells["UID"])) is None:
        return None
    record = StepRecord(job=cells["JobIDRaw"], uid=uid, user=user_name(uid), exit=_exit(cells["ExitCode"]))
    record.name, record.account, record.partition, record.qos, record.cluster = (
        cells[column][:_LONGEST_NAME] or None for column in ("JobName", "Account", "Partition", "QOS", "Cluster")
    )
    record.attempt = _number(cells.get("Restarts", ""))
    if member := re.fullmatch(r"([0-9]{1,10})_([0-9]{1,10})", cells["JobID"]):
        record.array_job, record.array_task = member[1], int(member[2])
    elif member := re.fullmatch(r"([0-9]{1,10})\+([0-9]{1,10})", cells["JobID"]):
        record.het_job, record.het_offset = member[1], int(member[2])
    record.step = allocation_step(record)
    record.start_unix_s, record.end_unix_s, record.elapsed_s = _times(cells)
    with contextlib.suppress(InputError):
        record.suspended_s = parse_duration(cells["Suspended"])
    with contextlib.suppress(InputError):
        record.node = "" if " " in cells["NodeList"] else ",".join(parse_nodes(cells["NodeList"]))  # "None assigned"
    if record.end_unix_s is not None:
        if record.start_unix_s is None or not record.node:
            return None
        record.state = _final_state(cells) or "LOST"
    if by := re.fullmatch(r"CANCELLED by ([0-9]+)", cells["State"]):
        record.reason = f"cancelled by uid {by[1]}"
    minutes = _number(cells["TimelimitRaw"])
    record.request = _request(cells["AllocTRES"])
    record.request.mem_bytes = _request(cells["ReqTRES"]).mem_bytes or record.request.mem_bytes
    record.request.time_s = minutes * 60.0 if minutes else None
    record.allocation = Allocation(
        submit_unix_s=_number(cells["Submit"]),
        eligible_unix_s=_number(cells["Eligible"]),
        time_limit=None if minutes else cells["TimelimitRaw"] or None,
        requested_tres=cells["ReqTRES"] or None,
        allocated_tres=cells["AllocTRES"] or None,
        derived_exit=_exit(cells["DerivedExitCode"]),
    )
    return record


def _step(step: str, cells: _Cells, job: StepRecord) -> ListedStep:
    name, nodes = cells["JobName"][:_LONGEST_NAME] or None, cells["NodeList"] or None
    state, exit, request = _final_state(cells), _exit(cells["ExitCode"]), _request(cells["AllocTRES"])
    listed = ListedStep(step, name, nodes, state, exit, *_times(cells), request)
    lent = "=" not in cells["TRESUsageInTot"] and _may_be_lent(listed, job)
    if not state or state == "RESIZING" or (lent and time.time() <= end_of(job) + _SETTLING_S):
        listed.state, listed.exit, listed.end_unix_s, listed.elapsed_s = None, Exit(), None, None
    return listed


def _may_be_lent(step: ListedStep, job: StepRecord) -> bool:
    """Until a step's own end reaches slurmdbd, it has no usage, and sacct shows it with its job's end and state."""
    if step.step == "batch" and job.state == "COMPLETED":  # the script's end is what completed the job
        return False
    return (step.state, step.end_unix_s, step.exit) == (job.state, job.end_unix_s, Exit(code=0))


def _final_state(cells: _Cells) -> State | None:
    state = _STATES.get(cells["State"].partition(" ")[0])
    return None if state in LIVE_STATES else state


def _times(cells: _Cells) -> tuple[int | None, int | None, int | None]:
    return _number(cells["Start"]), _number(cells["End"]), _number(cells["ElapsedRaw"])


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,11}", text) else None


def _exit(text: str) -> Exit:
    code, _, signal = text.partition(":")
    return Exit(signal=_number(signal)) if _number(signal) else Exit(code=_number(code))


def _request(tres: str) -> Request:
    """From a text such as cpu=4,gres/gpu=1,mem=600M,node=2. Slurm writes 0 for what it does not know."""
    counts = {name: _number(count.removesuffix("M")) or None for name, count in re.findall(r"([^,=]+)=([^,]*)", tres)}
    mib = counts.get("mem")
    return Request(counts.get("cpu"), mib and mib << 20, None, counts.get("node"), counts.get("gres/gpu"))
