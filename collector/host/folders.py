"""Where jobacct keeps its state, and where it finds sysfs."""

import os
import zlib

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


def service_socket() -> str:
    """Where the node service measures steps for any launcher and any user."""
    return os.path.join(runtime_dir(0), "socket")


def runtime_dirs(uid: int | None = None) -> tuple[str, str]:
    """The runtime folder, and the one that takes lock files while it is full."""
    uid, override = os.geteuid() if uid is None else uid, _override()
    mark = f"-{zlib.crc32(os.fsencode(override)):08x}" if override else ""
    return runtime_dir(uid), f"/dev/shm/jobacct{mark}-{uid}"


def users_since_boot() -> set[int]:
    """Those who have run a collector of their own here."""
    return {uid for path in runtime_dirs(1) for uid in numbered(*os.path.split(path.removesuffix("1")))}


def numbered(folder: str, prefix: str) -> set[int]:
    """The uids that follow `prefix` in the names in a folder."""
    tails = [name.removeprefix(prefix) for name in names_in(folder) if name.startswith(prefix)]
    return {int(tail) for tail in tails if tail.isascii() and tail.isdigit() and int(tail) < 2**32 - 1}


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def is_dir_of(path: str, uid: int) -> bool:
    """Whether it is that user's folder, and not a link that somebody else has laid."""
    try:
        return os.stat(path + "/").st_uid == uid and os.lstat(path).st_uid in (0, uid)
    except OSError:
        return False


def sysfs(*parts: str) -> str:
    return os.path.join(os.path.abspath(os.environ.get("JOBACCT_SYSFS") or "/sys"), *parts)


def make_own_dir(path: str, mode: int = 0o755) -> str:
    """Create a folder whatever the umask, and refuse one that somebody else could have prepared or can write."""
    try:
        _make(path, mode)
        permissions = os.stat(path).st_mode
    except OSError as error:
        fix = "set JOBACCT_STATE_DIR to a folder that you can write"
        raise UnavailableError(f"cannot create {path}: {error.strerror}", fix) from error
    if not is_dir_of(path, os.geteuid()) or permissions & 0o022:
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
