"""Getting a delegated scope. systemd may undo, at any reload, what is built in a unit that it did not delegate."""

import contextlib
import os
import time
from typing import NamedTuple

from jobacct.cgroup.group import Cgroup, CgroupError
from jobacct.cgroup.hierarchy import Hierarchy

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_PATIENCE_S = 20
_LIMIT_FILES = ("memory.max", "memory.high", "memory.swap.max", "cpu.max", "cpuset.cpus", "cpuset.mems", "io.max")
_UNCONFINED = {
    "Delegate": "no",
    "DevicePolicy": "auto",
    **dict.fromkeys(("MemoryMax", "MemoryHigh", "MemoryLimit", "CPUQuotaPerSecUSec"), "infinity"),
    **dict.fromkeys(("AllowedCPUs", "AllowedMemoryNodes", "DeviceAllow", "IPAddressDeny", "SocketBindDeny"), ""),
    **dict.fromkeys(("RestrictNetworkInterfaces", "IPIngressFilterPath", "IPEgressFilterPath", "BPFProgram"), ""),
    **dict.fromkeys(("IOReadBandwidthMax", "IOWriteBandwidthMax", "IOReadIOPSMax", "IOWriteIOPSMax"), ""),
}


class Unit(NamedTuple):
    """Where a process sits under systemd."""

    folder: str
    properties: dict[str, str]


def unit_to_leave(hierarchy: Hierarchy, folder: str) -> Unit | None:
    """None if the folder is not systemd's to manage, or if its unit confines a job, which must not slip out of it."""
    if not os.path.isdir("/run/systemd/system"):
        return None
    for unit in (folder, *hierarchy.ancestors(folder)):
        name = os.path.basename(unit)
        if (name.startswith("jobacct-") and name.endswith(".scope")) or name.endswith("slurmstepd.scope"):
            return None
        if name.endswith((".service", ".scope")):
            with contextlib.suppress(CgroupError):
                return None if _is_marked_delegated(unit) or _has_limits(unit) else _unless_confined(folder, unit)
            return None
    # Without init.scope, we see only a container's part of the tree.
    return (
        Unit(folder, {}) if os.path.isdir(f"{hierarchy.mount_point}/init.scope") and not _has_limits(folder) else None
    )


def _is_marked_delegated(unit: str) -> bool:
    for marker in ("user.delegate", "trusted.delegate"):  # systemd 251 and later
        with contextlib.suppress(OSError):
            return os.getxattr(unit, marker) == b"1"
    return False


def _has_limits(folder: str) -> bool:
    with contextlib.closing(Cgroup(folder)) as unit:
        return any((unit.read(name) or "").split()[:1] not in ([], ["max"]) for name in _LIMIT_FILES)


def _unless_confined(folder: str, unit: str) -> Unit | None:
    """Device and address rules have no file to read, and on a hybrid host the limits are in other hierarchies."""
    show = ["systemctl", *["--user"] * ("/user@" in os.path.dirname(unit)), "show"]
    lines = _ask(*show, "-p", ",".join((*_UNCONFINED, "TasksMax", "KillMode")), "--", os.path.basename(unit))
    properties = dict(line.partition("=")[::2] for line in lines.splitlines())
    # An empty list of what is denied reads "~".
    if any(properties.get(key, plain).removeprefix("~") != plain for key, plain in _UNCONFINED.items()):
        return None
    tasks = properties.get("TasksMax", "infinity")
    if tasks != "infinity" and tasks != _ask(*show, "--value", "-p", "DefaultTasksMax"):
        return None
    return Unit(folder, properties)


def enter_scope(hierarchy: Hierarchy, unit: Unit) -> str:
    """Move this process to a new delegated scope, and return the scope's folder."""
    folder, tasks = unit.folder, unit.properties.get("TasksMax", "infinity").replace("infinity", str(2**64 - 1))
    name = f"jobacct-{os.getpid()}-{os.urandom(3).hex()}.scope"
    properties = [("PIDs", "au", "1", str(os.getpid())), ("Delegate", "b", "true"), ("TasksMax", "t", tasks)]
    properties.append(("CollectMode", "s", "inactive-or-failed"))
    system = os.geteuid() == 0
    slices = [part for part in folder.partition("/user@")[0].split("/") if part.endswith(".slice")]
    if system and slices:  # stay under the limits of the slice that we are in
        properties.append(("Slice", "s", slices[-1]))
    kills_all = unit.properties.get("KillMode") not in ("process", "none")
    if system and folder.endswith(".service") and "/user@" not in folder and kills_all:  # so stopping it stops the job
        properties += [("BindsTo", "as", "1", os.path.basename(folder))]
    words = [word for item in properties for word in item]
    call = ["StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", str(len(properties)), *words, "0"]
    _ask("busctl", "--system" if system else "--user", "call", *_MANAGER, *call)
    deadline = time.monotonic() + _PATIENCE_S
    while not (scope := hierarchy.folder_of() or "").endswith(name):
        if time.monotonic() > deadline:
            raise CgroupError(f"systemd did not start {name}", "see its journal")
        time.sleep(0.001)
    return scope


def _ask(*command: str) -> str:
    import subprocess

    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PATIENCE_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CgroupError(f"cannot reach systemd: {error}") from error
    if done.returncode:
        raise CgroupError(f"systemd gave no delegated scope: {done.stderr.strip()}")
    return done.stdout.strip()
