"""The pieces of one SQL statement: which rows of the tables it reads, and what share of each it counts.

Whatever a caller wrote as text is a parameter. Only whole numbers, once checked, are written into the SQL.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from jobacct.collector.usage.dialects import Dialect
from jobacct.collector.usage.question import Question
from jobacct.collector.usage.rows import stored_text
from jobacct.collector.usage.scope import ReaderScope
from jobacct.collector.usage.tables import SUMS

# The keys that monthly totals keep too.
KEPT_KEYS = {
    "user": "user_name",
    "account": "account",
    "partition": "partition_name",
    "cluster": "cluster",
    "qos": "qos",
}
_FOREVER = 1e12
STEPWISE = "coalesce(j.stepwise, FALSE)"
OUTERMOST = "NOT coalesce(j.nested, FALSE)"


def overlaps(since: str, until: str) -> str:
    """Whether the row `j` meets a half-open period. A job of no length is in the one that holds its instant."""
    meets = f"j.start_unix_s < {until} AND j.end_unix_s >= {since}"
    return f"{meets} AND (j.end_unix_s > {since} OR j.start_unix_s >= {since})"


def within(since: str, until: str) -> str:
    return f"j.start_unix_s >= {since} AND j.end_unix_s <= {until}"


def share(dialect: Dialect, since: str, until: str) -> str:
    """The part of its wall time that the row `j` spent in a period that it overlaps."""
    inside = f"{dialect.least}(j.end_unix_s, {until}) - {dialect.greatest}(j.start_unix_s, {since})"
    return f"CASE WHEN {within(since, until)} THEN 1e0 ELSE ({inside}) / (j.end_unix_s - j.start_unix_s) END"


def step_sums(dialect: Dialect, keys: Iterable[str], periods: str, since: str, until: str) -> str:
    """A table of what the steps of each stepwise job add up to between two times. `periods` is a join, or empty."""
    groups = ", ".join(("j.run_id", "j.uid", *keys))
    sums = ", ".join(f"sum(j.{column} * {share(dialect, since, until)}) AS {column}" for column in SUMS)
    return (
        f"(SELECT {groups}, {sums}, max(j.peak_bytes) AS peak_bytes FROM nodes j{periods}"
        f" WHERE j.step IS NOT NULL AND {overlaps(since, until)} GROUP BY {groups})"
    )


def jobs_of_month(since: str) -> str:
    """Those of the monthly total `j`, unless an earlier month of the period that begins at `since` has them too."""
    return f"CASE WHEN j.carried_from_unix_s > {since} THEN 0 ELSE j.jobs END"


def with_periods(edges: Sequence[int]) -> str:
    values = ", ".join(f"({start:d}e0, {end:d}e0)" for start, end in pairwise(edges))
    return f"WITH periods (since, until) AS (VALUES {values})"


def needs_details(question: Question) -> bool:
    """Whether monthly totals have too little to answer it."""
    filters = (question.jobs, question.states, question.names, question.nodes, question.tags)
    return any((*filters, question.node_counts, question.cpu_counts, {*question.by} - {*KEPT_KEYS, "month"}))


class Statement:
    """`jobs` and `months` both go by `j`, and are read only under a condition that holds the scope."""

    def __init__(self, dialect: Dialect, question: Question, scope: ReaderScope, cuts_steps: bool) -> None:
        """`cuts_steps` says that the window has only a part of some stepwise job, whose own row then will not do."""
        self.dialect, self.question, self._scope, self.cuts_steps = dialect, question, scope, cuts_steps
        self._values: list[object] = []
        self.since = self.value(-_FOREVER if question.since is None else float(question.since))
        self.until = self.value(_FOREVER if question.until is None else float(question.until))

    def value(self, value: object) -> str:
        """A mark that may be used any number of times, anywhere in the text."""
        self._values.append(stored_text(value) if isinstance(value, str) else value)
        return f"<<{len(self._values) - 1}>>"

    def bound(self, text: str) -> tuple[str, list[object]]:
        mark = r"<<([0-9]+)>>"
        return re.sub(mark, "?", text), [self._values[int(number)] for number in re.findall(mark, text)]

    def tag(self, key: str) -> str:
        return self.dialect.tag.format("j.tags", self.value(self.dialect.tag_path.format(key)))

    def of_months(self) -> str:
        return " AND ".join(self._common())

    def of_jobs(self) -> str:
        return " AND ".join((*self._common(), *self._detailed()))

    def of_jobs_that_ran(self) -> str:
        """Without those for which the window lies between two steps."""
        steps = f"SELECT j.run_id FROM nodes j WHERE j.step IS NOT NULL AND {overlaps(self.since, self.until)}"
        return self.of_jobs() + f" AND (NOT {STEPWISE} OR j.run_id IN ({steps}))" * self.cuts_steps

    def visible(self) -> str:
        text, values = self._scope.condition("j")
        return text.replace("?", "{}").format(*map(self.value, values))

    def _common(self) -> Iterator[str]:
        question = self.question
        yield self.visible()
        yield overlaps(self.since, self.until)
        if question.since is not None and question.since == question.until:
            yield "FALSE"
        if not question.unverified:
            yield "NOT j.unverified"
        if question.uids:
            yield _among("j.uid", question.uids)
        lists = question.accounts, question.partitions, question.qos, question.clusters
        for column, items in zip(("account", "partition_name", "qos", "cluster"), lists, strict=True):
            if items:
                yield self._one_of(f"j.{column}", items)

    def _detailed(self) -> Iterator[str]:
        """These mean what they do in reports/sacct_filters.py, except that a state never depends on the window."""
        question = self.question
        if not question.tells_runs_apart:
            yield OUTERMOST
        if ids := question.jobs:
            families = [int(one) for one in ids if re.fullmatch(r"0|[1-9][0-9]{0,9}", one)]
            members = f" OR {_among('j.family', families)}" if families else ""
            yield f"({self._one_of('j.job', ids)} OR {self._one_of('j.label', ids)}{members})"
        if question.states:
            yield self._one_of("j.state", question.states)
        if question.names:
            yield self._one_of("j.name", question.names)
        if question.nodes:
            yield f"j.run_id IN (SELECT run_id FROM nodes WHERE {self._one_of('node', question.nodes)})"
        for column, counts in (("node_count", question.node_counts), ("cpus", question.cpu_counts)):
            if counts:
                yield f"j.{column} BETWEEN {max(counts[0], 1):d} AND {counts[1]:d}"
        for key, value in (question.tags or {}).items():
            yield f"{self.tag(key)} = {self.value(value)}"

    def _one_of(self, column: str, items: Iterable[str]) -> str:
        if listed := self.dialect.json_items:
            text = json.dumps([*map(stored_text, items)], ensure_ascii=False)
            return f"{column} IN ({listed.format(self.value(text))})"
        return f"{column} IN ({', '.join(map(self.value, items))})"


def _among(column: str, numbers: Iterable[int]) -> str:
    return f"{column} IN ({', '.join(f'{number:d}' for number in numbers)})"
