"""Choosing jobs as sacct does: its ways to write times, states, counts and nodes, and what they select."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple, get_args

from jobacct.collector.core.ending import end_of
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import LIVE_STATES, State, StepRecord
from jobacct.collector.history.database import Selection
from jobacct.collector.reports.sacct import cpu_count, job_name, node_count

_MOST_NODES = 1 << 20
_MOST_WORDS = 64  # beyond this, to search for each costs more than to build the record

_STATE_CODES = {"R": "RUNNING", "S": "SUSPENDED", "CD": "COMPLETED", "F": "FAILED", "CA": "CANCELLED", "TO": "TIMEOUT"}
_STATE_CODES |= {"OOM": "OUT_OF_MEMORY", "NF": "LOST", "NODE_FAIL": "LOST"} | {name: name for name in get_args(State)}
# Slurm's other states. Scripts name them, and no step here has them.
_FOREIGN_STATES = {"PD", "PENDING", "BF", "BOOT_FAIL", "DL", "DEADLINE", "PR", "PREEMPTED"}
_FOREIGN_STATES |= {"RQ", "REQUEUED", "RS", "RESIZING", "RV", "REVOKED"}


class Filter(NamedTuple):
    """What a job must be, beyond having run in the window. None is anything."""

    window: Selection
    states: set[str] | None
    names: list[str] | None
    nodes: set[str] | None
    node_counts: range | None
    cpu_counts: range | None

    def selection(self) -> Selection:
        """All that the history can check before it builds a job's records."""
        lists = (words for words in (self.names, self.nodes) if words and len(words) <= _MOST_WORDS)
        words = tuple([json.dumps(word)[1:-1] for word in words] for words in lists)
        return self.window._replace(states=None if self._any_state() else self.states, words=words)

    def _any_state(self) -> bool:
        return self.states is None or ("RUNNING" in self.states and self.window.until is not None)

    def accepts(self, total: StepRecord) -> bool:
        return (
            self._has_state(total)
            and (self.names is None or job_name(total) in self.names)
            and (self.nodes is None or not self.nodes.isdisjoint(total.node.split(",")))
            and (self.node_counts is None or node_count(total) in self.node_counts)
            and (self.cpu_counts is None or cpu_count(total) in self.cpu_counts)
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
    names = [word.upper() for word in words]
    for name in names:
        if name not in _STATE_CODES and name not in _FOREIGN_STATES:
            raise InputError(f"{name!r} is not a state: use {', '.join(get_args(State))}, or Slurm's short forms")
    return {_STATE_CODES[name] for name in names if name in _STATE_CODES}


def parse_counts(text: str) -> range:
    """`N` or `MIN-MAX`."""
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not match or not (counts := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise InputError(f"{text!r} is not a count: write a number, or a range such as 2-8")
    return counts


def parse_nodes(text: str) -> set[str]:
    """The names in a list such as `login,n[01-04,07]`."""
    bad = InputError(f"{text[:100]!r} is not a list of up to {_MOST_NODES:,} nodes, such as n1,n[03-08]")
    nodes: set[str] = set()
    room = _MOST_NODES
    for item in filter(None, re.split(r",(?![^\[]*\])", text)):
        names = [""]
        for index, piece in enumerate(re.split(r"\[([^\[\]]*)\]", item)):
            if index % 2 == 0 and ("[" in piece or "]" in piece):
                raise bad
            try:
                spans = [(span.partition("-")[0], parse_counts(span)) for span in piece.split(",") if index % 2]
            except InputError:
                raise bad from None
            if len(names) * sum(len(numbers) for _, numbers in spans) > room:
                raise bad
            tails = [str(number).zfill(len(first)) for first, numbers in spans for number in numbers] or [piece]
            names = [name + tail for name in names for tail in tails]
        room -= len(names)
        nodes.update(names)
    if not nodes:
        raise bad
    return nodes
