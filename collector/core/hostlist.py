"""Slurm's lists of nodes, and ranges of numbers."""

import re

from jobacct.collector.core.errors import InputError

_MOST_NODES = 1 << 20


def parse_counts(text: str) -> range:
    """`N` or `MIN-MAX`."""
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    if not match or not (counts := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise InputError(f"{text!r} is not a count: write a number, or a range such as 2-8")
    return counts


def parse_nodes(text: str, most: int = _MOST_NODES) -> list[str]:
    """The names in a list such as `login,n[01-04,07]`."""
    bad = InputError(f"{text[:100]!r} is not a list of up to {most:,} nodes, such as n1,n[03-08]")
    nodes: list[str] = []
    room = most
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
        nodes += names
    if not nodes:
        raise bad
    return nodes
