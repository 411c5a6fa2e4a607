"""A record's counters held against its clock."""

from jobacct.collector.core.ending import is_provisional
from jobacct.collector.core.record import StepRecord
from jobacct.collector.reports.curves import INSTANT_S

# Below this, start-up dominates and ratios say nothing about the program.
SHORTEST_S = 1.0
THROTTLED_SHARE = 0.1
WAITING_SHARE = 0.25
STALLED_SHARE = 0.05
# A CPU limit grants its quota in advance for each period of 0.1 s, so a run gets up to two quotas more than its length
# pays for. Launching a task also costs CPU time before the step's clock starts.
_UNCLOCKED_S = 0.2


def end_is_unseen(record: StepRecord) -> bool:
    """Its counters may then have run on after its clock stopped, so they cannot be held against it."""
    return record.state == "LOST" or is_provisional(record)


def _timed_s(record: StepRecord) -> float:
    return 0 if end_is_unseen(record) else record.elapsed_s or 0


def cores_used(record: StepRecord) -> float | None:
    used, elapsed = record.cpu.total_s, _timed_s(record)
    return used / elapsed if used is not None and elapsed >= INSTANT_S else None


def cpu_efficiency(record: StepRecord, cpus: float | None) -> float | None:
    """Over 1 only if no limit held it to `cpus`, and it did use more.

    More than an enforced limit allows was used before the step began, or under an earlier limit, so it gives none.
    """
    if (used := cores_used(record)) is None or not cpus:
        return None
    elapsed, limit = _timed_s(record), record.limits.cpus
    least = used * elapsed / (elapsed + _UNCLOCKED_S)
    if least <= cpus:
        return min(used / cpus, 1.0)
    return None if limit and least > limit else used / cpus


def share_of_run(seconds: float | None, record: StepRecord) -> float:
    elapsed = _timed_s(record)
    return (seconds or 0) / elapsed if elapsed >= SHORTEST_S else 0


def cpus_text(cpus: float) -> str:
    return f"{cpus:g} CPU{'' if cpus == 1 else 's'}"
