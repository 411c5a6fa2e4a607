"""A job's report as lines for a terminal."""

import textwrap
from collections.abc import Iterator

from jobacct.collector.core.identity import job_label
from jobacct.collector.core.text import printable
from jobacct.collector.reports import figures
from jobacct.collector.reports.analysis import Analysis
from jobacct.collector.reports.device_tables import DeviceTable, filesystem_table, gpu_table
from jobacct.collector.reports.tree_text import bytes_cell, command_lines, seconds_cell

_WIDTH = 100
_MOST_STEPS = 30
_MOST_FILESYSTEMS = 5
_MARKS = {"problem": "!!", "warning": " !", "note": " -"}


def _wrapped(text: str, first: str, indent: int) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first.ljust(indent),
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
    )


def report_lines(analysis: Analysis) -> Iterator[str]:
    total = analysis.job.total
    yield f"Job {job_label(total)}: {figures.command_text(total)}"
    yield ", ".join([total.state, *figures.facts(total)])
    yield ""
    for figure in figures.headline(analysis):
        first = f"  {figure.label:12}{figure.value:>12}"
        yield from _wrapped(figure.remark, first, 29) or [first]
    if story := figures.peak_story(total):
        yield from ("", *_wrapped(story, "", 2))
    yield from _steps(analysis)
    for table in filter(None, (gpu_table(total), filesystem_table(total, _MOST_FILESYSTEMS))):
        yield from _table(table)
    yield from ("", "Findings")
    for finding in figures.shown_findings(analysis):
        yield f" {_MARKS[finding.level]} {finding.title}"
        yield from _wrapped(f"{finding.evidence} {finding.advice}", "", 4)
    if not analysis.findings:
        yield "  Nothing stands out."
    yield from ("", f"Next time: {analysis.request or 'no suggestion'}")
    indent = 4 + max(len(suggestion.option) for suggestion in analysis.suggestions)
    for suggestion in analysis.suggestions:
        yield from _wrapped(suggestion.reason, f"  {suggestion.option}", indent)
    if analysis.commands.ranked():
        yield from ("", "Costliest commands", *command_lines(analysis.commands, 5))
    yield from ("", "Quality")
    for label, text in figures.quality(total):
        if label != "Exact":
            yield from _wrapped(text, f"  {label}", 17)


def _table(table: DeviceTable) -> Iterator[str]:
    header = table.header
    rows = [[title.upper() for title in (*header.names, *header.figures, table.share_title)]]
    for row in table.rows:
        rows.append([*map(printable, row.names), *row.figures, "-" if row.share is None else f"{row.share:.0%}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if at < len(header.names) else str.rjust for at in range(len(widths))]
    yield ""
    for cells in rows:
        yield "".join(f"  {pad(cell, width)}" for pad, cell, width in zip(pads, cells, widths, strict=True))
    yield from _wrapped(table.note, "", 2)


def _steps(analysis: Analysis) -> Iterator[str]:
    steps = [step.record for step in analysis.job.steps.values()]
    if len(steps) == 1 and len(steps[0].tasks) < 2:
        return
    yield ""
    yield f"  {'STEP':12}{'STATE':14}{'TASKS':>6}{'ELAPSED':>12}{'CPU':>12}{'PEAK':>11}  COMMAND"
    for step in steps[:_MOST_STEPS]:
        times = f"{seconds_cell(step.elapsed_s):>12}{seconds_cell(step.cpu.total_s):>12}"
        peak = f"{bytes_cell(step.memory.peak_bytes):>11}"
        yield f"  {step.step:11} {step.state:14}{len(step.tasks):6}{times}{peak}  {figures.command_text(step, 30)}"
        yield from (f"{'':14}{line}" for line in figures.maxima(step))
    if len(steps) > _MOST_STEPS:
        yield f"  ({len(steps) - _MOST_STEPS:,} more steps; 'jobacct acct --usage -j {analysis.job.id}' lists them all)"
