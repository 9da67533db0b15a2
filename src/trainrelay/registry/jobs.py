"""Registering and promoting: the jobs of child processes."""

from collections.abc import Sequence

from trainrelay.artifact.versions import find_damage
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.process import child
from trainrelay.recipe.schema import PromoteConfig
from trainrelay.registry import package
from trainrelay.registry.alias import Alias, AliasState, former_holders
from trainrelay.registry.decision import (
    Approval,
    Decision,
    ScoredVersion,
    against_former,
    approved,
    decide,
)
from trainrelay.registry.launch import ALIAS_TAG, mlflow_run
from trainrelay.registry.promotion import settle
from trainrelay.registry.scoring.scorer import Scorer
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.store.mlflow.registered_model import RegisteredModel


def register(
    context: RunContext,
    model: RegisteredModel,
    checkpoint: Checkpoint,
    exports: Sequence[ExportRecord],
    variant: str | None,
) -> int:
    context.outage_retry.on_wait = child.heartbeat
    run, settings = mlflow_run(context), context.recipe.promote or PromoteConfig()
    source = f"{run.artifact_uri}/{package.store(context.run.files, checkpoint, exports, variant)}"
    tags = {"trainrelay.step": str(checkpoint.step), ALIAS_TAG: settings.alias}
    context.check_newest()
    return context.outage_retry(
        model.add_version, run.run_id, checkpoint.sha256, source, tags, variant
    )


def promote(
    context: RunContext,
    model: RegisteredModel,
    version: int,
    settings: PromoteConfig,
    force: bool,
    answer: Approval | None = None,
) -> Decision:
    context.outage_retry.on_wait = child.heartbeat
    scorer = Scorer(context, model, version)

    def judge(seen: AliasState) -> Decision:
        rival = context.outage_retry(_rival, model, seen, version)
        monitor = scorer.monitor()
        contenders = scorer.score(rival) if monitor else (ScoredVersion(version), None)
        context.check_newest()
        decision = decide(*contenders, monitor, settings)
        if rival != seen.holder:
            decision = against_former(decision, settings.alias, rival)
        return approved(decision, rival, answer) if settings.approval else decision

    return settle(Alias(model, settings.alias), version, judge, force, context.outage_retry)


def _rival(model: RegisteredModel, seen: AliasState, version: int) -> int | None:
    """The version to beat. Where none has the alias, it is the last holder that could return."""
    if seen.holder is not None:
        return seen.holder
    for former in former_holders(seen.moves, None):
        if former == version:
            return None
        if model.has(former) and not find_damage(model, former):
            return former
    return None
