"""What `jobacct usage` asks. It is plain JSON, and the hub takes it from anybody, so all of it is checked."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Literal, Self

from jobacct.collector.core.ending import LATEST_TIME
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.labels import MOST_TAGS
from jobacct.collector.core.plain import from_plain
from jobacct.collector.core.text import clipped
from jobacct.collector.usage.tables import SUMS

MOST_KEYS = 6
MOST_ITEMS = 10_000  # in all the filters together
MOST_PERIODS = 4_000
MOST_ROWS = 100_000
LONGEST_ITEM = 1024
_EARLIEST_TIME = -2.3e9  # the year 1897

KEYS = ("user", "account", "partition", "name", "tag", "node", "day", "month", "cluster", "qos", "state", "job")
PERIODS = ("day", "month")
OF_A_JOB = ("job", "user", "name", "state")
# By efficiency, the resource of which it speaks.
EFFICIENCIES = {"cpu_efficiency": "cpu_s", "memory_efficiency": "memory_byte_s", "gpu_efficiency": "gpu_s"}
PERCENTILES = {"peak_bytes_median": 50, "peak_bytes_p95": 95}
COLUMNS = ("jobs", *SUMS, *EFFICIENCIES, *PERCENTILES, "peak_bytes_max", "incomplete_jobs", "sampled_jobs")
SUGGESTED = ("suggested_mem_bytes", "suggested_cpus", "suggested_time_s", "suggested_for", "killed_jobs")

# Each costs one scan. "span" is the time of the first start and of the last end.
Part = Literal[
    "rows", "total", "span", "timeline", "peaks", "suggestions", "wasted_cpu_s", "wasted_memory_byte_s", "wasted_gpu_s"
]
_TAG_KEY = r"[\w.-]{1,64}"


@dataclass
class Question:
    """A filter that is None lets every job through. The window includes `since` and excludes `until`."""

    by: list[str] = field(default_factory=lambda: ["user"])
    sort: str | None = None
    top: int | None = None
    parts: list[Part] = field(default_factory=lambda: ["rows"])
    since: float | None = None
    until: float | None = None
    # Where the caller's days and months begin, and where the last one ends.
    day_edges: list[int] | None = None
    month_edges: list[int] | None = None
    unverified: bool = False  # whether to count jobs that rest on a user's own word
    uids: list[int] | None = None
    jobs: list[str] | None = None
    states: list[str] | None = None
    names: list[str] | None = None
    nodes: list[str] | None = None
    accounts: list[str] | None = None
    partitions: list[str] | None = None
    qos: list[str] | None = None
    clusters: list[str] | None = None
    tags: dict[str, str] | None = None
    node_counts: list[int] | None = None  # the least and the most
    cpu_counts: list[int] | None = None

    @classmethod
    def from_json(cls, plain: object) -> Self:
        if not isinstance(plain, dict):
            raise InputError("a question about usage must be an object")
        for name in plain.keys() - {one.name for one in fields(cls)}:
            raise InputError(f"a question about usage has no {_shown(name)}", "run one version of jobacct everywhere")
        question = from_plain(cls, plain)
        question.check()
        for key in PERIODS:
            if key in question.by and not question.edges(key):
                raise InputError(f"a question by {key} needs {key}_edges")
        return question

    @property
    def keys(self) -> list[str]:
        """The columns that say whose a row is."""
        return list(dict.fromkeys(name for key in self.by for name in (OF_A_JOB if key == "job" else [key])))

    @property
    def suggests(self) -> bool:
        return "name" in self.by and "job" not in self.by

    @property
    def tells_runs_apart(self) -> bool:
        """Whether a run inside another counts. Otherwise it would be in the same sum twice."""
        labels = (key.partition(":")[0] in ("job", "name", "tag") for key in self.by)
        return any((self.jobs, self.names, self.tags, *labels))

    @property
    def columns(self) -> list[str]:
        return [*self.keys, *COLUMNS, *(SUGGESTED if self.suggests else ())]

    @property
    def period(self) -> str | None:
        """The shortest by which it groups."""
        return next((key for key in PERIODS if key in self.by), None)

    def edges(self, period: str) -> list[int]:
        return (self.day_edges if period == "day" else self.month_edges) or []

    def check(self) -> None:
        self._check_shape()
        self._check_times()
        self._check_filters()

    def _check_shape(self) -> None:
        if not 0 < len(self.by) == len(set(self.by)) <= MOST_KEYS:
            raise InputError(f"--by takes 1 to {MOST_KEYS} keys, each once")
        for key in self.by:
            if key not in KEYS and not re.fullmatch("tag:" + _TAG_KEY, key):
                raise InputError(f"{_shown(key)} is not a key to group by", f"use {', '.join(KEYS)} or tag:KEY")
        if self.sort is not None and self.sort not in self.columns:
            raise InputError(f"the rows have no {_shown(self.sort)} to sort by", f"use {', '.join(self.columns)}")
        if self.top is not None and not 0 < self.top <= MOST_ROWS:
            raise InputError(f"--top must be from 1 to {MOST_ROWS:,}")
        if len(self.parts) != len(set(self.parts)):
            raise InputError("a question about usage names each part once")

    def _check_times(self) -> None:
        for period in PERIODS:
            if len(edges := self.edges(period)) > MOST_PERIODS + 1:
                raise too_many_periods(period)
            if len(edges) == 1 or any(start >= end for start, end in pairwise(edges)):
                raise InputError(f"{period}_edges must be two or more times, in rising order")
        times = [self.since or 0, self.until or 0, *self.edges("day"), *self.edges("month")]
        if not all(_EARLIEST_TIME < time < LATEST_TIME for time in times):
            raise InputError("a time is out of range", "give one between the years 1900 and 9000")
        if self.since is not None and self.until is not None and self.since > self.until:
            raise InputError("--starttime is after --endtime", "swap them")

    def _check_filters(self) -> None:
        texts = [self.jobs, self.states, self.names, self.nodes, self.accounts, self.partitions, self.qos]
        texts += [self.clusters, list(self.tags.values()) if self.tags else None]
        lists: list[Collection[object]] = [items for items in (*texts, self.uids) if items is not None]
        if not all(lists):
            raise InputError("a list is empty", "name at least one item, or leave the option out")
        if sum(map(len, lists)) > MOST_ITEMS or len(self.tags or ()) > MOST_TAGS:
            raise InputError(f"the filters may name {MOST_ITEMS:,} items in all, and {MOST_TAGS} tags", "name fewer")
        _refuse((text for items in texts for text in items or () if len(text) > LONGEST_ITEM), "too long for a filter")
        _refuse((key for key in self.tags or () if not re.fullmatch(_TAG_KEY, key)), "not a tag's key")
        if any(counts is not None and len(counts) != 2 for counts in (self.node_counts, self.cpu_counts)):
            raise InputError("a range of counts must have two numbers")
        numbers = [*(self.uids or ()), *(self.node_counts or ()), *(self.cpu_counts or ())]
        _refuse((number for number in numbers if not 0 <= number < 1 << 40), "out of range for a uid or a count")


def too_many_periods(period: str) -> InputError:
    return InputError(f"the window has more than {MOST_PERIODS:,} {period}s", "shorten it with -S and -E")


def _refuse(bad: Iterable[object], why: str) -> None:
    for item in bad:
        raise InputError(f"{_shown(item)} is {why}", "check it")


def _shown(item: object) -> str:
    return repr(clipped(str(item), 80))
