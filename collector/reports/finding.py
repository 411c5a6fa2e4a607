"""One thing that went wrong or was wasted, and how one that many steps share is given once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Level = Literal["problem", "warning", "note"]
LEVELS = ("problem", "warning", "note")

_MOST_NAMED = 8


class Finding(NamedTuple):
    kind: str
    level: Level
    title: str
    evidence: str
    advice: str = ""
    step: str | None = None  # the one that the evidence is from
    steps: tuple[str, ...] = ()  # all that it applies to


def folded(findings: Iterable[Finding]) -> list[Finding]:
    """Those that differ only in their evidence become one, with the first step's."""
    alike = defaultdict(list)
    for finding in findings:
        alike[finding.kind, finding.title, finding.advice].append(finding)
    found = []
    for first, *others in alike.values():
        steps = tuple(one.step for one in (first, *others) if one.step is not None)
        varies = any(one.evidence != first.evidence for one in others)
        found.append(first._replace(steps=steps, evidence=f"Step {first.step}, for one: " * varies + first.evidence))
    return found


def steps_text(steps: Sequence[str]) -> str:
    """Such as "steps batch, 0-39, 41"."""
    runs: list[list[str]] = []
    for step in sorted(steps, key=lambda step: (step.isdecimal(), len(step) * step.isdecimal(), step)):
        if runs and step.isdecimal() and runs[-1][-1].isdecimal() and int(step) == int(runs[-1][-1]) + 1:
            runs[-1].append(step)
        else:
            runs.append([step])
    names = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs[:_MOST_NAMED])
    rest = sum(map(len, runs[_MOST_NAMED:]))
    return f"step{'s' * (len(steps) > 1)} {names}" + f" and {rest:,} more" * bool(rest)
