"""What went wrong or was wasted in a job, each with its evidence. docs/reports.md lists the thresholds."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from jobacct.collector.core.allocation import requested, slurm_level
from jobacct.collector.core.ending import is_provisional
from jobacct.collector.core.joined import Gap
from jobacct.collector.core.record import OomProcess, StepRecord, Usage
from jobacct.collector.core.text import exit_text, format_bytes, format_seconds
from jobacct.collector.reports.curves import INSTANT_S, Segment

# Below this, start-up dominates and ratios say nothing about the program.
SHORTEST_S = 1.0
THROTTLED_SHARE = 0.1
WAITING_SHARE = 0.25
_MIB = 1 << 20
_TOUCHED_BYTES_A_SECOND = 4 << 30

Level = Literal["problem", "warning", "note"]
LEVELS = ("problem", "warning", "note")

_SLURMS_ENDS = {
    "TIMEOUT": "The job ran out of time",
    "DEADLINE": "The job reached its deadline",
    "NODE_FAIL": "A node failed",
    "PREEMPTED": "The job was preempted",
    "REQUEUED": "The job was requeued",
}


class Finding(NamedTuple):
    kind: str
    level: Level
    title: str
    evidence: str
    advice: str = ""
    step: str | None = None


def end_is_unseen(record: StepRecord) -> bool:
    """Its counters may then have run on after its clock stopped, so they cannot be held against it."""
    return record.state == "LOST" or is_provisional(record)


def _timed_s(record: StepRecord) -> float:
    return 0 if end_is_unseen(record) else record.elapsed_s or 0


def cores_used(record: StepRecord) -> float | None:
    used, elapsed = record.cpu.total_s, _timed_s(record)
    return used / elapsed if used is not None and elapsed >= INSTANT_S else None


def peak_is_reliable(record: StepRecord) -> bool:
    """Polling knows the peak of each process, but not of their sum, so it needs an upper bound that is near.

    One is the peak of a cgroup around the step. The other is the sum of the processes' peaks, with all the memory that
    could have been touched in the CPU time that no poll saw.
    """
    is_polled = {"proc", "netlink"} & set((record.quality.tracker or "").split(","))
    if not is_polled or record.quality.sources.get("memory.peak_bytes") != "sampled":
        return True
    peak, seen = record.memory.peak_bytes or 0, record.commands
    bounds: list[float] = [*filter(None, [record.memory.peak_bound_bytes])]
    if record.cpu.total_s is not None and sum(total.count for total in seen) == record.processes.count:
        unseen_s = max(record.cpu.total_s - sum(total.cpu_s or 0 for total in seen), 0)
        each = (total.count * (peak if total.peak_rss_bytes is None else total.peak_rss_bytes) for total in seen)
        bounds.append(sum(each) + unseen_s * _TOUCHED_BYTES_A_SECOND)
    return any(bound <= max(1.5 * peak, peak + 64 * _MIB) for bound in bounds)


def cpus_text(cpus: float) -> str:
    return f"{cpus:g} CPU{'' if cpus == 1 else 's'}"


def share_of_run(seconds: float | None, record: StepRecord) -> float:
    elapsed = _timed_s(record)
    return (seconds or 0) / elapsed if elapsed >= SHORTEST_S else 0


def of_step(record: StepRecord, slurm: bool) -> Iterator[Finding]:
    """With `slurm`, advice is in sbatch's options."""
    worded = (_ending(record, slurm), _imbalance(record), _throttling(record, slurm))
    for found in (*worded, _pressure(record), _kernel_time(record), _gaps(record)):
        for finding in found:
            yield finding._replace(step=record.step)


def rank_text(task: Usage, record: StepRecord) -> str:
    return f"rank {task.task_id} on {task.node or record.node}"


def _ending(record: StepRecord, slurm: bool) -> Iterator[Finding]:
    after = f"after {format_seconds(record.elapsed_s)}" if record.elapsed_s is not None else "at an unknown time"
    reason = f" Reason: {record.reason.rstrip('.')}." if record.reason else ""
    if record.state == "OUT_OF_MEMORY" or record.memory.oom_kills:
        yield _out_of_memory(record, slurm)
    elif record.state == "TIMEOUT":
        limits = (("time", requested(record).time_s), ("CPU time", record.limits.cpu_time_s))
        stated = "".join(f" The limit on {name} was {format_seconds(limit)}." for name, limit in limits if limit)
        evidence = f"It was ended {after} and {format_seconds(record.cpu.total_s)} of CPU.{stated}"
        advice = "Raise --time." if slurm else "Raise the limit that it reached."
        yield Finding("timeout", "problem", "Ran out of time", evidence, advice)
    elif record.state in ("FAILED", "CANCELLED"):
        failed = [task for task in record.tasks if task.exit.failed]
        evidence = (
            f"It ended with {exit_text(record.exit.code, record.exit.signal) or 'an unknown status'} {after}.{reason}"
        )
        if failed and len(record.tasks) > 1:
            evidence += (
                f" {len(failed)} of {len(record.tasks)} tasks failed, {rank_text(failed[0], record)} among them."
            )
        title = "Failed" if record.state == "FAILED" else "Ended by a signal"
        yield Finding(record.state.lower(), "problem", title, evidence)
    elif record.state == "LOST":
        yield Finding("lost", "problem", "Its end was never seen", f"It was last seen {after}; it may have used more.")


