"""What to request next time: in sbatch's options for a Slurm job, and otherwise in those of `jobacct run`.

Memory and CPUs are for one node: the one that needed most.
"""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from jobacct.collector.core.allocation import slurm_level
from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.identity import SLURMS_OWN_STEPS
from jobacct.collector.core.nesting import is_slurms
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.core.slurm.formats import format_duration
from jobacct.collector.core.text import format_bytes, format_seconds
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.curves import Segment, quantile
from jobacct.collector.reports.findings import (
    THROTTLED_SHARE,
    WAITING_SHARE,
    cores_used,
    cpus_text,
    peak_is_reliable,
    share_of_run,
)

_MIB = 1 << 20
# The limit also has to hold the program's text, page tables and some cache, however small the peak.
_LEAST_MARGIN = 64 * _MIB
_UNTOLD = math.inf  # a need that is unknown, and that no other step's figure may stand in for
_INCOMPLETE = "a part of the job has no record, so what it needs is unknown"


class Suggestion(NamedTuple):
    option: str
    value: str | None  # as the option takes it; None if this run cannot tell
    reason: str


def ran_under_slurm(job: Job) -> bool:
    """Only Slurm, or its environment, tells a number of nodes."""
    return any(is_slurms(part.record) or part.record.request.nodes for part in job.parts)


def suggest(job: Job, cores: list[Segment]) -> list[Suggestion]:
    # Limits are hit by single steps; the nodes' sums add only what steps that ran together used.
    steps, nodes, slurm = [part.record for part in job.parts], list(job.nodes.values()), ran_under_slurm(job)
    # Without the plugin, only sacct knows what a step asked for, and only over all its nodes.
    whole = [step.record for step in job.steps.values() if not step.gap and not step.parts[0].record.request.mem_bytes]
    share = min(map(_enforced_share, steps + whole))
    memory_needs = [*(_memory(step, share) for step in steps), *(_memory_used(node, share) for node in nodes)]
    memory_needs += _memory_after_unseen_kill(job)
    size, size_reason = max(memory_needs, key=lambda found: found[0])
    count, count_reason = _cpus_per_task(steps, nodes, cores) if slurm else _cpus_per_node(steps, nodes, cores)
    if job.gaps:  # what is missing may have needed all that the job had, so only a higher request is safe advice
        count, count_reason = 0, _INCOMPLETE
        if size <= (_memory_a_node(job.total) or _UNTOLD):
            size, size_reason = _UNTOLD, _INCOMPLETE
    early = {"COMPLETED": "", "RUNNING": " so far", "SUSPENDED": " so far"}.get(
        job.total.state, " before it ended early"
    )
    memory = _size(size) if 0 < size < _UNTOLD else None
    size_reason += "; it is for each node" * bool(slurm and memory)
    return [
        Suggestion("--mem", memory, size_reason.format(early=early)),
        Suggestion(
            "--cpus-per-task" if slurm else "--cpus", str(count) if count else None, count_reason.format(early=early)
        ),
        _time(job),
        *(() if slurm else _cpu_time(steps)),
    ]


def _enforced_share(record: StepRecord) -> float:
    """Of the memory that was asked for. It is under 1 where the site's AllowedRAMSpace is under 100."""
    asked, limit = record.request.mem_bytes or 0, record.limits.mem_bytes or 0
    return limit / asked if 0 < limit < 0.99 * asked else 1


def _memory(record: StepRecord, share: float) -> tuple[float, str]:
    enforced = record.limits.mem_bytes or 0
    limit = max(enforced, record.request.mem_bytes or round(enforced / share))
    if _was_killed(record):
        return _memory_after_kill(record, limit, share)
    if limit and share_of_run(record.pressure.memory_some_s, record) >= 0.05:
        return 1.5 * limit, f"half as much again as the {format_bytes(limit)} in which it stalled"
    return _memory_used(record, share)


def _was_killed(record: StepRecord) -> bool:
    return record.state == "OUT_OF_MEMORY" or bool(record.memory.oom_kills)


def _memory_after_unseen_kill(job: Job) -> list[tuple[float, str]]:
    """One that only Slurm knows of: it was Slurm's own doing, or on a node that has no record."""
    steps = [step.record for step in (*job.steps.values(), *job.unrecorded)]
    killed = [*filter(_was_killed, steps)] or [*filter(_was_killed, [job.total])]
    if not killed or any(_was_killed(part.record) for part in job.parts):
        return []
    limit = max(_memory_a_node(record) or _memory_a_node(job.total) for record in killed)
    return [_memory_after_kill(StepRecord(), limit, 1)]


