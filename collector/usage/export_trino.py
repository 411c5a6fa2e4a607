"""The statements that declare an export's tables to Trino's Hive connector."""

import os

from jobacct.collector.usage.tables import TABLES

FIRST_LINE = "-- Written by jobacct export, which replaces this file.\n"

_SCHEMA = "jobacct"


def declarations(folder: str) -> str:
    """Each table is declared anew, as the folder may have moved or gained a column. Dropping one deletes no file."""
    text = f"{FIRST_LINE}CREATE SCHEMA IF NOT EXISTS {_SCHEMA};\n"
    for table, columns in TABLES.items():
        location = f"file://{os.path.join(folder, table)}".replace("'", "''")
        text += (
            f"\nDROP TABLE IF EXISTS {_SCHEMA}.{table};\n"
            f"CREATE TABLE {_SCHEMA}.{table} (\n"
            + "".join(f"    {name} {kind},\n" for name, kind in columns.items())
            + "    month VARCHAR\n"
            f") WITH (format = 'PARQUET', partitioned_by = ARRAY['month'], external_location = '{location}');\n"
            f"CALL system.sync_partition_metadata('{_SCHEMA}', '{table}', 'FULL');\n"
        )
    return text
