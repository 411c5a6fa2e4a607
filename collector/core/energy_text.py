"""What an energy meter covers, in words. One that covers part of a node is never called the node."""

NODE = "the node"
_PARTS = {"cpu": "CPUs", "dram": "memory", "gpu": "GPUs"}


def metered_text(scope: str | None, source: str | None) -> str:
    """Such as "the CPUs and memory". A merged record lists several scopes and sources, and an old one has no scope."""
    if not scope:
        is_partial = any(name.startswith("rapl") for name in (source or "").split(","))
        return "part of the node" if is_partial else NODE
    if scope == "node":
        return NODE
    if "," in scope:
        return "the metered parts of the nodes"
    *others, last = (_PARTS.get(part, part) for part in scope.split("+"))
    return f"the {', '.join(others)} and {last}" if others else f"the {last}"
