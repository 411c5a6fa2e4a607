"""A job's headline figures and facts in words, for the text report and the page alike. Nothing is escaped yet."""

import shlex
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.devices import (
    allocated_gpus,
    busy_share,
    fullest_gpu_size,
    gpu_peak_bytes,
    gpu_sum,
    gpus_text,
    has_gpu_gap,
    is_unused,
    unused_text,
    used_network,
)
from jobacct.collector.core.energy_text import NODE, metered_text
from jobacct.collector.core.memory_text import beside_the_peak, holders_text, shared_text
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.text import clipped, exit_text, format_bytes, format_seconds
from jobacct.collector.reports.analysis import Analysis
from jobacct.collector.reports.efficiency import cpu_excess, memory_excess, peak_is_a_sum
from jobacct.collector.reports.finding import Finding, steps_text
from jobacct.collector.reports.findings import rank_text
from jobacct.collector.reports.need import is_sampled
from jobacct.collector.reports.ratios import cores_used, cpus_text, end_is_unseen

_MOST_FINDINGS = 20


class Headline(NamedTuple):
    label: str
    value: str
    remark: str = ""
    share: float | None = None  # of what was requested


def command_text(record: StepRecord, most: int = 300) -> str:
    return clipped(shlex.join(record.command), most)


def facts(total: StepRecord) -> list[str]:
    """Whose job it was, and where, when and how it ran."""
    nodes = total.node.split(",")
    where = ", ".join(nodes[:4]) + (f" and {len(nodes) - 4} more" if len(nodes) > 4 else "")
    owner = total.user or ("" if total.uid is None else f"uid {total.uid}")
    start = total.start_unix_s and f"started {datetime.fromtimestamp(total.start_unix_s):%Y-%m-%d %H:%M:%S}"
    return [
        fact for fact in (exit_text(total.exit.code, total.exit.signal), f"{owner} on {where}".strip(), start) if fact
    ]


def energy_text(joules: float) -> str:
    if joules >= 3.6e6:
        return f"{joules / 3.6e6:.2f} kWh"
    return f"{joules / 1e3:.1f} kJ" if joules >= 1e3 else f"{joules:.1f} J"


def _bounds(total: StepRecord, key: str) -> str:
    return "; lower bounds" * (total.quality.sources.get(key) == "sampled")


def headline(analysis: Analysis) -> Iterator[Headline]:
    total = analysis.job.total
    limits, elapsed = requested(total), total.elapsed_s
    share = elapsed / limits.time_s if elapsed is not None and limits.time_s else None
    remark = "no known time limit" if share is None else f"{share:.0%} of the {format_seconds(limits.time_s)} limit"
    remark += f"; {format_seconds(total.suspended_s)} suspended" if total.suspended_s else ""
    remark += "; until it was last seen" if end_is_unseen(total) else ""
    yield Headline("Elapsed", format_seconds(elapsed), remark, share)

    used, share = cores_used(total), analysis.cpu_efficiency
    request = f"{cpus_text(limits.cpus)} requested" if limits.cpus else "no request"
    remark = "" if used is None else f"{used:.2f} cores busy; {request}"
    if share is not None and limits.cpus:
        remark = f"{share:.0%} efficiency, of {cpus_text(limits.cpus)}" + f": {cpu_excess(total)}" * (share > 1)
    yield Headline("CPU time", format_seconds(total.cpu.total_s), remark, share)

    yield from _memory(analysis)
    yield from _gpus(analysis)

    if total.io.read_bytes is not None:
        remark = f"{format_bytes(total.io.write_bytes)} written{_bounds(total, 'io.read_bytes')}"
        yield Headline("I/O read", format_bytes(total.io.read_bytes), remark)
    if used_network(total):
        network = total.network
        remark = f"{format_bytes(network.sent_bytes)} sent{_bounds(total, 'network.received_bytes')}"
        yield Headline("Network in", format_bytes(network.received_bytes), remark)
    if total.processes.count is not None:
        peak = total.processes.peak
        yield Headline("Processes", f"{total.processes.count:,}", f"at most {peak:,} at once" if peak else "")
    if (node_joules := total.energy.node_joules) is not None:
        joules, coverage = total.energy.joules, total.energy.coverage
        metered = metered_text(total.energy.scope, total.energy.source)
        remark = "the whole node's" if metered == NODE else f"all that was used by {metered}"
        if joules is not None:
            remark = f"its share of {energy_text(node_joules)}" + f" used by {metered}" * (metered != NODE)
        remark += f", in the {coverage:.1%} of the run that was metered" if coverage and coverage < 1 else ""
        yield Headline("Energy", energy_text(node_joules if joules is None else joules), remark)


