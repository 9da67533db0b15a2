"""Compares a night with the last finished run, in the flow's process. It imports no torch."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import Damaged, Interrupted, Outage, TrainrelayError
from trainrelay.process.job import Job, LazyJobs
from trainrelay.recipe.load import LoadedRecipe
from trainrelay.runs import lifecycle, report
from trainrelay.runs.context import PREPARED, RunContext
from trainrelay.runs.pinned import code
from trainrelay.store.base import Run, RunInfo, check_label
from trainrelay.store.folder import FolderStore
from trainrelay.store.mlflow.client import Connection
from trainrelay.store.mlflow.runs import MlflowStore
from trainrelay.store.outage_retry import OutageRetry, with_retry
from trainrelay.unchanged import digests

if TYPE_CHECKING:
    from trainrelay.unchanged import jobs
else:
    jobs = LazyJobs(__name__)

log = logging.getLogger(__name__)


class SkippedNight(NamedTuple):
    same_as: Run

    def as_json(self) -> dict[str, Any]:
        return report.describe(self.same_as, download=False) | {"skipped": True, "promoted": False}


def open_or_skip(
    loaded: LoadedRecipe,
    id: str,
    skip_unchanged: bool,
    without_champion: LoadedRecipe | None = None,
) -> RunContext | SkippedNight:
    """As `lifecycle.open_run`. A night that is skipped makes no run; one that has a run goes on."""
    check_label("an id", id)
    store = MlflowStore(Connection.from_environment())
    recipe = digests.recipe_digest(without_champion or loaded)
    prepared: list[Any] = []
    if skip_unchanged and (last := _run_to_compare(store, loaded, id)):
        if change := _find_change(last, lifecycle.check_code(loaded), recipe, prepared):
            log.info("not skipped: %s", change)
        else:
            log.info("skipped: nothing has changed since run %s", last.run_id)
            return SkippedNight(last)
    context = lifecycle.open_run(store, loaded, id)
    for result in prepared:
        context.store_once(PREPARED, lambda: result)  # noqa: B023
    if context.loaded is loaded:  # Otherwise it goes on with an older ready recipe.
        digests.note_digests(context.run, {digests.RECIPE: recipe})
    return context


def note_other_data(context: RunContext) -> None:
    """Note the data sets that training did not build, unless a night cannot be skipped anyway."""
    noted = digests.read_digests(context.run.info())
    wanted = [
        (index, key)
        for index, key in digests.used_data(context.loaded)
        if digests.data_key(index, key) not in noted
        and (key == "test" or not context.recipe.trains)
    ]
    if wanted and digests.RECIPE in noted and all(noted.values()):
        try:
            digests.note_digests(context.run, _digest_data(context, wanted))
        except (Interrupted, Outage):
            raise
        except TrainrelayError as error:  # It is for the task that needs the data to report.
            log.debug("%s", error)


def _run_to_compare(store: MlflowStore, loaded: LoadedRecipe, id: str) -> Run | None:
    name, seconds = loaded.recipe.name, loaded.recipe.checkpoint.outage
    retry = OutageRetry(min(seconds, lifecycle.FIRST_CONTACT_SECONDS))
    if any(info.name == name for info in retry(store.search, id)):
        return None
    if (last := retry(store.last_finished, name)) is None:
        log.info("not skipped: %s has no finished run", name)
        return None
    return with_retry(retry(store.run, last), OutageRetry(seconds))


def _find_change(last: Run, loaded: LoadedRecipe, recipe: str, prepared: list[Any]) -> str | None:
    """The first difference. If `data.prepare` has to run, its result is added to `prepared`."""
    info, used = last.info(), digests.used_data(loaded)
    noted, since = digests.read_digests(info), f"has changed since run {last.run_id}"
    if noted.get(digests.RECIPE) != recipe:
        return f"the recipe, or one of its variables, {since}"
    for index, key in used:
        if not noted.get(digests.data_key(index, key)):
            return f"data.{key} has no fingerprint(), so it counts as changed"
    # Jobs need a run to work in. The night's own is made only if something has changed.
    with scratch_folder("comparison") as folder:
        trial = RunContext(FolderStore(folder).open(loaded.recipe.name, "trial"), loaded)
        try:
            if loaded.recipe.data.prepare:
                lifecycle.prepare_data(trial)
                prepared.append(trial.stored(PREPARED))
            if not _has_same_code(last, loaded):
                return f"the code {since}"
            if not _has_same_prepared(info, trial.run.info()):
                return f"the result of data.prepare {since}"
            now = _digest_data(trial, used)
        except Interrupted:
            raise
        except TrainrelayError as error:  # The run meets it again, with retries, and records it.
            return f"the data cannot be compared: {str(error).splitlines()[0]}"
    changed = (key for at, key in used if noted[name := digests.data_key(at, key)] != now[name])
    return next((f"data.{key} {since}" for key in changed), None)


def _has_same_code(last: Run, loaded: LoadedRecipe) -> bool:
    copy = code.current_copy(last)
    if copy is None or copy.digest != code.digest_of(loaded.snapshot or {}):
        return False
    try:  # A file that is imported inside a function has joined the copy later.
        return not code.StoredCode(last, copy, loaded.folders).edited
    except Damaged:
        return False


def _has_same_prepared(last: RunInfo, trial: RunInfo) -> bool:
    return last.records.get(PREPARED) == trial.records.get(PREPARED)


def _digest_data(context: RunContext, wanted: Sequence[tuple[int, str]]) -> dict[str, str | None]:
    return context.run_quiet_job(Job(jobs.digest_data, context, wanted), "reading the data's state")
