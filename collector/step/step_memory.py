"""What only a whole step knows of its memory: who held the peak, and the shared memory around it."""

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup
from jobacct.cgroup.hierarchy import charges_hugetlb
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Memory, PeakProcess
from jobacct.collector.host import procfs
from jobacct.collector.trackers.base import Tracker
from jobacct.collector.trackers.table import ProcessTable

_NEAR = 0.9
_NODE_NOISE_BYTES = 1 << 20


class StepMemory:
    def __init__(self, table: ProcessTable, job: Cgroup | None, has_memcg: bool, earlier: Memory) -> None:
        """`earlier` is what a previous collector of the step knew."""
        self._table, self._has_memcg, self._earlier = table, has_memcg, earlier
        node_bytes = procfs.node_shmem_bytes()
        of_job = readers.read_memory_stat(job).shmem if job else None
        before = (earlier.shared_before_bytes, of_job, node_bytes)
        self._shared_before_bytes = next((size for size in before if size is not None), None)
        ours = (earlier.shared_bytes or 0) + (earlier.tmpfs_bound_bytes or 0)
        self._others_shared_bytes = None if node_bytes is None else node_bytes - ours
        self._most_gained: float = earlier.tmpfs_bound_bytes or 0
        self._most_mapped = 0.0
        self._listed_at_s: float | None = None

    def update(self, figures: Figures, tracker: Tracker) -> None:
        if self._shared_before_bytes is not None:
            figures["memory.shared_before_bytes"] = self._shared_before_bytes, "sampled"
        if not self._has_memcg and "memory.followed_peak_bytes" not in figures:
            self._bound_tmpfs(figures)
        holders, peak = self._table.holders, figures.get("memory.peak_bytes", (0,))[0]
        holders.move(figures["memory.peak_at_s"][0] if "memory.peak_at_s" in figures else None)
        if holders.at_s not in (None, self._listed_at_s) and self._table.living:
            self._listed_at_s, is_near = holders.at_s, figures.get("memory.current_bytes", (0,))[0] >= _NEAR * peak
            holders.saw(((node.process, rss_bytes) for node, rss_bytes in tracker.last_living()), is_near)

    def _bound_tmpfs(self, figures: Figures) -> None:
        """No process shows a tmpfs file that it does not map. Such files are no more than the node has gained."""
        if self._others_shared_bytes is None:
            return
        mapped = figures.get("memory.shared_bytes", (0,))[0]
        gained = max((procfs.node_shmem_bytes() or 0) - self._others_shared_bytes, 0)
        self._most_gained, self._most_mapped = max(self._most_gained, gained), max(self._most_mapped, mapped)
        unseen = self._most_gained - self._most_mapped
        figures["memory.tmpfs_bound_bytes"] = int(unseen) * (unseen > _NODE_NOISE_BYTES), "attributed"

    def fill(self, memory: Memory) -> None:
        """After its figures."""
        memory.peak_processes = self._holders(memory)
        if memory.hugetlb_peak_bytes:
            memory.hugetlb_charged = charges_hugetlb()

    def _holders(self, memory: Memory) -> list[PeakProcess] | None:
        table, earlier = self._table, self._earlier
        if (earlier.peak_bytes or 0) >= _NEAR * (memory.peak_bytes or 0) and memory.peak_at_s == earlier.peak_at_s:
            return earlier.peak_processes
        if memory.peak_at_s is not None:
            return table.holders.listed()
        largest = table.step.largest  # a peak that has no time is one process's own
        is_the_peak = memory.peak_bytes and largest.held_bytes >= _NEAR * memory.peak_bytes
        return [table.holders.describe(largest.process)] if largest.process and is_the_peak else None
