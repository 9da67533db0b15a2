"""Gives a run the weights that it begins with, the same in every attempt."""

import logging
from functools import partial

from torch import nn

from trainrelay.distributed.deferred import recorder_of
from trainrelay.errors import DataError
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.runs.context import WARM_START, RunContext
from trainrelay.warm_start.load import load_buffers, load_into
from trainrelay.warm_start.report import LoadReport
from trainrelay.warm_start.sources import file, run, version
from trainrelay.warm_start.weights import Weights

log = logging.getLogger(__name__)

SOURCES = (run, version)
"""An address with none of their prefixes names a file."""


def warm_start(
    context: RunContext, settings: WarmStartConfig, model: nn.Module, is_rank_zero: bool = True
) -> tuple[Weights, LoadReport]:
    """Fills `model`. An optional source that does not exist leaves it as it is."""
    source = next((each for each in SOURCES if settings.source.startswith(each.PREFIX)), file)
    pinned = context.store_once(WARM_START, lambda: context.outage_retry(source.pin, settings))
    if not pinned:
        log.warning(
            "%s named no version when this run began, so it starts from the model's initial values",
            settings.source,
        )
        return Weights({}), LoadReport({}, {}, list(model.state_dict()), [], [], [], None)
    if settings.sha256 and settings.sha256.lower() != pinned["sha256"]:
        raise DataError(f"warm_start.from has sha256 {pinned['sha256']}, not {settings.sha256}")
    if is_rank_zero:  # These tags also tell `prune` to keep the source.
        context.run.set_tags({f"warm_start.{key}": str(value) for key, value in pinned.items()})
    # The other sources give files that are mapped into memory, and read only where they are used.
    load = partial(run.load, recorder=recorder_of(model)) if source is run else source.load
    weights = context.outage_retry(load, settings, pinned)
    report = load_into(model, weights, settings)
    full_report = load_buffers(model, weights, report)
    log.info("%s", full_report)
    if is_rank_zero:
        context.run.files.put("warm_start/report.txt", f"{full_report}\n".encode())
    return weights, report
