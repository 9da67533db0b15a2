"""What a format must provide. The defaults suit a file that torch runs on the CPU."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainrelay import tree
from trainrelay.export.gate.compare import FP16_TOLERANCE, FP32_TOLERANCE
from trainrelay.export.reference_model import call
from trainrelay.export.signature.data_stats import Axis
from trainrelay.export.signature.signature import FileSignature
from trainrelay.recipe.export_formats import FORMATS, FormatSpec
from trainrelay.recipe.schema import ExportConfig

Example = tuple[Tensor, ...]
Runner = Callable[[Sequence[Tensor]], list[Tensor]]


class Exporter(NamedTuple):
    """One way to write a format's file, from a module that takes and returns plain tensors."""

    name: str
    write: Callable[[nn.Module, Example, FileSignature, Path], None]
    traces: bool = False
    """Whether it silently keeps the one path that the example takes through the Python code."""
    scripts: bool = False
    """Whether the model is compiled from its source first, which keeps its control flow."""


class ExportFormat(ABC):
    exporters: Sequence[Exporter]
    """They are tried in this order."""
    provider = "cpu"
    """Where the gate runs the file. `choose_provider` may change it."""
    always_returns_tuple = False
    """Otherwise the file returns a tensor, a tuple or a dict, whichever is nearest the model's."""
    supports_fp16 = False

    def __init__(self, spec: FormatSpec, settings: ExportConfig) -> None:
        self.spec, self.settings = spec, settings
        self.fp16 = settings.fp16 and self.supports_fp16
        self.tolerance = settings.tolerance or (FP16_TOLERANCE if self.fp16 else FP32_TOLERANCE)

    @abstractmethod
    def load(self, path: Path, signature: FileSignature) -> list[Runner]:
        """The file as its consumer loads it, followed by any other way in which it must work."""

    def choose_provider(self) -> None:  # noqa: B027
        """Raises `CannotShip` if this machine cannot check the file as the settings ask."""

    def open_output_axes(self, path: Path) -> set[Axis] | None:
        """The output axes for which the file states no size, or None if it states no shapes."""
        return None

    def notes(self) -> list[str]:
        """What a file that has passed may still be wrongly taken to promise."""
        note = "made for the CPU and checked there: export.provider applies to ONNX only"
        return [note] if self.settings.provider == "cuda" else []

    def metadata(self, signature: FileSignature) -> dict[str, Any]:
        """The format's own keys of metadata.json."""
        return {"returns": signature.interface.returns}


def create_format(name: str, settings: ExportConfig) -> ExportFormat:
    format_class: type[ExportFormat] = pkgutil.resolve_name(FORMATS[name].implementation)
    return format_class(FORMATS[name], settings)


def module_runner(module: Callable[..., Any]) -> Runner:
    return lambda inputs: tree.tensors(call(module, (tuple(inputs), {})))
