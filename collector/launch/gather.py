"""`Gather`: accounting for a launcher that starts its own tasks (docs/api.md)."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Self

from jobacct.collector.config import Settings, load_settings
from jobacct.collector.config.settings import OPTIONS
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.record import Exit, Oom, StepRecord, Usage
from jobacct.collector.core.units import check_id, parse_frequency
from jobacct.collector.host.users import find_user
from jobacct.collector.step.measurement import Task, check_pid
from jobacct.collector.step.plan import Plan, new_job_id, words_of
from jobacct.collector.step.recovery import recover_orphans
from jobacct.collector.step.running import Supervisor


def settings_from(options: Mapping[str, object]) -> Settings:
    for key in options.keys() - OPTIONS.keys() - {"config"}:
        raise InputError(f"{key!r} is not a setting; 'jobacct config' lists them")
    for key in options.keys() & {"spool", "metrics", "admin_comment", "store_argv"}:
        raise InputError(f"{key!r} is a setting of the command line and the node service alone; drop it")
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
        self._supervisor: Supervisor | None = None
        self._tasks: dict[int, Task] = {}  # by pid, oldest first
        if enabled:
            job_id = new_job_id() if job is None else check_id(job, "job")
            step_id = check_id(step, "step") if step is not None else "0" if job is None else None
            uid = os.geteuid() if user is None else find_user(user).uid
            self._supervisor = Supervisor(Plan(settings_from(options), job_id, step_id, uid, words_of(command)))
            recover_orphans()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    # The container

    @property
    def container_id(self) -> int | None:
        """The id of the step's cgroup, or None if it has none."""
        if not (supervisor := self._supervisor):
            return None
        if supervisor.final:
            return supervisor.final.container.id
        with supervisor.opened() as session:
            return session.step.cgroups.cgroup.id if session.step.cgroups.cgroup else None

    def set_container(self, cgroup: str | os.PathLike[str]) -> None:
        """Account for an existing cgroup, which is then only read. Call it before anything that makes a container."""
        if not (supervisor := self._supervisor):
            return
        with supervisor.locked():
            if supervisor.session:
                raise JobacctError("the step already has a container; call set_container before anything else")
            supervisor.borrowed = os.fsdecode(cgroup)
            try:
                with supervisor.opened() as session:
                    session.begin()
            finally:
                if not supervisor.session:
                    supervisor.borrowed = None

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
        if supervisor := self._supervisor:
            parsed = load_settings({"mem": mem or 0, "vsize_factor": vsize_factor or 0})
            with supervisor.opened() as session:
                supervisor.start_thread()
                supervisor.on_oom = callback
                session.enforcer.set_memory(parsed.mem, supervisor.plan.settings.swap, parsed.vsize_factor)

    # Polling

    def start_poll(self, interval: float | str | None = None) -> None:
        """Sample every `interval` seconds (default: the `freq` setting). With 0, only on request and at the end."""
        if supervisor := self._supervisor:
            seconds = supervisor.plan.settings.freq.task if interval is None else parse_frequency(interval).task
            with supervisor.locked():
                supervisor.require_not_closed()
                supervisor.start_thread()
                supervisor.set_interval(seconds)

    def change_poll(self, interval: float | str) -> None:
        self.start_poll(interval)

    def suspend_poll(self) -> None:
        """Pause the periodic samples. Events are still followed, limits enforced and requests answered."""
        self._pause(True)

    def resume_poll(self) -> None:
        self._pause(False)

    def _pause(self, paused: bool) -> None:
        if supervisor := self._supervisor:
            with supervisor.locked():
                supervisor.paused = paused
                supervisor.wake()

    def end_poll(self) -> None:
        """Stop the poll thread, and with it the limits that the kernel does not enforce. Tasks can still be read."""
        if self._supervisor:
            self._supervisor.stop_thread()

    # Tasks

    def add_task(self, pid: int, task_id: int = 0, node_id: int = 0) -> None:
        """Move a process into a cgroup of its own within the step. Hold it before exec until this returns."""
        self._add(pid, task_id, node_id, with_offspring=False)

    def adopt(self, pid: int, task_id: int = 0, node_id: int = 0) -> None:
        """Add a running process and all its descendants as one task, as Slurm's extern step does."""
        self._add(pid, task_id, node_id, with_offspring=True)

    def _add(self, pid: int, task_id: int, node_id: int, with_offspring: bool) -> None:
        if not (supervisor := self._supervisor):
            return
        check_pid(pid)
        if not all(type(number) is int and 0 <= number < 0xFFFFFFFE for number in (task_id, node_id)):
            raise InputError(f"task_id and node_id must be whole numbers from 0, not {task_id!r} and {node_id!r}")
        with supervisor.opened() as session:
            if pid in self._tasks:
                raise InputError(f"process {pid} is already a task of this step; remove it first")
            step = session.step
            task = step.new_task(task_id, node_id, None if step.cgroups.own else step.cgroups.find_task(pid))
            try:
                session.begin()
                step.place(task, pid, fresh=False, with_offspring=with_offspring)
            except BaseException:
                step.discard(task)
                raise
            session.task_placed(pid)
            self._tasks[pid] = task

    def stat_task(self, pid: int) -> Usage | None:
        """A fresh reading of the task, or None if it is not one."""
        usages = self._stat(lambda: [self._tasks[pid]] if pid in self._tasks else [])
        return usages[0] if usages else None

    def stat_all_tasks(self) -> list[Usage]:
        """One fresh reading of every task that has not been removed, by rank."""
        return self._stat(lambda: sorted(self._tasks.values(), key=lambda task: task.rank))

    def _stat(self, choose: Callable[[], list[Task]]) -> list[Usage]:
        if not (supervisor := self._supervisor):
            return []
        with supervisor.locked():
            if not (tasks := choose()) or not supervisor.session:
                return []
            step = supervisor.session.step
            if not supervisor.final:
                step.read()
                supervisor.wake()
            return [step.usage(task) for task in tasks]

    def remove_task(self, pid: int, wait_status: int | None = None) -> Usage | None:
        """The task's last reading, or None if it is not one. Pass `wait_status`, since polling cannot see it.

        The task stays in the step's record, and what it left running goes on being counted there.
        """
        if not (supervisor := self._supervisor):
            return None
        if wait_status is not None and not (type(wait_status) is int and 0 <= wait_status <= 0xFFFF):
            raise InputError(f"{wait_status!r} is not a wait status; give what os.waitpid returns, not a return code")
        with supervisor.locked():
            if (task := self._tasks.get(pid)) is None or not supervisor.session:
                return None
            if wait_status is not None:
                task.scope.exit = Exit.from_wait_status(wait_status)
            empty = task.scope.cgroup is not None and not supervisor.final and not task.scope.cgroup.populated()
            usage = self.stat_task(pid)
            del self._tasks[pid]
            if empty:
                supervisor.session.step.retire(task)
            return usage

    # The step

    def record(self) -> StepRecord | None:
        """A fresh reading of the whole step; after `close`, its final record."""
        if not (supervisor := self._supervisor):
            return None
        with supervisor.locked():
            if supervisor.final or not supervisor.session:
                return supervisor.final
            supervisor.session.step.read()
            supervisor.wake()
            return supervisor.session.step.record()

    def close(self) -> StepRecord | None:
        """End the step: kill what is left in a container that we made, remove it, and return the final record."""
        return self._supervisor.close() if self._supervisor else None
