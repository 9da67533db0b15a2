"""Keeps weights that have turned NaN from pushing healthy checkpoints out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainrelay.checkpoint.format.shard_file import is_plain
from trainrelay.checkpoint.save.snapshot import Snapshot
from trainrelay.checkpoint.stateful import unwrapped
from trainrelay.distributed.dtensor import local
from trainrelay.errors import Diverged

_CHUNK = 1 << 20


class FiniteCheck:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self.names = set(modules)
        # A tensor may start out infinite for good reason, as an attention mask does.
        self.exempt = {
            f"{name}/{key}"
            for name, module in modules.items()
            for key, value in unwrapped(module).state_dict().items()
            if isinstance(value, torch.Tensor) and is_plain(value) and not _is_finite(value)
        }

    def check(self, snapshot: Snapshot, step: int) -> None:
        for name, tensor in snapshot.tensors.items():
            watched = snapshot.groups[name] in self.names and name not in self.exempt
            if watched and name not in snapshot.non_persistent and not _is_finite(tensor):
                raise Diverged(
                    f"{name} holds NaN or infinity after step {step}, so it was not saved; "
                    "the earlier checkpoints are kept"
                )


def _is_finite(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    # Through NumPy, because torch would start a second pool of threads beside the trainer's.
    tensor = local(tensor)
    chunks = tensor.detach().flatten().split(_CHUNK) if tensor.numel() > _CHUNK else [tensor]
    arrays = ((each if each.itemsize >= 4 else each.float()).numpy(force=True) for each in chunks)
    return all(np.isfinite(array).all() for array in arrays)
