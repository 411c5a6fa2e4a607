"""Between jobacct's own records and the accounting record."""

from collections.abc import Sequence
from dataclasses import replace

from jobacct.collector.core.record import Cpu, Energy, Io, Memory, Quality, StepRecord, Usage
from jobacct.collector.core.slurm import tres
from jobacct.collector.core.slurm.gpu_tres import GPU_TRES, gpu_use
from jobacct.collector.core.slurm.record import AcctRecord, Extreme, Tally, TresUsage, add, microseconds, seconds
from jobacct.collector.core.slurm.tres import DISK, ENERGY, MEM, PAGES, VMEM, Tres


def from_usage(usage: Usage, *, live: bool = False, tres_table: Sequence[Tres] | None = None) -> AcctRecord:
    """One task's record. Its totals of memory and GPU use are the current values if `live`, and otherwise the peaks."""
    return _task_record(usage, AcctRecord.new(usage.task_id, usage.node_id, tres_table), live, None)


def _task_record(usage: Usage, empty: AcctRecord, live: bool, elapsed_s: float | None) -> AcctRecord:
    use = gpu_use(usage.gpus, elapsed_s)
    of_gpus = {(row.id, "input"): use.of(row.label) for row in empty.tres_table or () if row.label in GPU_TRES}

    def tally(slot: TresUsage, direction: tres.Direction) -> Tally:
        now, highest = of_gpus.get((slot.id, direction)) or (
            tres.task_figure(usage, slot.id, direction, current=current) for current in (True, False)
        )
        peak = slot.input.max._replace(value=highest)
        return Tally(peak, peak, now if live else highest)

    record = AcctRecord(
        user_us=microseconds(usage.cpu.user_s),
        system_us=microseconds(usage.cpu.system_s),
        cpu_frequency_khz=usage.cpu.frequency_khz,
        usage=tuple(TresUsage(slot.id, tally(slot, "input"), tally(slot, "output")) for slot in empty.usage),
        tres_table=empty.tres_table,
    )
    return record if usage.node_joules is None else record.with_energy(round(usage.node_joules))


def from_step(step: StepRecord, *, tres_table: Sequence[Tres] | None = None) -> AcctRecord:
    """The aggregate of the step's tasks, with the step's own CPU times and energy."""
    live, record = tres.is_live(step), AcctRecord.new(tres=tres_table)
    if not step.tasks:
        whole = Usage(cpu=step.cpu, memory=step.memory, io=step.io, gpus=step.gpus)
        record = _task_record(whole, record, live, step.elapsed_s)
    for task in step.tasks:
        empty = AcctRecord.new(task.task_id, task.node_id, tres_table)
        record = add(record, _task_record(task, empty, live, step.elapsed_s))
    if step.cpu.user_s is not None and step.cpu.system_s is not None:
        record = replace(record, user_us=microseconds(step.cpu.user_s), system_us=microseconds(step.cpu.system_s))
    if step.cpu.frequency_khz is not None:  # readers divide by the tasks, and then get the mean weighted by CPU time
        record = replace(record, cpu_frequency_khz=step.cpu.frequency_khz * max(len(step.tasks), 1))
    energy = TresUsage(ENERGY, *(_energy_tally(step, direction) for direction in tres.DIRECTIONS))
    usage = tuple(energy if slot.id == ENERGY else slot for slot in record.usage)
    return replace(record, energy_joules=energy.input.total, usage=usage)


def _energy_tally(step: StepRecord, direction: tres.Direction) -> Tally:
    value = tres.step_energy(step, direction)
    if value is None or tres.spans_nodes(step):
        return Tally(total=value)
    extreme = Extreme(value, step.tasks[0].node_id if step.tasks else None)
    return Tally(extreme, extreme, value)


def to_step(record: AcctRecord) -> StepRecord:
    """The totals as a step record. An accounting record has no names, times, tasks or state."""
    user_us, system_us = record.user_us, record.system_us
    if not (user_us or system_us) and record.tres(tres.CPU).input.total is None:  # the wire has 0 for unknown times
        user_us = system_us = None
    total_us = None if user_us is None or system_us is None else user_us + system_us
    return StepRecord(
        state="LOST",
        cpu=Cpu(seconds(user_us), seconds(system_us), seconds(total_us)),
        memory=Memory(
            peak_bytes=record.tres(MEM).input.total,
            virtual_peak_bytes=record.tres(VMEM).input.total,
            major_faults=record.tres(PAGES).input.total,
        ),
        io=Io(record.tres(DISK).input.total, record.tres(DISK).output.total),
        energy=Energy(node_joules=record.energy_joules or None),  # 0 J is Slurm's figure for no meter
        quality=Quality(
            notes=[
                "from a packed record, which does not say how its step ended; memory.peak_bytes and "
                "memory.virtual_peak_bytes are sums of its tasks' peaks, which need not have coincided"
            ]
        ),
    )
