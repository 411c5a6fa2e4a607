"""What went wrong or was wasted in a job, each with its evidence. docs/reports-reference.md lists the thresholds."""

from collections.abc import Iterator

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.joined import Gap
from jobacct.collector.core.record import StepRecord, Usage
from jobacct.collector.core.text import exit_text, format_bytes, format_seconds
from jobacct.collector.reports.finding import Finding
from jobacct.collector.reports.gpu_advice import working_gpus
from jobacct.collector.reports.kills import out_of_memory
from jobacct.collector.reports.need import kept_clear_of
from jobacct.collector.reports.ratios import (
    SHORTEST_S,
    STALLED_SHARE,
    THROTTLED_SHARE,
    WAITING_SHARE,
    cpus_text,
    share_of_run,
)

_MIB = 1 << 20

_SLURMS_ENDS = {
    "TIMEOUT": "The job ran out of time",
    "DEADLINE": "The job reached its deadline",
    "NODE_FAIL": "A node failed",
    "PREEMPTED": "The job was preempted",
    "REQUEUED": "The job was requeued",
}


def of_step(record: StepRecord, slurm: bool, carried: int) -> Iterator[Finding]:
    """With `slurm`, advice is in sbatch's options. `carried` is what earlier steps had left in shared memory."""
    worded = (_ending(record, slurm, carried), _imbalance(record), _throttling(record, slurm))
    for found in (*worded, _pressure(record), _kernel_time(record), _gaps(record)):
        for finding in found:
            yield finding._replace(step=record.step)


def rank_text(task: Usage, record: StepRecord) -> str:
    return f"rank {task.task_id} on {task.node or record.node}"


def _ending(record: StepRecord, slurm: bool, carried: int) -> Iterator[Finding]:
    after = f"after {format_seconds(record.elapsed_s)}" if record.elapsed_s is not None else "at an unknown time"
    reason = f" Reason: {record.reason.rstrip('.')}." if record.reason else ""
    if record.state == "OUT_OF_MEMORY" or record.memory.oom_kills:
        yield out_of_memory(record, slurm, carried)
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


def _imbalance(record: StepRecord) -> Iterator[Finding]:
    cpu = [(task.cpu.total_s, task) for task in record.tasks if task.cpu.total_s is not None]
    memory = [(task.memory.peak_bytes, task) for task in record.tasks if task.memory.peak_bytes is not None]
    for kind, noun, readings, show, least_gap, advice in (
        ("cpu", "CPU time", cpu, format_seconds, 0.25, "The others wait for the busiest: spread the work evenly."),
        ("memory", "Memory", memory, format_bytes, 32 * _MIB, "A request for each rank must fit the largest."),
    ):
        if len(readings) < 2 or (kind == "cpu" and working_gpus(record)):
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
    if share_of_run(pressure.memory_some_s, record) >= STALLED_SHARE:
        evidence = stalled(pressure.memory_some_s, pressure.memory_full_s, "memory")
        evidence += f" There were {memory.major_faults:,} major faults." if memory.major_faults else ""
        advice = "Ask for more memory: the page cache counts towards the limit, and gives way first."
        if kept_clear_of(record.limits.mem_bytes or 0, record):
            advice = "It stayed well below its own limit, so the shortage was the node's, or an enclosing job's."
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
