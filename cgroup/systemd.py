"""Getting a delegated scope. systemd may undo, at any reload, what is built in a unit that it did not delegate."""

import contextlib
import os
import time

from jobacct.cgroup.group import Cgroup, CgroupError
from jobacct.cgroup.hierarchy import Hierarchy

_MANAGER = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
_PATIENCE_S = 20


def manages(hierarchy: Hierarchy, folder: str) -> bool:
    """Whether the folder is systemd's to manage."""
    if not os.path.isdir("/run/systemd/system"):
        return False
    for unit in (folder, *hierarchy.ancestors(folder)):
        name = os.path.basename(unit)
        if name.endswith((".service", ".scope")):
            return not (name.startswith("jobacct-") or name.endswith("slurmstepd.scope") or _is_delegated(unit))
    return os.path.isdir(f"{hierarchy.mount_point}/init.scope")  # else we see only a container's part of the tree


def _is_delegated(unit: str) -> bool:
    for marker in ("user.delegate", "trusted.delegate"):  # systemd 251 and later
        try:
            return os.getxattr(unit, marker) == b"1"
        except OSError:
            continue
    try:
        bus = ["--user"] if "/user@" in os.path.dirname(unit) else []
        return _ask("systemctl", *bus, "show", "--value", "-p", "Delegate", "--", os.path.basename(unit)) == "yes"
    except CgroupError:
        return False


def has_limits(folder: str) -> bool:
    """A unit with limits is somebody's job, which we must not slip out of."""
    with contextlib.closing(Cgroup(folder)) as unit:
        return any((unit.read(name) or "max").split()[0] != "max" for name in ("memory.max", "memory.high", "cpu.max"))


def enter_scope(hierarchy: Hierarchy, folder: str) -> str:
    """Move this process from `folder` to a new delegated scope, and return the scope's folder."""
    name = f"jobacct-{os.getpid()}-{os.urandom(3).hex()}.scope"
    properties = [("PIDs", "au", "1", str(os.getpid())), ("Delegate", "b", "true"), ("TasksMax", "t", str(2**64 - 1))]
    properties.append(("CollectMode", "s", "inactive-or-failed"))
    system = os.geteuid() == 0
    slices = [part for part in folder.partition("/user@")[0].split("/") if part.endswith(".slice")]
    if system and slices:  # stay under the limits of the slice that we are in
        properties.append(("Slice", "s", slices[-1]))
    if system and folder.endswith(".service") and "/user@" not in folder:  # stopping the service must stop the job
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
