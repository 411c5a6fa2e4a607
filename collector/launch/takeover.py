"""Goes on with a served step in this process, when the service has gone. The two records of it are one step's."""

import os
import time

from jobacct.collector.core.ending import end_of, state_of
from jobacct.collector.core.record import Exit, State, StepRecord
from jobacct.collector.history.journal import step_name
from jobacct.collector.history.places import kept_by_root
from jobacct.collector.history.store import Store
from jobacct.collector.launch.request import RunRequest
from jobacct.collector.launch.served import ServedStep
from jobacct.collector.step.running import RunningStep
from jobacct.collector.step.tasks import FoundTask


def take_over(served: ServedStep, request: RunRequest) -> RunningStep:
    """Under the served step's lock."""
    served.close()
    plan = request.plan._replace(step=served.id, node=served.node, contained=False)
    bare = StepRecord(job=plan.job, step=served.id, node=served.node or "", start_unix_s=served.start_unix_s)
    earlier, exits = _checkpoint(bare), {pid: Exit.from_wait_status(status) for pid, status in served.statuses.items()}
    if earlier.state == "SUSPENDED":
        earlier.suspended_s = (earlier.suspended_s or 0) + max(time.time() - end_of(earlier), 0)
    step = RunningStep(plan._replace(earlier=earlier))
    tasks = served.ranks.items()
    found = [
        FoundTask(rank, request.node_id, pid, None, exits.get(pid), served.marks[rank], True) for pid, rank in tasks
    ]
    step.begin(found, served.start_unix_s)
    step.set_interval(plan.settings.freq.task)
    if served.is_frozen:
        step.steer("resume", os.geteuid())
    if earlier.reason:
        step.uphold(_verdict(earlier, list(exits.values()), plan.settings.kill_on_bad_exit), earlier.reason)
    return step


def _verdict(checkpoint: StepRecord, exits: list[Exit], kill_on_bad_exit: bool) -> State:
    """Of a step that the service was ending. Its checkpoint is from that moment, or later."""
    limits = checkpoint.limits
    uses = (checkpoint.elapsed_s, limits.time_s), (checkpoint.cpu.total_s, limits.cpu_time_s)
    if any(limit and (used or 0) >= limit for used, limit in uses):
        return "TIMEOUT"
    failures = [state_of(exit) for exit in exits if kill_on_bad_exit and exit.failed]
    return failures[0] if failures else "CANCELLED"


def _checkpoint(bare: StepRecord) -> StepRecord:
    version = Store(kept_by_root(os.geteuid())).find(step_name(bare))
    return version.record if version else bare
