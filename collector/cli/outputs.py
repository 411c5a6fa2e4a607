"""The output options of `run`, `attach` and `compare`."""

import argparse
import contextlib
import json
import os
from collections.abc import Callable

from jobacct.collector.cli.stderr import tell, warn
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host.output import OutputFile


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output files ('-' is standard output)").add_argument
    add("--json", metavar="FILE", help="the step record")
    add("--tree", metavar="FILE", help="every process, as JSON Lines")
    add("--profile", metavar="FILE", help="time series, by extension: .csv, .jsonl, .influx or .h5")
    add("--pack", metavar="FILE", help="the record in Slurm's wire format")


class Outputs:
    """Opens every file at once, so that a bad path is refused before the job starts."""

    def __init__(self, args: argparse.Namespace, settings: Settings) -> None:
        self._settings = settings
        self._files: list[tuple[OutputFile, Callable[[StepRecord], bytes]]] = []
        self.observers: list[Observer] = []
        paths = [os.path.abspath(path) for path in (args.json, args.tree, args.profile, args.pack) if path]
        for path in paths:
            if paths.count(path) > 1 and not path.startswith("/dev/") and not path.endswith("/-"):
                raise InputError(f"{path!r} is named for two outputs; give each its own file")
        if args.pack == "-" and os.isatty(1):
            raise InputError("--pack writes binary data: name a file, or redirect standard output")
        try:
            if args.tree is not None:
                from jobacct.collector.cli.tree_writer import TreeWriter

                tree = TreeWriter(file := OutputFile(args.tree))
                self._files.append((file, tree.rest))
                self.observers.append(tree)
            if args.json is not None:
                self._files.append((OutputFile(args.json), _json))
            if args.pack is not None:
                self._files.append((OutputFile(args.pack), self._pack))
            if args.profile is not None:
                from jobacct.collector.profiles import open_profile

                self.observers.append(open_profile(args.profile))
        except BaseException:
            self.close()
            raise

    def _pack(self, record: StepRecord) -> bytes:
        from jobacct.collector.core.slurm.codec import pack_step
        from jobacct.collector.core.slurm.wire import DEFAULT_RELEASE

        return pack_step(record, self._settings.slurm_protocol or DEFAULT_RELEASE)

    def write(
        self, record: StepRecord, with_summary: bool = True, attached: bool = False, not_stored: str | None = None
    ) -> bool:
        """False if some file could not be written. After any loss the summary is shown even under --quiet."""
        errors = [observer.fault for observer in self.observers if observer.fault]
        for file, render in sorted(self._files, key=lambda one: one[0].in_place):  # a pipe may never be read
            try:
                file.commit(render(record))
            except JobacctError as error:
                errors.append(str(error))
        if errors or not_stored or (with_summary and not self._settings.quiet):
            from jobacct.collector.reports.summary import summary

            tell(summary(record, attached))
            warn(*errors)
        return not errors

    def close(self) -> None:
        for file, _ in self._files:
            file.close()
        for observer in self.observers:
            with contextlib.suppress(OSError, JobacctError):
                observer.close()


def _json(record: StepRecord) -> bytes:
    return json.dumps(record.to_dict(), indent=2).encode() + b"\n"
