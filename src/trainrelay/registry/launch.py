"""Registers, promotes and rolls back, in the flow's process. Nothing here imports torch."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import CodeError, Interrupted, Outage, Refused, TrainrelayError, UsageError
from trainrelay.process.job import Job, LazyJobs
from trainrelay.recipe.export_formats import ONNX
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.registry.alias import Alias, rolled_back
from trainrelay.registry.decision import Decision, comparison_of, summary_of
from trainrelay.registry.new_interface import refuse_rollback
from trainrelay.registry.request import Approval, PromotionResult, RunPromotion, VersionPromotion
from trainrelay.registry.version.presentation import present_version
from trainrelay.registry.version.variants import variant_of
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.report import PROMOTION_TAG
from trainrelay.runs.slurm_jobs import run_device_job
from trainrelay.store.base import key_of
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.mlflow.runs import MlflowRun
from trainrelay.store.outage_retry import OutageRetry, without_retry

if TYPE_CHECKING:
    from trainrelay.registry import jobs
else:
    jobs = LazyJobs(__name__)

log = logging.getLogger(__name__)

_PROMOTING = "the process that was to promote the version"


def register(context: RunContext, exports: Sequence[ExportRecord]) -> int:
    """The version of the best checkpoint as it was exported, created if there never was one."""
    model, passed = _model_of(context), [each for each in exports if each.passed]
    digests = {each.checkpoint for each in passed if each.format == ONNX.name}
    history = read_history(context.run)
    exported = [each for each in history.live if each.sha256 in digests]
    if not exported:
        raise Refused("there is nothing to register: no checkpoint's ONNX export has passed")
    best = history.best_of(exported)
    shipped = [each for each in passed if each.checkpoint == best.sha256]
    variant = variant_of(context, model, best, shipped)
    version = context.outage_retry(model.version_of, context.run.run_id, best.sha256, variant)
    if version is None:
        # A model that was deleted and made again gives its numbers out anew.
        _write_run_tag(context, {})
        root = _mlflow_run(context).artifact_uri
        job = Job(jobs.register, context, model, best, shipped, variant, root)
        version = context.run_quiet_job(job, "the process that was to register the version")
    log.info("step %d is version %d of %s", best.step, version, model.name)
    if not _read_run_tag(context, model, version):
        present_version(context, model, version, best, shipped)
        _write_run_tag(context, {"model": model.name, "version": version})
    return version


def promote(
    request: RunPromotion | VersionPromotion, answer: Approval | None = None
) -> PromotionResult:
    """Score a version against the champion, and move the alias to it if it wins."""
    if isinstance(request, RunPromotion):
        return _promote_for_run(request.context, request.version, answer)
    return _promote_version(request, answer)


def roll_back(name: str, alias: str, accept_new_interface: bool = False) -> dict[str, Any]:
    model = RegisteredModel(Connection.from_environment(), name)
    check = None if accept_new_interface else partial(refuse_rollback, model, alias)
    move = Alias(model, _valid_alias(alias)).roll_back(check)
    return {"model": name, "alias": alias, "version": move.to, "previous": move.before}


def _promote_for_run(context: RunContext, version: int, answer: Approval | None) -> PromotionResult:
    settings = context.recipe.promote or PromoteConfig()
    alias = Alias(_model_of(context), settings.alias)
    earlier = _read_run_tag(context, alias.model, version)
    if earlier.get("settings") == _settings_key(context, settings):
        return _result(alias, version, Decision(earlier["promoted"], earlier["reason"]))
    decision = context.outage_retry(_decide_from_history, alias, context.run.run_id, version)
    if decision is None:
        job = Job(jobs.promote, context, alias, version, settings, answer)
        decision = run_device_job(context, job, _PROMOTING)
    result = _logged(_result(alias, version, decision))
    _record_on_run(context, result, settings)
    return result


def _promote_version(request: VersionPromotion, answer: Approval | None) -> PromotionResult:
    model = RegisteredModel(Connection.from_environment(), request.model)
    version, retry = request.version, OutageRetry(lifecycle.FIRST_CONTACT_SECONDS)
    default = retry(model.competes_for, version)
    alias = Alias(model, _valid_alias(default if request.alias is None else request.alias))
    context = None
    try:
        context = reopen_run(model, version, "To promote it unscored, add --force")
        settings = request.terms or context.recipe.promote or PromoteConfig()
        settings = settings.model_copy(update={"alias": alias.name})
        waivers = request.force, request.accept_new_interface
        job = Job(jobs.promote, context, alias, version, settings, answer, *waivers)
        decision = run_device_job(context, job, _PROMOTING, stored=True)
    except (Outage, Interrupted):
        raise
    except TrainrelayError as error:
        # Whoever set the alias `candidate` looks for the answer on the version.
        if not (request.force or (request.terms and isinstance(error, UsageError))):
            raise
        lines = str(error).splitlines() or [error.kind]
        cause = lines[-1] if isinstance(error, CodeError) else lines[0]
        unscored, applied = Decision(False, f"it cannot be scored: {cause}"), None
        while applied is None:
            applied = alias.apply(retry(alias.state), version, unscored, request.force, retry)
        decision = applied
    result = _logged(_result(alias, version, decision))
    # The run reports on its own version and alias, and keeps the reason why it was promoted.
    if context and (own := context.recipe.promote) and own.alias == alias.name:
        earlier = _read_run_tag(context, model, version)
        if earlier and not earlier.get("promoted"):
            _record_on_run(context, result, own)
    return result


def _decide_from_history(alias: Alias, run_id: str, version: int) -> Decision | None:
    """The decision on a run's own version, where the alias's history leaves nothing to score."""
    state, own = alias.state(), alias.model.versions_of(run_id) | {version}
    held = next((move for move in state.moves if version in (move.to, move.before)), None)
    again = f"only `trainrelay promote` makes it the {alias.name} now"
    if state.holder != version:
        if (removed := rolled_back(state.moves, own)) is not None:
            return Decision(False, f"version {removed} of this run was rolled back, so {again}")
        if held and state.holder in own:
            return Decision(False, f"version {state.holder} of this run took its place, so {again}")
    if held:
        by_hand = f"it was made the {alias.name} by hand"
        return Decision(True, held.reason if held.to == version else by_hand)
    return None if alias.model.has(version) else Decision(False, "it has been deleted")


def _result(alias: Alias, version: int, decision: Decision) -> PromotionResult:
    details = decision.details
    if not details:  # nothing was scored this time, so the figures are those of the last time
        with suppress(Outage):
            details = alias.last_decision(version)
    return PromotionResult(
        model=alias.model.name,
        version=version,
        alias=alias.name,
        promoted=decision.promoted,
        reason=decision.reason,
        awaits_approval=decision.awaits_approval,
        champion=details.get("champion"),
        figures=details.get("figures", {}),
        champion_figures=details.get("champion_figures", {}),
        compared_figures=details.get("compared_figures", {}),
        comparison=comparison_of(details),
        summary=summary_of(details),
    )


def _logged(result: PromotionResult) -> PromotionResult:
    verdict = f"was promoted to {result.alias}" if result.promoted else "is not promoted"
    log.info("version %d %s: %s", result.version, verdict, result.reason)
    return result


def _mlflow_run(context: RunContext) -> MlflowRun:
    if not isinstance(run := without_retry(context.run), MlflowRun):
        raise UsageError("promote needs MLflow: a plain folder has no registry")
    return run


def _model_of(context: RunContext) -> RegisteredModel:
    name = (context.recipe.promote or PromoteConfig()).model or context.recipe.name
    return RegisteredModel(_mlflow_run(context).connection, name)


def reopen_run(model: RegisteredModel, version: int, advice: str = "") -> RunContext:
    """The run that made `version`. If there is none, `advice` ends the error."""
    store, run_id = default_store(), model.run_id(version)
    if run_id is None or not store.search(run_id):
        problem = f"version {version} of {model.name} has no trainrelay run to be scored by"
        raise UsageError(f"{problem}\n{advice}".rstrip())
    return lifecycle.reopen_as_stored(store, run_id)


def _valid_alias(alias: str) -> str:
    try:
        return PromoteConfig(alias=alias).alias
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UsageError(f"the alias {alias!r} {problem}") from None


def _settings_key(context: RunContext, settings: PromoteConfig) -> str:
    terms = settings.model_dump(exclude_defaults=True)
    if test := context.recipe.data.test:
        terms["data.test"] = test.model_dump(mode="json", exclude_defaults=True)
    return key_of(json.dumps(terms, sort_keys=True))


def _record_on_run(context: RunContext, result: PromotionResult, settings: PromoteConfig) -> None:
    """The key of the settings marks the promotion as decided, which a wait for approval is not."""
    decided = {} if result.awaits_approval else {"settings": _settings_key(context, settings)}
    _write_run_tag(context, result.as_json() | decided)


def _read_run_tag(context: RunContext, model: RegisteredModel, version: int) -> dict[str, Any]:
    """What the run has recorded of this version. It is empty if the tag is about another."""
    facts: dict[str, Any] = json.loads(context.run.info().tags.get(PROMOTION_TAG, "{}"))
    return facts if (facts.get("model"), facts.get("version")) == (model.name, version) else {}


def _write_run_tag(context: RunContext, facts: dict[str, Any]) -> None:
    context.run.set_tags({PROMOTION_TAG: json.dumps(facts, ensure_ascii=False)})
