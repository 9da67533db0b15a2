"""Scores a version's ONNX file on the present validation data."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainrelay import tree
from trainrelay.checkpoint.manifest import finite
from trainrelay.download import file_sha256
from trainrelay.errors import Damaged, Outage, RecipeError, UsageError
from trainrelay.export import runtime
from trainrelay.export.gate import last_line
from trainrelay.export.subject import Subject
from trainrelay.registry.decision import Contender
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import METADATA
from trainrelay.store.local_files import LocalFiles
from trainrelay.store.mlflow_model import Model
from trainrelay.training.evaluation import Scores
from trainrelay.training.monitor import monitored


class Scorer:
    def __init__(self, context: RunContext, model: Model) -> None:
        self.context, self.model = context, model

    @cached_property
    def subject(self) -> Subject:
        """Its model has no weights. It only shows what structure the objective expects."""
        return Subject(self.context.builder(), None, 0)

    def monitor(self) -> dict[str, str] | None:
        return monitored(self.subject.builder) if self.context.recipe.data.val else None

    def contender(self, version: int, worth_scoring: Callable[[Any], bool] = bool) -> Contender:
        metadata: dict[str, Any] = {}
        try:
            metadata, files = self.context.patience(self._fetch, version)
            figures = self._figures(metadata, files) if worth_scoring(metadata) else {}
        except (Outage, RecipeError):
            raise
        except Exception as error:
            known = isinstance(error, Damaged | UsageError)
            return Contender(version, metadata, unscored=str(error) if known else last_line(error))
        return Contender(version, metadata, figures)

    def _fetch(self, version: int) -> tuple[dict[str, Any], list[Path]]:
        files = self.model.files(version)
        gone = isinstance(files, LocalFiles) and not files.root.is_dir()
        if gone or METADATA not in (present := files.list("")):
            raise Damaged(f"it has no {METADATA}; its files are gone, or are not trainrelay's")
        metadata = json.loads(files.local(METADATA).read_bytes())
        names = [name for name in metadata["files"] if name.startswith(metadata["file"])]
        for name in names:
            if name not in present:
                raise Damaged(f"its {name} is missing")
        local = [files.local(name) for name in names]
        for name, file in zip(names, local, strict=True):
            if file_sha256(file) != metadata["files"][name]:
                raise Damaged(f"its {name} is not the file that was validated")
        return metadata, local

    def _figures(self, metadata: dict[str, Any], files: list[Path]) -> dict[str, float | None]:
        subject, inputs = self.subject, metadata["signature"]["inputs"]
        batched = any("batch" in spec["shape"] for spec in inputs)
        subject.data.size = self.context.recipe.val_batch_size if batched else 1
        provider = runtime.choose_provider(subject.settings.provider)
        run = runtime.onnx_runner(files[0], [spec["name"] for spec in inputs], provider)
        scores, structure, one = Scores(subject.objective, torch.device("cpu")), None, []
        for rows in subject.groups():
            batch = subject.batch(rows)
            if structure is None:
                one = tree.tensors(subject.inputs_of(rows[:1]))
                structure = subject.outputs(subject.inputs(batch))
            outputs = run(tree.tensors(subject.inputs(batch)))
            scores.add(tree.with_tensors(structure, outputs), batch)
        size_mb = sum(file.stat().st_size for file in files) / 1e6
        latency_ms = runtime.latency_ms(lambda: run(one))
        return finite(scores.compute() | {"latency_ms": latency_ms, "size_mb": size_mb})
