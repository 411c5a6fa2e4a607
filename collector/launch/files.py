"""The files that are written of a step: its record, its tree and its profile."""

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.host.output import OutputFile

if TYPE_CHECKING:
    from jobacct.collector.core.observer import Observer
    from jobacct.collector.core.record import StepRecord

Target = str | os.PathLike[str] | None


class StepFiles:
    """Opens every file at once, so that a bad path is refused before the job starts."""

    def __init__(
        self,
        settings: Settings,
        *,
        record: Target = None,
        tree: Target = None,
        profile: Target = None,
        pack: Target = None,
    ) -> None:
        self._settings = settings
        self._files: list[tuple[OutputFile, Callable[[StepRecord], bytes]]] = []
        self.observers: list[Observer] = []
        given = [path for path in (record, tree, profile, pack) if path is not None]
        if not all(isinstance(path, str | os.PathLike) for path in given):
            raise InputError("an output is not the name of a file; give a path")
        self.wanted = bool(given)
        paths = [os.path.abspath(path) for path in given if path]
        for path in paths:
            if paths.count(path) > 1 and not path.startswith("/dev/") and not path.endswith("/-"):
                raise InputError(f"{path!r} is named for two outputs; give each its own file")
        if pack == "-" and os.isatty(1):
            raise InputError("--pack writes binary data: name a file, or redirect standard output")
        try:
            if tree is not None:
                from jobacct.collector.launch.tree_writer import TreeWriter

                writer = TreeWriter(file := OutputFile(tree))
                self._files.append((file, writer.rest))
                self.observers.append(writer)
            if record is not None:
                self._files.append((OutputFile(record), _json))
            if pack is not None:
                self._files.append((OutputFile(pack), self._pack))
            if profile is not None:
                from jobacct.collector.profiles import open_profile

                self.observers.append(open_profile(profile))
        except BaseException:
            self.close()
            raise

    def _pack(self, record: "StepRecord") -> bytes:
        from jobacct.collector.core.slurm.codec import pack_step
        from jobacct.collector.core.slurm.wire import DEFAULT_RELEASE

        return pack_step(record, self._settings.slurm_protocol or DEFAULT_RELEASE)

    def commit(self, record: "StepRecord") -> list[str]:
        """Returns what went wrong. A second call does nothing."""
        errors = [observer.fault for observer in self.observers if observer.fault]
        for file, render in sorted(self._files, key=lambda one: one[0].in_place):  # a pipe may never be read
            try:
                file.commit(render(record))
            except JobacctError as error:
                errors.append(str(error))
        self.close()
        return errors

    def close(self) -> None:
        for file, _ in self._files:
            file.close()
        for observer in self.observers:
            with contextlib.suppress(OSError, JobacctError):
                observer.close()
        self._files, self.observers = [], []


def _json(record: "StepRecord") -> bytes:
    import json

    return json.dumps(record.to_dict(), indent=2).encode() + b"\n"
