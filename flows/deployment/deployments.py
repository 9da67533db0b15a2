"""Makes a recipe's deployments: to run it, to export and to promote, for `serve` or a pool."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from httpx import HTTPError, HTTPStatusError
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentCreate, DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError

from trainrelay.errors import Outage, RecipeError, UsageError
from trainrelay.flows import deployed
from trainrelay.flows.deployment import automations, failed_runs, forms, recipe_bundle
from trainrelay.flows.deployment.deployment_run import RETRIES_LABEL
from trainrelay.flows.deployment.work_pool import WorkPool
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.recipe.sections.schedule import ScheduleConfig
from trainrelay.registry.alias import CANDIDATE
from trainrelay.runs.lifecycle import check_code

_FORMS: dict[str, Callable[[LoadedRecipe], forms.Form]] = {
    "run": forms.run_form,
    "export": forms.export_form,
    "promote": forms.promote_form,
    "reconcile": lambda loaded: forms.Form(loaded, {}),
}


@dataclass(frozen=True)
class Deployment:
    id: UUID
    name: str
    kind: str
    loaded: LoadedRecipe

    @property
    def takes_candidates(self) -> bool:
        """False if the recipe itself promotes to `candidate`, for someone else to pick up."""
        terms = self.loaded.recipe.promote
        return self.kind == "promote" and terms is not None and terms.alias != CANDIDATE


def check(recipes: Sequence[LoadedRecipe]) -> None:
    """Refuse a bad recipe before anything is made, and not when its schedule first starts it."""
    named: dict[str, LoadedRecipe] = {}
    for loaded in recipes:
        if (other := named.setdefault(_name(loaded), loaded)) is not loaded:
            raise UsageError(f"{other} and {loaded} are both named {_name(loaded)}; rename one")
        try:
            _schedules(loaded.recipe.schedule)
        except ValidationError:
            assert loaded.recipe.schedule is not None
            place, cron = loaded.where(("schedule", "cron")), loaded.recipe.schedule.cron
            problem = "should be a minute, an hour, a day, a month and a weekday"
            raise RecipeError(f"{place}: schedule.cron {problem}, not {cron!r}") from None
    for loaded in recipes:
        check_code(loaded)


@contextmanager
def prefect_client() -> Iterator[SyncPrefectClient]:
    client = get_client(sync_client=True)
    try:
        with client:
            yield client
    except HTTPError as error:
        if isinstance(error, HTTPStatusError) and error.response.status_code in (409, 422):
            raise UsageError(f"Prefect refused it: {error.response.text}") from None
        cause = str(error).partition("\n")[0]
        raise Outage(f"cannot use Prefect at {client.api_url}: {cause}") from None


def create(
    client: SyncPrefectClient, recipes: Sequence[LoadedRecipe], pool: WorkPool | None = None
) -> list[Deployment]:
    """Create or update them all. Without `pool` they are for `serve`."""
    if pool is None:
        for loaded in recipes:
            _refuse_pooled(client, loaded)
    automations.install(client, pooled=pool is not None)
    made = []
    for loaded in recipes:
        labels: dict[str, Any] = {RETRIES_LABEL: loaded.recipe.train.retries}
        labels |= recipe_bundle.upload(loaded) if pool else {}
        terms = loaded.recipe.promote
        kinds = ["run", "export", *(["promote"] if terms else [])]
        made += [_create(client, loaded, kind, labels, pool) for kind in kinds]
        asks, notifies = terms and terms.approval, loaded.recipe.notify.urls
        if pool and (asks or notifies):  # `serve` sees a Cancel or a failure by itself
            made.append(_create(client, loaded, "reconcile", labels, pool))
            if asks:
                automations.reconcile_after_cancel(client, _name(loaded), made[-1].id)
            if notifies:
                automations.reconcile_after_failure(client, _name(loaded), made[-1].id)
    return made


def _create(
    client: SyncPrefectClient, loaded: LoadedRecipe, kind: str, labels: Any, pool: WorkPool | None
) -> Deployment:
    flow = getattr(deployed, kind)
    schedule = loaded.recipe.schedule if kind == "run" else None
    planned = Deployment(UUID(int=0), f"{flow.name}/{_name(loaded)}", kind, loaded)
    if pool and pool.poll and planned.takes_candidates:
        schedule = ScheduleConfig(interval=pool.poll)
    request = DeploymentCreate(
        flow_id=client.create_flow_from_name(flow.name),
        name=_name(loaded),
        description=flow.description,
        entrypoint=f"{deployed.__name__}.{kind}",
        parameter_openapi_schema=_FORMS[kind](loaded).schema(),
        enforce_parameter_schema=True,
        schedules=_schedules(schedule),
        tags=[automations.TAG, *([automations.POOL_TAG] if pool else [])],
        labels=labels | (failed_runs.notify_labels(loaded.recipe) if kind == "run" else {}),
        work_pool_name=pool.name if pool else None,
        work_queue_name=pool.queue if pool else None,
        job_variables=pool.job_variables_for(loaded) if pool else {},
    )
    # The client's own method takes no labels. What is not sent, such as a pause, stays as it is.
    body = request.model_dump(mode="json", exclude_unset=True)
    id = UUID(client.request("POST", "/deployments/", json=body).json()["id"])
    return Deployment(id, planned.name, kind, loaded)


def _schedules(schedule: ScheduleConfig | None) -> list[DeploymentScheduleCreate]:
    if schedule is None:
        return []
    timing: CronSchedule | IntervalSchedule
    if schedule.interval:
        # It counts from a fixed midnight, or each restart of `serve` would delay the next run.
        anchor = datetime(2024, 1, 1, tzinfo=ZoneInfo(schedule.timezone)).astimezone(UTC)
        interval = timedelta(seconds=schedule.interval)
        timing = IntervalSchedule(interval=interval, anchor_date=anchor, timezone=schedule.timezone)
    else:
        timing = CronSchedule(cron=schedule.cron or "", timezone=schedule.timezone)
    # By its slug, Prefect keeps a schedule switched off that someone has switched off.
    return [DeploymentScheduleCreate(schedule=timing, slug="recipe")]


def _refuse_pooled(client: SyncPrefectClient, loaded: LoadedRecipe) -> None:
    name = f"{deployed.run.name}/{_name(loaded)}"
    with suppress(ObjectNotFound):
        if pool := client.read_deployment_by_name(name).work_pool_name:
            raise UsageError(
                f"{name} is deployed to the work pool {pool}; to serve it here instead, "
                "delete its deployments in Prefect first, or give the recipe another name"
            )


def _name(loaded: LoadedRecipe) -> str:
    """Prefect forbids a few characters that a recipe's name may have."""
    return re.sub(r"[&<>]", "-", loaded.recipe.name)
