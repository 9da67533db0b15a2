"""Every private name of torch that trainrelay uses. Check them here before you upgrade torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import _script, _serialization, _trace
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from trainrelay import tree

EXTENSION_FILE = torch._C.__file__
# The keys in `vars(module)` under which a module keeps these.
PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"

view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter(BUFFERS)
non_persistent_names: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
pruned_tensor_name: Callable[[Any], str] = attrgetter("_tensor_name")
remove_ddp_hooks: Callable[[nn.Module], None] = methodcaller("_remove_autograd_hooks")
shut_down_workers: Callable[[Any], None] = methodcaller("_shutdown_workers")
foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
rebuild_tensor: Any = torch._utils._rebuild_tensor
# TorchScript's private names are the only ones that every supported torch still has.
jit_script: Any = _script.script


def jit_trace(module: nn.Module, example: tuple[Tensor, ...]) -> Any:
    # The gate is a better check than the tracer's own. Without `strict`, a dict may be returned.
    return _trace.trace(module, example, check_trace=False, strict=False)


def jit_load(path: Path) -> Any:
    with path.open("rb") as file:
        return _serialization.load(file, map_location="cpu")


@contextmanager
def recurrent_layers_of_any_length() -> Iterator[None]:
    """Without this, `torch.export` fixes the length of an LSTM's or a GRU's input."""
    from torch.export import _patches

    # An earlier export in this process may have cached the kernels that fix it.
    for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        operator._dispatch_cache.clear()
    with (
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        yield


def cuda_runtime_device_count() -> int:
    """The GPUs that CUDA itself finds. Unlike `torch.cuda.init`, it leaves torch as it was."""
    return int(torch._C._cuda_getDeviceCount())


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def operator_schema(operator: Any) -> Any:
    return getattr(operator, "_schema", None)


def written_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Those of an operator's arguments that it changes."""
    if (schema := operator_schema(func)) is None:
        return []
    is_batch_norm = "batch_norm" in schema.name
    if not (schema.is_mutable or is_batch_norm):
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if is_batch_norm and given.get("training"):  # Its schema does not say that it writes these.
        names += ["running_mean", "running_var"]
    found = tree.tensors([given.get(name) for name in names])
    return [each for each in found if each.layout == torch.strided]


def state_metadata(state_dict: Any) -> Any:
    """Where a module's `state_dict` has its layers' versions. None for any other value."""
    return getattr(state_dict, "_metadata", None)


def set_state_metadata(state_dict: Any, metadata: Any) -> None:
    state_dict._metadata = metadata


def customizes_loading(module: nn.Module) -> bool:
    """Whether `load_state_dict` runs code for this module that is not torch's own."""
    package = module._load_from_state_dict.__module__.partition(".")[0]
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(has_hooks) or package not in ("torch", "torchvision")


def compiled_original(value: Any) -> nn.Module | None:
    """The module that `torch.compile` was given, if `value` is what it returned."""
    return value._modules.get("_orig_mod") if isinstance(value, nn.Module) else None


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def spectral_norm_vectors(parametrization: Any) -> tuple[Tensor, Tensor] | None:
    """None unless it is a spectral norm of a matrix."""
    has_vectors = isinstance(parametrization, _SpectralNorm) and hasattr(parametrization, "_u")
    return (parametrization._u, parametrization._v) if has_vectors else None


def spectral_norm_matrix(parametrization: Any, weight: Tensor) -> Any:
    return parametrization._reshape_weight_to_matrix(weight)


def set_recompile_limit(limit: int) -> None:
    torch._dynamo.config.recompile_limit = limit


def broadcast_coalesced(tensors: list[Tensor], bucket_bytes: int) -> None:
    """From rank 0 of the default process group."""
    world: Any = torch.distributed.group.WORLD
    torch._C._distributed_c10d._broadcast_coalesced(world, tensors, bucket_bytes, 0)


def warm_up_optimizers() -> None:
    """Do the import that the first optimizer of a process would, which takes seconds."""
    import torch._dynamo  # noqa: F401


def warm_up_exporters() -> None:
    """Do the imports and build the tables that the first export of a process would."""
    import torch._export.non_strict_utils
    import torch.export._trace  # noqa: F401
    from torch.onnx._internal.exporter import _compat, _registration  # noqa: F401

    _registration.ONNXRegistry.from_torchlib()


def hide_worker_info() -> None:
    """From now on, `get_worker_info` gives None in this process, as outside a loader's worker."""
    torch.utils.data._utils.worker._worker_info = None
