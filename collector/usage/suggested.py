"""What to request for the next job of a name: the most that any of its runs calls for (docs/usage-reference.md)."""

from jobacct.collector.usage.dialects import Dialect

_OUT_OF_MEMORY = "(j.state = 'OUT_OF_MEMORY' OR j.memory_oom_kills > 0)"
_NODES = "coalesce(nullif(j.node_count, 0), 1)"
_HAD_MEMORY = f"1e0 * coalesce(j.request_mem_bytes, j.limits_mem_bytes) / {_NODES}"
_HAD_CPUS = f"1e0 * coalesce(j.request_cpus, j.limits_cpus) / {_NODES}"


def needs(dialect: Dialect) -> dict[str, str]:
    """What the job `j` calls for. A run that has no advice of its own may have needed all that it had."""

    def most(*amounts: str) -> str:
        """Of those that are known."""
        return f"nullif({dialect.greatest}({', '.join(f'coalesce({amount}, 0e0)' for amount in amounts)}), 0e0)"

    # The peak is over all its nodes, so on several it says little of one.
    seen = f"1.5e0 * j.peak_bytes / CASE WHEN {_HAD_MEMORY} IS NULL THEN 1 ELSE {_NODES} END"
    memory = (
        f"coalesce(j.advised_mem_bytes, CASE WHEN {_OUT_OF_MEMORY} THEN 2 * {_HAD_MEMORY}"
        f" WHEN j.idle THEN NULL ELSE {most(_HAD_MEMORY, seen)} END)"
    )
    busy = f"j.cpu_s / {most('j.elapsed_s', '1e0')} / {_NODES} - 0.1e0"
    unseen = f"CASE WHEN NOT j.complete OR j.cpu_s IS NULL THEN {_HAD_CPUS} END"
    cpus = f"coalesce(j.advised_cpus, {most(busy, unseen, '1e0')})"
    # On fewer CPUs it is late by at most the time that they need for all of a node's work. They are at most 0.1 fewer
    # than the busiest node's mean, which bounds that time where `cpu_s` is of several nodes.
    later = f"{dialect.least}(coalesce(j.cpu_s, 0e0) / {cpus}, 1.1e0 * coalesce(j.elapsed_s, 0e0))"
    reached = most("j.elapsed_s", "j.request_time_s")
    ran_its_course = f"(j.state = 'COMPLETED' OR {_OUT_OF_MEMORY})"
    return {
        "need_memory": memory,
        "need_cpus": cpus,
        "need_time": f"CASE j.state WHEN 'TIMEOUT' THEN 2 * {reached} ELSE 1.5e0 * j.elapsed_s END"
        f" + CASE WHEN {cpus} >= {_HAD_CPUS} THEN 0e0 ELSE {later} END",
        # 1: this run can tell. 2: it was killed at a size that is unknown, so no other run can tell either.
        "tells_memory": f"CASE WHEN {_OUT_OF_MEMORY} AND {memory} IS NULL THEN 2"
        f" WHEN {ran_its_course} AND j.advised_mem_bytes IS NOT NULL THEN 1 ELSE 0 END",
        "tells_cpus": "CASE WHEN j.state IN ('COMPLETED', 'TIMEOUT') AND j.advised_cpus IS NOT NULL THEN 1 ELSE 0 END",
        "tells_time": "CASE WHEN j.state IN ('COMPLETED', 'TIMEOUT') THEN 1 ELSE 0 END",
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
        "suggested_time_s": f"CASE WHEN {one_user} AND max(s.tells_time) = 1 THEN max(s.need_time) END",
        "suggested_for": f"CASE WHEN {one_user} THEN CASE max(s.scheduled) WHEN 1 THEN 'sbatch' ELSE 'run' END END",
        "killed_jobs": "sum(s.killed)",
    }
