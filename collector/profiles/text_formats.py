"""Rows as lines of CSV, JSON or InfluxDB's line protocol."""

import csv
import io
import json
import re
from collections.abc import Sequence

from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.text import printable, spreadsheet_cell
from jobacct.collector.profiles.series import FIELDS, GPU_FIELDS, Row

_VALUE_COLUMNS = (*FIELDS["Step"], *FIELDS["Energy"], *GPU_FIELDS, *FIELDS["GPU"], *FIELDS["Network"])
_KEY_COLUMNS = ("Job", "Step", "Node", "Series", "Task", "ElapsedTime", "EpochTime")
_PREFIXES = {"Step": "Step", "Filesystem": "Filesystem", "GPU": "Device"}
CSV_HEADER = ",".join((*_KEY_COLUMNS, *_VALUE_COLUMNS, "Device")) + "\n"


def _keys(record: StepRecord, row: Row) -> tuple[object, ...]:
    return record.job, record.step, record.node, row.series, row.task, round(row.elapsed_s, 6), round(row.unix_s, 6)


def csv_lines(record: StepRecord, rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        keys = (spreadsheet_cell(key) if isinstance(key, str) else key for key in _keys(record, row))
        writer.writerow([*keys, *map(row.values.get, _VALUE_COLUMNS), spreadsheet_cell(row.device or "")])
    return text.getvalue()


def json_lines(record: StepRecord, rows: Sequence[Row]) -> str:
    objects = (
        dict(zip(_KEY_COLUMNS, _keys(record, row), strict=True))
        | row.values
        | ({} if row.device is None else {"Device": row.device})
        for row in rows
    )
    return "".join(json.dumps(item, separators=(",", ":")) + "\n" for item in objects)


def _tag(text: str) -> str:
    # The protocol cannot carry a newline or an empty tag, and its versions disagree about backslashes.
    return re.sub(r"([ ,=])", r"\\\1", printable(text).replace("\\", "/")) or "-"


def influx_lines(record: StepRecord, rows: Sequence[Row]) -> str:
    """A measurement for each field, as Slurm writes them. Those that tasks have too get a prefix, or sums double."""
    lines = []
    for row in rows:
        prefix = _PREFIXES.get(row.series, "")
        task = row.series if row.task is None else row.task
        tags = f"job={_tag(record.job)},step={_tag(record.step)},task={task},host={_tag(record.node)}"
        tags += "" if row.device is None else f",device={_tag(row.device)}"
        known = ((name, value) for name, value in row.values.items() if value is not None)
        lines += [f"{prefix}{name},{tags} value={value} {round(row.unix_s * 1e6)}000\n" for name, value in known]
    return "".join(lines)
