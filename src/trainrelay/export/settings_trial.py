"""Tries the export's settings before training, so that a mistake in them costs no run."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from trainrelay import tree
from trainrelay.artifact.decoder import Decoder
from trainrelay.build import build_model, build_training_data, build_validation_data, with_lengths
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import RecipeError, Refused, headline
from trainrelay.export import metadata
from trainrelay.export.errors import CannotShip
from trainrelay.export.formats.base import create_format
from trainrelay.export.gate.compare import FP16_TOLERANCE
from trainrelay.export.gate.judge import Judge
from trainrelay.export.processor.shipped import (
    CreateProof,
    ShippedProcessor,
    tensor_proof,
    why_left_out,
)
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.export.signature.signature import Signature
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.reader import leaves
from trainrelay.runs import extra_files

log = logging.getLogger(__name__)


def try_settings(builder: Builder) -> None:
    """Before training, refuse what it cannot change. Anything else is for the export to judge."""
    settings = builder.recipe.export
    for path, value in leaves(builder.stage.written.get("export"), ("export",)):
        if isinstance(value, str) and value.startswith("$data.") and builder.recipe.data.prepare:
            builder.resolve(value, path)
    if settings.fp16 or settings.provider == "cuda":
        _try_provider(builder)
    if steps := [choice for choice in settings.checkpoints if isinstance(choice, int)]:
        with _only_recipe_errors():
            _try_step(builder, max(steps))
    if settings.input_names or settings.output_names or settings.dynamic:
        with _only_recipe_errors():
            reference = ReferenceModel.untrained(builder)
            reference.data.batch_size = min(reference.data.batch_size, 2)
            Signature(reference)
    if settings.generation and settings.formats:
        _try_generation(builder)
    _try_writing(builder, "export.files", _write_files)
    if builder.recipe.processor:
        _try_writing(builder, "the processor", _try_processor)


def _try_provider(builder: Builder) -> None:
    settings = builder.recipe.export
    try:
        for name in settings.formats:
            create_format(name, settings).choose_provider()
    except CannotShip as refusal:
        key = "export", "provider" if settings.provider == "cuda" else "fp16"
        elsewhere = "To train here and export elsewhere, set export.formats=[]"
        raise builder.error(key, f": {refusal.problem}. {refusal.advice}. {elsewhere}") from None


def _try_step(builder: Builder, step: int) -> None:
    last = 0
    for stage in builder.loaded.stages:
        train, each = stage.recipe.train, Builder(builder.loaded, stage, builder.values["data"])
        # A hook or a sampler may change the length of an epoch.
        if train.function or (not train.steps and (train.hooks or stage.recipe.data.sampler)):
            return
        if not (train.steps or (per_epoch := build_training_data(each).steps_per_epoch)):
            return
        last += train.steps or (per_epoch or 0) * (train.last_epoch or 0)
    if step > last:
        raise builder.error(("export", "checkpoints"), f" has {step}, but the last step is {last}")


def _try_writing(builder: Builder, what: str, write: Callable[[Builder], None]) -> None:
    stages = builder.loaded.stages
    has_hooks = any(stage.recipe.train.hooks for stage in stages)
    has_function = any(stage.recipe.train.function for stage in stages)
    try:
        write(builder)
    except (RecipeError, Refused):
        raise
    except Exception as error:
        # A target may read a file that training will write.
        if has_function or (has_hooks and isinstance(error, OSError)):
            log.warning("%s cannot work unless training mends it: %s", what, headline(error))
            return
        # It may also read one that is written when a part is built, such as a vocabulary.
        for stage in stages:
            with _only_recipe_errors():
                each = Builder(builder.loaded, stage, builder.values["data"])
                each = with_lengths(each, build_training_data(each))
                build_model(each)
                build_validation_data(each, "val" if stage.recipe.data.val else "train")
        write(builder)


def _write_files(builder: Builder) -> None:
    """A target that takes `$model` is not called, since it expects trained weights."""
    names = list(extra_files.list_configured_files(builder)[0])
    for index, entry in enumerate(builder.recipe.export.files):
        if isinstance(entry, str) or "$model" in str(entry.args):
            continue
        if "$collate" in str(entry.args):
            data = build_validation_data(builder, "val" if builder.recipe.data.val else "train")
            builder = builder.with_values(collate=data.samples.collate)
        with scratch_folder("files") as scratch:
            names += extra_files.run_target(builder, ("export", "files", index), scratch, names)[0]


def _try_generation(builder: Builder) -> None:
    """A model whose cache no file can hold would be refused after all of its training."""
    from trainrelay.export.generation.cached_model import CacheSignature  # it needs transformers
    from trainrelay.export.generation.whole_rows import WholeRows

    with _only_recipe_errors():
        reference = ReferenceModel.untrained(builder)
        try:
            CacheSignature(reference)
            WholeRows.of(reference.inputs_of(next(reference.groups(1))))
        except CannotShip as why:
            raise builder.error(
                ("export", "generation"), f": {why.problem}. {why.advice}"
            ) from None


def _try_processor(builder: Builder) -> None:
    """The untrained model stands in for the file."""
    create = None
    with _only_recipe_errors():
        reference = ReferenceModel.untrained(builder)
        if note := why_left_out(reference):
            log.warning("%s: %s", builder.recipe.name, note)
            return
        reference.data.batch_size = min(reference.data.batch_size, 4)
        classes = metadata.describe_data(reference)["classes"]
        # Weights that are not yet loaded may magnify rounding more than the trained ones will.
        tolerance = max(FP16_TOLERANCE, reference.settings.tolerance or 0)
        untrained = _generation_proof if reference.settings.generation else _tensor_proof
        create = untrained(reference, tolerance)
    if create is None:
        return
    with scratch_folder("processor") as folder:
        try:
            ShippedProcessor(reference, folder).try_untrained(create, classes)
        except CannotShip as why:
            lines = ["the processor was refused before training", why.problem, f"{why.advice}."]
            raise Refused("\n  ".join(lines)) from None


def _tensor_proof(reference: ReferenceModel, tolerance: float) -> CreateProof:
    signature = Signature(reference)
    del signature.first_rows[reference.data.batch_size :]  # the judge runs the model on these
    example = signature.example()

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        return tree.tensors(reference.outputs(tree.with_tensors(example, tensors)))

    return partial(tensor_proof, Judge(signature, tolerance), run)


def _generation_proof(reference: ReferenceModel, tolerance: float) -> CreateProof:
    from trainrelay.export.generation.cached_model import torch_decoder  # it needs transformers
    from trainrelay.export.generation.proof import GenerationProof

    return partial(GenerationProof, reference, Decoder(*torch_decoder(reference)), tolerance)


@contextmanager
def _only_recipe_errors() -> Iterator[None]:
    """An untrained model may fail where the trained one will not. Training reports its own."""
    try:
        yield
    except RecipeError:
        raise
    except Exception as error:
        log.debug("a trial of the export's settings is left out: %s", headline(error))
