"""The four flows that users call, and the parts of them that the deployments' flows share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from trainrelay.export.launch import try_export_settings
from trainrelay.flows import links, outcomes
from trainrelay.flows.approval import wait_for_approval
from trainrelay.flows.notify.decisions import announce_decision
from trainrelay.flows.notify.failures import FailureNotifier
from trainrelay.flows.pipeline import export_and_validate, run_pipeline
from trainrelay.flows.server.hosted_flow import flow
from trainrelay.flows.task_set import TaskSet
from trainrelay.recipe.load import LoadedRecipe, load
from trainrelay.recipe.sections.notify import NotifyConfig
from trainrelay.registry.request import RunPromotion, VersionPromotion
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.runs.journal.log import storing_log
from trainrelay.runs.report import describe
from trainrelay.store.base import ID_TAG
from trainrelay.store.lookup import default_store
from trainrelay.tasks import page
from trainrelay.tasks import pipeline_tasks as tasks
from trainrelay.unchanged.digests import RECIPE, note_digests, recipe_digest
from trainrelay.unchanged.launch import SkippedNight, open_or_skip

PREFECT_TASKS = TaskSet(
    prepare_data=tasks.prepare_data,
    try_export_settings=try_export_settings,
    train=tasks.train,
    export=tasks.export,
    register=tasks.register,
    promote=tasks.promote,
)


@flow
def run(
    recipe: str | Path | LoadedRecipe,
    overrides: Sequence[str] = (),
    id: str | None = None,
    skip_unchanged: bool = False,
) -> dict[str, Any]:
    """Train, export, validate, register and promote. The same name and `id` continue a run."""
    id = str(flow_run.id) if id is None else id
    with FailureNotifier(id, links.flow_run_page()).watching() as notifier:
        loaded = recipe if isinstance(recipe, LoadedRecipe) else load(recipe, overrides)
        notifier.use_recipe(loaded.recipe)
        if loaded.recipe.notify.urls:
            outcomes.announce_killed_nights(loaded.recipe.name, but=id)
        return run_in_flow(open_or_skip(loaded, id, skip_unchanged))


@flow
def resume(
    run: str | None = None, overrides: Sequence[str] = (), new_code: bool = False
) -> dict[str, Any]:
    """Continue a run with its stored recipe and code; by default the newest unfinished one."""
    context = lifecycle.reopen(default_store(), run, overrides, new_code)
    id = context.run.info().tags.get(ID_TAG)
    with FailureNotifier(id, links.flow_run_page()).watching() as notifier:
        notifier.use_recipe(context.recipe)
        lifecycle.adopt_recipe_and_code(context)
        if overrides:
            note_digests(context.run, {RECIPE: recipe_digest(context.loaded)})
        return run_in_flow(context)


@flow
def export(run: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Export and validate again, with no training. The run's recipe and the registry stay as is."""
    return export_in_flow(run, overrides)


@flow
def promote(
    name: str,
    version: int,
    alias: str | None = None,
    force: bool = False,
    accept_new_interface: bool = False,
) -> dict[str, Any]:
    """Score a version against the champion, by the recipe of the run that made it."""
    return promote_in_flow(
        VersionPromotion(name, version, alias, force, accept_new_interface=accept_new_interface)
    )


def run_in_flow(
    context: RunContext | SkippedNight, on_progress: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    if isinstance(context, SkippedNight):
        with page.showing(None):
            text = f"Nothing has changed since run {context.same_as.run_id}."
            page.report("skipped", "skipped", text)
        return context.as_json()
    links.link_run_to_flow_run(context)
    with links.showing_run(context):
        # The run has finished once the pipeline returns, however long a person takes to answer.
        if promotion := run_pipeline(context, PREFECT_TASKS, on_progress):
            wait_for_approval(RunPromotion(context, promotion.version), promotion)
    return describe(context.run)


def export_in_flow(run: str, overrides: Sequence[str]) -> dict[str, Any]:
    # An export registers nothing, so it need not include the ONNX file that a promotion needs.
    context = lifecycle.reopen(default_store(), run, ["promote=null", *overrides], new_code=True)
    lifecycle.store_code(context)
    context.announce()
    with links.showing_run(context), storing_log(context.run):
        exports = export_and_validate(context, PREFECT_TASKS, again=True)
    return describe(context.run, exports) | {"status": "finished", "error": None}


def promote_in_flow(
    request: VersionPromotion, notify: NotifyConfig | None = None
) -> dict[str, Any]:
    """`notify` takes the place of that section in the recipe of the version's run."""
    with page.showing(None):
        result = tasks.promote(request)
        announce_decision(request, result, links.flow_run_page(), notify)
        return wait_for_approval(request, result, notify).as_json()
