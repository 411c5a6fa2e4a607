"""Steps that the service did not see from end to end: taken up again after a restart, or known only by their traces."""

import contextlib
import os
import time
from operator import attrgetter
from typing import NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.record import Container, Cpu, Exit, Limits, StepRecord, Usage
from jobacct.collector.history.checkpoints import replace_checkpoint
from jobacct.collector.history.database import Selection
from jobacct.collector.history.journal import LIVE_STATES
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.store import Store
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.users import user_name
from jobacct.collector.service.messages import Facts, Message
from jobacct.collector.service.slurm_cgroups import Site
from jobacct.collector.step.account import Account, fill
from jobacct.collector.step.lock_file import LockFile, claim_names, live_dir
from jobacct.collector.step.measurement import Step, Task, state_of, worst_exit
from jobacct.collector.step.orphan import Orphan
from jobacct.collector.trackers.base import Figures
from jobacct.collector.trackers.table import Scope

INSTANCE = "slurm"  # starts the last part of the names of the service's claims

_COUNTS = ("io.read_bytes", "io.write_bytes", "io.block_read_bytes", "io.block_write_bytes", "processes.count")
_PEAKS = ("memory.peak_bytes", "memory.virtual_peak_bytes", "memory.swap_peak_bytes", "processes.peak")
_FROM_CGROUP = ("cpu.user_s", "cpu.system_s", "cpu.total_s", "memory.charged_peak_bytes", "memory.major_faults")
_CUMULATIVE = ("cpu.", "io.", "pressure.", "memory.major_faults", "memory.oom_kills")
_SLACK_S = 0.01  # a process is still charged for a moment after it has been reaped
_GAP = "the service was restarted: processes, peaks and energy from {:.1f} s to {:.1f} s may be missing"
_ENDED_UNSEEN = "the service was away when the step ended: the cgroup's counters and the exit are the plugin's copy"
_OVERRUN = "processes outlived the step: the cgroup's counters are from its end, but other figures may include them"
_REUSED = "an earlier run had this cgroup: its use is subtracted, but not that of any process that it left behind"
_NEVER_SEEN = "the step ended before the service saw it run; the SPANK plugin records steps this short"
_SUPERSEDED = (_NEVER_SEEN, "the collector was killed")  # the second starts the note of a recovered orphan


class PreviousRun(NamedTuple):
    """What an earlier service wrote down of a step that it left running, if anything."""

    facts: Facts | None = None
    announced: bool = False
    claim_path: str = ""


def legacies() -> dict[int, PreviousRun]:
    """By cgroup id."""
    found = {}
    for name in claim_names(live_dir()):
        path = os.path.join(live_dir(), name)
        if name.rpartition(".")[2].startswith(INSTANCE) and (claim := LockFile.of_orphan(path)):
            with contextlib.closing(claim):
                if (known := claim.facts()).get("boot") == procfs.boot_id() and {"id", "start"} <= known.keys():
                    facts = Facts(known["job"], known["uid"], known["start"])
                    found[known["id"]] = PreviousRun(facts, known.get("announced", False), claim.path)
    return found


def close_legacy(legacy: PreviousRun) -> None:
    """If its step ended before it could be taken up, the claim is still there, and the history says that it runs."""
    if claim := LockFile.of_orphan(legacy.claim_path):
        with contextlib.closing(Orphan(claim)) as orphan:
            if not orphan.is_running() or orphan.has_its_end():
                orphan.finish()


def stored_record(facts: Facts, site: Site, cgroup_id: int) -> StepRecord | None:
    """The latest that the history holds of this very cgroup."""
    return next(reversed(_stored_runs(facts, site, cgroup_id)), None)


