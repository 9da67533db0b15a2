"""Registering and promoting: the jobs of child processes."""

from collections.abc import Sequence

from trainrelay.artifact import version_files
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.process import child
from trainrelay.recipe.schema import Promote
from trainrelay.registry import package
from trainrelay.registry.alias import Alias, Standing, former_holders
from trainrelay.registry.decision import (
    Approval,
    Contender,
    Decision,
    against_former,
    approved,
    decide,
)
from trainrelay.registry.launch import ALIAS_TAG, mlflow_run
from trainrelay.registry.promotion import settle
from trainrelay.registry.scoring.scorer import Scorer
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import Export
from trainrelay.store.mlflow.registered_model import Model


def register(
    context: RunContext,
    model: Model,
    checkpoint: Checkpoint,
    exports: Sequence[Export],
    variant: str | None,
) -> int:
    context.patience.on_wait = child.beat
    run, settings = mlflow_run(context), context.recipe.promote or Promote()
    source = f"{run.artifact_uri}/{package.store(context.run.files, checkpoint, exports, variant)}"
    tags = {"trainrelay.step": str(checkpoint.step), ALIAS_TAG: settings.alias}
    context.check_newest()
    return context.patience(model.add_version, run.run_id, checkpoint.sha256, source, tags, variant)


def promote(
    context: RunContext,
    model: Model,
    version: int,
    settings: Promote,
    force: bool,
    answer: Approval | None = None,
) -> Decision:
    context.patience.on_wait = child.beat
    scorer = Scorer(context, model, version)

    def judge(seen: Standing) -> Decision:
        rival = context.patience(_rival, model, seen, version)
        monitor = scorer.monitor()
        contenders = scorer.score(rival) if monitor else (Contender(version), None)
        context.check_newest()
        decision = decide(*contenders, monitor, settings)
        if rival != seen.holder:
            decision = against_former(decision, settings.alias, rival)
        return approved(decision, rival, answer) if settings.approval else decision

    return settle(Alias(model, settings.alias), version, judge, force, context.patience)


def _rival(model: Model, seen: Standing, version: int) -> int | None:
    """The version to beat. Where none has the alias, it is the last holder that could return."""
    if seen.holder is not None:
        return seen.holder
    for former in former_holders(seen.moves, None):
        if former == version:
            return None
        if model.has(former) and not version_files.damage(model, former):
            return former
    return None
