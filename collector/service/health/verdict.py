"""What one check found."""

from typing import Literal, NamedTuple

# A fault is this node's own, and costs its jobs their accounting. A warning costs nothing yet, or may hit every node at
# once, so it must not drain any. An absent part is one that this host does not have, or was not given.
Level = Literal["ok", "absent", "warning", "fault"]


class Verdict(NamedTuple):
    topic: str
    level: Level
    detail: str
    fix: str | None = None

    def to_dict(self) -> dict[str, object]:
        return {"topic": self.topic, "ok": self.level == "ok"} | self._asdict()