def _process_text(process: OomProcess) -> str:
    facts = [f"pid {process.pid}"] * (process.pid is not None) + [f"rank {process.task}"] * (process.task is not None)
    facts += [format_bytes(process.rss_bytes)] * (process.rss_bytes is not None)
    return process.comm + (f" ({', '.join(facts)})" if facts else "")


def _out_of_memory(record: StepRecord, slurm: bool) -> Finding:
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
    if oom and oom.victims:
        victim, others = oom.victims[0], max(len(oom.victims), record.memory.oom_kills or 0) - 1
        story.append(f"The {oom.enforced_by or 'kernel'} killed {_process_text(victim)}")
        story[-1] += f", started by {' < '.join(victim.ancestors[:6])}" if victim.ancestors else ""
        story[-1] += f", and {others} more." if others else "."
    elif record.memory.oom_kills:
        story.append(f"Processes killed: {record.memory.oom_kills}.")
    if oom and oom.largest:
        story.append(f"The largest then: {', '.join(map(_process_text, oom.largest[:3]))}.")
    if record.memory.peak_bytes is not None:
        story.append(f"The peak was {format_bytes(record.memory.peak_bytes)}; what it would have needed is unknown.")
    return Finding("out_of_memory", "problem", "Ran out of memory", " ".join(story), advice)


def _imbalance(record: StepRecord) -> Iterator[Finding]:
    cpu = [(task.cpu.total_s, task) for task in record.tasks if task.cpu.total_s is not None]
    memory = [(task.memory.peak_bytes, task) for task in record.tasks if task.memory.peak_bytes is not None]
    for kind, noun, readings, show, least_gap, advice in (
        ("cpu", "CPU time", cpu, format_seconds, 0.25, "The others wait for the busiest: spread the work evenly."),
        ("memory", "Memory", memory, format_bytes, 32 * _MIB, "A request for each rank must fit the largest."),
    ):
        if len(readings) < 2:
            continue
        (low, least), (high, most) = (pick(readings, key=lambda reading: reading[0]) for pick in (min, max))
        mean = sum(value for value, _ in readings) / len(readings)
        if mean > 0 and high >= 1.25 * mean and high - mean >= least_gap:
            evidence = (
                f"The most was {show(high)}, by {rank_text(most, record)}: {high / mean:.1f} times the mean of"
                f" {show(mean)} over {len(readings)} ranks. The least was {show(low)}, by {rank_text(least, record)}."
            )
            yield Finding(f"{kind}_imbalance", "warning", f"{noun} is uneven between ranks", evidence, advice)


def _throttling(record: StepRecord, slurm: bool = False) -> Iterator[Finding]:
    if share_of_run(record.cpu.throttled_s, record) >= THROTTLED_SHARE:
        limit = f" of {cpus_text(record.limits.cpus)}" if record.limits.cpus else ""
        evidence = (
            f"The limit{limit} held its processes back for {format_seconds(record.cpu.throttled_s)}, summed over CPUs,"
            f" in a run of {format_seconds(record.elapsed_s)}."
        )
        advice = f"Raise {'--cpus-per-task' if slurm else '--cpus'}, or start fewer threads."
        yield Finding("throttling", "warning", "Throttled", evidence, advice)


def _pressure(record: StepRecord) -> Iterator[Finding]:
    def stalled(some_s: float | None, full_s: float | None, cause: str) -> str:
        text = f"Some process waited for {cause} for {format_seconds(some_s)}"
        text += f", {min(1, share_of_run(some_s, record)):.0%} of the run"
        return text + (f"; all of them did for {format_seconds(full_s)}." if full_s else ".")

    pressure, memory = record.pressure, record.memory
    if share_of_run(pressure.memory_some_s, record) >= 0.05:
        evidence = stalled(pressure.memory_some_s, pressure.memory_full_s, "memory")
        evidence += f" There were {memory.major_faults:,} major faults." if memory.major_faults else ""
        advice = "Ask for more memory: the page cache counts towards the limit, and gives way first."
        yield Finding("memory_pressure", "warning", "Slowed by a shortage of memory", evidence, advice)
    if (memory.swap_peak_bytes or 0) >= 16 * _MIB:
        evidence = f"Up to {format_bytes(memory.swap_peak_bytes)} was in swap."
        yield Finding("swap", "warning", "Swapped", evidence, "Ask for more memory.")
    if share_of_run(pressure.io_some_s, record) >= 0.1:
        evidence = stalled(pressure.io_some_s, pressure.io_full_s, "storage")
        if record.io.block_read_bytes is not None:
            evidence += f" Disks read {format_bytes(record.io.block_read_bytes)}"
            evidence += f" and wrote {format_bytes(record.io.block_write_bytes)}."
        advice = "More CPUs will not help; faster storage or fewer, larger transfers may."
        yield Finding("io_pressure", "warning", "Slowed by I/O", evidence, advice)
    if share_of_run(pressure.cpu_some_s, record) >= WAITING_SHARE and not any(_throttling(record)):
        advice = "It ran more threads than it had free cores: start fewer, or use a quieter node."
        yield Finding("cpu_pressure", "warning", "Waited for CPUs", stalled(pressure.cpu_some_s, None, "a CPU"), advice)


