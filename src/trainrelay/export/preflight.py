"""Tries the export's settings before a run trains. Nothing here imports torch."""

import logging

from trainrelay.checkpoint.protocol import records
from trainrelay.errors import TrainrelayError
from trainrelay.process import supervise
from trainrelay.recipe.schema import ExportConfig
from trainrelay.runs.context import RunContext
from trainrelay.runs.retries import Retries


def try_settings(context: RunContext) -> None:
    """Only on the machine that will export, since `deploy` may run on one without a GPU."""
    recipe = context.recipe
    if not (recipe.trains and _has_something_to_try(recipe.export)):
        return
    if records.has_committed(context.run.info().records):
        return  # a run that is under way must be able to finish its training
    retries = Retries(recipe.train.retries)
    while True:
        try:
            supervise.call(
                "trainrelay.export.dry_run:dry_run",
                context,
                what="the trial of the export's settings",
                hang_timeout=max(recipe.train.hang_timeout, 1800),
                output_level=logging.DEBUG,
            )
            return
        except TrainrelayError as error:
            if not retries.again(error):
                raise


def _has_something_to_try(settings: ExportConfig) -> bool:
    return bool(settings.formats) and any(
        (
            settings.fp16 or settings.provider == "cuda",
            settings.input_names or settings.output_names or settings.dynamic,
            any(isinstance(choice, int) for choice in settings.checkpoints),
            any(not isinstance(entry, str) for entry in settings.files),
            "$data." in str(settings),
        )
    )
