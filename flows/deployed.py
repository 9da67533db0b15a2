"""The flows behind deployments. Their parameters are data: none names a file or runs code.

Deployments name these by their import paths, so those must never change.
"""

import logging
from functools import partial
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient

from trainrelay.errors import RecipeError, UsageError
from trainrelay.flows import approval, public
from trainrelay.flows.deployment import forms
from trainrelay.flows.deployment.deployment_run import DeploymentRun, deployment_flow
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.schema import Recipe
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.recipe.sections.schedule import champion_overrides
from trainrelay.registry.alias import CANDIDATE, poll_candidate
from trainrelay.registry.request import VersionPromotion
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.store.lookup import default_store
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.outage_retry import OutageRetry
from trainrelay.store.status import read_status
from trainrelay.unchanged.launch import SkippedNight, open_or_skip

log = logging.getLogger(__name__)

_CHAMPION_LABEL, _CANDIDATE_LABEL = "trainrelay.champion", "trainrelay.candidate"
_retrying = OutageRetry(lifecycle.FIRST_CONTACT_SECONDS)


@deployment_flow
def run(deployment_run: DeploymentRun, parameters: dict[str, Any]) -> dict[str, Any]:
    """Train, export, validate, register and promote."""
    return public.run_in_flow(_open_run(deployment_run, parameters), deployment_run.progressed)


@deployment_flow
def export(deployment_run: DeploymentRun, parameters: dict[str, Any]) -> dict[str, Any]:
    """Export and validate one of the recipe's runs again, with no training."""
    loaded = deployment_run.loaded()
    values, overrides = forms.export_form(loaded).read(parameters)
    name, reference = loaded.recipe.name, values.get("run")
    # Exporting a run runs its code, so a trigger may name only this recipe's runs.
    found = [
        info
        for info in _retrying(default_store().search, reference)
        if info.name == name and (reference or read_status(info).status == "finished")
    ]
    if not found:
        raise UsageError(f"{name} has no {f'run {reference}' if reference else 'finished run'}")
    return public.export_in_flow(found[0].run_id, overrides)


@deployment_flow
def promote(deployment_run: DeploymentRun, parameters: dict[str, Any]) -> dict[str, Any] | None:
    """Score a version against the champion, on the recipe's present terms."""
    loaded = deployment_run.loaded()
    values = forms.promote_form(loaded).read(parameters)[0]
    version, accept = values.get("version"), values.get("accept_new_interface", False)
    model, terms = model_of(loaded.recipe), loaded.recipe.promote
    if terms is None:
        raise RecipeError(f"{loaded} no longer has a promote section")
    if deployment_run.flow_run.auto_scheduled:
        pass_on_candidate(deployment_run.client, model, deployment_run.deployment.id)
        return None
    if version is None:
        version = deployment_run.pinned_version(
            _CANDIDATE_LABEL, partial(_candidate_version, model)
        )
    request = VersionPromotion(
        model.name, version, terms.alias, terms=terms, accept_new_interface=accept
    )
    return public.promote_in_flow(request, loaded.recipe.notify)


@deployment_flow
def reconcile(deployment_run: DeploymentRun, parameters: dict[str, Any]) -> None:
    """Close a cancelled approval, and announce a failure. An automation starts this."""
    _retrying(approval.reconcile, deployment_run.client)


def model_of(recipe: Recipe) -> RegisteredModel:
    name = (recipe.promote or PromoteConfig()).model or recipe.name
    return RegisteredModel(Connection.from_environment(), name)


def pass_on_candidate(client: SyncPrefectClient, model: RegisteredModel, deployment: UUID) -> None:
    """Start the promotion's deployment if the alias `candidate` has moved."""

    def ask(version: int) -> None:
        log.info("version %d of %s is the candidate", version, model.name)
        client.create_flow_run_from_deployment(
            deployment, parameters={"version": version}, name=f"candidate-{version}"
        )

    poll_candidate(model, ask)


def _open_run(
    deployment_run: DeploymentRun, parameters: dict[str, Any]
) -> RunContext | SkippedNight:
    store, id = default_store(), str(deployment_run.flow_run.id)
    try:
        plain = deployment_run.loaded()
        deployment_run.notifier.use_recipe(plain.recipe)
        overrides = forms.run_form(plain).read(parameters)[1]
        asked = deployment_run.loaded(overrides) if overrides else plain
        skip_unchanged = bool(asked.recipe.schedule and asked.recipe.schedule.skip_unchanged)
        loaded = deployment_run.loaded([*_champion_overrides(deployment_run, plain), *overrides])
        if not (earlier := _retrying(store.search, id)) or earlier[0].name == loaded.recipe.name:
            return open_or_skip(loaded, id, skip_unchanged, without_champion=asked)
        raise RecipeError(f"its name is now {loaded.recipe.name}")
    except UsageError as error:
        # An edit of the recipe must not cost the runs that were under way.
        if not deployment_run.has_run_before or not _retrying(store.search, id):
            raise
        log.warning(
            "going on with the run's stored recipe, since the present one differs: %s", error
        )
    context = lifecycle.reopen(store, id, [])
    lifecycle.adopt_recipe_and_code(context)
    return context


def _champion_overrides(deployment_run: DeploymentRun, loaded: LoadedRecipe) -> list[str]:
    recipe = loaded.recipe
    if recipe.schedule is None or recipe.schedule.start == "fresh":
        return []
    model, alias = model_of(recipe), (recipe.promote or PromoteConfig()).alias
    version = deployment_run.pinned_version(
        _CHAMPION_LABEL, lambda: _retrying(model.aliases_and_tags)[0].get(alias, 0)
    )
    if not version:
        log.info("there is no %s to start from yet", alias)
        return []
    written, replaced = loaded.written.get("warm_start") or {}, recipe.warm_start
    return champion_overrides(written, replaced.source if replaced else None, model.name, version)


def _candidate_version(model: RegisteredModel) -> int:
    if not (version := _retrying(model.aliased, CANDIDATE)):
        raise UsageError(f"give a version, since none of {model.name} has the alias candidate")
    return int(version)
