"""Takes back what a piece of the user's code has changed, and copies only what it writes to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainrelay import torch_compat
from trainrelay.distributed.dtensor import is_distributed, local
from trainrelay.reproducibility.preserve import Undo, preserved


class CopyOnWrite(torch_compat.TorchDispatchMode):
    """While it is entered, the memory of each watched tensor is copied before its first write."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtypes: set[torch.dtype] = set()
        """Those that the operations have given."""
        self._watched: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}

    def watch(self, tensor: Tensor) -> Undo:
        if nn.parameter.is_lazy(tensor):
            return lambda: None
        # `data` is another tensor on the same memory, so it outlasts a `tensor.data = ...`.
        memory = local(tensor).data
        storage: Any = memory.untyped_storage()
        self._watched[id(storage)] = storage

        def undo() -> None:
            if not is_distributed(tensor) and not _is_view_of(tensor, memory):
                tensor.data = memory
            if (copy := self._copies.pop(id(storage), None)) is not None:
                if storage.nbytes() != copy.nbytes():
                    storage.resize_(copy.nbytes())
                storage.copy_(copy)

        return undo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in torch_compat.written_tensors(func, args, kwargs or {}):
            storage = self._watched.pop(id(local(tensor).untyped_storage()), None)
            if storage is not None:
                self._copies[id(storage)] = storage.clone()
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result


@contextmanager
def undo_writes(*roots: Any) -> Iterator[CopyOnWrite]:
    """Restores `roots` at the end. Their tensors may be written to only within `track_writes`."""
    writes = CopyOnWrite()
    with preserved(*roots, keep=writes.watch):
        yield writes


@contextmanager
def track_writes(writes: CopyOnWrite) -> Iterator[None]:
    # A compiled kernel writes unseen, and another batch size would be compiled anew.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), writes:
        yield


def detach_cached_weights(model: nn.Module) -> None:
    """Let `deepcopy` take a model that keeps a computed weight, as the classic weight_norm does."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor) and not value.is_leaf:
                # In place, because a recurrent layer holds its weights in a list too.
                is_view = torch_compat.view_base(value) is not None
                vars(module)[name] = value.detach() if is_view else value.detach_()


def _is_view_of(tensor: Tensor, memory: Tensor) -> bool:
    same_view = tensor.shape == memory.shape and tensor.stride() == memory.stride()
    return same_view and tensor.untyped_storage() is memory.untyped_storage()
