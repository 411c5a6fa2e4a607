"""Whether a job kept its GPUs busy, and how many it needs. docs/reports-reference.md lists the thresholds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.collector.core.devices import (
    allocated_gpus,
    busy_share,
    gpu_label,
    gpu_peak_bytes,
    gpus_text,
    has_gpu_gap,
    is_unused,
    used_gpus,
)
from jobacct.collector.core.identity import SLURMS_OWN_STEPS
from jobacct.collector.core.record import LIVE_STATES, Gpu, StepRecord
from jobacct.collector.core.text import format_bytes, format_seconds
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.finding import Finding
from jobacct.collector.reports.memory_advice import INCOMPLETE
from jobacct.collector.reports.need import listed

_SHORTEST_S = 10.0
_START_UP_S = 60.0  # loading a program and its data can leave a GPU waiting for this long
_EARLY_S = 600.0
_BARELY = 0.1
_WORKING = 0.5
_CONTEXT_BYTES = 1 << 30  # a process that only opens a GPU holds less
_MOST_NAMED = 4


class GpuAdvice(NamedTuple):
    number: int | None  # on the node that needed most; None if this run cannot tell
    reason: str


def working_gpus(record: StepRecord) -> int:
    """How many its CPUs may well have been waiting for, as they may where the busy time is in doubt."""
    shares = (busy_share([gpu], record) for gpu in used_gpus(record))
    return sum(share is None or share >= _WORKING or has_gpu_gap(record) for share in shares)


def gpu_efficiency(record: StepRecord) -> float | None:
    """Busy time over the time for which the GPUs were allocated. Unknown unless the meter saw all of both."""
    allocated = allocated_gpus(record)
    is_whole = not has_gpu_gap(record) and len(allocated) >= (record.request.gpus or 0)
    return busy_share(allocated, record) if is_whole else None


def has_unmetered_step(job: Job) -> bool:
    """Merging passes over such a step, so a GPU that it used would look idle."""
    nodes = {part.record.node for part in job.parts if part.record.gpus}
    return any(part.record.gpus is None and part.record.node in nodes for part in job.parts)


def _doubt(job: Job) -> str | None:
    """Why the figures do not show what the job did with its GPUs."""
    total = job.total
    if job.gaps:
        return INCOMPLETE
    if not job.whole and job.scheduled and set(job.steps) & set(SLURMS_OWN_STEPS):
        return "the job's other steps may have used its GPUs"
    if has_gpu_gap(total) or has_unmetered_step(job):
        return "part of the run went unobserved"
    if not 0 < len(allocated_gpus(total)) >= (total.request.gpus or 0):
        return "the meter did not see all the GPUs that it was given"
    if (total.elapsed_s or 0) < _SHORTEST_S:
        return "the run was too short to tell"
    if all(busy_share([gpu], total) is None for gpu in allocated_gpus(total)):
        return "the time for which its GPUs were busy is unknown"
    return None


def _completed(job: Job) -> bool:
    """A batch script can succeed although the step that would have used the GPUs failed."""
    steps = (step.record for step in job.steps.values() if step.name != "extern")
    return all(record.state == "COMPLETED" for record in (job.total, *steps))


def _is_barely_used(gpu: Gpu, total: StepRecord) -> bool:
    share = busy_share([gpu], total)
    return share is not None and share < _BARELY and not is_unused(gpu) and (total.elapsed_s or 0) >= _START_UP_S


def _needed(gpus: list[Gpu], total: StepRecord) -> int:
    """Of one node's. One that is barely used may still hold a part of the data that fits nowhere else."""
    used = [gpu for gpu in gpus if not is_unused(gpu)]
    spare = sum(
        _is_barely_used(gpu, total) and gpu.memory_peak_bytes is not None and gpu.memory_peak_bytes < _CONTEXT_BYTES
        for gpu in used
    )
    return max(len(used) - spare, math.ceil((busy_share(used, total) or 0) * len(used) - _BARELY), min(len(used), 1))


def advise_gpus(job: Job) -> GpuAdvice | None:
    """None for a job that was given no GPU, or where none is metered."""
    total = job.total
    if total.gpus is None or not (allocated_gpus(total) or total.request.gpus):
        return None
    if doubt := _doubt(job):
        return GpuAdvice(None, doubt)
    if not _completed(job):
        return GpuAdvice(None, "it has not run to its end, or a step of it failed")
    if busy_share(total.gpus, total) is None:
        return GpuAdvice(None, "the time for which one of its GPUs was busy is unknown")
    if re.search("gres/(shard|mps)", (total.allocation and total.allocation.allocated_tres) or ""):
        return GpuAdvice(None, "it asked for a share of a GPU")
    by_node = defaultdict(list)
    for gpu in total.gpus:
        by_node[gpu.node].append(gpu)
    node = max(by_node, key=lambda node: _needed(by_node[node], total))
    gpus, where = by_node[node], f" on {node}, the node that needed most" * (len(by_node) > 1)
    if not (count := _needed(gpus, total)):
        return GpuAdvice(0, "it used no GPU")
    used, given = sum(not is_unused(gpu) for gpu in gpus), sum(bool(gpu.allocated) for gpu in gpus)
    reason = f"it used {gpus_text(used)} and was given {given}{where}"
    return GpuAdvice(count, reason + f"; the work of {used - count} of them would fit on the rest" * (count < used))


def _named(gpus: list[Gpu], total: StepRecord) -> str:
    names = [f"{gpu.node}:" * ("," in total.node) + gpu_label(gpu) for gpu in gpus[:_MOST_NAMED]]
    names += [f"{len(gpus) - _MOST_NAMED:,} more"] * (len(gpus) > _MOST_NAMED)
    return f"GPU{'s' * (len(gpus) > 1)} {listed(names)}"


def of_gpus(job: Job) -> Iterator[Finding]:
    """Of the whole job, since its batch step is allocated the GPUs that its other steps use."""
    total = job.total
    if _doubt(job) or not (_completed(job) or (total.elapsed_s or 0) >= _EARLY_S):
        return
    allocated = allocated_gpus(total)
    run = format_seconds(total.elapsed_s) + " so far" * (total.state in LIVE_STATES)
    if strays := [gpu for gpu in used_gpus(total) if gpu.allocated is False]:
        evidence = f"It used {_named(strays, total)}, and was given {_named(allocated, total)}."
        advice = "Leave CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES as the scheduler sets it."
        yield Finding("unallocated_gpus", "warning", "Used a GPU that it was not given", evidence, advice)
    elif unused := [gpu for gpu in allocated if is_unused(gpu)]:
        evidence = f"It was given {gpus_text(len(allocated))}, and in {run} never used {_named(unused, total)}."
        advice = "Check that the program is told to use them all, or ask for fewer."
        if len(unused) == len(allocated):
            advice = "Check that the program is built for GPUs and finds them, or ask for none."
        yield Finding("idle_gpus", "warning", "GPUs stood idle", evidence, advice)
    if barely := [gpu for gpu in allocated if _is_barely_used(gpu, total)]:
        evidence = f"It kept {_named(barely, total)} busy for {busy_share(barely, total):.1%} of {run}"
        peak = gpu_peak_bytes(barely)
        evidence += "." if peak is None else f", and held at most {format_bytes(peak)} on one."
        advice = "Look for what the GPU waits for, such as input or work on the CPU, or give it more work at a time."
        yield Finding("underused_gpus", "warning", "GPUs were barely used", evidence, advice)
