"""The metrics of GPUs and file systems, which have a series for each device (docs/metrics.md)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jobacct.collector.core.devices import gpu_sum
from jobacct.collector.core.figures import sum_filesystems
from jobacct.collector.core.record import Gpu, StepRecord
from jobacct.collector.core.text import clipped, printable

_MOST_FILESYSTEMS = 16
_LONGEST_LABEL = 200


class DeviceSeries(NamedTuple):
    """Those of one device that share a prefix and labels."""

    prefix: str
    labels: dict[str, str]
    values: list[tuple[str, str, float | None]]  # each with its name and help


def _label(value: object) -> str:
    return "" if value is None else clipped(printable(str(value)), _LONGEST_LABEL)


def _by_gpu(records: Sequence[StepRecord]) -> dict[str, list[Gpu]]:
    found = defaultdict(list)
    for gpu in (gpu for record in records for gpu in record.gpus or ()):
        found[_label(gpu.uuid)].append(gpu)
    return found


def of_step(record: StepRecord) -> Iterator[DeviceSeries]:
    for uuid, uses in _by_gpu([record]).items():
        figures = (
            ("busy_seconds_total", "Time for which the step kept the GPU busy", "busy_s"),
            ("memory_bytes", "GPU memory that the step holds", "memory_bytes"),
            ("memory_peak_bytes", "Most GPU memory that the step has held", "memory_peak_bytes"),
            ("energy_joules_total", "The step's share of the GPU's energy", "joules"),
        )
        values = [(name, help, gpu_sum(uses, key)) for name, help, key in figures]
        yield DeviceSeries("jobacct_step_gpu_", {"uuid": uuid}, values)
    labelled = (replace(one, mount=_label(one.mount), type=_label(one.type)) for one in record.io.filesystems or ())
    for one in sum_filesystems(labelled)[:_MOST_FILESYSTEMS]:  # two can come to the same labels
        values = [
            ("read_bytes_total", "Bytes read from the file system's regular files", one.read_bytes),
            ("written_bytes_total", "Bytes written to the file system's regular files", one.write_bytes),
        ]
        yield DeviceSeries("jobacct_step_filesystem_", {"mount": one.mount or "", "fstype": one.type or ""}, values)


def of_job(records: Sequence[StepRecord]) -> Iterator[DeviceSeries]:
    """Each GPU once, summed over the running steps that list it. Jobs that share one each get their own part."""
    job, uid = records[0].job, records[0].uid or 0
    for uuid, uses in _by_gpu(records).items():
        gpu, percent = uses[0], gpu_sum(uses, "busy_percent")
        percent = None if percent is None else min(percent, 100)
        held, watts = gpu_sum(uses, "memory_bytes"), gpu_sum(uses, "watts")
        celsius = next((use.celsius for use in uses if use.celsius is not None), None)
        given = [use.allocated for use in uses if use.allocated is not None]
        index, name, instance = _label(gpu.index), _label(gpu.name), _label(gpu.instance)
        yield DeviceSeries(
            "jobacct_job_gpu_",
            {"uuid": uuid, "gpu": index, "mig": instance, "model": name},
            [
                ("allocated", "1 if the scheduler gave the job this GPU", any(given) if given else None),
                ("busy_ratio", "How busy the job keeps the GPU", None if percent is None else percent / 100),
                ("memory_bytes", "GPU memory that the job holds", held),
                ("memory_size_bytes", "The GPU's memory", gpu.memory_total_bytes),
                ("power_watts", "The job's share of the GPU's power", watts),
            ],
        )
        # The names of jobstats' exporter. Its client joins them on all their labels, and tells GPUs by minor_number.
        minor = index if gpu.minor is None else str(gpu.minor)
        labels = {"uuid": uuid, "ordinal": index, "minor_number": minor, "name": name, "GPU_I_ID": instance}
        yield DeviceSeries(
            "nvidia_gpu_",
            {**labels, "userid": str(uid)},
            [
                ("duty_cycle", "How busy the job keeps the GPU, in percent", percent),
                ("memory_used_bytes", "GPU memory that the job holds", held),
                ("memory_total_bytes", "The GPU's memory", gpu.memory_total_bytes),
                ("power_usage_milliwatts", "The job's share of the GPU's power", watts and watts * 1000),
                ("temperature_celsius", "The GPU's temperature", celsius),
                ("jobId", "The job's id", int(job) if job.isdecimal() else None),
                ("jobUid", "The job's owner", uid),
            ],
        )