def _gpus(analysis: Analysis) -> Iterator[Headline]:
    total, share = analysis.job.total, analysis.gpu_efficiency
    if not (gpus := total.gpus):
        return
    busy, unused = busy_share(gpus, total), sum(map(is_unused, gpus))
    remark = f"on {gpus_text(len(gpus))}"
    remark += "" if busy is None else f", busy for {'at least ' * has_gpu_gap(total)}{busy:.0%} of the run"
    if share is not None:
        remark = f"{share:.0%} efficiency, of {gpus_text(len(allocated_gpus(total)))}"
    remark += f"; {unused:,} {unused_text(total)}" * bool(unused)
    yield Headline("GPU time", format_seconds(gpu_sum(gpus, "busy_s")), remark, share)
    if peak := gpu_peak_bytes(gpus):
        size = fullest_gpu_size(gpus)
        remark = "the peak" + " on one GPU" * (len(gpus) > 1)
        remark += f"; {peak / size:.0%} of {format_bytes(size)}" if size else ""
        yield Headline("GPU memory", format_bytes(peak), remark, peak / size if size else None)


def _memory(analysis: Analysis) -> Iterator[Headline]:
    job, share = analysis.job, analysis.memory_efficiency
    memory, asked, sampled = job.total.memory, requested(job.total).mem_bytes, is_sampled(job.total)
    remark = f"{format_bytes(asked)} requested" if asked else "no request"
    if share is not None:
        remark = f"{share:.0%} efficiency, of {format_bytes(asked)}" + f": {memory_excess(job)}" * (share > 1)
    remark += "; sampled" * sampled
    if peak_is_a_sum(job):
        remark += "; a sum of peaks" if sampled or memory.peak_bound_bytes else "; at most, being a sum of peaks"
    remark += f"; at most {format_bytes(bound)}" if (bound := memory.peak_bound_bytes) else ""
    yield Headline("Peak memory", format_bytes(memory.peak_bytes), remark, share)
    for name, size in beside_the_peak(memory):
        remark = "at most; not in the peak" if name == "tmpfs files" else "not in the peak"
        yield Headline(name.capitalize(), format_bytes(size), remark)


def peak_story(record: StepRecord) -> str:
    """When the peak was and who held it, as far as that is known."""
    memory, sentences = record.memory, []
    shared, holders = shared_text(memory), holders_text(memory)
    if memory.peak_at_s is not None:
        sentences.append(f"The peak came at {format_seconds(memory.peak_at_s)}" + f", with {shared}" * bool(shared))
    elif shared:
        sentences.append(f"The peak had {shared}")
    if holders:
        sentences.append(f"The largest {'then' if sentences else 'at the peak'}, by RSS: {holders}")
    return " ".join(f"{sentence}." for sentence in sentences)


def maxima(step: StepRecord) -> Iterator[str]:
    """Which rank, on which node, used the most of each thing."""
    if len(step.tasks) < 2:
        return
    for noun, show, readings in (
        ("CPU time", format_seconds, [task.cpu.total_s for task in step.tasks]),
        ("memory", format_bytes, [task.memory.peak_bytes for task in step.tasks]),
        ("GPU time", format_seconds, [gpu_sum(task.gpus, "busy_s") for task in step.tasks]),
        ("read", format_bytes, [task.io.read_bytes for task in step.tasks]),
        ("written", format_bytes, [task.io.write_bytes for task in step.tasks]),
    ):
        most, task = max(zip(readings, step.tasks, strict=True), key=lambda reading: reading[0] or 0)
        if most:
            yield f"most {noun}: {show(most)}, {rank_text(task, step)}"


def shown_findings(analysis: Analysis) -> list[Finding]:
    """The gravest findings, titled with their steps if the job has several."""
    found, job = analysis.findings, analysis.job
    shown = [
        finding._replace(title=f"{finding.title} ({steps_text(finding.steps)})")
        if finding.steps and len(job.steps) > 1
        else finding
        for finding in found[:_MOST_FINDINGS]
    ]
    if rest := len(found) - len(shown):
        shown.append(Finding("more", "note", f"{rest:,} more findings", "Report on one step, or use --json."))
    return shown


def quality(total: StepRecord) -> Iterator[tuple[str, str]]:
    """How the figures were measured: pairs of a label and a text."""
    facts = total.quality
    yield "Tracker", (facts.tracker or "unknown") + (f" ({facts.tracker_reason})" if facts.tracker_reason else "")
    for source in ("exact", "attributed", "sampled"):
        if keys := [key for key, found in facts.sources.items() if found == source]:
            yield source.capitalize(), ", ".join(keys)
    yield "Lost events", "unknown" if facts.lost_events is None else f"{facts.lost_events:,}"
    yield "Collector CPU", format_seconds(facts.collector_cpu_s)
    energy = total.energy
    if energy.node_joules is None:
        yield "Energy", "not measured" + ", except on its GPUs" * ("gpus.joules" in facts.sources)
    else:
        covered = None if energy.coverage is None else f"{energy.coverage:.0%} of the run covered"
        metered = f"of {metered_text(energy.scope, energy.source)}"
        yield "Energy", "; ".join(filter(None, (energy.source, metered, covered, energy.model)))
    for note in facts.notes[:_MOST_FINDINGS]:
        yield "Note", note
