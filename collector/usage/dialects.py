"""The little in which SQLite, DuckDB and Trino differ. Each text has `{}` where its operands go."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jobacct.collector.usage.question import PERCENTILES


class Dialect(NamedTuple):
    least: str
    greatest: str
    percentile: str  # by nearest rank, and exact; of `values` that are not null
    tag: str  # the value at a JSON path
    tag_path: str
    tagged_jobs: str  # `jobs` with a column `tag`: a row for each KEY=VALUE, or one with null
    json_items: str | None = None  # the items of a JSON list, where a statement can take only a few parameters


class Engine(NamedTuple):
    dialect: Dialect
    fetch: Callable[[str, list[object]], Sequence[Sequence[Any]]]  # the rows of a statement with `?` parameters


SQLITE = Dialect(
    least="min",
    greatest="max",
    percentile="nearest_rank({values}, {percent})",
    tag="json_extract({}, {})",
    tag_path='$."{}"',
    # SQLite 3.26 loses the rows without tags in a LEFT JOIN.
    tagged_jobs="(SELECT jobs.*, t.key || '=' || t.value AS tag FROM jobs, json_each(coalesce(tags, '[null]')) t)",
    json_items="SELECT value FROM json_each({})",
)
DUCKDB = Dialect(
    least="least",
    greatest="greatest",
    # All percentiles come from one list of the values, since the engine sees that the aggregate is the same.
    percentile=f"quantile_disc({{values}}, {[percent / 100 for percent in PERCENTILES.values()]})"
    f"[list_position({[*PERCENTILES.values()]}, {{percent}})]",
    tag="json_extract_string({}, {})",
    tag_path='$."{}"',
    tagged_jobs="(SELECT *, unnest(coalesce(list_transform(map_entries(from_json(tags, '\"MAP(VARCHAR, VARCHAR)\"')),"
    " lambda t: t.key || '=' || t.value), [NULL])) AS tag FROM jobs)",
)
TRINO = Dialect(
    least="least",
    greatest="greatest",
    percentile="element_at(array_sort(array_agg({values}) FILTER (WHERE {values} IS NOT NULL)),"
    " greatest((count({values}) * {percent} + 99) / 100, 1))",
    tag="json_extract_scalar({}, {})",
    tag_path='$["{}"]',
    tagged_jobs="(SELECT jobs.*, t.k || '=' || t.v AS tag FROM jobs"
    " LEFT JOIN UNNEST(CAST(json_parse(jobs.tags) AS MAP(VARCHAR, VARCHAR))) AS t (k, v) ON TRUE)",
)


def duckdb_engine(cursor: Any) -> Engine:
    return Engine(DUCKDB, lambda text, values: cursor.execute(text, values).fetchall())
