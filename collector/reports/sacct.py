"""What sacct has and sstat lacks: the columns that describe a job."""

import math
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import cast

from jobacct.collector.core.ending import end_of
from jobacct.collector.core.record import LIVE_STATES, Exit, StepRecord
from jobacct.collector.core.slurm.fields import JOB_ID, USAGE_FIELDS
from jobacct.collector.core.slurm.formats import FormatOptions, format_count, format_duration, format_size
from jobacct.collector.core.slurm.table import Field
from jobacct.collector.history.database import Selection
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.findings import cores_used
from jobacct.collector.reports.sacct_times import format_time

DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
BRIEF = "JobID,State,ExitCode"
USAGE = "JobID,JobName,State%13,ExitCode,Elapsed,TotalCPU,CPUEff,PeakMem,ReqMem,MemEff,Processes"

_SLURMS_OWN_STEPS = ("batch", "extern", "interactive")
# The scheduler's business, by width: always blank, and here so that a script's columns stay in place.
_BLANK_COLUMNS = {
    6: "GID QOSRAW",
    7: "AssocID",
    8: "ReservationId",
    9: "Group Layout",
    10: "Account Cluster DBIndex FailedNode Licenses Partition Planned PlannedCPU Priority QOS QOSREQ ReqCPUFreq"
    " Reserved Restarts ResvCPU ResvCPURAW WCKey WCKeyID",
    12: "McsLabel",
    13: "PlannedCPURAW ReqCPUFreqGov ReqCPUFreqMax ReqCPUFreqMin",
    14: "Comment Extra",
    15: "AdminComment SystemComment",
    16: "BlockID",
    19: "Constraints Container Flags",
    20: "Reservation StdErr StdIn StdOut WorkDir",
}


@dataclass(eq=False, repr=False, kw_only=True)
class _Row(StepRecord):
    """A line of the table: a record, with what no record holds."""

    derived_exit: Exit | None = None
    keeper: int | None = None
    uncut: StepRecord  # the record before its times were cut to a window


def row(job: Job, record: StepRecord, window: Selection | None = None) -> StepRecord:
    """`record` is the job's total, or a step of it. With `window`, its times are cut to that; its usage never is."""
    line = _Row(**{field.name: getattr(record, field.name) for field in fields(record)}, uncut=record)
    line.keeper = next(iter(job.steps.values())).parts[0].place.keeper
    if not record.step:
        exits = (step.record.exit for step in job.steps.values() if step.name not in _SLURMS_OWN_STEPS)
        line.derived_exit = max(exits, key=lambda exit: (exit.code or 0, exit.signal or 0), default=Exit())
    if window and record.start_unix_s is not None:
        start, end = record.start_unix_s, end_of(record)
        line.start_unix_s = max(start, window.since or start)
        if window.until is not None and window.until < end:
            line.end_unix_s = window.until
        if (line.start_unix_s, line.end_unix_s) != (start, record.end_unix_s):
            inside_s = max((line.end_unix_s or end) - line.start_unix_s, 0)
            share = inside_s / (end - start) if end > start else 0
            line.elapsed_s = record.elapsed_s and round(record.elapsed_s * share, 3)
            line.suspended_s = record.suspended_s and round(record.suspended_s * share, 3)
    return line


def cpu_count(record: StepRecord) -> int:
    """Without a request, Slurm's default of a CPU for each task."""
    return math.ceil(record.limits.cpus or len(record.tasks) or 1)


def job_name(record: StepRecord) -> str:
    if record.step in _SLURMS_OWN_STEPS:
        return record.step
    return os.path.basename(record.command[0]) if record.command else ""


def _whole(seconds: float | None, factor: int = 1) -> int | None:
    return None if seconds is None else int(seconds) * factor


def _time_limit(record: StepRecord, raw: bool) -> str:
    if record.step:
        return ""
    if not record.limits.time_s:
        return "UNLIMITED"
    return str(math.ceil(record.limits.time_s / 60)) if raw else format_duration(record.limits.time_s)


def _memory_request(record: StepRecord, options: FormatOptions) -> str:
    return format_size(record.limits.mem_bytes and math.ceil(record.limits.mem_bytes / 2**20), options, "M")


