"""Learns from Slurm's database what a node cannot know of its jobs."""

from collections.abc import Callable

from jobacct.collector.config import Settings
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.sender import Sender
from jobacct.collector.service.comment import Commenter


class Joiner:
    """Any thread may call it, and no call waits."""

    def __init__(self, settings: Settings, sender: Sender | None, warn: Callable[[str], None]) -> None:
        self._commenter = Commenter(settings) if settings.admin_comment else None

    def start(self) -> None:
        """Take up the jobs that an earlier service was waiting on."""

    def step_began(self, record: StepRecord) -> None:
        """With a step's first checkpoint."""

    def step_ended(self, record: StepRecord) -> None:
        """With a step's final record, once it is stored."""
        leads = record.step != "extern" and any(task.node_id == 0 for task in record.tasks)
        if self._commenter and leads and record.uid is not None:
            self._commenter.add(record.job, record.uid)
