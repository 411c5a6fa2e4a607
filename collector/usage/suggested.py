"""What to request for the next job of a name: the most that any of its runs calls for. docs/usage.md has the rules."""

from jobacct.collector.usage.dialects import Dialect

_OUT_OF_MEMORY = "(j.state = 'OUT_OF_MEMORY' OR j.memory_oom_kills > 0)"
_ASKED_A_NODE = "1e0 * coalesce(j.request_mem_bytes, j.limits_mem_bytes) / coalesce(nullif(j.node_count, 0), 1)"


def needs(dialect: Dialect) -> dict[str, str]:
    """What the job `j` calls for. A run that has no advice of its own still sets a floor."""
    seen = "1.5e0 * j.peak_bytes"  # over all its nodes, so on several its request may be the nearer bound
    floor = (
        f"CASE WHEN {_OUT_OF_MEMORY} THEN 2 * {_ASKED_A_NODE}"
        f" WHEN j.node_count > 1 AND {_ASKED_A_NODE} < {seen} THEN {_ASKED_A_NODE} ELSE {seen} END"
    )
    memory = f"coalesce(j.advised_mem_bytes, {floor})"
    busy = "j.cpu_s / nullif(j.elapsed_s, 0e0) / coalesce(nullif(j.node_count, 0), 1) - 0.1e0"
    reached = f"{dialect.greatest}(coalesce(j.elapsed_s, 0e0), coalesce(j.request_time_s, 0e0))"
    ran_its_course = f"(j.state = 'COMPLETED' OR {_OUT_OF_MEMORY})"
    return {
        "need_memory": memory,
        "need_cpus": f"coalesce(j.advised_cpus, {busy})",
        "need_time": "CASE j.state WHEN 'COMPLETED' THEN 1.5e0 * j.elapsed_s"
        f" WHEN 'TIMEOUT' THEN nullif(2 * {reached}, 0e0) END",
        # 1: this run can tell. 2: it was killed at a size that is unknown, so no other run can tell either.
        "tells_memory": f"CASE WHEN {_OUT_OF_MEMORY} AND {memory} IS NULL THEN 2"
        f" WHEN {ran_its_course} AND j.advised_mem_bytes IS NOT NULL THEN 1 ELSE 0 END",
        "tells_cpus": "CASE WHEN j.state IN ('COMPLETED', 'TIMEOUT') AND j.advised_cpus IS NOT NULL THEN 1 ELSE 0 END",
        "killed": f"CASE WHEN j.state = 'TIMEOUT' OR {_OUT_OF_MEMORY} THEN 1 ELSE 0 END",
        "scheduled": "CASE WHEN j.scheduled THEN 1 ELSE 0 END",
        "named_by": "CASE WHEN j.name IS NOT NULL THEN j.uid END",
    }


def suggested() -> dict[str, str]:
    """Two users' jobs of one name need have nothing else in common, so a group of several users gets no suggestion."""
    one_user = "min(s.named_by) = max(s.named_by)"
    return {
        "suggested_mem_bytes": f"CASE WHEN {one_user} AND max(s.tells_memory) = 1 THEN max(s.need_memory) END",
        "suggested_cpus": f"CASE WHEN {one_user} AND max(s.tells_cpus) = 1 THEN max(s.need_cpus) END",
        "suggested_time_s": f"CASE WHEN {one_user} THEN max(s.need_time) END",
        "suggested_for": f"CASE WHEN {one_user} THEN CASE max(s.scheduled) WHEN 1 THEN 'sbatch' ELSE 'run' END END",
        "killed_jobs": "sum(s.killed)",
    }
