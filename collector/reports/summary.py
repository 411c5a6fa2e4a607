"""The summary that `run` prints. It is on the launch path, so it uses nothing but the core."""

import shlex
import signal

from jobacct.collector.core.allocation import slurm_level
from jobacct.collector.core.commands import command_name
from jobacct.collector.core.devices import (
    busy_share,
    filesystem_name,
    fullest_gpu_size,
    gpu_label,
    gpu_models,
    gpu_peak_bytes,
    gpu_sum,
    has_gpu_gap,
    is_unused,
    moved_bytes,
    unused_text,
    used_network,
)
from jobacct.collector.core.energy_text import NODE, metered_text
from jobacct.collector.core.memory_text import (
    beside_the_peak,
    holders_text,
    largest_to_blame,
    shared_text,
    shared_to_blame,
)
from jobacct.collector.core.record import Filesystem, Memory, Oom, OomProcess, StepRecord
from jobacct.collector.core.text import UNKNOWN, clipped, exit_text, format_bytes, format_seconds, printable

_COMMANDS_SHOWN = 5
_FILESYSTEMS_SHOWN = 3
_GPUS_NAMED = 8
_NOTABLE_BYTES = 1 << 20  # every program reads its libraries from some file system


def summary(record: StepRecord, attached: bool = False) -> str:
    """The CPU time of what was `attached` to covers its whole life, and the elapsed time does not."""
    rows = [
        ("command", clipped(shlex.join(record.command), 100)),
        ("name", _join(record.name, *(f"{key}={value}" for key, value in record.tags.items()))),
        ("time", _time(record)),
        ("cpu", _cpu(record, attached)),
        ("memory", _memory(record)),
        ("peak", _peak(record.memory)),
        ("besides", _besides(record.memory)),
        *_gpus(record),
        ("i/o", _io(record)),
        *_filesystems(record),
        ("network", _network(record)),
        ("processes", _processes(record)),
        ("energy", _energy(record)),
        ("tasks", _tasks(record)),
        *(_oom(record.oom, record.memory) if record.oom else ()),
        *_commands(record),
        ("measured", _quality(record)),
        *(("note", note) for note in record.quality.notes),
    ]
    lines = [f"jobacct: {record.job}.{record.step} {record.state}{_ending(record)}"]
    lines += [f"  {label:10} {text}" for label, text in rows if text]
    return "".join(printable(line) + "\n" for line in lines)


