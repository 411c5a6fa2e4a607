"""The memory that a limit has to hold: the peak, and what else is charged beside it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jobacct.collector.core.job_peak import PEAK
from jobacct.collector.core.memory_text import NOTABLE_KERNEL_BYTES, NOTABLE_MAPPED_BYTES
from jobacct.collector.core.record import StepRecord
from jobacct.collector.core.spans import events, highest
from jobacct.collector.core.text import format_bytes
from jobacct.collector.history.jobs import Job

# The limit also has to hold some kernel memory and cache, however small the peak.
LEAST_MARGIN = 64 << 20
SAMPLED_MARGIN = 0.5
_TOUCHED_BYTES_A_SECOND = 4 << 30
_CLEAR_SHARE = 0.8


class Need(NamedTuple):
    """In bytes. What is unknown counts as nothing."""

    peak: int = 0
    carried: int = 0  # in shared memory, from earlier steps
    swap: int = 0
    mapped: int = 0
    hugetlb: int = 0
    tmpfs: int = 0
    kernel: int = 0
    around: int = 0  # what the job held beyond its steps, as Slurm's own processes do
    lazy: int = 0  # how much higher the peak would be with all that it may have left out
    doubt: int = 0  # how much higher an attributed peak may have been, within reason
    sampled: bool = False

    @property
    def total(self) -> int:
        beside = self.swap + self.mapped + self.hugetlb + self.tmpfs + self.kernel
        return self.peak + self.carried + self.around + beside

    @property
    def least(self) -> int:
        """Files need not have been mapped at the peak, and may be the very ones that earlier steps left."""
        return self.total - min(self.mapped, self.peak + self.carried)

    @property
    def maps_files(self) -> bool:
        """More than its programs and libraries."""
        return self.mapped >= NOTABLE_MAPPED_BYTES

    def extras(self) -> list[str]:
        """Each part but the peak, in words."""
        parts = (
            (self.carried, "{} that earlier steps left in shared memory"),
            (self.swap, "{} of swap"),
            (self.mapped, "{} of mapped files"),
            (self.hugetlb, "{} of huge pages"),
            (self.tmpfs, "up to {} of tmpfs files"),
            (self.kernel, "{} of page tables and other kernel memory"),
            (self.around, "{} that the job held outside its steps"),
        )
        return [text.format(format_bytes(size)) for size, text in parts if size]


def listed(texts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(texts[:-1]), *texts[-1:])))


def is_sampled(record: StepRecord) -> bool:
    return record.quality.sources.get(PEAK) == "sampled"


def peak_is_reliable(record: StepRecord) -> bool:
    """Samples miss what happens between them, so a sampled peak needs an upper bound that is near.

    One is the peak of a cgroup around the step. The other is the sum of the processes' peaks, with all the memory that
    could have been touched in the CPU time that no poll saw. Both include mapped files.
    """
    if not is_sampled(record):
        return True
    if (record.memory.tmpfs_bound_bytes or 0) > (record.io.write_bytes or 0) + LEAST_MARGIN / 2:
        return False  # the node's shared memory grew by more than the step wrote, and may or may not be the step's
    held, seen = (record.memory.peak_bytes or 0) + (record.memory.mapped_peak_bytes or 0), record.commands
    bounds: list[float] = [*filter(None, [record.memory.peak_bound_bytes])]
    if record.cpu.total_s is not None and sum(total.count for total in seen) == record.processes.count:
        unseen_s = max(record.cpu.total_s - sum(total.cpu_s or 0 for total in seen), 0)
        each = (total.count * (held if total.peak_rss_bytes is None else total.peak_rss_bytes) for total in seen)
        bounds.append(sum(each) + unseen_s * _TOUCHED_BYTES_A_SECOND)
    return any(bound <= held + max(SAMPLED_MARGIN * held, LEAST_MARGIN) for bound in bounds)


def kept_clear_of(limit: int, record: StepRecord, carried: int = 0) -> bool:
    """Whether all that was charged to it, page cache included, is known to have stayed well below the limit."""
    charged = record.memory.charged_peak_bytes
    is_whole = charged is not None and record.quality.sources.get("memory.charged_peak_bytes") != "sampled"
    return is_whole and (charged or 0) + carried < _CLEAR_SHARE * limit


def need_of(record: StepRecord) -> Need:
    memory = record.memory
    peak, hugetlb, kernel = memory.peak_bytes or 0, memory.hugetlb_peak_bytes or 0, memory.kernel_peak_bytes or 0
    has_doubt = memory.peak_bound_bytes is not None and not is_sampled(record)
    return Need(
        peak=peak,
        swap=memory.swap_peak_bytes or 0,
        mapped=memory.mapped_peak_bytes or 0,
        hugetlb=hugetlb if memory.hugetlb_charged else 0,
        tmpfs=memory.tmpfs_bound_bytes or 0,
        kernel=kernel if kernel >= NOTABLE_KERNEL_BYTES else 0,
        lazy=max((memory.peak_bound_bytes or 0) - peak, 0) if has_doubt else 0,
        doubt=max(min((memory.peak_bound_bytes or 0) - peak, peak // 2), 0) if has_doubt else 0,
        sampled=is_sampled(record),
    )


def together(needs: Iterable[Need]) -> Need:
    *sizes, sampled = map(sum, zip(Need(), *needs, strict=True))
    return Need._make([*sizes, bool(sampled)])


def _left(part: StepRecord) -> int:
    return (part.memory.shared_bytes or 0) + (part.memory.tmpfs_bound_bytes or 0)


class NodeUse(NamedTuple):
    """A job's steps on one node."""

    merged: StepRecord
    parts: list[StepRecord]

    def carried(self) -> list[int]:
        """For each part, what earlier ones still held in shared memory when it began."""
        found = {index: int(carried) for index, starts, carried in events(self.parts, _left) if starts}
        return [found[index] for index in range(len(self.parts))]

    def need(self) -> Need:
        """The merged record adds one step's peak to another's mapped files, even if they never ran together."""
        whole = need_of(self.merged)
        if not all(map(peak_is_reliable, self.parts)):
            return whole
        moment = highest(self.parts, lambda part: need_of(part).total, _left)
        at_once = together([Need(carried=int(moment.carried)), *map(need_of, moment.running)])
        if (measured := self.merged.memory.job_peak_bytes) is None:
            return at_once
        around = measured - (self.merged.memory.peak_bytes or 0) - sum(need_of(part).lazy for part in self.parts)
        return min(at_once, whole, key=lambda need: need.total)._replace(
            around=around * (around >= NOTABLE_KERNEL_BYTES)
        )


def node_uses(job: Job) -> list[NodeUse]:
    uses = {name: NodeUse(merged, []) for name, merged in job.nodes.items()}
    for part in job.parts:
        uses[part.record.node].parts.append(part.record)
    return list(uses.values())
