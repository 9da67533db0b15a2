"""What runs after what."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from trainrelay.export.launch import chosen_checkpoints, require_passed, try_export_settings
from trainrelay.flows import approval, links
from trainrelay.flows.alongside import exporting_alongside
from trainrelay.flows.server.hosted_flow import flow
from trainrelay.recipe.load import LoadedRecipe, load
from trainrelay.recipe.schema import TrainConfig
from trainrelay.registry import launch as registry
from trainrelay.runs import lifecycle
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.report import describe
from trainrelay.store.lookup import default_store
from trainrelay.tasks import export as export_tasks
from trainrelay.tasks import page
from trainrelay.tasks import registry as registry_tasks
from trainrelay.tasks import training as training_tasks
from trainrelay.training.launch import tidy


@flow
def run(
    recipe: str | Path | LoadedRecipe, overrides: Sequence[str] = (), id: str | None = None
) -> dict[str, Any]:
    """Train, export, validate, register and promote. The same name and `id` continue a run."""
    loaded = recipe if isinstance(recipe, LoadedRecipe) else load(recipe, overrides)
    return pipeline(
        lifecycle.open_run(default_store(), loaded, str(flow_run.id) if id is None else id)
    )


@flow
def resume(
    run: str | None = None, overrides: Sequence[str] = (), new_code: bool = False
) -> dict[str, Any]:
    """Continue a run with its stored recipe and code; by default the newest unfinished one."""
    context = lifecycle.reopen(default_store(), run, overrides, new_code)
    lifecycle.adopt_recipe_and_code(context)
    return pipeline(context)


@flow
def export(run: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Export and validate again, with no training. The run's recipe and the registry stay as is."""
    return export_again(run, overrides)


@flow
def promote(
    name: str, version: int, alias: str | None = None, force: bool = False
) -> dict[str, Any]:
    """Score a version against the champion, by the recipe of the run that made it."""
    return challenge(partial(registry.promote_version, name, version, alias, force))


def pipeline(context: RunContext, progressed: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """`progressed` is called whenever a checkpoint has been saved."""
    retries = context.recipe.train.retries
    links.link_run_to_flow_run(context)
    with links.showing_run(context):
        with context.tracked():
            if context.recipe.data.prepare:
                training_tasks.prepare(context)
            try_export_settings(context)
            with exporting_alongside(context, progressed) as (on_save, early_exports):
                for stage in context.loaded.stages:
                    training_tasks.train(context, stage, on_save)
            exports = _export_chosen(context, earlier=early_exports)
            if context.recipe.promote:
                version = registry_tasks.register(context, exports)
                decide = partial(registry.promote_once, context, version)
                outcome = registry_tasks.promote(decide, retries)
            tidy(context)
        # The run has finished by now, however long a person takes to answer.
        if context.recipe.promote:
            approval.settled(outcome, decide, retries)
    return describe(context.run)


def export_again(run: str, overrides: Sequence[str]) -> dict[str, Any]:
    # An export registers nothing, so the promotion's need for ONNX does not bind it.
    context = lifecycle.reopen(default_store(), run, ["promote=null", *overrides], new_code=True)
    lifecycle.store_code(context)
    context.announce()
    with links.showing_run(context):
        exports = _export_chosen(context, again=True)
    return describe(context.run, exports) | {"status": "finished", "error": None}


def challenge(decide: approval.Decide) -> dict[str, Any]:
    retries = TrainConfig().retries
    with page.showing(None):
        outcome = registry_tasks.promote(partial(decide, None), retries)
        return approval.settled(outcome, decide, retries)


def _export_chosen(
    context: RunContext, again: bool = False, earlier: Sequence[ExportRecord] = ()
) -> list[ExportRecord]:
    formats, done = context.recipe.export.formats, {(e.checkpoint, e.format) for e in earlier}
    exports = [*earlier] + [
        export_tasks.export(context, checkpoint, format, again)
        for checkpoint in (chosen_checkpoints(context) if formats else ())
        for format in formats
        if (checkpoint.sha256, format) not in done
    ]
    require_passed(context, exports)
    return exports
