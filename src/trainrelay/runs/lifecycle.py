"""Starts a run, or continues one, and stores what another machine needs to continue it."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trainrelay.checkpoint.protocol import records
from trainrelay.errors import (
    CodeError,
    Damaged,
    DataError,
    Diverged,
    Outage,
    RecipeError,
    Refused,
    StateError,
    UsageError,
)
from trainrelay.process import supervise
from trainrelay.recipe import variables
from trainrelay.recipe.identity import differences, expanded, identity
from trainrelay.recipe.load import LoadedRecipe, load_stored
from trainrelay.runs import code, provenance
from trainrelay.runs.context import PREPARED, SETTINGS, VARIABLES, RunContext
from trainrelay.runs.export_checks import check_output_folder
from trainrelay.store.base import FOLDERS_TAG, ID_TAG, Run, Store, check_label
from trainrelay.store.lookup import find_run
from trainrelay.store.outage_retry import OutageRetry
from trainrelay.store.status import read_status

log = logging.getLogger(__name__)

FIRST_CONTACT_SECONDS = 20
"""A store that has not answered yet is more likely a wrong address than an outage."""

# An exception or a refusal. After a kill, a signal or an outage, there is nothing to mend.
_CODE_MAY_MEND = {
    error.kind
    for error in (CodeError, Refused, Diverged, DataError, StateError, RecipeError, UsageError)
}
_RECIPE = "recipe.yaml"


def check_code(loaded: LoadedRecipe) -> LoadedRecipe:
    """Refuse a recipe whose code does not import. The code runs in a child process."""
    if loaded.snapshot is None:
        _check_with(loaded, {})
    return loaded


def check_code_unless_stored(store: Store, loaded: LoadedRecipe, id: str | None) -> None:
    """As `check_code`, but a run that exists may use its stored code, whatever is on disk."""
    try:
        check_code(loaded)
    except (RecipeError, CodeError):
        with suppress(Outage):
            found = [(info.name, info.tags.get(ID_TAG)) for info in store.search(id)] if id else []
            if (loaded.recipe.name, id) in found:
                return
        raise


def open_run(store: Store, loaded: LoadedRecipe, id: str) -> RunContext:
    check_label("an id", id)
    check_output_folder(loaded)
    check_code_unless_stored(store, loaded, id)
    outage_retry = OutageRetry(min(loaded.recipe.checkpoint.outage, FIRST_CONTACT_SECONDS))
    context = RunContext(outage_retry(store.open, loaded.recipe.name, id), loaded)
    _refuse_changes(context)
    _choose_code(context, new_code=False)
    adopt_recipe_and_code(context)
    if FOLDERS_TAG not in context.run.info().tags:
        context.run.set_parameters(provenance.parameters(loaded))
        context.run.set_tags(provenance.tags(loaded.folders[0]))
    # Last, because it marks the run as one that can be resumed. Each time, because folders move.
    context.run.set_tags({FOLDERS_TAG: json.dumps(list(map(str, loaded.folders)))})
    return context


def reopen(
    store: Store, reference: str | None, overrides: Sequence[str], new_code: bool = False
) -> RunContext:
    """A stored run with its stored recipe, and by default the newest unfinished one.

    With `new_code`, this machine's Python files are used, however the run last ended.
    """
    context = _with_stored_recipe(run_to_resume(store, reference), overrides)
    check_output_folder(context.loaded)
    _refuse_changes(context)
    _choose_code(context, new_code)
    return context


def reopen_as_stored(store: Store, reference: str) -> RunContext:
    """A run with its stored recipe and code, to score its model by. None of that code runs yet.

    Its variables may have changed, since a model is scored as a file and on today's rows.
    """
    context = _with_stored_recipe(find_run(store, reference), [])
    run, loaded = context.run, context.loaded
    context.code_copy = copy = code.current(run) or code.list_first_copy(run)
    loaded.snapshot = code.StoredCode(run, copy, loaded.folders).as_stored()
    return context


def adopt_recipe_and_code(context: RunContext) -> None:
    """Make the recipe and the code of an opened run its own, for later attempts too."""
    _pin_variables(context)
    context.run.files.put(_RECIPE, context.loaded.yaml())
    code.make_current(context.run, store_code(context))


def store_code(context: RunContext) -> code.CodeCopy:
    """New code goes beside the earlier copies. The run goes on with it only once it is adopted."""
    context.code_copy = code.store(context.run, context.loaded.snapshot or {}, context.code_copy)
    return context.code_copy


def prepare_data(context: RunContext) -> None:
    def prepare() -> Any:
        job = "trainrelay.runs.jobs:prepare"
        result, generated = supervise.call(job, context, what="data.prepare")
        if generated:
            context.loaded.snapshot = (context.loaded.snapshot or {}) | generated
            context.code_copy = None
            code.make_current(context.run, store_code(context))
        return result

    context.once(PREPARED, prepare)


def _with_stored_recipe(run: Run, overrides: Sequence[str]) -> RunContext:
    info = run.info()
    if FOLDERS_TAG not in info.tags:
        raise UsageError(
            f"run {run.run_id} has no stored recipe; run the command or script that started it"
        )
    label = f"{_RECIPE} of run {run.run_id}"
    if (text := run.files.get(_RECIPE)) is None:
        raise Damaged(f"{label} is missing; is its artifact folder mounted?")
    first, *others = map(Path, json.loads(info.tags[FOLDERS_TAG]))
    folders = [first if first.is_dir() else Path.cwd(), *others]
    if not _is_a_map(text):
        raise Damaged(f"{label} is damaged; run the command that started it again")
    loaded = load_stored(text, overrides, folders, label)
    context = RunContext(run, loaded)
    if loaded.recipe.name != info.name:
        raise RecipeError(f"a run keeps its name: was {info.name}, is now {loaded.recipe.name}")
    return context


def _choose_code(context: RunContext, new_code: bool) -> None:
    """The run's stored code, or this machine's if that was asked for or may mend the run."""
    run, loaded, info = context.run, context.loaded, context.run.info()
    copy = code.current(run) or (code.list_first_copy(run) if FOLDERS_TAG in info.tags else None)
    if copy is None:
        check_code(loaded)
        return
    stored, error = code.StoredCode(run, copy, loaded.folders), read_status(info)[1]
    may_be_mended = new_code or (error and error["kind"] in _CODE_MAY_MEND)
    if not (stored.edited and may_be_mended):
        try:
            _check_with(loaded, stored.as_stored())
        except (RecipeError, CodeError) as failure:
            if not stored.edited:
                raise
            log.info("the run's stored code fails: %s", str(failure).partition("\n")[0])
        else:
            context.code_copy = copy
            if stored.edited:
                log.warning(
                    "the run keeps its stored code, without the changes to %s. To use them, start "
                    "a new run, or: trainrelay resume %s --new-code",
                    ", ".join(map(str, stored.edited.values())),
                    run.run_id,
                )
            return
    _check_with(loaded, stored.with_edits())
    for file in stored.edited.values():
        log.warning("%s has changed since the run last used it; it goes on with this one", file)


def _check_with(loaded: LoadedRecipe, snapshot: dict[str, bytes]) -> None:
    """Check the recipe with these files in the place of those on disk, and give them to it."""
    checked = loaded.snapshot
    if checked is None or not checked.items() <= snapshot.items():
        job, what = "trainrelay.runs.jobs:check", "importing the recipe's code"
        snapshot = supervise.call(job, loaded, snapshot, what=what, output_level=logging.DEBUG)
    loaded.snapshot = snapshot


def _is_a_map(text: bytes) -> bool:
    try:
        return isinstance(YAML(typ="safe", pure=True).load(text), dict)
    except YAMLError:
        return False


def _refuse_changes(context: RunContext) -> None:
    now = identity(context.loaded)
    before = context.once(SETTINGS, lambda: now)
    # A value that was written out may move into a variable, as a password has to.
    now |= {key: text for key, text in expanded(context.loaded).items() if before.get(key) == text}
    if changed := differences(before, now) or _changed_variables(context):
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
    return variables.changes(context.stored(names[-1]), variables.pins(context.loaded), is_unused)


def _pin_variables(context: RunContext) -> None:
    """At the first opening, and again if a path has been mended before anything used it."""
    names, now = _variable_records(context), variables.pins(context.loaded)
    if now and (not names or variables.changes(context.stored(names[-1]), now)):
        context.once(f"{VARIABLES}{len(names) + 1:04d}", lambda: now)
        _refuse_changes(context)  # another process may have been the first to store its own


def _variable_records(context: RunContext) -> list[str]:
    return sorted(name for name in context.run.info().records if name.startswith(VARIABLES))


def run_to_resume(store: Store, reference: str | None) -> Run:
    if reference is not None:
        return find_run(store, reference)
    for info in store.search():
        if FOLDERS_TAG in info.tags and read_status(info)[0] != "finished":
            return store.run(info)
    raise UsageError(f"there is no unfinished run in {store}; `trainrelay show` lists the runs")
