"""Everything that a report says about a job, worked out once for the text, the JSON and the page."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.devices import gpu_sum
from jobacct.collector.core.ending import start_of
from jobacct.collector.core.plain import to_plain
from jobacct.collector.core.record import Process, StepRecord
from jobacct.collector.history.details import Details
from jobacct.collector.history.jobs import Job, Stored
from jobacct.collector.reports import curves, efficiency, findings, gpu_advice, ratios
from jobacct.collector.reports.cost import CommandTotals
from jobacct.collector.reports.finding import LEVELS, Finding, folded
from jobacct.collector.reports.kills import hidden_kills, killed_process
from jobacct.collector.reports.memory_advice import advise_memory
from jobacct.collector.reports.need import NodeUse, node_uses, peak_is_reliable
from jobacct.collector.reports.suggestions import Suggestion, ran_under_slurm, suggest

_MOST_IN_DETAIL = 6


@dataclass
class Analysis:
    job: Job
    findings: list[Finding]
    suggestions: list[Suggestion]
    commands: CommandTotals
    detailed: list[tuple[StepRecord, Details]]  # the records that the page draws, in order of their start

    @property
    def cpu_efficiency(self) -> float | None:
        """CPU time over the CPU time that was requested. Neither efficiency is known if a part has no record."""
        return None if self.job.gaps else ratios.cpu_efficiency(self.job.total, requested(self.job.total).cpus)

    @property
    def memory_efficiency(self) -> float | None:
        peak, limit = self.job.total.memory.peak_bytes, requested(self.job.total).mem_bytes
        is_known = not self.job.gaps and peak_is_reliable(self.job.total)
        return peak / limit if peak is not None and limit and is_known else None

    @property
    def gpu_efficiency(self) -> float | None:
        is_known = not self.job.gaps and not gpu_advice.has_unmetered_step(self.job)
        return gpu_advice.gpu_efficiency(self.job.total) if is_known else None

    @property
    def request(self) -> str:
        """The suggestions as options to paste."""
        return " ".join(f"{item.option} {item.value}" for item in self.suggestions if item.value)

    def to_dict(self) -> dict[str, Any]:
        total = self.job.total
        return {
            "schema": 1,
            "job": self.job.id,
            "state": total.state,
            "cpu_efficiency": self.cpu_efficiency,
            "memory_efficiency": self.memory_efficiency,
            "gpu_efficiency": self.gpu_efficiency,
            "gpus": to_plain(total.gpus),
            "filesystems": to_plain(total.io.filesystems),
            "network": total.network.to_dict(),
            "findings": [finding._asdict() for finding in self.findings],
            "suggestions": [suggestion._asdict() for suggestion in self.suggestions],
            "suggestions_for": "sbatch" if ran_under_slurm(self.job) else "jobacct run",
            "commands": [cost.to_dict() for cost in self.commands.ranked()],
            "steps": [step.record.to_dict() for step in self.job.steps.values()],
        }


def analyse(job: Job, details_of: Callable[[Stored], Details]) -> Analysis:
    """Details are fetched a part at a time, and only a few are kept: a job may have thousands of parts."""
    parts = job.parts
    largest = max(parts, key=lambda part: part.record.memory.peak_bytes or 0)
    ranked = sorted(parts, key=lambda part: (part is not largest, *(-cost for cost in _costs(part.record))))
    commands, detailed = CommandTotals(), []
    killed: dict[str, list[Process]] = defaultdict(list)
    for place, part in enumerate(ranked):
        details = details_of(part)
        commands.add(part.record, details)
        killed[part.record.step] += hidden_kills(part.record, details.processes)
        if place < _MOST_IN_DETAIL:
            detailed.append((part.record, details))
    detailed.sort(key=lambda pair: start_of(pair[0]))
    series = detailed[0][1].series if len(parts) == 1 else []
    cores = curves.rates(series, "cpu_s") if len(series) >= curves.ENOUGH_POINTS else []
    nodes = node_uses(job)
    memory = advise_memory(job, nodes)
    found = _findings(job, nodes, killed, cores, memory.mib)
    return Analysis(job, found, suggest(job, cores, memory), commands, detailed)


def _costs(record: StepRecord) -> tuple[float, float]:
    return gpu_sum(record.gpus, "busy_s") or 0, record.cpu.total_s or 0


def _findings(
    job: Job,
    nodes: list[NodeUse],
    killed: dict[str, list[Process]],
    cores: list[curves.Segment],
    advised_mib: int | None,
) -> list[Finding]:
    """The gravest first."""
    slurm = ran_under_slurm(job)
    carried: dict[str, int] = defaultdict(int)  # on each step's worst node
    for node in nodes:
        for record, size in zip(node.parts, node.carried(), strict=True):
            carried[record.step] = max(carried[record.step], size)
    found: list[Finding] = []
    for name, step in job.steps.items():
        found += findings.of_step(step.record, slurm, carried[name])
        if killed[name] and step.record.state == "COMPLETED":
            found.append(killed_process(name, killed[name]))
    found = [*folded(found), *findings.of_job(job.total, job.gaps), *gpu_advice.of_gpus(job)]
    if not job.gaps:  # what is missing would look like waste
        found += *efficiency.of_cpus(job.total, cores), *efficiency.of_memory(job.total, nodes, advised_mib)
    return sorted(found, key=lambda finding: LEVELS.index(finding.level))
