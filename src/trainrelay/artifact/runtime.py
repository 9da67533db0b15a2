"""The ONNX runner on torch's tensors, for the gate."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from trainrelay.artifact import runner
from trainrelay.artifact.runner import CPU as CPU
from trainrelay.artifact.runner import CUDA as CUDA
from trainrelay.artifact.runner import latency_ms as latency_ms
from trainrelay.export.errors import CannotShip

Runner = Callable[[Sequence[Tensor]], list[Tensor]]


def choose_provider(setting: str) -> str:
    try:
        return runner.choose_provider(setting, torch.cuda.is_available())
    except runner.ProviderUnavailable as error:
        raise CannotShip(error.problem, error.advice) from None


def onnx_runner(path: Path, names: Sequence[str], provider: str, optimise: bool = True) -> Runner:
    try:
        run = runner.OnnxRunner(path, names, provider, torch.get_num_threads(), optimise)
    except runner.ProviderUnavailable as error:
        raise CannotShip(error.problem, error.advice) from None
    return lambda inputs: list(map(torch.from_numpy, run([x.contiguous().numpy() for x in inputs])))
