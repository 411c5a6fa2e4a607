"""The step record. Field names are the JSON keys (docs/record.md); None means unknown, never zero."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeVar, dataclass_transform

from jobacct.collector.core.plain import from_plain, to_plain

SCHEMA = 1
MOST_PEAK_PROCESSES = 8

NodeState = Literal["RUNNING", "SUSPENDED", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "LOST"]
# Only the scheduler can tell the rest, so no collector stores a step with one of them.
State = Literal[NodeState, "NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "DEADLINE", "REQUEUED", "RESIZING", "REVOKED"]
Source = Literal["exact", "attributed", "sampled"]
LIVE_STATES: tuple[State, ...] = ("RUNNING", "SUSPENDED")


class Figure(NamedTuple):
    """What a number in the record is. Merging, readings, recovery and metrics follow from this (figures.py)."""

    unit: Literal["seconds", "bytes", "joules", "watts", "khz", "count"]
    merge: Literal[
        "sum",  # a counter
        "worst node",  # a counter of time to hold against `elapsed_s`
        "peak",  # adds up over records that may have run at once, to an upper bound
        "limit",  # adds up likewise, and exactly
        "latest",  # a level now, which adds up over the records that still run
        "own",  # merge.py has a rule for it alone
    ]
    level: str | None = None  # for a peak over the step's life, the key of what it is the peak of


def _figure(*declaration: Any) -> Any:
    return field(default=None, metadata={Figure: Figure(*declaration)})


class Part:
    """A dataclass that converts to and from plain JSON values."""

    __slots__: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = to_plain(self)
        return plain

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """Check every type, and raise InputError naming a bad key. Unknown keys are ignored."""
        return from_plain(cls, data)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(getattr(self, name) == getattr(other, name) for name in self.__slots__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.__slots__)})"


P = TypeVar("P", bound=Part)


@dataclass_transform(field_specifiers=(field,))
def _part(cls: type[P]) -> type[P]:
    """Generating __eq__, __repr__ and a docstring for each class would add several milliseconds to every launch."""
    cls.__doc__ = cls.__doc__ or cls.__name__
    return dataclass(slots=True, eq=False, repr=False)(cls)


@_part
class Exit(Part):
    code: int | None = None
    signal: int | None = None

    @classmethod
    def from_wait_status(cls, status: int) -> Self:
        signal = status & 0x7F
        return cls(signal=signal) if signal else cls(code=status >> 8 & 0xFF)

    @property
    def failed(self) -> bool:
        """False also if it is unknown."""
        return bool(self.code or self.signal)


@_part
class Cpu(Part):
    user_s: float | None = _figure("seconds", "sum")
    system_s: float | None = _figure("seconds", "sum")
    total_s: float | None = _figure("seconds", "sum")
    throttled_s: float | None = _figure("seconds", "sum")
    frequency_khz: int | None = _figure("khz", "own")  # weighted by CPU time


@_part
class PeakProcess(Part):
    """One that was alive at the memory peak."""

    id: int = 0
    pid: int | None = None
    comm: str = ""
    script: str | None = None
    task: int | None = None
    rss_bytes: int | None = None  # as seen near the peak, or else its own peak


@_part
class Memory(Part):
    peak_bytes: int | None = _figure("bytes", "peak", "memory.current_bytes")
    current_bytes: int | None = _figure("bytes", "latest")  # anonymous + shared, each page once
    interval_peak_bytes: int | None = _figure("bytes", "peak")  # since the previous periodic sample
    cache_bytes: int | None = _figure("bytes", "latest")
    charged_peak_bytes: int | None = _figure("bytes", "peak", "memory.charged_bytes")
    swap_peak_bytes: int | None = _figure("bytes", "peak", "memory.swap_bytes")
    virtual_bytes: int | None = _figure("bytes", "latest")
    virtual_peak_bytes: int | None = _figure("bytes", "peak", "memory.virtual_bytes")
    major_faults: int | None = _figure("count", "sum")
    oom_kills: int | None = _figure("count", "sum")
    peak_bound_bytes: int | None = _figure("bytes", "limit")  # what a peak that is not exact cannot have passed
    peak_at_s: float | None = _figure("seconds", "own")  # since the start, with suspended time
    peak_processes: list[PeakProcess] | None = None
    peak_shared_bytes: int | None = _figure("bytes", "own")  # the part of the peak that was tmpfs or shared memory
    mapped_peak_bytes: int | None = _figure("bytes", "peak", "memory.mapped_bytes")
    hugetlb_peak_bytes: int | None = _figure("bytes", "peak", "memory.hugetlb_bytes")
    hugetlb_charged: bool | None = None  # whether a memory limit has to hold those
    kernel_peak_bytes: int | None = _figure("bytes", "peak", "memory.kernel_bytes")  # what cannot be reclaimed
    tmpfs_bound_bytes: int | None = _figure("bytes", "limit")  # what it may have put in tmpfs files, unseen
    shared_bytes: int | None = _figure("bytes", "own")  # now; at the end, what it left behind
    shared_before_bytes: int | None = _figure("bytes", "own")  # of the job, or else the node, at the step's start
    job_peak_bytes: int | None = _figure("bytes", "own")  # of all the job's steps on this node, while this one ran


@_part
class Filesystem(Part):
    """What was read from and written to the regular files of one file system."""

    mount: str | None = None  # None: it is mounted nowhere that the collector could see
    type: str | None = None
    read_bytes: int = 0
    write_bytes: int = 0


@_part
class Io(Part):
    read_bytes: int | None = _figure("bytes", "sum")
    write_bytes: int | None = _figure("bytes", "sum")
    block_read_bytes: int | None = _figure("bytes", "sum")
    block_write_bytes: int | None = _figure("bytes", "sum")
    filesystems: list[Filesystem] | None = None  # the busiest first


@_part
class Network(Part):
    """The payload of TCP and UDP sockets."""

    sent_bytes: int | None = _figure("bytes", "sum")
    received_bytes: int | None = _figure("bytes", "sum")


@_part
class Gpu(Part):
    """One GPU or MIG instance, as far as the processes of one step or task used it."""

    uuid: str = ""
    name: str | None = None
    node: str | None = None
    index: int | None = None  # of the whole GPU, in PCI order
    minor: int | None = None  # of its device file
    instance: int | None = None  # MIG's GPU instance id
    allocated: bool | None = None  # whether the scheduler gave it to the step
    busy_s: float | None = None
    memory_peak_bytes: int | None = None
    memory_total_bytes: int | None = None  # the device's size
    joules: float | None = None
    busy_percent: float | None = None  # these four: at the latest reading
    memory_bytes: int | None = None
    watts: float | None = None
    celsius: float | None = None  # the device's


@_part
class Processes(Part):
    count: int | None = _figure("count", "sum")
    peak: int | None = _figure("count", "peak", "processes.running")
    running: int | None = _figure("count", "latest")
    left: int | None = _figure("count", "sum")  # moved out of the container while alive
    killed: int | None = _figure("count", "sum")  # leftovers that jobacct ended


@_part
class Pressure(Part):
    """Time in which some, or all, of the processes were stalled."""

    cpu_some_s: float | None = _figure("seconds", "worst node")
    memory_some_s: float | None = _figure("seconds", "worst node")
    memory_full_s: float | None = _figure("seconds", "worst node")
    io_some_s: float | None = _figure("seconds", "worst node")
    io_full_s: float | None = _figure("seconds", "worst node")


@_part
class Energy(Part):
    node_joules: float | None = _figure("joules", "own")
    joules: float | None = _figure("joules", "sum")
    node_watts: float | None = _figure("watts", "own")  # the latest reading
    coverage: float | None = None  # the share of the step's time that the meter covered, 0 to 1
    source: str | None = None
    model: str | None = None  # how `joules` was derived from `node_joules`
    scope: str | None = None  # what the meter covers: "node", or its parts, as in "cpu+dram+gpu"


@_part
class Limits(Part):
    """What was enforced. None means no limit."""

    mem_bytes: int | None = _figure("bytes", "limit")
    swap_bytes: int | None = _figure("bytes", "limit")
    vsize_bytes: int | None = _figure("bytes", "limit")
    time_s: float | None = _figure("seconds", "own")
    cpu_time_s: float | None = _figure("seconds", "sum")
    cpus: float | None = _figure("count", "limit")
    pids: int | None = _figure("count", "limit")


@_part
class Request(Part):
    """What was asked of the scheduler. None means unknown."""

    cpus: int | None = None
    mem_bytes: int | None = None
    time_s: float | None = None
    nodes: int | None = None
    gpus: int | None = None


@_part
class ListedStep(Part):
    """A step as Slurm's database has it."""

    step: str = ""
    name: str | None = None
    nodes: str | None = None  # with Slurm's ranges
    state: State | None = None
    exit: Exit = field(default_factory=Exit)
    start_unix_s: float | None = None
    end_unix_s: float | None = None
    elapsed_s: float | None = None
    request: Request = field(default_factory=Request)


