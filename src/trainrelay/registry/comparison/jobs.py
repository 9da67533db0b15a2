"""Compares two versions on request, in a child process."""

from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.decision import Decision, decide
from trainrelay.registry.new_interface import with_interface
from trainrelay.registry.scoring.scorer import Scorer
from trainrelay.runs.context import RunContext
from trainrelay.store.mlflow.registered_model import RegisteredModel


def compare(
    context: RunContext, model: RegisteredModel, against: int, version: int, settings: PromoteConfig
) -> Decision:
    """What a promotion of `version` would decide, if `against` were the champion."""
    scorer = Scorer(context, model, version, settings, store=False)
    monitor, scored = scorer.monitor(), scorer.score(against)
    command = ["promote", model.name, str(version)]
    return with_interface(decide(*scored, monitor, settings), *scored, False, command)
