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
    """As far as the recipe tells. Their checkpoints must also be ranked by the same metric."""
    before, after = earlier.recipe, later.recipe
    # The first stage has none before it, so its `compete: false` can only be about the second.
    withdrawn = not (earlier.index or before.compete or "compete" in after.model_fields_set)
    if withdrawn or not after.compete or before.train.function or after.train.function:
        return False
    return _terms(before) == _terms(after)


def record_earlier_best(context: RunContext, stage: Stage, damaged: Collection[int] = ()) -> None:
    """Note the checkpoint that `stage` must match, for all who read the run without its recipe."""
    if not stage.index:
        return
    history = read_history(context.run)
    history.check_not_lost()
    rivals = _rivals(history, context.loaded.stages, stage)
    rival = None
    for best in policy.ranked([each for each in rivals if each.step not in damaged], 0)[:1]:
        assert best.score is not None
        rival = tags.EarlierBest(rivals[-1].stage, best.step, best.score, best.monitor)
    if rival != tags.earlier_best(history.tags, stage.index):
        tags.set_earlier_best(context.run, stage.index, rival)


def verify_winner(context: RunContext) -> None:
    """After the last stage, which has verified only its own: verify an earlier stage's winner."""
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


def _rivals(history: History, stages: Sequence[Stage], stage: Stage) -> list[Checkpoint]:
    """The best of each stage in the unbroken row that leads to `stage`, the latest first."""
    results, live = records.results(history.records), {each.step: each for each in history.live}
    rivals: list[Checkpoint] = []
    for index in reversed(range(stage.index)):
        if not competes(stages[index], stages[index + 1]):
            break
        if (best := live.get(results[index].best)) is None:
            log.warning("stage %s cannot compete: its best checkpoint is gone", stages[index].name)
        elif rivals and best.monitor != rivals[0].monitor:
            break
        else:
            rivals.append(best)
    return rivals


def _terms(recipe: Recipe) -> dict[str, Any]:
    """What must be equal for two scores to say which of two models is better."""
    parts: Any = {"model": True, "objective": True, "data": {"val"}, "train": {"hooks"}}
    return recipe.model_dump(include=parts)
