"""A job's report as one HTML page, with no script and nothing to fetch."""

from typing import Any

from jobacct.collector.core.ending import wall_s
from jobacct.collector.core.identity import job_label
from jobacct.collector.core.record import StepRecord
from jobacct.collector.history.details import Details
from jobacct.collector.reports import charts, device_tables, figures
from jobacct.collector.reports.analysis import Analysis
from jobacct.collector.reports.cost import name_of
from jobacct.collector.reports.lanes import spans
from jobacct.collector.reports.templates import templates_of
from jobacct.collector.reports.timeline import timeline
from jobacct.collector.reports.tree_text import bytes_cell, seconds_cell

_COLOURS = 7
_MOST_COMMANDS = 15
_MOST_FILESYSTEMS = 12
_MOST_STEPS = 200


def _panel(record: StepRecord, details: Details) -> dict[str, Any]:
    last_s = charts.duration(record, details)
    all_spans = spans(details, wall_s(record))
    return {
        "record": record,
        "charts": charts.charts(record, details, all_spans, last_s),
        "names": {name_of(span.item) for span in all_spans},
        "timeline": timeline(all_spans, last_s),
        "chart_ticks": charts.time_ticks(last_s, 7),
        "timeline_ticks": charts.time_ticks(last_s, 12),
        "sampling": charts.sampling_text(details),
    }


def render_page(analysis: Analysis) -> str:
    environment = templates_of("reports")
    environment.filters.update(seconds=seconds_cell, bytes=bytes_cell, name=name_of, grouped="{:,}".format)
    job, commands = analysis.job, analysis.commands
    return environment.get_template("page.html.j2").render(
        analysis=analysis,
        figures=figures,
        total=job.total,
        label=job_label(job.total),
        steps=[step.record for step in job.steps.values()][:_MOST_STEPS],
        gpus=device_tables.gpu_table(job.total),
        squares=device_tables.gpu_squares(job.total),
        filesystems=device_tables.filesystem_table(job.total, _MOST_FILESYSTEMS),
        panels=[_panel(record, details) for record, details in analysis.detailed],
        commands=commands.top(_MOST_COMMANDS),
        all_cpu_s=max(commands.cgroup_cpu_s or 0, commands.total.cpu_s or 0),
        colours={name_of(cost): f"c{index}" for index, cost in enumerate(commands.ranked()[:_COLOURS])},
    )
