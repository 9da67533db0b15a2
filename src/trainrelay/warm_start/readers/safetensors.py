"""safetensors files."""

from pathlib import Path

import safetensors.torch

from trainrelay.checkpoint.weights import non_persistent_in, with_tied
from trainrelay.recipe.sections.warm_start import WarmStartConfig
from trainrelay.warm_start.readers.base import FileHead, WeightsReader, no_tensors
from trainrelay.warm_start.weights import Weights

_MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.


class SafetensorsReader(WeightsReader):
    endings = (".safetensors",)

    def recognizes(self, head: FileHead) -> bool:
        header_bytes = int.from_bytes(head.first_bytes[:8], "little")
        return head.first_bytes[8:10] in (b'{"', b"{}") and header_bytes <= _MAX_HEADER_BYTES

    def confirms(self, path: Path) -> bool:
        with safetensors.safe_open(path, "numpy") as opened:
            if not opened.keys():
                raise no_tensors(path)
        return True

    def read(self, path: Path, settings: WarmStartConfig) -> Weights:
        tensors = with_tied(path, safetensors.torch.load_file(path))
        return Weights(tensors, buffers=non_persistent_in(path, tensors))
