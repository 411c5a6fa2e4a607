"""When steps ran, and the most that those on one node can have held together."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jobacct.collector.core.record import StepRecord

Interval = tuple[float, float]
Change = tuple[int, bool, float]  # a part's index, whether it starts, and what ended parts have left by then
Amount = Callable[[StepRecord], float | None]


class Moment(NamedTuple):
    """An instant on one node."""

    level: float  # `carried`, and all that the running parts hold
    carried: float  # what ended parts left behind
    running: list[StepRecord]


def span_of(part: StepRecord) -> Interval | None:
    """From the start to the end, or to the latest reading. None if that is unknown or the clock was set back."""
    start, end = part.start_unix_s, part.end_unix_s
    if start is not None and end is None and part.elapsed_s is not None:
        end = start + part.elapsed_s + (part.suspended_s or 0)
    return None if start is None or end is None or end < start else (start, end)


def hull(spans: Sequence[Interval | None]) -> Interval | None:
    times = [time for span in spans if span for time in span]
    return None if None in spans else (min(times), max(times))


def new_shares(spans: Sequence[Interval | None]) -> list[float] | None:
    """For each span, the share of it that no earlier one covers. None if any is unknown."""
    known = [span for span in spans if span is not None]
    if len(known) < len(spans):
        return None
    shares, reached = [0.0] * len(known), -math.inf
    for index, (start, end) in sorted(enumerate(known), key=lambda item: (item[1][0], -item[1][1])):
        if start >= reached:
            shares[index] = 1.0
        elif end > reached:
            shares[index] = (end - reached) / (end - start)
        reached = max(reached, end)
    return shares


def events(node: Sequence[StepRecord], left: Amount = lambda _: 0) -> Iterator[Change]:
    """Each part's start and end in order.

    Any step may remove what another left, which only the shared memory that the next step finds can tell.
    """
    timed = []
    for index, part in enumerate(node):
        start, end = span_of(part) or (-math.inf, math.inf)
        if part.end_unix_s is None:  # it may have gone on after it was last seen
            end = math.inf
        found = part.memory.shared_before_bytes
        most = math.inf if found is None else found
        timed += [(start, 1, most, index), (end, 0 if end > start else 2, most, index)]  # at one instant, ends go first
    carried: float = 0
    for _, order, most, index in sorted(timed):
        carried = min(carried, most) if order == 1 else carried + (left(node[index]) or 0)
        yield index, order == 1, carried


def highest(node: Sequence[StepRecord], held: Amount, left: Amount) -> Moment:
    """The start at which the sum is largest, if each part `held` its amount throughout. Unknown counts as nothing."""
    amounts, order = [held(part) or 0 for part in node], list(events(node, left))
    level: float = 0
    levels = []
    for place, (index, starts, carried) in enumerate(order):
        level += amounts[index] if starts else -amounts[index]
        if starts:
            levels.append((level + carried, place))
    most, place = max(levels)
    running = {index: starts for index, starts, _ in order[: place + 1]}
    return Moment(most, order[place][2], [node[index] for index, runs in running.items() if runs])
