"""The registry as the flow's process sees it. Nothing here imports torch."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from trainrelay import errors
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Refused, TrainrelayError, UsageError
from trainrelay.process import supervise
from trainrelay.recipe.schema import PromoteConfig
from trainrelay.registry.alias import Alias, rolled_back
from trainrelay.registry.decision import Approval, Decision
from trainrelay.registry.promotion import settle
from trainrelay.registry.variants import variant_of
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.report import PROMOTION_TAG
from trainrelay.store.base import key_of
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.mlflow.runs import MlflowRun
from trainrelay.store.outage_retry import OutageRetry, without_retry

log = logging.getLogger(__name__)

ALIAS_TAG = "trainrelay.alias"


def register(context: RunContext, exports: Sequence[ExportRecord]) -> int:
    """The version of the best checkpoint as it was exported, created if there never was one."""
    model, passed = _model_of(context), [each for each in exports if each.passed]
    digests = {each.checkpoint for each in passed if each.format == "onnx"}
    history = read_history(context.run)
    exported = [each for each in history.live if each.sha256 in digests]
    if not exported:
        raise Refused("there is nothing to register: no checkpoint's ONNX export has passed")
    best = history.best_of(exported)
    own = [each for each in passed if each.checkpoint == best.sha256]
    variant = variant_of(context, model, best, own)
    version = context.outage_retry(model.version_of, context.run.run_id, best.sha256, variant)
    if version is None:
        # A model that was deleted and made again gives its numbers out anew.
        _note(context, {})
        version = _in_child("register", context, model, best, own, variant)
    log.info("step %d is version %d of %s", best.step, version, model.name)
    if not _noted(context, model, version):
        _note(context, {"model": model.name, "version": version})
    return version


def promote_once(
    context: RunContext, version: int, answer: Approval | None = None
) -> dict[str, Any]:
    """A run's own promotion. It is decided once, so that a resume cannot undo a rollback."""
    settings, model = context.recipe.promote or PromoteConfig(), _model_of(context)
    noted = _noted(context, model, version)
    if noted.pop("settings", None) == _key(settings):
        return noted
    decision = context.outage_retry(
        _foregone, Alias(model, settings.alias), context.run.run_id, version
    )
    decision = decision or _in_child("promote", context, model, version, settings, False, answer)
    outcome = _outcome(model, version, settings.alias, decision)
    _note_outcome(context, outcome, settings)
    return outcome


def promote_version(
    name: str,
    version: int,
    alias: str | None,
    force: bool,
    answer: Approval | None = None,
    terms: PromoteConfig | None = None,
) -> dict[str, Any]:
    """Score a version by the recipe of its run. With `force`, not even that run is needed.

    `terms` take the place of that recipe's `promote` section.
    """
    model = RegisteredModel(Connection.from_environment(), name)
    outage_retry = OutageRetry(lifecycle.FIRST_CONTACT_SECONDS)
    tags = outage_retry(model.tags, version)
    target = _checked(tags.get(ALIAS_TAG, PromoteConfig().alias) if alias is None else alias)
    context = None
    try:
        context = _context_of(model, version)
        settings = terms or context.recipe.promote or PromoteConfig()
        settings = settings.model_copy(update={"alias": target})
        decision = _in_child("promote", context, model, version, settings, force, answer)
    except (errors.Outage, errors.Interrupted):
        raise
    except TrainrelayError as error:
        # Whoever set the alias `candidate` looks for the answer on the version.
        if not (force or (terms and isinstance(error, UsageError))):
            raise
        lines = str(error).splitlines() or [error.kind]
        cause = lines[-1] if isinstance(error, errors.CodeError) else lines[0]
        unscored = Decision(False, f"it cannot be scored: {cause}")
        decision = settle(Alias(model, target), version, lambda _: unscored, force, outage_retry)
    outcome = _outcome(model, version, target, decision)
    # The run reports on its own version and alias, and keeps the reason why it was promoted.
    if context and (own := context.recipe.promote) and own.alias == target:
        noted = _noted(context, model, version)
        if noted and not noted.get("promoted"):
            _note_outcome(context, outcome, own)
    return outcome


def awaits_approval(outcome: dict[str, Any]) -> bool:
    return "awaits_approval" in outcome


