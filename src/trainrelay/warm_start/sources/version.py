"""Weights from a version in the model registry."""

from typing import Any

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import WEIGHTS
from trainrelay.errors import Damaged, UsageError
from trainrelay.recipe.sections.warm_start import WarmStartConfig, version_address
from trainrelay.warm_start.readers.safetensors import SafetensorsReader
from trainrelay.warm_start.weights import Weights

PREFIX = "models:/"


def pin(settings: WarmStartConfig) -> dict[str, Any]:
    """Empty if the source is optional and there is no such version."""
    address = version_address(settings.source)
    assert address is not None
    name, alias, number = address
    model = _registered_model(name)
    try:
        if (version := int(number) if number else model.aliased(alias)) is None:
            raise UsageError(f"the model {name} has no alias {alias}")
        files = model.files(version)
    except UsageError as error:
        if settings.optional:
            return {}
        hint = "; to train from scratch until it exists, set warm_start.optional: true"
        raise UsageError(f"warm_start.from: {error}{hint if alias else ''}") from None
    artifact = ModelArtifact.find(files)
    if artifact is None or WEIGHTS not in artifact.digests:
        raise UsageError(f"warm_start.from: version {version} of {name} has no {WEIGHTS}")
    return {"model": name, "version": version, "sha256": artifact.digests[WEIGHTS]}


def load(settings: WarmStartConfig, pinned: dict[str, Any]) -> Weights:
    from trainrelay.runs.versions_in_use import keep_from_prune  # it imports MLflow

    model, version = _registered_model(pinned["model"]), pinned["version"]
    keep_from_prune(model, version)
    try:
        artifact = ModelArtifact.open(model.files(version), "")
        if artifact.digests.get(WEIGHTS) != pinned["sha256"]:
            raise Damaged(f"its {WEIGHTS} is not the one that this run began with")
        return SafetensorsReader().read(artifact.file(WEIGHTS), settings)
    except Damaged as damage:
        raise Damaged(
            f"warm_start.from: version {version} of {pinned['model']}: {damage}"
        ) from None


def _registered_model(name: str) -> Any:
    # Imported here, so that training works where MLflow is not installed.
    from trainrelay.store.mlflow.client import Connection
    from trainrelay.store.mlflow.registered_model import RegisteredModel

    return RegisteredModel(Connection.from_environment(), name)
