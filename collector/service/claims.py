"""Checks what a launcher says on the socket that every user can reach. Nothing in it is ever taken for a path."""

import os
import re
import select
from collections.abc import Sequence

from jobacct.collector.config import Settings
from jobacct.collector.config.load import changed
from jobacct.collector.config.settings import LIMITS
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.labels import labels_of, parse_tags
from jobacct.collector.core.units import check_id, parse_gpus
from jobacct.collector.gpu.detect import find_vendors
from jobacct.collector.host import procfs
from jobacct.collector.service.messages import whole_number
from jobacct.collector.step.plan import Plan, new_job_id

_RING_BYTES = 512 << 10
_SHORTEST_PERIOD_MS = 100
_LONGEST_COMMAND = 80 << 10
_LIMITS = {"mem_bytes": "mem", "vsize_percent": "vsize_factor", "time_ms": "time", "cpu_time_ms": "cpu_time"}
_REQUESTED = ("request.cpus", "request.mem_bytes", "request.time_s", "request.nodes", "request.gpus")


class NotAllowedError(UnavailableError):
    pass


class Claims:
    """The fields of one request."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._pairs, self.texts = pairs, dict(pairs)

    def each(self, key: str) -> list[str]:
        return [value for name, value in self._pairs if name == key]

    def number(self, key: str, default: int | None = None, below: int = 2**62) -> int:
        if key not in self.texts and default is not None:
            return default
        return bounded(key, self.texts.get(key), below)

    def is_set(self, key: str) -> bool:
        return self.texts.get(key) == "1"

    def word(self, key: str) -> str | None:
        if key in self.texts and not re.fullmatch(r"[\w.+-]{1,255}", self.texts[key], re.ASCII):
            raise InputError(f"{key} must be a name of up to 255 letters, digits, '_', '.', '+' or '-'")
        return self.texts.get(key)

    def limits(self) -> dict[str, object]:
        """As flags. 0 is no limit."""
        for key in self.texts.keys() & {"swap_bytes", "cpus", "pids"}:
            raise UnavailableError(f"the service makes no cgroup, so it cannot enforce {key}", "set it in your own")
        flags: dict[str, object] = {}
        for key in self.texts.keys() & _LIMITS:
            value = self.number(key)
            text = f"{value / 1000:.3f}s" if key.endswith("_ms") else f"{value}{'B' * key.endswith('_bytes')}"
            flags[_LIMITS[key]] = text if value else None
        return flags | ({"grace": self.number("grace_ms") / 1000} if "grace_ms" in self.texts else {})


def bounded(key: str, text: str | None, below: int) -> int:
    try:
        if (number := whole_number(text or "")) < below:
            return number
    except ValueError:
        pass
    raise InputError(f"{key} must be a whole number below {below:,}")


def plan_of(claims: Claims, peer_uid: int, site: Settings) -> Plan:
    """The step is the peer's, whatever it says. Only root may name another owner."""
    uid = claims.number("uid", peer_uid, 2**32 - 1)
    if peer_uid not in (0, uid):
        raise NotAllowedError("only root can start a step for another user", "leave out uid")
    if sum(len(word) + 1 for word in claims.each("arg")) > _LONGEST_COMMAND:
        raise InputError(f"the command is longer than {_LONGEST_COMMAND:,} characters", "send only its start")
    texts, identity = claims.texts, labels_of(claims.texts.get("name"), parse_tags(claims.each("tag")))
    identity += [(key, claims.number(key, below=2**53) or None) for key in _REQUESTED if key in texts]
    identity += [
        ("cluster", claims.word("cluster")),
        ("nested", claims.is_set("nested")),
        ("unverified", bool(peer_uid)),
    ]
    instance = check_id(texts["instance"], "instance") if "instance" in texts else None
    plan = Plan(
        _settings_of(claims, site),
        check_id(texts["job"], "job") if "job" in texts else new_job_id(),
        check_id(texts.get("step", "0"), "step"),
        uid,
        claims.each("arg"),
        claims.word("node"),
        instance="-".join(filter(None, (f"u{peer_uid}", instance))),  # so no id of one user's can be in another's way
        identity=identity,
        gpus=parse_gpus(texts.get("gpus")),
    )
    return as_served(plan)


def as_served(plan: Plan) -> Plan:
    return plan._replace(contained=False, served=True, ring_bytes=_RING_BYTES)


def _settings_of(claims: Claims, site: Settings) -> Settings:
    """The site's limits, and its rules for them, are for its launchers to apply."""
    texts = claims.texts
    if texts.get("spool", site.spool) != site.spool:
        raise UnavailableError("the service copies its steps to no other spool folder than its own")
    if claims.is_set("history") and not site.history:
        raise UnavailableError("the service keeps no history")
    if texts.get("gpu", "none") not in ("none", *find_vendors(site)):
        raise UnavailableError("the service does not meter those GPUs")
    flags: dict[str, object] = dict.fromkeys((*LIMITS, "mem_percent", "mem_min", "mem_max_percent", "swap_percent"))
    flags |= {key: claims.is_set(key) for key in ("oom_kill_step", "kill_on_bad_exit")}
    flags |= {"history": site.history and bool(claims.number("history", 1))}
    flags |= {} if claims.number("energy", 1) else {"energy": "none"}
    flags |= {"gpu": "none"} if texts.get("gpu") == "none" else {}
    settings = changed(site, flags | claims.limits())
    if 0 < (period_ms := claims.number("freq_ms", 30_000, 10**9)) < _SHORTEST_PERIOD_MS:
        raise UnavailableError(f"the service samples a step at most every {_SHORTEST_PERIOD_MS} ms", "ask for less")
    settings.freq = settings.freq._replace(task=period_ms / 1000)
    if settings.mem and (asked := claims.number("request.mem_bytes", 0)):
        settings.mem_asked = asked
    return settings


def pid_of(pidfd: int, uid: int) -> int:
    """The process, if it lives and that user could trace it. The descriptor may be anything, so it is never touched."""
    is_pidfd = re.fullmatch(r"anon_inode:\[pidfd\]|pidfd:\[\d+\]", os.readlink(f"/proc/self/fd/{pidfd}"))
    told = (procfs.read("self", f"fdinfo/{pidfd}") or b"").partition(b"\nPid:")[2].split() if is_pidfd else None
    if not told:
        raise InputError("a task's descriptor is not a pidfd", "make it with pidfd_open")
    pid = int(told[0])
    if pid <= 0 or not (found := procfs.status(pid)) or found.exiting or procfs.process_of(pid) != pid:
        raise InputError("a task is not a running process that the service can see")
    if pid == os.getpid() or not found.has_memory or (uid and not _is_traceable_by(pid, uid)):
        raise NotAllowedError("a task is not the caller's own process", "add only processes that run as you")
    check_alive(pidfd)  # so all that was read of the pid was read of this process
    return pid


def _is_traceable_by(pid: int, uid: int) -> bool:
    """The files of one that holds more rights than its user, as a setgid program does, belong to root."""
    try:
        return procfs.user_ids(pid) == [uid] * 3 and os.stat(f"/proc/{pid}/environ").st_uid == uid
    except OSError:
        return False


def check_alive(*pidfds: int) -> None:
    exits = select.poll()
    for pidfd in pidfds:
        exits.register(pidfd, select.POLLIN)
    if exits.poll(0):
        raise InputError("a task ended before it could be followed", "hold it before exec until it has been added")
