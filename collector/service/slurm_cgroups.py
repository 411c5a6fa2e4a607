"""Slurm's cgroups, as they come and go: SLICE/[NODE_]slurmstepd.scope/{job_N or SLUID}/step_S/user."""

import contextlib
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.record import Exit
from jobacct.collector.service.inotify import CHANGED, CHILDREN, Inotify

_SCOPE = r"(?:(?P<node>[\w.-]+)_)?slurmstepd\.scope"
_JOB = r"job_(?P<job>[0-9]{1,10})|(?P<sluid>s[0-9A-HJKMNP-TV-Z]{13})"
_STEP = r"step_(?P<step>[a-z0-9]{1,32}(?:\+[0-9]{1,10})?)"  # "+1": a component of a heterogeneous step
_LEVELS = [re.compile(pattern, re.ASCII) for pattern in (_SCOPE, _JOB, _STEP, "user")]
_WHOLE = re.compile(f"{_SCOPE}/(?:{_JOB})/{_STEP}/user", re.ASCII)

log = logging.getLogger(__name__)


class Site(NamedTuple):
    """Where a step runs."""

    path: str  # its `user` cgroup
    node: str
    job: str  # the number, or else the SLUID
    step: str

    @property
    def exit(self) -> Exit | None:
        """The extern step runs no task, and Slurm always calls it a success."""
        return Exit(0) if self.step == "extern" else None

    @property
    def step_folder(self) -> str:
        return os.path.dirname(self.path)

    @property
    def job_folder(self) -> str:
        return os.path.dirname(self.step_folder)


@dataclass
class _Folder:
    path: str
    id: int
    depth: int
    watch: int | None = None
    children: dict[str, "_Folder"] = field(default_factory=dict)


def _children(folder: _Folder) -> dict[str, int]:
    """Their ids by name. A newcomer at this folder's path is not this folder: its parent's event will tell of it."""
    with contextlib.suppress(FileNotFoundError), contextlib.closing(Cgroup(folder.path)) as cgroup:
        if not folder.depth or cgroup.id == folder.id:
            with os.scandir(cgroup.fd) as entries:
                return {entry.name: entry.inode() for entry in entries if _LEVELS[folder.depth].fullmatch(entry.name)}
    return {}


class SlurmCgroups:
    """Calls `appeared`, `changed` (its cgroup.events did) and `gone` with the id of each step's cgroup."""

    def __init__(
        self,
        inotify: Inotify,
        slice_folder: str,
        node: str | None,
        appeared: Callable[[int, Site], None],
        changed: Callable[[int], None],
        gone: Callable[[int], None],
    ) -> None:
        """With a `node`, the scopes of other nodes are passed over."""
        self._inotify, self._node = inotify, node
        self._appeared, self._changed, self._gone = appeared, changed, gone
        self._root = _Folder(slice_folder, 0, 0)
        self.blind = True  # some folder has no watch, so `rescan` must be called now and then

    def site_of(self, path: str) -> Site | None:
        match = _WHOLE.fullmatch(path.removeprefix(f"{self._root.path}/"))
        if not match or (self._node and match["node"] not in (None, self._node)):
            return None
        node = match["node"] or self._node or os.uname().nodename.partition(".")[0]
        return Site(path, node, match["job"] or match["sluid"], match["step"])

    def rescan(self) -> None:
        self.blind = False
        self._visit(self._root, deep=True)

    def catch_up(self, site: Site) -> None:
        """Find a step ahead of its events."""
        folder: _Folder | None = self._root
        for name in site.path.split("/")[-len(_LEVELS) :]:
            if folder:
                self._visit(folder)
                folder = folder.children.get(name)

    def _visit(self, folder: _Folder, deep: bool = False) -> None:
        if folder.depth == len(_LEVELS):
            self._watch(folder, f"{folder.path}/cgroup.events", CHANGED, lambda: self._changed(folder.id))
            return
        self._watch(folder, folder.path, CHILDREN, lambda: self._visit(folder))  # first, so that no child slips by
        found = _children(folder)
        for name, child in list(folder.children.items()):
            if found.get(name) != child.id:
                self._forget(folder.children.pop(name))
        for name, cgroup_id in found.items():
            if name not in folder.children:
                child = folder.children[name] = _Folder(f"{folder.path}/{name}", cgroup_id, folder.depth + 1)
                self._visit(child)
                if site := self.site_of(child.path):
                    self._appeared(cgroup_id, site)
            elif deep:
                self._visit(folder.children[name], deep)

    def _watch(self, folder: _Folder, path: str, events: int, callback: Callable[[], None]) -> None:
        try:
            folder.watch = folder.watch or self._inotify.watch(path, events, callback)
        except FileNotFoundError:
            self.blind |= folder is self._root
        except OSError as error:
            if not self.blind:
                log.warning("cannot watch %s: %s; raise fs.inotify.max_user_watches", path, error.strerror)
            self.blind = True

    def _forget(self, folder: _Folder) -> None:
        for child in folder.children.values():
            self._forget(child)
        if folder.watch:
            self._inotify.unwatch(folder.watch)
        if folder.depth == len(_LEVELS):
            self._gone(folder.id)
