"""Adds up one counter over processes that come and go between polls, without ever counting any of it twice.

When a parent reaps a child, the kernel adds the child's totals to the parent's. So what we last saw of a process
that has gone must be kept only so far as it does not turn up in the counters of its nearest living ancestor.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple


class Count(NamedTuple):
    parent: Hashable
    own: float
    reaped: float


class CounterSum:
    def __init__(self) -> None:
        self._entries: Mapping[Hashable, Count] = {}
        self._owed: dict[Hashable, float] = {}  # by ancestor: may yet turn up, if it was read just before it reaped
        self._kept = 0.0

    def add(self, amount: float) -> None:
        """What no entry has, or less what one has and should not."""
        self._kept += amount

    def update(self, entries: Mapping[Hashable, Count]) -> float:
        """The total so far. Each parent must have been read before its children."""
        before, heirs = self._entries, dict[Hashable, Hashable]()
        debts: dict[Hashable, float] = {}
        for key, entry in before.items():  # parents first, so a parent that has gone already has its heir
            if key not in entries:
                heir = heirs[key] = entry.parent if entry.parent in entries else heirs.get(entry.parent)
                debts[heir] = debts.get(heir, 0) + entry.own + entry.reaped + self._owed.pop(key, 0)
        self._kept += debts.pop(None, 0)
        owed = {}
        for key in debts.keys() | self._owed.keys():
            gained = max(entries[key].reaped - (before[key].reaped if key in before else 0), 0)
            overdue = self._owed.get(key, 0)
            self._kept += max(overdue - gained, 0)
            if (short := debts.get(key, 0) - max(gained - overdue, 0)) > 0:
                owed[key] = short
        self._entries, self._owed = entries, owed
        return self._kept + sum(owed.values()) + sum(entry.own + entry.reaped for entry in entries.values())
