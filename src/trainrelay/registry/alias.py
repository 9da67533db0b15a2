"""Moves an alias safely, and records each decision on its version.

MLflow cannot compare and set an alias, so each move is first a numbered entry in the model's
ledger. The entries and the tags are stored formats, which docs/registry.md describes.
"""

import getpass
import json
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal

from trainrelay.artifact.versions import find_damage
from trainrelay.errors import Damaged, UsageError
from trainrelay.registry.decision import Decision, as_cancelled, without_raw_rows
from trainrelay.registry.description import tell
from trainrelay.runs.versions_in_use import keep_from_prune, moving_to
from trainrelay.secrets import without_credentials
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.outage_retry import OutageRetry

# MLflow cuts a parameter at 6,000 characters, and JSON may spend six on one.
_REASON_IN_LEDGER = 800
_REASON_IN_TAG = 2000
_OUTCOMES = {"force": "forced", "rollback": "restored"}
_ARRIVALS = {
    "promote": "Promoted to {}",
    "force": "Made {}",
    "rollback": "Restored as {} by a rollback",
}

CANDIDATE = "candidate"
"""Setting this alias asks for a promotion. It is polled, because webhooks need a server."""
_SEEN_TAG = "trainrelay.candidate"


def _now() -> str:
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
    time: str = field(default_factory=_now)
    user: str | None = field(default_factory=_user)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Writing a parameter's own value again succeeds, so no two entries may be equal."""

    def encode(self) -> str:
        entry = asdict(self) | {"reason": self.reason[:_REASON_IN_LEDGER]}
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


