"""Findings about processes that were killed: for memory, or without the step's state showing it."""

import signal
from collections.abc import Sequence

from jobacct.collector.core.allocation import slurm_level
from jobacct.collector.core.commands import command_name, script_of
from jobacct.collector.core.ending import CRASHES, wall_s
from jobacct.collector.core.memory_text import largest_to_blame, shared_to_blame
from jobacct.collector.core.record import OomProcess, Process, StepRecord
from jobacct.collector.core.text import exit_text, format_bytes, format_seconds
from jobacct.collector.reports.finding import Finding

# SIGPIPE is how the writer in a pipeline learns that its reader has had enough.
_VIOLENT = (CRASHES | {signal.SIGKILL}) - {signal.SIGPIPE}


def hidden_kills(record: StepRecord, processes: Sequence[Process]) -> list[Process]:
    """Those that crashed or were killed in a step that completed, while a task ran: later ones are leftovers."""
    if record.state != "COMPLETED" or record.step == "extern":  # Slurm ends all in that step with SIGKILL
        return []
    pids = {task.pid for task in record.tasks}
    firsts = [process for process in processes if process.parent is None]
    tasks = [process for process in firsts if process.pid in pids] or firsts
    over_s = max((task.end_s for task in tasks if task.end_s is not None), default=wall_s(record))
    return [one for one in processes if one.signal in _VIOLENT and one.end_s is not None and one.end_s < over_s]


def killed_process(step: str, killed: Sequence[Process]) -> Finding:
    first = min(killed, key=lambda process: process.end_s or 0)
    name = command_name(first.comm, script_of(first)) + f" (pid {first.pid})" * (first.pid is not None)
    evidence = f"{name} ended with {exit_text(None, first.signal)} at {format_seconds(first.end_s)}"
    evidence += f", and {len(killed) - 1:,} more crashed or were killed" * (len(killed) > 1)
    advice = "Check its output. A pipeline has the status of its last command, unless the shell has 'set -o pipefail'."
    title = "A process crashed or was killed"
    return Finding("killed_process", "warning", title, f"{evidence}, yet the step completed.", advice, step)


def _process_text(process: OomProcess) -> str:
    facts = [f"pid {process.pid}"] * (process.pid is not None) + [f"rank {process.task}"] * (process.task is not None)
    facts += [format_bytes(process.rss_bytes)] * (process.rss_bytes is not None)
    return process.comm + (f" ({', '.join(facts)})" if facts else "")


def out_of_memory(record: StepRecord, slurm: bool, carried: int) -> Finding:
    oom, advice = record.oom, "Ask for more memory, or run fewer processes at once."
    limit = (oom and oom.limit_bytes) or record.limits.mem_bytes
    size = f" of {format_bytes(limit)}" if limit else ""
    if oom is None or oom.limit is None:
        story = [f"Memory ran out{f' under a limit{size}' if size else ''}."]
    elif oom.limit == "node":
        story = ["The whole node ran out of memory; the step had not reached a limit of its own."]
        advice = "Use a node with more free memory, or make the job smaller: a higher --mem alone will not help."
        if slurm:  # there --mem also keeps other jobs away
            advice = "Ask for all that the job needs with --mem, so that Slurm leaves it that much of the node."
    elif slurm_level(oom.limit) == "job":
        story = [f"The job reached its --mem limit{size if oom.limit_bytes else ''}, which its steps on a node share."]
        advice = "Give sbatch, salloc or srun a higher --mem, or run fewer processes at once."
    elif slurm_level(oom.limit) or (slurm and oom.limit == "step"):
        story = [f"The step reached its --mem limit{size}."]
        advice = "Raise the job's --mem, and srun's if it has one of its own, or run fewer processes at once."
    elif oom.limit in ("step", "vsize"):
        story = [f"The step reached its {'memory' if oom.limit == 'step' else 'virtual memory'} limit{size}."]
        advice = advice if oom.limit == "step" else "Raise --vsize-factor, or drop it."
    else:
        story = [f"The enclosing cgroup {oom.limit} reached its limit{size if oom.limit_bytes else ''}."]
        advice = "Raise the enclosing job's limit: a higher --mem for this step alone will not help."
        advice = "That limit is the site's: tell its administrators, or make the job smaller." if slurm else advice
    if blame := shared_to_blame(oom, record.memory):
        story.append(f"{blame[0].upper()}{blame[1:]}.")
    if is_inherited := carried > 0.1 * (record.memory.peak_bytes or 0):
        story.append(f"Earlier steps had left {format_bytes(carried)} in /dev/shm or other shared memory.")
    if blame or is_inherited:
        advice = f"Such files count as memory until they are removed: remove them sooner, or use a disk. {advice}"
    if oom and oom.victims:
        victim, others = oom.victims[0], max(len(oom.victims), record.memory.oom_kills or 0) - 1
        story.append(f"The {oom.enforced_by or 'kernel'} killed {_process_text(victim)}")
        story[-1] += f", started by {' < '.join(victim.ancestors[:6])}" if victim.ancestors else ""
        story[-1] += f", and {others} more." if others else "."
    elif record.memory.oom_kills:
        story.append(f"Processes killed: {record.memory.oom_kills}.")
    if oom and (largest := largest_to_blame(oom, record.memory)):
        story.append(f"The largest then: {', '.join(map(_process_text, largest[:3]))}.")
    if record.memory.peak_bytes is not None:
        story.append(f"The peak was {format_bytes(record.memory.peak_bytes)}; what it would have needed is unknown.")
    return Finding("out_of_memory", "problem", "Ran out of memory", " ".join(story), advice)
