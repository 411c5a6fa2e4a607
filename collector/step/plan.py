"""What is decided about a step before it starts."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError

if TYPE_CHECKING:  # a run that the service measures loads none of these
    from jobacct.collector.core.observer import Observer
    from jobacct.collector.core.record import StepRecord
    from jobacct.collector.history.sender import Sender
    from jobacct.collector.step.lock_file import LockFile
else:  # a quoted type would make NamedTuple start Python's compiler, which takes milliseconds
    Observer = StepRecord = Sender = LockFile = object

_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_EPOCH_US = 1_767_225_600 * 10**6  # 2026


class Plan(NamedTuple):
    settings: Settings
    job: str
    step: str | None  # None: the job's next number on this node
    uid: int  # the owner, who may read and steer it
    command: Sequence[str] = ()
    node: str | None = None  # None: the host's name
    observers: Sequence[Observer] = ()
    instance: str = ""  # tells apart collectors that share a job and step id, as the ranks of one srun do
    published: bool = True  # found by `stat`, and kept in the history
    contained: bool = True  # False: make no cgroup, move nothing, and follow tasks by ancestry
    steerable: bool = True  # False: signal nothing
    served: bool = False  # somebody else's, who may not harm what its owner could not. Its tasks come held before exec
    owns_process: bool = False  # all of this process's CPU time is the cost of this step
    wants_record: bool = True  # False: if the service measures it, its outcome is enough
    keep_argv: bool = True
    held: bool = False  # what a borrowed cgroup holds is waiting before exec, so nothing has been missed
    ticked: bool = False  # one of a service's many: sampled on its ticks, metered by its meter, and enforcing nothing
    ring_bytes: int = 2 << 20
    borrowed: str | None = None  # somebody else's cgroup, which is only read
    job_folder: str | None = None  # the cgroup of its job, around that
    spans_job: bool = False  # it runs beside all the job's other steps, so it also follows the job's peak
    identity: Sequence[tuple[str, object]] = ()  # what was said of the job: fields of the record, by dotted name
    gpus: tuple[str, ...] | None = None  # the indexes or uuids of those that the scheduler gave it, if that is known
    earlier: StepRecord | None = None  # the last that a previous collector knew of the step
    sender: Sender | None = None  # one that outlasts the step
    lock: LockFile | None = None  # that of the step's previous collector, whose cgroup is taken over too


def words_of(command: Sequence[str]) -> list[str]:
    with contextlib.suppress(TypeError):
        if not isinstance(command, str | bytes):
            return [os.fsdecode(word) for word in command]
    raise InputError('give the command as a list of words, as in ["make", "-j8"]')


def new_mark() -> str:
    """A variable by which polling knows a task's orphans, where there is no cgroup."""
    return f"JOBACCT_TASK_{os.urandom(8).hex()}"


def new_job_id() -> str:
    """Ten characters, from the microsecond and a random digit. Slurm's ids are numbers, so they will not clash."""
    number = (time.time_ns() // 1000 - _EPOCH_US) % 36**9 * 36 + int.from_bytes(os.urandom(2)) % 36
    return "".join(_DIGITS[number // 36**place % 36] for place in reversed(range(10)))