def _memory_a_node(record: StepRecord) -> int:
    """As requested; 0 for unknown."""
    return (record.request.mem_bytes or 0) // (record.request.nodes or 1)


def _memory_after_kill(record: StepRecord, limit: int, share: float) -> tuple[float, str]:
    """Always more than the limit that killed it: the peak can be far below that, for what else was charged there."""
    peak = (record.memory.peak_bytes or 0) + (record.memory.swap_peak_bytes or 0)
    cause, cause_bytes = (record.oom.limit, record.oom.limit_bytes or 0) if record.oom else (None, 0)
    level = slurm_level(cause)
    if cause not in (None, "step", "vsize") and not level:
        guess = max(2 * peak, peak + _LEAST_MARGIN, limit)
        if not peak or guess <= cause_bytes:
            return _UNTOLD, "it was killed by a limit that --mem does not set, so what it needs is unknown"
        killer = "when the node ran out" if cause == "node" else "by another limit"
        return guess, f"a guess: it was killed at {format_bytes(peak)}, {killer}"
    if cause == "vsize" and limit:
        return 2 * limit, f"a guess: twice the {format_bytes(limit)} that set the virtual limit at which it was killed"
    if (reached := max(peak, limit, cause_bytes / share)) <= 0:
        return _UNTOLD, "it was killed, and neither its peak nor its limit is known"
    killed = f"the {format_bytes(reached)} {'with' if share < 1 else 'at'} which it was killed"
    if reached < _LEAST_MARGIN:
        return reached + _LEAST_MARGIN, f"a guess: {killed}, plus 64 MiB"
    return 2 * reached, f"a guess: twice {killed}"


def _memory_used(record: StepRecord, share: float) -> tuple[float, str]:
    peak, swap = record.memory.peak_bytes, record.memory.swap_peak_bytes or 0
    if peak is None:
        return 0, "the peak is unknown"
    if not peak_is_reliable(record):
        return _UNTOLD, f"polling saw {format_bytes(peak)}{{early}}, and may have missed a higher peak"
    sampled = record.quality.sources.get("memory.peak_bytes") == "sampled"
    margin = 0.5 if sampled else 0.2
    reason = f"the {'sampled ' * sampled}peak of {format_bytes(peak)}{{early}}"
    reason += f" and {format_bytes(swap)} of swap" * bool(swap)
    room = (peak + swap) * margin
    reason += ", plus 64 MiB" if room < _LEAST_MARGIN else f", plus {margin:.0%}"
    reason += f", where a job gets {share:.0%} of its request" * (share < 1)
    return (peak + swap + max(room, _LEAST_MARGIN)) / share, reason


def _size(count: float) -> str:
    """Rounded up, by an eighth at most."""
    mib = math.ceil(count / _MIB)
    grain = max(16, 1 << max(0, mib.bit_length() - 4))
    mib = math.ceil(mib / grain) * grain
    return f"{mib // 1024}G" if mib % 1024 == 0 else f"{mib}M"


def _cpus_per_node(steps: list[StepRecord], nodes: list[StepRecord], cores: list[Segment]) -> tuple[int, str]:
    needs = [*(_cpus(step, cores) for step in steps), *(_cpus_used(node, cores) for node in nodes)]
    return max(((_whole_cpus(used), reason) for used, reason in needs), key=lambda found: found[0])


