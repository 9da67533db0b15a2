"""`warm_start.state`: continuing from another trainer's optimizer, EMA, step and best value."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam
from torch.optim.swa_utils import AveragedModel

from trainrelay.checkpoint.restore import restore_types
from trainrelay.errors import DataError, RecipeError
from trainrelay.warm_start import keys
from trainrelay.warm_start.load import assign
from trainrelay.warm_start.report import LoadReport
from trainrelay.warm_start.weights import Weights, convert_layout

_State = dict[str, Any]

_WEIGHTS_ONLY = "remove warm_start.state to take only the weights"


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
        raise RecipeError(f"warm_start.state: the source has no optimizer state; {_WEIGHTS_ONLY}")
    if weights.ema is not None and ema is None:
        raise RecipeError(
            "warm_start.state: the source has averaged weights, which the recipe would drop; "
            f"set train.ema, or {_WEIGHTS_ONLY}"
        )
    step = _finished_steps(weights, steps_per_epoch)
    state = _optimizer_state(weights, report, model, optimizer)
    if ema is not None:
        _load_ema(weights, report, model, ema, step)
    optimizer.load_state_dict(state)
    restore_types(optimizer, state)
    return step, weights.best


def _finished_steps(weights: Weights, steps_per_epoch: int | None) -> int:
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
    cause = "records only an epoch, and the training data has no length"
    if weights.epoch is None:
        cause = "records neither a step nor an epoch"
    raise RecipeError(f"warm_start.state: the source {cause}; add `step` to it, or {_WEIGHTS_ONLY}")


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
            shape = getattr(weights.tensors[source], "shape", None)
            if value is None or getattr(value, "shape", None) != shape:
                raise DataError(
                    f"warm_start.state: the source's averaged weights have no {source} of the "
                    f"model's shape; {_WEIGHTS_ONLY}"
                )
            values[key] = convert_layout(value, report.layout, model, key)
    if isinstance(ema, AveragedModel):
        ema.n_averaged.fill_(step)  # at 0, its next update would overwrite the average
        ema = ema.module
    own = keys.unwrapped(ema.state_dict())
    assign(ema, {own[name]: values[key] for name, key in keys.unwrapped(values).items()})


def _optimizer_state(
    weights: Weights, report: LoadReport, model: nn.Module, optimizer: Optimizer
) -> _State:
    """A state dict with the source's state of each parameter, and the recipe's settings."""
    assert weights.optimizer is not None
    key_of = {id(parameter): key for key, parameter in model.named_parameters()}
    own = optimizer.state_dict()
    slots = {}
    groups: list[list[str]] = []
    for group, numbered in zip(optimizer.param_groups, own["param_groups"], strict=True):
        groups.append([])
        for parameter, index in zip(group["params"], numbered["params"], strict=True):
            if (key := key_of.get(id(parameter))) is not None:
                slots[key] = index, group, parameter
                groups[-1].append(key)
    owners = _by_name(weights, report, model) or _by_position(weights, report, model, groups)

    state = {}
    for saved_id, saved in weights.optimizer["state"].items():
        values = {name: value for name, value in saved.items() if value is not None}
        for key in owners.get(saved_id, ()):
            if not values or key not in report.loaded:
                continue  # a new head starts with no history
            if key not in slots:
                raise _mismatch(f"it trained {key}, which the recipe does not; train that too")
            index, group, parameter = slots[key]
            shape, found = weights.tensors[report.loaded[key]].shape, {}
            for name, value in values.items():
                if isinstance(value, Tensor) and value.shape == shape:
                    value = convert_layout(value, report.layout, model, key)
                    found[name] = value.clone(memory_format=torch.contiguous_format)
                else:
                    found[name] = copy.deepcopy(value)
            state[index] = _adapted(key, found, optimizer, group, parameter)
    if not state and weights.step != 0:
        for key, (_, group, parameter) in slots.items():
            _adapted(key, {}, optimizer, group, parameter)
    return {"state": state, "param_groups": own["param_groups"]}


def _by_name(weights: Weights, report: LoadReport, model: nn.Module) -> dict[Any, list[str]]:
    """The model's keys for each parameter of the source, if its optimizer kept their names."""
    names = {}
    for group in (weights.optimizer or {})["param_groups"]:
        ids = group["params"]
        for saved_id, name in zip(ids, group.get("param_names", ids), strict=True):
            if not isinstance(name, str):
                return {}
            names[saved_id] = keys.without_wrappers(name)
    if not set(names.values()) <= {keys.without_wrappers(key) for key in weights.tensors}:
        return {}  # the optimizer was given a sub-module, whose names are not the file's
    filled = defaultdict(list)
    for key, _ in model.named_parameters():
        if key in report.loaded:
            filled[keys.without_wrappers(report.loaded[key])].append(key)
    return {saved_id: filled[name] for saved_id, name in names.items()}


