"""What a meter covers: the node, or parts of it joined by "+". None is unknown."""

from collections.abc import Iterable

NODE = "node"
_ORDER = ("cpu", "dram", "gpu")
_MAY_HOLD_GPUS = {NODE, "platform", "supply", "gpu"}


def joined_scope(scopes: Iterable[str | None]) -> str | None:
    """That of meters which are added up. It is unknown if one's is, or if one lies within another."""
    parts = [part for scope in scopes for part in (scope or "").split("+")]
    if not all(parts) or (NODE in parts and len(parts) > 1):
        return None
    return "+".join(sorted(set(parts), key=lambda part: ((*_ORDER, part).index(part), part))) or None


def holds_gpus(scope: str | None) -> bool:
    """An unknown meter is taken to: adding the GPUs to it might count them twice."""
    return scope is None or not _MAY_HOLD_GPUS.isdisjoint(scope.split("+"))
