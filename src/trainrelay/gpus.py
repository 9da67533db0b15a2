"""Whether torch can use this machine's GPUs, and how exactly they compute.

`torch.cuda.device_count` asks NVML, which also counts cards that the installed CUDA cannot drive.
So does `torch.cuda.is_available` under PYTORCH_NVML_BASED_CUDA_CHECK, which Lightning sets.
"""

import os
import re
from dataclasses import dataclass
from typing import Any

import torch

from trainrelay import torch_compat

# The faults that no retry mends, each with its remedy.
_REMEDIES = {
    r"driver|forward compatibility": "Install an NVIDIA driver for CUDA {cuda} or newer, or a "
    "build of torch for the CUDA version that nvidia-smi shows",
    r"no kernel image": "Install a build of torch that supports this GPU",
}


@dataclass(eq=False)
class UnusableGpu(Exception):
    problem: str
    advice: str


def start(index: int) -> torch.device:
    """Make this GPU the thread's current one, and see that it runs a kernel."""
    device = torch.device("cuda", index)
    try:
        torch.cuda.init()
        torch.cuda.set_device(device)
        torch.ones(1, device=device)
    except RuntimeError as error:
        cause = re.split(r"\n|\.? Please ", str(error))[0].rstrip(".")
        problem = f"torch {torch.__version__} cannot use this machine's GPU: {cause}"
        for pattern, remedy in _REMEDIES.items():
            if re.search(pattern, cause):
                raise UnusableGpu(problem, remedy.format(cuda=torch.version.cuda)) from None
        raise
    return device


def hide_if_unusable() -> None:
    """If CUDA does not start, this process and its children see no GPU from now on."""
    if torch.cuda.device_count() and not torch_compat.cuda_runtime_device_count():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def is_available() -> bool:
    hide_if_unusable()
    return torch.cuda.is_available()


def turn_off_tf32() -> None:
    """Compute float32 in full, whichever of torch's two sets of flags has asked for less.

    A flag at "none" takes its parent's value, and `torch.export` fails unless both sets agree.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    for flags in (backends, cudnn, mkldnn.conv, mkldnn.rnn):
        flags.fp32_precision = "none"
    mkldnn.set_flags(_fp32_precision="none")  # Its own `fp32_precision` sets the parent's.
    cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
