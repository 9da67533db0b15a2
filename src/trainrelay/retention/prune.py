"""Carries out a plan: proposes it, looks again, commits, unregisters, and deletes the files.

checkpoint/protocol/freeing.py says why that is safe beside runs, promotions and rollbacks.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from trainrelay.checkpoint.format import manifest
from trainrelay.checkpoint.protocol import freeing
from trainrelay.checkpoint.protocol.history import read_history
from trainrelay.errors import Interrupted, TrainrelayError, headline
from trainrelay.recipe.sections.retention import RetentionConfig
from trainrelay.retention import sweep
from trainrelay.retention.inventory import (
    FREED_TAG,
    PRUNING_TAG,
    half_pruned_runs,
    list_versions,
    places_of,
    read_inventory,
)
from trainrelay.retention.plan import FinishedRun, OwnVersion, Plan, make_plan
from trainrelay.runs.context import RunContext
from trainrelay.store.base import DeleteRefused, Run, RunInfo
from trainrelay.store.mlflow.client import ignore_codes
from trainrelay.store.mlflow.registered_model import RegisteredModel
from trainrelay.store.mlflow.runs import MlflowRun, MlflowStore
from trainrelay.store.outage_retry import without_retry

log = logging.getLogger(__name__)


@dataclass
class PruneResult(Plan):
    """What was freed, or in a dry run what would be."""

    freed_bytes: int = 0
    problems: dict[str, TrainrelayError] = field(default_factory=dict)
    """By run id. A run whose files cannot be reached does not hold up the others."""


def apply_retention(context: RunContext) -> None:
    """Prune by the recipe's `retention`. The run has finished, so a failure only warns."""
    run, limits = without_retry(context.run), context.recipe.retention
    if not (limits and isinstance(run, MlflowRun)):
        return
    try:
        result = Pruner(MlflowStore(run.connection), run.name, limits, latest=run.run_id).prune()
    except Interrupted:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, TrainrelayError) else headline(error)
        log.warning("retention stopped, and the next run will try again: %s", cause)
        return
    for run_id, problem in result.problems.items():
        log.warning("retention could not free run %s: %s", run_id, problem)
    if result.runs or result.versions:
        counts = len(result.runs), len(result.versions), result.freed_bytes / 1e6
        log.info("retention freed %d of the runs and %d of the versions, %.1f MB", *counts)


