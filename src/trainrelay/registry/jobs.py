"""Registering and promoting, in a child process."""

from collections.abc import Sequence

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.alias import Alias
from trainrelay.registry.decision import Decision, against_former, decide, with_approval
from trainrelay.registry.new_interface import with_interface
from trainrelay.registry.request import Approval
from trainrelay.registry.scoring.scorer import Scorer
from trainrelay.registry.version.package import store_version
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.store.mlflow.registered_model import ALIAS_TAG, STEP_TAG, RegisteredModel


def register(
    context: RunContext,
    model: RegisteredModel,
    checkpoint: Checkpoint,
    exports: Sequence[ExportRecord],
    variant: str | None,
    artifact_uri: str,
) -> int:
    source = f"{artifact_uri}/{store_version(context.run, checkpoint, exports, variant)}"
    settings = context.recipe.promote or PromoteConfig()
    tags = {STEP_TAG: str(checkpoint.step), ALIAS_TAG: settings.alias}
    context.check_newest()
    run_id, digest = context.run.run_id, checkpoint.sha256
    return context.outage_retry(model.add_version, run_id, digest, source, tags, variant)


def promote(
    context: RunContext,
    alias: Alias,
    version: int,
    settings: PromoteConfig,
    answer: Approval | None,
    force: bool = False,
    accept_new_interface: bool = False,
) -> Decision:
    """Score, decide and move the alias. It starts again if the alias has moved in the meantime."""
    retry, scorer = context.outage_retry, Scorer(context, alias.model, version, settings)
    command = ["promote", alias.model.name, str(version)]
    if alias.name != (context.recipe.promote or PromoteConfig()).alias:
        command += ["--alias", alias.name]
    while (state := retry(alias.state)).holder != version:
        champion = retry(alias.version_to_beat, state, version)
        monitor, scored = scorer.monitor(), scorer.score(champion)
        context.check_newest()
        decision = decide(*scored, monitor, settings)
        decision = with_interface(decision, *scored, accept_new_interface, command)
        if champion != state.holder:
            decision = against_former(decision, alias.name, champion)
        if settings.approval:
            decision = with_approval(decision, champion, answer)
        if applied := alias.apply(state, version, decision, force, retry):
            return applied
    return alias.already_held()
