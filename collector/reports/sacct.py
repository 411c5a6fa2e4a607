"""What sacct has and sstat lacks: the columns that describe a job."""

import math
import os
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import partial
from typing import cast

from jobacct.collector.core.devices import gpu_count
from jobacct.collector.core.ending import end_of
from jobacct.collector.core.identity import SLURMS_OWN_STEPS, job_label
from jobacct.collector.core.record import LIVE_STATES, Exit, StepRecord
from jobacct.collector.core.slurm.fields import DEVICE_FIELDS, JOB_ID, USAGE_FIELDS
from jobacct.collector.core.slurm.formats import (
    FormatOptions,
    format_count,
    format_duration,
    format_percent,
    format_size,
)
from jobacct.collector.core.slurm.table import Field
from jobacct.collector.history.database import Selection
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.gpu_advice import gpu_efficiency, has_unmetered_step
from jobacct.collector.reports.need import peak_is_reliable
from jobacct.collector.reports.ratios import cpu_efficiency
from jobacct.collector.reports.sacct_times import format_time

DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
BRIEF = "JobID,State,ExitCode"
USAGE = "JobID,JobName,State%13,ExitCode,Elapsed,TotalCPU,CPUEff,PeakMem,ReqMem,MemEff,Processes"

# The scheduler's business, by width: always blank, and here so that a script's columns stay in place.
_BLANK_COLUMNS = {
    6: "GID QOSRAW",
    7: "AssocID",
    8: "ReservationId",
    9: "Group Layout",
    10: "DBIndex FailedNode Licenses Planned PlannedCPU Priority QOSREQ ReqCPUFreq Reserved ResvCPU"
    " ResvCPURAW WCKey WCKeyID",
    12: "McsLabel",
    13: "PlannedCPURAW ReqCPUFreqGov ReqCPUFreqMax ReqCPUFreqMin",
    14: "Comment Extra",
    15: "AdminComment SystemComment",
    16: "BlockID",
    19: "Constraints Container Flags",
    20: "Reservation StdErr StdIn StdOut WorkDir",
}


@dataclass(eq=False, repr=False, kw_only=True)
class AcctRow(StepRecord):
    """A line of the table: a record, with what no record holds."""

    derived_exit: Exit | None = None
    keeper: int | None = None
    label: str  # the job's
    scheduled: bool  # the job is Slurm's, so its cgroups and commands do not tell what it asked for
    uncut: StepRecord  # the record before its times were cut to a window
    lacking: bool = False  # a step or a node of it has no record, so its use cannot be held against its request
    unmetered: bool = False  # a step of it had no GPU meter


def row(job: Job, record: StepRecord, window: Selection | None = None) -> AcctRow:
    """`record` is the job's total, or a step of it. With `window`, its times are cut to that; its usage never is."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    line = AcctRow(
        **values, uncut=record, keeper=job.stored[0].author, label=job_label(job.identity), scheduled=job.scheduled
    )
    if job.gaps:  # one node's row of a step is whole, even so
        step = job.steps.get(record.step)
        line.lacking = not step or (record is step.record and bool(step.gap))
    line.unmetered = bool(record.gpus) and not record.step and has_unmetered_step(job)
    if record.allocation:
        line.derived_exit = record.allocation.derived_exit
    elif not record.step:
        exits = (step.record.exit for step in job.steps.values() if step.name not in SLURMS_OWN_STEPS)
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


def _cpus(line: AcctRow) -> float | None:
    return line.request.cpus if line.scheduled else line.limits.cpus


def _memory(line: AcctRow) -> int | None:
    return line.request.mem_bytes if line.scheduled else line.limits.mem_bytes


def cpu_count(line: AcctRow) -> int | None:
    """Outside Slurm and without a request, Slurm's default of a CPU for each task."""
    return line.request.cpus if line.scheduled else math.ceil(line.limits.cpus or len(line.tasks) or 1)


def node_count(line: AcctRow) -> int | None:
    return line.request.nodes if line.scheduled else line.node.count(",") + 1