def _join(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _ending(record: StepRecord) -> str:
    exit, how = record.exit, None
    if exit.signal:
        known = exit.signal in set(signal.Signals)
        how = f"killed by {signal.Signals(exit.signal).name if known else f'signal {exit.signal}'}"
    elif exit.code is not None:
        how = f"exit code {exit.code}"
    return f" ({text})" if (text := _join(record.reason, how)) else ""


def _time(record: StepRecord) -> str:
    suspended = record.suspended_s and f"and {format_seconds(record.suspended_s)} suspended"
    return _join(format_seconds(record.elapsed_s), suspended)


def _cpu(record: StepRecord, attached: bool) -> str:
    cpu = record.cpu
    if cpu.total_s is None:
        return UNKNOWN
    split = "" if cpu.user_s is None else f" (user {format_seconds(cpu.user_s)}, system {format_seconds(cpu.system_s)})"
    busy = "since it began" if attached else record.elapsed_s and f"{cpu.total_s / record.elapsed_s:.2f} CPUs busy"
    return _join(
        format_seconds(cpu.total_s) + split, busy, cpu.throttled_s and f"throttled {format_seconds(cpu.throttled_s)}"
    )


def _memory(record: StepRecord) -> str:
    memory, limit = record.memory, record.limits.mem_bytes
    sampled = record.quality.sources.get("memory.peak_bytes") == "sampled"
    # A peak that no reading came near is one process's peak RSS, which may include a file that it mapped for a moment.
    doubt = "about " if memory.peak_at_s is None and memory.peak_processes else "at least "
    peak = f"peak {doubt * sampled}{format_bytes(memory.peak_bytes)}"
    return _join(
        peak + (f" of {format_bytes(limit)}" if limit else ""),
        memory.peak_bound_bytes and f"at most {format_bytes(memory.peak_bound_bytes)}",
        memory.charged_peak_bytes and f"{format_bytes(memory.charged_peak_bytes)} with page cache and kernel memory",
    )


def _peak(memory: Memory) -> str:
    when = "" if memory.peak_at_s is None else f"at {format_seconds(memory.peak_at_s)}"
    holders = holders_text(memory)
    return "; ".join(filter(None, (_join(when, shared_text(memory)), holders and f"largest: {holders}")))


def _besides(memory: Memory) -> str:
    kinds = beside_the_peak(memory)
    return _join(*(f"{name} {'up to ' * (name == 'tmpfs files')}{format_bytes(size)}" for name, size in kinds))


def _gpus(record: StepRecord) -> list[tuple[str, str]]:
    if not (gpus := record.gpus):
        return []
    used = [gpu for gpu in gpus if not is_unused(gpu)]
    if not used:
        return [("gpu", f"{gpu_models(gpus)}: {unused_text(record)}")]
    share, peak, joules = busy_share(used, record), gpu_peak_bytes(used), gpu_sum(used, "joules")
    busy = f"busy {'at least ' * (share is not None and has_gpu_gap(record))}{format_seconds(gpu_sum(used, 'busy_s'))}"
    if share is not None:
        shares = [busy_share([gpu], record) or 0 for gpu in used]
        low, high = f"{min(shares):.0%}", f"{max(shares):.0%}"
        busy += f" ({low if low == high else f'{low} to {high}'}{' each' * (len(used) > 1)})"
    size = fullest_gpu_size(used)
    memory = f"peak {format_bytes(peak)}" + f" of {format_bytes(size)}" * bool(size) + " on one" * (len(used) > 1)
    figures = _join(busy, peak is not None and memory, joules is not None and f"{joules:,.1f} J")
    unused = [gpu_label(gpu) for gpu in gpus if is_unused(gpu)]
    names = _join(*unused[:_GPUS_NAMED], len(unused) > _GPUS_NAMED and "...")
    idle = f"{len(unused)} {unused_text(record)}: GPU {names}"
    return [("gpu", f"{gpu_models(gpus)}: {figures}"), ("", idle * bool(unused))]


def _io(record: StepRecord) -> str:
    io = record.io
    text = f"read {format_bytes(io.read_bytes)}, wrote {format_bytes(io.write_bytes)}"
    if _io_is_sampled(record) and _misses_processes(record):
        text = f"read at least {format_bytes(io.read_bytes)}, wrote at least {format_bytes(io.write_bytes)}"
    if io.block_read_bytes or io.block_write_bytes:
        text += f" (disk: read {format_bytes(io.block_read_bytes)}, wrote {format_bytes(io.block_write_bytes)})"
    return text


def _io_is_sampled(record: StepRecord) -> bool:
    return record.quality.sources.get("io.write_bytes") == "sampled"


def _misses_processes(record: StepRecord) -> bool:
    """Otherwise sampled I/O lacks only what calls such as splice moved, which few programs make."""
    quality = record.quality
    return quality.sources.get("processes.count", "sampled") == "sampled" or not quality.complete


def _filesystems(record: StepRecord) -> list[tuple[str, str]]:
    notable = [one for one in record.io.filesystems or () if moved_bytes(one) >= _NOTABLE_BYTES]
    lines = list(map(_filesystem, notable[:_FILESYSTEMS_SHOWN]))
    if rest := notable[_FILESYSTEMS_SHOWN:]:
        lines.append(f"{len(rest)} more: {format_bytes(sum(map(moved_bytes, rest)))} in all")
    return [("" if index else "files", line) for index, line in enumerate(lines)]


def _filesystem(one: Filesystem) -> str:
    kind = f" ({clipped(one.type, 20)})" if one.mount and one.type else ""
    sizes = f"read {format_bytes(one.read_bytes)}, wrote {format_bytes(one.write_bytes)}"
    return f"{clipped(filesystem_name(one), 60)}{kind}: {sizes}"


def _network(record: StepRecord) -> str:
    sent, received = record.network.sent_bytes, record.network.received_bytes
    return f"sent {format_bytes(sent)}, received {format_bytes(received)}" if used_network(record) else ""


def _processes(record: StepRecord) -> str:
    count, peak = record.processes.count, record.processes.peak
    if count is None:
        return UNKNOWN
    sampled = record.quality.sources.get("processes.count") == "sampled"
    return _join(f"{'at least ' if sampled else ''}{count:,}", count > 1 and peak and f"{peak:,} at once")


def _energy(record: StepRecord) -> str:
    energy = record.energy
    if energy.node_joules is None:
        return ""
    share = "" if energy.joules is None else f"{energy.joules:,.1f} J of "
    whole, metered = f"{energy.node_joules:,.1f} J", metered_text(energy.scope, energy.source)
    whole = f"the node's {whole}" if metered == NODE else f"{whole} used by {metered}"
    is_short = energy.coverage is not None and energy.coverage < 0.99
    return f"{'at least ' * is_short}{share}{whole} ({energy.source})"


def _tasks(record: StepRecord) -> str:
    if len(record.tasks) < 2:
        return ""
    busiest = max(record.tasks, key=lambda task: task.cpu.total_s or 0)
    largest = max(record.tasks, key=lambda task: task.memory.peak_bytes or 0)
    failed = [task for task in record.tasks if task.exit.failed]
    named = "; ".join(f"rank {task.task_id}: {exit_text(task.exit.code, task.exit.signal)}" for task in failed[:3])
    return _join(
        len(record.tasks),
        failed and f"{len(failed)} failed ({named}{'; ...' * (len(failed) > 3)})",
        f"most CPU in rank {busiest.task_id} ({format_seconds(busiest.cpu.total_s)})",
        f"most memory in rank {largest.task_id} ({format_bytes(largest.memory.peak_bytes)})",
    )


def _oom(oom: Oom, memory: Memory) -> list[tuple[str, str]]:
    def named(process: OomProcess) -> str:
        return f"{process.comm}[{process.pid}] ({format_bytes(process.rss_bytes)})"

    size = f" of {format_bytes(oom.limit_bytes)}" if oom.limit_bytes else ""
    causes = {
        "step": f"the step passed its memory limit{size}; ask for more with --mem",
        "vsize": f"the step passed its virtual memory limit{size}; raise --vsize-factor or --mem",
        "node": "the node ran out of memory",
        None: "the node, or a limit outside cgroup v2, ran out of memory",
    }
    if level := slurm_level(oom.limit):
        causes[oom.limit] = f"Slurm's {level} passed its memory limit{size}; give sbatch or srun a higher --mem"
    rows = [("cause", causes.get(oom.limit) or f"the enclosing cgroup {oom.limit} passed its limit{size}")]
    if blame := shared_to_blame(oom, memory):
        rows.append(("", blame))
    for victim in oom.victims[:3]:
        family = f", child of {' < '.join(victim.ancestors)}" if victim.ancestors else ""
        rows.append(("killed", f"{named(victim)} by the {oom.enforced_by}{family}"))
    return [*rows, ("largest", _join(*map(named, largest_to_blame(oom, memory))))]


def _commands(record: StepRecord) -> list[tuple[str, str]]:
    commands = record.commands[:_COMMANDS_SHOWN]
    if sum(command.count for command in commands) < 2:
        return []
    names = [printable(command_name(command.comm, command.script)) for command in commands]
    width = max(map(len, names))
    counts = max(len(f"{command.count:,}") for command in commands)
    return [
        (
            "" if index else "costliest",
            f"{names[index]:{width}} {command.count:{counts + 1},}x {format_seconds(command.cpu_s):>9} CPU"
            f"  largest {format_bytes(command.peak_rss_bytes)}",
        )
        for index, command in enumerate(commands)
    ]


def _quality(record: StepRecord) -> str:
    quality = record.quality
    source = quality.sources.get("memory.peak_bytes")
    lost = quality.lost_events
    bounded = ["i/o"] * (_io_is_sampled(record) and not _misses_processes(record))
    bounded += ["network"] * (used_network(record) and quality.sources.get("network.received_bytes") == "sampled")
    return _join(
        f"by {quality.tracker}",
        source and f"memory peak {source}",
        bounded and f"{' and '.join(bounded)} a lower bound",
        lost is not None and f"{f'{lost:,} events' if lost else 'no event'} lost",
        f"collector CPU {format_seconds(quality.collector_cpu_s)}",
    )
