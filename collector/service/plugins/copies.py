"""The plugin files that Slurm loads: copies of those that the packages bring, or else compiled here.

Slurm gets copies, since it would not start once the package's own files were removed. Root's copies are listed in the
state folder. The package runs this module after an upgrade of jobacct or of Slurm, to renew them.
"""

import contextlib
import hashlib
import json
import os
import stat
import sys
from pathlib import Path
from typing import NamedTuple

from jobacct.collector.core.errors import JobacctError, UnavailableError
from jobacct.collector.host.folders import make_own_dir, system_state_dir
from jobacct.collector.host.output import OutputFile
from jobacct.collector.service.plugins.build import build
from jobacct.collector.service.plugins.release import find_program, release_of

PREBUILT = Path(__file__).with_name("prebuilt")
"""A folder for each release of Slurm, where scripts/package has made them."""


class Plugin(NamedTuple):
    name: str
    content: bytes
    program: str | None
    """The program of Slurm's whose release it was chosen for. None if it was compiled."""


class _Copy(NamedTuple):
    name: str
    program: str
    sha256: str


def obtain(name: str, include: str | None) -> Plugin:
    if include or not PREBUILT.is_dir():
        return Plugin(name, build(name, include), None)
    try:
        return _prebuilt(name, find_program())
    except JobacctError as why_not:
        try:
            return Plugin(name, build(name), None)
        except UnavailableError as error:
            raise UnavailableError(f"{why_not.cause}, so it must be compiled, but {error}") from None


def _prebuilt(name: str, program: str) -> Plugin:
    release = release_of(program)
    if not (file := PREBUILT / release / name).exists():
        releases = ", ".join(sorted(os.listdir(PREBUILT)))
        raise UnavailableError(f"this package has the plugin for Slurm {releases} and not for {release}")
    return Plugin(name, file.read_bytes(), program)


def put(plugins: dict[str, Plugin]) -> None:
    """Write each at its path, atomically, so that a step that has loaded the old one is not harmed."""
    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(OutputFile(path)) for path in plugins}
        for path, file in files.items():
            if not file.in_place:  # whatever the umask: each user's srun and sstat load them too
                os.fchmod(file.stream.fileno(), 0o644)
            file.commit(plugins[path].content)
    made = {
        os.path.abspath(path): _Copy(plugin.name, plugin.program, hashlib.sha256(plugin.content).hexdigest())
        for path, plugin in plugins.items()
        if plugin.program and not files[path].in_place
    }
    if made and os.geteuid() == 0:
        make_own_dir(system_state_dir())
        with OutputFile(_list_path()) as listing:
            listing.commit(json.dumps(_copies() | made, indent=1).encode())


def _list_path() -> Path:
    return Path(system_state_dir(), "plugin-copies.json")


def _copies() -> dict[str, _Copy]:
    """Those that are still as we wrote them. Any other file is the administrator's own."""
    try:
        listed = {path: _Copy(*copy) for path, copy in json.loads(_list_path().read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
    return {path: copy for path, copy in listed.items() if _digest(path) == copy.sha256}


def _digest(path: str) -> str | None:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _is_roots(program: str) -> bool:
    places = {place for path in (Path(program), Path(program).resolve()) for place in (path, *path.parents)}
    found = [place.stat() for place in places if place.exists()]
    return all(not one.st_uid and (not one.st_mode & 0o022 or one.st_mode & stat.S_ISVTX) for one in found)


def renew() -> list[str]:
    """Bring the copies up to this package and to Slurm's present release. Returns what to tell the administrator."""
    lines = []
    for path, copy in _copies().items():
        try:
            if not _is_roots(copy.program):
                raise UnavailableError(f"a user could change {copy.program}, so it is not run unasked")
            plugin = _prebuilt(copy.name, copy.program)
            if hashlib.sha256(plugin.content).hexdigest() != copy.sha256:
                put({path: plugin})
                lines.append(f"renewed {path}")
        except JobacctError as error:
            lines.append(f"{path} stays as it was, since {error.cause}; check it with 'jobacct doctor --health'")
    return lines


if __name__ == "__main__":
    for line in renew():
        print(f"jobacct: {line}", file=sys.stderr)
