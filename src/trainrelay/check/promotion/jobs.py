"""Builds the data that will decide the promotion, and compares an untrained model with itself."""

import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

from trainrelay.build import build_seeded, build_validation_data
from trainrelay.data.raw_rows import RawRows, find_raw_rows
from trainrelay.errors import RecipeError, headline
from trainrelay.evaluation.comparison.labels import no_raw_rows, no_such_field
from trainrelay.evaluation.comparison.paired_pass import PairedPass
from trainrelay.evaluation.language.texts import Texts, encoder_of_recipe
from trainrelay.evaluation.monitor import resolve_monitor
from trainrelay.evaluation.scores import Batch, Predictor, score_predictors
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.process import child
from trainrelay.recipe.code.builder import Builder
from trainrelay.recipe.sections.promote import BITS_PER_BYTE, CLASS, PromoteConfig
from trainrelay.registry.scoring.batches import PromotionBatches
from trainrelay.runs.context import RunContext
from trainrelay.training.preflight.data_split import refuse_shared_rows

log = logging.getLogger(__name__)

_ROWS = 4


def try_promotion(context: RunContext) -> None:
    builder = context.builder()
    settings = builder.recipe.promote or PromoteConfig()
    if builder.recipe.export.generation:
        _try_texts(context, settings)
        return
    try:
        reference = ReferenceModel.untrained(builder)
        _score_first_rows(reference)
    except RecipeError:
        raise
    except Exception as error:
        # An untrained model may fail where the trained one will not. Training reports its own.
        log.debug("the trial of the promotion's settings is left out: %s", headline(error))
        return
    monitor = resolve_monitor(builder, reference.objective)
    assert monitor is not None
    if missing := settings.missing_floor(monitor["metric"], monitor["mode"]):
        raise builder.error(("promote",), f" {missing}")
    if builder.recipe.data.test:
        _switch_to_test_data(reference)
        if reference.builder.datasets["test"].is_drawn:
            _refuse_leaks(context.builder())
    raw = find_raw_rows(reference.data.samples)
    _check_fields(builder, settings, raw, beside=[CLASS])
    # Such a regressor is compared on its values, and not by the recipe's objective.
    if settings.resamples and not (builder.recipe.processor and raw and raw.truth):
        paired = PairedPass(reference.objective, monitor, settings, builder.recipe.seed, None)
        paired.score([_Untrained()] * 2, [_first_batch(reference)])
        if paired.problem:
            raise builder.error(("promote",), f" cannot compare two versions: {paired.problem}")


def _try_texts(context: RunContext, settings: PromoteConfig) -> None:
    """A model that generates is scored on texts, which takes no PyTorch model."""
    builder = context.builder()
    if missing := settings.missing_floor(BITS_PER_BYTE, "min"):
        raise builder.error(("promote",), f" {missing}")
    for key in ("val", "test") if builder.recipe.data.test else ("val",):
        texts = Texts(build_validation_data(builder, key).samples, key)
        with encoder_of_recipe(builder, texts) as encoder:
            for text in islice(texts, _ROWS):
                encoder.encode(text)
    if builder.recipe.data.test and builder.datasets["test"].is_drawn:
        _refuse_leaks(context.builder())
    _check_fields(builder, settings, find_raw_rows(texts.samples))


def _switch_to_test_data(reference: ReferenceModel) -> None:
    builder, val = reference.builder, reference.data
    reference.data = build_validation_data(builder, "test")
    has_lost_raw = find_raw_rows(val.samples) and not find_raw_rows(reference.data.samples)
    if builder.recipe.processor and has_lost_raw:
        problem = " needs raw rows as data.val has them, since the processor is scored on those"
        raise builder.error(("data", "test"), problem)
    try:
        _score_first_rows(reference)
    except Exception as error:
        problem = f" cannot be scored, although data.val can: {headline(error)}"
        raise builder.error(("data", "test"), problem) from error


def _refuse_leaks(builder: Builder) -> None:
    """`builder` has built nothing yet."""
    for key in ("train", "val", "test"):
        build_seeded(builder, "data", key)
    for other in ("train", "val"):
        if other in builder.datasets:
            refuse_shared_rows(builder, "test", other)


def _check_fields(
    builder: Builder, settings: PromoteConfig, raw: RawRows | None, beside: Sequence[str] = ()
) -> None:
    """Rows are read until each field has turned up, which is nearly always in the first."""
    by = settings.slices.by if settings.slices else []
    wanted: dict[str, tuple[str, ...]] = dict.fromkeys(by, ("promote", "slices"))
    if settings.group_by:
        wanted[settings.group_by] = ("promote", "group_by")
    wanted = {name: path for name, path in wanted.items() if name not in beside}
    known: set[str] = set()
    for row in child.with_heartbeats(raw) if wanted and raw else ():
        known.update(map(str, row))
        if known >= wanted.keys():
            return
    for name, path in wanted.items():
        if name not in known:
            problem = no_such_field(name, known) if raw else no_raw_rows(name)
            raise builder.error(path, f": {problem}")


def _first_batch(reference: ReferenceModel) -> Batch:
    reference.data.batch_size = min(reference.data.batch_size, _ROWS)
    return next(iter(PromotionBatches(reference, with_raw=False)))


def _score_first_rows(reference: ReferenceModel) -> None:
    score_predictors([_Untrained()], [_first_batch(reference)], reference.objective)


class _Untrained(Predictor):
    def predict(self, batch: Batch) -> Any:
        return batch.shared.structure