def _cpus_per_task(steps: list[StepRecord], nodes: list[StepRecord], cores: list[Segment]) -> tuple[int, str]:
    """A node's need is shared between its tasks, and no task may get less than it used."""
    launched = defaultdict(list)
    for step in steps:
        if step.step not in SLURMS_OWN_STEPS:
            launched[step.node].append(step)
    tasks = {name: _tasks_at_once(launched[name]) for name in {record.node for record in (*steps, *nodes)}}
    needs = []
    by_step = [(step.node, _cpus(step, cores)) for step in steps]
    for name, (used, reason) in (*by_step, *((node.node, _cpus_used(node, cores)) for node in nodes)):
        count = tasks[name]
        shared = (
            f"shared between a node's {count} tasks"
            if count > 1
            else "for 1 task on a node (divide it if you ask for more)"
        )
        needs.append((_whole_cpus(used and used / count), reason if used is None else f"{reason}; {shared}"))
    for step in itertools.chain(*launched.values()):
        if len(step.tasks) == tasks[step.node]:  # a narrower step was given the CPUs of several tasks
            busiest = max(step.tasks, key=lambda task: task.cpu.total_s or 0)
            if used := share_of_run(busiest.cpu.total_s, step):
                needs.append((_whole_cpus(used), f"rank {busiest.task_id} kept {used:.1f} cores busy{{early}}"))
    return max(needs, key=lambda found: found[0])


def _tasks_at_once(steps: list[StepRecord]) -> int:
    changes = [(start_of(step), len(step.tasks)) for step in steps]
    changes += [(end_of(step), -len(step.tasks)) for step in steps if step.state not in LIVE_STATES]
    running = itertools.accumulate(change for _, change in sorted(changes))
    return max([1, *running, *(len(step.tasks) for step in steps)])


def _whole_cpus(used: float | None) -> int:
    """0 for unknown."""
    return 0 if used is None else max(1, math.ceil(used - 0.1))


def _cpus(record: StepRecord, cores: list[Segment]) -> tuple[float | None, str]:
    used, limit = cores_used(record), record.limits.cpus
    if used is not None and limit and (held := share_of_run(record.cpu.throttled_s, record)) >= THROTTLED_SHARE:
        wanted = max(math.floor(limit) + 1, round(used + held))
        return wanted, f"the limit of {cpus_text(limit)} held it back"
    return _cpus_used(record, cores)


def _cpus_used(record: StepRecord, cores: list[Segment]) -> tuple[float | None, str]:
    if (used := cores_used(record)) is None:
        return None, "the CPU time or the run time is unknown"
    reason = average = f"it kept {used:.1f} cores busy on average{{early}}"
    # On a crowded node, what it got says little of what it wanted.
    waited = min(share_of_run(record.pressure.cpu_some_s, record), 1)
    if waited >= WAITING_SHARE:
        used, reason = used + waited, f"{reason}, and waited for another for {waited:.0%} of the run"
    if cores and (usual := quantile(cores, 0.75)) > used + 0.1:
        used, reason = usual, f"{average}, and {usual:.1f} or more for a quarter of the run"
    return used, reason


def _time(job: Job) -> Suggestion:
    total = job.total
    timed_out = [part.record for part in job.parts if part.record.state == "TIMEOUT"]
    if total.state == "TIMEOUT" and not any(map(_out_of_cpu_time, timed_out)):
        timed_out.append(total)
    # A job's steps need not fill its time, so the limit can be far above the run time.
    limits = [max(r.limits.time_s or 0, r.request.time_s or 0) for r in timed_out if not _out_of_cpu_time(r)]
    if limits and (reached := max(*limits, total.elapsed_s or 0)):
        seconds, reason = 2 * reached, f"a guess: twice the {format_seconds(reached)} after which it was ended"
    elif total.elapsed_s is None:
        return Suggestion("--time", None, "the run time is unknown")
    elif total.state == "COMPLETED":
        seconds, reason = 1.5 * total.elapsed_s, f"the run time of {format_seconds(total.elapsed_s)}, plus half"
    else:
        return Suggestion("--time", None, "it has not run to its end")
    return Suggestion("--time", _duration(seconds), f"{reason}, rounded up")


def _out_of_cpu_time(record: StepRecord) -> bool:
    return record.state == "TIMEOUT" and 0 < (record.limits.cpu_time_s or 0) <= (record.cpu.total_s or 0)


def _cpu_time(steps: list[StepRecord]) -> list[Suggestion]:
    if not (used := max((step.cpu.total_s or 0 for step in steps if _out_of_cpu_time(step)), default=0)):
        return []
    reason = f"a guess: twice the {format_seconds(used)} of CPU after which it was ended, rounded up"
    return [Suggestion("--cpu-time", _duration(2 * used), reason)]


def _duration(seconds: float) -> str:
    grain = 60 if seconds <= 1800 else 300 if seconds <= 4 * 3600 else 1800
    return format_duration(max(1, math.ceil(seconds / grain)) * grain)
