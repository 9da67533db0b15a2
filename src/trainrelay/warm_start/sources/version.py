"""Weights from a version in the model registry."""

from typing import Any

import safetensors.torch

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import WEIGHTS
from trainrelay.checkpoint.protocol.history import read_by_digest
from trainrelay.checkpoint.weights import non_persistent_in, with_tied
from trainrelay.errors import UsageError
from trainrelay.recipe.sections.warm_start import WarmStartConfig, version_address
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
    content = read_by_digest(model.files(version), WEIGHTS, pinned["sha256"])
    tensors = with_tied(content, safetensors.torch.load(content))
    return Weights(tensors, buffers=non_persistent_in(content, tensors))


def _registered_model(name: str) -> Any:
    # Imported here, so that training works where MLflow is not installed.
    from trainrelay.store.mlflow.client import Connection
    from trainrelay.store.mlflow.registered_model import RegisteredModel

    return RegisteredModel(Connection.from_environment(), name)
