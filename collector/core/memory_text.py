"""What is known about a memory peak, in words, for the summary and the reports alike. Nothing is escaped yet."""

from collections import defaultdict

from jobacct.collector.core.commands import command_name
from jobacct.collector.core.record import MOST_PEAK_PROCESSES, Memory, Oom, OomProcess
from jobacct.collector.core.text import format_bytes

# Every program maps itself and its libraries, and has page tables, so less than this says nothing about a job.
NOTABLE_MAPPED_BYTES = NOTABLE_KERNEL_BYTES = 16 << 20
_NOTABLE_BYTES = 1 << 20
_MOST_HOLDERS = 3


def holders_text(memory: Memory) -> str:
    """The largest commands at the peak, by resident size. Empty if they are unknown."""
    sizes, last = defaultdict(list), ""
    for process in memory.peak_processes or ():
        sizes[last := command_name(process.comm, process.script)].append(process.rss_bytes)
    ranked = sorted(sizes.items(), key=lambda item: -sum(filter(None, item[1])))
    named, is_cut = [], len(memory.peak_processes or ()) >= MOST_PEAK_PROCESSES
    for name, each in ranked[:_MOST_HOLDERS]:
        largest = max(filter(None, each), default=None)
        if len(each) == 1:
            named.append(name + (f" ({format_bytes(largest)})" if largest else ""))
        else:  # they may share pages, so their sum would mislead
            count = f"{len(each)}{' or more' * (is_cut and name == last)}"
            named.append(f"{count} x {name}" + (f" (up to {format_bytes(largest)} each)" if largest else ""))
    return ", ".join(named + ["others"] * (len(ranked) > _MOST_HOLDERS))


def shared_text(memory: Memory) -> str:
    """Empty unless a tenth of the peak was shared."""
    shared = memory.peak_shared_bytes or 0
    is_notable = shared >= max(_NOTABLE_BYTES, 0.1 * (memory.peak_bytes or 0))
    return f"{format_bytes(shared)} in tmpfs files or shared memory" if is_notable else ""


def shared_to_blame(oom: Oom | None, memory: Memory) -> str:
    """Empty unless most of the peak was shared. The process that dies is then seldom the one that filled the memory."""
    if (oom and oom.limit == "vsize") or not 2 * (memory.peak_shared_bytes or 0) > (memory.peak_bytes or 0) > 0:
        return ""
    size = format_bytes(memory.peak_shared_bytes)
    return f"most of the peak, {size}, was files in /dev/shm or another tmpfs, or shared memory"


def largest_to_blame(oom: Oom, memory: Memory) -> list[OomProcess]:
    """Where shared memory was the cause, only processes that held a tenth of the peak."""
    least = 0.1 * (memory.peak_bytes or 0) if shared_to_blame(oom, memory) else 0
    return [process for process in oom.largest if (process.rss_bytes or 0) >= least]


def beside_the_peak(memory: Memory) -> list[tuple[str, int]]:
    """The name and size of each kind of memory that the peak leaves out, unless it is tiny."""
    kinds = (
        ("mapped files", memory.mapped_peak_bytes, NOTABLE_MAPPED_BYTES),
        ("huge pages", memory.hugetlb_peak_bytes, _NOTABLE_BYTES),
        ("swap", memory.swap_peak_bytes, _NOTABLE_BYTES),
        ("kernel memory", memory.kernel_peak_bytes, NOTABLE_KERNEL_BYTES),
        ("tmpfs files", memory.tmpfs_bound_bytes, _NOTABLE_BYTES),
    )
    return [(name, size) for name, size, least in kinds if size and size >= least]