def _stored_runs(facts: Facts, site: Site, cgroup_id: int) -> list[StepRecord]:
    """Oldest first: a requeued job may get the cgroup that it leaked. Ids start again at a reboot, hence the time."""
    since = min(time.time() - now_s(), facts.start_unix_s - 60)  # the boot, unless the clock has been set since
    jobs = frozenset([facts.job, site.job]) if facts.job.isdecimal() else None  # a SLUID does not tell the number
    stored = Store(place_to_write(facts.uid)).records(Selection(jobs, since=since)).values()
    runs = [StepRecord.from_dict(p) for p in stored if p.get("container") == {"id": cgroup_id, "path": site.path}]
    return sorted(runs, key=lambda run: run.start_unix_s or 0)


def _figures(source: StepRecord | Usage, keys: tuple[str, ...]) -> Figures:
    return {key: (value, "sampled") for key in keys if (value := attrgetter(key)(source)) is not None}


def _carry(account: Account, earlier: StepRecord | Usage) -> None:
    """After a first reading. That has counted the living afresh, so only what the dead had used is added."""
    for key, (value, _) in _figures(earlier, _COUNTS).items():
        account.baseline[key] = -max(value - account.figures.get(key, (0,))[0], 0)
    for key, (value, _) in _figures(earlier, _PEAKS).items():
        account.figures[key] = max(value, account.figures.get(key, (0,))[0]), "sampled"


def mark_gap(step: Step, note: str) -> None:
    step.note(note, incomplete=True)
    for account in (step.account, *step.tasks):
        account.gap = True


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
    )


def resume(step: Step, earlier: StepRecord | None) -> None:
    """Add what the last checkpoint knew to a step whose running tasks have been placed."""
    for note in _lasting_notes(earlier) if earlier else ():
        step.note(note)
    mark_gap(step, _GAP.format((earlier and earlier.elapsed_s) or 0, step.elapsed_s()))
    if earlier:
        _carry_over(step, earlier)


def _lasting_notes(record: StepRecord) -> list[str]:
    return [note for note in record.quality.notes if not note.startswith(_SUPERSEDED)]


def _carry_over(step: Step, earlier: StepRecord) -> None:
    step.read()
    _carry(step.account, earlier)
    running = {task.rank: task for task in step.tasks}
    for usage in earlier.tasks:
        if usage.task_id in running:
            _carry(running[usage.task_id], usage)
        else:
            task = add_ended_task(step, usage.task_id, usage.node_id, usage.pid)
            task.scope.exit, task.figures = usage.exit, _figures(usage, (*_COUNTS, *_PEAKS, *_FROM_CGROUP))
    step.mark_suspended(step.suspended, earlier.suspended_s or 0)
    step.earlier, step.oom = earlier, earlier.oom


def add_ended_task(step: Step, rank: int, node_id: int, pid: int | None) -> Task:
    task = Task(None, rank, node_id)
    task.scope.pid, task.retired = pid, True
    step.tasks.append(task)
    return task


def make_up_for_cgroup(step: Step, copied: Figures | None) -> None:
    """It has gone. Its last counters are the plugin's copy; failing that, the tracker knows what has ended."""
    step.tracker.finish()
    step.read()
    if copied is not None:
        step.account.figures |= copied
        return
    step.table.finish()  # or those that wait for their last CPU time would be left out
    totals = [(step.account, step.table.costliest(step.table.count))]
    for account, ended in totals + [(task, [task.scope.ended]) for task in step.tasks]:
        cpu_s = round(sum(total.cpu_s or 0 for total in ended), 6)
        if cpu_s > account.figures.get("cpu.total_s", (0,))[0]:
            account.figures["cpu.total_s"] = cpu_s, "sampled"
            account.figures.pop("cpu.user_s", None)
            account.figures.pop("cpu.system_s", None)


def _exceeds(cpu_s: float, copied: Figures) -> bool:
    return "cpu.total_s" in copied and cpu_s > copied["cpu.total_s"][0] + _SLACK_S