def _kernel_time(record: StepRecord) -> Iterator[Finding]:
    total, system, count = record.cpu.total_s or 0, record.cpu.system_s or 0, record.processes.count or 0
    if count >= 1000 and total / count < 0.005:
        evidence = f"It started {count:,} processes, which used {format_seconds(total / count)} of CPU each on average."
        advice = "Starting a process costs about that much: give each one more work."
        yield Finding("short_processes", "note", "Many short processes", evidence, advice)
    elif total >= 2 * SHORTEST_S and system / total >= 0.4:
        evidence = f"{format_seconds(system)} of its {format_seconds(total)} of CPU was system time."
        advice = "Look for small reads and writes, or memory that is mapped and released over and over."
        yield Finding("system_time", "note", "Much time in the kernel", evidence, advice)


def _sentence(note: str) -> str:
    return f"{note[:1].upper()}{note[1:].rstrip('.')}."


def _gaps(record: StepRecord) -> Iterator[Finding]:
    if record.quality.lost_events:
        evidence = f"{record.quality.lost_events:,} process events were lost, so the tree lacks some processes."
        yield Finding("lost_events", "note", "The tree is incomplete", evidence)
    if not record.quality.complete and record.state != "LOST":
        evidence = " ".join(map(_sentence, record.quality.notes)) or "The record does not say which."
        yield Finding("incomplete", "note", "Part of the step went unobserved", evidence)


def of_job(total: StepRecord, gaps: list[Gap]) -> Iterator[Finding]:
    """What only Slurm can tell, and no step's record shows."""
    if total.allocation and (title := _SLURMS_ENDS.get(total.state)):
        limit = f" Its limit was {format_seconds(total.request.time_s)}." if total.request.time_s else ""
        evidence = f"Slurm ended the job after {format_seconds(total.elapsed_s)}.{limit}"
        yield Finding(total.state.lower(), "problem", title, evidence, "Raise --time." * (total.state == "TIMEOUT"))
    if gaps:
        more = f" Records of {len(gaps) - 1:,} more are missing too." * (len(gaps) > 1)
        evidence = f"{_sentence(str(gaps[0]))}{more} The job used more than these figures show."
        yield Finding("missing", "warning", "Steps or nodes are missing", evidence, "Run 'jobacct doctor --slurm'.")


def of_request(total: StepRecord, cores: list[Segment]) -> Iterator[Finding]:
    """How the whole job compares with what it asked for. `cores` is its CPU use over time, where that is known."""
    used, cpus, elapsed = cores_used(total), requested(total).cpus, total.elapsed_s or 0
    if used is not None and cpus and cpus - used >= 0.9 and used / cpus < 0.7 and elapsed >= SHORTEST_S:
        evidence = f"It kept {used:.1f} of its {cpus_text(cpus)} busy on average."
        serial = sum(segment.end_s - segment.start_s for segment in cores if segment.value <= 1.1)
        if cores and cpus > 1 and (share := serial / cores[-1].end_s) >= 0.1:
            evidence += f" For {share:.0%} of the run it used one core or less."
        advice = "Ask for fewer, or check that the program is told how many it has."
        yield Finding("idle_cores", "warning", "Cores stood idle", evidence, advice if cpus > 1 else "")
    peak, limit = total.memory.peak_bytes, requested(total).mem_bytes
    if peak is None or not limit or not peak_is_reliable(total) or total.state != "COMPLETED" or total.memory.oom_kills:
        return
    evidence = f"The peak was {format_bytes(peak)}, {peak / limit:.0%} of the {format_bytes(limit)} requested."
    if 0 < (enforced := total.limits.mem_bytes or 0) < 0.99 * limit and peak <= enforced:
        limit, evidence = enforced, f"{evidence} It was allowed {format_bytes(enforced)} of that."
    if peak >= 0.9 * limit:
        yield Finding("memory_tight", "warning", "Close to the memory limit", evidence, "Leave more room.")
    elif peak < 0.5 * limit and limit - peak >= 256 * _MIB:
        advice = "A smaller request starts sooner, and leaves room for other jobs."
        yield Finding("memory_unused", "note", "Most of the memory went unused", evidence, advice)
