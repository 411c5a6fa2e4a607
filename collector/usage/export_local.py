"""The export of a history that no hub holds.

The rows wait in a file until the history has been read, since root forks for that, and DuckDB has threads.
"""

import contextlib
import gzip
import json
from collections.abc import Iterable, Iterator

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.text import clipped
from jobacct.collector.history.jobs import Job
from jobacct.collector.usage.export_folder import ExportDraft
from jobacct.collector.usage.rows import job_row, node_rows, step_rows
from jobacct.collector.usage.scope import EVERYONE
from jobacct.collector.usage.tables import TABLES, FlatRow

_ROWS_AT_ONCE = 2048
_ROWS = "rows.gz"


def set_rows_aside(jobs: Iterable[Job], draft: ExportDraft) -> None:
    with gzip.open(f"{draft.scratch}/{_ROWS}", "wt", compresslevel=1) as file:
        file.writelines(f"{json.dumps(batch)}\n" for batch in _batches(jobs))


def add_rows(draft: ExportDraft) -> None:
    """Those that were set aside. What does not fit in DuckDB's memory goes to the draft's scratch folder."""
    import duckdb

    from jobacct.collector.usage import duck
    from jobacct.collector.usage.export_parquet import month_files

    try:
        with duck.connect(f"{draft.scratch}/spill") as sql, gzip.open(f"{draft.scratch}/{_ROWS}") as file:
            for table, columns in TABLES.items():
                duck.create(sql, table, columns)
            for table, rows in map(json.loads, file):
                duck.insert(sql, table, TABLES[table], rows)
            with contextlib.closing(month_files(sql, EVERYONE, draft.scratch)) as files:
                draft.add(files)
    except duckdb.OperationalError as error:
        cause = f"cannot write the export: {clipped(str(error), 200)}"
        raise UnavailableError(cause, "check that its disk has room") from error


def _batches(jobs: Iterable[Job]) -> Iterator[tuple[str, list[FlatRow]]]:
    waiting = {table: list[FlatRow]() for table in TABLES}
    for job in jobs:
        whole = job_row(job)
        for table, rows in ("jobs", [whole]), ("steps", step_rows(job)), ("nodes", node_rows(job, whole)):
            for row in rows:
                waiting[table].append({name: value for name, value in row.items() if value is not None})
                if len(waiting[table]) == _ROWS_AT_ONCE:
                    yield table, waiting[table]
                    waiting[table] = []
    yield from waiting.items()
