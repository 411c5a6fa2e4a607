"""Whose limit a kill by the kernel is put down to, in hand-written cgroups of Slurm's shape."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest

from jobacct.cgroup.group import Cgroup
from jobacct.collector.step.memory_guard import MemoryGuard

SCOPE = "slurmstepd.scope"
JOB = f"{SCOPE}/job_1"
STEP = f"{JOB}/step_batch/user"


@pytest.mark.parametrize(
    ("hit_before", "hit_since", "cause"),
    [
        ((), (JOB,), JOB),
        ((), (STEP,), "step"),
        ((), (SCOPE,), SCOPE),
        ((JOB, SCOPE), (), "node"),  # those were hit by other steps
        ((JOB, "killed"), (), JOB),  # the service came after the kill
        ((STEP, "killed"), (), "step"),
        ((SCOPE, "killed"), (), None),
        ((), ("removed",), None),
    ],
)
def test_the_cause(tmp_path, hit_before, hit_since, cause):
    def write(hit):
        for name in (SCOPE, JOB, STEP):
            (tmp_path / name).mkdir(parents=True, exist_ok=True)
            (tmp_path / name / "memory.events.local").write_text(f"oom {int(name in hit)}\n")
            (tmp_path / name / "memory.events").write_text(f"oom_kill {int('killed' in hit)}\n")
            (tmp_path / name / "memory.max").write_text("104857600\n")
            for file in ("memory.stat", "memory.current"):
                (tmp_path / name / file).touch()

    write(hit_before)
    with contextlib.closing(Cgroup(str(tmp_path / STEP))) as cgroup:
        hierarchy = SimpleNamespace(ancestors=lambda _: [str(tmp_path / JOB), str(tmp_path / SCOPE)])
        step = mock.Mock(cgroups=SimpleNamespace(cgroup=cgroup, hierarchy=hierarchy), oom=None)
        step.table.oom_victims, step.account.value.return_value, step.tracker.living = [], 1, list
        guard = MemoryGuard(step)
        write((*hit_before, *hit_since, "killed"))
        if "removed" in hit_since:
            (tmp_path / JOB / "memory.events.local").unlink()
        guard.notice_kernel_kills()
    assert step.oom.limit == (str(tmp_path / cause) if cause in (JOB, SCOPE) else cause)
