"""Choosing jobs as sacct does: its ways to write times, states, counts and nodes, and what they select."""

import json
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, get_args

from jobacct.collector.core.ending import end_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import LIVE_STATES, State, StepRecord
from jobacct.collector.history.database import Selection
from jobacct.collector.history.jobs import Job
from jobacct.collector.reports.sacct import cpu_count, job_name, node_count, row

_MOST_WORDS = 64  # beyond this, to search for each costs more than to build the record

_SHORT_STATES = {"R": "RUNNING", "S": "SUSPENDED", "CD": "COMPLETED", "F": "FAILED", "CA": "CANCELLED", "TO": "TIMEOUT"}
_SHORT_STATES |= {"OOM": "OUT_OF_MEMORY", "NF": "NODE_FAIL", "BF": "BOOT_FAIL", "DL": "DEADLINE", "PR": "PREEMPTED"}
_SHORT_STATES |= {"RQ": "REQUEUED", "RS": "RESIZING", "RV": "REVOKED", "PD": "PENDING"}


class Filter(NamedTuple):
    """What a job must be, beyond having run in the window. None is anything."""

    window: Selection
    states: set[str] | None
    names: list[str] | None
    nodes: set[str] | None
    node_counts: range | None
    cpu_counts: range | None
    accounts: list[str] | None = None
    partitions: list[str] | None = None
    qos: list[str] | None = None
    clusters: list[str] | None = None
    tags: dict[str, str] | None = None

    def selection(self) -> Selection:
        """All that the history can check before it builds a job's records."""
        given = (self.names, self.nodes, self.accounts, self.partitions, self.qos, self.clusters)
        lists = (words for words in given if words and len(words) <= _MOST_WORDS)
        words = tuple([json.dumps(word)[1:-1] for word in words] for words in lists)
        return self.window._replace(states=None if self._any_state() else self.states, words=words)

    def _any_state(self) -> bool:
        return self.states is None or ("RUNNING" in self.states and self.window.until is not None)

    def accepts(self, job: Job) -> bool:
        total, line = job.total, partial(row, job, job.total)  # few filters need the row
        return (
            self._has_state(total)
            and (self.names is None or job_name(line()) in self.names)
            and (self.nodes is None or not self.nodes.isdisjoint(total.node.split(",")))
            and (self.node_counts is None or (node_count(line()) or -1) in self.node_counts)
            and (self.cpu_counts is None or (cpu_count(line()) or -1) in self.cpu_counts)
            and (self.accounts is None or total.account in self.accounts)
            and (self.partitions is None or total.partition in self.partitions)
            and (self.qos is None or total.qos in self.qos)
            and (self.clusters is None or total.cluster in self.clusters)
            and (self.tags is None or self.tags.items() <= total.tags.items())
        )

    def _has_state(self, total: StepRecord) -> bool:
        """A job takes its final state as it ends, so that of two windows in a row only one counts it."""
        until = self.window.until
        if self.states is None or self._any_state():
            return True
        ended_within = until is None or end_of(total) <= until
        return total.state in self.states and (total.state in LIVE_STATES or ended_within)


def split_lists(lists: Iterable[str] | None) -> list[str] | None:
    """The items of a flag that takes a list, and may be repeated. A script's list often ends with a comma."""
    if lists is None:
        return None
    if items := [item.strip() for text in lists for item in text.split(",") if item.strip()]:
        return items
    raise InputError("a list is empty: name at least one item, or leave the option out")


def parse_states(words: Iterable[str]) -> set[str]:
    names = {_SHORT_STATES.get(word.upper(), word.upper()) for word in words}
    for name in sorted(names - {*get_args(State), "PENDING"}):  # scripts name that one, and no job here has it
        raise InputError(f"{name!r} is not a state: use {', '.join(get_args(State))}, or Slurm's short forms")
    return names | {"LOST"} if "NODE_FAIL" in names else names  # which is all that a failed node can say by itself
