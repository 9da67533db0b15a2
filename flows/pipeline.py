"""What runs after what."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prefect.runtime import flow_run

from trainrelay.errors import UsageError
from trainrelay.export.launch import chosen, require_passed
from trainrelay.flows.alongside import exporting_alongside
from trainrelay.flows.hosting import flow
from trainrelay.recipe.load import Source, load
from trainrelay.recipe.schema import Promote
from trainrelay.registry import launch as registry
from trainrelay.runs import opening
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import Export
from trainrelay.runs.report import describe
from trainrelay.store.find import default_store
from trainrelay.store.mlflow_client import Connection
from trainrelay.store.mlflow_model import Model
from trainrelay.tasks import export as export_tasks
from trainrelay.tasks import registry as registry_tasks
from trainrelay.tasks import training as training_tasks
from trainrelay.training.launch import tidy


@flow
def run(
    recipe: str | Path | Source, overrides: Sequence[str] = (), id: str | None = None
) -> dict[str, Any]:
    """Train, export, validate, register and promote. The same name and `id` continue a run."""
    source = recipe if isinstance(recipe, Source) else load(recipe, overrides)
    return _pipeline(
        opening.open_run(default_store(), source, str(flow_run.id) if id is None else id)
    )


@flow
def resume(run: str | None = None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Continue a run with its stored recipe; by default the newest unfinished one."""
    context = opening.reopen(default_store(), run, overrides)
    opening.adopt(context)
    return _pipeline(context)


@flow
def export(run: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Export and validate again, with no training. The run's recipe and the registry stay as is."""
    context = opening.reopen(default_store(), run, overrides)
    context.announce()
    exports = _export_chosen(context, again=True)
    return describe(context.run, exports) | {"status": "finished", "error": None}


@flow
def promote(
    name: str, version: int, alias: str | None = None, force: bool = False
) -> dict[str, Any]:
    """Score a version against the champion, by the recipe of the run that made it."""
    model = Model(Connection.from_environment(), name)
    if (run_id := model.run_id(version)) is None or not default_store().search(run_id):
        raise UsageError(f"version {version} of {name} has no trainrelay run to be scored by")
    context = opening.reopen(default_store(), run_id, [f"promote.alias={alias}"] if alias else [])
    settings = context.recipe.promote or Promote()
    decide = partial(registry.promote, context, model, version, settings, force)
    return registry_tasks.promote(context, decide)


def _pipeline(context: RunContext) -> dict[str, Any]:
    with context.tracked():
        if context.recipe.data.prepare:
            training_tasks.prepare(context)
        with exporting_alongside(context) as (on_save, early_exports):
            for stage in context.source.stages:
                training_tasks.train(context, stage, on_save)
        exports = _export_chosen(context, earlier=early_exports)
        if context.recipe.promote:
            version = registry_tasks.register(context, exports)
            registry_tasks.promote(context, partial(registry.promote_once, context, version))
        tidy(context)
    return describe(context.run)


def _export_chosen(
    context: RunContext, again: bool = False, earlier: Sequence[Export] = ()
) -> list[Export]:
    formats, done = context.recipe.export.formats, {(e.checkpoint, e.format) for e in earlier}
    exports = [*earlier] + [
        export_tasks.export(context, checkpoint, format, again)
        for checkpoint in (chosen(context) if formats else ())
        for format in formats
        if (checkpoint.sha256, format) not in done
    ]
    require_passed(context, exports)
    return exports
