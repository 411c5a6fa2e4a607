"""Usage as a table, JSON and CSV, and the words that the page shares with the table."""

import csv
import json
import time
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple, TextIO

from rich.cells import cell_len

from jobacct.collector.core.slurm.formats import format_duration
from jobacct.collector.core.text import clipped, format_bytes, printable, spreadsheet_cell
from jobacct.collector.usage.answer import Row
from jobacct.collector.usage.overview import Overview
from jobacct.collector.usage.periods import time_text
from jobacct.collector.usage.question import OF_A_JOB

_WIDEST_KEY = 60
_WASTEFUL_LISTED = 5
_OF_WASTE = ("allocated_cpu_s", "cpu_s", "wasted_cpu_s", "cpu_efficiency", "wasted_memory_byte_s", "memory_efficiency")
ABSENT = "-"


def amount_text(amount: float) -> str:
    """Three digits or more, and never 0 for something."""
    if 0 < amount < 0.005:
        return "<0.01"
    return f"{amount:,.{0 if amount >= 99.95 or not amount else 1 if amount >= 9.995 else 2}f}"


def _in(unit: float) -> Callable[[float], str]:
    return lambda amount: amount_text(amount / unit)


class UsageColumn(NamedTuple):
    title: str
    name: str
    show: Callable[[Any], str]

    def text(self, row: Row) -> str:
        return ABSENT if row[self.name] is None else self.show(row[self.name])


def time_unit(total: Row) -> tuple[str, int]:
    """Hours, unless all the jobs together come to very few."""
    seconds = max(total["cpu_s"] or 0, total["allocated_cpu_s"] or 0)
    return ("h", 3600) if seconds >= 36_000 else ("min", 60) if seconds >= 600 else ("s", 1)


def columns_for(total: Row, of_jobs: bool = False) -> list[UsageColumn]:
    """Those about which something is known. One job has one peak, and needs no count."""
    unit, size = time_unit(total)
    count, percent = "{:,}".format, "{:.0%}".format
    columns = [
        UsageColumn("Jobs", "jobs", count),
        UsageColumn(f"CPU {unit}", "cpu_s", _in(size)),
        UsageColumn("Allocated", "allocated_cpu_s", _in(size)),
        UsageColumn("Wasted", "wasted_cpu_s", _in(size)),
        UsageColumn("CPU eff", "cpu_efficiency", percent),
        UsageColumn(f"Wasted GiB {unit}", "wasted_memory_byte_s", _in(size << 30)),
        UsageColumn("Mem eff", "memory_efficiency", percent),
        UsageColumn("Peak p95", "peak_bytes_p95", format_bytes),
        UsageColumn("Peak" if of_jobs else "Peak max", "peak_bytes_max", format_bytes),
        UsageColumn(f"GPU {unit}", "gpu_busy_s", _in(size)),
        UsageColumn("GPU alloc", "allocated_gpu_s", _in(size)),
        UsageColumn("GPU eff", "gpu_efficiency", percent),
        UsageColumn(*(("kWh", "joules", _in(3.6e6)) if size == 3600 else ("kJ", "joules", _in(1000)))),
        UsageColumn("Incomplete", "incomplete_jobs", count),
        UsageColumn("Sampled", "sampled_jobs", count),
    ]
    hidden = {name for name in ("gpu_busy_s", "allocated_gpu_s", "incomplete_jobs", "sampled_jobs") if not total[name]}
    hidden |= {name for name, value in total.items() if value is None}
    return [
        column for column in columns if column.name not in hidden | ({"jobs", "peak_bytes_p95"} if of_jobs else set())
    ]


def key_title(key: str) -> str:
    return "QOS" if key == "qos" else key.removeprefix("tag:") if ":" in key else key.capitalize()


def key_text(value: str | None) -> str:
    return "(none)" if value is None else clipped(printable(value), _WIDEST_KEY)


def request_words(row: Row) -> list[str]:
    """No option of sbatch sets the CPUs of a node whatever its tasks, so that number follows as a comment."""
    words = []
    if size := row["suggested_mem_bytes"]:
        words.append(f"--mem={size >> 30}G" if size % (1 << 30) == 0 else f"--mem={size >> 20}M")
    if seconds := row["suggested_time_s"]:
        words.append(f"--time={format_duration(seconds)}")
    if (cpus := row["suggested_cpus"]) and row["suggested_for"] == "run":
        words.append(f"--cpus={cpus}")
    elif cpus:
        words.append("--cpus-per-task=1" if cpus == 1 else f"# {cpus} CPUs a node")
    return words


