"""Writes the file of a model that generates, and has the gate check it."""

import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainrelay.artifact.decoder import Decoder
from trainrelay.artifact.runner import OnnxRunner
from trainrelay.artifact.schema import GenerationInfo, OptimizationReport
from trainrelay.export import metadata
from trainrelay.export.errors import CannotShip
from trainrelay.export.exporter_search import ExporterResult, emptied, refusing_failures
from trainrelay.export.formats.base import ExportFormat
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.generation.cached_model import CacheSignature, cached_module, merged_copy
from trainrelay.export.generation.gate import GenerationGate
from trainrelay.export.generation.proof import GenerationProof
from trainrelay.export.optimize.generation.search import optimize_decoder
from trainrelay.export.processor.shipped import CreateProof
from trainrelay.export.reference_model import ReferenceModel
from trainrelay.export.rewrites import catalog
from trainrelay.process import child


class GenerationExport:
    def __init__(self, reference: ReferenceModel, format: ExportFormat) -> None:
        self.reference, self.format = reference, format
        self.signature = CacheSignature(reference)
        # A trace would fix the branches on lengths that transformers leaves open for torch.export.
        self.exporter = next(each for each in format.exporters if each.name == "dynamo")

    def write(self, folder: Path) -> list[ExporterResult]:
        """Plain attention gives the faster graph, but for a few models not the same answers."""
        with refusing_failures(folder):
            model = merged_copy(self.reference.model)
        results: list[ExporterResult] = []
        for attention in dict.fromkeys(["eager", model.config._attn_implementation]):
            results.append(self._try(model, attention, emptied(folder) / self.format.spec.file))
            if results[-1].refusal is None:
                break
        return results

    def proof(self) -> CreateProof:
        return partial(GenerationProof, self.reference, self._decoder, self.format.tolerance)

    def optimize(self, file: Path, findings: GateFindings, seconds: float) -> OptimizationReport:
        provider = self.format.provider
        return optimize_decoder(self.reference, self._decoder, file, findings, provider, seconds)

    def facts(self) -> dict[str, Any]:
        return {"generation": GenerationInfo(context=self.signature.context)}

    def notes(self) -> list[str]:
        return []

    def _try(self, model: Any, attention: str, path: Path) -> ExporterResult:
        findings, signature = None, self.signature
        rewrites = [each for each in catalog.REWRITES if each.first and each.fits(model, ())]
        try:
            child.heartbeat()
            with refusing_failures(path.parent), ExitStack() as stack:
                stack.enter_context(torch.no_grad())
                stack.enter_context(warnings.catch_warnings(action="ignore"))
                for each in rewrites:
                    stack.enter_context(each.applied(model))
                model.set_attn_implementation(attention)
                self.exporter.write(
                    cached_module(model, signature), signature.example(), signature, path
                )
                child.heartbeat()
                metadata.refuse_leak(self.reference.builder, path.parent)
                decoders = [self._load(path, optimise) for optimise in (True, False)]
            gate = GenerationGate(signature, decoders, self.format.tolerance)
            findings = gate.findings
            gate.check()
        except CannotShip as refusal:
            # A copy has no traceback, which would keep this file's sessions in memory.
            why = CannotShip(refusal.problem, refusal.advice)
            return ExporterResult(f"{self.exporter.name} with {attention} attention", why, findings)
        findings.notes |= set(map(catalog.note, rewrites))
        self._decoder = decoders[0]
        return ExporterResult(self.exporter.name, None, findings)

    def _load(self, path: Path, optimise: bool) -> Decoder:
        names, threads = self.signature.interface.inputs, torch.get_num_threads()
        run = OnnxRunner(path, names, self.format.provider, threads, optimise)
        return Decoder(run, self.signature.as_json())
