"""A step that outlived its collector, read and steered through its cgroup alone."""

import contextlib
import os
import signal
import time

from jobacct.cgroup import placement
from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.record import Processes, StepRecord
from jobacct.collector.history.checkpoints import last_checkpoint, replace_checkpoint
from jobacct.collector.host import procfs
from jobacct.collector.step.account import cgroup_figures, fill
from jobacct.collector.step.lock_file import VERSION, LockFile

_GRACE_S = 10
_NOTE = "the collector was killed: the end, the exit status and all that the cgroup does not count stop where it did"


class Orphan:
    def __init__(self, claim: LockFile) -> None:
        self._claim = claim
        self._facts = facts = claim.facts()
        self._this_boot = facts.get("boot") == procfs.boot_id()
        self._cgroup: Cgroup | None = None
        self._container: OwnCgroup | None = None  # the same, if jobacct made it
        if self._this_boot and "borrowed" in facts:
            self._cgroup = Cgroup.reopen(facts["borrowed"], facts["id"])
        elif self._this_boot and facts.get("id"):
            self._cgroup = self._container = OwnCgroup.reopen(facts["path"], facts["id"])

    def close(self) -> None:
        if self._cgroup:
            self._cgroup.close()
        self._claim.close()

    def is_ours_to_finish(self) -> bool:
        return bool(self._facts.get("version", VERSION) == VERSION)

    def is_described(self) -> bool:
        """False for the claim of a collector that has only just made it, and is about to lock it."""
        return "job" in self._facts

    def _running_tasks(self) -> list[int]:
        tasks = {int(key[5:]): start for key, start in self._facts.items() if key.startswith("task ")}
        return [pid for pid, start in tasks.items() if self._this_boot and procfs.is_running(pid, start)]

    def is_running(self) -> bool:
        """As for any step, it is over when its tasks are, whatever they left behind."""
        if "borrowed" in self._facts or self._facts.get("pid_ns") != os.stat("/proc/self/ns/pid").st_ino:
            return bool(self._cgroup and self._cgroup.populated())  # we cannot tell its tasks from the rest
        return bool(self._running_tasks())

    def has_its_end(self) -> bool:
        """In the history, whatever still runs in its cgroup."""
        record = self._checkpoint()
        return bool(record and record.end_unix_s is not None)

    def _checkpoint(self) -> StepRecord | None:
        facts = self._facts
        if "start" not in facts:
            return None
        return last_checkpoint(facts["uid"], facts["node"], facts["job"], facts["step"], facts["start"])

    def _bring_up_to_date(self, record: StepRecord) -> None:
        quality = record.quality
        quality.complete = False
        quality.notes = [note for note in quality.notes if note != _NOTE] + [_NOTE]
        quality.sources = dict.fromkeys(quality.sources, "sampled")  # lower bounds now
        record.processes = Processes(record.processes.count, record.processes.peak, None, record.processes.left)
        if not self._cgroup:
            return
        figures = cgroup_figures(self._cgroup, with_pressure=True)
        fill(record, figures)
        quality.sources |= {key: source for key, (_, source) in figures.items() if key.endswith(("_s", "_peak_bytes"))}
        for usage in record.tasks:
            path = f"{self._cgroup.path}/task_{usage.task_id}"
            with contextlib.suppress(OSError), contextlib.closing(Cgroup(path)) as task:
                fill(usage, cgroup_figures(task, with_pressure=False))

    def record(self) -> StepRecord:
        """While it runs."""
        facts = self._facts
        record = self._checkpoint() or StepRecord(job=facts["job"], step=facts["step"], uid=facts["uid"])
        self._bring_up_to_date(record)
        record.state = "SUSPENDED" if self._cgroup and self._cgroup.frozen() else "RUNNING"
        if "start" in facts:
            record.elapsed_s = round(time.time() - facts["start"] - (record.suspended_s or 0), 6)
        return record

    def steer(self, request: str) -> None:
        container = self._container
        if container is None:
            raise UnavailableError(
                "the step's collector has died, and jobacct did not make its cgroup; signal it yourself"
            )
        if request != "cancel":
            container.freeze(request == "suspend")
            return
        container.signal(signal.SIGTERM)
        container.freeze(False)
        deadline = time.monotonic() + _GRACE_S
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.02)
        self.finish(cancelled=True)

    def finish(self, cancelled: bool = False) -> None:
        container, path = self._container, self._facts.get("path")
        if container and container.kill(patience_s=2):
            return
        record = self._checkpoint()
        if record and record.end_unix_s is None and _NOTE not in record.quality.notes:
            self._bring_up_to_date(record)
            record.state = "CANCELLED" if cancelled else "LOST"
            replace_checkpoint(record)
        if container and not container.remove():
            return
        if path and self._this_boot:
            if not self._facts.get("id"):  # killed between making it and writing down its id, so it is empty
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            placement.remove_parents(path)
        self._claim.release()
