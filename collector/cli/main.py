"""The `jobacct` program: picks a command, loads only that one, and turns errors into one line."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from jobacct.collector.cli.stderr import warn
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.step.recovery import recover_orphans

# Each module of this package that is named here has EXAMPLE, add_arguments(parser) and main(args) -> status.
# A status below 0 is a signal to die by.
COMMANDS = {
    "run": ("run", "run a command, account for it and enforce its limits"),
    "attach": ("attach", "account for a running cgroup or process, changing nothing"),
    "compare": ("compare", "measure one run by the kernel path and by /proc polling"),
    "stat": ("stat", "show the live figures of running steps, as sstat does"),
    "suspend": ("steer", "freeze a running job or step"),
    "resume": ("steer", "thaw a suspended job or step"),
    "cancel": ("steer", "end a running job or step"),
    "acct": ("acct", "list past steps, as sacct does"),
    "report": ("report", "explain a job's efficiency and suggest its next request"),
    "tree": ("tree", "show a job's processes and what each cost"),
    "export": ("export", "write jobs and steps as Parquet files"),
    "usage": ("usage", "sum use and waste over many jobs, and suggest requests"),
    "merge": ("merge", "fold JSON or packed records into one"),
    "daemon": ("daemon", "account for every Slurm job on this node"),
    "hub": ("hub", "keep the whole cluster's records, and answer for them"),
    "spank-plugin": ("spank_plugin", "write the plugin that tells the service of Slurm's steps"),
    "gather-plugin": ("gather_plugin", "write the plugins that put these figures in sacct and sstat"),
    "config": ("config", "print the settings in force and where each came from"),
    "doctor": ("doctor", "say what this host allows, and how to get the rest"),
    "completion": ("completion", "print a shell completion script"),
}
# These first finish the steps whose collector was killed. Only the second kind kills what those left running.
_READ_STEPS = ("stat", "acct", "report", "tree", "usage", "export")
_END_STEPS = ("run", "compare", "cancel", "daemon")

vars(argparse)["_"] = str  # it would search for translations, at every launch, of messages that we print in English


class _ClosedOutput(io.TextIOBase):
    def write(self, text: str) -> NoReturn:
        raise InputError("standard output is closed", "redirect it to a file or to /dev/null")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see '{self.prog} --help'")


def _formatter(prog: str) -> argparse.HelpFormatter:
    """Left to find the width itself, argparse imports shutil, and its compressors, at every launch."""
    try:
        width = os.get_terminal_size().columns or 80
    except OSError:
        width = 80
    return argparse.RawDescriptionHelpFormatter(prog, width=width - 2)


def command_parser(name: str) -> argparse.ArgumentParser:
    module_name, summary = COMMANDS[name]
    module = importlib.import_module(f"{__package__}.{module_name}")
    example = "\n".join(f"  {line}" for line in module.EXAMPLE.strip().splitlines())
    parser = _Parser(
        prog=f"jobacct {name}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"example:\n{example}",
        formatter_class=_formatter,
        allow_abbrev=False,  # an abbreviation that works today would break when an option is added
    )
    module.add_arguments(parser)
    parser.set_defaults(command_name=name, command_main=module.main)
    return parser


def _overview() -> str:
    rows = "".join(f"  {name:15}{summary}\n" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: jobacct COMMAND [options]\n\nTell what a job really used, and hold it to its limits.\n\n"
        f"commands:\n{rows}\nexample:\n  jobacct run --mem 4G -- make -j8\n\n"
        "'jobacct COMMAND --help' describes one command; 'jobacct --version' prints the version."
    )


def _dispatch(argv: Sequence[str]) -> int:
    if not argv:
        raise InputError("no command given; try 'jobacct run -- COMMAND', or see 'jobacct --help'")
    name = argv[0]
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name in ("-V", "--version"):
        from importlib.metadata import version

        print("jobacct", version("jobacct"))
        return 0
    if name not in COMMANDS:
        from difflib import get_close_matches

        hint = "".join(f"did you mean {match!r}? " for match in get_close_matches(name, COMMANDS, 1))
        raise InputError(f"{name!r} is not a command; {hint}see 'jobacct --help'")
    args = command_parser(name).parse_args(argv[1:])
    if name in _READ_STEPS or name in _END_STEPS:
        warn(*recover_orphans(kill_leftovers=name in _END_STEPS))
    status: int = args.command_main(args)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    sys.stdout = sys.stdout or _ClosedOutput()
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        return 141
    except KeyboardInterrupt:
        return 130
    except (JobacctError, OSError) as error:
        warn(str(error))
        return error.exit_status if isinstance(error, JobacctError) else 125
