"""The export of a model whose file takes and gives what its `forward` does."""

from functools import partial
from pathlib import Path
from typing import Any

from trainrelay.artifact.schema import OptimizationReport
from trainrelay.export.exporter_search import ExporterResult, ExporterSearch
from trainrelay.export.formats.base import ExportFormat
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.optimize.search import optimize
from trainrelay.export.processor.shipped import CreateProof, tensor_proof
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.export.signature.signature import Signature


class TensorExport:
    def __init__(self, reference: ReferenceModel, format: ExportFormat) -> None:
        self.signature, self.format = Signature(reference), format
        self._search = ExporterSearch(self.signature, format)

    def write(self, folder: Path) -> list[ExporterResult]:
        return self._search.run(folder)

    def proof(self) -> CreateProof:
        assert self._search.runner
        return partial(tensor_proof, self._search.judge, self._search.runner)

    def optimize(self, file: Path, findings: GateFindings, seconds: float) -> OptimizationReport:
        full = self._search.runner
        assert full
        return optimize(self.signature, file, full, findings, self.format.provider, seconds)

    def facts(self) -> dict[str, Any]:
        return {}

    def notes(self) -> list[str]:
        left_out = ", ".join(self.signature.interface.left_out[:10])
        return [f"outputs that are no tensors are left out: {left_out}"] if left_out else []