def grounds(outcome: dict[str, Any]) -> dict[str, Any]:
    """The record of the last decision on an outcome's version, with its figures."""
    model = RegisteredModel(Connection.from_environment(), outcome["model"])
    tags = model.tags(outcome["version"]) if model.has(outcome["version"]) else {}
    return dict(json.loads(tags.get(f"trainrelay.decision.{outcome['alias']}", "{}")))


def roll_back(name: str, alias: str) -> dict[str, Any]:
    move = Alias(RegisteredModel(Connection.from_environment(), name), _checked(alias)).roll_back()
    return {"model": name, "alias": alias, "version": move.to, "previous": move.before}


def mlflow_run(context: RunContext) -> MlflowRun:
    if not isinstance(run := without_retry(context.run), MlflowRun):
        raise UsageError("promote needs MLflow: a plain folder has no registry")
    return run


def _foregone(alias: Alias, run_id: str, version: int) -> Decision | None:
    """The outcome of a run's own promotion, where the alias's history leaves nothing to score."""
    seen, own = alias.standing(), alias.model.versions_of(run_id) | {version}
    held = next((move for move in seen.moves if version in (move.to, move.before)), None)
    again = f"only `trainrelay promote` makes it the {alias.name} now"
    if seen.holder != version:
        if (removed := rolled_back(seen.moves, own)) is not None:
            return Decision(False, f"version {removed} of this run was rolled back, so {again}")
        if held and seen.holder in own:
            return Decision(False, f"version {seen.holder} of this run took its place, so {again}")
    if held:
        by_hand = f"it was made the {alias.name} by hand"
        return Decision(True, held.reason if held.to == version else by_hand)
    return None if alias.model.has(version) else Decision(False, "it has been deleted")


def _model_of(context: RunContext) -> RegisteredModel:
    name = (context.recipe.promote or PromoteConfig()).model or context.recipe.name
    return RegisteredModel(mlflow_run(context).connection, name)


def _context_of(model: RegisteredModel, version: int) -> RunContext:
    store, run_id = default_store(), model.run_id(version)
    if run_id is None or not store.search(run_id):
        raise UsageError(
            f"version {version} of {model.name} has no trainrelay run to be scored by\n"
            "To promote it unscored, add --force"
        )
    return lifecycle.reopen_as_stored(store, run_id)


def _checked(alias: str) -> str:
    try:
        return PromoteConfig(alias=alias).alias
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UsageError(f"the alias {alias!r} {problem}") from None


def _in_child(job: str, context: RunContext, *arguments: Any) -> Any:
    return supervise.call(
        f"trainrelay.registry.jobs:{job}",
        context,
        *arguments,
        what=f"the process that was to {job} the version",
        hang_timeout=max(context.recipe.train.hang_timeout, 1800),
        output_level=logging.DEBUG,
    )


def _outcome(
    model: RegisteredModel, version: int, alias: str, decision: Decision
) -> dict[str, Any]:
    verdict = f"was promoted to {alias}" if decision.promoted else "is not promoted"
    log.info("version %d %s: %s", version, verdict, decision.reason)
    facts: dict[str, Any] = {"model": model.name, "version": version, "alias": alias}
    if decision.awaits_approval:
        facts["awaits_approval"] = {"champion": decision.grounds["champion"]}
    return facts | {"promoted": decision.promoted, "reason": decision.reason}


def _key(settings: PromoteConfig) -> str:
    return key_of(json.dumps(settings.model_dump(exclude_defaults=True), sort_keys=True))


def _noted(context: RunContext, model: RegisteredModel, version: int) -> dict[str, Any]:
    noted: dict[str, Any] = json.loads(context.run.info().tags.get(PROMOTION_TAG, "{}"))
    return noted if (noted.get("model"), noted.get("version")) == (model.name, version) else {}


def _note_outcome(context: RunContext, outcome: dict[str, Any], settings: PromoteConfig) -> None:
    """The key of the settings marks it as decided, which a wait for approval is not."""
    decided = {} if awaits_approval(outcome) else {"settings": _key(settings)}
    _note(context, outcome | decided)


def _note(context: RunContext, facts: dict[str, Any]) -> None:
    context.run.set_tags({PROMOTION_TAG: json.dumps(facts, ensure_ascii=False)})
