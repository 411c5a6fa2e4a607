"""What a launcher, such as one of the Slurm plugins, says to the service. docs/protocol.md defines it."""

from typing import Any, NamedTuple

from jobacct.collector.core.ending import Exits, TaskEnd
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.packets import VERSION, unpack_fields
from jobacct.collector.core.record import Exit, Request, StepRecord
from jobacct.collector.core.units import parse_gpus

MOST_ASKED = 128  # tasks in one `read`, whose reply must fit in a packet

_TEXTS = ("name", "cluster", "account", "partition", "qos", "array_job")
_COUNTS = ("attempt", "array_task")
_NOT_LAUNCHED = "its tasks could not be launched"


class VersionError(InputError):
    pass


class TaskFacts(NamedTuple):
    rank: int
    pid: int
    exit: Exit | None = None


class Facts(NamedTuple):
    """Whose a step is and what it runs: the launcher's word, or what /proc showed."""

    job: str  # empty if only the cgroup's path tells
    uid: int
    start_unix_s: float
    node_id: int = 0
    tasks: tuple[TaskFacts, ...] = ()
    argv: tuple[str, ...] = ()
    cpus: int | None = None
    mem_bytes: int | None = None
    identity: tuple[tuple[str, Any], ...] = ()  # more fields of the record, by name
    gpus: tuple[str, ...] | None = None

    def is_of_same_step(self, other: "Facts") -> bool:
        return all(getattr(self, key) == getattr(other, key) for key in ("job", "uid", "argv", "identity", "gpus"))

    def command(self, with_arguments: bool) -> list[str]:
        return list(self.argv if with_arguments else self.argv[:1])


def identity_of(record: StepRecord) -> tuple[tuple[str, Any], ...]:
    return tuple((key, getattr(record, key)) for key in (*_TEXTS, *_COUNTS, "request"))


class Message(NamedTuple):
    event: str  # "prepare", "start" or "end"
    cgroup: str
    cgroup_id: int
    sent_unix_s: float
    facts: Facts
    launched: bool = True

    def exits(self) -> Exits:
        if not self.launched:
            return Exits(self.sent_unix_s, verdict="FAILED", reason=_NOT_LAUNCHED)
        tasks = [TaskEnd(task.rank, self.facts.node_id, task.pid, task.exit) for task in self.facts.tasks]
        return Exits(self.sent_unix_s, tasks)


class StepQuery(NamedTuple):
    cgroup: str
    cgroup_id: int
    pids: tuple[int, ...]
    max_age_s: float
    only_tasks: bool


class NodeQuery:
    pass


class ControlRequest(NamedTuple):
    event: str  # "status" or "reload"


def parse(data: bytes) -> Message | StepQuery | NodeQuery | ControlRequest:
    pairs = unpack_fields(data)
    fields = dict(pairs)
    if fields.get("version") != VERSION:
        raise VersionError(f"a message is not of version {VERSION}", "rebuild the plugins with this release of jobacct")
    try:
        match fields["event"]:
            case "prepare" | "start" | "end":
                return _message(fields, pairs)
            case "read":
                return _step_query(fields, pairs)
            case "node":
                return NodeQuery()
            case "status" | "reload":
                return ControlRequest(fields["event"])
        raise ValueError("an unknown event")
    except KeyError as error:
        raise InputError(f"a message is malformed (it has no {error})") from None
    except ValueError as error:
        raise InputError(f"a message is malformed ({str(error)[:200]})") from None


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and int(text) < 2**64):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _message(fields: dict[str, str], pairs: list[tuple[str, str]]) -> Message:
    uid, start_us, sent_us, cgroup_id = (
        whole_number(fields[key]) for key in ("uid", "start_us", "sent_us", "cgroup_id")
    )
    job, node_id, cpus, mem_mib, nodes = (
        whole_number(fields.get(key, "0")) for key in ("job", "node_id", "cpus", "mem_mib", "nodes")
    )
    tasks = tuple(_task(value) for key, value in pairs if key == "task")
    argv = tuple(value for key, value in pairs if key == "arg")
    request = Request(cpus or None, mem_mib << 20 if 0 < mem_mib < 2**40 else None, nodes=nodes or None)
    gpus = parse_gpus(fields.get("gpus"), fields.get("visible_gpus"))
    request.gpus = len(gpus or ()) or None
    identity = (
        *((key, fields[key]) for key in _TEXTS if fields.get(key)),
        *((key, whole_number(fields[key])) for key in _COUNTS if key in fields),
        ("request", request),
    )
    facts = Facts(str(job or ""), uid, start_us / 1e6, node_id, tasks, argv, request.cpus, request.mem_bytes, identity)
    facts = facts._replace(gpus=gpus)
    return Message(fields["event"], fields["cgroup"], cgroup_id, sent_us / 1e6, facts, fields.get("launched") != "0")


def _task(text: str) -> TaskFacts:
    rank, pid, status = text.split(",")
    return TaskFacts(
        whole_number(rank), whole_number(pid), None if status == "-1" else Exit.from_wait_status(whole_number(status))
    )


def _step_query(fields: dict[str, str], pairs: list[tuple[str, str]]) -> StepQuery:
    pids = tuple(whole_number(value) for key, value in pairs if key == "pid")
    if len(pids) > MOST_ASKED:
        raise ValueError(f"it asks about more than {MOST_ASKED} tasks")
    max_age_s, only_tasks = whole_number(fields.get("max_age_ms", "0")) / 1000, fields.get("only_tasks") == "1"
    return StepQuery(fields["cgroup"], whole_number(fields["cgroup_id"]), pids, max_age_s, only_tasks)
