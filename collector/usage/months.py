"""Monthly totals, which outlive the jobs that they sum."""

from jobacct.collector.usage.dialects import DUCKDB
from jobacct.collector.usage.duck import Cursor
from jobacct.collector.usage.periods import edges_of
from jobacct.collector.usage.question import EFFICIENCIES
from jobacct.collector.usage.statement import KEPT_KEYS, OUTERMOST, STEPWISE, overlaps, share, step_sums, with_periods
from jobacct.collector.usage.tables import SUMS


def fold_months(sql: Cursor, before: float, among: str = "jobs") -> None:
    """Add to `months` the jobs with `end_unix_s < before`, which the caller deletes in the same transaction.

    `before` is the start of a month, in this process's time zone. Only the run ids of the table `among` are taken.
    """
    [(first,)] = sql.execute("SELECT min(start_unix_s) FROM jobs WHERE end_unix_s < ?", [before]).fetchall()
    if first is None:
        return
    periods = f" JOIN periods p ON {overlaps('p.since', 'p.until')}"
    part = share(DUCKDB, "p.since", "p.until")
    of_steps = step_sums(DUCKDB, ["p.since", "p.until"], periods, "p.since", "p.until")
    flags = ("uid", *KEPT_KEYS.values(), "complete", "sampled", "unverified")
    same = ", ".join(f"j.{column}" for column in (*flags, "peak_bytes"))
    taken = f"j.end_unix_s < $1 AND {OUTERMOST} AND j.run_id IN (SELECT run_id FROM {among})"
    shares = (
        f"SELECT {same}, p.since AS start_unix_s, p.until AS end_unix_s,"
        " CASE WHEN j.start_unix_s < p.since THEN p.since END AS carried_from_unix_s,"
        f" {', '.join(f'j.{column} * {part} AS {column}' for column in SUMS)}"
        f" FROM jobs j{periods} WHERE {taken} AND NOT {STEPWISE}"
        f" UNION ALL SELECT {same}, n.since, n.until, lag(n.until) OVER (PARTITION BY n.run_id ORDER BY n.since),"
        f" {', '.join(f'n.{column}' for column in SUMS)}"
        f" FROM jobs j JOIN {of_steps} n USING (run_id, uid) WHERE {taken} AND j.stepwise"
    )
    keys = (*flags, "start_unix_s", "end_unix_s", "carried_from_unix_s")
    columns = {key: key for key in keys} | {column: f"sum({column})" for column in SUMS}
    columns |= {"jobs": "count(*)", "peak_bytes": "max(peak_bytes)"}
    # An efficiency covers only the jobs whose waste is known, so those get rows of their own.
    groups = [*keys, *(f"wasted_{resource} IS NULL" for resource in EFFICIENCIES.values())]
    sql.execute(
        f"INSERT INTO months ({', '.join(columns)}) {with_periods(edges_of('month', first, before))}"
        f" SELECT {', '.join(columns.values())} FROM ({shares}) GROUP BY {', '.join(groups)}",
        [before],
    )
