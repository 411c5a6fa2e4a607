"""`Gather`: accounting for a launcher that starts its own tasks (docs/api.md)."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from jobacct.collector.config import Settings
from jobacct.collector.config.settings import LIMITS
from jobacct.collector.core.errors import InputError, JobacctError
from jobacct.collector.core.labels import labels_of
from jobacct.collector.core.observer import Observer
from jobacct.collector.core.record import Exit, Oom, StepRecord, Usage
from jobacct.collector.core.units import check_id, parse_frequency
from jobacct.collector.host.users import find_user
from jobacct.collector.launch.api import settings_from
from jobacct.collector.launch.callbacks import Callback, SampleCaller
from jobacct.collector.launch.files import StepFiles, Target
from jobacct.collector.launch.popen import HeldCommand
from jobacct.collector.step import resumption
from jobacct.collector.step.plan import Plan, new_job_id, new_mark, words_of
from jobacct.collector.step.recovery import recover_orphans
from jobacct.collector.step.running import RunningStep, StepEndedError
from jobacct.collector.step.tasks import Arrival, check_pid

if TYPE_CHECKING:
    import asyncio

_KEPT: Any = type("Kept", (), {"__repr__": lambda _: "(as it is)"})()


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
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        tree: Target = None,
        profile: Target = None,
        on_sample: Callback | None = None,
        on_end: Callback | None = None,
        **options: object,
    ) -> None:
        self._plan: Plan | None = None
        self._step: RunningStep | None = None
        self._final: StepRecord | None = None
        self._opening, self._closing, self._pid = threading.RLock(), threading.RLock(), os.getpid()
        self._interval_s, self._paused, self._closed = 0.0, False, False
        self._on_end, self._sample_caller = on_end, SampleCaller(on_sample) if on_sample else None
        if enabled:
            job_id = new_job_id() if job is None else check_id(job, "job")
            step_id = check_id(step, "step") if step is not None else "0" if job is None else None
            uid = os.geteuid() if user is None else find_user(user).uid
            settings, labels = settings_from(options), labels_of(name, tags)
            plan = Plan(settings, job_id, step_id, uid, words_of(command), identity=labels)
            self._plan = plan._replace(observers=self._observers(settings, tree, profile))
            self._interval_s = settings.freq.task
            recover_orphans(kill_leftovers=True)

    def _observers(self, settings: Settings, tree: Target, profile: Target) -> list[Observer]:
        self._files = StepFiles(settings, tree=tree, profile=profile)
        return [*self._files.observers, *filter(None, [self._sample_caller])]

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

    def _running(self) -> RunningStep | None:
        return self._open(self._plan) if self._plan else None

    # The container and its limits

    @property
    def container_id(self) -> int | None:
        """The id of the step's cgroup, or None if it has none."""
        return self._open(self._plan).container.id if self._plan else None

    def set_container(self, cgroup: str | os.PathLike[str]) -> None:
        """Account for an existing cgroup, which is then only read. Call it before anything that makes a container."""
        if not (plan := self._plan):
            return
        with self._opening:
            folder = os.fsdecode(cgroup)
            if not self._step and not self._closed and (orphan := resumption.orphan_in(folder, plan.job, plan.step)):
                self._step = resumption.resume(orphan, plan.observers)
                self._reschedule()
            else:
                self._open(plan._replace(borrowed=folder)).begin()

    def set_limits(self, **limits: object) -> None:
        """Change those that are named, as in `time="2h"`. None lifts one."""
        for key in limits.keys() - {*LIMITS, "grace"}:
            raise InputError(f"{key!r} is not a limit; give any of {', '.join(LIMITS)} and grace")
        if step := self._running():
            step.change_limits(limits)

    def set_mem_limit(
        self,
        mem: str | int | None,
        vsize_factor: float | None = _KEPT,
        callback: Callable[[Oom], object] | None = _KEPT,
    ) -> None:
        """Limit the step's memory (a bare number is MiB; None lifts it), and its virtual size to a percentage of that.

        `callback` hears of each breach, usually on the poll thread. In a container from `set_container` nothing is
        killed: the callback is called once, and the launcher decides. What is left out stays as it was.
        """
        if step := self._running():
            step.on_oom = step.on_oom if callback is _KEPT else callback
            step.change_limits({"mem": mem or None} | ({} if vsize_factor is _KEPT else {"vsize_factor": vsize_factor}))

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

    def popen(self, args: Any, *, task_id: int = 0, node_id: int = 0, **options: Any) -> "subprocess.Popen[Any]":
        """`subprocess.Popen`, for a task that is inside the step from its first instruction."""
        if not self._plan:
            return subprocess.Popen(args, **options)
        with self._held(args, options, task_id, node_id) as (command, add):
            process = subprocess.Popen(command.arguments, **command.options)
            process.args = args
            try:
                command.start(add)
            except BaseException:
                command.close()
                with process:
                    process.kill()
                self.remove_task(process.pid, returncode=process.returncode)
                raise
        return process

    async def create_subprocess_exec(
        self, *args: Any, task_id: int = 0, node_id: int = 0, **options: Any
    ) -> "asyncio.subprocess.Process":
        """The same, as `asyncio.create_subprocess_exec`."""
        import asyncio

        if not self._plan:
            return await asyncio.create_subprocess_exec(*args, **options)
        await asyncio.to_thread(self._running)
        with self._held(args, options, task_id, node_id) as (command, add):
            process = await asyncio.create_subprocess_exec(*command.arguments, **command.options)
            starting = asyncio.ensure_future(asyncio.to_thread(command.start, add))
            try:
                await asyncio.shield(starting)
            except BaseException:
                await asyncio.wait([starting])
                command.close()  # one that is still held then exits by itself
                if not starting.exception():
                    with contextlib.suppress(ProcessLookupError):
                        process.kill()
                self.remove_task(process.pid, returncode=await process.wait())
                raise
        return process

    @contextlib.contextmanager
    def _held(
        self, args: Any, options: dict[str, Any], task_id: int, node_id: int
    ) -> Iterator[tuple[HeldCommand, Callable[[int], None]]]:
        _check_ids(task_id, node_id)
        mark = new_mark() if self.container_id is None else None  # before the fork, while we may be alone in our cgroup
        with contextlib.closing(HeldCommand(args, options, {mark: "1"} if mark else {})) as command:
            yield command, lambda pid: self._add(pid, task_id, node_id, "held", mark)

    def add_task(self, pid: int, task_id: int = 0, node_id: int = 0) -> None:
        """Move a process into a cgroup of its own within the step. Hold it before exec until this returns."""
        self._add(pid, task_id, node_id, "added")

    def adopt(self, pid: int, task_id: int = 0, node_id: int = 0) -> None:
        """Add a running process and all its descendants as one task, as Slurm's extern step does."""
        self._add(pid, task_id, node_id, "adopted")

    def _add(self, pid: int, task_id: int, node_id: int, arrival: Arrival, mark: str | None = None) -> None:
        if self._plan:
            check_pid(pid)
            _check_ids(task_id, node_id)
            self._open(self._plan).add_task(pid, task_id, node_id, arrival, mark)

    def stat_task(self, pid: int) -> Usage | None:
        """A fresh reading of the task, or None if it is not one."""
        return next(iter(step.usages(pid or 0)), None) if (step := self._opened()) else None

    def stat_all_tasks(self) -> list[Usage]:
        """One fresh reading of every task that has not been removed, by rank."""
        return step.usages() if (step := self._opened()) else []

    def remove_task(self, pid: int, wait_status: int | None = None, *, returncode: int | None = None) -> Usage | None:
        """The task's last reading, or None if it is not one. Say how it ended, since polling cannot see that.

        The task stays in the step's record, and what it left running goes on being counted there.
        """
        exit = _exit_of(wait_status, returncode) if self._plan else None
        return step.remove_task(pid, exit) if (step := self._opened()) else None

    def wait(self, timeout: float | None = None) -> bool:
        """Until the main process of every task has ended. False if the time ran out first. It reaps nothing."""
        began_s, step = time.monotonic(), self._opened()
        while step and step.has_running_tasks():
            if timeout is not None and time.monotonic() >= began_s + timeout:
                return False
            time.sleep(min(0.002 + (time.monotonic() - began_s) / 20, 0.1))
        return True

    # Steering

    def signal(self, number: int, *, offspring: bool = True) -> None:
        """To every process of the step, or without `offspring` to each task's main process."""
        if self._plan and number not in signal.valid_signals():
            raise InputError(f"{number!r} is not a signal; give one of the signal module's")
        if step := self._running():
            step.signal(number, offspring)

    def cancel(self, reason: str = "cancelled by its launcher") -> None:
        """SIGTERM now, and SIGKILL after the grace period. It does not wait."""
        if step := self._running():
            step.start_polling()
            step.cancel(str(reason))

    def suspend(self) -> None:
        if step := self._running():
            step.steer("suspend", os.geteuid())

    def resume(self) -> None:
        if step := self._running():
            step.steer("resume", os.geteuid())

    # The step

    @property
    def job(self) -> str | None:
        return self._plan.job if self._plan else None

    @property
    def step(self) -> str | None:
        return self._plan and (self._plan.step or self._open(self._plan).id)

    def record(self) -> StepRecord | None:
        """A fresh reading of the whole step; after `close`, its final record."""
        return step.read() if (step := self._opened()) else self._final

    def close(self) -> StepRecord | None:
        """End the step, and return its final record. What still runs in a container of ours gets its grace period."""
        if os.getpid() != self._pid or not self._plan:
            return None
        with self._opening:
            self._closed = True
        with contextlib.suppress(StepEndedError):  # it was detached, or an earlier call was interrupted
            try:
                if self._step:
                    self._step.wind_down()
            finally:
                self._finish()
        on_end, self._on_end = self._on_end, None
        if on_end and self._final:
            on_end(self._final)
        return self._final

    def _finish(self) -> None:
        with self._closing, contextlib.closing(self._files):
            if self._step:
                self._final = record = self._step.finish().record
                problems = (*self._files.commit(record), *self._step.hand_over())
                record.quality.notes += [text for text in problems if text not in record.quality.notes]
        if self._sample_caller:
            self._sample_caller.wait()

    # Restarts

    def detach(self) -> None:
        """Leave the step running, for `reattach` to take up. This Gather is then of no further use."""
        with self._opening, self._closing:
            self._closed, step = True, self._opened()
            if step and not step.outcome:
                step.detach()
                self._files.commit(step.latest or StepRecord())
            if self._plan:
                self._files.close()

    @staticmethod
    def detached() -> list[tuple[str, str]]:
        """The job and step of all that this user's launchers have left here, on purpose or by dying."""
        return resumption.left_steps()

    @classmethod
    def reattach(
        cls,
        job: str | int,
        step: str | int = "0",
        *,
        tree: Target = None,
        profile: Target = None,
        on_sample: Callback | None = None,
        on_end: Callback | None = None,
    ) -> Self:
        """Go on with a step that was left, with its limits, clock, tasks and figures.

        If it has been finished meanwhile, the Gather is closed, and holds its record.
        """
        job_id, step_id = check_id(job, "job"), check_id(step, "step")
        for path in (path for path in (tree, profile) if path and os.path.isfile(path)):
            raise InputError(f"{os.fspath(path)!r} may hold the step's earlier part", "give each attachment new files")
        gather = cls(enabled=False, on_sample=on_sample, on_end=on_end)
        gather._plan = Plan(Settings(), job_id, step_id, os.geteuid())
        if orphan := resumption.take_orphan(job_id, step_id):
            with contextlib.closing(orphan):
                gather._step = resumption.resume(orphan, gather._observers(Settings(), tree, profile))
            gather._plan = gather._plan._replace(settings=gather._step.settings)
            gather.start_poll()
        elif record := resumption.stored_record(job_id, step_id):
            gather._final, gather._closed, gather._files = record, True, StepFiles(Settings())
        else:
            raise InputError(f"step {job_id}.{step_id} never began on this node", "start it with a new Gather")
        return gather


def _check_ids(task_id: int, node_id: int) -> None:
    if not all(type(number) is int and 0 <= number < 0xFFFFFFFE for number in (task_id, node_id)):
        raise InputError(f"task_id and node_id must be whole numbers from 0, not {task_id!r} and {node_id!r}")


def _exit_of(wait_status: int | None, returncode: int | None) -> Exit | None:
    if returncode is not None:
        if wait_status is not None or type(returncode) is not int or not -64 <= returncode <= 255:
            raise InputError(f"{returncode!r} is not a return code; give what Popen.wait returns, and no wait status")
        return Exit(signal=-returncode) if returncode < 0 else Exit(code=returncode)
    if wait_status is not None and not (type(wait_status) is int and 0 <= wait_status <= 0xFFFF):
        raise InputError(f"{wait_status!r} is not a wait status; give what os.waitpid returns, or use returncode=")
    return None if wait_status is None else Exit.from_wait_status(wait_status)
