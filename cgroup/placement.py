"""Where a step's cgroup goes. It is always below the collector's own, so a job inside a job stays inside it.

OWN/jobacct/job_J/step_S/task_N
OWN/jobacct/collector              us, when OWN must be empty to hand controllers down, and a signal witness
"""

import contextlib
import errno
import os
import threading
from collections.abc import Callable

from jobacct.cgroup import systemd
from jobacct.cgroup.container import CONTROLLERS, OwnCgroup, hand_down_controllers, make_folder
from jobacct.cgroup.group import Cgroup, CgroupError, read_file, write_file
from jobacct.cgroup.hierarchy import Hierarchy

_BASE = "jobacct"
_LEAF = f"{_BASE}/collector"

# A process is in one cgroup, so its threads must take turns to move it.
_moving = threading.Lock()


def _new_lock() -> None:
    global _moving
    _moving = threading.Lock()


os.register_at_fork(after_in_child=_new_lock)


def job_part(job: str) -> str:
    """What the path of each of a job's steps has, between the collector's own cgroup and the step's."""
    return f"/{_BASE}/job_{job}/"


def make_step(hierarchy: Hierarchy, job: str, step: str, about_to_make: Callable[[str], None]) -> OwnCgroup:
    """Raises FileExistsError if the step is there already. `about_to_make` gets the path before anything is made."""
    with _moving:
        own = _own_folder(hierarchy)
        path = f"{own}{job_part(job)}step_{step}"
        about_to_make(path)
        try:
            # Slurm gives a user their task's folder, and keeps the file by which a process could be moved out of it.
            os.close(os.open(f"{own}/cgroup.procs", os.O_WRONLY))
            return _make_with_parents(own, path)
        except FileExistsError:
            raise
        except OSError as error:
            _tidy(path)
            hint = "run as root, or in a delegated cgroup" if error.errno in (errno.EACCES, errno.EPERM) else "free one"
            hint = "mount cgroup2 writable" if error.errno == errno.EROFS else hint
            raise CgroupError(f"cannot make a cgroup in {own}: {error.strerror}", hint) from error


def remove_parents(step_path: str) -> None:
    """After a step's cgroup has gone: undo what no other step needs."""
    with _moving:
        _tidy(step_path)


def open_leaf(step_path: str) -> Cgroup:
    """The cgroup beside the jobs. It stays for as long as the step's does."""
    _ensure(leaf := f"{os.path.dirname(os.path.dirname(os.path.dirname(step_path)))}/{_LEAF}")
    return Cgroup(leaf)


def _own_folder(hierarchy: Hierarchy) -> str:
    own = hierarchy.folder_of() or hierarchy.mount_point
    if own.endswith(f"/{_LEAF}"):
        return own.removesuffix(f"/{_LEAF}")
    if f"/{_BASE}/job_" not in own and (unit := systemd.unit_to_leave(hierarchy, own)):
        with contextlib.suppress(CgroupError):  # without a bus, a subtree that a reload may strip is still the best
            return systemd.enter_scope(hierarchy, unit)
    return own


def _make_with_parents(own: str, path: str) -> OwnCgroup:
    job_folder = os.path.dirname(path)
    tries = 100
    while True:
        try:
            _ensure(f"{own}/{_BASE}")
            if _vacate(own):
                hand_down_controllers(own)
            _ensure(job_folder)
            container = OwnCgroup.make(path)
            break
        except OSError as error:  # another step's collector has just removed an empty parent
            tries -= 1
            if error.errno not in (errno.ENOENT, errno.ENODEV) or not tries:
                raise
    for folder in (f"{own}/{_BASE}", job_folder, path):
        hand_down_controllers(folder)
    return container


def _ensure(folder: str) -> None:
    """For cgroups whose pressure nobody reads. Keeping it would cost at each context switch of the job."""
    with contextlib.suppress(FileExistsError):
        make_folder(folder)
        with contextlib.suppress(OSError):  # there is no such switch before Linux 6.1
            write_file(f"{folder}/cgroup.pressure", 0)


def _members(folder: str) -> list[str]:
    return read_file(f"{folder}/cgroup.procs").split()


def _vacate(own: str) -> bool:
    """Step aside if that gains controllers. False if they cannot be had: we never move other people's processes."""
    with contextlib.closing(Cgroup(own)) as cgroup:
        if not set((cgroup.read("cgroup.controllers") or "").split()).intersection(CONTROLLERS):
            return False
        if not cgroup.has("cgroup.type"):  # the true root may hold processes and hand controllers down
            return True
    if _members(own) == [str(os.getpid())]:
        _ensure(f"{own}/{_LEAF}")
        write_file(f"{own}/{_LEAF}/cgroup.procs", os.getpid())
    return not _members(own)


def _tidy(step_path: str) -> None:
    job_folder = os.path.dirname(step_path)
    base = os.path.dirname(job_folder)
    own = os.path.dirname(base)
    leaf = f"{own}/{_LEAF}"
    with contextlib.suppress(OSError):
        os.rmdir(job_folder)
    with contextlib.suppress(OSError):
        # The link count of a cgroup is two more than its children.
        alone = os.stat(base).st_nlink == 3 and _members(leaf) in ([], [str(os.getpid())])
        if alone and os.stat(own).st_nlink == 3 and os.path.exists(f"{own}/cgroup.type"):
            for folder in (base, own):
                write_file(f"{folder}/cgroup.subtree_control", " ".join(f"-{name}" for name in CONTROLLERS))
            if _members(leaf):
                write_file(f"{own}/cgroup.procs", os.getpid())
        if alone:
            os.rmdir(leaf)
    with contextlib.suppress(OSError):
        os.rmdir(base)
