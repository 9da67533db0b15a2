"""`warm_start.state`: continuing from another trainer's optimizer, EMA, step and best value."""

from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from trainrelay.checkpoint.optimizer_state import restore_types
from trainrelay.errors import DataError, RecipeError
from trainrelay.warm_start import keys
from trainrelay.warm_start.layout import convert
from trainrelay.warm_start.load import assign
from trainrelay.warm_start.optimizer_state import WEIGHTS_ONLY, adapt_state
from trainrelay.warm_start.report import LoadReport
from trainrelay.warm_start.weights import Weights


def take_over(
    weights: Weights,
    report: LoadReport,
    model: nn.Module,
    optimizer: Optimizer,
    ema: nn.Module | None,
    steps_per_epoch: int | None,
) -> tuple[int, float | None]:
    """Load the trainer's state after `load_into`, and return the step and the best value."""
    if weights.optimizer is None:
        raise RecipeError(f"warm_start.state: the source has no optimizer state; {WEIGHTS_ONLY}")
    if weights.ema is not None and ema is None:
        raise RecipeError(
            "warm_start.state: the source has averaged weights, which the recipe would drop; "
            f"set train.ema, or {WEIGHTS_ONLY}"
        )
    step = _step(weights, steps_per_epoch)
    state = adapt_state(weights, report, model, optimizer)
    if ema is not None:
        _load_ema(weights, report, model, ema, step)
    optimizer.load_state_dict(state)
    restore_types(optimizer, state)
    return step, weights.best


def _step(weights: Weights, steps_per_epoch: int | None) -> int:
    if weights.step is not None:
        return weights.step
    states = (weights.optimizer or {})["state"].values()
    updates = max((int(state["step"]) for state in states if "step" in state), default=None)
    if weights.epoch is not None and steps_per_epoch is not None:
        step = weights.epoch * steps_per_epoch
        # Scripts differ on whether `epoch` is the last one or the next. Adam's own count tells.
        return updates if updates == step - steps_per_epoch else step
    if updates is not None:
        return updates
    cause = (
        "records neither a step nor an epoch"
        if weights.epoch is None
        else "records only an epoch, and the training data has no length"
    )
    raise RecipeError(f"warm_start.state: the source {cause}; add `step` to it, or {WEIGHTS_ONLY}")


def _load_ema(
    weights: Weights, report: LoadReport, model: nn.Module, ema: nn.Module, step: int
) -> None:
    # What the source did not average (buffers, frozen weights, a new head) starts as the model's.
    values = model.state_dict()
    if weights.ema is not None:
        averaged = {name: weights.ema[key] for name, key in keys.unwrapped(weights.ema).items()}
        names = {key: name for name, key in keys.unwrapped(weights.tensors).items()}
        trained = {key for key, parameter in model.named_parameters() if parameter.requires_grad}
        for key, source in report.loaded.items():
            value = averaged.get(names[source])
            if value is None and key not in trained:
                continue
            if value is None or _shape(value) != _shape(weights.tensors[source]):
                raise DataError(
                    f"warm_start.state: the source's averaged weights have no {source} of the "
                    f"model's shape; {WEIGHTS_ONLY}"
                )
            values[key] = convert(value, report.layout, model, key)
    if isinstance(ema, AveragedModel):
        ema.n_averaged.fill_(step)  # at 0, its next update would overwrite the average
        ema = ema.module
    own = keys.unwrapped(ema.state_dict())
    assign(ema, {own[name]: values[key] for name, key in keys.unwrapped(values).items()})


def _shape(value: object) -> object:
    return getattr(value, "shape", None)
