"""The fork server imports this, so that no export's process repeats an exporter's first use."""

import torch._export.non_strict_utils
import torch.export._trace  # noqa: F401
from torch.onnx._internal.exporter import _compat, _registration  # noqa: F401

from trainrelay.export.formats import onnx  # noqa: F401

_registration.ONNXRegistry.from_torchlib()
