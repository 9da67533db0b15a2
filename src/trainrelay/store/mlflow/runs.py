"""Runs in MLflow: records are parameters, and files are artifacts."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any
from uuid import uuid4

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils import chunk_list

from trainrelay.errors import UsageError
from trainrelay.secrets import without_credentials
from trainrelay.store.base import (
    FLOW_RUN_NAMES_TAG,
    ID_TAG,
    LEDGER_TAG,
    NAME_TAG,
    DataInput,
    Files,
    Point,
    Run,
    RunInfo,
    key_of,
)
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow.client import ELECTION, Connection, ignore_codes
from trainrelay.store.mlflow.files import files_at
from trainrelay.store.mlflow.metric_keys import LastSteps, curve_key, new_curve_tags, safe_key

_KEY_TAG = "trainrelay.key"
_RECORD = "trainrelay."
_STATUS = {"running": "RUNNING", "finished": "FINISHED", "interrupted": "KILLED"}
_CONTEXTS = {"train": "training", "val": "validation"}


@dataclass(frozen=True)
class MlflowRun:
    connection: Connection
    run_id: str
    experiment_id: str
    name: str
    artifact_uri: str
    _keys: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The key of each curve that has been logged through this object."""

    @property
    def files(self) -> Files:
        return files_at(self.connection, self.artifact_uri)

    def info(self) -> RunInfo:
        with self.connection.to("read the run") as client:
            return _info(client.get_run(self.run_id), self.name)

    def record(self, key: str, value: str) -> str:
        return self.connection.record(self.run_id, _RECORD + key, value)

    def set_parameters(self, parameters: Mapping[str, str]) -> None:
        with self.connection.to("write parameters") as client:
            present = client.get_run(self.run_id).data.params
            given = {safe_key(key): value[:6000] for key, value in parameters.items()}
            new = [Param(key, value) for key, value in given.items() if key not in present]
            for batch in chunk_list(new, 100):
                with ignore_codes("INVALID_PARAMETER_VALUE"):  # another attempt has written them
                    client.log_batch(self.run_id, params=batch, synchronous=True)

    def set_tags(self, tags: Mapping[str, str]) -> None:
        with self.connection.to("write tags") as client:
            client.log_batch(self.run_id, tags=[*starmap(RunTag, tags.items())], synchronous=True)

    def log(self, points: Sequence[Point]) -> None:
        with self.connection.to("write metrics") as client:
            if names := {point.name for point in points} - self._keys.keys():
                tags = client.get_run(self.run_id).data.tags
                self.set_tags(added := new_curve_tags(names, tags, self._keys.values()))
                self._keys.update({name: curve_key(name, tags | added) for name in names})
            keys = self._keys
            metrics = [Metric(keys[p.name], p.value, int(p.time * 1000), p.step) for p in points]
            client.log_batch(self.run_id, metrics=metrics, synchronous=True)

    def logged(self) -> Mapping[str, int]:
        with self.connection.to("read metrics") as client:
            data = client.get_run(self.run_id).data
        return LastSteps({metric.key: metric.step for metric in data.to_proto().metrics}, data.tags)

    def set_inputs(self, inputs: Sequence[DataInput]) -> None:
        with self.connection.to("record the data") as client:
            client.log_inputs(self.run_id, [_as_dataset(each, self.name) for each in inputs])

    def curves(self, most: int, first: str = "") -> dict[str, list[tuple[int, float]]]:
        """The finite points of the training loss, the validation metrics and the throughput.

        There are up to `most` of each kind, and the curve `first` leads its kind.
        """
        logged = sorted(self.logged(), key=lambda name: (name != safe_key(first), name))
        names = [name for name in logged if name == "train/loss"]
        for kind in ("val/", "system/"):
            names += [name for name in logged if name.startswith(kind)][:most]
        with self.connection.to("read the curves") as client:
            found = {name: client.get_metric_history(self.run_id, name) for name in names}
        return {
            name: sorted((p.step, p.value) for p in points if math.isfinite(p.value))
            for name, points in found.items()
        }

    def url(self, server: str) -> str:
        page = f"{server}/#/experiments/{self.experiment_id}/runs/{self.run_id}"
        return f"{page}?workflowType=machine_learning"

    def set_status(self, status: str) -> None:
        with self.connection.to("write the status") as client:
            if status == "running":
                client.update_run(self.run_id, status="RUNNING")
            else:
                client.set_terminated(self.run_id, _STATUS.get(status, "FAILED"))


