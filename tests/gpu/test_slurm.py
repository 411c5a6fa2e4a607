"""A real Slurm hands out two GPUs that are only device files, and the stand-in library plays their driver."""

import os
import stat
from pathlib import Path

import pytest

from tests.support.gpus import stand_in
from tests.support.slurm_cluster import PATIENCE_S, Cluster, wait_for
from tests.support.slurm_service import UNTIL_TOLD, account, built_plugins, services

pytestmark = [pytest.mark.slurm, pytest.mark.full, pytest.mark.timeout(3 * PATIENCE_S)]

built_plugins()
NODE = "NodeName=n{0} NodeAddr=127.0.0.1 Port=682{0} CPUs=2 RealMemory=2000 Gres=gpu:2"


@pytest.fixture(scope="module")
def node():
    """The stand-in's GPU-0 is /dev/nvidia7, and GPU-1 is /dev/nvidia6."""
    files = [Path(f"/dev/nvidia{minor}") for minor in (7, 6)]
    for file in files:
        os.mknod(file, stat.S_IFCHR | 0o666, os.makedev(195, int(file.name[-1])))
    with stand_in() as gpus, services("--freq=2", "--gpu-period=2") as running:
        gpus.add(), gpus.add()
        yield running, gpus
    for file in (*files, Path("/etc/slurm/gres.conf")):
        file.unlink()


def configure(*minors, **more):
    Path("/etc/slurm/gres.conf").write_text("".join(f"Name=gpu File=/dev/nvidia{minor}\n" for minor in minors))
    nodes = f"{NODE.format(1)}\n{NODE.format(2)}".removeprefix("NodeName=")
    return Cluster().configure(GresTypes="gpu", NodeName=nodes, **more)


def steps_of(running, script, count, *options):
    job = running.sbatch(script, "-wn1", *options)
    return {name: step.record for name, step in account(job, count).steps.items()}


def listed(record):
    """The reader starts so slowly in the guest that it may miss too much of a step to give zeros."""
    assert not any(gpu.busy_s for gpu in record.gpus)
    return [(gpu.uuid, gpu.allocated) for gpu in record.gpus]


def test_the_plugin_tells_what_slurm_gave_and_not_what_the_job_says(node):
    running, _ = node
    configure(7, 6)
    with running.plugin():
        script = "SLURM_STEP_GPUS=1 srun --gres=gpu:1 sleep 15; SLURM_STEP_GPUS=1 srun --gres=none sleep 5"
        steps = steps_of(running, script, 3, "--gres=gpu:2")
    assert listed(steps["batch"]) == [("GPU-0", True), ("GPU-1", True)]
    assert listed(steps["0"]) == [("GPU-0", True)]
    assert listed(steps["1"]) == []
    assert [steps[name].request.gpus for name in ("batch", "0", "1")] == [2, 1, None]


def test_the_device_program_decides_where_slurms_indexes_are_in_another_order(node):
    running, gpus = node
    slurm = configure(6, 7, PrologFlags="Contain")
    with open("/etc/slurm/cgroup.conf", "a") as file:
        file.write("ConstrainDevices=yes\n")
    slurm.run("scontrol", "reconfigure")
    with running.plugin():
        job = running.sbatch(UNTIL_TOLD, "-wn1", "--gres=gpu:1")
        wait_for(gpus.attached, "the reader")
        wait_for(lambda: len(list(running.n1.state_dir.glob("run/gpu/*/*.use"))) == 2, "a reading")
        running.let_go(job)
        steps = account(job, 2).steps
    for name in ("batch", "extern"):
        assert listed(steps[name].record) == [("GPU-1", True)]
        assert steps[name].record.request.gpus == 1
