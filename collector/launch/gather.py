"""`Gather`: accounting for a launcher that starts its own tasks (docs/api.md)."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Self

from jobacct.collector.config import Settings, load_settings
from jobacct.collector.config.settings import METRICS, OPTIONS
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.record import Exit, Oom, StepRecord, Usage
from jobacct.collector.core.units import check_id, parse_frequency
from jobacct.collector.host.users import find_user
from jobacct.collector.step.plan import Plan, new_job_id, words_of
from jobacct.collector.step.recovery import recover_orphans
from jobacct.collector.step.running import RunningStep, StepEndedError
from jobacct.collector.step.tasks import check_pid


def settings_from(options: Mapping[str, object]) -> Settings:
    for key in options.keys() - OPTIONS.keys() - {"config"}:
        raise InputError(f"{key!r} is not a setting; 'jobacct config' lists them")
    for key in options.keys() & {*METRICS, "slice", "sacct_period", "admin_comment", "store_argv"}:
        raise InputError(f"{key!r} is a setting of the node service alone; drop it")
    return load_settings(options)


class Gather:
    """One step on one node. Every method may be called from any thread.

    The container is made when it is first needed. `options` are settings, as in `mem="4G"`. With `enabled=False`,
    every method does nothing and returns nothing.
    """

    def __init__(
        self,
        job: str | int | None = None,
        step: str | int | None = None,
        *,
        enabled: bool = True,
        user: str | int | None = None,
        command: Sequence[str] = (),
        **options: object,
    ) -> None:
        self._plan: Plan | None = None
        self._step: RunningStep | None = None
        self._opening, self._pid = threading.RLock(), os.getpid()
        self._interval_s, self._paused, self._closed = 0.0, False, False
        if enabled:
            job_id = new_job_id() if job is None else check_id(job, "job")
            step_id = check_id(step, "step") if step is not None else "0" if job is None else None
            uid = os.geteuid() if user is None else find_user(user).uid
            self._plan = Plan(settings_from(options), job_id, step_id, uid, words_of(command))
            recover_orphans(kill_leftovers=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _opened(self) -> RunningStep | None:
        """The step, if its container has been made."""
        if os.getpid() != self._pid and self._plan:
            raise JobacctError("this Gather belongs to the parent process", "make a new one after fork")
        return self._step

    def _open(self, plan: Plan) -> RunningStep:
        self._opened()
        with self._opening:
            if not self._step:
                if self._closed:
                    raise StepEndedError
                self._step = RunningStep(plan)
                self._reschedule()
            elif plan.borrowed is not None:
                raise JobacctError("the step already has a container", "call set_container before anything else")
            return self._step

    # The container

    @property
    def container_id(self) -> int | None:
        """The id of the step's cgroup, or None if it has none."""
        return self._open(self._plan).container.id if self._plan else None

    def set_container(self, cgroup: str | os.PathLike[str]) -> None:
        """Account for an existing cgroup, which is then only read. Call it before anything that makes a container."""
        if self._plan:
            self._open(self._plan._replace(borrowed=os.fsdecode(cgroup))).begin()

    def set_mem_limit(
        self,
        mem: str | int | None,
        vsize_factor: float | None = None,
        callback: Callable[[Oom], object] | None = None,
    ) -> None:
        """Limit the step's memory (a bare number is MiB; None lifts it), and its virtual size to a percentage of that.

        `callback` hears of each breach, usually on the poll thread. In a container from `set_container` nothing is
        killed: the callback is called once, and the launcher decides.
        """
        if self._plan:
            parsed = load_settings({"mem": mem or 0, "vsize_factor": vsize_factor or 0})
            self._open(self._plan).set_memory_limit(parsed.mem, parsed.vsize_factor, callback)

    # Polling

    def start_poll(self, interval: float | str | None = None) -> None:
        """Sample every `interval` seconds (default: the `freq` setting). With 0, only on request and at the end."""
        if self._plan:
            self._interval_s = (self._plan.settings.freq if interval is None else parse_frequency(interval)).task
            if self._closed:
                raise StepEndedError
            if step := self._opened():
                step.start_polling()
            self._reschedule()

    def change_poll(self, interval: float | str) -> None:
        self.start_poll(interval)

    def suspend_poll(self) -> None:
        """Pause the periodic samples. Events are still followed, limits enforced and requests answered."""
        self._pause(True)

    def resume_poll(self) -> None:
        self._pause(False)

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._reschedule()

    def _reschedule(self) -> None:
        if step := self._opened():
            step.set_interval(0 if self._paused else self._interval_s)

    def end_poll(self) -> None:
        """Stop the poll thread, and with it the limits that the kernel does not enforce. Tasks can still be read."""
        if step := self._opened():
            step.stop_polling()

    # Tasks

    def add_task(self, pid: int, task_id: int = 0, node_id: int = 0) -> None:
        """Move a process into a cgroup of its own within the step. Hold it before exec until this returns."""
        self._add(pid, task_id, node_id, with_offspring=False)

    def adopt(self, pid: int, task_id: int = 0, node_id: int = 0) -> None:
        """Add a running process and all its descendants as one task, as Slurm's extern step does."""
        self._add(pid, task_id, node_id, with_offspring=True)

    def _add(self, pid: int, task_id: int, node_id: int, with_offspring: bool) -> None:
        if not self._plan:
            return
        check_pid(pid)
        if not all(type(number) is int and 0 <= number < 0xFFFFFFFE for number in (task_id, node_id)):
            raise InputError(f"task_id and node_id must be whole numbers from 0, not {task_id!r} and {node_id!r}")
        self._open(self._plan).add_task(pid, task_id, node_id, with_offspring)

    def stat_task(self, pid: int) -> Usage | None:
        """A fresh reading of the task, or None if it is not one."""
        return next(iter(step.usages(pid or 0)), None) if (step := self._opened()) else None

    def stat_all_tasks(self) -> list[Usage]:
        """One fresh reading of every task that has not been removed, by rank."""
        return step.usages() if (step := self._opened()) else []

    def remove_task(self, pid: int, wait_status: int | None = None) -> Usage | None:
        """The task's last reading, or None if it is not one. Pass `wait_status`, since polling cannot see it.

        The task stays in the step's record, and what it left running goes on being counted there.
        """
        if self._plan and wait_status is not None and not (type(wait_status) is int and 0 <= wait_status <= 0xFFFF):
            raise InputError(f"{wait_status!r} is not a wait status; give what os.waitpid returns, not a return code")
        exit = Exit.from_wait_status(wait_status) if self._plan and wait_status is not None else None
        return step.remove_task(pid, exit) if (step := self._opened()) else None

    # The step

    def record(self) -> StepRecord | None:
        """A fresh reading of the whole step; after `close`, its final record."""
        return step.read() if (step := self._opened()) else None

    def close(self) -> StepRecord | None:
        """End the step: kill what is left in a container that we made, remove it, and return the final record."""
        if os.getpid() != self._pid:
            return None
        with self._opening:
            self._closed = True
        with contextlib.suppress(StepEndedError):  # an earlier call was interrupted
            if self._step:
                record = self._step.finish().record
                record.quality.notes += self._step.hand_over()
                return record
        return None