@dataclass(frozen=True)
class MlflowStore:
    connection: Connection

    def __str__(self) -> str:
        return str(self.connection.home or without_credentials(self.connection.uri))

    def open(self, name: str, id: str) -> Run:
        experiment_id, ledger = self._experiment(name)
        entry = f"id.{key_of(id)}"
        run_id = self.connection.entries(ledger).get(entry) or self._unbound(experiment_id, id)
        with self.connection.to("open the run") as client:
            if run_id is None:
                created = client.create_run(experiment_id, run_name=id[:200])
                mine = _make_folder(self._run(created, name)).run_id
                if (run_id := self.connection.record(ledger.info.run_id, entry, mine)) != mine:
                    client.delete_run(mine)
            found = None
            with ignore_codes("RESOURCE_DOES_NOT_EXIST"):  # `mlflow gc` has removed it for good
                found = client.get_run(run_id)
        if found is None or found.info.lifecycle_stage == "deleted":
            raise UsageError(f"the run with id {id} was deleted; restore it, or use another id")
        run = self._run(found, name)
        if _KEY_TAG not in found.data.tags:
            run.set_tags({ID_TAG: id, _KEY_TAG: key_of(id)})
        return run

    def run(self, info: RunInfo) -> Run:
        with self.connection.to("read the run") as client:
            return self._run(client.get_run(info.run_id), info.name)

    def ledger(self, name: str) -> Run:
        """The ledger of the experiment `name`. Its files hold what belongs to no one run."""
        ledger = self._experiment(name)[1]
        self.connection.entries(ledger)  # restores it if it was deleted
        with self.connection.to("read a ledger"):
            return _make_folder(self._run(ledger, name))

    def artifact_root(self, name: str) -> str:
        """Where the experiment `name` keeps its files, or would keep them.

        An experiment keeps its place for good, so a throwaway one finds out the store's default.
        """
        full_name = self.connection.experiment_name(name)
        with self.connection.to("read the experiment") as client:
            if (experiment := client.get_experiment_by_name(full_name)) is None:
                trial = client.create_experiment(f"{full_name} (trial {uuid4().hex})")
                experiment = client.get_experiment(trial)
                client.delete_experiment(trial)
        return str(experiment.artifact_location)

    def search(self, reference: str | None = None) -> list[RunInfo]:
        queries = [f"tags.`{_KEY_TAG}` != ''"]
        if reference is not None:
            by_id = f"tags.`{_KEY_TAG}` = '{key_of(reference)}'"
            by_run_id = f"{queries[0]} AND attributes.run_id = '{reference}'"
            queries = [by_run_id, by_id] if re.fullmatch("[0-9a-f]{32}", reference) else [by_id]
        if (found := self._search("runs", *queries)) or not reference:
            return found
        return self._search_by_name(reference)

    def last_finished(self, name: str) -> RunInfo | None:
        if self.connection.is_empty:
            return None
        query = f"attributes.status = 'FINISHED' AND tags.`{_KEY_TAG}` != ''"
        with self.connection.to("search for the last finished run") as client:
            experiment = client.get_experiment_by_name(self.connection.experiment_name(name))
            if experiment is None:
                return None
            found = client.search_runs([experiment.experiment_id], query, max_results=1)
        return _info(found[0], name) if found else None  # MLflow lists the newest first

    def search_running(self, tag: str) -> list[RunInfo]:
        """The runs that have `tag` and that MLflow's pages show as running."""
        return self._search("running runs", f"attributes.status = 'RUNNING' AND tags.`{tag}` != ''")

    def search_where(self, query: str, name: str | None = None) -> list[RunInfo]:
        """The runs that match an MLflow filter, of the recipe `name` or of any."""
        return self._search("runs", query, name=name)

    def names(self) -> list[str]:
        """The recipes and scripts that have made runs here."""
        return sorted(self._experiments("recipes").values())

    def _search_by_name(self, name: str) -> list[RunInfo]:
        """The runs that MLflow's pages call `name`, or else those that Prefect's pages do."""
        pattern = re.sub(r"[^A-Za-z0-9 -]", "_", name[:500])  # A query holds no text of a user's.
        for tag in (NAME_TAG, FLOW_RUN_NAMES_TAG):
            query = f"tags.`{_KEY_TAG}` != '' AND tags.`{tag}` LIKE '%{pattern}%'"
            similar = self._search("runs", query)
            if found := [info for info in similar if name in info.tags[tag].split("\n")]:
                return found
        return []

    def _unbound(self, experiment_id: str, id: str) -> str | None:
        """The run that `id` was bound to in a ledger that has been purged."""
        with self.connection.to("open the run") as client:
            found = client.search_runs([experiment_id], f"tags.`{_KEY_TAG}` = '{key_of(id)}'")
        return str(found[-1].info.run_id) if found else None

    def _search(self, what: str, *queries: str, name: str | None = None) -> list[RunInfo]:
        """The runs in trainrelay's experiments that match the first query to find any."""
        names = {id: each for id, each in self._experiments(what).items() if name in (None, each)}
        for query in queries if names else ():
            with self.connection.to(f"search for {what}") as client:
                if runs := all_pages(client.search_runs, list(names), query):
                    return [_info(run, names[run.info.experiment_id]) for run in runs]
        return []

    def _experiments(self, what: str) -> dict[str, str]:
        """The names of trainrelay's experiments, by their ids."""
        if self.connection.is_empty:
            return {}
        with self.connection.to(f"search for {what}") as client:
            ours = all_pages(client.search_experiments, filter_string=f"tags.`{LEDGER_TAG}` != ''")
        folder = self.connection.experiment_name("")
        inside = [each for each in ours if each.name.startswith(folder)]
        names = {each.experiment_id: each.name.removeprefix(folder) for each in inside}
        return {id: name for id, name in names.items() if not name.startswith(ELECTION)}

    def _experiment(self, name: str) -> tuple[str, Any]:
        """The experiment's id, and its ledger. Both are created if they do not exist."""
        full_name = self.connection.experiment_name(name)
        with self.connection.to("open the experiment") as client:
            if (experiment := client.get_experiment_by_name(full_name)) is None:
                with ignore_codes("RESOURCE_ALREADY_EXISTS"):
                    client.create_experiment(full_name, self.connection.artifact_location(name))
                experiment = client.get_experiment_by_name(full_name)
            assert experiment is not None
            if experiment.lifecycle_stage == "deleted":
                raise UsageError(f"the experiment {name} was deleted; restore it, or change name")
            experiment_id = experiment.experiment_id
            owner = f"experiment {experiment_id} {experiment.creation_time}"
            if (former := experiment.tags.get(LEDGER_TAG)) is not None:
                with ignore_codes("RESOURCE_DOES_NOT_EXIST"):
                    return experiment_id, client.get_run(former)
                owner += f" {former}"  # `mlflow gc` has removed it for good
            ledger = self.connection.elect_ledger(experiment_id, owner)
            try:
                client.set_experiment_tag(experiment_id, LEDGER_TAG, ledger)
            except MlflowException:  # on PostgreSQL, the second of two new tags is refused
                if client.get_experiment(experiment_id).tags.get(LEDGER_TAG) != ledger:
                    raise
            return experiment_id, client.get_run(ledger)

    def _run(self, run: Any, name: str) -> MlflowRun:
        info = run.info
        return MlflowRun(self.connection, info.run_id, info.experiment_id, name, info.artifact_uri)


