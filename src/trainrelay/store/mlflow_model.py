"""A registered model in MLflow."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainrelay.errors import UsageError
from trainrelay.store.interface import Files, key_of
from trainrelay.store.mlflow_client import LEDGER_TAG, Connection, unless
from trainrelay.store.mlflow_files import files_at

_CHECKPOINT_TAG = "trainrelay.checkpoint"
_ABSENT = "RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"


@dataclass(frozen=True)
class Model:
    connection: Connection
    name: str

    def version_of(self, run_id: str, checkpoint: str) -> int | None:
        with self.connection.to("search the registry") as client:
            versions = client.search_model_versions(f"run_id = '{run_id}'")
        ours = [
            v for v in versions if (v.name, v.tags.get(_CHECKPOINT_TAG)) == (self.name, checkpoint)
        ]
        return min((int(each.version) for each in ours), default=None)

    def add_version(
        self, run_id: str, checkpoint: str, source: str, tags: Mapping[str, str]
    ) -> int:
        """Creating a version can fail after it succeeded, and two may do it at once."""
        if (existing := self.version_of(run_id, checkpoint)) is not None:
            return existing
        with self.connection.to("register a version") as client:
            with unless("RESOURCE_ALREADY_EXISTS"):
                client.create_registered_model(self.name)
            tags = {**tags, _CHECKPOINT_TAG: checkpoint}
            mine = int(client.create_model_version(self.name, source, run_id, tags).version)
            first = self.version_of(run_id, checkpoint) or mine
            if first != mine:
                client.delete_model_version(self.name, str(mine))
        return first

    def has(self, version: int) -> bool:
        return self._version(version) is not None

    def run_id(self, version: int) -> str | None:
        return self._required(version).run_id or None

    def files(self, version: int) -> Files:
        self._required(version)
        with self.connection.to("find a version's files") as client:
            uri = client.get_model_version_download_uri(self.name, str(version))
        return files_at(self.connection, uri)

    def set_tags(self, version: int, tags: Mapping[str, str]) -> None:
        with self.connection.to("tag a version") as client:
            for key, value in tags.items():
                client.set_model_version_tag(self.name, str(version), key, value)

    def aliased(self, alias: str) -> int | None:
        version = self._registered().aliases.get(alias)
        return None if version is None else int(version)

    def set_alias(self, alias: str, version: int) -> None:
        with self.connection.to("move the alias") as client:
            client.set_registered_model_alias(self.name, alias, str(version))

    def ledger(self, beside_version: int | None = None) -> str | None:
        """The model's ledger. If it has none, one is made in the experiment of this version."""
        registered = self._registered()
        if (ledger := registered.tags.get(LEDGER_TAG)) or beside_version is None:
            return ledger  # type: ignore[no-any-return]
        run_id = self.run_id(beside_version)
        with self.connection.to("create the model's ledger") as client:
            experiment = client.get_run(run_id).info.experiment_id if run_id else "0"
            owner = f"model {key_of(self.name)} {registered.creation_timestamp}"
            ledger = self.connection.ledger(experiment, owner)
            client.set_registered_model_tag(self.name, LEDGER_TAG, ledger)
        return ledger

    def _registered(self) -> Any:
        if not self.connection.is_empty:
            with self.connection.to("read the registry") as client, unless(*_ABSENT):
                return client.get_registered_model(self.name)
        raise UsageError(f"there is no registered model {self.name}")

    def _version(self, version: int) -> Any:
        with self.connection.to("read the registry") as client, unless(*_ABSENT):
            return client.get_model_version(self.name, str(version))
        return None

    def _required(self, version: int) -> Any:
        self._registered()
        if (found := self._version(version)) is None:
            raise UsageError(f"the model {self.name} has no version {version}")
        return found