@dataclass(frozen=True)
class Alias:
    model: RegisteredModel
    name: str

    def state(self) -> AliasState:
        """Who holds the alias. A move that was entered but cut short is completed first."""
        while True:
            moves, done = self._read_ledger()
            holder = self.model.aliased(self.name)
            if self._read_ledger() != (moves, done):
                continue
            if done:
                return AliasState(holder, moves)
            if holder in (None, moves[-1].before, moves[-1].to):
                self._carry_out(len(moves), moves[-1])
            else:  # it has been moved by hand since, which is the later wish
                self._finish(len(moves), moves[-1])

    def moves(self) -> list[Move]:
        """The moves that have been entered. Unlike `state`, this completes none."""
        return self._read_ledger()[0]

    def version_to_beat(self, state: AliasState, challenger: int) -> int | None:
        """The holder. Where there is none, it is the last holder that a rollback could restore."""
        if state.holder is not None:
            return state.holder
        for former in former_holders(state.moves, None):
            if former == challenger:
                return None
            if self.model.has(former) and not find_damage(self.model, former):
                return former
        return None

    def apply(
        self, seen: AliasState, version: int, decision: Decision, force: bool, retry: OutageRetry
    ) -> Decision | None:
        """Record `decision`, and move the alias if it says so. Returns it as it was recorded.

        None means that the alias has moved since it was `seen`, so the caller must decide again.
        """
        if seen.holder == version:
            return self.already_held()
        forced, promoted = force and not decision.promoted, force or decision.promoted
        reason = f"forced, although {decision.reason}" if forced else decision.reason
        reason = without_credentials(reason)[:_REASON_IN_TAG]
        decision = Decision(promoted, reason, {"champion": seen.holder, **decision.details})
        record = {"promoted": promoted, "forced": forced, "reason": reason, "time": _now()}
        # This comes before the move, so that a champion never lacks its figures.
        retry(self._write_decision, version, record | without_raw_rows(decision.details))
        if promoted:
            move = Move("force" if forced else "promote", seen.holder, version, reason)
            return decision if retry(self.move, seen, move) else None
        if retry(self.state) != seen:
            return None
        retry(self._mark, version, "awaiting_approval" if decision.awaits_approval else "declined")
        if decision.awaits_approval:
            retry(keep_from_prune, self.model, version)
            retry(tell, self.model, version, f"Proposed as {self.name}, for approval,", _now())
        else:
            retry(tell, self.model, version, f"Declined as {self.name}", _now(), reason)
        return decision

    def already_held(self) -> Decision:
        return Decision(True, f"it is the {self.name} already")

    def last_decision(self, version: int) -> dict[str, Any]:
        tags = self.model.tags(version) if self.model.has(version) else {}
        return dict(json.loads(tags.get(f"trainrelay.decision.{self.name}", "{}")))

    def cancel_approval(self, version: int) -> None:
        """If the last decision on `version` waits for approval, say that it no longer does."""
        record = self.last_decision(version)
        if record.get("approval") == "awaited" and not record["promoted"]:
            self._mark(version, "cancelled")
            tell(self.model, version, f"Withdrawn from approval as {self.name}", _now())
            reason = as_cancelled(record["reason"])
            change = {"approval": "cancelled", "reason": reason, "time": _now()}
            self._write_decision(version, record | change)

    def move(self, seen: AliasState, move: Move) -> bool:
        """False if the alias has moved since it was `seen`, and the decision must be made again."""
        if (present := self.state()) != seen:
            return any(each.token == move.token for each in present.moves)
        number, entry = len(seen.moves) + 1, move.encode()
        with moving_to(self.model, move.to, self.name, number):
            entered = self.model.record(f"move.{self.name}.{number}", entry, move.to)
        if entered != entry:
            return False
        self._carry_out(number, move)
        return True

    def roll_back(self, check: Callable[[int | None, int], None] | None = None) -> Move:
        """`check` gets the holder and the version to go back to, and raises to refuse."""
        moves, done = self._read_ledger()
        holder, seen = self.model.aliased(self.name), self.state()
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
        if check:
            check(seen.holder, to)
        move = Move("rollback", seen.holder, to, "rolled back")
        # Trying again would undo the other's move, and could bring back what was to be removed.
        if not self.move(seen, move):
            raise UsageError(
                f"someone else moved {self.model.name}@{self.name} to version "
                f"{self.state().holder} just now, so nothing was rolled back"
            )
        return move

    def _write_decision(self, version: int, record: dict[str, Any]) -> None:
        text = json.dumps(record, ensure_ascii=False)
        self.model.set_tag(version, f"trainrelay.decision.{self.name}", text)

    def _mark(self, version: int, outcome: str) -> None:
        if self.model.has(version):
            self.model.set_tag(version, f"trainrelay.outcome.{self.name}", outcome)

    def _carry_out(self, number: int, move: Move) -> None:
        # A slow mover may overwrite a later move. It then sees that entry, and puts it right.
        while True:
            if self.model.has(move.to):
                self.model.set_alias(self.name, move.to)
            moves, done = self._read_ledger()
            if len(moves) <= number:
                break
            number, move = len(moves), moves[-1]
        if not done:
            self._finish(number, move)

    def _finish(self, number: int, move: Move) -> None:
        self._mark(move.to, _OUTCOMES.get(move.kind, "promoted"))
        if move.kind == "rollback" and move.before is not None:
            self._mark(move.before, "rolled_back")
        self._describe(move)
        self.model.record(f"done.{self.name}.{number}", "true", move.to)

    def _describe(self, move: Move) -> None:
        why = "" if move.kind == "rollback" else move.reason
        tell(self.model, move.to, _ARRIVALS[move.kind].format(self.name), move.time, why)
        if move.before is not None:
            verb = "Rolled back" if move.kind == "rollback" else "Replaced"
            departure = f"{verb} as {self.name}"
            tell(self.model, move.before, departure, move.time, f"version {move.to} took its place")

    def _read_ledger(self) -> tuple[list[Move], bool]:
        return read_moves(self.model.entries(), self.name)


def read_moves(entries: Mapping[str, str], alias: str) -> tuple[list[Move], bool]:
    """An alias's moves among a ledger's entries, and whether the last one is done."""
    moves: list[Move] = []
    while entry := entries.get(f"move.{alias}.{len(moves) + 1}"):
        moves.append(Move.decode(entry))
    return moves, not moves or f"done.{alias}.{len(moves)}" in entries


def moved_aliases(entries: Mapping[str, str]) -> set[str]:
    return {key.split(".")[1] for key in entries if key.startswith("move.")}


def poll_candidate(model: RegisteredModel, ask: Callable[[int], object]) -> None:
    """Call `ask` with the candidate, once for each time that the alias is seen to have moved."""
    aliases, tags = model.aliases_and_tags()
    version = aliases.get(CANDIDATE)
    if tags.get(_SEEN_TAG, "none") != (seen := str(version or "none")):
        # In this order, a kill in between asks twice and never loses the request.
        if version is not None:
            ask(version)
        model.set_model_tag(_SEEN_TAG, seen)
