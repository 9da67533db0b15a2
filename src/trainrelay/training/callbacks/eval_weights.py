"""The weights that are validated and exported, which need not be the ones that train."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.stateful import OptionalState
from trainrelay.recipe.schema import Recipe
from trainrelay.reproducibility.copy_on_write import track_writes, undo_writes
from trainrelay.training.callbacks.ema import MovingAverage
from trainrelay.training.loop import Callback, Loop
from trainrelay.training.optimizer import optimized_parameters

# Where the schedulefree library keeps its mode, and how far its average has come.
_PROGRESS = ("train_mode", "k", "weight_sum", "lr_max")


class EvalWeights(Callback):
    """They are the EMA, or else a schedule-free optimizer's eval point, or else the model's own."""

    def __init__(self, loop: Loop, recipe: Recipe) -> None:
        self.loop, self.recipe = loop, recipe
        model, optimizer, self.ema = loop.state.model, loop.state.optimizer, None
        is_schedule_free = all(callable(getattr(optimizer, n, None)) for n in ("train", "eval"))
        self.eval_point = _EvalPoint(model, optimizer) if is_schedule_free else None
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


class _EvalPoint(OptionalState):
    """A schedule-free optimizer takes gradients at one point, and ships the one after `eval()`.

    `eval()` followed by `train()` rounds the weights. So `eval()` is undone instead, or the result
    would depend on when the run was saved.
    """

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self.model, self.optimizer, self._is_final = model, optimizer, False
        optimizer.train()

    @contextmanager
    def applied(self) -> Iterator[None]:
        optimizer, optimized = self.optimizer, optimized_parameters(self.optimizer)
        with undo_writes(optimizer, *optimized, *optimizer.state.values()) as writes:
            if not self._is_final:
                with track_writes(writes):
                    optimizer.eval()
            yield

    def finish(self) -> None:
        """The stage has had its last step, so the model stays at this point."""
        self.optimizer.eval()
        self._is_final = True

    def take_over(self, state: Mapping[str, Any]) -> None:
        """`state` is that of another job's optimizer, which may have been saved in either mode."""
        for own, theirs in zip(self.optimizer.param_groups, state["param_groups"], strict=False):
            own.update({key: theirs[key] for key in _PROGRESS if key in own and key in theirs})
        self.optimizer.train()

    def parameters(self) -> Iterator[Tensor]:
        return self.model.parameters()

    def state_dict(self) -> Any:
        variables = self.model.state_dict(keep_vars=True)
        optimized = optimized_parameters(self.optimizer)
        unmoved = set(map(id, self.model.parameters())) - set(map(id, optimized))
        copies: dict[int, Tensor] = {}  # Tied weights stay tied.
        with self.applied():
            state = non_persistent.state_dict_of(self.model)
            for key, value in state.items():
                if isinstance(value, Tensor) and (name := id(variables[key])) not in unmoved:
                    state[key] = copies[name] = copies[name] if name in copies else value.clone()
        return state

    def load_state_dict(self, _: Any) -> None:
        """It follows from the model and the optimizer."""
