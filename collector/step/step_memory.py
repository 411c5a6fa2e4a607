"""What only a whole step knows of its memory: who held the peak, and the shared memory around it."""

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import PeakProcess
from jobacct.collector.host import procfs
from jobacct.collector.trackers.base import Tracker
from jobacct.collector.trackers.table import ProcessTable

_GROWTH, _NEAR = 1.05, 0.9
_FEW_BYTES = 1 << 20


class StepMemory:
    def __init__(self, table: ProcessTable, job: Cgroup | None, sees_tmpfs: bool) -> None:
        """`sees_tmpfs` says that the step has a memcg. A hook that follows its memory sees them too."""
        self._table, self._sees_tmpfs = table, sees_tmpfs
        self._node_shared_bytes = procfs.node_shmem_bytes()
        of_job = readers.read_memory_stat(job).shmem if job else None
        self._shared_before_bytes = self._node_shared_bytes if of_job is None else of_job
        self._tmpfs_bytes = self._listed_peak = 0.0

    def update(self, figures: Figures, tracker: Tracker) -> None:
        if self._shared_before_bytes is not None:
            figures["memory.shared_before_bytes"] = self._shared_before_bytes, "sampled"
        if not self._sees_tmpfs and "memory.gross_peak_bytes" not in figures:
            self._bound_tmpfs(figures)
        holders, peak = self._table.holders, figures.get("memory.peak_bytes", (0,))[0]
        holders.move(figures["memory.peak_at_s"][0] if "memory.peak_at_s" in figures else None)
        if peak > _GROWTH * self._listed_peak:
            self._listed_peak = peak
            holders.forget_sizes()
            if self._table.living and holders.at_s is not None:
                is_near = figures.get("memory.current_bytes", (0,))[0] >= _NEAR * peak
                holders.saw(((node.process, rss_bytes) for node, rss_bytes in tracker.last_living()), is_near)

    def _bound_tmpfs(self, figures: Figures) -> None:
        """No process shows a file that it wrote to tmpfs. It is no more than was written, or than the node gained."""
        written = figures.get("io.write_bytes", (0,))[0]
        if written > _FEW_BYTES and self._node_shared_bytes is not None:
            mapped = figures.get("memory.shared_bytes", (0,))[0]
            now = min(max((procfs.node_shmem_bytes() or 0) - self._node_shared_bytes - mapped, 0), written)
            self._tmpfs_bytes = max(self._tmpfs_bytes, now)
            figures["memory.shared_bytes"] = mapped + now, "attributed"
        figures["memory.tmpfs_bound_bytes"] = int(self._tmpfs_bytes), "attributed"

    def holders(self, figures: Figures) -> list[PeakProcess] | None:
        """A peak that has no time is one process's own."""
        table = self._table
        if table.holders.at_s is not None:
            return table.holders.listed()
        largest = table.step.largest
        is_the_peak = largest.held_bytes >= _NEAR * figures.get("memory.peak_bytes", (float("inf"),))[0]
        return [table.holders.describe(largest.process)] if largest.process and is_the_peak else None
