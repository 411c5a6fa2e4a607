import contextlib
import subprocess

import pytest

from jobacct.collector import Gather
from tests.support.gpus import nvidia  # noqa: F401
from tests.support.steps import wait_until


class Step:
    """A `Gather` whose tasks wait until it ends."""

    def __init__(self, tasks, **settings):
        self.gather = Gather(**{"gpu_period": 0.03, "history": False, "tracker": "proc"} | settings)
        self.tasks = [self.gather.popen(["cat"], task_id=rank, stdin=subprocess.PIPE) for rank in range(tasks)]
        self.pid, self.final = self.tasks[0].pid, None

    def until(self, condition):
        return wait_until(lambda: condition(record := self.gather.record()) and record, patience_s=30)

    def gpu(self, condition=lambda gpu: gpu.joules, at=0):
        """As soon as it meets the condition."""
        return self.until(lambda record: len(record.gpus or ()) > at and condition(record.gpus[at])).gpus[at]

    def end(self):
        if not self.final:
            for task in self.tasks:
                task.communicate()
                self.gather.remove_task(task.pid, returncode=task.returncode)
            self.final = self.gather.close()
        return self.final


@pytest.fixture
def new_step(nvidia, monkeypatch):  # noqa: F811
    """On a crowded machine, a healthy reader must not be taken for a stuck one."""
    for name in ("reader._PATIENCE_S", "reader._SLOW_CALL_S"):
        monkeypatch.setattr(f"jobacct.collector.gpu.{name}", 20)
    with contextlib.ExitStack() as steps:

        def make(tasks=1, **settings):
            steps.callback((step := Step(tasks, **settings)).end)
            return step

        yield make
