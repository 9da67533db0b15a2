"""Refuses to continue a run with settings or variables that would change its result."""

from trainrelay.checkpoint.protocol import records
from trainrelay.errors import RecipeError
from trainrelay.recipe.identity import describe_differences, identity
from trainrelay.runs.context import PREPARED, SETTINGS, VARIABLES, RunContext
from trainrelay.runs.pinned import variables


def refuse_changes(context: RunContext) -> None:
    now = identity(context.loaded)
    before = context.store_once(SETTINGS, lambda: now)
    # A value that was written out may move into a variable, as a password has to.
    expanded = identity(context.loaded, expanded=True)
    now |= {key: text for key, text in expanded.items() if before.get(key) == text}
    if changed := describe_differences(before, now) or _changed_variables(context):
        trained = records.has_committed(context.run.info().records)
        raise RecipeError(
            f"run {context.run.run_id} was started with another recipe"
            f"{', and this one would change its result' if trained else ''}:\n  "
            + "\n  ".join(changed)
            + "\nUndo the change, or start a new run with another --id"
        )


def _changed_variables(context: RunContext) -> list[str]:
    stored = context.run.info().records
    if not (names := _variable_records(context)):
        return []
    is_unused = PREPARED not in stored and not records.has_committed(stored)
    before, now = context.stored(names[-1]), variables.pin_variables(context.loaded)
    return variables.describe_changes(before, now, is_unused)


def store_variable_pins(context: RunContext) -> None:
    """Store their digests when the run begins, and again if an unused path has been mended."""
    names, now = _variable_records(context), variables.pin_variables(context.loaded)
    if now and (not names or variables.describe_changes(context.stored(names[-1]), now)):
        context.store_once(f"{VARIABLES}{len(names) + 1:04d}", lambda: now)
        refuse_changes(context)  # another process may have been the first to store its own


def _variable_records(context: RunContext) -> list[str]:
    return sorted(name for name in context.run.info().records if name.startswith(VARIABLES))
