"""Which stages compete to be the run's best. Nothing here imports torch."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from trainrelay.checkpoint.format.manifest import Checkpoint
from trainrelay.checkpoint.protocol import policy, records, tags
from trainrelay.checkpoint.protocol.history import History, find_damage, read_history
from trainrelay.recipe.load import Stage
from trainrelay.recipe.schema import Recipe
from trainrelay.runs.context import RunContext

log = logging.getLogger(__name__)


def competes(earlier: Stage, later: Stage) -> bool:
    """Whether the recipe lets them compete. They must also be ranked by the same metric."""
    before, after = earlier.recipe, later.recipe
    # The first stage has none before it, so its `compete: false` can only be about the second.
    withdrawn = not (earlier.index or before.compete or "compete" in after.model_fields_set)
    if withdrawn or not after.compete or before.train.function or after.train.function:
        return False
    return _scoring_settings(before) == _scoring_settings(after)


def record_earlier_best(context: RunContext, stage: Stage, damaged: Collection[int] = ()) -> None:
    """Store the checkpoint that `stage` must match, for those who read the run without a recipe."""
    if not stage.index:
        return
    history = read_history(context.run)
    history.check_not_lost()
    bests, found = _earlier_bests(history, context.loaded.stages, stage), None
    if best := policy.best([each for each in bests if each.step not in damaged], 0):
        assert best.score is not None
        found = tags.EarlierBest(bests[-1].stage, best.step, best.score, best.monitor)
    if found != tags.earlier_best(history.tags, stage.index):
        tags.set_earlier_best(context.run, stage.index, found)


def verify_winner(context: RunContext) -> None:
    """Verify the run's best if it is an earlier stage's. The last stage verifies only its own."""
    stages, damaged = context.loaded.stages, set()
    while stages[1:] and (history := read_history(context.run)).best != history.stage_best:
        best, dropped = history.choose("best"), records.dropped_groups(history.records)
        stored = tuple(shard for shard in best.shards if shard.group not in dropped)
        if not (damage := find_damage(context.run.files, replace(best, shards=stored))):
            log.info(
                "stage %s did better than stage %s, so its step %d is the run's best. To ship the "
                "later stage all the same, give it compete: false",
                *(stages[best.stage].name, stages[-1].name, best.step),
            )
            return
        log.warning("step %d was the best, but is damaged: %s", best.step, damage)
        damaged.add(best.step)
        record_earlier_best(context, stages[-1], damaged)


def _earlier_bests(history: History, stages: Sequence[Stage], stage: Stage) -> list[Checkpoint]:
    """The best of each stage in the unbroken row that leads to `stage`, the latest first."""
    results, live = records.results(history.records), {each.step: each for each in history.live}
    bests: list[Checkpoint] = []
    for index in reversed(range(stage.index)):
        if not competes(stages[index], stages[index + 1]):
            break
        if (best := live.get(results[index].best)) is None:
            log.warning("stage %s cannot compete: its best checkpoint is gone", stages[index].name)
        elif bests and best.monitor != bests[0].monitor:
            break
        else:
            bests.append(best)
    return bests


def _scoring_settings(recipe: Recipe) -> dict[str, Any]:
    """What must be equal for two scores to say which of two models is better."""
    parts: Any = {"model": True, "objective": True, "data": {"val"}, "train": {"hooks"}}
    return recipe.model_dump(include=parts)
