"""The caller's side of a question: it supplies its own days and months, and names them in the answer."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from jobacct.collector.usage.answer import Answer, Row, rows_of
from jobacct.collector.usage.periods import edges_of, period_label
from jobacct.collector.usage.question import PERIODS, Question

_DAY_S = 86400
_MOST_DAYS_DRAWN = 100


class Overview(NamedTuple):
    question: Question
    source: str
    parts: dict[str, list[Row]]
    unverified: int  # jobs, which the parts have only if the question says so
    details_since: float | None  # set if the window reaches months of which only totals are left
    lacks_running: bool = False  # the source has only steps that have ended

    @property
    def total(self) -> Row:
        return self.parts["total"][0]


def overview(question: Question, source: str, ask: Callable[[Question], Answer]) -> Overview:
    if question.period or "timeline" in question.parts:
        question = _with_edges(question, ask)
    found = ask(question)
    parts: dict[str, list[Row]] = {part: rows_of(found, part) for part in question.parts}
    for row in (row for rows in parts.values() for row in rows):
        row.update({period: period_label(period, row[period]) for period in PERIODS if period in row})
    return Overview(question, source, parts, found["unverified"], found["details_since"])


def _with_edges(question: Question, ask: Callable[[Question], Answer]) -> Question:
    """Without an end, the periods run a day past now, for nodes whose clocks are ahead."""
    first, last = question.since, time.time() + _DAY_S if question.until is None else question.until
    if first is None:  # jobs were named, whenever they ran
        spans = rows_of(ask(replace(question, by=["user"], sort=None, parts=["span"])), "span")
        first, last = (spans[0]["first"], spans[0]["last"]) if spans else (last, last)
    drawn = "timeline" in question.parts
    days = "day" in question.by or (drawn and last - first <= _MOST_DAYS_DRAWN * _DAY_S)
    return replace(
        question,
        day_edges=edges_of("day", first, last) if days else None,
        month_edges=edges_of("month", first, last) if drawn or "month" in question.by else None,
    )
