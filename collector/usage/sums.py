"""The statement that makes the rows of a question: shares of jobs, then sums by group, then their order."""

from collections.abc import Callable

from jobacct.collector.usage.question import EFFICIENCIES, MOST_ROWS, PERCENTILES, PERIODS, Question
from jobacct.collector.usage.statement import KEPT_KEYS, Statement, overlaps, share, with_periods
from jobacct.collector.usage.suggested import needs, suggested
from jobacct.collector.usage.tables import SUMS

_KEYS = {key: f"j.{column}" for key, column in KEPT_KEYS.items()}
_KEYS |= {"name": "j.name", "state": "j.state", "job": "j.label", "tag": "j.tag", "node": "n.node"}
_KEYS |= dict.fromkeys(PERIODS, "p.since")  # the caller names the period
_WORST_FIRST = ("wasted_cpu_s", "wasted_memory_byte_s", "cpu_s")


def sums_text(statement: Statement, with_months: bool) -> str:
    """It gives the question's columns. Without `top`, it gives one row too many if there are more than are allowed."""
    question = statement.question
    names = {key: f"key_{index}" for index, key in enumerate(question.keys)}
    keys = list(names.values())
    shares = " UNION ALL ".join(_shares(statement, names, folded) for folded in (False, True)[: 1 + with_months])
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


def _shares(statement: Statement, names: dict[str, str], folded: bool) -> str:
    """A row for each job, or monthly total, in each of its groups."""
    question, dialect = statement.question, statement.dialect
    source = f"{'months' if folded else dialect.tagged_jobs if 'tag' in names else 'jobs'} j"
    since, until, owner = statement.since, statement.until, "j"
    if "node" in names:
        source, owner = f"{source} LEFT JOIN nodes n ON n.run_id = j.run_id AND n.uid = j.uid", "n"
    if question.period:
        source += f" JOIN (SELECT * FROM periods WHERE since < {until} AND until > {since}) p"
        source += f" ON {overlaps('p.since', 'p.until')}"
        since, until = f"{dialect.greatest}(p.since, {since})", f"{dialect.least}(p.until, {until})"

    def figure(column: str) -> str:
        """A job of which no node is known has one row, without a node."""
        return f"j.{column}" if owner == "j" else f"CASE WHEN n.run_id IS NULL THEN j.{column} ELSE n.{column} END"

    columns = {name: _KEYS.get(key) or statement.tag(key.removeprefix("tag:")) for key, name in names.items()}
    columns |= {column: figure(column) for column in (*SUMS, "peak_bytes")}
    columns |= {"complete": "j.complete", "sampled": "j.sampled", "folded": str(int(folded))}
    if folded:  # a job that was carried into a month was counted in the one before, unless the period begins here
        columns["jobs"] = f"CASE WHEN j.carried AND j.start_unix_s > {since} THEN 0 ELSE j.jobs END"
        columns |= {"part": "1e0", "reliable": "FALSE"}
    else:
        columns |= {"jobs": "1", "part": share(dialect, since, until), "reliable": "j.peak_reliable"}
        columns |= {"run_id": "j.run_id"} if "job" in names else needs(dialect) if question.suggests else {}
    return f"SELECT {_listed(columns)} FROM {source} WHERE {statement.of_months() if folded else statement.of_jobs()}"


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
    def term(column: str) -> str:
        if name := names.get(column):
            return f"length({name}), {name}" if column == "job" else f"{name} NULLS LAST"
        # Engines add in different orders, so the last digits of a sum must not settle a tie.
        value = f"round({column}, 6)" if column in (*SUMS, *EFFICIENCIES) else column
        return f"{value} {'ASC' if column in EFFICIENCIES else 'DESC'} NULLS LAST"

    columns = dict.fromkeys(filter(None, (question.sort, question.period, *_WORST_FIRST, *names)))
    return ", ".join([*map(term, columns), *["run_id"] * ("job" in names)])


def _listed(columns: dict[str, str]) -> str:
    return ", ".join(f"{text} AS {name}" for name, text in columns.items())
