"""What a job held and what it left unused, as the columns `allocated_*` and `wasted_*`.

Slurm holds a job's request from its start to its end. Outside Slurm each step holds its own, and only while it runs.
"""

from collections.abc import Iterator

from jobacct.collector.core.allocation import requested
from jobacct.collector.core.devices import gpu_count, gpu_sum
from jobacct.collector.core.identity import SLURMS_OWN_STEPS
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.gpu_advice import gpu_efficiency, has_unmetered_step
from jobacct.collector.reports.need import NodeUse, need_of, node_uses, peak_is_reliable
from jobacct.collector.usage.tables import FlatRow

Amounts = tuple[float | None, float | None, float | None]  # of CPUs, memory and GPUs

_REQUESTS = ("cpus", "mem_bytes", "gpus")
_ALLOCATED = ("allocated_cpu_s", "allocated_memory_byte_s", "allocated_gpu_s")
_WASTED = ("wasted_cpu_s", "wasted_memory_byte_s", "wasted_gpu_s")
_UNKNOWN: Amounts = None, None, None


def of_job(job: Job, row: FlatRow, nodes: list[NodeUse]) -> FlatRow:
    """`row` has the rest of the job's columns. Only a job that was seen whole has a waste."""
    total, held_s = job.total, _held_s(job)
    if row["stepwise"]:
        steps = [of_step(part.record) for part in job.parts]
        found = {column: _sum([step[column] for step in steps]) for column in (*_ALLOCATED, *_WASTED)}
        found["allocated_gpu_s"] = found["allocated_gpu_s"] or None
    else:
        asked = total.request if job.scheduled else requested(total)
        held = asked.cpus, asked.mem_bytes, gpu_count(total) or (0 if job.allocation else None)
        need = sum(node.need().total for node in nodes) if row["complete"] else None
        found = _columns(held, held_s, (row["cpu_s"], _times(need, held_s), row["gpu_busy_s"]))
    is_metered = row["idle"] or (gpu_efficiency(total) is not None and not has_unmetered_step(job))
    known = row["complete"], row["peak_reliable"] or row["idle"], row["complete"] and is_metered
    return found | {column: None for column, is_known in zip(_WASTED, known, strict=True) if not is_known}


def of_step(record: StepRecord) -> FlatRow:
    """Outside Slurm, on one node."""
    asked, gpus = requested(record), gpu_count(record) or 0
    need = _times(need_of(record).total, record.elapsed_s) if peak_is_reliable(record) else None
    used = record.cpu.total_s, need, gpu_sum(record.gpus, "busy_s") if gpus else 0
    return _columns((asked.cpus, asked.mem_bytes, gpus), record.elapsed_s, used)


def of_nodes(job: Job, whole: FlatRow, names: list[str]) -> Iterator[FlatRow]:
    """The job's row, shared out. Its waste goes to the nodes in proportion to what each left of its own share."""
    held_s, used = _held_s(job), dict[str, Amounts]()
    for name, node in zip(job.nodes, node_uses(job), strict=True):
        need = _times(node.need().total, held_s) if len(names) > 1 else None
        used[name] = node.merged.cpu.total_s, need, gpu_sum(node.merged.gpus, "busy_s")
    columns = {}
    for index, (key, allocated, wasted) in enumerate(zip(_REQUESTS, _ALLOCATED, _WASTED, strict=True)):
        columns[allocated] = held = _shared(whole[allocated], _shares(job, names, key))
        left = [(its or 0) - (used.get(name, _UNKNOWN)[index] or 0) for name, its in zip(names, held, strict=True)]
        columns[wasted] = _shared(whole[wasted], left)
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _shares(job: Job, names: list[str], key: str) -> list[float]:
    """Each node's part of a request. Only Slurm's own steps tell it; the other nodes share the rest evenly."""
    own = (part.record for part in job.parts if part.record.step in SLURMS_OWN_STEPS)
    told = {record.node: share for record in own if (share := getattr(record.request, key))}
    whole = getattr(job.total.request, key)
    rest = ((whole or 0) - sum(told.values())) / max(len(names) - len(told), 1)
    return [told.get(name, rest) if whole else 1 for name in names]


def _shared(amount: float | None, weights: list[float]) -> list[float | None]:
    """Evenly if no weight is above 0."""
    total = sum(max(weight, 0) for weight in weights)
    return [_times(amount, max(weight, 0) / total if total else 1 / len(weights)) for weight in weights]


def _held_s(job: Job) -> float | None:
    return (job.allocation.record if job.allocation else job.total).elapsed_s  # Slurm's seconds, as sreport's


def _columns(held: Amounts, held_s: float | None, used: Amounts) -> FlatRow:
    columns: FlatRow = {}
    for allocated, wasted, count, amount in zip(_ALLOCATED, _WASTED, held, used, strict=True):
        columns[allocated] = whole = _times(count, held_s)
        columns[wasted] = None if whole is None or amount is None else max(whole - amount, 0)
    return columns


def _sum(amounts: list[float | None]) -> float | None:
    return None if None in amounts else sum(filter(None, amounts))


def _times(amount: float | None, factor: float | None) -> float | None:
    return None if amount is None or factor is None else amount * factor
