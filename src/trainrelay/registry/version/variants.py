"""A version is what it ships, so one checkpoint can become several versions.

The first way in which a checkpoint ships is entered in the model's ledger under the checkpoint's
digest alone. Each other way is a variant, and its digest is added to that key.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from trainrelay.artifact.model_artifact import ModelArtifact
from trainrelay.artifact.schema import METADATA
from trainrelay.artifact.versions import open_version
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.errors import Damaged
from trainrelay.recipe.export_formats import FORMATS, ONNX
from trainrelay.recipe.schema import ExportConfig
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.store.base import Files, key_of
from trainrelay.store.mlflow.registered_model import RegisteredModel

# The first two change no file. The others count by what they put in the export.
_NOT_AS_SETTINGS = {"checkpoints", "output", "formats", "files", "classes", "preprocessing"}


def variant_of(
    context: RunContext, model: RegisteredModel, checkpoint: Checkpoint, exports: list[ExportRecord]
) -> str | None:
    """None where `exports` ship as the checkpoint's first version does, or there is none yet."""
    run, formats = context.run, [each.format for each in exports]
    onnx = ModelArtifact.open(run.files, exports[formats.index(ONNX.name)].folder)
    config = context.recipe.export
    settings = config.model_dump(mode="json", exclude=_NOT_AS_SETTINGS, exclude_defaults=True)
    identity = _digest([_content(onnx, formats), settings])

    def version_of(variant: str | None) -> int | None:
        return context.outage_retry(model.version_of, run.run_id, checkpoint.sha256, variant)

    record = f"ships.{checkpoint.sha256}"
    # Release 0.1.0 recorded no identity, so its version stands for the settings in its files.
    is_first = (
        record in run.info().records
        or version_of(None) is None
        or _how_exported(onnx, formats) in _how_versions_were_exported(run.files, checkpoint)
    ) and run.record(record, identity) == identity
    variant = None if is_first else identity
    # Code that was mended since the training may make another model of the same checkpoint.
    version = version_of(variant) if context.code_changed_since(checkpoint) else None
    graph = _graph_digests(onnx)
    if version and context.outage_retry(model.has, version):
        with suppress(Damaged):
            if _graph_digests(context.outage_retry(open_version, model, version)) != graph:
                return _digest([identity, graph])
    return variant


def _content(onnx: ModelArtifact, formats: Collection[str]) -> list[Any]:
    metadata = onnx.metadata
    return [sorted(formats), metadata["classes"], metadata["preprocessing"], onnx.extra_digests]


def _how_exported(onnx: ModelArtifact, formats: Collection[str]) -> list[Any]:
    """All that an artifact's own files say of its export settings."""
    metadata, settings = onnx.metadata, {}
    for key, written in (metadata["recipe"].get("export") or {}).items():
        if key not in (*_NOT_AS_SETTINGS, "opset", "fp16"):
            try:
                parsed = ExportConfig.model_validate({key: written})
                settings.update(parsed.model_dump(exclude_defaults=True))
            except ValidationError:  # it names a variable, whose value was not stored
                settings[key] = written
    return [_content(onnx, formats), metadata["opset"], metadata["fp16"], onnx.signature, settings]


def _how_versions_were_exported(files: Files, checkpoint: Checkpoint) -> list[Any]:
    """This reads the run's files, since MLflow hides where those of a deleted version are."""
    found = []
    for path in files.list("versions"):
        folder = path.removesuffix(f"/{METADATA}")
        if re.fullmatch(rf"versions/step-{checkpoint.step:08d}-[0-9a-f]+", folder):
            with suppress(Damaged, KeyError):
                version = ModelArtifact.open(files, folder)
                others = [f.name for f in FORMATS.values() if f.metadata_file in version.digests]
                found.append(_how_exported(version, [ONNX.name, *others]))
    return found


def _graph_digests(artifact: ModelArtifact) -> list[str | None]:
    return [artifact.digests.get(name) for name in ONNX.files]


def _digest(value: Any) -> str:
    return key_of(json.dumps(value, sort_keys=True))
