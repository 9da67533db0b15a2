"""The list of export formats, with what is known of each without importing torch.

To add a format, write its class in `export/formats/` and add a line to `FORMATS`.
"""

from typing import NamedTuple


class FormatSpec(NamedTuple):
    name: str
    """As `export.formats` spells it."""
    implementation: str
    """Its `ExportFormat`, as `module:Class`. Only the export's own process imports it."""
    files: tuple[str, ...]
    """The model's file, followed by any that may lie beside it."""
    load_example: str
    """The line of Python that a run's summary shows for loading the file."""

    @property
    def file(self) -> str:
        return self.files[0]

    @property
    def metadata_file(self) -> str:
        """The name of its metadata.json in a folder where another format has taken that name."""
        return f"metadata.{self.name}.json"


FORMATS = {
    spec.name: spec
    for spec in (
        FormatSpec(
            "onnx",
            "trainrelay.export.formats.onnx:OnnxFormat",
            ("model.onnx", "model.onnx.data"),
            "onnxruntime.InferenceSession({!r})",
        ),
        FormatSpec(
            "torchscript",
            "trainrelay.export.formats.torchscript:TorchScriptFormat",
            ("model.pt",),
            "torch.jit.load({!r})",
        ),
        FormatSpec(
            "pt2",
            "trainrelay.export.formats.pt2:Pt2Format",
            ("model.pt2",),
            "torch.export.load({!r}).module()",
        ),
    )
}

ONNX = FORMATS["onnx"]
"""The format that a registered version is scored and served in."""
