"""Moves an alias safely. It has no compare-and-set, so each move is first a ledger entry.

The entries and the tags are stored formats, which docs/registry.md describes.
"""

import getpass
import json
import uuid
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Literal

from trainrelay.artifact.versions import find_damage
from trainrelay.errors import Damaged, UsageError
from trainrelay.store.mlflow.registered_model import RegisteredModel

# MLflow cuts a parameter at 6,000 characters, and JSON may spend six on one.
_REASON_LENGTH = 800


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return None


@dataclass(frozen=True)
class Move:
    kind: Literal["promote", "force", "rollback"]
    before: int | None
    to: int
    reason: str
    time: str = field(default_factory=now)
    user: str | None = field(default_factory=_user)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Writing a parameter's own value again succeeds, so no two entries may be equal."""

    def encode(self) -> str:
        entry = asdict(self) | {"reason": self.reason[:_REASON_LENGTH]}
        return json.dumps(entry, ensure_ascii=False)

    @staticmethod
    def decode(text: str) -> "Move":
        entry = json.loads(text)  # a later release may add keys
        return Move(**{each.name: entry[each.name] for each in fields(Move)})


@dataclass(frozen=True)
class AliasState:
    holder: int | None
    moves: list[Move]


def former_holders(moves: Sequence[Move], holder: int | None) -> list[int]:
    """The versions that rollbacks would go back to, the next one first.

    Where the alias was not where the last move had left it, someone had moved it by hand.
    """
    stack: list[int] = []
    for move in moves:
        if move.before is not None and stack[-1:] != [move.before]:
            stack.append(move.before)
        if move.kind != "rollback":
            stack.append(move.to)
            continue
        while stack and stack[-1] != move.to:
            stack.pop()
        # What was rolled back stays out, even if it had held the alias earlier too.
        stack = [version for version in stack if version != move.before]
    return [version for version in reversed(stack) if version != holder]


def rolled_back(moves: Sequence[Move], versions: Collection[int]) -> int | None:
    """The one of `versions` that was rolled back, unless any has been promoted since."""
    for move in reversed(moves):
        if move.kind == "rollback" and move.before in versions:
            return move.before
        if move.kind != "rollback" and move.to in versions:
            break
    return None


class Alias:
    def __init__(self, model: RegisteredModel, name: str) -> None:
        self.model, self.name = model, name

    def standing(self) -> AliasState:
        """Who holds the alias. A move that was entered but cut short is completed first."""
        while True:
            moves, done = self._read()
            holder = self.model.aliased(self.name)
            if self._read() != (moves, done):
                continue
            if done:
                return AliasState(holder, moves)
            if holder in (None, moves[-1].before, moves[-1].to):
                self._apply(len(moves), moves[-1])
            else:  # it has been moved by hand since, which is the later wish
                self._finish(len(moves), moves[-1])

    def move(self, seen: AliasState, move: Move) -> bool:
        """False if the alias has moved since it was `seen`, and the decision must be made again."""
        if (present := self.standing()) != seen:
            return any(each.token == move.token for each in present.moves)
        number, entry = len(seen.moves) + 1, move.encode()
        if self.model.record(f"move.{self.name}.{number}", entry, move.to) != entry:
            return False
        self._apply(number, move)
        return True

    def roll_back(self) -> Move:
        moves, done = self._read()
        holder, seen = self.model.aliased(self.name), self.standing()
        # To its user, a rollback that was cut short has not happened: they ask for the same one.
        cut_short = not done and moves[-1].kind == "rollback"
        if cut_short and (holder, seen.holder) == (moves[-1].before, moves[-1].to):
            return moves[-1]
        to = next(filter(self.model.has, former_holders(seen.moves, seen.holder)), None)
        if to is None:
            raise UsageError(f"{self.model.name} has no earlier {self.name} to go back to")
        if damage := find_damage(self.model, to):
            raise Damaged(
                f"nothing was rolled back, since version {to} of {self.model.name} is damaged: "
                f"{damage}\nRestore its files, or delete the version in MLflow to go back further"
            )
        move = Move("rollback", seen.holder, to, "rolled back")
        # Trying again would undo the other's move, and could bring back what was to be removed.
        if not self.move(seen, move):
            raise UsageError(
                f"someone else moved {self.model.name}@{self.name} to version "
                f"{self.standing().holder} just now, so nothing was rolled back"
            )
        return move

    def mark(self, version: int, outcome: str) -> None:
        if self.model.has(version):
            self.model.set_tag(version, f"trainrelay.outcome.{self.name}", outcome)

    def _apply(self, number: int, move: Move) -> None:
        # A slow mover may overwrite a later move. It then sees that entry, and puts it right.
        while True:
            if self.model.has(move.to):
                self.model.set_alias(self.name, move.to)
            moves, done = self._read()
            if len(moves) <= number:
                break
            number, move = len(moves), moves[-1]
        if not done:
            self._finish(number, move)

    def _finish(self, number: int, move: Move) -> None:
        if move.kind != "rollback":
            self.mark(move.to, "forced" if move.kind == "force" else "promoted")
        else:
            self.mark(move.to, "restored")
            if move.before is not None:
                self.mark(move.before, "rolled_back")
        self.model.record(f"done.{self.name}.{number}", "true", move.to)

    def _read(self) -> tuple[list[Move], bool]:
        entries = self.model.entries()
        moves: list[Move] = []
        while entry := entries.get(f"move.{self.name}.{len(moves) + 1}"):
            moves.append(Move.decode(entry))
        return moves, not moves or f"done.{self.name}.{len(moves)}" in entries
