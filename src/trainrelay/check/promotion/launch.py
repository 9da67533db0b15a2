"""Starts the trial of `data.test` and of the promotion's settings, in the flow's process."""

import json
from typing import TYPE_CHECKING

from trainrelay.process.job import Job, LazyJobs
from trainrelay.recipe.sections.promote import PromoteConfig
from trainrelay.runs.context import RunContext
from trainrelay.runs.retries import RetryPolicy
from trainrelay.store.base import key_of

if TYPE_CHECKING:
    from trainrelay.check.promotion import jobs
else:
    jobs = LazyJobs(__name__)


def try_promotion(context: RunContext) -> None:
    """Raises if something is amiss. A resume repeats it only if it has changed these keys."""
    recipe, written = context.recipe, context.loaded.stages[-1].written
    settings = recipe.promote or PromoteConfig()
    scores_texts = recipe.export.generation and (recipe.promote or recipe.export.optimize)
    has_terms = recipe.data.test or settings.resamples or settings.min_gain < 0
    if not (recipe.data.val and (has_terms or scores_texts)):
        return
    job, what = Job(jobs.try_promotion, context), "the trial of the promotion's settings"
    key = key_of(json.dumps([written.get("promote"), written["data"].get("test")], default=str))
    if (name := f"promotion_trial.{key}") not in context.run.info().records:
        RetryPolicy(recipe.train.retries).call(context.run_quiet_job, job, what)
        context.run.record(name, "passed")
