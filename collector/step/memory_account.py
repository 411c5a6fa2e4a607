"""The memory of a step or a task where no hook follows it, and the figures beside its peak (docs/measurement.md)."""

from jobacct.cgroup.readers import MemoryStat
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Memory
from jobacct.collector.host.shares import Known, Shares, shares_of
from jobacct.collector.trackers.table import ProcessTable, Scope

_LAZY_SIGN_BYTES = 4 << 20
_NEAR = 0.9
_BYTES_A_TABLE_BYTE, _A_PROCESS_BYTES = 512, 128 << 10
_MAY_BE_CHARGED = (
    *("io.read_bytes", "io.write_bytes", "io.block_read_bytes", "memory.cache_bytes"),
    *("memory.mapped_peak_bytes", "memory.hugetlb_peak_bytes", "memory.swap_peak_bytes"),
)


class MemoryAccount:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._most_lazy = self._mapped_when_read = 0
        self._dated_bytes: float = 0
        self._since: dict[str, float] = {}  # the peaks since the last sample, and since the last point of the series

    def update(
        self,
        figures: Figures,
        earlier: Figures,
        stat: MemoryStat | None,
        blind: bool,
        table: ProcessTable,
        known: Known,
    ) -> None:
        """Add to the tracker's figures. `blind` says that it and the memcg, if any, miss some of the memory."""
        scope, has_own_peak = self._scope, "memory.peak_bytes" in figures
        is_followed = figures.get("memory.current_bytes", (0, "sampled"))[1] != "sampled"

        def shares() -> Shares | None:
            return shares_of(table.pids_of(scope), known)

        if stat and not is_followed:
            self._take_stat(figures, stat, shares() if _may_have_lazy_pages(stat) else None)
        if blind or "memory.current_bytes" not in figures:
            self._take_shares(figures, shares())
        if not has_own_peak:
            self._take_high_water(figures)
        large = scope.mappers.values()
        together = shares() if len(large) > 1 and sum(large) > self._mapped_when_read / _NEAR else None
        self._mapped_when_read = sum(large) if together else self._mapped_when_read
        self._take_mappings(figures, earlier, together)
        if stat:
            _take_kernel_memory(figures, stat)

    def _take_stat(self, figures: Figures, stat: MemoryStat, shares: Shares | None) -> None:
        lazy = shares.lazy if shares else 0
        self._most_lazy = max(self._most_lazy, lazy)
        figures["memory.current_bytes"] = max((stat.anon or 0) - lazy, 0) + (stat.shmem or 0), "sampled"
        figures["memory.shared_bytes"] = stat.shmem or 0, "sampled"

    def _take_shares(self, figures: Figures, shares: Shares | None) -> None:
        held = shares.held if shares else 0
        if shares or not figures.get("processes.running", (1,))[0]:
            figures["memory.current_bytes"] = max(held, figures.get("memory.current_bytes", (0,))[0]), "sampled"
        if shares:
            self._most_lazy = max(self._most_lazy, shares.lazy)
            figures.setdefault("memory.shared_bytes", (shares.shmem, "sampled"))
            figures.setdefault("memory.swap_bytes", (shares.swap, "sampled"))
        if "memory.peak_bytes" in figures:
            figures["memory.peak_bytes"] = figures["memory.peak_bytes"][0], "sampled"

    def _take_high_water(self, figures: Figures) -> None:
        """One process's own peak shows a spike between two readings."""
        peak: float = self._scope.largest.held_bytes - self._most_lazy
        charged, source = figures.get("memory.charged_peak_bytes", (0, "sampled"))
        if peak > 0:
            figures["memory.peak_bytes"] = min(peak, charged) if source == "exact" else peak, "sampled"

    def _take_mappings(self, figures: Figures, earlier: Figures, together: Shares | None) -> None:
        largest = self._scope.largest
        keys = ("memory.peak_bytes", "memory.gross_peak_bytes", "memory.current_bytes")
        held = max(known.get(key, (0,))[0] for known in (figures, earlier) for key in keys) + self._most_lazy
        # What a process had resident at its own peak, beyond all that the step ever held, can only have been files.
        mapped = max(largest.mapped_bytes, largest.unseen_bytes - held, together.file if together else 0)
        hugetlb = max(largest.hugetlb_bytes, together.private_hugetlb + together.shared_hugetlb if together else 0)
        if mapped:
            figures["memory.mapped_peak_bytes"] = mapped, "sampled"
            figures["memory.hugetlb_peak_bytes"] = hugetlb, "sampled"
            figures.setdefault(
                "memory.swap_peak_bytes", (max(largest.swap_bytes, together.swap if together else 0), "sampled")
            )

    def conclude(self, figures: Figures, earlier: Figures, now_s: float) -> None:
        """Once the peaks have been raised by this reading."""
        peak, source = figures.get("memory.peak_bytes", (0, "sampled"))
        level = figures.get("memory.current_bytes", (0,))[0]
        if (charged := figures.get("memory.charged_peak_bytes")) and charged[1] == "sampled":
            figures["memory.charged_peak_bytes"] = max(charged[0], peak), "sampled"
        if source == "sampled":
            self._date(figures, earlier, peak, level, now_s)
        if "memory.current_bytes" in figures:
            highest, kind = figures.get("memory.interval_peak_bytes", figures["memory.current_bytes"])
            highest = max(highest, level, peak if peak > earlier.get("memory.peak_bytes", (0,))[0] else 0)
            for key in ("memory.interval_peak_bytes", "memory.point_peak_bytes"):
                self._since[key] = max(self._since.get(key, 0), highest)
                figures[key] = self._since[key], kind

    def _date(self, figures: Figures, earlier: Figures, peak: float, level: float, now_s: float) -> None:
        """A sampled peak has a time only if a reading came near it, or a hook saw nearly all of it."""
        keys = ("memory.peak_at_s", "memory.peak_shared_bytes")
        figures.pop("memory.peak_bound_bytes", None)
        followed = figures.get("memory.followed_peak_bytes", (0,))[0]
        if "memory.peak_at_s" in figures and followed >= _NEAR * peak and followed > 1.01 * self._dated_bytes:
            figures |= {key: (figures[key][0], "sampled") for key in keys if key in figures}
            return
        for key in keys:
            figures.pop(key, None)
        if level >= _NEAR * peak and level > 1.01 * self._dated_bytes:
            self._dated_bytes = level
            figures["memory.peak_at_s"] = now_s, "sampled"
            if shared := figures.get("memory.shared_bytes"):
                figures["memory.peak_shared_bytes"] = shared[0], "sampled"
        elif self._dated_bytes >= _NEAR * peak:
            figures |= {key: earlier[key] for key in keys if key in earlier}

    def carry_on_from(self, earlier: Memory, figures: Figures) -> None:
        """An earlier collector's peak keeps its time until a later one comes near it."""
        if earlier.peak_at_s is not None and (earlier.peak_bytes or 0) >= figures.get("memory.peak_bytes", (0,))[0]:
            self._dated_bytes = earlier.peak_bytes or 0
            figures["memory.peak_at_s"] = earlier.peak_at_s, "sampled"
            figures.pop("memory.peak_shared_bytes", None)
            if earlier.peak_shared_bytes is not None:
                figures["memory.peak_shared_bytes"] = earlier.peak_shared_bytes, "sampled"

    def start_interval(self, of_samples: bool) -> None:
        self._since.pop("memory.point_peak_bytes", None)
        if of_samples:
            self._since.clear()


