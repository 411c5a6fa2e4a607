"""What `run` was asked to do, checked, with the ids that Slurm's environment gives."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.units import check_id
from jobacct.collector.host.users import User, find_user
from jobacct.collector.step.plan import Plan, new_job_id, words_of

MOST_TASKS = 1024


class RunRequest(NamedTuple):
    plan: Plan
    ranks: range
    node_id: int
    user: User | None
    environment: Mapping[str, str]

    def environment_of(self, rank: int, step_id: str) -> dict[str, str]:
        environment = dict(self.environment)
        if self.user and self.user.uid != os.geteuid():
            environment |= {"HOME": self.user.home, "USER": self.user.name, "LOGNAME": self.user.name}
        ours = {"JOB": self.plan.job, "STEP": step_id, "RANK": rank, "NTASKS": len(self.ranks)}
        return environment | {f"JOBACCT_{name}": str(value) for name, value in ours.items()}


def make_request(
    command: Sequence[str],
    settings: Settings,
    environment: Mapping[str, str],
    ntasks: int | str = 1,
    job: str | int | None = None,
    step: str | int | None = None,
    user: str | int | None = None,
) -> RunRequest:
    if not (words := words_of(command)):
        raise InputError("the command is empty; give the program and its arguments")
    try:
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    except TypeError:
        raise InputError("the environment's names and values must be strings") from None
    count = _number(str(ntasks))
    if not count or count > MOST_TASKS:
        raise InputError(f"--ntasks: {ntasks!r} is not a number of tasks from 1 to {MOST_TASKS}")
    owner = None if user is None else find_user(user)
    step_id = None if step is None else check_id(step, "step")
    plan = Plan(settings, "", step_id, owner.uid if owner else os.geteuid(), words)
    first_rank = node_id = 0
    if job is not None:
        plan = plan._replace(job=check_id(job, "job"))
    elif "SLURM_JOB_ID" in environment and "JOBACCT_JOB" not in environment:  # an outer jobacct took Slurm's ids
        slurm_step = _number(environment.get("SLURM_STEP_ID", ""))
        in_srun = slurm_step is not None and slurm_step < 0xFFFFFFF0
        if in_srun:
            first_rank = (_number(environment.get("SLURM_PROCID", "")) or 0) * count
            node_id = _number(environment.get("SLURM_NODEID", "")) or 0
        plan = plan._replace(
            job=check_id(environment["SLURM_JOB_ID"], "job"),
            step=step_id or (str(slurm_step) if in_srun else "batch"),
            node=environment.get("SLURMD_NODENAME"),
            identity=[("cluster", environment.get("SLURM_CLUSTER_NAME") or None)],
            instance=f"{first_rank}-{os.getpid()}-{os.urandom(2).hex()}",
        )
    else:
        plan = plan._replace(job=new_job_id(), step=step_id or "0")
    return RunRequest(plan, range(first_rank, first_rank + count), node_id, owner, environment)


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 11 else None
