"""DuckDB, as jobacct opens and fills it. Only the extra `jobacct[hub]` brings it."""

import json
from collections.abc import Mapping, Sequence

import duckdb

from jobacct.collector.usage.tables import FlatRow

Cursor = duckdb.DuckDBPyConnection

_MEMORY_LIMIT = "768MiB"
_MOST_THREADS = 4  # each needs memory of its own


def connect(spill_folder: str) -> Cursor:
    """A database in memory, to which a file may be attached. It never downloads an extension."""
    sql = duckdb.connect(
        config={
            "memory_limit": _MEMORY_LIMIT,
            "temp_directory": spill_folder,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
    )
    [(threads,)] = sql.execute("SELECT current_setting('threads')").fetchall()
    sql.execute(f"SET threads = {min(threads, _MOST_THREADS)}")
    return sql


def quoted(text: str) -> str:
    """For the few places that take no parameter, such as a file's name."""
    return "'" + text.replace("'", "''") + "'"


def create(sql: Cursor, table: str, columns: Mapping[str, str]) -> None:
    """A table that exists gains the columns that it lacks, as when the record has gained a figure."""
    sql.execute(f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(map(' '.join, columns.items()))})")
    present = {name for name, *_ in sql.execute(f"DESCRIBE {table}").fetchall()}
    for name in (name for name in columns if name not in present):
        sql.execute(f"ALTER TABLE {table} ADD COLUMN {name} {columns[name]}")


def row_text(row: FlatRow) -> str:
    return json.dumps({name: value for name, value in row.items() if value is not None})


def insert(sql: Cursor, table: str, columns: Mapping[str, str], rows: Sequence[FlatRow]) -> None:
    insert_texts(sql, table, columns, [*map(row_text, rows)])


def insert_texts(sql: Cursor, table: str, columns: Mapping[str, str], rows: Sequence[str]) -> None:
    """As one JSON text, which DuckDB takes far faster than Python's values. A BLOB is given in base 64."""
    if not rows:
        return
    shape = json.dumps([{name: "VARCHAR" if kind == "BLOB" else kind for name, kind in columns.items()}])
    values = ", ".join(f"from_base64({name})" if kind == "BLOB" else name for name, kind in columns.items())
    text = f"[{','.join(rows)}]"
    # Given the parameter itself, the planner would do the parsing, and several times slower.
    source = f"SELECT unnest(from_json(text, {quoted(shape)}), max_depth := 2) FROM (SELECT ? AS text)"
    sql.execute(f"INSERT INTO {table} ({', '.join(columns)}) SELECT {values} FROM ({source})", [text])
