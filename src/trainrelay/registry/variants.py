"""A version is what it ships: finds the version, if any, that a checkpoint's exports became.

The first way in which a checkpoint ships is entered under the checkpoint's digest alone. Each
other way is a variant, whose digest is added to it.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args

from pydantic import ValidationError

from trainrelay.artifact.version_files import VersionFiles
from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.errors import Damaged
from trainrelay.export import storage
from trainrelay.export.launch import extra_digests, read_report
from trainrelay.recipe.schema import ExportConfig as Settings
from trainrelay.recipe.schema import Format
from trainrelay.runs import code
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import METADATA, ExportRecord
from trainrelay.store.base import Files, key_of
from trainrelay.store.mlflow.registered_model import RegisteredModel

# The first two change no file. The others count by what they put in the export.
_NOT_AS_SETTINGS = {"checkpoints", "output", "formats", "files", "classes", "preprocessing"}
_RESOLVED_IN_METADATA = ("opset", "fp16")


def variant_of(
    context: RunContext,
    model: RegisteredModel,
    checkpoint: Checkpoint,
    exports: Sequence[ExportRecord],
) -> str | None:
    """None where `exports` ship as the checkpoint's first version does, or there is none yet."""
    run, onnx = context.run, next(each for each in exports if each.format == "onnx")
    digests = read_report(run.files, onnx)["files"]
    metadata = _metadata(run.files, onnx.folder, digests)
    formats = [each.format for each in exports]
    settings = context.recipe.export.model_dump(
        mode="json", exclude=_NOT_AS_SETTINGS, exclude_defaults=True
    )
    identity = _digest([_content(metadata, formats), settings])

    def version_of(variant: str | None) -> int | None:
        return context.outage_retry(model.version_of, run.run_id, checkpoint.sha256, variant)

    record = f"ships.{checkpoint.sha256}"
    # A version from before identities were recorded stands for the settings in its files.
    is_first = (
        record in run.info().records
        or version_of(None) is None
        or _recorded(metadata, formats) in _recorded_in_versions(run.files, checkpoint)
    ) and run.record(record, identity) == identity
    variant = None if is_first else identity
    # Code that was mended since the training may make another model of the same checkpoint.
    version = version_of(variant) if code.changed_since(context, checkpoint) else None
    shipped = version and context.outage_retry(_graph_of, model, version)
    return (
        _digest([identity, _graph(digests)]) if shipped and shipped != _graph(digests) else variant
    )


def _content(metadata: Mapping[str, Any], formats: Collection[str]) -> list[Any]:
    described = [metadata[key] for key in ("classes", "preprocessing")]
    return [sorted(formats), *described, extra_digests(metadata["files"])]


def _recorded(metadata: Mapping[str, Any], formats: Collection[str]) -> list[Any]:
    """All that a version's own files say of how it was exported."""
    settings: dict[str, Any] = {}
    for key, written in (metadata["recipe"].get("export") or {}).items():
        if key not in (*_NOT_AS_SETTINGS, *_RESOLVED_IN_METADATA):
            try:
                settings |= Settings.model_validate({key: written}).model_dump(
                    exclude_defaults=True
                )
            except ValidationError:  # it names a variable, whose value was not stored
                settings[key] = written
    resolved = [metadata[key] for key in (*_RESOLVED_IN_METADATA, "signature")]
    return [_content(metadata, formats), resolved, settings]


def _recorded_in_versions(files: Files, checkpoint: Checkpoint) -> list[Any]:
    """Read among the run's files, since MLflow hides where those of a deleted version are."""
    found = []
    for path in files.list("versions"):
        folder = path.removesuffix(f"/{METADATA}")
        if re.fullmatch(rf"versions/step-{checkpoint.step:08d}-[0-9a-f]+", folder):
            with suppress(Damaged, KeyError):
                digests = storage.read(files, folder)["files"]
                metadata = _metadata(files, folder, digests)
                others = [each for each in get_args(Format) if f"metadata.{each}.json" in digests]
                found.append(_recorded(metadata, ["onnx", *others]))
    return found


def _metadata(files: Files, folder: str, digests: Mapping[str, str]) -> dict[str, Any]:
    file = storage.verified_files(files, folder, {METADATA: digests[METADATA]})[METADATA]
    return dict(json.loads(file.read_bytes()))


def _graph(digests: Mapping[str, str]) -> list[str | None]:
    return [digests.get(name) for name in ("model.onnx", "model.onnx.data")]


def _graph_of(model: RegisteredModel, version: int) -> list[str | None] | None:
    with suppress(Damaged):
        return _graph(VersionFiles(model, version).digests) if model.has(version) else None
    return None


def _digest(value: Any) -> str:
    return key_of(json.dumps(value, sort_keys=True))
