"""The flows behind deployments. Their parameters are data: none names a file or runs code.

Deployments name these by their import paths, which therefore stay.
"""

import logging
from functools import partial
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient

from trainrelay.errors import RecipeError, UsageError
from trainrelay.flows import approval, pipeline
from trainrelay.flows.deployment import forms
from trainrelay.flows.deployment.deployment_run import Attendance, attended
from trainrelay.recipe.load import Source
from trainrelay.recipe.schema import Promote, Recipe
from trainrelay.recipe.sections.schedule import champion_overrides
from trainrelay.registry import candidate
from trainrelay.registry.launch import promote_version
from trainrelay.runs import opening
from trainrelay.runs.context import RunContext
from trainrelay.store.find import default_store
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import Model
from trainrelay.store.outage_retry import Patience
from trainrelay.store.status import read_status

log = logging.getLogger(__name__)

_CHAMPION_LABEL, _CANDIDATE_LABEL = "trainrelay.champion", "trainrelay.candidate"


@attended
def run(attendance: Attendance, parameters: dict[str, Any]) -> dict[str, Any]:
    """Train, export, validate, register and promote."""
    return pipeline.pipeline(_opened(attendance, parameters), attendance.progressed)


@attended
def export(attendance: Attendance, parameters: dict[str, Any]) -> dict[str, Any]:
    """Export and validate one of the recipe's runs again, with no training."""
    source = attendance.source()
    values, overrides = forms.to_export(source).read(parameters)
    name, reference = source.recipe.name, values.get("run")
    # Only this recipe's runs: exporting a run runs its code.
    found = [
        info
        for info in _patiently(default_store().search, reference)
        if info.name == name and (reference or read_status(info)[0] == "finished")
    ]
    if not found:
        raise UsageError(f"{name} has no {f'run {reference}' if reference else 'finished run'}")
    return pipeline.export_again(found[0].run_id, overrides)


@attended
def promote(attendance: Attendance, parameters: dict[str, Any]) -> dict[str, Any] | None:
    """Score a version against the champion, on the recipe's present terms."""
    source = attendance.source()
    version = forms.to_promote(source).read(parameters)[0].get("version")
    model, terms = model_of(source.recipe), source.recipe.promote
    if terms is None:
        raise RecipeError(f"{source} no longer has a promote section")
    if attendance.flow_run.auto_scheduled:
        pass_on_candidate(attendance.client, model, attendance.deployment.id)
        return None
    if version is None:
        version = attendance.pinned_version(_CANDIDATE_LABEL, partial(_candidate, model))
    decide = partial(promote_version, model.name, version, terms.alias, False, terms=terms)
    return pipeline.challenge(decide)


@attended
def reconcile(attendance: Attendance, parameters: dict[str, Any]) -> None:
    """Say on a version that its approval was cancelled. An automation starts this."""
    _patiently(approval.reconcile, attendance.client)


def model_of(recipe: Recipe) -> Model:
    return Model(Connection.from_environment(), (recipe.promote or Promote()).model or recipe.name)


def pass_on_candidate(client: SyncPrefectClient, model: Model, deployment: UUID) -> None:
    """Start the promotion's deployment if the alias `candidate` has moved."""

    def ask(version: int) -> None:
        log.info("version %d of %s is the candidate", version, model.name)
        client.create_flow_run_from_deployment(
            deployment, parameters={"version": version}, name=f"candidate-{version}"
        )

    candidate.notice(model, ask)


def _opened(attendance: Attendance, parameters: dict[str, Any]) -> RunContext:
    store, id = default_store(), str(attendance.flow_run.id)
    try:
        plain = attendance.source()
        overrides = forms.to_run(plain).read(parameters)[1]
        source = attendance.source([*_from_champion(attendance, plain), *overrides])
        if not (earlier := _patiently(store.search, id)) or earlier[0].name == source.recipe.name:
            return opening.open_run(store, source, id)
        raise RecipeError(f"its name is now {source.recipe.name}")
    except UsageError as error:
        # An edit of the recipe must not cost the runs that were under way.
        if not attendance.has_run_before or not _patiently(store.search, id):
            raise
        log.warning(
            "going on with the run's stored recipe, since the present one differs: %s", error
        )
    context = opening.reopen(store, id, [])
    opening.adopt(context)
    return context


def _from_champion(attendance: Attendance, source: Source) -> list[str]:
    recipe = source.recipe
    if recipe.schedule is None or recipe.schedule.start == "fresh":
        return []
    model, alias = model_of(recipe), (recipe.promote or Promote()).alias
    version = attendance.pinned_version(
        _CHAMPION_LABEL, lambda: _patiently(model.aliases_and_tags)[0].get(alias, 0)
    )
    if not version:
        log.info("there is no %s to start from yet", alias)
        return []
    written, replaced = source.written.get("warm_start") or {}, recipe.warm_start
    return champion_overrides(written, replaced.source if replaced else None, model.name, version)


def _candidate(model: Model) -> int:
    if not (version := _patiently(model.aliased, candidate.CANDIDATE)):
        raise UsageError(f"give a version, since none of {model.name} has the alias candidate")
    return int(version)


def _patiently(function: Any, *arguments: Any) -> Any:
    return Patience(opening.FIRST_CONTACT_SECONDS)(function, *arguments)
