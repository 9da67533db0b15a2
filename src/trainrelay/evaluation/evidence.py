"""What a model answers on the first validation rows. Each checkpoint records it for its export."""

import base64
import copy
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor, nn

from trainrelay import torch_compat, tree
from trainrelay.checkpoint.format.shard_file import is_plain, tensor_bytes
from trainrelay.data.loading import stream_in_worker
from trainrelay.data.validation import ValidationData, micro_batch_size
from trainrelay.evaluation.evaluator import InferenceStrategy
from trainrelay.recipe.schema import Recipe
from trainrelay.reproducibility.copy_on_write import track_writes, undo_writes
from trainrelay.reproducibility.generators import GLOBAL_GENERATORS, snapshot_generators
from trainrelay.reproducibility.seeding import reseed

log = logging.getLogger(__name__)

Evidence = dict[str, Any]
"""The manifest's `evidence`. docs/checkpoints.md has the format."""

# Training waits for these rows at every save, so a large model gets fewer.
_ROWS, _ROWS_IF_LARGE, _LARGE_PARAMETERS = 8, 2, 1_000_000
_MOST_OUTPUTS, _MOST_VALUES, _MOST_NAMES = 16, 256, 8
_GOLDEN = (5**0.5 - 1) / 2
# What torch keeps in every module, but for the hooks that can change an answer.
_HOOKS = {torch_compat.FORWARD_HOOKS, torch_compat.FORWARD_PRE_HOOKS}
_TORCHS_OWN = vars(nn.Module()).keys() - _HOOKS


class EvidenceRecorder:
    """It never stops training or changes its result. A model that fails here has no evidence."""

    def __init__(
        self,
        recipe: Recipe,
        data: ValidationData | None,
        objective: Any,
        model: nn.Module,
        strategy: InferenceStrategy,
    ) -> None:
        self.strategy, self.seed = strategy, recipe.seed
        size = sum(each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each))
        rows = _ROWS if size < _LARGE_PARAMETERS else _ROWS_IF_LARGE
        rows = min(rows, max(_ROWS_IF_LARGE, micro_batch_size(recipe)))
        self.rows = min(rows, recipe.val_batch_size, recipe.export.batch_size or rows)
        self._as_built = _plain_state(model)
        device, workers = strategy.device, recipe.data.workers
        self.inputs, self._digest = load_first_inputs(data, self.rows, objective, device, workers)
        # Ranks must call the model together.
        if any(strategy.comm.all_reduce_max(self.inputs is None)):
            self.inputs = None

    def record(self, model: nn.Module) -> Evidence | None:
        if self.inputs is None:
            return None
        found: Evidence = {}

        def work() -> None:
            try:
                outputs, rounding = run_in_eval_mode(model, self.inputs, self.seed)
                found.update(outputs=summarize_outputs(outputs), rounding=rounding)
            except Exception as error:
                log.debug("no evidence is recorded: %r", error)

        self.strategy.with_full_weights(model, work)
        if not found.get("outputs"):
            return None
        now = _plain_state(model).items()
        changed = [name for name, value in now if self._as_built.get(name, ...) != value]
        found["changed"] = changed[:_MOST_NAMES]
        return {"rows": self.rows, "inputs": self._digest, **found}


def load_first_inputs(
    data: ValidationData | None, rows: int, objective: Any, device: torch.device, workers: int = 0
) -> tuple[Any, str | None]:
    """The model's arguments for the first rows, and their digest.

    Both are None if the rows cannot be read: it is for validation to report why.
    """
    if data is None:
        return None, None
    few = copy.copy(data)
    few.batch_size = rows
    try:
        # In a worker if there are any, or those forked later would share a file that this opens.
        [batch] = stream_in_worker(lambda: itertools.islice(few.batches(), 1), workers)
        with undo_writes(objective) as writes, track_writes(writes):
            reseed(data.samples.seed, "evidence inputs")
            args, kwargs = objective.inputs(tree.to_device(batch, device))
            inputs = tree.map_tensors(torch.clone, (tuple(args), dict(kwargs)))
        return inputs, _digest(inputs)
    except Exception as error:
        log.debug("the first rows give no inputs: %r", error)
        return None, None