def node_count(record: StepRecord) -> int:
    return record.node.count(",") + 1


def _tres(record: StepRecord, options: FormatOptions) -> str:
    memory = _memory_request(record, options)
    return f"cpu={cpu_count(record)},{f'mem={memory},' if memory else ''}node={node_count(record)}"


def _exit(record: StepRecord, exit: Exit | None) -> str:
    unknown = record.state == "LOST" or (record.exit == Exit() and record.state not in LIVE_STATES)
    return "" if exit is None or unknown else f"{exit.code or 0}:{exit.signal or 0}"


def _percent(used: float | None, granted: float | None) -> str:
    return f"{used / granted:.1%}" if used is not None and granted else ""


def _field(name: str, width: int, text: Callable[[_Row], str], own: bool = False) -> Field:
    return Field(name, width, lambda record, _: text(cast(_Row, record)), own=own)


def _job_only(name: str, width: int, text: Callable[[StepRecord], str]) -> Field:
    return _field(name, width, lambda record: "" if record.step else text(record))


def _blank_for_jobs(field: Field) -> Field:
    """As in sacct, statistics over tasks belong to steps."""
    if not field.name.startswith(("Max", "Min", "Ave", "TRESUsage", "NTasks")):
        return field
    return field._replace(text=lambda record, options: field.text(record, options) if record.step else "")


FIELDS = (
    JOB_ID,
    JOB_ID._replace(name="JobIDRaw"),
    _field("JobName", 10, job_name),
    _job_only("User", 9, lambda r: r.user or format_count(r.uid)),
    _job_only("UID", 6, lambda r: format_count(r.uid)),
    _field("ExitCode", 8, lambda r: _exit(r, r.exit)),
    _field("DerivedExitCode", 15, lambda r: _exit(r, r.derived_exit)),
    _field("Start", 19, lambda r: format_time(r.start_unix_s)),
    _field("End", 19, lambda r: format_time(r.end_unix_s)),
    *(_field(name, 19, lambda r: format_time(r.uncut.start_unix_s)) for name in ("Submit", "Eligible")),
    _field("ElapsedRaw", 10, lambda r: format_count(_whole(r.elapsed_s))),
    _field("CPUTime", 10, lambda r: format_duration(_whole(r.elapsed_s, cpu_count(r)))),
    _field("CPUTimeRAW", 10, lambda r: format_count(_whole(r.elapsed_s, cpu_count(r)))),
    _field("Timelimit", 10, lambda r: _time_limit(r, raw=False)),
    _field("TimelimitRaw", 10, lambda r: _time_limit(r, raw=True)),
    *(
        _field(name, width, lambda r: str(cpu_count(r)))
        for name, width in (("AllocCPUS", 10), ("NCPUS", 10), ("ReqCPUS", 8))
    ),
    *(
        _field(name, width, lambda r: str(node_count(r)))
        for name, width in (("NNodes", 8), ("AllocNodes", 10), ("ReqNodes", 8))
    ),
    Field("ReqMem", 10, _memory_request),
    Field("AllocTRES", 10, _tres),
    Field("ReqTRES", 10, _tres),
    _field("Reason", 22, lambda r: r.reason or "None"),
    _field("SubmitLine", 20, lambda r: shlex.join(r.command)),
    *map(_blank_for_jobs, USAGE_FIELDS),
    _field("CPUEff", 7, lambda r: _percent(cores_used(r.uncut), r.limits.cpus), own=True),
    _field("KeptBy", 6, lambda r: format_count(r.keeper), own=True),
    _field("MemEff", 7, lambda r: _percent(r.memory.peak_bytes, r.limits.mem_bytes), own=True),
    *(_field(name, width, lambda _: "") for width, names in _BLANK_COLUMNS.items() for name in names.split()),
)

LONG = (
    "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,"
    "AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,Elapsed,"
    "State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,MaxDiskRead,"
    "MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,ReqTRES,"
    "AllocTRES," + ",".join(field.name for field in USAGE_FIELDS if field.name.startswith("TRESUsage"))
)
