"""The rules for saving the newest step again. docs/checkpointer.md has them as a table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import xxhash

from trainrelay.checkpoint import non_persistent
from trainrelay.checkpoint.format import shard_file, tagged_json
from trainrelay.checkpoint.format.manifest import CheckpointInfo
from trainrelay.checkpoint.protocol import policy
from trainrelay.checkpoint.protocol.attempt import Attempt
from trainrelay.checkpoint.restore import read_state
from trainrelay.checkpoint.stateful import Stateful, modules_in, unwrapped
from trainrelay.distributed import dtensor
from trainrelay.errors import Damaged, UsageError


def merge_repeated_save(
    attempt: Attempt, objects: Mapping[str, Stateful], new: CheckpointInfo
) -> CheckpointInfo | None:
    """What to save in place of the newest checkpoint, or None if nothing has changed."""
    old = attempt.live[-1]
    try:
        stored = read_state(attempt.run.files, old, objects)
    except Damaged:
        return new
    now = {name: non_persistent.state_dict_of(unwrapped(each)) for name, each in objects.items()}
    changed = {name for name in now if _differ(now[name], stored.get(name))}
    modules = modules_in(objects)
    if changed.isdisjoint(modules or objects):
        # The weights are the ones that were measured, so what is known of them still holds.
        metrics = {**old.metrics, **new.metrics}
        buffers = (map(non_persistent.as_weights, (now[name], stored[name])) for name in modules)
        is_news = changed or metrics != old.metrics or any(_differ(*pair) for pair in buffers)
        return replace(new, metrics=metrics) if is_news else None
    if old in policy.top(attempt.candidates, attempt.keep) and policy.best([new, old]) is old:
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
    digest = xxhash.xxh3_128_hexdigest(shard_file.tensor_bytes(tensor))
    return f"{tensor.dtype} {tensor.shape} {digest}"
