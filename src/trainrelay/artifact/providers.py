"""What happens when a version that was validated on CUDA cannot run there.

A version holds a copy of this file beside pyfunc_model.py, so it imports no trainrelay.
"""

import logging
import os
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
ALLOW_FP16 = "TRAINRELAY_FP16_ON_CPU"


class NeedsCuda(RuntimeError):
    """The CPU computes much of an fp16 model in fp32, so nothing vouches for its answers there."""


def fall_back_to_cpu(metadata: Mapping[str, Any], cause: str) -> None:
    """Warns, or for an fp16 version raises `NeedsCuda`."""
    method = (metadata.get("optimized") or {}).get("method", "")
    is_fp16 = metadata.get("fp16") or method.startswith("fp16")
    if is_fp16 and os.environ.get(ALLOW_FP16) != "1":
        raise NeedsCuda(
            f"it was validated in fp16 on CUDA, and the CPU would give other answers. {cause}. "
            'Serve it on a GPU with "onnxruntime-gpu[cuda,cudnn]", or set '
            f"{ALLOW_FP16}=1 to accept the CPU's answers"
        )
    log.warning("the version was validated on CUDA, but runs on the CPU. %s", cause)
