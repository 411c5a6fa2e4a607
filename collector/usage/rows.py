"""A job as rows of the flat tables. Waste is worked out here, and only for a job that was seen whole."""

import hashlib
import json
from collections.abc import Iterator
from operator import attrgetter

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.devices import gpu_count, gpu_peak_bytes, gpu_sum
from jobacct.collector.core.ending import end_of, start_of
from jobacct.collector.core.identity import SLURMS_OWN_STEPS, family_of, job_label
from jobacct.collector.core.record import LIVE_STATES, StepRecord
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports import sacct
from jobacct.collector.reports.gpu_advice import gpu_efficiency, has_unmetered_step
from jobacct.collector.reports.memory_advice import advise_memory
from jobacct.collector.reports.need import is_sampled, node_uses, peak_is_reliable
from jobacct.collector.reports.ratios import end_is_unseen
from jobacct.collector.reports.suggestions import cpus_per_node
from jobacct.collector.usage.tables import FIGURE_COLUMNS, FlatRow

_figures_of = attrgetter(*FIGURE_COLUMNS.values())
# Each allocation over time, with the key of the request that it comes from.
_ALLOCATED = {"allocated_cpu_s": "cpus", "allocated_memory_byte_s": "mem_bytes", "allocated_gpu_s": "gpus"}


def stored_text(text: str | None) -> str | None:
    """A name need not be UTF-8, but a column must."""
    return text if not text or text.isascii() else text.encode(errors="backslashreplace").decode()


def tags_text(tags: dict[str, str]) -> str | None:
    """A JSON object, always written alike, so that a query can search it for one pair."""
    pairs = {stored_text(key): stored_text(value) for key, value in sorted(tags.items())}
    return json.dumps(pairs, separators=(",", ":"), ensure_ascii=False) if pairs else None


def job_row(job: Job) -> FlatRow:
    total, line = job.total, sacct.row(job, job.total)
    row = _ids(job) | _run(job, line)
    asked = requested(total)
    cpus, mem_bytes = (total.request.cpus, total.request.mem_bytes) if job.scheduled else (asked.cpus, asked.mem_bytes)
    held_s = job.allocation.record.elapsed_s if job.allocation else total.elapsed_s  # Slurm's seconds, as sreport's
    gpus = gpu_count(total) or (0 if job.allocation else None)
    row |= {
        "family": int(family) if (family := family_of(total.array_job or total.het_job or "")) else None,
        "attempt": total.attempt,
        "cpus": sacct.cpu_count(line),
        "records": len(job.stored),
        "submit_unix_s": total.allocation and total.allocation.submit_unix_s,
        "request_time_s": asked.time_s,
        "scheduled": job.scheduled,
        "joined": bool(job.allocation),
        "complete": (complete := row["complete"] and _is_over(job)),
        "peak_reliable": (reliable := complete and row["peak_bytes"] is not None and peak_is_reliable(total)),
        "allocated_cpu_s": _times(cpus, held_s),
        "allocated_memory_byte_s": _times(mem_bytes, held_s),
        "allocated_gpu_s": _times(gpus, held_s),
    }
    if complete:
        row["wasted_cpu_s"] = _unused(row["allocated_cpu_s"], row["cpu_s"])
        if gpu_efficiency(total) is not None and not has_unmetered_step(job):
            row["wasted_gpu_s"] = _unused(row["allocated_gpu_s"], row["gpu_busy_s"])
    if reliable:
        row["wasted_memory_byte_s"] = _unused(row["allocated_memory_byte_s"], _times(row["peak_bytes"], held_s))
    if complete and job.steps:
        mib = advise_memory(job, node_uses(job)).mib
        row |= {"advised_mem_bytes": mib and mib << 20, "advised_cpus": cpus_per_node(job, [])[0] or None}
    return row


def step_rows(job: Job) -> Iterator[FlatRow]:
    """A step that only Slurm knows of has a row too, without usage."""
    ids = _ids(job)
    for step in (*job.steps.values(), *job.unrecorded):
        row = ids | {"step": stored_text(step.name)} | _run(job, sacct.row(job, step.record))
        if step.record.start_unix_s is None:
            row["start_unix_s"] = row["end_unix_s"] = end_of(job.total)
        yield row


def node_rows(job: Job, whole: FlatRow) -> Iterator[FlatRow]:
    """`whole` is the job's row. In a job that was seen whole, a node on which no step ran wasted all that it had."""
    names = list(dict.fromkeys([*filter(None, job.total.node.split(",")), *job.nodes]))
    shares = {column: _shares(job, names, key) for column, key in _ALLOCATED.items()}
    for name in names:
        seen = job.nodes.get(name)
        row = {key: whole[key] for key in ("run_id", "uid", "job", "end_unix_s")} | {"node": stored_text(name)}
        row |= {column: _times(whole[column], of_nodes[name]) for column, of_nodes in shares.items()}
        if seen:
            row |= {"cpu_s": seen.cpu.total_s, "peak_bytes": seen.memory.peak_bytes, "joules": seen.energy.joules}
            row["gpu_busy_s"] = gpu_sum(seen.gpus, "busy_s")
        held_s = job.allocation.record.elapsed_s if job.allocation else job.total.elapsed_s
        used = row.get("cpu_s"), _times(row.get("peak_bytes"), held_s), row.get("gpu_busy_s")
        for allocated, amount in zip(_ALLOCATED, used, strict=True):
            if whole.get(wasted := allocated.replace("allocated", "wasted")) is not None:
                row[wasted] = _unused(row[allocated], amount or 0)
        yield row


def _shares(job: Job, names: list[str], key: str) -> dict[str, float]:
    """Each node's part of a request. Only Slurm's own steps tell it; the other nodes share the rest evenly."""
    whole = getattr(job.total.request, key)
    own = (part.record for part in job.parts if part.record.step in SLURMS_OWN_STEPS)
    told = {record.node: share / whole for record in own if whole and (share := getattr(record.request, key))}
    rest = max(1 - sum(told.values()), 0) / max(len(names) - len(told), 1)
    shares = {name: told.get(name, rest) for name in names}
    return {name: share / sum(shares.values()) for name, share in shares.items()}


def _ids(job: Job) -> FlatRow:
    first = job.stored[0]
    digest = hashlib.blake2b(f"{job.place.uid} {first.author} {first.name}".encode(), digest_size=8).digest()
    return {"run_id": int.from_bytes(digest) >> 1, "uid": job.place.uid, "job": job.id}


def _run(job: Job, line: sacct.AcctRow) -> FlatRow:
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
        "start_unix_s": line.start_unix_s or end_of(line),  # a job that never started has not run since 1970
        "end_unix_s": max(start_of(line), end_of(line)),  # the clock may have been set back
        "elapsed_s": line.elapsed_s,
        "gpu_busy_s": gpu_sum(line.gpus, "busy_s"),
        "gpu_peak_bytes": gpu_peak_bytes(line.gpus),
        "complete": _is_whole(line),
        "sampled": is_sampled(line),
        "unverified": line.keeper != 0,
    }


def _is_whole(record: StepRecord) -> bool:
    return record.quality.complete and record.state not in LIVE_STATES and not end_is_unseen(record)


def _is_over(job: Job) -> bool:
    """The first steps of a Slurm job are on record long before it ends."""
    return not job.scheduled or bool(job.allocation) or any(name in job.steps for name in SLURMS_OWN_STEPS)


def _times(amount: float | None, factor: float | None) -> float | None:
    return None if amount is None or factor is None else amount * factor


def _unused(allocated: float | None, used: float | None) -> float | None:
    return None if allocated is None or used is None else max(allocated - used, 0)
