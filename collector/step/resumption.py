"""Takes up a step that its collector has left, on purpose or by dying."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from jobacct.collector.config.load import from_written
from jobacct.collector.core.ending import standing, start_of
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Exit, StepRecord
from jobacct.collector.history.database import Selection
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.store import Store
from jobacct.collector.host import procfs
from jobacct.collector.host.folders import numbered
from jobacct.collector.step.lock_file import LockFile, lock_paths
from jobacct.collector.step.orphan import Orphan, hand_over
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.running import RunningStep
from jobacct.collector.step.step_cgroups import folder_of
from jobacct.collector.step.tasks import FoundTask

_PATIENCE_S = 3  # other commands hold an orphan's lock file for a moment, to see if it has ended


def _paths() -> Iterator[tuple[str, str, str]]:
    """Those with an instance are the service's, or a rank's under srun."""
    for path in lock_paths(os.geteuid()):
        job, _, step = os.path.basename(path).partition(".")
        if "." not in step:
            yield job, step, path


def left_steps() -> list[tuple[str, str]]:
    found = []
    for job, step, path in _paths():
        if lock := LockFile.of_orphan(path):
            with contextlib.closing(Orphan(lock)) as orphan:
                found += [(job, step)] * orphan.can_go_on()
    return found


def await_orphan(path: str) -> LockFile | None:
    """Locked by us, or None once the file has gone. Raises TimeoutError if another collector keeps it."""
    deadline = time.monotonic() + _PATIENCE_S
    while not (lock := LockFile.of_orphan(path)) and os.path.lexists(path):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)
    return lock


def take_orphan(job: str, step: str) -> Orphan | None:
    """None if no such step is left. One that cannot go on is finished."""
    try:
        lock = next(filter(None, (await_orphan(path) for *ids, path in _paths() if ids == [job, step])), None)
    except TimeoutError:
        cause = f"step {job}.{step} is already running under another collector"
        raise UnavailableError(cause, "detach that one first") from None
    if not lock:
        return None
    if (orphan := Orphan(lock)).can_go_on():
        return orphan
    with contextlib.closing(orphan):
        if not orphan.is_running():
            orphan.finish(kill_leftovers=True)
            hand_over([orphan])
    return None


def orphan_in(cgroup: str, job: str, step: str | None) -> Orphan | None:
    """The step of this job that a launcher has left in a cgroup that it only read."""
    for *ids, path in _paths():
        if ids[0] == job and step in (None, ids[1]) and (lock := LockFile.of_orphan(path)):
            orphan = Orphan(lock)
            if orphan.can_go_on() and orphan.facts.get("borrowed") == folder_of(cgroup):
                return orphan
            orphan.close()
    return None


def resume(orphan: Orphan, observers: Sequence[Observer], adapt: Callable[[Plan], Plan] | None = None) -> RunningStep:
    """With its settings, clock, tasks and figures. The orphan is used up. `adapt` adds what its file does not hold."""
    facts = orphan.facts
    with contextlib.closing(orphan):
        earlier, tasks = orphan.checkpoint(), []
        command = facts.get("command", earlier.command)
        plan = Plan(from_written(facts["settings"]), facts["job"], facts["step"], facts["uid"], command)
        plan = plan._replace(node=facts["node"], identity=facts["identity"], borrowed=facts.get("borrowed"))
        plan = adapt(plan) if adapt else plan
        if "suspended_since" in facts and not facts.get("id"):  # there may be no history to tell
            earlier.state = "SUSPENDED" if facts["suspended_since"] else "RUNNING"
        strays = defaultdict[int, list[int]](list)
        for task, pid, start_ticks in facts.get("members", ()):
            strays[task] += [pid] * (start_ticks is not None and pid != task and procfs.is_running(pid, start_ticks))
        known = {usage.pid: usage for usage in earlier.tasks}
        for (rank, node_id, pid, exit, _), folder in orphan.places():
            assert pid
            ended = None if procfs.is_running(pid, facts[f"task {pid}"]) else exit or Exit()
            if exit and pid in known and not folder:  # nothing more can be learned of it
                known[pid].exit = exit
            else:
                tasks.append(FoundTask(rank, node_id, pid, folder, ended, facts.get(f"mark {pid}"), strays=strays[pid]))
        step = RunningStep(plan._replace(observers=observers, earlier=earlier, lock=orphan.lock.moved()))
    try:
        step.begin(tasks, facts["start"])
        if facts.get("verdict"):
            step.uphold(facts["verdict"], facts["reason"])
        if plan.borrowed and plan.settings.mem:
            step.change_limits({"mem": f"{plan.settings.mem_asked}B", "vsize_factor": plan.settings.vsize_factor})
    except BaseException:
        step.detach()
        raise
    return step


def stored_record(job: str, step: str) -> StepRecord | None:
    """The latest that this user's collectors have kept on this node."""
    me, selection = os.geteuid(), Selection(frozenset([job]))
    owners = [me] if me else numbered(os.path.dirname(place_to_write(0).folder), "")
    records = (record for uid in owners for record in Store(place_to_write(uid)).records(selection))
    ours = (record for record in records if record.step == step and not record.unverified)
    return max(ours, key=lambda record: (start_of(record), standing(record)), default=None)
