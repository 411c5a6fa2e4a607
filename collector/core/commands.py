"""Sums of processes by command, for the trackers that keep them and the reports that show them."""

from jobacct.collector.core.record import CommandTotal, Process

OTHER_COMMANDS = "(other)"


def script_of(process: Process) -> str | None:
    """What an interpreter was given to run."""
    return None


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