@_part
class Allocation(Part):
    """What Slurm's database has of a job, beyond the keys that every record has."""

    submit_unix_s: float | None = None
    eligible_unix_s: float | None = None
    time_limit: str | None = None  # "UNLIMITED" or "Partition_Limit", where `request.time_s` has no number
    requested_tres: str | None = None
    allocated_tres: str | None = None
    derived_exit: Exit = field(default_factory=Exit)
    steps: list[ListedStep] = field(default_factory=list)
    resized: bool = False  # it is one of the job's several sizes


@_part
class Container(Part):
    id: int | None = None
    path: str | None = None


@_part
class OomProcess(Part):
    pid: int | None = None
    comm: str = ""
    task: int | None = None
    rss_bytes: int | None = None
    ancestors: list[str] = field(default_factory=list)  # "comm[pid]", the parent first


@_part
class Oom(Part):
    """Why a step ran out of memory."""

    limit: str | None = None  # "step", "vsize", "node", or the path of the enclosing cgroup whose limit was hit
    limit_bytes: int | None = None
    enforced_by: str | None = None  # "kernel" or "collector"
    victims: list[OomProcess] = field(default_factory=list)
    largest: list[OomProcess] = field(default_factory=list)


@_part
class CommandTotal(Part):
    """All the processes that ended under one command name, and with one script."""

    comm: str = ""
    count: int = 0
    cpu_s: float | None = None
    peak_rss_bytes: int | None = None  # of the largest single process
    read_bytes: int | None = None
    write_bytes: int | None = None
    script: str | None = None  # what an interpreter ran