def job_name(line: AcctRow) -> str:
    if line.step in SLURMS_OWN_STEPS and (line.scheduled or not line.name):
        return line.step
    if line.scheduled or line.name:
        return line.name or ""
    return os.path.basename(line.command[0]) if line.command else ""


def _cpu_share(line: AcctRow) -> float | None:
    return None if line.lacking else cpu_efficiency(line.uncut, _cpus(line))


def _memory_share(line: AcctRow) -> float | None:
    peak, asked = line.memory.peak_bytes, _memory(line)
    return peak / asked if peak is not None and asked and not line.lacking and peak_is_reliable(line) else None


def _gpu_share(line: AcctRow) -> float | None:
    return None if line.lacking or line.unmetered else gpu_efficiency(line.uncut)


def passes_request(line: AcctRow, columns: Collection[str]) -> bool:
    """Whether one of these columns shows an efficiency over 100%."""
    shares = {"CPUEff": _cpu_share, "MemEff": _memory_share}
    return any(round(share(line) or 0, 3) > 1 for name, share in shares.items() if name in columns)


def _whole(seconds: float | None, factor: int | None = 1) -> int | None:
    return None if seconds is None or factor is None else int(seconds) * factor


def _time_limit(line: AcctRow, raw: bool) -> str:
    if line.step:
        return ""
    if seconds := line.request.time_s if line.scheduled else line.limits.time_s:
        return str(math.ceil(seconds / 60)) if raw else format_duration(seconds)
    return (line.allocation and line.allocation.time_limit) or ("" if line.scheduled or line.cluster else "UNLIMITED")


def _memory_request(record: StepRecord, options: FormatOptions) -> str:
    size = _memory(cast(AcctRow, record))
    return format_size(size and math.ceil(size / 2**20), options, "M")


def _tres(key: str, record: StepRecord, options: FormatOptions) -> str:
    line = cast(AcctRow, record)
    if line.allocation:
        text = getattr(line.allocation, key) or ""
        return re.sub(r"(?<==)([0-9]{1,20})M\b", lambda match: format_size(int(match[1]), options, "M"), text)
    gpus = gpu_count(line) if key == "allocated_tres" else line.request.gpus
    cells = {"cpu": cpu_count(line), "gres/gpu": gpus, "mem": _memory_request(line, options)}
    return ",".join(f"{name}={value}" for name, value in (cells | {"node": node_count(line)}).items() if value)


def _requested(line: AcctRow, resource: str, otherwise: int | None) -> str:
    """Slurm may allocate more than a job asks for."""
    match = re.search(rf"(?:^|,){resource}=([0-9]+)", (line.allocation and line.allocation.requested_tres) or "")
    return match[1] if match else format_count(otherwise)


def _before_start(key: str, line: AcctRow) -> str:
    """A step, and a job outside Slurm, wait for nothing."""
    if line.allocation:
        return format_time(getattr(line.allocation, key))
    return format_time(None if line.scheduled and not line.step else line.uncut.start_unix_s)


def _exit(record: StepRecord, exit: Exit | None) -> str:
    unknown = record.state == "LOST" or (record.exit == Exit() and record.state not in LIVE_STATES)
    return "" if exit is None or unknown else f"{exit.code or 0}:{exit.signal or 0}"


def _field(name: str, width: int, text: Callable[[AcctRow], str], own: bool = False) -> Field:
    return Field(name, width, lambda record, _: text(cast(AcctRow, record)), own=own)


def _job_only(name: str, width: int, text: Callable[[AcctRow], str]) -> Field:
    return _field(name, width, lambda record: "" if record.step else text(record))


def _uncut(field: Field, record: StepRecord, options: FormatOptions) -> str:
    """Usage is held against the whole run, and not against the part of it in a window."""
    return field.text(cast(AcctRow, record).uncut, options)


