"""A hub's database of a year. A sample goes through the hub's own code, and SQL repeats its rows."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from benchmarks.hub_jobs import LONGEST_S, Cluster, MadeJob
from jobacct.collector.history.journal import DAY_S
from jobacct.collector.hub import schema
from jobacct.collector.hub.keeping import Arrival, Keeper
from jobacct.collector.hub.store import HubStore, attach
from jobacct.collector.usage.duck import Cursor

YEAR_S = 365 * DAY_S
DETAILS_DAYS = 30
_FIRST_ID = 1_000_000
_STEPS_A_JOB = 2.98
_PROBES = 20  # in each of the periods that have some
_TABLES = ("records", "details", *schema.DERIVED)


class Filled(NamedTuple):
    probes: dict[str, list[MadeJob]]  # by kind, jobs that have records of their own
    next_id: int


def fill(cluster: Cluster, small: Path, large: Path, steps: int, copies: int, until_unix_s: float) -> Filled:
    """`small` gets about `steps` steps, over the last part of a year. `large` gets them in each of `copies` parts."""
    jobs, span_s = int(steps / _STEPS_A_JOB), (YEAR_S - LONGEST_S) / copies
    ids, start = jobs + _PROBES, until_unix_s - YEAR_S
    last = copies - 1

    def made(part: int, first: int, count: int) -> list[MadeJob]:
        apart_s = span_s / ids
        endless = cluster.jobs(_FIRST_ID + part * ids + first, start + part * span_s + first * apart_s, apart_s)
        return list(itertools.islice(endless, count))

    sample = made(last, 0, jobs)
    _take(small, sample)
    probes = {"old": made(0, jobs, _PROBES), "recent": made(last, jobs, _PROBES)}
    probes["own"] = cluster.own_runs(start + YEAR_S / 2, _PROBES)
    _take(extra := large.with_name("probes"), itertools.chain(*probes.values()))
    with contextlib.closing(HubStore(str(large))) as store, store.cursor() as sql:
        for folder in small, extra:
            attach(sql, os.path.join(folder, "hub.duckdb"), "sample" if folder is small else "probes")
        for table in _TABLES:
            for part in range(copies + 1 + int(LONGEST_S // span_s)):
                window = start + part * span_s, start + (part + 1) * span_s
                parts = range(max(part - 1 - int(LONGEST_S // span_s), 0), min(part + 1, copies))
                if table == "details" and window[1] < until_unix_s - DETAILS_DAYS * DAY_S:
                    parts = range(0)
                _repeat(sql, table, [(one - last, (one - last) * ids, (one - last) * span_s) for one in parts], window)
        sql.execute("CHECKPOINT hub")
    shutil.rmtree(extra)
    probes["sample"] = [job for job in sample if job.id.isdigit()][:: max(jobs // _PROBES, 1)][:_PROBES]
    return Filled(probes, _FIRST_ID + copies * ids)


def _take(folder: Path, jobs: Iterable[MadeJob]) -> None:
    sent = sorted((one for job in jobs for one in job.sent), key=lambda one: one.at_unix_s)
    with contextlib.closing(HubStore(str(folder))) as store:
        keeper = Keeper()
        for first in range(0, len(sent), 1000):
            with store.writing() as sql:
                keeper.keep(sql, [Arrival.of(one.parcel) for one in sent[first : first + 1000]])


def _repeat(sql: Cursor, table: str, shifts: list[tuple[int, int, float]], window: tuple[float, float]) -> None:
    """Add the rows that would have come in the window, in that order. A job's are written last with its allocation."""
    selects = []
    for database, (part, ids, seconds) in [*(("sample", shift) for shift in shifts), ("probes", (0, 0, 0))]:
        source, arrival = f"{database}.{table} t", "t.end_unix_s"
        if table == "steps":
            source += f" JOIN (SELECT run_id, end_unix_s AS job_end FROM {database}.jobs) USING (run_id)"
            arrival = "job_end"
        columns = ", ".join(f"{_shifted(table, name, part, ids, seconds)} AS {name}" for name in schema.COLUMNS[table])
        within = f"{arrival} >= {window[0] - seconds!r} AND {arrival} < {window[1] - seconds!r}"
        selects.append(f"SELECT {columns}, {arrival} + {seconds!r} AS arrival FROM {source} WHERE {within}")
    rows = " UNION ALL ".join(selects)
    sql.execute(f"INSERT INTO hub.{table} BY NAME SELECT * EXCLUDE (arrival) FROM ({rows}) ORDER BY arrival")


def _shifted(table: str, column: str, part: int, ids: int, seconds: float) -> str:
    """A column of the copy. Its figures are scaled, so that they compress no better than real ones."""
    job = f"coalesce((t.number + {ids})::VARCHAR, lpad(lower(to_base({_word_number(seconds)}, 36)), 10, '0'))"
    special = {
        "job": job,
        "number": f"t.number + {ids}",
        "word_number": _word_number(seconds),
        "family": f"t.family + {ids}",
        "label": job if table == "steps" else f"coalesce(t.family + {ids} || regexp_extract(t.label, '_.*'), {job})",
        "run_id": f"(hash(t.run_id, {part}) >> 1)::BIGINT",
        "name": f"{job} || t.name[length(t.job) + 1:]" if "piece" in schema.COLUMNS[table] else "t.name",
    }
    if not part:
        return f"t.{column}"
    if column.endswith("_unix_s"):
        return f"t.{column} + {seconds!r}" if column != "changed_unix_s" else f"t.end_unix_s + {seconds!r}"
    if column.endswith(("_s", "_bytes", "joules")) and not column.startswith(("request", "limits", "advised")):
        return f"(t.{column} * (1 + {part} / 1009))::{schema.COLUMNS[table][column]}"
    return special.get(column, f"t.{column}")


def _word_number(seconds: float) -> str:
    return f"(t.word_number + {int(seconds * 1e6) * 36 + 36**10}) % {36**10}"