def leave_out_overrun(step: Step, copied: Figures) -> None:
    """After a reading of a cgroup that outlasted its step. The plugin's copy does not tell the tasks apart."""
    if _exceeds(step.account.figures.get("cpu.total_s", (0,))[0], copied):
        step.note(_OVERRUN, incomplete=True)
        step.account.figures |= copied
        step.account.retired = True
        for task in step.tasks:
            task.figures = {key: figure for key, figure in task.figures.items() if not key.startswith("cpu.")}
            task.retired = True


def _used_since(runs: list[StepRecord], copied: Figures) -> Figures:
    """A peak cannot be divided between the runs of one cgroup, so it is left out."""
    return {
        key: (max(round(value - sum(attrgetter(key)(run) or 0 for run in runs), 6), 0), "sampled")
        for key, (value, _) in copied.items()
        if key.startswith(_CUMULATIVE)
    }


def _bare(facts: Facts, site: Site, cgroup_id: int) -> StepRecord:
    record = StepRecord(job=facts.job, step=site.step, node=site.node, command=facts.command(False), state="LOST")
    record.uid, record.user, record.start_unix_s = facts.uid, user_name(facts.uid), facts.start_unix_s
    record.container, record.quality.complete = Container(cgroup_id, site.path), False
    record.limits = Limits(mem_bytes=facts.mem_bytes, cpus=facts.cpus)
    return record


def _keep(record: StepRecord, settings: Settings) -> StepRecord:
    if settings.history:
        replace_checkpoint(record, settings.history_max_age_days, settings.history_max_bytes)
    return record


def record_unseen(facts: Facts, site: Site, cgroup_id: int, settings: Settings) -> StepRecord:
    """A step of which only the cgroup's coming and going was seen."""
    record = _bare(facts, site, cgroup_id)
    record.elapsed_s = round(max(time.time() - facts.start_unix_s, 0), 6)
    record.quality.notes.append(_NEVER_SEEN)
    return _keep(record, settings)


def record_left(message: Message, figures: Figures, site: Site, settings: Settings) -> StepRecord | None:
    """A step's end, from what the plugin left. None if the history has its end already."""
    facts = message.facts
    runs = _stored_runs(facts, site, message.cgroup_id)
    earlier = [run for run in runs if run.end_unix_s is not None and run.end_unix_s < facts.start_unix_s]
    record = runs[-1] if len(runs) > len(earlier) else _bare(facts, site, message.cgroup_id)
    if record.state not in (*LIVE_STATES, "LOST"):
        return None
    if earlier:
        figures = _used_since(earlier, figures)
        record.quality.notes.append(_REUSED)
    if _exceeds(sum(usage.cpu.total_s or 0 for usage in record.tasks), figures):  # recovery read them after the end
        for usage in record.tasks:
            usage.cpu = Cpu()
    record.command = record.command or facts.command(False)
    fill(record, figures)
    quality = record.quality
    quality.complete = False
    quality.notes = [*_lasting_notes(record), _ENDED_UNSEEN]
    copy = Account(Scope(None))
    copy.figures = figures
    quality.sources = dict.fromkeys(quality.sources, "sampled")
    quality.sources |= copy.sources()
    known = {usage.task_id: usage for usage in record.tasks}
    record.tasks = [
        known.get(task.rank) or Usage(task.rank, facts.node_id, site.node, task.pid) for task in facts.tasks
    ]
    for usage, task in zip(record.tasks, facts.tasks, strict=True):
        usage.exit = task.exit or usage.exit
    record.exit = Exit(0) if site.step == "extern" else worst_exit(usage.exit for usage in record.tasks)
    record.state = "OUT_OF_MEMORY" if record.memory.oom_kills else state_of(record.exit)
    record.end_unix_s = max(message.sent_unix_s, start := record.start_unix_s or 0)
    record.elapsed_s = round(max(record.end_unix_s - start - (record.suspended_s or 0), 0), 6)
    record.energy.coverage = None
    return _keep(record, settings)