def run_in_eval_mode(model: nn.Module, inputs: Any, seed: int) -> tuple[list[Tensor], float]:
    """The outputs in eval mode, and the relative size of one rounding on the way to them."""
    device = device_of(model)
    args, kwargs = tree.move_tensors(lambda each: each.to(device, copy=True), inputs)
    with _as_in_the_gate(seed, device), undo_writes(model) as writes, track_writes(writes):
        model.eval()
        outputs = [each.clone() for each in tree.tensors(model(*args, **kwargs))]
    types = writes.dtypes & {torch.float16, torch.bfloat16} | {torch.float32}
    if device.type != "cpu":
        types.add(torch.float16)  # TF32 has as many digits.
    elif torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        types.add(torch.bfloat16)
    return outputs, max(torch.finfo(each).eps for each in types)


def summarize_outputs(outputs: list[Tensor]) -> list[dict[str, Any]]:
    """Each output's shape and a few of its values, so that a manifest stays small."""
    found = [(each.shape, _sample_values(each).tobytes()) for each in outputs[:_MOST_OUTPUTS]]
    return [{"shape": [*shape], "values": base64.b64encode(raw).decode()} for shape, raw in found]


def summary_values(summary: dict[str, Any]) -> NDArray[np.float32]:
    return np.frombuffer(base64.b64decode(summary["values"]), "<f4")


def device_of(model: nn.Module) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((each.device for each in tensors), torch.device("cpu"))


def _digest(inputs: Any) -> str:
    hasher = xxhash.xxh3_128()
    for path, leaf in tree.leaves(inputs):
        if isinstance(leaf, Tensor):
            hasher.update(f"{path} {leaf.dtype} {list(leaf.shape)}".encode())
            hasher.update(tensor_bytes(leaf.detach().to_dense()))
        elif isinstance(leaf, np.ndarray):
            hasher.update(leaf.tobytes())
        else:
            hasher.update(f"{path} {leaf!r}".encode())
    return hasher.hexdigest()


def _sample_values(output: Tensor) -> NDArray[np.float32]:
    flat = (torch.view_as_real(output) if output.is_complex() else output.to_dense()).flatten()
    if (count := len(flat)) > _MOST_VALUES:
        # Even steps could land on the same class in every row. The extremes of each stretch show
        # what lies between the values that are taken.
        places = (np.arange(_MOST_VALUES // 2) * _GOLDEN % 1 * count).astype(np.int64)
        parts = _MOST_VALUES // 4
        extremes = flat[: count - count % parts].view(parts, -1).aminmax(dim=1)
        flat = torch.cat([flat[torch.from_numpy(places)], *extremes])
    return flat.float().numpy(force=True).astype("<f4")


@contextmanager
def _as_in_the_gate(seed: int, device: torch.device) -> Iterator[None]:
    """Seeded, and without the fused attention that zeroes padded positions, as the gate runs it."""
    rewind = snapshot_generators(GLOBAL_GENERATORS)
    is_fused = torch.backends.mha.get_fastpath_enabled()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            torch.backends.mha.set_fastpath_enabled(False)
            reseed(seed, "evidence")
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(is_fused)
            rewind()


def _plain_state(model: nn.Module) -> dict[str, Any]:
    """A cheap summary of what no checkpoint holds, so that a refusal can name what changed."""
    found: dict[str, Any] = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name in _TORCHS_OWN:
                continue
            if type(value) is Tensor and is_plain(value) and value.untyped_storage().nbytes():
                value = _plain(value.detach().real.float().sum().item())
            elif isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                value = [_plain(each) for each in itertools.islice(items, _MOST_VALUES)]
            else:
                value = _plain(value)
            found[f"{path}.{name}".lstrip(".")] = value
    return found


def _plain(value: Any) -> str:
    return repr(value) if isinstance(value, int | float | str) else type(value).__name__
