"""Where jobacct keeps its state, and where it finds sysfs."""

import os
import stat

from jobacct.collector.core.errors import UnavailableError

SYSTEM_STATE = "/var/lib/jobacct"
SYSTEM_RUNTIME = "/run/jobacct"


def _override() -> str | None:
    path = os.environ.get("JOBACCT_STATE_DIR")
    return os.path.abspath(path) if path else None


def system_state_dir() -> str:
    """What root's collectors keep across reboots."""
    return _override() or SYSTEM_STATE


def state_dir() -> str:
    """What this user's collectors keep across reboots."""
    if os.geteuid() == 0 or _override():
        return system_state_dir()
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "jobacct")


def runtime_dir(uid: int | None = None) -> str:
    """What a user's collectors (by default this user's) keep while steps run."""
    uid = os.geteuid() if uid is None else uid
    if override := _override():
        return os.path.join(override, f"run-{uid}" if uid else "run")
    # Not XDG_RUNTIME_DIR: batch jobs outlive the login that owns it, and root has to find these folders.
    return f"/tmp/jobacct-{uid}" if uid else SYSTEM_RUNTIME


def sysfs(*parts: str) -> str:
    return os.path.join(os.path.abspath(os.environ.get("JOBACCT_SYSFS") or "/sys"), *parts)


def make_own_dir(path: str, mode: int = 0o755) -> str:
    """Create a folder whatever the umask, and refuse one that somebody else could have prepared or can write."""
    try:
        _make(path, mode)
        info = os.stat(path)
        link_owner = os.lstat(path).st_uid
    except OSError as error:
        fix = "set JOBACCT_STATE_DIR to a folder that you can write"
        raise UnavailableError(f"cannot create {path}: {error.strerror}", fix) from error
    mine = os.geteuid()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != mine or link_owner not in (0, mine) or info.st_mode & 0o022:
        raise UnavailableError(f"{path} must be a folder that only you can write", "fix it or set JOBACCT_STATE_DIR")
    return path


def _make(path: str, mode: int) -> None:
    if not os.path.lexists(path):
        _make(os.path.dirname(path), 0o755)
        try:
            os.mkdir(path, mode)
        except FileExistsError:
            return
        os.chmod(path, mode)
