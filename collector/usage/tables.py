"""The flat tables of the hub, the Parquet files and Trino. docs/usage-reference.md has each column."""

from typing import Any, Literal

from jobacct.collector.core.figures import FIGURES

ColumnType = Literal["BIGINT", "DOUBLE", "VARCHAR", "BOOLEAN"]
Columns = dict[str, ColumnType]
FlatRow = dict[str, Any]  # by column; one that is left out is null


def _typed(kind: ColumnType, names: str) -> Columns:
    return dict.fromkeys(names.split(), kind)


_SHORT_NAMES = {"cpu.total_s": "cpu_s", "memory.peak_bytes": "peak_bytes", "energy.joules": "joules"}
# By column, the key of each figure of the record that says something of a whole run.
FIGURE_COLUMNS = {
    _SHORT_NAMES.get(key, key.replace(".", "_")): key
    for key, figure in FIGURES.items()
    if figure.merge not in ("latest", "own") and key != "memory.interval_peak_bytes"
}

_IDS = _typed("BIGINT", "run_id uid") | _typed("VARCHAR", "job")
_RUN = (
    _typed("VARCHAR", "label user_name name tags cluster account partition_name qos nodes state")
    | _typed("BIGINT", "exit_code exit_signal node_count request_cpus request_mem_bytes request_gpus gpu_peak_bytes")
    | _typed("DOUBLE", "start_unix_s end_unix_s elapsed_s gpu_busy_s")
    | _typed("BOOLEAN", "complete sampled unverified")
    | {
        column: "BIGINT" if FIGURES[key].unit in ("bytes", "count") and key != "limits.cpus" else "DOUBLE"
        for column, key in FIGURE_COLUMNS.items()
    }
)
# What adds up over jobs, and is shared between periods by the time that a job ran in each.
SUMS = (
    *("cpu_s", "allocated_cpu_s", "wasted_cpu_s", "allocated_memory_byte_s", "wasted_memory_byte_s"),
    *("gpu_busy_s", "allocated_gpu_s", "wasted_gpu_s", "joules"),
)
_SUMS = _typed("DOUBLE", " ".join(SUMS))

JOBS: Columns = (
    _IDS
    | _RUN
    | _SUMS
    | _typed("BIGINT", "family attempt cpus records advised_mem_bytes advised_cpus")
    | _typed("DOUBLE", "submit_unix_s request_time_s")
    | _typed("BOOLEAN", "scheduled joined peak_reliable stepwise idle nested")
)
STEPS: Columns = _IDS | _typed("VARCHAR", "step") | _RUN
# A job on one of its nodes, with the job's times. For a `stepwise` job it is one `step` there, with the step's times.
NODES: Columns = (
    _IDS
    | _typed("VARCHAR", "node step")
    | _typed("DOUBLE", "start_unix_s end_unix_s")
    | _SUMS
    | {"peak_bytes": "BIGINT"}
)
# What is left of jobs past their retention: sums for one month, which lasts from `start_unix_s` to `end_unix_s`.
# `carried_from_unix_s` is the end of the last earlier month in which its jobs ran. Rows with the same keys add up.
MONTHS: Columns = (
    _typed("BIGINT", "uid")
    | _typed("VARCHAR", "user_name cluster account partition_name qos")
    | _typed("DOUBLE", "start_unix_s end_unix_s carried_from_unix_s")
    | _typed("BOOLEAN", "complete sampled unverified")
    | _typed("BIGINT", "jobs peak_bytes")
    | _SUMS
)
TABLES = {"jobs": JOBS, "steps": STEPS, "nodes": NODES, "months": MONTHS}
