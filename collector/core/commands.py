"""Sums of processes by command, for the trackers that keep them and the reports that show them."""

from jobacct.collector.core.record import CommandTotal, Process
from jobacct.collector.core.scripts import INTERPRETERS, script_word
from jobacct.collector.core.text import clipped

OTHER_COMMANDS = "(other)"
_LONGEST_SCRIPT = 48
_STREAMS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")


def script_of(process: Process) -> str | None:
    """The base name of the script, module or class that an interpreter was given to run."""
    comm = process.comm
    syntax = INTERPRETERS.get("python" if comm.startswith("python") else comm.rstrip("0123456789."))
    if syntax is None or not process.argv:
        return None
    words = iter(process.argv[1 : -1 if process.argv_truncated else None])  # the last word may have been cut
    word = script_word(syntax, words)
    if not word or word == "-" or word.startswith(_STREAMS):
        return None
    return clipped(word.rstrip("/").rpartition("/")[2], _LONGEST_SCRIPT) or None


def command_name(comm: str, script: str | None) -> str:
    return f"{comm} {script}" if script else comm


def add_process(total: CommandTotal, process: Process) -> None:
    total.count += 1
    if process.cpu_s is not None:
        total.cpu_s = (total.cpu_s or 0) + process.cpu_s
    if process.peak_rss_bytes is not None and process.peak_rss_bytes > (total.peak_rss_bytes or 0):
        total.peak_rss_bytes = process.peak_rss_bytes
    if process.read_bytes is not None:
        total.read_bytes = (total.read_bytes or 0) + process.read_bytes
    if process.write_bytes is not None:
        total.write_bytes = (total.write_bytes or 0) + process.write_bytes