def window_text(found: Overview) -> str:
    since, until = found.question.since, found.question.until
    end = time_text(max(time.time(), since or 0) if until is None else until)
    return f"from {time_text(since)} to {end}" if since is not None else f"up to {end}"


def jobs_text(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}{' ' * bool(kind)}job{'s' * (count != 1)}"


def omissions(found: Overview) -> Iterator[str]:
    """What no row can show."""
    if found.unverified:
        jobs = f"{jobs_text(found.unverified)} known only by a user's own word"
        yield f"counted: {jobs}" if found.question.unverified else f"left out: {jobs}; --unverified adds them"
    if found.details_since is not None:
        lost = "jobs that ended earlier cannot be found by id"
        if not found.question.jobs:
            lost = "earlier months add to the sums, but have no percentiles, single jobs or suggestions"
        yield f"details exist from {time_text(found.details_since)}; {lost}"


def remarks(found: Overview) -> Iterator[str]:
    """As sentences: what is counted apart, and what is left out."""
    if count := found.total["incomplete_jobs"]:
        yield f"Incomplete: {jobs_text(count)}, still running or not seen whole. They add to use, but not to waste."
    if count := found.total["sampled_jobs"]:
        yield f"Sampled: {jobs_text(count)}. A peak that may be far too low adds to no percentile and no wasted memory."
    if found.total["jobs"] and found.total["allocated_cpu_s"] is None and not found.total["allocated_memory_byte_s"]:
        yield "No job asked for CPUs or memory, so no waste is known; 'jobacct run' takes --cpus and --mem."
    if found.lacks_running:
        yield "Steps that still run are not counted, since the hub gets each when it ends."
    yield from (f"{text[0].upper()}{text[1:]}." for text in omissions(found))


def usage_lines(found: Overview) -> Iterator[str]:
    question, total, rows = found.question, found.total, found.parts["rows"]
    yield f"{'Jobs that' if total['jobs'] else 'No such job'} ran {window_text(found)}, in {found.source}."
    if total["jobs"]:
        yield ""
        last = total | dict.fromkeys(question.keys, "") | {question.keys[0]: "Total"}
        yield from _table(question.keys, columns_for(total, "job" in question.by), [*rows, last])
    if wasteful := [row for row in found.parts.get("wasted_cpu_s", ()) if row["wasted_cpu_s"]][:_WASTEFUL_LISTED]:
        yield from ("", "The jobs that wasted the most CPU time (--by job lists all):")
        yield from _table(list(OF_A_JOB), [c for c in columns_for(total, True) if c.name in _OF_WASTE], wasteful)
    if question.suggests and rows:
        yield from ("", "Next time, request:")
        titles = [*map(key_title, question.keys), "For", "Options"]
        cells = [[*(key_text(row[key]) for key in question.keys), *_advice(row)] for row in rows]
        yield from _aligned([titles, *cells], len(titles))
    if notes := list(remarks(found)):
        yield from ("", *notes)


def _advice(row: Row) -> tuple[str, str]:
    if row["suggested_for"]:
        return row["suggested_for"], " ".join(request_words(row)) or "nothing can be told from these runs"
    return ABSENT, "several users have this name; use --by user,name" if row["name"] else "these jobs have no name"


def _table(keys: list[str], columns: list[UsageColumn], rows: list[Row]) -> Iterator[str]:
    titles = [*map(key_title, keys), *(column.title for column in columns)]
    cells = [[*(key_text(row[key]) for key in keys), *(column.text(row) for column in columns)] for row in rows]
    return _aligned([titles, *cells], len(keys))


def _aligned(lines: list[list[str]], flush_left: int) -> Iterator[str]:
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = enumerate(zip(line, gaps, strict=True))
        yield "  ".join(cell + gap if index < flush_left else gap + cell for index, (cell, gap) in cells)


def write_json(found: Overview, out: TextIO) -> None:
    rows = found.parts["rows"]
    out.write("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n" if rows else "[]\n")


def write_csv(found: Overview, out: TextIO) -> None:
    def cell(value: str | float | None) -> str:
        if isinstance(value, str):
            return spreadsheet_cell(value)
        return "" if value is None else f"{Decimal(repr(value)):f}".removesuffix(".0")  # never with an exponent

    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(found.question.columns)
    writer.writerows(map(cell, row.values()) for row in found.parts["rows"])
