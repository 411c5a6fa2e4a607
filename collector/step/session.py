"""Opens and closes all that a step holds, in an order that survives a failure, or a kill, at any point."""

import contextlib
import os
from collections.abc import Callable

from jobacct.cgroup.group import CgroupError
from jobacct.collector.core.errors import InputError, UnavailableError, describe_fault
from jobacct.collector.core.record import StepRecord
from jobacct.collector.host import procfs
from jobacct.collector.step import lock_file as claim
from jobacct.collector.step.control_server import ControlServer
from jobacct.collector.step.enforcer import Enforcer
from jobacct.collector.step.measurement import Step
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.step_cgroups import StepCgroups

_HISTORY_PATIENCE_S = 0.05  # its folder may be a home on NFS, and the thread that writes there enforces the limits


class Session:
    def __init__(
        self, plan: Plan, borrowed: str | None, cost_s: Callable[[], float], serve: Callable[[str, int], StepRecord]
    ) -> None:
        self._plan = plan
        self._claim: claim.LockFile | None = None
        self.server: ControlServer | None = None
        self._notes: list[str] = []
        self._number: int | None = None  # from the job's counter, until the step begins
        with contextlib.ExitStack() as undo:
            step_id = self._take_claim(taking_over=borrowed is not None)
            undo.callback(self._release_claim)
            cgroups = self._house(step_id, borrowed)
            undo.callback(cgroups.close)
            undo.callback(cgroups.remove)
            try:
                self.step = Step(plan, step_id, cgroups, cost_s)
            except UnavailableError as error:
                if self._no_cgroup is None:
                    raise
                raise UnavailableError(f"{error} ({self._no_cgroup})") from error
            undo.callback(self.step.close)
            self.enforcer = Enforcer(self.step)
            if plan.published and plan.settings.history:
                from jobacct.collector.history.writer import HistoryWriter

                retention = plan.settings.history_max_age_days, plan.settings.history_max_bytes
                self.step.observers.add(HistoryWriter(*retention, patience_s=_HISTORY_PATIENCE_S))
            if self._claim:
                self.server = ControlServer(self._claim.socket_path, plan.uid, serve)
            for note in self._notes:
                self.step.note(note)
            undo.pop_all()

    def _take_claim(self, taking_over: bool) -> str:
        """A reader of somebody else's cgroup takes over from an earlier one that died."""
        plan = self._plan
        step_id = plan.step or "0"
        try:
            while plan.published and not self._claim:
                if not plan.step:
                    self._number = claim.next_step_number(plan.job)
                    step_id = str(self._number)
                name = ".".join(filter(None, (plan.job, step_id, plan.instance)))
                try:
                    self._claim = claim.LockFile.take(name)
                except FileExistsError:
                    if taking_over and (orphan := claim.LockFile.of_orphan(os.path.join(claim.live_dir(), name))):
                        if "borrowed" in orphan.facts():
                            self._claim = orphan
                            break
                        orphan.close()
                    if plan.step:
                        message = f"step {plan.job}.{step_id} is already running on this node; choose another --step"
                        raise InputError(message) from None
        except (OSError, UnavailableError) as error:
            self._notes.append(f"stat and cancel cannot reach this step: {describe_fault(error)}")
        host = {"boot": procfs.boot_id(), "pid_ns": os.stat("/proc/self/ns/pid").st_ino}
        self.write_down(version=claim.VERSION, job=plan.job, step=step_id, uid=plan.uid, **host)
        return step_id

    def write_down(self, **facts: object) -> None:
        if self._claim:
            self._claim.add(**facts)

    def _release_claim(self) -> None:
        if self._claim:
            self._claim.release()
        if self._number is not None:
            claim.return_step_number(self._plan.job, self._number)

    def _house(self, step_id: str, borrowed: str | None) -> StepCgroups:
        plan = self._plan
        self._no_cgroup: str | None = None
        if borrowed is not None:
            cgroups = StepCgroups.borrow(borrowed)
            assert cgroups.cgroup
            self.write_down(borrowed=cgroups.cgroup.path, id=cgroups.cgroup.id)
            return cgroups
        if not plan.contained:
            return StepCgroups(steerable=False)
        try:
            name = "-".join(filter(None, (step_id, plan.instance)))
            cgroups = StepCgroups.make(plan.job, name, lambda path: self.write_down(path=path))
        except CgroupError as error:
            self._no_cgroup = str(error)
            self._notes.append(f"the step has no cgroup: {error}")
            return StepCgroups(steerable=True)
        self.write_down(id=cgroups.own and cgroups.own.id)
        return cgroups

    def begin(self) -> None:
        step = self.step
        if not step.begun:
            self._number = None
            step.begin(before_telling=lambda: self.write_down(node=step.node, start=step.start_unix_s))

    def set_listening(self, wanted: bool) -> None:
        """Only while somebody will answer, or `stat` would wait for this step."""
        try:
            if self.server:
                self.server.listen() if wanted and self.step.begun else self.server.close()
        except OSError as error:
            self.step.note(f"stat and cancel cannot reach this step: {error}")

    def task_placed(self, pid: int) -> None:
        found = procfs.status(pid)
        self.write_down(**{f"task {pid}": found and found.start_ticks})

    def close(self) -> StepRecord:
        """Kill what is left, take the final reading, tell the observers, and only then remove the evidence."""
        step = self.step
        try:
            if self.server:
                self.server.close()
            for stage in (step.stop, step.read_last, self.enforcer.memory.notice_kernel_kills):
                try:
                    stage()
                except Exception as error:
                    step.note(f"the last reading failed: {describe_fault(error)}", incomplete=True)
            return step.conclude()
        finally:
            step.close()
            if step.cgroups.remove():
                self._release_claim()
            self._close_files()

    def close_after_fork(self) -> None:
        """In a forked child: close our copies, which would keep the hooks attached and the claim locked."""
        if self.server:
            self.server.close()
        self.step.tracker.close(forked=True)
        self._close_files()

    def _close_files(self) -> None:
        self.step.cgroups.close()
        if self._claim:
            self._claim.close()
