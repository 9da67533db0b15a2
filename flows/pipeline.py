"""The order of a run's work. Nothing here imports Prefect, so the tests and the soak call it too.

recipe -> train -> checkpoints -> export -> validate -> register -> promote
"""

from collections.abc import Callable, Sequence

from trainrelay.check.promotion.launch import try_promotion
from trainrelay.export.launch import chosen_checkpoints, require_passed
from trainrelay.flows.background_exporter import BackgroundExporter
from trainrelay.flows.notify.decisions import announce_decision
from trainrelay.flows.task_set import TaskSet
from trainrelay.registry.request import PromotionResult, RunPromotion
from trainrelay.retention.prune import apply_retention
from trainrelay.runs import freed
from trainrelay.runs.cleanup import free_checkpoints
from trainrelay.runs.context import RunContext
from trainrelay.runs.exports import ExportRecord
from trainrelay.runs.journal.duration import counting_time
from trainrelay.runs.journal.log import storing_log
from trainrelay.unchanged.launch import note_other_data


def run_pipeline(
    context: RunContext, tasks: TaskSet, on_progress: Callable[[], None] = lambda: None
) -> PromotionResult | None:
    """Each task skips the work that the run has already done, so this also resumes a run."""
    with storing_log(context.run):
        with counting_time(context.run), context.tracked():
            promotion = _run_tasks(context, tasks, on_progress)
        apply_retention(context)
    return promotion


def _run_tasks(
    context: RunContext, tasks: TaskSet, on_progress: Callable[[], None]
) -> PromotionResult | None:
    if freed.keep_from_prune(context):
        with BackgroundExporter(context, tasks, on_progress).running() as background:
            train(context, tasks, background.on_save)
        note_other_data(context)
        exports = export_and_validate(context, tasks, done=background.exports)
        version = tasks.register(context, exports) if context.recipe.promote else None
    else:
        version = freed.registered_version(context)
    promotion = None
    if version is not None:
        request = RunPromotion(context, version)
        promotion = tasks.promote(request)
        announce_decision(request, promotion)
    free_checkpoints(context)
    return promotion


def train(context: RunContext, tasks: TaskSet, on_save: Callable[[int], None]) -> None:
    """`on_save` is called with the step of each new checkpoint."""
    if context.recipe.data.prepare:
        tasks.prepare_data(context)
    tasks.try_export_settings(context)
    try_promotion(context)
    for stage in context.loaded.stages:
        tasks.train(context, stage, on_save)


def export_and_validate(
    context: RunContext, tasks: TaskSet, done: Sequence[ExportRecord] = (), again: bool = False
) -> list[ExportRecord]:
    """Export each chosen checkpoint in each format. Raises if the gate refuses any of them."""
    formats, skipped = context.recipe.export.formats, {(e.checkpoint, e.format) for e in done}
    exports = [*done] + [
        tasks.export(context, checkpoint, format, again)
        for checkpoint in (chosen_checkpoints(context) if formats else ())
        for format in formats
        if (checkpoint.sha256, format) not in skipped
    ]
    require_passed(context, exports)
    return exports
