"""The service's Prometheus metrics (docs/metrics.md). A figure that is unknown has no sample."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import get_args

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.energy_text import metered_text
from jobacct.collector.core.figures import COUNTERS, FIGURES
from jobacct.collector.core.identity import SLURMS_OWN_STEPS
from jobacct.collector.core.record import LIVE_STATES, NodeState, StepRecord
from jobacct.collector.core.text import printable
from jobacct.collector.energy.meter import Reading
from jobacct.collector.host.users import user_name
from jobacct.collector.service import device_metrics
from jobacct.collector.service.daemon import Service
from jobacct.collector.service.discover import limits_of
from jobacct.collector.service.slurm_step import NodeJob

MOST_STEPS = 1024
MOST_TASKS = 1024
MOST_DEVICES = 4096
_REFRESH_S = 4.0


# A name without its unit and kind, which follow from the figure; the figure's key; and the help.
_OF_TASKS = (
    ("cpu", "cpu.total_s", "CPU time"),
    ("memory", "memory.current_bytes", "Anonymous and shared memory"),
    ("memory_peak", "memory.peak_bytes", "Most anonymous and shared memory at one instant"),
    ("read", "io.read_bytes", "Bytes read through system calls"),
    ("written", "io.write_bytes", "Bytes written through system calls"),
)
_OF_STEPS = (
    *_OF_TASKS,
    ("cpu_system", "cpu.system_s", "CPU time in the kernel"),
    ("cpus", "limits.cpus", "CPUs allocated"),
    ("memory_limit", "limits.mem_bytes", "Memory limit"),
    ("major_faults", "memory.major_faults", "Major page faults"),
    ("oom_kills", "memory.oom_kills", "Processes killed for want of memory"),
    ("block_read", "io.block_read_bytes", "Bytes read from block devices"),
    ("block_written", "io.block_write_bytes", "Bytes written to block devices"),
    ("processes", "processes.running", "Processes running"),
    ("processes_started", "processes.count", "Processes started"),
    ("cpu_stall", "pressure.cpu_some_s", "Time in which some process waited for a CPU"),
    ("memory_stall", "pressure.memory_some_s", "Time in which some process waited for memory"),
    ("io_stall", "pressure.io_some_s", "Time in which some process waited for I/O"),
    ("energy", "energy.joules", "Share of the metered energy"),
    ("network_sent", "network.sent_bytes", "Bytes sent by TCP and UDP"),
    ("network_received", "network.received_bytes", "Bytes received by TCP and UDP"),
)
_COUNTS = {
    "messages": ("plugin_messages_total", "Messages from the SPANK plugin"),
    "missed": ("steps_missed_total", "Steps that ended before they could be followed"),
    "incomplete": ("steps_incomplete_total", "Ended steps of which a part went unobserved"),
    "lost_events": ("lost_events_total", "Process events that ended steps lost"),
    "faults": ("faults_total", "Errors of the service's own, which its log names"),
}

_Add = Callable[[str, str, float | None], None]


class _Families(dict[str, Metric]):
    def adder(self, prefix: str, **labels: str) -> _Add:
        def add(name: str, help: str, value: float | None) -> None:
            if value is not None:
                if (full := prefix + name) not in self:
                    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    self[full] = kind(full, f"{help}.")
                self[full].add_sample(full, labels, value)

        return add


class NodeMetrics:
    """A prometheus_client collector of what anybody may see. It tells no totals even of a node's only job."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        service, families = self._service, _Families()
        reading, add = service.meter.read(), families.adder("jobacct_node_")
        add("power_watts", f"The power of {_metered(reading)}", reading.watts)
        add("energy_coverage_ratio", "Share of the service's time that the meter covered", reading.coverage)
        add = families.adder("jobacct_service_")
        add("steps", "Steps that are being followed", len(service.steps))
        add("watching", "1 if inotify covers all of Slurm's cgroups, 0 if they are polled", not service.tree.blind)
        add("spool_unsent", "Ended steps that wait for the shared spool folder", service.sender.unsent("spool"))
        add("hub_unsent", "Ended steps that wait for the hub", service.sender.unsent("hub"))
        add("hub_refused_total", "Ended steps that the hub will not take", service.sender.refused("hub"))
        for kind in ("spool", "hub"):
            help = f"Unix time at which the {kind} last took a step from this node"
            add(f"{kind}_delivery_time_seconds", help, service.sender.delivered_unix_s(kind))
        add("reload_ok", "0 if the latest reload was refused", not service.reload_refused)
        families.adder("jobacct_service_", version=service.version)("info", "The release that runs", 1)
        for key, (name, help) in _COUNTS.items():
            add(name, help, service.counts[key])
        for state in get_args(NodeState):
            if state not in LIVE_STATES:
                add = families.adder("jobacct_service_", state=state)
                add("steps_ended_total", "Steps recorded, by final state", service.ended[state])
        yield from families.values()
        yield from self._process.collect()


