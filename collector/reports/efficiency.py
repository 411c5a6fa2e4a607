"""How a whole job compares with what it asked for."""

from collections.abc import Iterator

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.text import format_bytes
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.curves import Segment
from jobacct.collector.reports.finding import Finding
from jobacct.collector.reports.gpu_advice import working_gpus
from jobacct.collector.reports.need import NodeUse, listed, peak_is_reliable, together
from jobacct.collector.reports.ratios import SHORTEST_S, cores_used, cpu_efficiency, cpus_text

_MIB = 1 << 20


def peak_is_a_sum(job: Job) -> bool:
    """Of peaks that need not have coincided."""
    memory = job.total.memory
    is_measured = len(job.nodes) == 1 and memory.job_peak_bytes == memory.peak_bytes
    largest = max(part.record.memory.peak_bytes or 0 for part in job.parts)
    return (memory.peak_bytes or 0) > largest and not is_measured


def cpu_excess(total: StepRecord) -> str:
    """Why it could use more than it asked for."""
    return f"its limit was {cpus_text(total.limits.cpus)}" if total.limits.cpus else "no CPU limit held it to that"


def memory_excess(job: Job) -> str:
    """Why its peak could pass what it asked for."""
    total = job.total
    asked, enforced = requested(total).mem_bytes or 0, total.limits.mem_bytes
    if not enforced:
        return "no memory limit of its own held it to that"
    if (total.memory.peak_bytes or 0) <= enforced > asked:
        return f"its limit was {format_bytes(enforced)}"
    if all((part.record.memory.peak_bytes or 0) <= (part.record.limits.mem_bytes or enforced) for part in job.parts):
        return "each step kept to its limit, but their memory adds up"
    if any(part.record.memory.charged_peak_bytes is None for part in job.parts):
        return "the collector enforced the limit, and it can kill only after the limit is passed"
    return "the limit was lowered while it ran, or some of its memory was charged elsewhere"


def of_cpus(total: StepRecord, cores: list[Segment]) -> Iterator[Finding]:
    """`cores` is its CPU use over time, where that is known."""
    used, cpus = cores_used(total), requested(total).cpus
    if used is None or not cpus or (total.elapsed_s or 0) < SHORTEST_S:
        return
    if (cpu_efficiency(total, cpus) or 0) >= 1.1:
        evidence = f"It kept {used:.2f} cores busy on average, and had asked for {cpus:g}: {cpu_excess(total)}."
        advice = "Ask for more, or start fewer threads: where the request is enforced, it will run slower."
        yield Finding("cpu_overuse", "warning", "Used more CPUs than it asked for", evidence, advice)
    elif cpus > 1 and cpus - used >= 0.9 and used / cpus < 0.7 and not working_gpus(total):
        evidence = f"It kept {used:.2f} of its {cpus_text(cpus)} busy on average."
        serial = sum(segment.end_s - segment.start_s for segment in cores if segment.value <= 1.1)
        if cores and (share := serial / cores[-1].end_s) >= 0.1:
            evidence += f" For {share:.0%} of the run it used one core or less."
        advice = "Ask for fewer, or check that the program is told how many it has."
        yield Finding("idle_cores", "warning", "Cores stood idle", evidence, advice)


def of_memory(total: StepRecord, nodes: list[NodeUse], advised_mib: int | None) -> Iterator[Finding]:
    """It goes by the same need as the advice does, which is for one node."""
    limit, is_known = requested(total).mem_bytes, total.memory.peak_bytes is not None and peak_is_reliable(total)
    if not limit or not is_known or total.state != "COMPLETED" or total.memory.oom_kills:
        return
    need = together(node.need() for node in nodes)
    evidence = f"The peak was {format_bytes(need.peak)}"
    if need.extras():
        evidence += f". With {listed(need.extras())} that makes {format_bytes(need.total)}"
    evidence += f", {need.total / limit:.0%} of the {format_bytes(limit)} requested."
    could_ask_less = advised_mib is not None and advised_mib * _MIB * (total.request.nodes or len(nodes)) < limit
    if 0 < (enforced := total.limits.mem_bytes or 0) < 0.99 * limit and need.peak <= enforced:
        limit, evidence = enforced, f"{evidence} It was allowed {format_bytes(enforced)} of that."
    if need.total >= 0.9 * limit and not could_ask_less:
        is_over = need.peak + need.carried > limit
        title = "Held more memory than it asked for" if is_over else "Close to the memory limit"
        yield Finding("memory_tight", "warning", title, evidence, "Leave more room.")
    elif need.total < 0.5 * limit and limit - need.total >= 256 * _MIB and could_ask_less:
        advice = "A smaller request starts sooner, and leaves room for other jobs."
        yield Finding("memory_unused", "note", "Most of the memory went unused", evidence, advice)
