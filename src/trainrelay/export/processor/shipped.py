"""The processor of one export: packaged before the model is exported, and proved after it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainrelay.artifact.processor_runtime import PROCESSOR_FOLDER, PROCESSOR_SPEC
from trainrelay.artifact.schema import ProcessorInfo
from trainrelay.data.raw_rows import RawRows, find_raw_rows
from trainrelay.disk.checksum import file_sha256
from trainrelay.export.errors import CannotShip
from trainrelay.export.formats.base import Runner
from trainrelay.export.gate.judge import Judge
from trainrelay.export.processor.driving import DrivingProof
from trainrelay.export.processor.isolated import IsolatedProcessor, ProcessorFailed, isolated
from trainrelay.export.processor.proof import SELF_CONTAINED, ProcessorProof, RawRowProof
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.recipe.reader import leaves
from trainrelay.runs.processor_package import write_processor

# A trial before training stops at whichever of these comes first.
_TRIAL_ROWS, _TRIAL_BYTES = 1024, 32 << 20

CreateProof = Callable[[IsolatedProcessor, Any], RawRowProof]
"""It is given the loaded processor, and the classes."""


def tensor_proof(
    judge: Judge, run: Runner, processor: IsolatedProcessor, classes: Any
) -> RawRowProof:
    kind = DrivingProof if processor.drives_model else ProcessorProof
    return kind(judge, run, processor, classes)


def why_left_out(reference: ReferenceModel) -> str | None:
    """Why an optional processor does not fit the recipe's data. Any other must fit."""
    builder, samples = reference.builder, reference.data.samples
    settings, key = builder.recipe.processor, "val" if builder.recipe.data.val else "train"
    assert settings is not None
    method = "raw_rows()" if samples.is_stream else "raw(index)"
    problem = None if find_raw_rows(samples) else f"data.{key} has no method {method}"
    if not settings.optional:
        if problem:
            advice = "It gives samples as a client would send them, to check the processor on"
            raise builder.error(("processor",), f" cannot be checked: {problem}. {advice}")
        return None
    for _, value in leaves(settings.model_dump()):
        name, _, rest = str(value).partition(".")
        if name == "$collate" and rest and not hasattr(samples.collate, rest.partition(".")[0]):
            problem = problem or f"the collate function has no {rest}"
    problem = problem if key == "val" else "there is no data.val"
    return problem and f"it ships without a processor, and takes tensors, since {problem}"


class ShippedProcessor:
    def __init__(self, reference: ReferenceModel, export_folder: Path) -> None:
        samples, self.reference = reference.data.samples, reference
        self.folder = export_folder / PROCESSOR_FOLDER
        builder = reference.builder.with_values(dataset=samples.dataset, collate=samples.collate)
        self.spec = write_processor(builder, self.folder)

    @property
    def digests(self) -> dict[str, str]:
        """Of its files, by their names in the export."""
        files = self.spec["files"] | {PROCESSOR_SPEC: file_sha256(self.folder / PROCESSOR_SPEC)}
        return {f"{PROCESSOR_FOLDER}/{name}": digest for name, digest in files.items()}

    def prove(self, create: CreateProof, classes: Any, rows: int) -> ProcessorInfo:
        """On the first `rows` rows, which are those that the file has passed the gate on."""
        with self._proof(create, classes) as (proof, raw):
            for batch in proof.batches(raw, rows):
                proof.check(*batch)
            if proof.prediction_fields is None:
                problem = f"it refuses each of the {rows} rows as too long for the context"
                raise CannotShip(problem, "Give it a longer context, or validate on shorter rows")
        info = ProcessorInfo(
            fields=proof.fields,
            prediction_fields=proof.prediction_fields,
            requirements=self.spec["requirements"],
            sha256=file_sha256(self.folder / PROCESSOR_SPEC),
            source_sha256=self.spec["files"][self.spec["source"]],
        )
        if proof.labels and not classes:
            info["classes"] = proof.labels.classes
        return info

    def try_untrained(self, create: CreateProof, classes: Any) -> None:
        """One batch takes the whole path. Of the next ones, only the inputs are compared."""
        limit, size = min(self.reference.settings.max_rows or _TRIAL_ROWS, _TRIAL_ROWS), 0
        with self._proof(create, classes) as (proof, raw):
            batches = proof.batches(raw, limit)
            proof.check(*next(batches))
            for batch in batches:
                if (size := size + proof.check_quickly(*batch)) > _TRIAL_BYTES:
                    return

    @contextmanager
    def _proof(self, create: CreateProof, classes: Any) -> Iterator[tuple[RawRowProof, RawRows]]:
        raw = find_raw_rows(self.reference.data.samples)
        assert raw is not None
        classes = classes or self.spec["args"].get("classes")
        with isolated(self.folder, self.reference.builder.loaded) as processor:
            try:
                _load(processor)
                yield create(processor, classes), raw
            except CannotShip as refusal:
                settings = self.reference.builder.recipe.processor
                if settings and settings.optional:  # it was inherited, and is not the user's code
                    refusal.advice += ". To ship tensors, without one, set processor: null"
                raise


def _load(processor: IsolatedProcessor) -> None:
    try:
        processor.load()
    except ProcessorFailed as error:
        raise CannotShip(f"cannot be loaded: {error}", SELF_CONTAINED) from None
