"""A job as rows of the flat tables."""

import hashlib
import json
from collections.abc import Iterator
from operator import attrgetter

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.devices import gpu_peak_bytes, gpu_sum
from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.identity import family_of, job_label
from jobacct.collector.core.joined import may_go_on
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history.jobs import Job, Stored
from jobacct.collector.reports import sacct
from jobacct.collector.reports.memory_advice import advise_memory
from jobacct.collector.reports.need import is_sampled, node_uses, peak_is_reliable
from jobacct.collector.reports.ratios import end_is_unseen
from jobacct.collector.reports.suggestions import cpus_per_node
from jobacct.collector.usage import waste
from jobacct.collector.usage.tables import FIGURE_COLUMNS, SUMS, FlatRow

_figures_of = attrgetter(*FIGURE_COLUMNS.values())


def stored_text(text: str | None) -> str | None:
    """A name need not be UTF-8, but a column must."""
    return text if not text or text.isascii() else text.encode(errors="backslashreplace").decode()


def tags_text(tags: dict[str, str]) -> str | None:
    """A JSON object, always written alike, so that a query can search it for one pair."""
    pairs = {stored_text(key): stored_text(value) for key, value in sorted(tags.items())}
    return json.dumps(pairs, separators=(",", ":"), ensure_ascii=False) if pairs else None


def job_row(job: Job) -> FlatRow:
    total, line = job.total, sacct.row(job, job.total)
    row = _ids(job) | _run(job, line, job.parts)
    row |= {
        "family": int(family) if (family := family_of(total.array_job or total.het_job or "")) else None,
        "attempt": total.attempt,
        "cpus": sacct.cpu_count(line),
        "records": len(job.stored),
        "submit_unix_s": total.allocation and total.allocation.submit_unix_s,
        "request_time_s": requested(total).time_s,
        "scheduled": job.scheduled,
        "nested": total.nested,
        "joined": bool(job.allocation),
        "complete": (complete := row["complete"] and _is_over(job)),
        "peak_reliable": complete and row["peak_bytes"] is not None and peak_is_reliable(total),
        "stepwise": not job.scheduled and len(job.steps) > 1 and not job.shared_request,
        "idle": complete and not job.steps,  # a step that Slurm lists and no node recorded makes it incomplete
    }
    if row["idle"]:
        row |= {"cpu_s": 0.0, "gpu_busy_s": 0.0 if total.request.gpus else None}
    nodes = node_uses(job) if complete else []
    if nodes:
        mib = advise_memory(job, nodes).mib
        row |= {"advised_mem_bytes": mib and mib << 20, "advised_cpus": cpus_per_node(job, [])[0] or None}
    return row | waste.of_job(job, row, nodes)


def step_rows(job: Job) -> Iterator[FlatRow]:
    """A step that only Slurm knows of has a row too, without usage."""
    ids = _ids(job)
    for step in (*job.steps.values(), *job.unrecorded):
        row = ids | {"step": stored_text(step.name)} | _run(job, sacct.row(job, step.record), step.parts)
        if step.record.start_unix_s is None:
            row["start_unix_s"] = row["end_unix_s"] = end_of(job.total)
        yield row


def node_rows(job: Job, whole: FlatRow) -> Iterator[FlatRow]:
    """`whole` is the job's row, to which these add up. A stepwise job has one for each step on each node."""
    shared = {key: whole[key] for key in ("run_id", "uid", "job", "start_unix_s", "end_unix_s")}
    if whole["stepwise"]:
        unknown = {column: None for column in SUMS if whole[column] is None}
        for record in (part.record for part in job.parts):
            row = _on_node(job, record.node) | _used(record) | waste.of_step(record) | unknown
            yield shared | row | _times(record) | {"step": stored_text(record.step)}
        return
    names = list(dict.fromkeys([*filter(None, job.total.node.split(",")), *job.nodes]))
    nothing = {column: whole[column] for column in ("cpu_s", "gpu_busy_s") if whole["idle"]}
    for name, held in zip(names, waste.of_nodes(job, whole, names), strict=True):
        yield shared | _on_node(job, name) | (_used(job.nodes[name]) if name in job.nodes else nothing) | held


def _on_node(job: Job, name: str) -> FlatRow:
    return {"node": stored_text(name), "peak_bytes": job.nodes[name].memory.peak_bytes if name in job.nodes else None}


def _used(record: StepRecord) -> FlatRow:
    return {"cpu_s": record.cpu.total_s, "joules": record.energy.joules, "gpu_busy_s": gpu_sum(record.gpus, "busy_s")}


def _times(record: StepRecord) -> FlatRow:
    """A job that never started has not run since 1970, and the clock may have been set back."""
    return {"start_unix_s": record.start_unix_s or end_of(record), "end_unix_s": max(start_of(record), end_of(record))}


def _ids(job: Job) -> FlatRow:
    first = job.stored[0]
    digest = hashlib.blake2b(f"{job.place.uid} {first.author} {first.name}".encode(), digest_size=8).digest()
    return {"run_id": int.from_bytes(digest) >> 1, "uid": job.place.uid, "job": job.id}


def _run(job: Job, line: sacct.AcctRow, parts: list[Stored]) -> FlatRow:
    texts = {
        "label": job_label(job.identity),
        "user_name": line.user or str(job.place.uid),
        "name": sacct.job_name(line) or None,
        "cluster": line.cluster,
        "account": line.account,
        "partition_name": line.partition,
        "qos": line.qos,
        "nodes": line.node or None,
    }
    return {
        **dict(zip(FIGURE_COLUMNS, _figures_of(line), strict=True)),
        **{column: stored_text(text) for column, text in texts.items()},
        "tags": tags_text(line.tags),
        "state": line.state,
        "exit_code": line.exit.code,
        "exit_signal": line.exit.signal,
        "node_count": sacct.node_count(line),
        "request_cpus": line.request.cpus,
        "request_mem_bytes": line.request.mem_bytes,
        "request_gpus": line.request.gpus,
        **_times(line),
        "elapsed_s": line.elapsed_s,
        "gpu_busy_s": gpu_sum(line.gpus, "busy_s"),
        "gpu_peak_bytes": gpu_peak_bytes(line.gpus),
        "complete": _is_whole(line),
        "sampled": is_sampled(line) and any(is_sampled(part.record) for part in parts),  # not for a gap alone
        "unverified": line.keeper != 0,
    }


def _is_whole(record: StepRecord) -> bool:
    return record.quality.complete and record.state not in LIVE_STATES and not end_is_unseen(record)


def _is_over(job: Job) -> bool:
    return not job.scheduled or bool(job.allocation) or not may_go_on(job.steps)