class Pruner:
    """Frees the older runs and versions of the recipe `name`. It is used once."""

    def __init__(
        self,
        store: MlflowStore,
        name: str,
        limits: RetentionConfig,
        *,
        latest: str | None = None,
        with_scripts: bool = False,
    ) -> None:
        self.store, self.name, self.limits = store, name, limits
        self.latest, self.with_scripts = latest, with_scripts
        self.result = PruneResult()
        self._run = cache(lambda run_id: store.run(RunInfo(run_id, name, 0, {}, {})))

    def prune(self, dry_run: bool = False) -> PruneResult:
        if self.limits.runs is None and self.limits.versions is None:
            return self.result
        plan = self._plan()
        self.result.kept = plan.kept
        if dry_run:
            self.result.runs, self.result.versions = plan.runs, plan.versions
        elif plan.runs or plan.versions:
            self._commit(self._propose(plan))
        self._sweep(dry_run)
        return self.result

    def _plan(self) -> Plan:
        inventory = read_inventory(
            self.store, self.name, self.limits, self.with_scripts, self.latest
        )
        return make_plan(inventory, self.limits, self.latest)

    def _propose(self, plan: Plan) -> dict[tuple[str, str], int]:
        """For each run and subject, the number of the record that decides."""
        subjects = [(each.run_id, freeing.RUN) for each in plan.runs]
        subjects += [(each.place.run_id, each.subject) for each in plan.versions]
        numbers: dict[tuple[str, str], int] = {}
        for run_id, subject in subjects:
            with self._noting_problem(run_id, refusal_stops=True):
                if not numbers:
                    sweep.check_deletes_work(self._run(run_id))
                numbers[run_id, subject] = freeing.propose(self._run(run_id), subject)
        return numbers

    def _commit(self, numbers: dict[tuple[str, str], int]) -> None:
        """Only what a second look also frees: a use may have begun before the proposal."""
        plan = self._plan()
        self.result.kept = plan.kept
        for version in plan.versions:
            if number := numbers.get((version.place.run_id, version.subject)):
                with self._noting_problem(version.place.run_id):
                    self._free_version(version, number)
        for run in plan.runs:
            if number := numbers.get((run.run_id, freeing.RUN)):
                with self._noting_problem(run.run_id):
                    self._free_run(run, number)

    def _free_run(self, finished: FinishedRun, number: int) -> None:
        run = self._run(finished.run_id)
        summary = manifest.encode_summaries(read_history(run).live)
        digest = hashlib.sha256(summary).hexdigest()
        run.files.put(freeing.SUMMARY.format(digest), summary)
        if freeing.commit(run, freeing.RUN, number, digest):
            self.result.runs.append(finished)

    def _free_version(self, version: OwnVersion, number: int) -> None:
        """It leaves the registry before a file goes, so that every registered version is whole."""
        run = self._run(version.place.run_id)
        model = RegisteredModel(self.store.connection, version.model)
        if (found := model.find_version(version.number)) is None or found.aliases:
            return
        # MLflow hides the tags of a deleted version, and its decisions are among them.
        about = {"model": model.name, "version": version.number, "description": found.description}
        text = json.dumps(about | {"tags": found.tags}, indent=1, ensure_ascii=False)
        run.files.put(f"freed/{version.subject}.json", text.encode())
        entry = freeing.FreedVersion(model.name, version.number, version.place.folder)
        if not freeing.commit(run, version.subject, number, json.dumps(entry._asdict())):
            return
        run.set_tags({PRUNING_TAG: "true"})
        # Whoever sets an alias by hand asks nobody, and deleting its version would delete it.
        if version.number not in model.aliases_and_tags()[0].values():
            model.delete_version(version.number)
            self.result.versions.append(version)

    def _sweep(self, dry_run: bool) -> None:
        result, connection = self.result, self.store.connection
        freed_runs = {each.run_id for each in result.runs}
        run_ids = freed_runs | {each.place.run_id for each in result.versions}
        run_ids |= {info.run_id for info in half_pruned_runs(self.store, self.name)}
        if not run_ids:
            return
        # No copy can be made of a version that has gone, so this listing has every copy.
        gone = {(each.model, each.number) for each in result.versions}
        listed = [v for v in list_versions(connection) if (v.name, int(v.version)) not in gone]
        places = places_of(connection, listed, run_ids)
        subjects = {freeing.version_subject(int(v.version), v.creation_timestamp) for v in listed}
        for run_id in sorted(run_ids):
            with self._noting_problem(run_id):
                info = (run := self._run(run_id)).info()
                folders = [v.place.folder for v in result.versions if v.place.run_id == run_id]
                sizes = sweep.find_obsolete(run, info, places, run_id in freed_runs, folders)
                if not dry_run:
                    sweep.delete(run, sizes)
                    self._mark_swept(run, info, subjects)
                result.freed_bytes += sum(sizes.values())

    def _mark_swept(self, run: Run, info: RunInfo, registered: set[str]) -> None:
        freed = freeing.freed(info.records)
        if freeing.RUN in freed and FREED_TAG not in info.tags:
            run.set_tags({FREED_TAG: "true"})
        if PRUNING_TAG in info.tags and registered.isdisjoint(freed):
            absent = ignore_codes("RESOURCE_DOES_NOT_EXIST")
            with self.store.connection.to("remove a run's tag") as client, absent:
                client.delete_tag(run.run_id, PRUNING_TAG)

    @contextmanager
    def _noting_problem(self, run_id: str, refusal_stops: bool = False) -> Iterator[None]:
        try:
            yield
        except TrainrelayError as error:
            if isinstance(error, Interrupted) or (
                refusal_stops and isinstance(error, DeleteRefused)
            ):
                raise
            self.result.problems.setdefault(run_id, error)