@_part
class Quality(Part):
    tracker: str | None = None
    tracker_reason: str | None = None
    lost_events: int | None = _figure("count", "sum")
    collector_cpu_s: float | None = _figure("seconds", "sum")
    complete: bool = True  # False: part of the step went unobserved, and `notes` says which
    sources: dict[str, Source] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    gpu_gap_s: float | None = _figure("seconds", "own")  # in which GPUs went unread, or its share was unknown


@_part
class Usage(Part):
    """What one task used, with all of its offspring."""

    task_id: int = 0
    node_id: int = 0
    node: str | None = None
    pid: int | None = None
    exit: Exit = field(default_factory=Exit)
    cpu: Cpu = field(default_factory=Cpu)
    memory: Memory = field(default_factory=Memory)
    io: Io = field(default_factory=Io)
    processes: Processes = field(default_factory=Processes)
    gpus: list[Gpu] | None = None
    node_joules: float | None = None  # only from `Gather`: the part of the node's energy that this task carries


@_part
class StepRecord(Part):
    """What one step used. Counters are totals since the start, also while it runs."""

    schema: int = SCHEMA
    job: str = ""
    step: str = ""
    node: str = ""
    command: list[str] = field(default_factory=list)
    user: str | None = None
    uid: int | None = None
    name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    unverified: bool = False  # root measured it, but its ids, node and request are its owner's word
    nested: bool = False  # a run inside another run, whose record has this one's work too
    cluster: str | None = None
    attempt: int | None = None  # how often the job had been restarted
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    array_job: str | None = None
    array_task: int | None = None
    het_job: str | None = None
    het_offset: int | None = None
    request: Request = field(default_factory=Request)
    allocation: Allocation | None = None  # on a job's record, and never on a step's
    state: State = "RUNNING"
    reason: str | None = None  # why jobacct ended the step, if it did
    exit: Exit = field(default_factory=Exit)
    start_unix_s: float | None = None
    end_unix_s: float | None = None
    elapsed_s: float | None = None  # without suspended time
    suspended_s: float | None = None
    cpu: Cpu = field(default_factory=Cpu)
    memory: Memory = field(default_factory=Memory)
    io: Io = field(default_factory=Io)
    network: Network = field(default_factory=Network)
    gpus: list[Gpu] | None = None  # None: no GPU was metered. Empty: the step had none and used none
    processes: Processes = field(default_factory=Processes)
    pressure: Pressure = field(default_factory=Pressure)
    energy: Energy = field(default_factory=Energy)
    limits: Limits = field(default_factory=Limits)
    container: Container = field(default_factory=Container)
    oom: Oom | None = None
    commands: list[CommandTotal] = field(default_factory=list)  # the costliest, by CPU time
    tasks: list[Usage] = field(default_factory=list)
    quality: Quality = field(default_factory=Quality)


@_part
class Process(Part):
    """One line of the offspring tree. Times count from the step's start; figures leave out children.

    The history stores it as a list in this order: add fields at the end.
    """

    id: int = 0
    parent: int | None = None
    pid: int | None = None
    task: int | None = None
    comm: str = ""
    argv: list[str] | None = None
    start_s: float | None = None
    end_s: float | None = None
    cpu_s: float | None = None
    peak_rss_bytes: int | None = None
    read_bytes: int | None = None
    write_bytes: int | None = None
    exit_code: int | None = None
    signal: int | None = None
    argv_truncated: bool = False
    oom_killed: bool = False
    left: bool = False  # moved out of the container at `end_s`
