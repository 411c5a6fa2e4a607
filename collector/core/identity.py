"""Which Slurm job a record belongs to, and the ids that it goes by."""

import copy
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jobacct.collector.core.nesting import is_slurms
from jobacct.collector.core.record import StepRecord

# The keys that all the steps of a job share.
JOB_KEYS = ("cluster", "attempt", "account", "partition", "qos", "array_job", "array_task", "het_job", "het_offset")
# The steps that Slurm itself makes. Each holds all of the job's share of its node.
SLURMS_OWN_STEPS = ("batch", "extern", "interactive")
# Those of them that run on one node, however many the job has.
ONE_NODE_STEPS = ("batch", "interactive")
# The step id of an allocation's record starts with this, which no step's can.
ALLOCATION = "_job"


def identify(record: StepRecord, fields: Iterable[Sequence[Any]]) -> None:
    """Set fields by their dotted names."""
    for key, value in fields:
        section, _, name = key.rpartition(".")
        setattr(getattr(record, section) if section else record, name, copy.copy(value))


def is_scheduled(record: StepRecord) -> bool:
    """Whether it is Slurm's own step or job, whose request and name cannot be told from its cgroup and command."""
    return bool(record.allocation or is_slurms(record))


def enclosing_step(record: StepRecord) -> str | None:
    """For a `jobacct run` inside a Slurm job, the step that started it, which may start many: srun's, or "batch"."""
    step = record.step.partition("-")[0]
    if is_scheduled(record) or not record.request.nodes or (record.attempt is None and step != "batch"):
        return None
    return step if step.isdecimal() else "batch"


def job_label(record: StepRecord) -> str:
    """sacct's JobID: 7, 7_2 for an array task, or 7+1 for a component of a heterogeneous job."""
    if record.array_job and record.array_task is not None:
        return f"{record.array_job}_{record.array_task}"
    if record.het_job and record.het_offset is not None:
        return f"{record.het_job}+{record.het_offset}"
    return record.job


def ids_of(record: StepRecord) -> set[str]:
    """As in sacct, the id of an array or a heterogeneous job selects all its members."""
    return set(filter(None, (record.job, job_label(record), record.array_job, record.het_job)))


def family_of(job_id: str) -> str | None:
    """The array or heterogeneous job that this id may name, or name a member of."""
    match = re.fullmatch(r"([0-9]{1,10})(?:[_+][0-9]+)?", job_id)
    return match[1] if match else None


def allocation_step(record: StepRecord) -> str:
    """A member's holds its label, so that a list of names is enough to find an array's tasks."""
    label = job_label(record)
    return ALLOCATION if label == record.job else f"{ALLOCATION}-{label}"


def agreed(values: Iterable[Any]) -> Any:
    """The one value that is known. None if there is none, or more than one."""
    known = set(values) - {None}
    return known.pop() if len(known) == 1 else None


def shared_identity(records: Sequence[StepRecord]) -> dict[str, Any]:
    return {key: agreed(getattr(record, key) for record in records) for key in JOB_KEYS}


def may_be_one_run(one: StepRecord, other: StepRecord) -> bool:
    """Whether nothing that both know tells the clusters or the attempts apart."""
    return all(
        None in pair or pair[0] == pair[1] for pair in ((one.cluster, other.cluster), (one.attempt, other.attempt))
    )
