"""Usage as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator
from functools import partial

from jobacct.collector.core.text import clipped
from jobacct.collector.reports.figures import Headline, energy_text
from jobacct.collector.reports.templates import templates_of
from jobacct.collector.usage import bars, text
from jobacct.collector.usage.answer import Row
from jobacct.collector.usage.overview import Overview
from jobacct.collector.usage.question import EFFICIENCIES, Question

_MOST_ROWS = 200
_FILTERS = {"uids": "uid", "jobs": "job", "states": "state", "names": "name", "nodes": "node", "accounts": "account"}
_FILTERS |= {"partitions": "partition", "qos": "QOS", "clusters": "cluster"}
_TITLES = {"cpu_s": "CPU time", "memory_byte_s": "memory", "gpu_s": "GPU time"}


def render_usage(found: Overview) -> str:
    environment = templates_of("usage", "reports")
    rows, columns = found.parts["rows"][:_MOST_ROWS], text.columns_for(found.total, "job" in found.question.by)
    return environment.get_template("usage.html.j2").render(
        found=found,
        text=text,
        filters=list(_filters(found.question)),
        headlines=list(_headlines(found.total)),
        charts=[*filter(None, (bars.over_time(found), bars.spread_of_peaks(found)))],
        rows=rows,
        resources=list(_resources(rows)),
        amount=partial(_amount, total=found.total),
        columns=columns,
        wasteful=list(_wasteful(found)),
        suggestions=[row for row in found.parts["suggestions"] if text.request_words(row)],
    )


def _filters(question: Question) -> Iterator[str]:
    for field, word in _FILTERS.items():
        if items := getattr(question, field):
            yield clipped(f"{word} {', '.join(map(str, items))}", 120)
    yield from (f"{key}={value}" for key, value in (question.tags or {}).items())
    for word, counts in (("nodes", question.node_counts), ("CPUs", question.cpu_counts)):
        if counts:
            yield f"{' to '.join(map(str, dict.fromkeys(counts)))} {word}"


def _amount(resource: str, amount: float | None, total: Row) -> str:
    if amount is None:
        return text.ABSENT
    unit, size = text.time_unit(total)
    if resource != "memory_byte_s":
        return f"{text.amount_text(amount / size)} {unit}"
    name, power = ("TiB", 40) if (total["allocated_memory_byte_s"] or 0) >= 100 * size << 40 else ("GiB", 30)
    return f"{text.amount_text(amount / (size << power))} {name} {unit}"


def _headlines(total: Row) -> Iterator[Headline]:
    apart = [f"{total[f'{kind}_jobs']:,} {kind}" for kind in ("incomplete", "sampled") if total[f"{kind}_jobs"]]
    yield Headline("Jobs", f"{total['jobs']:,}", ", ".join(apart) or "all seen whole")
    for name, resource in EFFICIENCIES.items():
        title, held = _TITLES[resource], total[f"allocated_{resource}"]
        allocated = f"{_amount(resource, held, total)} allocated"
        if (efficiency := total[name]) is not None:
            wasted = _amount(resource, total[f"wasted_{resource}"], total)
            yield Headline(f"Wasted {title}", wasted, f"{efficiency:.0%} used; {allocated}", efficiency)
        elif used := total.get(bars.USED.get(resource, "")):
            yield Headline(title, _amount(resource, used, total), f"{allocated if held else 'used'}; waste unknown")
    if total["joules"] is not None:
        kwh = total["joules"] / 3.6e6
        energy = f"{text.amount_text(kwh)} kWh" if kwh >= 1 else energy_text(total["joules"])
        yield Headline("Energy", energy, "of the jobs that were metered")


def _resources(rows: list[Row]) -> Iterator[tuple[str, str, str, list[bars.Bar]]]:
    """For each that has a bar to draw: its name, its title, its efficiency's column, and a bar for each row."""
    for name, resource in EFFICIENCIES.items():
        if any(drawn := bars.group_bars(rows, resource)):
            yield resource, _TITLES[resource], name, drawn


def _wasteful(found: Overview) -> Iterator[tuple[str, list[tuple[Row, str, float]]]]:
    """For each resource, its title and its jobs, each with what it wasted and its efficiency."""
    for name, resource in EFFICIENCIES.items():
        column = f"wasted_{resource}"
        if rows := [row for row in found.parts[column] if row[column]]:
            yield _TITLES[resource], [(row, _amount(resource, row[column], found.total), row[name]) for row in rows]