def _by_position(
    weights: Weights, report: LoadReport, model: nn.Module, groups: list[list[str]]
) -> dict[Any, list[str]]:
    """The model's key for each parameter of the source, whose optimizer only numbered them."""
    saved = [group["params"] for group in (weights.optimizer or {})["param_groups"]]
    sources = report.loaded | {key: other.source for key, other in report.other_shape.items()}
    everything = [key for key, _ in model.named_parameters() if key in sources]
    groups = [[key for key in group if key in sources] for group in groups]
    position = {source: index for index, source in enumerate(weights.tensors) if weights.ordered}
    in_file_order = sorted(everything, key=lambda key: position.get(sources[key], 0))
    if in_file_order != everything:  # the two models define their layers in different orders
        groups = [sorted(group, key=in_file_order.index) for group in groups]

    trained = {key for group in groups for key in group}
    sizes = [len(group) for group in saved]
    orders = []
    if [size for size in sizes if size] == [len(group) for group in groups if group]:
        orders.append([key for group in groups for key in group])
    if len(saved) == 1 or set(sizes) == {1}:  # model.parameters(), or a group for each of them
        orders += [[key for key in in_file_order if key in trained], in_file_order]
    for order in orders:
        if len(order) == sum(sizes):
            saved_ids = [saved_id for group in saved for saved_id in group]
            return {saved_id: [key] for saved_id, key in zip(saved_ids, order, strict=True)}
    raise _mismatch(
        f"its groups have {sizes} parameters, and the recipe's have "
        f"{[len(group) for group in groups]} from the source; group and freeze them as it did"
    )


def _probe_state(optimizer: Optimizer, group: _State, like: Tensor) -> _State:
    """What `optimizer` keeps for such a parameter. A copy of it takes a step to find out."""
    parameter = nn.Parameter(torch.ones_like(like))
    gradient = torch.ones_like(like)
    parameter.grad = gradient.to_sparse() if isinstance(optimizer, SparseAdam) else gradient
    probe = object.__new__(type(optimizer))
    vars(probe).update(
        vars(optimizer),
        state=defaultdict(dict),
        param_groups=[{**group, "params": [parameter]}],
        _optimizer_step_pre_hooks={},
        _optimizer_step_post_hooks={},
    )
    # Through the class, because a scheduler binds the instance's `step` to the real optimizer.
    type(optimizer).step(probe)
    return {name: value for name, value in probe.state[parameter].items() if value is not None}


def _adapted(key: str, found: _State, optimizer: Optimizer, group: _State, like: Tensor) -> _State:
    """`found` in the types that the recipe's optimizer keeps, which need not be its parameter's."""
    needed = _probe_state(optimizer, group, like)
    if found.keys() != needed.keys():
        raise _mismatch(
            f"it keeps {', '.join(found) or 'nothing'} for {key}, but the recipe's "
            f"{type(optimizer).__name__} keeps {', '.join(needed) or 'nothing'}; "
            "use the source's kind of optimizer"
        )
    for name, value in needed.items():
        has, needs = (list(getattr(item, "shape", ())) for item in (found[name], value))
        if has != needs:
            raise _mismatch(
                f"its {name} for {key} has the shape {has}, not {needs}; give the optimizer its "
                "parameters in the source's order"
            )
        if isinstance(found[name], Tensor) and isinstance(value, Tensor):
            found[name] = found[name].to(value.dtype)
    return {name: found[name] for name in needed}


def _mismatch(cause: str) -> RecipeError:
    return RecipeError(
        f"warm_start.state: the source's optimizer does not fit: {cause}, or {_WEIGHTS_ONLY}"
    )
