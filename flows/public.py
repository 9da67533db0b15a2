"""The four flows that users call, and the parts of them that the deployments' flows share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from trainrelay.export.launch import try_export_settings
from trainrelay.flows import links
from trainrelay.flows.approval import wait_for_approval
from trainrelay.flows.pipeline import export_and_validate, run_pipeline
from trainrelay.flows.server.hosted_flow import flow
from trainrelay.flows.task_set import TaskSet
from trainrelay.recipe.load import LoadedRecipe, load
from trainrelay.registry.request import RunPromotion, VersionPromotion
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.runs.report import describe
from trainrelay.store.lookup import default_store
from trainrelay.tasks import page
from trainrelay.tasks import pipeline_tasks as tasks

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
    recipe: str | Path | LoadedRecipe, overrides: Sequence[str] = (), id: str | None = None
) -> dict[str, Any]:
    """Train, export, validate, register and promote. The same name and `id` continue a run."""
    loaded = recipe if isinstance(recipe, LoadedRecipe) else load(recipe, overrides)
    id = str(flow_run.id) if id is None else id
    return run_in_flow(lifecycle.open_run(default_store(), loaded, id))


@flow
def resume(
    run: str | None = None, overrides: Sequence[str] = (), new_code: bool = False
) -> dict[str, Any]:
    """Continue a run with its stored recipe and code; by default the newest unfinished one."""
    context = lifecycle.reopen(default_store(), run, overrides, new_code)
    lifecycle.adopt_recipe_and_code(context)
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
    context: RunContext, on_progress: Callable[[], None] = lambda: None
) -> dict[str, Any]:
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
    with links.showing_run(context):
        exports = export_and_validate(context, PREFECT_TASKS, again=True)
    return describe(context.run, exports) | {"status": "finished", "error": None}


def promote_in_flow(request: VersionPromotion) -> dict[str, Any]:
    with page.showing(None):
        return wait_for_approval(request, tasks.promote(request)).as_json()
