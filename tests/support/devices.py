"""Records of steps that used GPUs, file systems and the network."""

import time
from dataclasses import replace

from jobacct.collector.core.record import Cpu, Energy, Filesystem, Gpu, Io, Memory, Network
from tests.support.history import MIB, running, slurm_step

GIB = 1024 * MIB
START = time.time() - 5000


def gpu(index, busy_s=0.0, gib=0, **changes):
    """Allocated, and by default never used. It draws 300 W while busy, and is as busy now as over 100 s."""
    held = None if gib is None else int(gib * GIB)
    made = Gpu(f"GPU-{index}", "NVIDIA H100", None, index, 7 - index, None, True, busy_s, held, 80 * GIB)
    made.joules, made.watts = (None, None) if busy_s is None else (300.0 * busy_s, 3.0 * busy_s)
    return replace(made, **{"busy_percent": busy_s, "memory_bytes": held, "celsius": 60.0} | changes)


def gpu_step(step_id="0", gpus=None, container=None, **changes):
    """Slurm's step of 100 s, whose one task used what the step did."""
    record = slurm_step("1", step_id, **{"start": START, "elapsed_s": 100.0, "gpus": gpus} | changes)
    record.container = container or record.container
    if "tasks" not in changes:
        record.tasks[0].gpus = gpus and [one for one in gpus if one.busy_s != 0]
    return record


def training(gpus, **changes):
    """A step that does everything at a steady pace, and its samples."""

    def used(t):
        filesystems = [Filesystem("/scratch", "lustre", t * 8 * MIB, t * MIB), Filesystem("/", "ext4", 4096, 0)]
        return {
            "cpu": Cpu(total_s=1.0 * t),
            "memory": Memory(peak_bytes=GIB, current_bytes=GIB),
            "io": Io(t * 8 * MIB + 4096, t * MIB, filesystems=filesystems),
            "network": Network(t * MIB, t * 4 * MIB),
            "energy": Energy(900.0 * t, 600.0 * t, source="ipmi", scope="node"),
            "gpus": [replace(one, busy_s=one.busy_s and one.busy_s * t / 100) for one in gpus],
        }

    record = gpu_step(**used(100) | changes)
    return record, [running(record, float(t), **used(t)) for t in range(10, 100, 10)]
