"""Moves an alias safely. It has no compare-and-set, so each move is first a ledger entry."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from trainrelay.errors import UsageError
from trainrelay.store.mlflow_model import Model


@dataclass(frozen=True)
class Move:
    kind: Literal["promote", "force", "rollback"]
    before: int | None
    to: int
    reason: str
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Standing:
    holder: int | None
    moves: list[Move]


def former_holders(moves: Sequence[Move], holder: int | None) -> list[int]:
    """The versions that rollbacks would go back to, the next one last.

    Where the alias was not where the last move had left it, someone had moved it by hand.
    """
    stack: list[int] = []
    for move in moves:
        if move.before is not None and stack[-1:] != [move.before]:
            stack.append(move.before)
        if move.kind == "rollback":
            while stack[-1] != move.to:
                stack.pop()
        else:
            stack.append(move.to)
    return stack[:-1] if stack[-1:] == [holder] else stack


class Alias:
    def __init__(self, model: Model, name: str) -> None:
        self.model, self.name = model, name

    def standing(self) -> Standing:
        """Who holds the alias. A move that was entered but cut short is completed first."""
        while True:
            moves, done = self._read()
            if not done:
                self._apply(len(moves), moves[-1])
                continue
            holder = self.model.aliased(self.name)
            if self._read() == (moves, True):
                return Standing(holder, moves)

    def move(self, seen: Standing, move: Move) -> bool:
        """False if another move came first, and the decision must be made again."""
        ledger, number = self.model.ledger(beside_version=move.to), len(seen.moves) + 1
        assert ledger is not None
        entry = json.dumps(asdict(move))
        if self.model.connection.record(ledger, f"move.{self.name}.{number}", entry) != entry:
            return False
        self._apply(number, move)
        return True

    def roll_back(self) -> Move:
        while True:
            seen = self.standing()
            former = [v for v in former_holders(seen.moves, seen.holder) if v != seen.holder]
            to = next((version for version in reversed(former) if self.model.has(version)), None)
            if to is None:
                raise UsageError(f"{self.model.name} has no earlier {self.name} to go back to")
            move = Move("rollback", seen.holder, to, f"rolled back from version {seen.holder}")
            if self.move(seen, move):
                return move

    def _apply(self, number: int, move: Move) -> None:
        ledger = self.model.ledger()
        assert ledger is not None
        # A slow mover may overwrite a later move. It then sees that entry, and puts it right.
        while True:
            if self.model.has(move.to):
                self.model.set_alias(self.name, move.to)
            self.model.connection.record(ledger, f"done.{self.name}.{number}", "true")
            moves, _ = self._read()
            if len(moves) == number:
                return
            number, move = len(moves), moves[-1]

    def _read(self) -> tuple[list[Move], bool]:
        ledger = self.model.ledger()
        entries = self.model.connection.entries(ledger) if ledger else {}
        moves: list[Move] = []
        while entry := entries.get(f"move.{self.name}.{len(moves) + 1}"):
            moves.append(Move(**json.loads(entry)))
        return moves, not moves or f"done.{self.name}.{len(moves)}" in entries
