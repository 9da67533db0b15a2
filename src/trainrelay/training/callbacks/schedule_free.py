"""Optimizers with `train()` and `eval()`, which take gradients at one point and ship another."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.stateful import OptionalState
from trainrelay.reproducibility.copy_on_write import track_writes, undo_writes
from trainrelay.training.optimizer import optimized_parameters

# Where the schedulefree library keeps its mode, and how far its average has come.
_PROGRESS = ("train_mode", "k", "weight_sum", "lr_max")


def is_schedule_free(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class EvalPoint(OptionalState):
    """Its state is the model's after `optimizer.eval()`.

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
