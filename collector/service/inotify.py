"""inotify(7), as a callback for each watched path."""

import contextlib
from collections.abc import Callable

from inotify_simple import INotify, flags

CHANGED: int = flags.MODIFY
CHILDREN: int = flags.MOVED_TO | flags.CREATE | flags.DELETE


class Inotify:
    def __init__(self) -> None:
        self._inotify = INotify(nonblocking=True)
        self.fd: int = self._inotify.fileno()
        self._callbacks: dict[int, Callable[[], None]] = {}

    def watch(self, path: str, events: int, callback: Callable[[], None]) -> int:
        watch: int = self._inotify.add_watch(path, events)
        self._callbacks[watch] = callback
        return watch

    def unwatch(self, watch: int) -> None:
        if self._callbacks.pop(watch, None):
            with contextlib.suppress(OSError):  # the kernel drops the watch of a path that is deleted
                self._inotify.rm_watch(watch)

    def dispatch(self) -> None:
        """Call back once for each path that has changed; for every path, if events were lost."""
        events = self._inotify.read(timeout=0)
        lost = any(event.mask & flags.Q_OVERFLOW for event in events)
        for watch in dict.fromkeys(self._callbacks if lost else (event.wd for event in events)):
            if callback := self._callbacks.get(watch):
                callback()
