"""For the tests of a GPU, and for those that stand in for them where there is none."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

EACH_DEVICE = [
    pytest.param("cpu", marks=pytest.mark.gpu_twin),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def skip_without_cuda_provider():
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("it needs onnxruntime-gpu, and the CPU build is installed")


@contextmanager
def meta_as_gpu(monkeypatch):
    """Gives a CUDA device, and what is moved there lands on the meta device.

    Only the calls that need a driver are replaced, so a tensor's subclass sees the real ones.
    """
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: _Stream("cpu"))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    with _Redirect(), _PinByCopy():
        yield _GPU


_GPU = torch.device("cuda", 0)


class _Stream(torch.Stream):
    def wait_stream(self, other):
        pass


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.record_stream:
            return None
        args = [torch.device("meta") if each is _GPU else each for each in args]
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


class _PinByCopy(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten._pin_memory, torch.ops.aten.pin_memory):
            # As torch's own does, so an expanded tensor is refused.
            like = args[0]
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(like)
        return func(*args, **(kwargs or {}))
