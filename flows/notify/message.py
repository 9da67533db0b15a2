"""What a notification says."""

from collections.abc import Sequence
from typing import NamedTuple

from trainrelay.recipe.sections.notify import NotifyEvent
from trainrelay.registry.request import PromotionResult
from trainrelay.secrets import without_credentials
from trainrelay.store.base import key_of
from trainrelay.store.status import RunOutcome

# With the links, this fits the 2,000 characters of the strictest chat services.
_MAX_CHARACTERS = 1200
_TRACEBACK = "\nTraceback (most recent call last):"


class Notice(NamedTuple):
    event: NotifyEvent
    key: str
    """Equal for two messages about one run if they tell of the same event."""
    title: str
    text: str

    def body(self, links: Sequence[str]) -> str:
        text = without_credentials(self.text)
        if len(text) > _MAX_CHARACTERS:
            text = f"{text[:_MAX_CHARACTERS]} [...]"
        # A file's name may hold bytes that are not UTF-8.
        return "\n".join([text, "", *links]).strip().encode(errors="backslashreplace").decode()


def failure_message(name: str, outcome: RunOutcome) -> Notice:
    cause = outcome.error["message"].partition(_TRACEBACK)[0] if outcome.error else ""
    if outcome.status == "refused":
        return Notice("refused", "refused", f"{name}: its export was refused", cause)
    return Notice("failed", "failed", f"{name} failed", cause)


def decision_message(result: PromotionResult, times_promoted: int) -> Notice:
    """A version may be promoted after a rollback, and asked about or declined more than once."""
    event: NotifyEvent
    occasion: int | str
    if result.promoted:
        event, verdict, occasion = "promoted", f"was promoted to {result.alias}", times_promoted
    elif result.awaits_approval:
        verdict = f"is awaiting approval to become the {result.alias}"
        event, occasion = "awaiting_approval", result.champion or 0
    else:
        verdict = f"was declined as {result.alias}"
        event, occasion = "declined", f"{times_promoted} {key_of(result.reason)[:8]}"
    key = f"{event} {result.model}/{result.version}@{result.alias} {occasion}"
    return Notice(event, key, f"{result.model} version {result.version} {verdict}", result.reason)
