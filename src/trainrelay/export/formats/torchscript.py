"""A TorchScript archive."""

import io
import zipfile
from pathlib import Path

from torch import nn

from trainrelay import torch_compat
from trainrelay.export.formats.base import Example, Exporter, ExportFormat, Runner, module_runner
from trainrelay.export.signature.signature import FileSignature


def _write(module: nn.Module, example: Example, _: FileSignature, path: Path) -> None:
    # It is saved in memory first, because torch's writer aborts the process when the disk is full.
    draft = io.BytesIO(torch_compat.jit_trace(module, example).save_to_buffer())
    # The debug records hold this machine's paths and the model's source, and nothing needs them.
    with zipfile.ZipFile(draft) as original, zipfile.ZipFile(path, "w") as cleaned:
        for entry in original.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                cleaned.writestr(entry.filename, original.read(entry), entry.compress_type)


class TorchScriptFormat(ExportFormat):
    exporters = (Exporter("script", _write, scripts=True), Exporter("trace", _write, traces=True))

    def load(self, path: Path, signature: FileSignature) -> list[Runner]:
        return [module_runner(torch_compat.jit_load(path))]
