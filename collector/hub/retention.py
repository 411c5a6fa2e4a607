"""What the hub lets go of: old series and trees, and old jobs, whose sums stay in the monthly totals."""

import time
from datetime import datetime

from jobacct.collector.config import Settings
from jobacct.collector.history.journal import DAY_S
from jobacct.collector.hub import schema
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage.duck import Cursor
from jobacct.collector.usage.months import fold_months


def expire(store: HubStore, settings: Settings, patient: bool = False) -> dict[str, int]:
    """A `patient` one leaves old jobs for as long as their records keep coming, as in an import of many nodes."""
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
            count = "SELECT count(*) FROM jobs WHERE end_unix_s < ?"
            is_changing = _count(sql, f"{count} AND (uid, job) IN (SELECT (uid, job) FROM stale)", before) or (
                patient and _count(sql, f"{count} AND changed_unix_s > ?", before, now - DAY_S)
            )
            if not is_changing and (jobs := _count(sql, count, before)):
                _fold(sql, before)
                done["jobs"] = jobs
    return done


def _count(sql: Cursor, query: str, *values: object) -> int:
    return int(sql.execute(query, values).fetchall()[0][0])


def _fold(sql: Cursor, before: float) -> None:
    fold_months(sql, before)
    old = f"(SELECT * FROM jobs WHERE end_unix_s < {before:f}) AS old"
    sql.execute(f"INSERT INTO folded BY NAME SELECT {', '.join(schema.COLUMNS['folded'])} FROM {old}")
    for table in "records", "details":
        sql.execute(
            f"DELETE FROM {table} AS its USING {old}"
            " WHERE its.uid = old.uid AND its.job = old.job AND its.unverified = old.unverified"
            " AND its.start_unix_s BETWEEN old.first_start_unix_s AND old.last_start_unix_s"
        )
    for table in "steps", "nodes", "jobs":
        sql.execute(f"DELETE FROM {table} WHERE run_id IN (SELECT run_id FROM {old})")
    schema.set_fact(sql, "kept_since_unix_s", max(before, schema.fact(sql, "kept_since_unix_s") or 0))
