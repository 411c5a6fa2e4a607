"""What `run` was asked to do, checked, with the ids and the request that Slurm's environment gives."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.units import check_id, parse_gpus
from jobacct.collector.host.starter import Fields
from jobacct.collector.host.users import User, find_user
from jobacct.collector.launch import recorder
from jobacct.collector.launch.caller import Caller
from jobacct.collector.step.plan import Plan, new_job_id, words_of

MOST_TASKS = 1024


class RunRequest(NamedTuple):
    plan: Plan
    ranks: range
    node_id: int
    user: User | None  # if it is not ourselves
    caller: Caller

    def fields_of(self, rank: int, step_id: str, variables: Mapping[str, str]) -> Fields:
        """What start-task is to make of this rank."""
        ids = {"JOB": self.plan.job, "STEP": step_id, "RANK": rank, "NTASKS": len(self.ranks)}
        ours = {f"JOBACCT_{name}": str(value) for name, value in ids.items()} | dict(variables)
        ours |= recorder.announcement(self.plan)
        fields: Fields = [("scripts", 1), *(("arg", word) for word in self.plan.command)]
        if user := self.user:
            ours |= {"HOME": user.home, "USER": user.name, "LOGNAME": user.name}
            fields += [("uid", user.uid), ("gid", user.gid), ("set_groups", 1)]
            fields += [("group", gid) for gid in os.getgrouplist(user.name, user.gid)]
        return fields + self.caller.fields(ours)


def make_request(
    command: Sequence[str],
    settings: Settings,
    caller: Caller,
    ntasks: int | str = 1,
    job: str | int | None = None,
    step: str | int | None = None,
    user: str | int | None = None,
    labels: Sequence[tuple[str, object]] = (),
) -> RunRequest:
    if not (words := words_of(command)):
        raise InputError("the command is empty; give the program and its arguments")
    count = _number(str(ntasks))
    if not count or count > MOST_TASKS:
        raise InputError(f"--ntasks: {ntasks!r} is not a number of tasks from 1 to {MOST_TASKS}")
    owner = None if user is None else find_user(user)
    step_id = None if step is None else check_id(step, "step")
    plan = Plan(settings, "", step_id, owner.uid if owner else os.geteuid(), words, identity=labels)
    environment, first_rank, node_id = caller.variables(), 0, 0
    if job is not None:
        plan = plan._replace(job=check_id(job, "job"))
    elif _number(environment.get("SLURM_JOB_ID")) and "JOBACCT_JOB" not in environment:  # an outer run took the ids
        slurm_step = _number(environment.get("SLURM_STEP_ID"))
        in_srun = slurm_step is not None and slurm_step < 0xFFFFFFF0
        if in_srun:
            first_rank = (_number(environment.get("SLURM_PROCID")) or 0) * count
            node_id = _number(environment.get("SLURM_NODEID")) or 0
        gpus = environment.get("SLURM_STEP_GPUS" if in_srun else "SLURM_JOB_GPUS")
        plan = plan._replace(
            gpus=parse_gpus(gpus, environment.get("CUDA_VISIBLE_DEVICES")),
            job=environment["SLURM_JOB_ID"],
            step=step_id or (str(slurm_step) if in_srun else "batch"),
            node=environment.get("SLURMD_NODENAME"),
            identity=[*labels, *_slurms_word(environment, in_srun)],
            instance=f"{first_rank}-{os.getpid()}-{os.urandom(2).hex()}",
        )
    else:
        plan = plan._replace(job=new_job_id(), step=step_id or "0")
    if recorder.is_recorded_already(environment, plan):
        plan = plan._replace(identity=[*plan.identity, ("nested", True)])
    other = owner if plan.uid != os.geteuid() else None
    return RunRequest(plan, range(first_rank, first_rank + count), node_id, other, caller)


def _slurms_word(environment: Mapping[str, str], in_srun: bool) -> list[tuple[str, object]]:
    """The cluster, the attempt, and this node's request. A --mem of 0 means all of it, so the size is unknown."""

    def number(name: str) -> int:
        return _number(environment.get(f"SLURM_{name}")) or 0

    tasks_here = len(environment.get("SLURM_GTIDS", "").split(",")) if in_srun else 0
    cpus = number("CPUS_PER_TASK") * tasks_here or number("CPUS_ON_NODE")
    known = {
        "cluster": environment.get("SLURM_CLUSTER_NAME"),
        "request.cpus": cpus,
        "request.mem_bytes": (number("MEM_PER_NODE") or number("MEM_PER_CPU") * cpus) << 20,
        "request.time_s": _time_limit_s(number("JOB_START_TIME"), number("JOB_END_TIME")),
        "request.nodes": number("STEP_NUM_NODES") if in_srun else number("JOB_NUM_NODES"),
        "request.gpus": number("GPUS_ON_NODE"),
    }
    return [("attempt", number("RESTART_COUNT")), *((key, value) for key, value in known.items() if value)]


def _time_limit_s(start: int, end: int) -> int:
    """Slurm puts the end of a job that has no limit a year after its start."""
    return end - start if start and 0 < end - start < 365 * 86400 else 0


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdecimal() and len(text) < 11 else None
