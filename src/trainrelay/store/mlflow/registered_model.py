"""A registered model in MLflow: its versions, its aliases and its ledger."""

from dataclasses import dataclass
from typing import Any

from trainrelay.errors import Outage, UsageError
from trainrelay.store.base import LEDGER_TAG, Files, key_of
from trainrelay.store.mlflow.client import Connection, ignore_codes
from trainrelay.store.mlflow.files import files_at

CHECKPOINT_TAG = "trainrelay.checkpoint"
VARIANT_TAG = "trainrelay.variant"
STEP_TAG = "trainrelay.step"
ALIAS_TAG = "trainrelay.competes_for"
"""The alias of a version's recipe. Only a version whose alias is not the usual one has it."""
_FORMER_ALIAS_TAG, _USUAL_ALIAS = "trainrelay.alias", "champion"

_ABSENT = "RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"
_DEFAULT_EXPERIMENT = "0"


@dataclass(frozen=True)
class RegisteredModel:
    connection: Connection
    name: str

    def version_of(self, run_id: str, checkpoint: str, variant: str | None = None) -> int | None:
        """The version that a checkpoint became, even if it has been deleted since.

        `variant` tells apart the later ways in which one checkpoint was exported. A lost reply or
        a race can create a version twice. The first stands, and the others are removed here.
        """
        if self._find() is None:
            return None
        key = f"version.{run_id}.{checkpoint}" + (f".{variant}" if variant else "")
        entered = self.entries().get(key)
        with self.connection.to("search the registry") as client:
            found = sorted(
                int(each.version)
                for each in client.search_model_versions(f"run_id = '{run_id}'")
                if (each.name, each.tags.get(CHECKPOINT_TAG)) == (self.name, checkpoint)
                and each.tags.get(VARIANT_TAG) == variant
                and not str(each.source).startswith("models:")  # a copy, which has the same tags
            )
        if entered is None and not found:
            return None
        first = int(entered or self.record(key, str(found[0]), beside=found[0]))
        for duplicate in set(found) - {first}:
            self.delete_version(duplicate)
        return first

    def versions_of(self, run_id: str) -> set[int]:
        """The versions that a run has registered, including deleted ones."""
        entries = self.entries().items()
        return {int(value) for key, value in entries if key.startswith(f"version.{run_id}.")}

    def add_version(
        self,
        run_id: str,
        checkpoint: str,
        source: str,
        tags: dict[str, str],
        variant: str | None = None,
    ) -> int:
        if (existing := self.version_of(run_id, checkpoint, variant)) is not None:
            return existing
        tags = {**tags, CHECKPOINT_TAG: checkpoint, **({VARIANT_TAG: variant} if variant else {})}
        if tags.get(ALIAS_TAG) == _USUAL_ALIAS:  # On a page, it would read as a title.
            del tags[ALIAS_TAG]
        with self.connection.to("register a version") as client:
            with ignore_codes("RESOURCE_ALREADY_EXISTS"):
                client.create_registered_model(self.name)
            made = client.create_model_version(self.name, source, run_id, tags)
        return self.version_of(run_id, checkpoint, variant) or int(made.version)

    def delete_version(self, version: int) -> None:
        """Its files stay."""
        with self.connection.to("delete a version") as client, ignore_codes(*_ABSENT):
            client.delete_model_version(self.name, str(version))

    def exists(self) -> bool:
        return self._find() is not None

    def has(self, version: int) -> bool:
        return self.find_version(version) is not None

    def run_id(self, version: int) -> str | None:
        return self.version(version).run_id or None

    def files(self, version: int) -> Files:
        self.version(version)
        with self.connection.to("find a version's files") as client:
            uri = client.get_model_version_download_uri(self.name, str(version))
        return files_at(self.connection, uri)

    def tags(self, version: int) -> dict[str, str]:
        return dict(self.version(version).tags)

    def set_tag(self, version: int, key: str, value: str) -> None:
        try:
            with self.connection.to("tag a version") as client:
                client.set_model_version_tag(self.name, str(version), key, value)
        except Outage:
            self.version(version)  # No wait brings back a version that has just been deleted.
            raise

    def competes_for(self, version: int) -> str:
        """The alias of the recipe that made `version`."""
        tags = self.tags(version)
        return tags.get(ALIAS_TAG) or tags.get(_FORMER_ALIAS_TAG) or _USUAL_ALIAS

    def description(self, version: int) -> str | None:
        """None if there is no such version."""
        found = self.find_version(version)
        return None if found is None else str(found.description or "")

    def set_description(self, version: int, text: str) -> None:
        with self.connection.to("describe a version") as client:
            client.update_model_version(self.name, str(version), text)

    def aliased(self, alias: str) -> int | None:
        version = self._registered().aliases.get(alias)
        return None if version is None else int(version)

    def aliases_and_tags(self) -> tuple[dict[str, int], dict[str, str]]:
        """The model's aliases and tags, in one request. Both are empty if it does not exist."""
        if (found := self._find()) is None:
            return {}, {}
        return {alias: int(version) for alias, version in found.aliases.items()}, dict(found.tags)

    def set_model_tag(self, key: str, value: str, action: str = "tag the model") -> None:
        with self.connection.to(action) as client:
            client.set_registered_model_tag(self.name, key, value)

    def set_alias(self, alias: str, version: int) -> None:
        with self.connection.to("move the alias") as client:
            client.set_registered_model_alias(self.name, alias, str(version))

    def entries(self) -> dict[str, str]:
        """What the ledger holds. Nothing, if it was purged along with its experiment."""
        ledger = self._run(self._registered().tags.get(LEDGER_TAG))
        return self.connection.entries(ledger) if ledger else {}

    def record(self, key: str, value: str, beside: int) -> str:
        """Write an entry unless it has a value, and return the value that stands.

        A ledger that has to be made goes beside the experiment of the version `beside`.
        """
        registered = self._registered()
        ledger = registered.tags.get(LEDGER_TAG)
        if not self._run(ledger):
            # A model that is made again under its name, or has lost its ledger, elects anew.
            owner = f"model {key_of(self.name)} {registered.creation_timestamp} {ledger or 'first'}"
            ledger = self.connection.elect_ledger(self._experiment_of(beside), owner)
            self.set_model_tag(LEDGER_TAG, ledger, "create the model's ledger")
        return self.connection.record(ledger, key, value)

    def _experiment_of(self, version: int) -> str:
        found = self.find_version(version)
        run = self._run(found and found.run_id)
        active = run and run.info.lifecycle_stage == "active"
        return str(run.info.experiment_id) if active else _DEFAULT_EXPERIMENT

    def _run(self, run_id: str | None) -> Any:
        with self.connection.to("read a run") as client, ignore_codes(*_ABSENT):
            return client.get_run(run_id) if run_id else None
        return None

    def _find(self) -> Any:
        if not self.connection.is_empty:
            with self.connection.to("read the registry") as client, ignore_codes(*_ABSENT):
                return client.get_registered_model(self.name)
        return None

    def _registered(self) -> Any:
        if (found := self._find()) is None:
            raise UsageError(f"there is no registered model {self.name}")
        return found

    def find_version(self, version: int) -> Any:
        """MLflow's record of it, or None."""
        if 0 < version < 2**31:  # a database raises on a number that its column cannot hold
            with self.connection.to("read the registry") as client, ignore_codes(*_ABSENT):
                return client.get_model_version(self.name, str(version))
        return None

    def version(self, version: int) -> Any:
        """MLflow's record of it."""
        if self.connection.is_empty or (found := self.find_version(version)) is None:
            entries = self.entries().items()  # raises if the whole model is missing
            had = any(key.startswith("version.") and int(v) == version for key, v in entries)
            gone = " any more: `prune`, `retention` or a person has deleted it" if had else ""
            raise UsageError(f"the model {self.name} has no version {version}{gone}")
        return found
