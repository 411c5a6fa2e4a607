"""A launcher's step that has no connection: its launcher has hung up, or the service that it spoke to has stopped."""

import contextlib
import os
import re
import select
from collections.abc import Callable, Sequence
from functools import partial

from jobacct.cgroup import linux
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import JobacctError
from jobacct.collector.history.sender import Sender
from jobacct.collector.host import procfs
from jobacct.collector.service.allowance import Allowance, Resource, samples_a_second
from jobacct.collector.service.claims import NotAllowedError, as_served
from jobacct.collector.step.lock_file import lock_paths
from jobacct.collector.step.orphan import Orphan
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.recovery import recover_orphans
from jobacct.collector.step.resumption import await_orphan, resume
from jobacct.collector.step.running import RunningStep

Warn = Callable[[str], None]


def admit(allowance: Allowance, opener: int, request: str, uid: int) -> None:
    """A request on the step's control socket. With no freezer, SIGCONT would let it run on while its clock stands."""
    if request == "suspend" and uid not in (0, opener):
        raise NotAllowedError("root started it and it has no cgroup to freeze, so only root can suspend it")
    allowance.admit(uid, may_refuse=request != "cancel")


def see_out(step: RunningStep, pidfds: Sequence[int] | None, suspender: int | None, warn: Warn) -> None:
    """Follow it, and hold it to its limits, until these tasks have ended. With None it is over already."""
    try:
        if pidfds is not None:
            if suspender is not None:
                with contextlib.suppress(JobacctError):
                    step.steer("resume", suspender)
                step.write_down(launcher_suspended=False)
            for pidfd in pidfds:
                (exit := select.poll()).register(pidfd, select.POLLIN)
                exit.poll()
            step.wind_down()
            step.finish()
    finally:
        step.detach()  # which does nothing to one that is finished
    for warning in step.hand_over() if step.outcome else recover_orphans(kill_leftovers=False):
        warn(warning)


def left_paths() -> list[str]:
    """The lock files of launchers' steps. Before the service listens, they are all the last service's."""
    return [path for path in lock_paths(0) if re.search(r"\.u[0-9]+(-[^./]*)?\Z", path)]


def claim(path: str) -> Orphan | None:
    """The step, with its lock file held, if it can go on."""
    with contextlib.suppress(TimeoutError), contextlib.ExitStack() as undo:
        if lock := await_orphan(path):
            undo.callback(lock.close)
            if lock.facts().get("session") and (orphan := Orphan(lock)).can_go_on():
                undo.pop_all()
                return orphan
    return None


def take_up(
    orphan: Orphan, site: Settings, sender: Sender | None, allowance: Allowance, held: contextlib.ExitStack
) -> tuple[RunningStep, Callable[[Warn], None]]:
    """The step, and the call that sees it out. `held` gets what it holds until then."""
    held.callback(orphan.close)
    facts, pidfds = orphan.facts, []
    opener, period_s, gpus = (facts["session"][key] for key in ("opener", "period_s", "gpus"))
    for pid in (task.pid for task, _ in orphan.places() if task.pid):
        with contextlib.suppress(ProcessLookupError):
            held.callback(os.close, pidfd := linux.pidfd_open(pid))
            pidfds += [pidfd] * procfs.is_running(pid, facts[f"task {pid}"])  # or the pid is another's by now
    shares: dict[Resource, int] = {"steps": 1, "tasks": len(pidfds), "samples a second": samples_a_second(period_s)}
    for resource, count in shares.items():
        allowance.take(opener, resource, count)
        held.callback(allowance.give_back, opener, resource, count)

    def adapt(plan: Plan) -> Plan:
        plan.settings.freq = site.freq._replace(task=period_s)
        return as_served(plan)._replace(sender=sender, gpus=None if gpus is None else tuple(gpus))

    step = resume(orphan, (), adapt)
    step.admit = partial(admit, allowance, opener)
    step.set_interval(period_s)
    return step, partial(see_out, step, pidfds, opener if facts.get("launcher_suspended") else None)
