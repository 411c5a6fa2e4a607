"""gres/gpumem and gres/gpuutil in a real sacct. Slurm itself knows of no GPU, so the figures can only be ours."""

import pytest

from tests.support.gpus import stand_in
from tests.support.slurm_cluster import PATIENCE_S, wait_for
from tests.support.slurm_service import HOME, UNTIL_TOLD, built_plugins, services, use_our_plugins

pytestmark = [pytest.mark.slurm, pytest.mark.full, pytest.mark.timeout(3 * PATIENCE_S)]

built_plugins()


def test_sstat_and_sacct_show_the_gpu_meter_s_figures():
    with stand_in() as nvidia, services() as running:
        gpu = nvidia.add()
        slurm = use_our_plugins(GresTypes="gpu", AccountingStorageTRES="gres/gpumem,gres/gpuutil")
        (script := HOME / "task").write_text(UNTIL_TOLD)
        task = " ".join(f"'{word}'" for word in nvidia.using(gpu, "sh", script, mib=300, percent=40))
        with running.plugin():
            job = running.sbatch(f"srun -n2 {task}", "-wn1", "-n2")

            def live():
                return slurm.run("sstat", "-nP", "-j", f"{job}.0", "-oTRESUsageInTot", check=False).stdout

            wait_for(lambda: "gres/gpumem=600M,gres/gpuutil=80" in live(), "the figures in sstat")
            running.let_go(job)
            columns = ("TRESUsageInMax", "TRESUsageInTot")
            row = wait_for(lambda: (row := slurm.sacct(job, *columns)[f"{job}.0"])["TRESUsageInTot"] and row)
    assert "gres/gpumem=300M,gres/gpuutil=40" in row["TRESUsageInMax"]
    assert "gres/gpumem=600M,gres/gpuutil=80" in row["TRESUsageInTot"]
