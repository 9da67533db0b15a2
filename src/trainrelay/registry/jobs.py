"""Registering and promoting: the jobs of child processes."""

from collections.abc import Sequence

from trainrelay.checkpoint.manifest import Checkpoint
from trainrelay.process import child
from trainrelay.recipe.schema import Promote
from trainrelay.registry import package
from trainrelay.registry.alias import Alias
from trainrelay.registry.decision import Approval, Contender, Decision, approved, decide
from trainrelay.registry.launch import ALIAS_TAG, mlflow_run
from trainrelay.registry.promotion import settle
from trainrelay.registry.scoring import Scorer
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import Export
from trainrelay.store.mlflow_model import Model


def register(
    context: RunContext, model: Model, checkpoint: Checkpoint, exports: Sequence[Export]
) -> int:
    context.patience.on_wait = child.beat
    run, settings = mlflow_run(context), context.recipe.promote or Promote()
    source = f"{run.artifact_uri}/{package.store(context.run.files, checkpoint, exports)}"
    tags = {"trainrelay.step": str(checkpoint.step), ALIAS_TAG: settings.alias}
    context.check_newest()
    return context.patience(model.add_version, run.run_id, checkpoint.sha256, source, tags)


def promote(
    context: RunContext,
    model: Model,
    version: int,
    settings: Promote,
    force: bool,
    answer: Approval | None = None,
) -> Decision:
    context.patience.on_wait = child.beat
    scorer = Scorer(context, model)

    def judge(holder: int | None) -> Decision:
        monitor = scorer.monitor()
        contenders = scorer.score(version, holder) if monitor else (Contender(version), None)
        context.check_newest()
        decision = decide(*contenders, monitor, settings)
        return approved(decision, holder, answer) if settings.approval else decision

    return settle(Alias(model, settings.alias), version, judge, force, context.patience)
