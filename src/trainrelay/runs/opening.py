"""Starts a run, or continues one, and stores what another machine needs to continue it."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trainrelay.checkpoint import records
from trainrelay.errors import Damaged, RecipeError, UsageError
from trainrelay.process import supervise
from trainrelay.recipe.identity import differences, identity
from trainrelay.recipe.load import Source, load_stored
from trainrelay.runs import code, provenance
from trainrelay.runs.context import PREPARED, SETTINGS, RunContext
from trainrelay.store.find import find_run
from trainrelay.store.interface import Run, Store, check_label
from trainrelay.store.patience import Patience
from trainrelay.store.status import read_status

FIRST_CONTACT_SECONDS = 20
"""A store that has not answered yet is more likely a wrong address than an outage."""

_RECIPE = "recipe.yaml"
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
    check_label("an id", id)
    check(source)
    patience = Patience(min(source.recipe.checkpoint.outage, FIRST_CONTACT_SECONDS))
    context = RunContext(patience(store.open, source.recipe.name, id), source)
    adopt(context)
    if _FOLDERS_TAG not in context.run.info().tags:
        context.run.set_parameters(provenance.parameters(source))
        context.run.set_tags(provenance.tags(source.folders[0]))
    # Last, because it marks the run as one that can be resumed. Each time, because folders move.
    context.run.set_tags({_FOLDERS_TAG: json.dumps(list(map(str, source.folders)))})
    return context


def reopen(store: Store, reference: str | None, overrides: Sequence[str]) -> RunContext:
    """A stored run with its stored recipe, and by default the newest unfinished one."""
    run = run_to_resume(store, reference)
    info = run.info()
    if _FOLDERS_TAG not in info.tags:
        raise UsageError(
            f"run {run.run_id} has no stored recipe; run the command or script that started it"
        )
    label = f"{_RECIPE} of run {run.run_id}"
    if (text := run.files.get(_RECIPE)) is None:
        raise Damaged(f"{label} is missing; is its artifact folder mounted?")
    first, *others = map(Path, json.loads(info.tags[_FOLDERS_TAG]))
    folders = code.completed(run, [first if first.is_dir() else Path.cwd(), *others])
    if not _is_a_map(text):
        raise Damaged(f"{label} is damaged; run the command that started it again")
    source = load_stored(text, overrides, folders, label)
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
    code.store(run, source.code or {})


def prepare_data(context: RunContext) -> None:
    job = "trainrelay.runs.jobs:prepare"
    context.once(PREPARED, lambda: supervise.call(job, context.source, what="data.prepare"))


def _is_a_map(text: bytes) -> bool:
    try:
        return isinstance(YAML(typ="safe", pure=True).load(text), dict)
    except YAMLError:
        return False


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
