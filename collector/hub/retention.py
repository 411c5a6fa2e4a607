"""What the hub lets go of: old series and trees, and old jobs, whose sums stay in the monthly totals."""

import time
from datetime import datetime

from jobacct.collector.config import Settings
from jobacct.collector.history.grouping import CLOCK_SLACK_S
from jobacct.collector.history.journal import DAY_S
from jobacct.collector.hub import schema
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage.duck import Cursor
from jobacct.collector.usage.months import fold_months

_LONGEST_JOB_S = 90 * DAY_S  # after the last record of a Slurm job whose end the hub has not seen
_STAYING = "(SELECT * FROM jobs WHERE run_id NOT IN (SELECT run_id FROM old))"


def expire(store: HubStore, settings: Settings, patient: bool = False) -> dict[str, int]:
    """A `patient` one leaves an old job for as long as its records keep coming, as in an import of many nodes."""
    done, now = {"jobs": 0, "details": 0}, time.time()
    if settings.hub_details_days:
        with store.writing() as sql:
            old, before = "FROM details WHERE end_unix_s < ?", now - settings.hub_details_days * DAY_S
            done["details"] = _count(sql, f"SELECT count(*) {old} AND piece = 0", before)
            sql.execute(f"DELETE {old}", [before])
    if settings.hub_max_age_days:
        oldest = datetime.fromtimestamp(max(now - settings.hub_max_age_days * DAY_S, 0))
        before = datetime(oldest.year, oldest.month, 1).timestamp()
        with store.writing() as sql:
            _choose(sql, before, now - DAY_S if patient else None)
            if jobs := _count(sql, "SELECT count(*) FROM old"):
                _fold(sql, before)
                done["jobs"] = jobs
    if any(done.values()):
        with store.paused(), store.cursor() as sql:
            sql.execute("CHECKPOINT hub")  # only then is their room free
    return done


def _count(sql: Cursor, query: str, *values: object) -> int:
    return int(sql.execute(query, values).fetchall()[0][0])


def _holds(run: str) -> str:
    """Whether the record `its` started within a run of its id."""
    same_id = f"its.uid = {run}.uid AND its.job = {run}.job"
    return f"{same_id} AND its.start_unix_s BETWEEN {run}.first_start_unix_s AND {run}.last_start_unix_s"


def _choose(sql: Cursor, before: float, quiet_since: float | None) -> None:
    """Make the table `old`, of the runs that are over and have their last rows."""
    may_run = "scheduled AND NOT joined AND NOT complete AND end_unix_s > ?"
    sql.execute(
        f"CREATE TEMPORARY TABLE old AS SELECT run_id, {', '.join(schema.COLUMNS['folded'])} FROM jobs"
        f" WHERE end_unix_s < ? AND NOT ({may_run}) AND (uid, job) NOT IN (SELECT (uid, job) FROM stale)",
        [before, time.time() - _LONGEST_JOB_S],
    )
    if quiet_since:
        sql.execute(f"DELETE FROM old USING records its WHERE came_unix_s > ? AND {_holds('old')}", [quiet_since])
    # Records are told apart by their starts, so runs of one id that overlap must go together.
    overlapping = (
        f"DELETE FROM old USING {_STAYING} it WHERE it.uid = old.uid AND it.job = old.job"
        " AND it.unverified = old.unverified AND it.first_start_unix_s <= old.last_start_unix_s"
        f" AND it.last_start_unix_s >= old.first_start_unix_s - {CLOCK_SLACK_S}"
    )
    while _count(sql, overlapping):
        pass


def _fold(sql: Cursor, before: float) -> None:
    fold_months(sql, before, "old")
    sql.execute("INSERT INTO folded BY NAME SELECT * EXCLUDE (run_id) FROM old")
    for table in "steps", "nodes", "jobs":
        sql.execute(f"DELETE FROM {table} WHERE run_id IN (SELECT run_id FROM old)")
    # With a run's records go those of a user's `run` inside it, which are in no run.
    is_needed = f"EXISTS (FROM jobs WHERE {_holds('jobs')} AND its.unverified = jobs.unverified)"
    for table in "records", "details":
        sql.execute(f"DELETE FROM {table} AS its USING old WHERE {_holds('old')} AND NOT {is_needed}")
    schema.set_fact(sql, "kept_since_unix_s", max(before, schema.fact(sql, "kept_since_unix_s") or 0))
