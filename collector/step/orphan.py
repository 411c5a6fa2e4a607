"""A step that outlived its collector. Whoever holds its lock file reads, steers and ends it through its cgroup."""

import contextlib
import os
import signal
import time
from collections.abc import Collection

from jobacct.cgroup import placement
from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.ending import Exits, TaskEnd, Unwatched, conclude, supersedes
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Container, State, StepRecord
from jobacct.collector.history.journal import Policy, step_name
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.sender import PATIENCE_S, Sender
from jobacct.collector.history.store import Store
from jobacct.collector.history.writer import store_final
from jobacct.collector.host import procfs
from jobacct.collector.host.users import user_name
from jobacct.collector.step.account import cgroup_figures
from jobacct.collector.step.lock_file import VERSION, LockFile

_GRACE_S = 10


class Orphan:
    def __init__(self, lock: LockFile) -> None:
        self._lock = lock
        self._facts = facts = lock.facts()
        self._this_boot = facts.get("boot") == procfs.boot_id()
        self.policy = Policy(*facts["policy"]) if facts.get("policy") else None
        self.warnings: list[str] = []
        self._cgroup: Cgroup | None = None
        self._own: OwnCgroup | None = None  # the same, if jobacct made it
        if self._this_boot and "borrowed" in facts:
            self._cgroup = Cgroup.reopen(facts["borrowed"], facts["id"])
        elif self._this_boot and facts.get("id"):
            self._cgroup = self._own = OwnCgroup.reopen(facts["path"], facts["id"])

    def close(self) -> None:
        if self._cgroup:
            self._cgroup.close()
        self._lock.close()

    def is_ours_to_finish(self) -> bool:
        return bool(self._facts.get("version", VERSION) == VERSION)

    def is_running(self) -> bool:
        """As for any step, it is over when its tasks are, whatever they left behind."""
        if "borrowed" in self._facts or self._lock.torn or self._facts.get("pid_ns") != procfs.pid_namespace():
            return bool(self._cgroup and self._cgroup.populated())  # we cannot tell its tasks from the rest
        tasks = {int(key[5:]): start for key, start in self._facts.items() if key.startswith("task ")}
        return self._this_boot and any(procfs.is_running(pid, start) for pid, start in tasks.items())

    def has_its_end(self) -> bool:
        """In the history, whatever still runs in its cgroup."""
        record = self._stored()
        return bool(record and record.end_unix_s is not None)

    def _bare(self) -> StepRecord:
        facts = self._facts
        record = StepRecord(job=facts["job"], step=facts["step"], node=facts.get("node", ""), uid=facts["uid"])
        record.user, record.start_unix_s = user_name(facts["uid"]), facts.get("start")
        record.container = Container(facts.get("id"), facts.get("borrowed") or facts.get("path"))
        return record

    def _stored(self, surely: bool = False) -> StepRecord | None:
        """If it must be known `surely`, this raises UnavailableError while the history cannot say."""
        if "start" not in self._facts or self._facts.get("policy") is False:
            return None
        store = Store(place_to_write(self._facts["uid"]))
        version = store.find(step_name(self._bare()))
        for problem in store.problems:
            if surely and problem.passing and not version:
                raise UnavailableError(problem.text)
        return version.record if version else None

    def _conclude(self, checkpoint: StepRecord | None, exits: Exits) -> StepRecord:
        places = (place for key, place in self._facts.items() if key.startswith("place "))
        tasks = [TaskEnd(rank, node_id, pid, None, _counters(cgroup)) for rank, node_id, pid, cgroup in places]
        counters = cgroup_figures(self._cgroup, with_pressure=True) if self._cgroup else {}
        verdict: State | None = "OUT_OF_MEMORY" if self._facts.get("oom") else self._facts.get("verdict")
        if verdict:
            exits = exits._replace(verdict=verdict, reason=self._facts.get("reason"))
        unwatched = Unwatched.KILLED if self._this_boot else Unwatched.REBOOT
        return conclude(checkpoint or self._bare(), counters, exits._replace(tasks=tasks), unwatched)

    def record(self) -> StepRecord:
        """While it runs."""
        record = self._conclude(self._stored(), Exits())
        record.state = "SUSPENDED" if self._cgroup and self._cgroup.frozen() else "RUNNING"
        if record.start_unix_s:
            record.elapsed_s = round(time.time() - record.start_unix_s - (record.suspended_s or 0), 6)
        return record

    def pids(self) -> list[int]:
        return self._cgroup.pids() if self._cgroup else []

    def steer(self, request: str) -> None:
        if (own := self._own) is None:
            raise UnavailableError(
                "the step's collector has died, and jobacct did not make its cgroup", "signal it yourself"
            )
        if request != "cancel":
            own.freeze(request == "suspend")
            return
        own.signal(signal.SIGTERM)
        own.freeze(False)
        deadline = time.monotonic() + _GRACE_S
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.02)
        cancelled = Exits(round(time.time(), 6), verdict="CANCELLED", reason=f"cancelled by uid {os.geteuid()}")
        self.finish(kill_leftovers=True, exits=cancelled)

    def finish(self, kill_leftovers: bool, exits: Exits | None = None) -> None:
        """The record is stored first. The lock file stays for as long as the cgroup does."""
        own, path = self._own, self._facts.get("path")
        if own and kill_leftovers:
            own.kill(patience_s=2)
        if not self._facts.get("concluded"):
            self._store(exits)
            self._lock.add(concluded=True)
        if own and (own.populated() or not own.remove()):
            return
        if path and self._this_boot:
            if not self._facts.get("id"):  # killed between making it and writing down its id, so it is empty
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            placement.remove_parents(path)
        self._lock.release()

    def _store(self, exits: Exits | None) -> None:
        stored = self._stored(surely=not exits)
        if not stored and not (self.policy and "start" in self._facts):
            return
        if not stored or stored.end_unix_s is None:
            record = self._conclude(stored, exits or Exits())
            if not stored or supersedes(record, stored):
                self.warnings += store_final(record, self.policy or Policy())


def _counters(place: tuple[str, int] | None) -> Figures:
    if not (cgroup := place and Cgroup.reopen(*place)):
        return {}
    with contextlib.closing(cgroup):
        return cgroup_figures(cgroup, with_pressure=False)


def hand_over(orphans: Collection[Orphan], patience_s: float = PATIENCE_S) -> list[str]:
    """Send these finished steps to their spool folders, waiting this long in all. Returns warnings."""
    warnings, deadline = [text for orphan in orphans for text in orphan.warnings], time.monotonic() + patience_s
    for policy in {orphan.policy for orphan in orphans}:
        if policy and policy.spool:
            Sender(policy, warnings.append).send(max(deadline - time.monotonic(), 0))
    return warnings
