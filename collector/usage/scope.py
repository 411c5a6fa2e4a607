"""Whose jobs a reader may see."""

from typing import NamedTuple


class ReaderScope(NamedTuple):
    uid: int
    everyone: bool = False
    accounts: frozenset[str] = frozenset()  # whose jobs it sees beside its own

    def condition(self, table: str) -> tuple[str, list[object]]:
        """SQL, with its parameters, for a table that has `uid` and `account`. Every query of a reader's has it."""
        if self.everyone:
            return "TRUE", []
        if not self.accounts:
            return f"{table}.uid = ?", [self.uid]
        marks = ", ".join("?" * len(self.accounts))
        return f"({table}.uid = ? OR {table}.account IN ({marks}))", [self.uid, *sorted(self.accounts)]


EVERYONE = ReaderScope(0, everyone=True)
