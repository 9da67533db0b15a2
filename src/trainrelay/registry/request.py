"""What a promotion is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Any

from trainrelay.artifact.schema import Metrics
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.runs.context import RunContext


@dataclass(frozen=True)
class RunPromotion:
    """A run's own promotion. It is decided once, so that a resume cannot undo a rollback."""

    context: RunContext
    version: int


@dataclass(frozen=True)
class VersionPromotion:
    """Decides again, by the recipe of the version's run. With `force`, that run may be gone."""

    model: str
    version: int
    alias: str | None = None
    force: bool = False
    terms: PromoteConfig | None = None
    """They take the place of that recipe's `promote` section."""
    accept_new_interface: bool = False
    """The alias may move between a version that takes tensors and one that takes rows."""


PromotionRequest = RunPromotion | VersionPromotion


@dataclass(frozen=True)
class Approval:
    """A person's answer, given with this champion's figures in front of them."""

    champion: int | None
    granted: bool
    note: str = ""


@dataclass(frozen=True)
class PromotionResult:
    model: str
    version: int
    alias: str
    promoted: bool
    reason: str
    awaits_approval: bool
    champion: int | None
    """The version that it had to beat."""
    figures: Metrics
    champion_figures: Metrics
    compared_figures: Metrics
    """Its figures on the inputs that both take, if the champion takes only some."""
    comparison: dict[str, Any] = field(default_factory=dict)
    """The gain over the champion with its interval, the slices, and rows that are newly wrong."""
    summary: dict[str, Any] = field(default_factory=dict)
    """The part of the comparison that its JSON has."""

    def as_json(self) -> dict[str, Any]:
        """As the flows return it, and as the run's tag stores it."""
        about = {"model": self.model, "version": self.version, "alias": self.alias}
        waiting = {"awaits_approval": {"champion": self.champion}} if self.awaits_approval else {}
        verdict = {"promoted": self.promoted, "reason": self.reason}
        return {**about, **waiting, **verdict, **self.summary}
