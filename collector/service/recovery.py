"""Steps that the service did not see from end to end: taken up again after a restart, or known only by their traces."""

import contextlib
import time
from operator import attrgetter
from typing import NamedTuple

from jobacct.collector.core.ending import Exits, Unwatched, conclude, end_of, lasting_notes, standing, start_of
from jobacct.collector.core.figures import COUNTERS, Figures
from jobacct.collector.core.nesting import is_slurms
from jobacct.collector.core.record import Container, Exit, Limits, StepRecord
from jobacct.collector.history.database import Selection
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.store import Store
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.users import user_name
from jobacct.collector.service.messages import Facts, Message, identity_of
from jobacct.collector.service.slurm_cgroups import Site
from jobacct.collector.step.lock_file import LockFile, lock_paths
from jobacct.collector.step.orphan import Orphan

INSTANCE = "slurm"  # starts the last part of the names of the service's lock files

_REUSED = "an earlier run had this cgroup: its use is subtracted, but not that of any process that it left behind"


class PreviousRun(NamedTuple):
    """What an earlier service wrote down of a step that it left running, if anything."""

    facts: Facts | None = None
    announced: bool = False
    lock_path: str = ""


def previous_runs() -> dict[int, PreviousRun]:
    """By cgroup id. A step that was only prepared has left nothing but its lock file, which is removed."""
    found = {}
    for path in lock_paths(0):
        if path.rpartition(".")[2].startswith(INSTANCE) and (lock := LockFile.of_orphan(path)):
            with contextlib.closing(lock):
                if "start" not in (known := lock.facts()) and not lock.torn:
                    lock.release()
                elif known.get("boot") == procfs.boot_id() and {"id", "start"} <= known.keys():
                    facts = Facts(known["job"], known["uid"], known["start"])
                    found[known["id"]] = PreviousRun(facts, known.get("announced", False), path)
    return found


def close_previous_run(run: PreviousRun) -> None:
    """If its step ended before it could be taken up, the lock file remains, and the history says that it runs."""
    if lock := LockFile.of_orphan(run.lock_path):
        with contextlib.closing(Orphan(lock)) as orphan:
            if not orphan.is_running() or orphan.has_its_end():
                orphan.finish(kill_leftovers=False)


def stored_runs(facts: Facts, site: Site, cgroup_id: int) -> list[StepRecord]:
    """Oldest first: a requeued job may get the cgroup that it leaked. Ids start again at a reboot, hence the time."""
    since = min(time.time() - now_s(), facts.start_unix_s - 60)  # the boot, unless the clock has been set since
    jobs = frozenset([facts.job, site.job]) if facts.job.isdecimal() else None  # a SLUID does not tell the number
    stored = Store(place_to_write(facts.uid)).records(Selection(jobs, since, words=([f'"id":{cgroup_id},'],)))
    ours = [run for run in stored if run.container == Container(cgroup_id, site.path) and end_of(run) >= since]
    return sorted({run.start_unix_s: run for run in sorted(ours, key=standing)}.values(), key=start_of)


def stored_joules(extern: Facts, site: Site) -> dict[int | None, float]:
    """By cgroup id, the shares of the steps that this run of a job has had here."""
    selection = Selection(frozenset([extern.job]), since=extern.start_unix_s)
    return {
        run.container.id: run.energy.joules
        for run in sorted(Store(place_to_write(extern.uid)).records(selection), key=standing)
        if is_slurms(run) and run.energy.joules is not None and end_of(run) >= extern.start_unix_s
        if run.container and (run.container.path or "").startswith(f"{site.job_folder}/")
    }


def resumed_facts(facts: Facts, found: Facts | None, earlier: StepRecord | None) -> Facts:
    """The tasks that were `found` running, under the names that the step had before."""
    if found:
        facts = facts._replace(node_id=found.node_id, tasks=found.tasks, argv=found.argv)
    if not earlier:
        return facts
    ranks = {usage.pid: usage.task_id for usage in earlier.tasks}
    return facts._replace(
        job=earlier.job,
        start_unix_s=earlier.start_unix_s or facts.start_unix_s,
        node_id=earlier.tasks[0].node_id if earlier.tasks else facts.node_id,
        tasks=tuple(task._replace(rank=ranks.get(task.pid, task.rank)) for task in facts.tasks),
        argv=tuple(earlier.command),
        cpus=int(earlier.limits.cpus or 0) or None,
        mem_bytes=earlier.limits.mem_bytes,
        identity=identity_of(earlier),
    )


def bare_record(facts: Facts, site: Site, cgroup_id: int) -> StepRecord:
    """The checkpoint of a step that has none."""
    record = StepRecord(job=facts.job or site.job, step=site.step, node=site.node, **dict(facts.identity))
    record.command = facts.command(False)
    record.uid, record.user, record.start_unix_s = facts.uid, user_name(facts.uid), facts.start_unix_s
    record.container, record.limits = (
        Container(cgroup_id, site.path),
        Limits(mem_bytes=facts.mem_bytes, cpus=facts.cpus),
    )
    return record


def conclude_unseen(facts: Facts, site: Site, cgroup_id: int, why: Unwatched) -> StepRecord:
    """A step of which only the cgroup's coming and going was seen."""
    record = bare_record(facts, site, cgroup_id)
    record.elapsed_s = round(max(time.time() - facts.start_unix_s, 0), 6)
    return conclude(record, {}, Exits(), why)


def conclude_unlaunched(message: Message, counters: Figures, site: Site) -> StepRecord:
    """Nothing ran, so nothing was missed."""
    return conclude(bare_record(message.facts, site, message.cgroup_id), counters, message.exits())


def conclude_left(message: Message, counters: Figures, site: Site) -> StepRecord | None:
    """A step's end, from what the plugin left. None if the history has its exit already."""
    if not message.launched:
        return conclude_unlaunched(message, counters, site)
    facts = message.facts
    runs = stored_runs(facts, site, message.cgroup_id)
    earlier = [run for run in runs if run.end_unix_s is not None and run.end_unix_s < facts.start_unix_s]
    checkpoint = runs[-1] if len(runs) > len(earlier) else bare_record(facts, site, message.cgroup_id)
    if checkpoint.exit != Exit():
        return None
    checkpoint.command = checkpoint.command or facts.command(False)
    if earlier:  # a peak cannot be divided between the runs of one cgroup, so it is left out
        used = {key: sum(attrgetter(key)(run) or 0 for run in earlier) for key in COUNTERS & counters.keys()}
        counters = {key: (max(round(counters[key][0] - value, 6), 0), "sampled") for key, value in used.items()}
        checkpoint.quality.notes.insert(len(lasting_notes(checkpoint)), _REUSED)
    return conclude(checkpoint, counters, message.exits()._replace(exit=site.exit), Unwatched.AWAY)
