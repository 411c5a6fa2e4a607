"""Days and months in this process's time zone."""

from datetime import datetime, timedelta

from jobacct.collector.usage.question import MOST_PERIODS, too_many_periods

_LABELS = {"day": "%Y-%m-%d", "month": "%Y-%m"}


def edges_of(period: str, first: float, last: float) -> list[int]:
    """The start of each day or month from the one that holds `first` to the one that holds `last`, and its end."""
    moment = datetime.fromtimestamp(first)
    start = datetime(moment.year, moment.month, moment.day if period == "day" else 1)
    edges = [int(start.timestamp())]
    while edges[-1] <= last or len(edges) < 2:
        if len(edges) > MOST_PERIODS:
            raise too_many_periods(period)
        start = start + timedelta(1) if period == "day" else (start + timedelta(31)).replace(day=1)
        if (edge := int(start.timestamp())) > edges[-1]:  # a zone that crosses the date line skips a day
            edges.append(edge)
    return edges


def period_label(period: str, unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s).strftime(_LABELS[period])


def time_text(unix_s: float) -> str:
    """As -S and -E take it."""
    return datetime.fromtimestamp(unix_s).isoformat(timespec="seconds").removesuffix(":00").removesuffix("T00:00")
