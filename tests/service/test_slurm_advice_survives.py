"""A batch job survives the --mem that `report` advises, and is not advised much more than it needs."""

import json
import os

import pytest

from tests.support.advised import SQUEEZED_MIB, SWAP_MIB, bench, bytes_of, changed, every_case  # noqa: F401
from tests.support.slurm_cluster import PATIENCE_S, wait_for
from tests.support.slurm_service import LOGIN, SPOOL, UNTIL_TOLD, account, built_plugins, services
from tests.support.steps import jobacct
from tests.support.workloads import MIB

pytestmark = [pytest.mark.slurm, pytest.mark.full, pytest.mark.timeout(2 * PATIENCE_S)]

built_plugins()


@pytest.fixture(scope="module")
def running(slurm):
    """With the default time between samples, which none of these jobs reaches."""
    slurm.configure()
    with services() as both, both.plugin():
        yield both


class Runner:
    def __init__(self, slurm, running, folder):
        self.slurm, self.running, self.folder = slurm, running, folder

    def first(self, steps, swaps):
        if not swaps:
            self.job = self._submit(steps, "1000M")
            return self._ending(self.job, steps)
        # The cluster allows too little swap, so this job's limits are raised as AllowedSwapSpace would raise them.
        self.job = self._submit(steps, f"{SQUEEZED_MIB}M", f"touch {self.folder}/began", UNTIL_TOLD)
        wait_for((self.folder / "began").exists, "the job's start")
        for limit in self.slurm.job_cgroup("n1", self.job).rglob("memory.swap.max"):
            if limit.read_text() != "max\n":
                limit.write_text(str(SWAP_MIB * MIB))
        self.running.let_go(self.job)
        return self._ending(self.job, steps)

    def report(self):
        login = os.environ | {"JOBACCT_STATE_DIR": str(LOGIN)}
        done = jobacct("report", self.job, "--json", "--spool", SPOOL, env=login)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def again(self, steps, mem):
        # Some releases give a job as much swap as memory, whatever cgroup.conf says.
        with changed(self.slurm.scope("n1") / "memory.swap.max", 0):
            return self._ending(self._submit(steps, mem), steps, bytes_of(mem))

    def _submit(self, steps, mem, *before):
        lines = [*before, *(f"srun {step}" if len(steps) > 1 else step for step in steps)]
        return self.running.sbatch(" && ".join(lines), "-wn1", "-n1", f"--mem={mem}", f"-o{self.folder}/%j")

    def _ending(self, job, steps, limit_bytes=None):
        batch = account(job, 1 + len(steps) * (len(steps) > 1)).steps["batch"].record
        assert limit_bytes in (None, batch.limits.mem_bytes)
        return batch.state, (self.folder / job).read_text()


@every_case
def test_a_batch_job_survives_its_advice(slurm, running, bench, scratch, case):  # noqa: F811
    assert bench.faults(case, Runner(slurm, running, scratch)) == []