def _blank_for_jobs(field: Field) -> Field:
    """As in sacct, statistics over tasks belong to steps."""
    if not field.name.startswith(("Max", "Min", "Ave", "TRESUsage", "NTasks")):
        return field
    return field._replace(text=lambda record, options: _uncut(field, record, options) if record.step else "")


FIELDS = (
    _field("JobID", JOB_ID.width, lambda r: f"{r.label}.{r.step}" if r.step else r.label)._replace(align="left"),
    JOB_ID._replace(name="JobIDRaw"),
    _field("JobName", 10, job_name),
    _job_only("User", 9, lambda r: r.user or format_count(r.uid)),
    _job_only("UID", 6, lambda r: format_count(r.uid)),
    _field("Cluster", 10, lambda r: r.cluster or ""),
    _field("Account", 10, lambda r: r.account or ""),
    _job_only("Partition", 10, lambda r: r.partition or ""),
    _job_only("QOS", 10, lambda r: r.qos or ""),
    _job_only("Restarts", 8, lambda r: format_count(r.attempt)),
    _field("ExitCode", 8, lambda r: _exit(r, r.exit)),
    _field("DerivedExitCode", 15, lambda r: _exit(r, r.derived_exit)),
    _field("Start", 19, lambda r: format_time(r.start_unix_s)),
    _field("End", 19, lambda r: format_time(r.end_unix_s)),
    _field("Submit", 19, partial(_before_start, "submit_unix_s")),
    _field("Eligible", 19, partial(_before_start, "eligible_unix_s")),
    _field("ElapsedRaw", 10, lambda r: format_count(_whole(r.elapsed_s))),
    _field("CPUTime", 10, lambda r: format_duration(_whole(r.elapsed_s, cpu_count(r)))),
    _field("CPUTimeRAW", 10, lambda r: format_count(_whole(r.elapsed_s, cpu_count(r)))),
    _field("Timelimit", 10, lambda r: _time_limit(r, raw=False)),
    _field("TimelimitRaw", 10, lambda r: _time_limit(r, raw=True)),
    *(_field(name, 10, lambda r: format_count(cpu_count(r))) for name in ("AllocCPUS", "NCPUS")),
    _field("ReqCPUS", 8, lambda r: _requested(r, "cpu", cpu_count(r))),
    *(
        _field(name, width, lambda r: format_count(node_count(r)))
        for name, width in (("NNodes", 8), ("AllocNodes", 10))
    ),
    _field("ReqNodes", 8, lambda r: _requested(r, "node", node_count(r))),
    Field("ReqMem", 10, _memory_request),
    Field("AllocTRES", 10, partial(_tres, "allocated_tres")),
    Field("ReqTRES", 10, partial(_tres, "requested_tres")),
    _field("Reason", 22, lambda r: r.reason or "None"),
    _field("SubmitLine", 20, lambda r: shlex.join(r.command)),
    *map(_blank_for_jobs, USAGE_FIELDS),
    _field("CPUEff", 7, lambda r: format_percent(_cpu_share(r)), own=True),
    _field("KeptBy", 6, lambda r: format_count(r.keeper), own=True),
    _field("MemEff", 7, lambda r: format_percent(_memory_share(r)), own=True),
    _field("Complete", 8, lambda r: "yes" if r.quality.complete else "no", own=True),
    _field("Tags", 30, lambda r: ",".join(f"{key}={value}" for key, value in r.tags.items()), own=True),
    _field("Notes", 40, lambda r: "; ".join(r.quality.notes), own=True),
    *(_field(name, width, lambda _: "") for width, names in _BLANK_COLUMNS.items() for name in names.split()),
    *(field._replace(text=partial(_uncut, field)) for field in DEVICE_FIELDS),
    _field("GPUEff", 7, lambda r: format_percent(_gpu_share(r)), own=True),
)

LONG = (
    "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,"
    "AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,Elapsed,"
    "State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,MaxDiskRead,"
    "MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,ReqTRES,"
    "AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,TRESUsageInMinNode,"
    "TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,"
    "TRESUsageOutTot"
)
