"""A run's side of `prune`: it shows what it needs, and once freed it can only be described."""

import json
import logging

from ruamel.yaml import YAML

from trainrelay.checkpoint.protocol import freeing
from trainrelay.runs.context import RunContext
from trainrelay.runs.report import PROMOTION_TAG

log = logging.getLogger(__name__)

STARTS_FROM_TAG = "trainrelay.starts_from"
"""`warm_start.from`, if that is a run or a version. The `warm_start.*` tags come only later."""

_SHIPPED_SECTIONS = ("export", "processor")


def keep_from_prune(context: RunContext) -> bool:
    """Call this once the run is marked as running. Returns False if it has been freed."""
    run, start = context.run, context.loaded.stages[0].recipe.warm_start
    if freeing.RUN in freeing.veto(run):
        log.info("the run has finished and was freed, so nothing is trained or exported again")
        return False
    if start and start.source.startswith(("run:", "models:/")):
        run.set_tags({STARTS_FROM_TAG: start.source})
    return True


def registered_version(context: RunContext) -> int | None:
    """The version that the run has registered in the model that its recipe names, if any."""
    facts, settings = json.loads(context.run.info().tags.get(PROMOTION_TAG, "{}")), context.recipe
    is_named = settings.promote and facts.get("model") == (settings.promote.model or settings.name)
    return int(facts["version"]) if is_named else None


def refuse_new_work(context: RunContext, recipe_file: str) -> None:
    """Refuse a recipe that asks a freed run for other files than its stored recipe did."""
    if not freeing.is_freed(context.run.info().records):
        return
    stored = YAML(typ="safe").load(context.run.files.get(recipe_file) or "{}")
    changed = [
        key for key in _SHIPPED_SECTIONS if stored.get(key) != context.loaded.written.get(key)
    ]
    if context.recipe.promote and registered_version(context) is None:
        changed.append("promote")
    if changed:
        raise freeing.Freed(
            f"run {context.run.run_id} was freed by `prune` or `retention`, and a change of "
            f"{' and '.join(changed)} needs its checkpoints\n"
            "Undo the change, or start a new run with another --id"
        )
