"""The rules for a save that the user's own loop asks for."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, SupportsFloat

import torch
import xxhash

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format import tagged_json
from trainrelay.checkpoint.format.manifest import Checkpoint, CheckpointInfo
from trainrelay.checkpoint.protocol import policy
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.restore import read_state
from trainrelay.checkpoint.stateful import Stateful, unwrapped
from trainrelay.distributed import dtensor
from trainrelay.errors import Damaged, UsageError

# MLflow holds a step in 64 bits, and a stage adds the steps of those before it.
_STEPS = 10**18


def whole_step(step: Any) -> int:
    if not hasattr(step, "__index__"):
        raise UsageError(f"a step is a whole number, not {step!r:.80}")
    if not 0 <= (number := operator.index(step)) < _STEPS:
        raise UsageError("a step is a whole number from 0 on, of up to 18 digits")
    return number


def numbers(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    values = {}
    for name, value in (metrics or {}).items():
        try:
            values[str(name)] = float(value.detach() if isinstance(value, torch.Tensor) else value)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise UsageError(f"the metric {name} is not one number: {error}") from None
    return values


def ranked(
    attempt: Attempt, objects: Mapping[str, Stateful], new: CheckpointInfo
) -> CheckpointInfo | None:
    """`new`, with the best that it is to name, or None if that very checkpoint is stored.

    No save may be under way.
    """
    earlier = [each for each in attempt.contenders if each.step < new.step]
    if attempt.live and attempt.live[-1].step == new.step:
        if (replacement := _in_place_of(attempt.live[-1], new, attempt, objects)) is None:
            return None
        new = replacement
    best = policy.ranked([*earlier, new])[:1]
    return replace(new, best=best[0].step if best else None)


def _in_place_of(
    old: Checkpoint, new: CheckpointInfo, attempt: Attempt, objects: Mapping[str, Stateful]
) -> CheckpointInfo | None:
    try:
        stored = read_state(attempt.run.files, old, objects)
    except Damaged:
        return new
    now = {name: non_persistent.state_dict_of(unwrapped(each)) for name, each in objects.items()}
    changed = {name for name in now if _differ(now[name], stored.get(name))}
    modules = {name for name, each in objects.items() if isinstance(each, torch.nn.Module)}
    if not (modules or objects.keys()) & changed:
        # The weights are the ones that were measured, so what is known of them still holds.
        metrics = {**old.metrics, **new.metrics}
        buffers = (map(non_persistent.as_weights, (now[name], stored[name])) for name in modules)
        is_news = changed or metrics != old.metrics or any(_differ(*pair) for pair in buffers)
        return replace(new, metrics=metrics) if is_news else None
    is_among_best = old in policy.ranked(attempt.contenders)[: max(1, attempt.keep.best)]
    if is_among_best and policy.ranked([new, old])[:1] == [old]:
        assert old.monitor is not None
        metric = old.monitor["metric"]
        raise UsageError(
            f"step {old.step} is saved already, with other weights, and its {metric} of "
            f"{old.metrics[metric]:.4g} is among the best; save these under a later step"
        )
    return new


def _differ(one: Any, other: Any) -> bool:
    # As a plain dict, a module's state is without the versions of its layers.
    plain = (dict(each) if isinstance(each, dict) else each for each in (one, other))
    first, second = (tagged_json.encode(each, "the state", _digest) for each in plain)
    return bool(first != second)


def _digest(tensor: torch.Tensor, _: str) -> str:
    tensor = dtensor.local(tensor)
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    content = plain.flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype} {tensor.shape} {xxhash.xxh3_128_hexdigest(content.data)}"
