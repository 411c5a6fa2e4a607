"""What to request next time: in sbatch's options for a Slurm job, and otherwise in those of `jobacct run`.

Memory, CPUs and GPUs are for one node: the one that needed most.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.devices import gpus_text
from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.identity import SLURMS_OWN_STEPS, enclosing_step
from jobacct.collector.core.nesting import is_slurms
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.core.slurm.formats import format_duration
from jobacct.collector.core.text import format_seconds
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.curves import Segment, quantile
from jobacct.collector.reports.gpu_advice import advise_gpus, working_gpus
from jobacct.collector.reports.memory_advice import INCOMPLETE, MemoryAdvice
from jobacct.collector.reports.ratios import THROTTLED_SHARE, WAITING_SHARE, cores_used, cpus_text, share_of_run


class Suggestion(NamedTuple):
    option: str
    value: str | None  # as the option takes it; None if this run cannot tell
    reason: str


def ran_under_slurm(job: Job) -> bool:
    """Only Slurm, or its environment, tells a number of nodes."""
    return any(is_slurms(part.record) or part.record.request.nodes for part in job.parts)


def suggest(job: Job, cores: list[Segment], memory: MemoryAdvice) -> list[Suggestion]:
    slurm = ran_under_slurm(job)
    count, count_reason = (0, INCOMPLETE) if job.gaps else (_cpus_per_task if slurm else cpus_per_node)(job, cores)
    early = {"COMPLETED": "", "RUNNING": " so far", "SUSPENDED": " so far"}.get(
        job.total.state, " before it ended early"
    )
    size = None if memory.mib is None else f"{memory.mib}M" if memory.mib % 1024 else f"{memory.mib // 1024}G"
    size_reason = memory.reason + "; it is for each node" * bool(slurm and size)
    return [
        Suggestion("--mem", size, size_reason.replace("{early}", early)),
        Suggestion(
            "--cpus-per-task" if slurm else "--cpus",
            str(count) if count else None,
            count_reason.replace("{early}", early),
        ),
        _time(job),
        *(_gpus(job) if slurm else _cpu_time([part.record for part in job.parts])),
    ]


def _gpus(job: Job) -> list[Suggestion]:
    """--gpus counts over the whole job, and leaves it to Slurm how many each node gets."""
    if not (advice := advise_gpus(job)):
        return []
    option, prefix = ("--gres", "gpu:") if max(job.total.request.nodes or 0, len(job.nodes)) > 1 else ("--gpus", "")
    if advice.number is None:
        return [Suggestion(option, None, advice.reason)]
    reason = advice.reason + "; it is for each node" * bool(prefix and advice.number)
    return [Suggestion(option, f"{prefix}{advice.number}", reason)]


def _cpu_needs(job: Job, cores: list[Segment]) -> Iterator[tuple[str, float | None, str]]:
    """A node, a number of CPUs and the reason. Of equal needs the first is given, so a limit that was hit leads."""
    steps = [part.record for part in job.parts]
    for step in steps:
        used, limit = cores_used(step), step.limits.cpus
        if used is not None and limit and (held := share_of_run(step.cpu.throttled_s, step)) >= THROTTLED_SHARE:
            reason = f"the limit of {cpus_text(limit)} held {_subject(step, job) if len(steps) > 1 else 'it'} back"
            yield step.node, max(math.floor(limit) + 1, round(used + held)), reason
    for record in (*job.nodes.values(), *steps):
        is_the_jobs = f"{cores_used(record) or 0:.2f}" == f"{cores_used(job.total) or 0:.2f}"
        yield record.node, *_cpus_used(record, cores, "it" if is_the_jobs else _subject(record, job))
    for record in job.nodes.values():  # a mean hides that its GPUs may all want a CPU at once
        if (gpus := working_gpus(record)) and cores_used(record) is not None:
            cpus = min(gpus, requested(record).cpus or gpus)
            yield record.node, cpus, f"{cpus_text(cpus)} to feed the {gpus_text(gpus)} that it kept at work on a node"


def _subject(record: StepRecord, job: Job) -> str:
    """Whose figure it is, where that is not the whole job's."""
    where = f" on {record.node}" * (len(job.nodes) > 1)
    return f"step {record.step}{where}" if record.step else f"its steps{where}, while any ran,"


def cpus_per_node(job: Job, cores: list[Segment]) -> tuple[int, str]:
    return max(((_whole_cpus(used), reason) for _, used, reason in _cpu_needs(job, cores)), key=lambda found: found[0])


def _cpus_per_task(job: Job, cores: list[Segment]) -> tuple[int, str]:
    """A node's need is shared between its tasks, and no task may get less than it used."""
    launched, first = defaultdict(list), dict[str, str]()
    for step in (part.record for part in job.parts):
        slurms = enclosing_step(step) or step.step  # the commands that one task starts are no further tasks
        if slurms not in SLURMS_OWN_STEPS and first.setdefault(slurms, step.step) == step.step:
            launched[step.node].append(step)
    tasks = {name: _tasks_at_once(launched[name]) for name in job.nodes}
    needs = []
    for name, used, reason in _cpu_needs(job, cores):
        count = tasks.get(name, 1)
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
                reason = f"rank {busiest.task_id} of step {step.step} kept {used:.2f} cores busy{{early}}"
                needs.append((_whole_cpus(used), reason))
    return max(needs, key=lambda found: found[0])


def _tasks_at_once(steps: list[StepRecord]) -> int:
    changes = [(start_of(step), len(step.tasks)) for step in steps]
    changes += [(end_of(step), -len(step.tasks)) for step in steps if step.state not in LIVE_STATES]
    running = itertools.accumulate(change for _, change in sorted(changes))
    return max([1, *running, *(len(step.tasks) for step in steps)])


def _whole_cpus(used: float | None) -> int:
    """0 for unknown."""
    return 0 if used is None else max(1, math.ceil(used - 0.1))


def _cpus_used(record: StepRecord, cores: list[Segment], subject: str) -> tuple[float | None, str]:
    if (used := cores_used(record)) is None:
        return None, "the CPU time or the run time is unknown"
    reason = average = f"{subject} kept {used:.2f} cores busy on average{{early}}"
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
