"""Every request but the submission of records. Each is a function that may block.

It gets the store, the caller's scope and the request's JSON. It returns plain JSON values, JSON as bytes, or an open
file, which is sent and closed.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jobacct.collector.hub import lookup, usage_request
from jobacct.collector.hub.export_request import export
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage.scope import ReaderScope

Lane = Literal["lookup", "scan", "export", "upkeep"]
# Threads for each kind, so that a slow kind holds up no other.
LANES: dict[Lane, int] = {"lookup": 4, "scan": 3, "export": 1, "upkeep": 1}


class Route(NamedTuple):
    answer: Callable[[HubStore, ReaderScope, Any], object]
    lane: Lane
    for_root: bool = False  # on the hub's own host
    takes_file: bool = False  # the body is no JSON, and `answer` gets the path of a scratch file that holds it


ROUTES = {
    "index": Route(lookup.index, "lookup"),
    "rows": Route(lookup.rows, "lookup"),
    "details": Route(lookup.details, "lookup"),
    "usage": Route(usage_request.usage, "scan"),
    "export": Route(export, "export"),
}