def _info(run: Any, name: str) -> RunInfo:
    records = {
        key.removeprefix(_RECORD): value
        for key, value in run.data.params.items()
        if key.startswith(_RECORD)
    }
    started, ended = run.info.start_time / 1000, (run.info.end_time or 0) / 1000
    logged = max((each.timestamp for each in run.data.to_proto().metrics), default=0) / 1000
    return RunInfo(run.info.run_id, name, started, records, run.data.tags, logged, ended)


def _as_dataset(data: DataInput, recipe: str) -> DatasetInput:
    source = json.dumps({"tags": {"target": data.target}})
    profile = None if data.rows is None else json.dumps({"num_rows": data.rows})
    dataset = Dataset(f"{recipe}-{data.key}", data.digest, "code", source, profile=profile)
    return DatasetInput(
        dataset, [InputTag("mlflow.data.context", _CONTEXTS.get(data.key, data.key))]
    )


def _make_folder(run: MlflowRun) -> MlflowRun:
    """A local folder is made only here, so that `LocalFiles` can tell when it is not mounted."""
    if isinstance(files := run.files, LocalFiles):
        files.root.mkdir(parents=True, exist_ok=True)
    return run


def all_pages(search: Any, *args: Any, **kwargs: Any) -> list[Any]:
    found = page = search(*args, **kwargs)
    while page.token:
        page = search(*args, **kwargs, page_token=page.token)
        found = [*found, *page]
    return list(found)
