"""Starts a run, or continues one, and stores what another machine needs to continue it."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from trainrelay import places
from trainrelay.checkpoint import records
from trainrelay.errors import RecipeError, UsageError
from trainrelay.process import supervise
from trainrelay.recipe.identity import differences, identity
from trainrelay.recipe.load import Source, load_stored
from trainrelay.runs import provenance
from trainrelay.runs.context import PREPARED, SETTINGS, RunContext
from trainrelay.store.find import find_run
from trainrelay.store.interface import Run, Store
from trainrelay.store.local_files import write_durably
from trainrelay.store.patience import Patience
from trainrelay.store.status import read_status

FIRST_CONTACT_SECONDS = 20
"""A store that has not answered yet is more likely a wrong address than an outage."""

_RECIPE, _CODE = "recipe.yaml", "code"
_FOLDERS_TAG = "trainrelay.folders"


def check(source: Source) -> Source:
    """Refuse a recipe whose code does not import. The code runs in a child process."""
    if source.code is None:
        job = "trainrelay.runs.jobs:check"
        source.code = supervise.call(
            job, source, what="importing the recipe's code", output_level=logging.DEBUG
        )
    return source


def open_run(store: Store, source: Source, id: str) -> RunContext:
    if not id.strip() or len(id) > 200 or not id.isprintable():
        raise UsageError(f"an id is 1 to 200 printable characters, not {id[:220]!r}")
    check(source)
    patience = Patience(min(source.recipe.checkpoint.outage, FIRST_CONTACT_SECONDS))
    context = RunContext(patience(store.open, source.recipe.name, id), source)
    adopt(context)
    return context


def reopen(store: Store, reference: str | None, overrides: Sequence[str]) -> RunContext:
    """A stored run with its stored recipe, and by default the newest unfinished one."""
    run = run_to_resume(store, reference)
    info = run.info()
    if _FOLDERS_TAG not in info.tags or (text := run.files.get(_RECIPE)) is None:
        raise UsageError(
            f"run {run.run_id} has no stored recipe; run the command or script that started it"
        )
    first, *others = map(Path, json.loads(info.tags[_FOLDERS_TAG]))
    folders = [first if first.is_dir() else Path.cwd(), *others, _fetch_code(run)]
    source = load_stored(text, overrides, folders, f"{_RECIPE} of run {run.run_id}")
    context = RunContext(run, source)
    if source.recipe.name != info.name:
        raise RecipeError(f"a run keeps its name: was {info.name}, is now {source.recipe.name}")
    _refuse_changes(context)
    check(source)
    return context


def adopt(context: RunContext) -> None:
    """Make this recipe and its code the run's own, unless that would change its result."""
    run, source = context.run, context.source
    _refuse_changes(context)
    run.files.put(_RECIPE, source.yaml())
    for name, file in (source.code or {}).items():
        run.files.put(f"{_CODE}/{name}", file)
    if _FOLDERS_TAG not in run.info().tags:
        run.set_parameters(provenance.parameters(source))
        folders = json.dumps(list(map(str, source.folders)))
        run.set_tags(provenance.tags(source.folders[0]) | {_FOLDERS_TAG: folders})


def prepare_data(context: RunContext) -> None:
    job = "trainrelay.runs.jobs:prepare"
    context.once(PREPARED, lambda: supervise.call(job, context.source, what="data.prepare"))


def _refuse_changes(context: RunContext) -> None:
    now = identity(context.source)
    if changed := differences(context.once(SETTINGS, lambda: now), now):
        trained = records.has_committed(context.run.info().records)
        raise RecipeError(
            f"run {context.run.run_id} was started with another recipe"
            f"{', and this one would change its result' if trained else ''}:\n  "
            + "\n  ".join(changed)
            + "\nUndo the change, or start a new run with another --id"
        )


def run_to_resume(store: Store, reference: str | None) -> Run:
    if reference is not None:
        return find_run(store, reference)
    for info in store.search():
        if _FOLDERS_TAG in info.tags and read_status(info)[0] != "finished":
            return store.run(info)
    raise UsageError(f"there is no unfinished run in {store}; `trainrelay show` lists the runs")


def _fetch_code(run: Run) -> Path:
    folder = places.cache() / _CODE / run.run_id
    for path in run.files.list(_CODE):
        file = Path(os.path.normpath(folder / path.removeprefix(f"{_CODE}/")))
        if file.is_relative_to(folder) and (content := run.files.get(path)) is not None:
            write_durably(file, content)
    return folder
