"""The GPU use of a step and its tasks as flat figures, which the service's replies carry to Slurm."""

from collections.abc import Sequence

from jobacct.collector.core.devices import has_gpu_gap
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.slurm.gpu_tres import gpu_use
from jobacct.collector.step.account import Task
from jobacct.collector.step.measurement import Measurement


def figures_with_gpus(step: Measurement, tasks: Sequence[Task | None]) -> list[Figures]:
    """The step's and then the tasks', with what the GPUs' reader last published."""
    found = [dict(account.figures) if account else {} for account in (step.account, *tasks)]
    if step.gpus and found[0]:
        step.gpus.fill(record := StepRecord(elapsed_s=step.elapsed_s()), step.plan.earlier)
        used = [record.gpus, *(step.usage(task).gpus if task else None for task in tasks)]
        for figures, gpus in zip(found, used, strict=True):
            use = gpu_use(gpus, step.elapsed_s())
            if has_gpu_gap(record):  # Slurm had better look too
                use = use._replace(memory_bytes=None, busy_percent=None)
            figures |= {f"gpu.{name}": (value, "sampled") for name, value in use._asdict().items() if value is not None}
    return found
