"""Monthly totals, which outlive the jobs that they sum."""

from jobacct.collector.usage.dialects import DUCKDB
from jobacct.collector.usage.duck import Cursor
from jobacct.collector.usage.periods import edges_of
from jobacct.collector.usage.question import EFFICIENCIES
from jobacct.collector.usage.statement import KEPT_KEYS, overlaps, share, with_periods
from jobacct.collector.usage.tables import SUMS


def fold_months(sql: Cursor, before: float, among: str = "jobs") -> None:
    """Add to `months` the jobs with `end_unix_s < before`, which the caller deletes in the same transaction.

    `before` is the start of a month, in this process's time zone. Only the run ids of the table `among` are taken.
    """
    [(first,)] = sql.execute("SELECT min(start_unix_s) FROM jobs WHERE end_unix_s < ?", [before]).fetchall()
    if first is None:
        return
    keys = {column: f"j.{column}" for column in ("uid", *KEPT_KEYS.values(), "complete", "sampled", "unverified")}
    keys |= {"start_unix_s": "p.since", "end_unix_s": "p.until", "carried": "j.start_unix_s < p.since"}
    figures = {column: f"sum(j.{column} * {share(DUCKDB, 'p.since', 'p.until')})" for column in SUMS}
    columns = keys | figures | {"jobs": "count(*)", "peak_bytes": "max(j.peak_bytes)"}
    # An efficiency covers only the jobs whose waste is known, so those get rows of their own.
    groups = [*keys.values(), *(f"j.wasted_{resource} IS NULL" for resource in EFFICIENCIES.values())]
    sql.execute(
        f"INSERT INTO months ({', '.join(columns)}) {with_periods(edges_of('month', first, before))}"
        f" SELECT {', '.join(columns.values())} FROM jobs j JOIN periods p ON {overlaps('p.since', 'p.until')}"
        f" WHERE j.end_unix_s < ? AND j.run_id IN (SELECT run_id FROM {among}) GROUP BY {', '.join(groups)}",
        [before],
    )