def _take_kernel_memory(figures: Figures, stat: MemoryStat) -> None:
    """Between readings, page tables show as a charge that nothing else explains."""
    tables = figures.get("memory.kernel_bytes", (0,))[0] if stat.pagetables is None else stat.pagetables  # until 5.11
    parts = (tables, stat.kernel_stack, stat.sock, stat.slab_unreclaimable)
    figures["memory.kernel_bytes"] = sum(filter(None, parts)), "sampled"

    def value(key: str) -> float:
        return figures.get(key, (0,))[0]

    if held := value("memory.gross_peak_bytes"):
        rest = (
            value("memory.charged_peak_bytes") - held - sum(map(value, _MAY_BE_CHARGED)) - (stat.slab_reclaimable or 0)
        )
        if (peak := min(rest, value("processes.peak") * (held // _BYTES_A_TABLE_BYTE + _A_PROCESS_BYTES))) > 0:
            figures["memory.kernel_peak_bytes"] = peak, "sampled"


def _may_have_lazy_pages(stat: MemoryStat) -> bool:
    """Those are anonymous, but on the file lists."""
    listed = sum(filter(None, (stat.inactive_anon, stat.active_anon, stat.unevictable)))
    return (stat.anon or 0) + (stat.shmem or 0) - listed > _LAZY_SIGN_BYTES
