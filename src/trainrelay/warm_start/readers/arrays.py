"""NumPy arrays as tensors."""

from typing import Any

import numpy as np
import torch


def to_tensor(value: Any) -> torch.Tensor:
    array = np.asarray(value)
    # torch takes neither NumPy's add-on bfloat16, nor a foreign byte order, nor read-only memory.
    dtype = np.float32 if array.dtype.name == "bfloat16" else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype, order="C"))
