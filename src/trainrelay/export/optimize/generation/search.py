"""Starts the search, with the methods and the judgement that a language model needs."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from trainrelay.artifact.decoder import Decoder
from trainrelay.artifact.schema import OptimizationReport
from trainrelay.errors import DataError
from trainrelay.evaluation.language.texts import Texts, encoder_of_recipe
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.optimize.generation.block_int8 import BlockInt8
from trainrelay.export.optimize.generation.calibration import CacheCalibration
from trainrelay.export.optimize.generation.validation import GenerationValidator
from trainrelay.export.optimize.methods import METHODS, Method
from trainrelay.export.optimize.search import find_best
from trainrelay.export.reference_model import ReferenceModel

_METHODS: Sequence[type[Method]] = *METHODS, BlockInt8
_MAX_CHANGED = 0.1


def optimize_decoder(
    reference: ReferenceModel,
    full: Decoder,
    file: Path,
    findings: GateFindings,
    provider: str,
    plain_seconds: float,
) -> OptimizationReport:
    """`file` has passed the gate with `findings`, and `full` runs it. A winner replaces it."""
    settings, samples = reference.settings.optimize, reference.data.samples
    assert settings
    if settings.max_changed is None:
        settings = settings.model_copy(update={"max_changed": _MAX_CHANGED})
    texts = Texts(samples, "val")
    with encoder_of_recipe(reference.builder, texts) as encoder:
        fitting = list(filter(None, map(encoder.fit, islice(texts, findings.rows))))
        if not fitting:
            raise DataError("export.optimize needs a row of data.val that fits the model's context")
        seed = reference.builder.recipe.seed
        validator = GenerationValidator(fitting, encoder, full, findings, seed)
        calibration = CacheCalibration(reference, full)
        return find_best(file, validator, calibration, settings, provider, plain_seconds, _METHODS)
