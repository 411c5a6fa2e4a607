"""What an energy meter covers, in words. One that covers part of a node is never called the node."""

NODE = "the node"
_PARTS = {"cpu": "CPUs", "dram": "memory", "gpu": "GPUs", "fan": "fans", "io": "I/O devices", "supply": "power supply"}


def metered_text(scope: str | None, source: str | None) -> str:
    """Such as "the CPUs and memory". A merged record lists several scopes and sources.

    An old record has no scope, and nor has a meter whose sensors do not tell.
    """
    if not scope:
        kinds = {name.partition(":")[0] for name in (source or "").split(",")}
        if kinds <= {"", "pm_counters"}:
            return NODE
        return "part of the node" if "rapl" in kinds else "the metered hardware"
    if "," in scope:
        return "the metered parts of the nodes"
    *others, last = (_PARTS.get(part, part) for part in scope.split("+"))
    return f"the {', '.join(others)} and {last}" if others else f"the {last}"