class JobMetrics:
    """A prometheus_client collector of everything."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._node = NodeMetrics(service)

    def collect(self) -> Iterator[Metric]:
        families, began = _Families(), time.monotonic()
        steps = list(self._service.steps.values())
        # Two nodes in one kernel, or a requeued job, can give one id twice, which Prometheus refuses.
        shown: dict[tuple[str, str, str], StepRecord] = {}
        jobs: dict[tuple[str, str], tuple[NodeJob, list[StepRecord]]] = {}
        for followed in steps[:MOST_STEPS]:
            if time.monotonic() < began + _REFRESH_S:
                followed.refresh()
            if record := followed.record:
                shown[record.node, record.job, record.step] = record
                jobs.setdefault((record.node, record.job), (followed.job, []))[1].append(record)
        omitted, room = max(len(steps) - MOST_STEPS, 0), MOST_TASKS
        for (node, job_id, step), record in shown.items():
            add = families.adder("jobacct_step_", node=node, jobid=job_id, step=step)
            _add_all(add, _OF_STEPS, record)
            add("start_time_seconds", "Unix time of the start", record.start_unix_s)
            tasks = {usage.task_id: usage for usage in record.tasks}
            if len(tasks) > room:
                omitted += len(tasks)
                continue
            room -= len(tasks)
            for rank, usage in tasks.items():
                add = families.adder("jobacct_task_", node=node, jobid=job_id, step=step, task=str(rank))
                _add_all(add, _OF_TASKS, usage)
        for (node, job_id), (job, records) in jobs.items():
            with contextlib.suppress(FileNotFoundError), contextlib.closing(Cgroup(job.folder)) as cgroup:
                _add_job(families, {"node": node, "jobid": job_id}, job, records, cgroup)
        omitted += _add_devices(families, list(shown.values()))
        families.adder("jobacct_service_")(
            "omitted", "Steps, tasks and devices left out of this scrape, to bound its size", omitted
        )
        reading = self._service.meter.read()
        if reading.source:
            add = families.adder("jobacct_node_", source=printable(reading.source), scope=reading.scope or "")
            add("energy_meter_info", "The energy meter, and what it covers", 1)
        for use in ("steps", "other", "idle"):  # where one job runs, the first is its energy
            add = families.adder("jobacct_node_", use=use)
            help = f"The energy of {_metered(reading)}, by what used it"
            add("energy_joules_total", help, getattr(reading, f"{use}_joules"))
        yield from families.values()
        yield from self._node.collect()


def _metered(reading: Reading) -> str:
    return metered_text(reading.scope, reading.source)


def _add_devices(families: _Families, records: list[StepRecord]) -> int:
    """Jobs come before steps, so that jobstats' series are the last to be left out. Returns how many were."""
    jobs = defaultdict(list)
    for record in records:
        jobs[record.node, record.job].append(record)
    found = [
        ({"node": node, "jobid": job}, series)
        for (node, job), steps in jobs.items()
        for series in device_metrics.of_job(steps)
    ]
    for record in records:
        ids = {"node": record.node, "jobid": record.job, "step": record.step}
        found += ((ids, series) for series in device_metrics.of_step(record))
    for ids, series in found[:MOST_DEVICES]:
        add = families.adder(series.prefix, **ids, **series.labels)
        for value in series.values:
            add(*value)
    return len(found[MOST_DEVICES:])


def _add_all(add: _Add, series: tuple[tuple[str, str, str], ...], source: object) -> None:
    for name, key, help in series:
        unit = "" if FIGURES[key].unit == "count" else f"_{FIGURES[key].unit}"
        add(name + unit + "_total" * (key in COUNTERS), help, attrgetter(key)(source))


def _add_job(families: _Families, ids: dict[str, str], job: NodeJob, records: list[StepRecord], cgroup: Cgroup) -> None:
    """From the job's own cgroup, which remembers ended steps, and holds their slurmstepds too."""
    cpu, memory = readers.read_cpu_stat(cgroup), readers.read_memory_stat(cgroup)
    total_s, user_s, system_s = (None if usec is None else usec / 1e6 for usec in cpu[:3])
    limits, uid = limits_of([job.folder], None), records[0].uid or 0
    for own in (record.limits for record in records if record.step in SLURMS_OWN_STEPS):  # srun's may have only a part
        limits.cpus, limits.mem_bytes = limits.cpus or own.cpus, limits.mem_bytes or own.mem_bytes
    user = printable(records[0].user or user_name(uid) or str(uid))
    held = None if memory.anon is None else memory.anon + (memory.shmem or 0)

    families.adder("jobacct_job_", **ids, uid=str(uid), user=user)("info", "The job's owner", 1)
    add = families.adder("jobacct_job_", **ids)
    add("cpu_seconds_total", "CPU time", total_s)
    add("cpus", "CPUs allocated", limits.cpus)
    add("memory_bytes", "Anonymous and shared memory", held)
    add("memory_limit_bytes", "Memory limit", limits.mem_bytes)
    add("energy_joules_total", "Share of the metered energy", job.joules())

    # The names of jobstats' exporter. Its queries select step="" and task="", which also match absent labels.
    families.adder("cgroup_", **ids, uid=str(uid), username=user)("info", "The job's owner", 1)
    add = families.adder("cgroup_", **ids)
    add("uid", "The job's owner", uid)
    add("cpu_total_seconds", "CPU time", total_s)
    add("cpu_user_seconds", "CPU time in user space", user_s)
    add("cpu_system_seconds", "CPU time in the kernel", system_s)
    add("cpus", "CPUs allocated", limits.cpus)
    add("memory_total_bytes", "Memory limit, or else the node's memory", limits.mem_bytes or _ram_bytes())
    add("memory_rss_bytes", "Anonymous memory", memory.anon)
    add("memory_shmem_bytes", "Shared memory", memory.shmem)
    add("memory_cache_bytes", "Page cache, with shared memory", memory.file)
    add("memory_used_bytes", "All the memory charged", readers.read_number(cgroup, "memory.current"))
    add("memory_fail_count", "Times that the memory limit could not be kept", readers.read_memory_events(cgroup).oom)


def _ram_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
