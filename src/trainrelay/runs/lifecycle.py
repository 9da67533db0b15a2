"""Starts or continues a run, and stores what a resume needs."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainrelay import errors
from trainrelay.errors import CodeError, Damaged, Outage, RecipeError, UsageError
from trainrelay.process.job import Job, LazyJobs
from trainrelay.process.launch import run_job
from trainrelay.recipe.load import LoadedRecipe, load_stored, with_stored_base
from trainrelay.runs import freed, provenance
from trainrelay.runs.context import PREPARED, RunContext
from trainrelay.runs.pinned import code, settings
from trainrelay.store.base import FOLDERS_TAG, ID_TAG, Run, Store, check_label
from trainrelay.store.lookup import find_run
from trainrelay.store.outage_retry import OutageRetry
from trainrelay.store.status import read_status

if TYPE_CHECKING:
    from trainrelay.runs import jobs
else:
    jobs = LazyJobs(__name__)

log = logging.getLogger(__name__)

FIRST_CONTACT_SECONDS = 20
"""A store that has not answered yet is more likely a wrong address than an outage."""

# An edit of the code may mend these errors. A kill, a signal or an outage leaves nothing to mend.
_CODE_MAY_MEND = {error.kind for error in (CodeError, RecipeError, UsageError, errors.Refused)}
_CODE_MAY_MEND |= {errors.Diverged.kind, errors.DataError.kind, errors.StateError.kind}
_RECIPE, _READY_RECIPE = "recipe.yaml", "ready_recipe"


def check_code(loaded: LoadedRecipe) -> LoadedRecipe:
    """Refuse a recipe whose code does not import. The code runs in a child process."""
    if loaded.snapshot is None:
        _check_snapshot(loaded, {})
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
    """Start the run with this name and id, or continue it if it exists."""
    check_label("an id", id)
    _check_output_folder(loaded)
    check_code_unless_stored(store, loaded, id)
    outage_retry = OutageRetry(min(loaded.recipe.checkpoint.outage, FIRST_CONTACT_SECONDS))
    context = RunContext(outage_retry(store.open, loaded.recipe.name, id), loaded)
    loaded = context.loaded = _as_begun(context.run, loaded)
    settings.refuse_changes(context)
    _choose_code(context, new_code=False)
    adopt_recipe_and_code(context)
    if FOLDERS_TAG not in context.run.info().tags:
        context.run.set_parameters(provenance.parameters(loaded))
        context.run.set_tags(provenance.tags(loaded.folders[0]))
    # This tag marks the run as resumable, so it comes last. Folders move, so it is always written.
    context.run.set_tags({FOLDERS_TAG: json.dumps(list(map(str, loaded.folders)))})
    return context


def reopen(
    store: Store, reference: str | None, overrides: Sequence[str], new_code: bool = False
) -> RunContext:
    """A stored run with its stored recipe, and by default the newest unfinished one.

    With `new_code`, this machine's Python files are used, however the run last ended.
    """
    context = _load_stored_recipe(run_to_resume(store, reference), overrides)
    _check_output_folder(context.loaded)
    settings.refuse_changes(context)
    _choose_code(context, new_code)
    return context


def reopen_as_stored(store: Store, reference: str) -> RunContext:
    """A run with its stored recipe and code, to score its model by. None of that code runs yet.

    Its variables may have changed, since a model is scored as a file and on today's rows.
    """
    context = _load_stored_recipe(find_run(store, reference), [])
    context.code_copy = copy = code.current_copy(context.run)
    assert copy is not None
    context.loaded.snapshot = code.StoredCode(context.run, copy, context.loaded.folders).as_stored()
    return context


def run_to_resume(store: Store, reference: str | None) -> Run:
    """The run that `reference` names, and by default the newest unfinished one."""
    if reference is not None:
        return find_run(store, reference)
    for info in store.search():
        if FOLDERS_TAG in info.tags and read_status(info).status != "finished":
            return store.run(info)
    raise UsageError(f"there is no unfinished run in {store}; `trainrelay show` lists the runs")


def adopt_recipe_and_code(context: RunContext) -> None:
    """Make the recipe and the code of an opened run its own, for later attempts too."""
    freed.refuse_new_work(context, _RECIPE)
    settings.store_variable_pins(context)
    context.run.files.put(_RECIPE, context.loaded.yaml())
    code.make_current(context.run, store_code(context))


def store_code(context: RunContext) -> code.CodeCopy:
    """New code goes beside the earlier copies. The run goes on with it only once it is adopted."""
    context.code_copy = code.store(context.run, context.loaded.snapshot or {}, context.code_copy)
    return context.code_copy


def prepare_data(context: RunContext) -> None:
    """Run `data.prepare` unless the run has its result. Code that it generates is stored too."""

    def prepare() -> Any:
        result, generated = run_job(Job(jobs.prepare, context), what="data.prepare")
        if generated:
            context.loaded.snapshot = (context.loaded.snapshot or {}) | generated
            context.code_copy = None
            code.make_current(context.run, store_code(context))
        return result

    context.store_once(PREPARED, prepare)


def _as_begun(run: Run, loaded: LoadedRecipe) -> LoadedRecipe:
    """An upgrade may have changed the ready recipe. The run then keeps the one that it has."""
    if loaded.ready_base is None:
        return loaded
    info, digest = run.info(), loaded.ready_base.digest
    if FOLDERS_TAG not in info.tags:
        run.record(_READY_RECIPE, digest)
    elif info.records.get(_READY_RECIPE) != digest and (text := run.files.get(_RECIPE)):
        log.info("run %s keeps the ready recipe as it was when the run began", run.run_id)
        return with_stored_base(loaded, text, f"{_RECIPE} of run {run.run_id}")
    return loaded


def _load_stored_recipe(run: Run, overrides: Sequence[str]) -> RunContext:
    info = run.info()
    if FOLDERS_TAG not in info.tags:
        raise UsageError(
            f"run {run.run_id} has no stored recipe; run the command or script that started it"
        )
    label = f"{_RECIPE} of run {run.run_id}"
    if (text := run.files.get(_RECIPE)) is None:
        raise Damaged(f"{label} is missing; is its artifact folder mounted?")
    folders = [Path(folder) for folder in json.loads(info.tags[FOLDERS_TAG])]
    loaded = load_stored(text, overrides, folders, label)
    if loaded.recipe.name != info.name:
        raise RecipeError(f"a run keeps its name: was {info.name}, is now {loaded.recipe.name}")
    return RunContext(run, loaded)


def _choose_code(context: RunContext, new_code: bool) -> None:
    """Use the run's stored code, or this machine's if that was asked for or may mend the run."""
    run, loaded = context.run, context.loaded
    if (copy := code.current_copy(run)) is None:
        check_code(loaded)
        return
    stored, error = code.StoredCode(run, copy, loaded.folders), read_status(run.info()).error
    wants_edits = stored.edited and (new_code or (error and error["kind"] in _CODE_MAY_MEND))
    if wants_edits or not _try_stored_code(loaded, stored):
        _check_snapshot(loaded, stored.with_edits())
        for file in stored.edited.values():
            log.warning("%s has changed since the run last used it; it goes on with this one", file)
        return
    context.code_copy = copy
    if stored.edited:
        log.warning(
            "the run keeps its stored code, without the changes to %s. To use them, start "
            "a new run, or: trainrelay resume %s --new-code",
            ", ".join(map(str, stored.edited.values())),
            run.run_id,
        )


def _try_stored_code(loaded: LoadedRecipe, stored: code.StoredCode) -> bool:
    """Returns False if it fails and this machine has edits that may work in its place."""
    try:
        _check_snapshot(loaded, stored.as_stored())
    except (RecipeError, CodeError) as failure:
        if not stored.edited:
            raise
        log.info("the run's stored code fails: %s", str(failure).partition("\n")[0])
        return False
    return True


def _check_snapshot(loaded: LoadedRecipe, snapshot: dict[str, bytes]) -> None:
    """Check the recipe with these files in the place of those on disk, and give them to it."""
    checked = loaded.snapshot
    if checked is None or not checked.items() <= snapshot.items():
        job = Job(jobs.check_code, loaded, snapshot)
        snapshot = run_job(job, what="importing the recipe's code", output_level=logging.DEBUG)
    loaded.snapshot = snapshot


def _check_output_folder(loaded: LoadedRecipe) -> None:
    """This is no part of `check_code`, since `deploy` may run on a machine without the folder."""
    settings, key = loaded.recipe.export, ("export", "output")
    if settings.formats and settings.output:
        folder = loaded.folders[0] / Path(settings.output.folder).expanduser()
        nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            problem = f"export.output: {nearest} is no folder to write to"
            raise RecipeError(f"{loaded.where(key)}: {problem}")
