"""The statement that makes the rows of a question: shares of jobs, then sums by group, then their order."""

from collections.abc import Callable
from typing import Literal

from jobacct.collector.usage.question import EFFICIENCIES, MOST_ROWS, PERCENTILES, PERIODS, Question
from jobacct.collector.usage.statement import (
    KEPT_KEYS,
    STEPWISE,
    Statement,
    jobs_of_month,
    overlaps,
    share,
    step_sums,
    with_periods,
)
from jobacct.collector.usage.suggested import needs, suggested
from jobacct.collector.usage.tables import SUMS

_KEYS = {key: f"j.{column}" for key, column in KEPT_KEYS.items()}
_KEYS |= {"name": "j.name", "state": "j.state", "job": "j.label", "tag": "j.tag", "node": "n.node"}
_WORST_FIRST = ("wasted_cpu_s", "wasted_memory_byte_s", "cpu_s")

_Source = Literal["jobs", "steps", "months"]


def sums_text(statement: Statement, with_months: bool) -> str:
    """It gives the question's columns. Without `top`, it gives one row too many if there are more than are allowed."""
    question = statement.question
    names = {key: f"key_{index}" for index, key in enumerate(question.keys)}
    keys = list(names.values())
    sources: list[_Source] = ["jobs", "steps"] if _needs_steps(statement) else ["jobs"]
    sources += ["months"] if with_months else []
    shares = " UNION ALL ".join(_shares(statement, names, source) for source in sources)
    if "job" in question.by:  # each row is a group already, and millions of groups would not fit in memory
        figures = _figures(lambda _, values: values, lambda values, _: values) | {"run_id": "s.run_id"}
        grouping = ""
    else:
        percentile = statement.dialect.percentile
        if with_months:
            percentile = f"CASE WHEN max(s.folded) = 0 THEN {percentile} END"
        figures = _figures("{}({})".format, lambda values, percent: percentile.format(values=values, percent=percent))
        figures |= suggested() if question.suggests else {}
        grouping = f" GROUP BY {', '.join(keys)}" if keys else ""
    groups = f"SELECT {', '.join([*keys, _listed(figures)])} FROM ({shares}) s{grouping}"
    return (
        (with_periods(question.edges(question.period)) if question.period else "")
        + f" SELECT {', '.join(names.get(column, column) for column in question.columns)} FROM ({groups}) g"
        + f" ORDER BY {_order(question, names)} LIMIT {question.top or MOST_ROWS + 1:d}"
    )


def _needs_steps(statement: Statement) -> bool:
    """Whether a stepwise job may have to be taken apart."""
    return statement.cuts_steps or bool(statement.question.period) or "node" in statement.question.by


def _shares(statement: Statement, names: dict[str, str], source: _Source) -> str:
    """A row for each job, or monthly total, in each of its groups. "steps" has the stepwise jobs."""
    question, dialect, by_node = statement.question, statement.dialect, "node" in names
    since, until, periods = statement.since, statement.until, ""
    if question.period:
        periods = f" JOIN (SELECT * FROM periods WHERE since < {until} AND until > {since}) p"
        periods += f" ON {overlaps('p.since', 'p.until')}"
        since, until = f"{dialect.greatest}(p.since, {since})", f"{dialect.least}(p.until, {until})"
    keys = _KEYS | dict.fromkeys(PERIODS, "n.since" if source == "steps" else "p.since")  # the caller names the period
    columns = {name: keys.get(key) or statement.tag(key.removeprefix("tag:")) for key, name in names.items()}
    columns |= {column: f"j.{column}" for column in (*SUMS, "peak_bytes", "complete", "sampled")}
    if source == "months":
        columns |= {"folded": "1", "jobs": jobs_of_month(since), "part": "1e0", "reliable": "FALSE"}
        return f"SELECT {_listed(columns)} FROM months j{periods} WHERE {statement.of_months()}"
    columns |= {"folded": "0", "jobs": "1", "part": share(dialect, since, until), "reliable": "j.peak_reliable"}
    columns |= {"run_id": "j.run_id"} if "job" in names else needs(dialect) if question.suggests else {}
    tables, condition = f"{dialect.tagged_jobs if 'tag' in names else 'jobs'} j", statement.of_jobs()
    its_own = "ON n.run_id = j.run_id AND n.uid = j.uid"
    if source == "steps":
        groups = ["j.node"] * by_node + ["p.since"] * bool(periods)
        tables += f" JOIN {step_sums(dialect, groups, periods, since, until)} n {its_own}"
        columns |= {column: f"n.{column}" for column in (*SUMS, *["peak_bytes"] * by_node)} | {"part": "1e0"}
        return f"SELECT {_listed(columns)} FROM {tables} WHERE j.stepwise AND {condition}"
    if by_node:  # a job of which no node is known has one row, without a node
        tables += f" LEFT JOIN nodes n {its_own}"
        columns |= {one: f"CASE WHEN n.run_id IS NULL THEN j.{one} ELSE n.{one} END" for one in (*SUMS, "peak_bytes")}
    condition += f" AND NOT {STEPWISE}" * _needs_steps(statement)
    return f"SELECT {_listed(columns)} FROM {tables}{periods} WHERE {condition}"


def _figures(fold: Callable[[str, str], str], percentile: Callable[[str, int], str]) -> dict[str, str]:
    figures = {column: fold("sum", f"s.{column} * s.part") for column in SUMS}
    for name, resource in EFFICIENCIES.items():  # over the jobs whose waste is known
        held = fold("sum", f"CASE WHEN s.wasted_{resource} IS NOT NULL THEN s.allocated_{resource} * s.part END")
        figures[name] = f"1 - ({figures[f'wasted_{resource}']}) / nullif({held}, 0e0)"
    for name, percent in PERCENTILES.items():
        figures[name] = percentile("CASE WHEN s.reliable THEN s.peak_bytes END", percent)
    counts = {
        "jobs": "s.jobs",
        "incomplete_jobs": "CASE WHEN s.complete THEN 0 ELSE s.jobs END",
        "sampled_jobs": "CASE WHEN s.sampled THEN s.jobs ELSE 0 END",
    }
    figures |= {name: f"coalesce({fold('sum', count)}, 0)" for name, count in counts.items()}
    return figures | {"peak_bytes_max": fold("max", "s.peak_bytes")}


def _order(question: Question, names: dict[str, str]) -> str:
    """SQLite has NULLS LAST only from 3.30."""

    def term(column: str) -> str:
        if name := names.get(column):
            return f"length({name}), {name}" if column == "job" else f"{name} IS NULL, {name}"
        # Engines add in different orders, so the last digits of a sum must not settle a tie.
        value = f"round({column}, 6)" if column in (*SUMS, *EFFICIENCIES) else column
        return f"{column} IS NULL, {value} {'ASC' if column in EFFICIENCIES else 'DESC'}"

    columns = dict.fromkeys(filter(None, (question.sort, question.period, *_WORST_FIRST, *names)))
    return ", ".join([*map(term, columns), *["run_id"] * ("job" in names)])


def _listed(columns: dict[str, str]) -> str:
    return ", ".join(f"{text} AS {name}" for name, text in columns.items())
