"""A step that outlived its collector. Whoever holds its lock file reads, steers and ends it through its cgroup."""

import contextlib
import copy
import os
import signal
import time
from collections.abc import Collection, Iterator

from jobacct.cgroup import placement
from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.ending import Exits, TaskEnd, Unwatched, conclude, supersedes
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.identity import identify
from jobacct.collector.core.record import Container, Exit, State, StepRecord, Usage
from jobacct.collector.history.journal import Policy, policy_from, step_name
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.store import Store
from jobacct.collector.history.writer import store_final
from jobacct.collector.host import procfs
from jobacct.collector.host.users import user_name
from jobacct.collector.step.account import cgroup_figures
from jobacct.collector.step.lock_file import VERSION, LockFile

_GRACE_S = 10
_SENDING_S = 10
_AWAITED_S = 86400


class Orphan:
    def __init__(self, lock: LockFile) -> None:
        self.lock = lock
        self.facts = facts = lock.facts()
        self._this_boot = facts.get("boot") == procfs.boot_id()
        self.policy = policy_from(facts["policy"]) if facts.get("policy") else None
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
        self.lock.close()

    def is_ours_to_finish(self) -> bool:
        return bool(self.facts.get("version", VERSION) == VERSION)

    def is_awaited(self) -> bool:
        """Its launcher has left it on purpose, and will want it as it is."""
        return self._this_boot and time.time() < (self.facts.get("detached") or 0) + _AWAITED_S

    def can_go_on(self) -> bool:
        """Under a new collector."""
        facts = self.facts
        is_here = self._this_boot and facts.get("pid_ns") == procfs.pid_namespace() and not self.lock.torn
        is_whole = self._cgroup is not None or not facts.get("id")
        has_begun = "borrowed" in facts or any(key.startswith("place ") for key in facts)
        return is_here and is_whole and has_begun and {"settings", "start"} <= facts.keys() and not self._has_ended()

    def _has_ended(self) -> bool:
        return bool(self.facts.get("concluded")) or self.has_its_end()

    def is_running(self) -> bool:
        """As for any step, it is over when its tasks are, whatever they left behind."""
        if self.facts.get("served") and not self.facts.get("session"):  # nobody but its launcher can go on with it
            return False
        if "borrowed" in self.facts or self.lock.torn or self.facts.get("pid_ns") != procfs.pid_namespace():
            return bool(self._cgroup and self._cgroup.populated())  # we cannot tell its tasks from the rest
        tasks = {int(key[5:]): start for key, start in self.facts.items() if key.startswith("task ")}
        return self._this_boot and any(procfs.is_running(pid, start) for pid, start in tasks.items())

    def has_its_end(self) -> bool:
        """In the history, whatever still runs in its cgroup."""
        record = self._stored()
        return bool(record and record.end_unix_s is not None)

    def _bare(self) -> StepRecord:
        facts = self.facts
        record = StepRecord(job=facts["job"], step=facts["step"], node=facts.get("node", ""), uid=facts["uid"])
        record.user, record.start_unix_s = user_name(facts["uid"]), facts.get("start")
        record.container = Container(facts.get("id"), facts.get("borrowed") or facts.get("path"))
        record.command = facts.get("command", [])
        identify(record, facts.get("identity", ()))
        return record

    def places(self) -> Iterator[tuple[TaskEnd, str | None]]:
        """Each task, with the folder of its cgroup if it still has one."""
        for key, place in self.facts.items():
            if key.startswith("place ") and place:
                rank, node_id, pid, cgroup = place
                ended, counters = self.facts.get(f"exit {pid}"), _counters(cgroup)
                yield TaskEnd(rank, node_id, pid, ended and Exit(*ended[:2]), counters), cgroup[0] if counters else None

    def checkpoint(self, stored: StepRecord | None = None) -> StepRecord:
        """The history's, with what the collector wrote down afterwards."""
        record, facts = copy.deepcopy(stored or self._stored() or self._bare()), self.facts
        if facts.get("peak", 0) > (record.memory.peak_bytes or 0):
            record.memory.peak_bytes, record.quality.sources["memory.peak_bytes"] = facts["peak"], "sampled"
            record.memory.peak_at_s = record.memory.peak_processes = record.memory.peak_shared_bytes = None
        if "suspended_s" in facts:
            since = facts["suspended_since"] if not self._cgroup or self._cgroup.frozen() else None
            record.suspended_s = round(facts["suspended_s"] + (time.time() - since if since else 0), 6)
        last = (Usage.from_dict(ended[3]) for key, ended in facts.items() if key.startswith("exit ") and ended[3])
        if removed := {usage.pid: usage for usage in last}:
            record.tasks = [usage for usage in record.tasks if usage.pid not in removed] + list(removed.values())
        return record

    def _stored(self, surely: bool = False) -> StepRecord | None:
        """If it must be known `surely`, this raises UnavailableError while the history cannot say."""
        if "start" not in self.facts or self.facts.get("policy") is False:
            return None
        store = Store(place_to_write(self.facts["uid"]))
        version = store.find(step_name(self._bare()))
        for problem in store.problems:
            if surely and problem.passing and not version:
                raise UnavailableError(problem.text)
        return version.record if version else None

    def _conclude(self, checkpoint: StepRecord | None, exits: Exits) -> StepRecord:
        tasks = [task for task, _ in self.places()]
        if exits.end_unix_s is None and tasks and all(task.exit for task in tasks) and not self.is_running():
            exits = exits._replace(end_unix_s=round(max(self.facts[f"exit {task.pid}"][2] for task in tasks), 6))
        counters = cgroup_figures(self._cgroup, with_pressure=True) if self._cgroup else {}
        verdict: State | None = "OUT_OF_MEMORY" if self.facts.get("oom") else self.facts.get("verdict")
        if verdict:
            exits = exits._replace(verdict=verdict, reason=self.facts.get("reason"))
        unwatched = Unwatched.KILLED if self._this_boot else Unwatched.REBOOT
        checkpoint = self.checkpoint(checkpoint or self._bare())
        if (decided_s := round(self.facts.get("elapsed_s", 0), 6)) > (checkpoint.elapsed_s or 0):
            checkpoint.elapsed_s = decided_s  # it lasted at least until its verdict
        return conclude(checkpoint, counters, exits._replace(tasks=tasks), unwatched)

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
        own.signal(signal.SIGCONT)
        deadline = time.monotonic() + self.facts.get("settings", {}).get("grace", _GRACE_S)
        while own.populated() and time.monotonic() < deadline:
            time.sleep(0.02)
        cancelled = Exits(round(time.time(), 6), verdict="CANCELLED", reason=f"cancelled by uid {os.geteuid()}")
        self.finish(kill_leftovers=True, exits=cancelled)

    def finish(self, kill_leftovers: bool, exits: Exits | None = None) -> None:
        """The record is stored first. The lock file stays for as long as the cgroup does."""
        own, path = self._own, self.facts.get("path")
        if own and kill_leftovers:
            own.kill(patience_s=2)
        if not self.facts.get("concluded"):
            self._store(exits)
            self.lock.add(concluded=True)
        if own and (own.populated() or not own.remove()):
            return
        if path and self._this_boot:
            if not self.facts.get("id"):  # killed between making it and writing down its id, so it is empty
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            placement.remove_parents(path)
        self.lock.release()

    def _store(self, exits: Exits | None) -> None:
        stored = self._stored(surely=not exits)
        has_begun = "start" in self.facts and ("borrowed" in self.facts or self.lock.torn or any(self.places()))
        if not stored and not (self.policy and has_begun):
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


def hand_over(orphans: Collection[Orphan], patience_s: float = _SENDING_S) -> list[str]:
    """Send these finished steps to their spool folders and the hub, waiting this long in all. Returns warnings."""
    warnings, deadline = [text for orphan in orphans for text in orphan.warnings], time.monotonic() + patience_s
    for policy in {orphan.policy for orphan in orphans}:
        if policy and policy.sends:
            Sender(policy, warnings.append).send(max(deadline - time.monotonic(), 0))
    return warnings
