"""A question's answer from any engine, as plain JSON: for each part, its columns and its rows.

Beside the parts that were asked for, `unverified` counts such jobs, whether or not they are in them. `details_since`
is set if the window reaches months of which only totals are left.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jobacct.collector.core.errors import InputError
from jobacct.collector.usage.dialects import Engine
from jobacct.collector.usage.periods import time_text
from jobacct.collector.usage.question import EFFICIENCIES, MOST_ROWS, Part, Question
from jobacct.collector.usage.scope import ReaderScope
from jobacct.collector.usage.statement import KEPT_KEYS, Statement, jobs_of_month, needs_details, within
from jobacct.collector.usage.sums import sums_text
from jobacct.collector.usage.tables import SUMS

Answer = dict[str, Any]
Row = dict[str, Any]

_MOST_WASTEFUL = 10
_MOST_SUGGESTIONS = 20
PEAK_CLASSES = [1 << power for power in range(24, 44)]  # from 16 MiB to 8 TiB


def answer(engine: Engine, question: Question, scope: ReaderScope) -> Answer:
    """The caller has checked the question."""
    return _Inquiry(engine, question, scope).answer()


def rows_of(found: Answer, part: Part) -> list[Row]:
    return [dict(zip(found[part]["columns"], values, strict=True)) for values in found[part]["rows"]]


class _Inquiry:
    def __init__(self, engine: Engine, question: Question, scope: ReaderScope) -> None:
        self._engine, self._question, self._scope = engine, question, scope
        self._cuts_steps = False
        self._months = self._fetch(
            lambda sql: f"SELECT DISTINCT j.start_unix_s, j.end_unix_s FROM months j WHERE {sql.of_months()}"
        )

    def answer(self) -> Answer:
        question = self._question
        by_id = question.jobs and question.since is None  # as in `acct`, an id finds the jobs that are still there
        if self._months and not by_id and not self._totals_serve(question):
            raise self._expired()
        unverified, self._cuts_steps = self._survey()
        if self._cuts_steps:  # some of those may not have run in the window
            unverified, _ = self._survey()
        found: Answer = {part: self._part(part) for part in question.parts}
        found["unverified"] = unverified + self._unverified_in_months()
        found["details_since"] = self._details_since() if self._months else None
        return found

    def _fetch(self, text_of: Callable[[Statement], str], question: Question | None = None) -> Sequence[Sequence[Any]]:
        statement = Statement(self._engine.dialect, question or self._question, self._scope, self._cuts_steps)
        return self._engine.fetch(*statement.bound(text_of(statement)))

    def _part(self, part: Part) -> Answer:
        whole = replace(self._question, by=[], sort=None, top=None)
        match part:
            case "rows":
                return self._sums(self._question)
            case "total":
                return self._sums(whole)
            case "span":
                return self._span()
            case "peaks":
                return self._peaks()
            case "suggestions":
                return self._sums(replace(whole, by=["user", "name"], top=_MOST_SUGGESTIONS))
            case "timeline":
                for period in ("day", "month"):
                    timeline = replace(whole, by=[period])
                    if whole.edges(period) and (whole.jobs or not self._months or self._totals_serve(timeline)):
                        return self._sums(timeline)
                return {"columns": [], "rows": []}
            case _:
                return self._sums(replace(whole, by=["job"], sort=part, top=_MOST_WASTEFUL))

    def _sums(self, question: Question) -> Answer:
        with_months = bool(self._months) and not needs_details(question)
        rows = self._fetch(partial(sums_text, with_months=with_months), question)
        if len(rows) > MOST_ROWS:
            raise InputError(f"the answer has more than {MOST_ROWS:,} rows", "give --top N, fewer keys, or a filter")
        tidiers = [_TIDIERS.get(column) for column in question.columns]
        tidy = [[f(one) if f and one is not None else one for f, one in zip(tidiers, row, strict=True)] for row in rows]
        return {"columns": question.columns, "rows": tidy}

    def _span(self) -> Answer:
        [ends] = self._fetch(
            lambda sql: f"SELECT min(j.start_unix_s), max(j.end_unix_s) FROM jobs j WHERE {sql.of_jobs()}"
        )
        months = () if needs_details(self._question) else self._months
        times = [time for pair in (ends, *months) for time in pair if time is not None]
        return {"columns": ["first", "last"], "rows": [[min(times), max(times)]] if times else []}

    def _peaks(self) -> Answer:
        """How many reliable peaks are below each power of two, and not below the one before. The last has no bound."""
        bound = f"CASE {' '.join(f'WHEN j.peak_bytes < {size} THEN {size}' for size in PEAK_CLASSES)} END"
        rows = self._fetch(
            lambda sql: f"SELECT below, count(*) FROM (SELECT {bound} AS below FROM jobs j"
            f" WHERE j.peak_reliable AND {sql.of_jobs_that_ran()}) c GROUP BY below ORDER BY below IS NULL, below"
        )
        return {"columns": ["below_bytes", "jobs"], "rows": [list(row) for row in rows]}

    def _survey(self) -> tuple[int, bool]:
        """The number of unverified jobs, and whether the window has only a part of a stepwise job."""
        [(unverified, cut)] = self._fetch(
            lambda sql: "SELECT count(CASE WHEN j.unverified THEN 1 END),"
            f" count(CASE WHEN j.stepwise AND NOT ({within(sql.since, sql.until)}) THEN 1 END)"
            f" FROM jobs j WHERE (j.unverified OR j.stepwise) AND {sql.of_jobs_that_ran()}",
            replace(self._question, unverified=True),
        )
        return unverified, cut > 0

    def _unverified_in_months(self) -> int:
        if needs_details(self._question):
            return 0
        [(count,)] = self._fetch(
            lambda sql: f"SELECT sum({jobs_of_month(sql.since)}) FROM months j"
            f" WHERE j.unverified AND {sql.of_months()}",
            replace(self._question, unverified=True),
        )
        return count or 0

    def _totals_serve(self, question: Question) -> bool:
        cuts: list[float] = [time for time in (question.since, question.until) if time is not None]
        cuts = sorted([*cuts, *(question.edges("month") if "month" in question.by else ()), math.inf])
        is_cut = any(cuts[bisect_right(cuts, start)] < end for start, end in self._months)
        return not is_cut and not needs_details(question)

    def _details_since(self) -> float:
        [(since,)] = self._fetch(lambda sql: f"SELECT max(j.end_unix_s) FROM months j WHERE {sql.visible()}")
        return float(since)

    def _expired(self) -> InputError:
        since = self._details_since()
        date, zone = time_text(since), time.localtime(since).tm_zone
        return InputError(
            f"details exist from {date} ({zone}), and before that only the totals of whole months",
            f"give -S {date} or later, or start and end the window with a month, and group and filter only by"
            f" {', '.join(KEPT_KEYS)} and month",
        )


def _rounded_up(grain: int, amount: float) -> int:
    return max(math.ceil(amount / grain), 1) * grain


def _without_noise(amount: float) -> float:
    return round(float(amount), 6) + 0.0  # never -0.0


_TIDIERS: dict[str, Callable[[float], float]] = {
    **dict.fromkeys((*SUMS, *EFFICIENCIES), _without_noise),
    "suggested_mem_bytes": lambda size: _rounded_up(1 << (30 if size > 8 << 30 else 20), size),
    "suggested_cpus": partial(_rounded_up, 1),
    "suggested_time_s": partial(_rounded_up, 60),
}
