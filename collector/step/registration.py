"""What lets other processes find a running step: its id, its lock file and its control socket."""

import contextlib
import math
from collections.abc import Callable

from jobacct.collector.core.errors import InputError, UnavailableError, describe_fault
from jobacct.collector.history.journal import policy_of
from jobacct.collector.host import procfs
from jobacct.collector.step.control_server import Answer, ControlServer
from jobacct.collector.step.lock_file import VERSION, LockFile, next_step_number, return_step_number
from jobacct.collector.step.plan import Plan

UNREACHABLE = "stat and cancel cannot reach this step: {}"
_MOST_SERVED_LINES = 200  # or its user could fill the runtime folder. Tasks and peaks have bounds of their own


class AlreadyRunningError(InputError):
    pass


class Registration:
    """A step that cannot be registered runs all the same, and `problem` says why."""

    def __init__(self, plan: Plan, serve: Callable[[str, int], Answer]) -> None:
        self.step_id = plan.step or "0"
        self.problem: str | None = None
        self._plan = plan
        self._number: int | None = None  # from the job's counter, until the step begins
        self._lock, self._lines = plan.lock, 0
        self.write_down(detached=None)
        while plan.published and not self._lock and not self.problem:
            try:
                self._lock = self._take()
            except (OSError, UnavailableError) as error:
                self.problem = UNREACHABLE.format(describe_fault(error))
        self.server = ControlServer(self._lock.socket_path, plan.uid, serve) if self._lock else None

    def _take(self) -> LockFile | None:
        """None if the job's next number is in use. A reader of a borrowed cgroup takes over from one that died."""
        plan = self._plan
        if not plan.step:
            try:
                self._number = next_step_number(plan.job)
            except (OSError, UnavailableError):  # the runtime folder is full, so take the first that is not running
                self._number = 0 if self._number is None else self._number + 1
            self.step_id = str(self._number)
        facts = {"version": VERSION, "job": plan.job, "step": self.step_id, "uid": plan.uid}
        facts |= {"boot": procfs.boot_id(), "pid_ns": procfs.pid_namespace()}
        facts["policy"] = plan.settings.history and policy_of(plan.settings)
        try:
            name = ".".join(filter(None, (plan.job, self.step_id, plan.instance)))
            return LockFile.take(name, **facts)
        except FileExistsError as error:
            if plan.borrowed and (orphan := LockFile.of_orphan(error.filename)):
                if "borrowed" in orphan.facts():
                    orphan.add(**facts)
                    return orphan
                orphan.close()
            if plan.step:
                raise AlreadyRunningError(
                    f"step {plan.job}.{plan.step} is already running on this node",
                    "choose another --step or, if its launcher has died, call Gather.reattach",
                ) from None
        return None

    def write_down(self, **facts: object) -> None:
        if self._lock and self._lines < (_MOST_SERVED_LINES if self._plan.served else math.inf):
            self._lines += -1 if any(key.startswith("place ") for key in facts) else "peak" not in facts
            is_last = self._plan.served and self._lines == _MOST_SERVED_LINES
            self._lock.add(**facts | ({"session": None} if is_last else {}))  # what follows could not be taken up

    def begin(self, node: str, start_unix_s: float | None) -> None:
        self._number, self._lines = None, 0
        self.write_down(node=node, start=start_unix_s)

    def release(self) -> None:
        """Nothing is left for recovery to do."""
        if self._lock:
            self._lock.release()
        if self._number is not None:
            return_step_number(self._plan.job, self._number)

    def close(self) -> None:
        for part in (self.server, self._lock):
            if part:
                with contextlib.suppress(OSError):
                    part.close()
