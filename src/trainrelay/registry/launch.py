"""The registry as the flow's process sees it. Nothing here imports torch."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from trainrelay.checkpoint import policy
from trainrelay.checkpoint.history import read_history
from trainrelay.process import supervise
from trainrelay.recipe.schema import Promote
from trainrelay.registry.alias import Alias
from trainrelay.registry.decision import Decision
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import Export
from trainrelay.runs.report import PROMOTION_TAG
from trainrelay.store.interface import key_of
from trainrelay.store.mlflow import MlflowRun
from trainrelay.store.mlflow_client import Connection
from trainrelay.store.mlflow_model import Model
from trainrelay.store.patience import impatient

log = logging.getLogger(__name__)


def register(context: RunContext, exports: Sequence[Export]) -> int:
    """The version of the best exported checkpoint, which is created if there is none."""
    run, model = _run_and_model(context)
    digests = {each.checkpoint for each in exports}
    exported = [each for each in read_history(context.run).live if each.sha256 in digests]
    best = (policy.ranked(exported) or exported[::-1])[0]
    version = context.patience(model.version_of, run.run_id, best.sha256)
    if version is None:
        folder = f"versions/step-{best.step:08d}-{key_of(model.name + best.sha256)[:12]}"
        own = [each for each in exports if each.checkpoint == best.sha256]
        job = "trainrelay.registry.jobs:store_version"
        supervise.call(
            job, context, best, own, folder, what="registering", output_level=logging.DEBUG
        )
        context.check_newest()
        source, tags = f"{run.artifact_uri}/{folder}", {"trainrelay.step": str(best.step)}
        version = context.patience(model.add_version, run.run_id, best.sha256, source, tags)
    log.info("step %d is version %d of %s", best.step, version, model.name)
    if _noted(context, model, version) is None:
        _note(context, {"model": model.name, "version": version})
    return version


def promote_once(context: RunContext, version: int) -> dict[str, Any]:
    """A run's own promotion. It is decided once, so that a resume cannot undo a rollback."""
    settings, (_, model) = context.recipe.promote or Promote(), _run_and_model(context)
    noted = _noted(context, model, version)
    if noted and noted.get("settings") == _key(settings):
        return noted
    for move in context.patience(Alias(model, settings.alias).standing).moves:
        if move.to == version:
            return _conclude(context, model, version, settings, Decision(True, move.reason))
    return promote(context, model, version, settings, force=False)


def promote(
    context: RunContext, model: Model, version: int, settings: Promote, force: bool
) -> dict[str, Any]:
    decision = supervise.call(
        "trainrelay.registry.jobs:promote",
        context,
        model,
        version,
        settings,
        force,
        what="the promotion's process",
        output_level=logging.DEBUG,
    )
    return _conclude(context, model, version, settings, decision)


def roll_back(name: str, alias: str) -> dict[str, Any]:
    model = Model(Connection.from_environment(), name)
    move = Alias(model, alias).roll_back()
    if move.before is not None:
        model.set_tags(move.before, {"trainrelay.rolled_back_to": str(move.to)})
    return {"model": name, "alias": alias, "version": move.to, "previous": move.before}


def _conclude(
    context: RunContext, model: Model, version: int, settings: Promote, decision: Decision
) -> dict[str, Any]:
    verdict = f"is the {settings.alias}" if decision.promoted else "is not promoted"
    log.info("version %d %s: %s", version, verdict, decision.reason)
    outcome = {
        "model": model.name,
        "version": version,
        "alias": settings.alias,
        "promoted": decision.promoted,
        "reason": decision.reason[:2000],
    }
    _note(context, outcome | {"settings": _key(context.recipe.promote or settings)})
    return outcome


def _run_and_model(context: RunContext) -> tuple[MlflowRun, Model]:
    run, settings = impatient(context.run), context.recipe.promote
    assert isinstance(run, MlflowRun)
    return run, Model(run.connection, (settings and settings.model) or context.recipe.name)


def _key(settings: Promote) -> str:
    return key_of(settings.model_dump_json(exclude_defaults=True))


def _noted(context: RunContext, model: Model, version: int) -> dict[str, Any] | None:
    noted: dict[str, Any] = json.loads(context.run.info().tags.get(PROMOTION_TAG, "{}"))
    return noted if (noted.get("model"), noted.get("version")) == (model.name, version) else None


def _note(context: RunContext, facts: dict[str, Any]) -> None:
    context.run.set_tags({PROMOTION_TAG: json.dumps(facts, ensure_ascii=False)})
