"""A comparison as a table."""

from collections.abc import Iterator

from jobacct.collector.compare.comparison import LABELS, ComparedFigure, Comparison, differs, format_figure
from jobacct.collector.core.text import format_seconds, printable


def comparison_text(comparison: Comparison) -> str:
    record = comparison.record
    rows = [("", f"jobacct ({record.quality.tracker})", "/proc polling", "wait4 rusage")]
    for key, figure in comparison.figures.items():
        ours = " ".join(filter(None, (format_figure(key, figure.kernel), figure.kernel_source)))
        rows.append((LABELS[key], ours, _cell(key, figure, figure.polling), _cell(key, figure, figure.rusage)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    polls = f"{comparison.polls:,} poll{'s' * (comparison.polls != 1)}"
    pace = f", one every {comparison.poll_interval_s:g} s" if comparison.poll_interval_s else ""
    lines = [f"jobacct: {record.job}.{record.step} {record.state} in {format_seconds(record.elapsed_s)}; {polls}{pace}"]
    lines += ["  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    if reasons := list(_reasons(comparison)):
        lines += ["why they differ:", *reasons]
    notes = record.quality.notes
    if record.quality.tracker == "proc":
        notes = ["jobacct had to poll too; 'jobacct doctor' says how to get the kernel path", *notes]
    lines += [f"note: {note}" for note in notes]
    return "".join(printable(line.rstrip()) + "\n" for line in lines)


def _cell(key: str, figure: ComparedFigure, value: float | None) -> str:
    text = format_figure(key, value)
    if value is None or not figure.kernel or not differs(key, figure.kernel, value):
        return text
    ratio = value / figure.kernel
    return f"{text} ({ratio:,.1f}x)" if ratio >= 2 else f"{text} ({ratio - 1:+.0%})"


def _reasons(comparison: Comparison) -> Iterator[str]:
    if not comparison.polls:
        yield "  polling: the step ended before any poll; a smaller --freq gives it a chance"
    for key, figure in comparison.figures.items():
        for cause in figure.causes:
            if cause.amount is not None:
                amount = "+-"[cause.amount < 0] + format_figure(key, abs(cause.amount))
                yield f"  {LABELS[key]}, {cause.method} {amount}: {cause.text}"
