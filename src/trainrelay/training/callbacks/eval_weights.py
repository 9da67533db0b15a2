"""The weights that are validated and exported, which need not be the ones that train."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from trainrelay.recipe.schema import Recipe
from trainrelay.training.callbacks.base import Callback
from trainrelay.training.callbacks.ema import MovingAverage
from trainrelay.training.callbacks.schedule_free import EvalPoint, is_schedule_free
from trainrelay.training.loop import Loop


class EvalWeights(Callback):
    """They are the EMA, or else a schedule-free optimizer's eval point, or else the model's own."""

    def __init__(self, loop: Loop, recipe: Recipe) -> None:
        self.loop, self.recipe = loop, recipe
        model, optimizer, self.ema = loop.state.model, loop.state.optimizer, None
        self.eval_point = EvalPoint(model, optimizer) if is_schedule_free(optimizer) else None
        if config := recipe.train.ema:
            self.ema = MovingAverage(model, loop.strategy.copy_model(model), config)
            loop.state.ema = self.ema.average
        self.model = self.ema.average if self.ema else model
        self.name = "ema" if self.ema else "eval_point" if self.eval_point else "model"
        """That of the saved object that holds them."""

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """The model as it would be exported now."""
        if self.ema and not self.recipe.train.hooks:
            self.ema.copy_unaveraged()
        with nullcontext() if self.ema else self._at_eval_point():
            yield self.model

    def after_step(self) -> None:
        if not self.ema:
            return
        loop, recipe = self.loop, self.recipe
        will_validate = recipe.data.val is not None and loop.period_ends(recipe.monitor.every)
        with self._at_eval_point():
            self.ema.update(loop.stage_step, exact=will_validate or loop.state.stopping)
        if recipe.train.hooks:  # They may read the average at any step, or write to it.
            self.ema.copy_unaveraged()

    def on_end(self) -> None:
        if self.eval_point:
            self.eval_point.finish()

    def stateful(self) -> dict[str, Any]:
        if not self.ema:
            return {"eval_point": self.eval_point} if self.eval_point else {}
        residuals = self.ema.residuals
        return {"ema": self.model} | ({"ema_residuals": residuals} if residuals.halves else {})

    def _at_eval_point(self) -> AbstractContextManager[None]:
        return self.eval_point.applied() if self.eval_point else nullcontext()
