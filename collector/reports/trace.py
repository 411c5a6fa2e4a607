"""A job in the Trace Event format, which Perfetto opens. Its slices must nest within a track, so each lane is one."""

import json
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

from jobacct.collector.core.devices import used_network
from jobacct.collector.core.ending import start_of, wall_s
from jobacct.collector.core.energy_text import NODE, metered_text
from jobacct.collector.core.record import Process, StepRecord
from jobacct.collector.core.text import printable
from jobacct.collector.history.details import Details
from jobacct.collector.reports import curves
from jobacct.collector.reports.cost import name_of
from jobacct.collector.reports.lanes import Span, in_lanes, spans

_COUNTERS = (
    ("memory", "bytes", curves.levels, "peak_bytes"),
    ("page cache", "bytes", curves.levels, "cache_bytes"),
    ("CPU", "cores", curves.rates, "cpu_s"),
    ("read", "bytes/s", curves.rates, "read_bytes"),
    ("written", "bytes/s", curves.rates, "write_bytes"),
)
_GPU_COUNTERS = (
    ("GPU", "GPUs busy", curves.busy_gpus, "gpu_busy_s"),
    ("GPU memory", "bytes", curves.levels, "gpu_memory_bytes"),
)
_NETWORK_COUNTERS = (
    ("received", "bytes/s", curves.rates, "received_bytes"),
    ("sent", "bytes/s", curves.rates, "sent_bytes"),
)


class TraceWriter:
    """Each record that is added becomes one of the viewer's processes."""

    def __init__(self, stream: IO[bytes], origin_unix_s: float) -> None:
        self._stream = stream
        self._origin = origin_unix_s
        self._ids, self._separator = count(1), b"\n"
        stream.write(b'{"displayTimeUnit":"ms","traceEvents":[')

    def add(self, record: StepRecord, details: Details) -> None:
        for event in self._events(record, details):
            self._stream.write(self._separator + json.dumps(event, separators=(",", ":")).encode())
            self._separator = b",\n"

    def finish(self) -> None:
        self._stream.write(b"\n]}\n")

    def _events(self, record: StepRecord, details: Details) -> Iterator[dict[str, Any]]:
        def stamp(seconds: float) -> int:
            return round((start_of(record) - self._origin + seconds) * 1e6)

        pid = next(self._ids)
        title = printable(f"{record.job}.{record.step} on {record.node}")
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
        for lane in in_lanes(spans(details, wall_s(record))):
            track = {"pid": pid, "tid": next(self._ids)}
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": f"depth {lane[0].depth}, track"}}
            for span in lane:
                start = stamp(span.start_s)
                yield {"ph": "X", **track, "ts": start, "dur": stamp(span.end_s) - start, **_described(span)}
        metered = metered_text(record.energy.scope, record.energy.source)
        power = "node power" if metered == NODE else printable(f"power of {metered}")
        for name, unit, curve, column in (
            *_COUNTERS,
            (power, "watts", curves.power, "node_joules"),
            *(_GPU_COUNTERS if record.gpus else ()),
            *(_NETWORK_COUNTERS if used_network(record) else ()),
        ):
            segments = curve(details.series, column)
            ending = [curves.Segment(last.end_s, last.end_s, 0) for last in segments[-1:]]
            for segment in segments + ending:
                yield {"ph": "C", "name": name, "pid": pid, "ts": stamp(segment.start_s), "args": {unit: segment.value}}


def _described(span: Span) -> dict[str, Any]:
    item = span.item
    keys = ["cpu_s", "peak_rss_bytes", "read_bytes", "write_bytes"]
    keys += ["id", "parent", "pid", "task", "exit_code", "signal"] if isinstance(item, Process) else ["number"]
    args = {key: value for key in keys if (value := getattr(item, key)) is not None}
    if not isinstance(item, Process):
        return {"name": f"{printable(item.comm)} ×{item.number}", "args": args}
    if item.argv:
        args["argv"] = printable(" ".join(item.argv))
    return {"name": printable(name_of(item)), "args": args}
