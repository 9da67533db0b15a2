"""Tries each exporter of a format in turn, until one's file passes the gate."""

import logging
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from trainrelay import torch_compat, tree
from trainrelay.artifact.runner import latency_ms
from trainrelay.disk.full_disk import raise_if_full
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import TrainrelayError
from trainrelay.export import metadata
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.formats.base import Exporter, ExportFormat, Runner
from trainrelay.export.gate import divergence, frozen_branches
from trainrelay.export.gate.gate import Gate, GateFindings, NewDynamicAxis
from trainrelay.export.gate.judge import Judge
from trainrelay.export.gate.op_watcher import failing_line
from trainrelay.export.reference_model import Inputs, Watcher
from trainrelay.export.rewrites import catalog
from trainrelay.export.rewrites.base import Rewrite
from trainrelay.export.signature.signature import DynamicAxes, Signature
from trainrelay.process import child

log = logging.getLogger(__name__)

_FP16_ADVICE = "Try without export.fp16, which stops at 65504"


class ExporterResult(NamedTuple):
    exporter: str | None
    """None where no exporter was tried, because none could be right."""
    refusal: CannotShip | None
    findings: GateFindings | None = None


class ExporterSearch:
    def __init__(self, signature: Signature, format: ExportFormat) -> None:
        self.signature, self.reference, self.format = signature, signature.reference, format
        self.judge = Judge(signature, format.tolerance)
        self.runner: Runner | None = None
        """It runs the file that has passed."""

    def run(self, folder: Path) -> list[ExporterResult]:
        """If the last result has no refusal, its file is in `folder`."""
        divergence.refuse_randomness(self.signature, self.format.tolerance)
        attempts = [
            (exporter, rewrites)
            for rewrites in catalog.sets_to_try(self.signature, self.format.spec.name)
            for exporter in self.format.exporters
            # A compiler reads the model's source, and so would not see a rewrite.
            if not (rewrites and exporter.scripts)
        ]
        results = []
        for exporter, rewrites in attempts:
            results.append(result := self._try(exporter, rewrites, folder))
            if result.refusal is None:
                return results
            log.debug("%s exporter: %s", result.exporter, result.refusal.problem)
        for (exporter, rewrites), (_, refusal, _) in zip(attempts, results, strict=True):
            if refusal and refusal.inputs and not exporter.scripts:
                refusal.diverges_at = self._locate_divergence(exporter, rewrites, refusal.inputs)
                if refusal.diverges_at:
                    break
        return results

    def _try(self, exporter: Exporter, rewrites: Sequence[Rewrite], folder: Path) -> ExporterResult:
        findings, path = None, folder / self.format.spec.file
        while True:
            emptied(folder)
            example, traced = self.signature.example(), frozen_branches.ValueReads()
            output_axes = self.signature.output_axes()
            try:
                watcher: Watcher = traced if exporter.traces else nullcontext
                runners = self._write_and_load(exporter, rewrites, example, path, watcher)
                sites = frozen_branches.frozen_sites(self.reference, example, traced)
                gate = Gate(self.judge, runners, sites)
                findings = gate.findings
                gate.check()
                self._check_stated_sizes(path, output_axes)
            except NewDynamicAxis:
                continue
            except CannotShip as refusal:
                if findings and self.format.fp16:
                    refusal.advice = f"{_FP16_ADVICE}. {refusal.advice}"
                if findings and not refusal.inputs and (at := traced.first_number):
                    refusal.diverges_at = f"{at}, where {at.operation} gives the trace a constant"
                names = ", ".join(each.name for each in rewrites)
                label = f"{exporter.name} with {names} rewritten" if rewrites else exporter.name
                # A copy has no traceback, which would keep this exporter's sessions in memory.
                return ExporterResult(label, replace(refusal), findings)
            findings.latency_ms = self._measure_latency(runners[0])
            findings.notes |= set(map(catalog.note, rewrites))
            self.runner = runners[0]
            return ExporterResult(exporter.name, None, findings)

    def _check_stated_sizes(self, path: Path, exported_with: DynamicAxes) -> None:
        """Neither the file nor the signature may state a size for an output that can vary."""
        signature, stated_open = self.signature, self.format.open_output_axes(path)
        if stated_open is None:
            return
        varied = signature.output_sizes.varying()
        if signature.output_axes() != exported_with and varied - stated_open:
            raise NewDynamicAxis
        if frozen_branches.selects_by_value(self.reference, signature.example()):
            signature.open_outputs = stated_open

    def _measure_latency(self, runner: Runner) -> dict[str, float]:
        """On the first row, or on the longest if the model cannot take the first alone."""
        try:
            inputs = self.reference.inputs_of(self.signature.first_rows[:1])
            self.reference.outputs(inputs)
        except Exception:
            inputs = self.signature.longest_row(1)
        return {
            "export": latency_ms(lambda: runner(tree.tensors(inputs))),
            "pytorch": latency_ms(lambda: self.reference.outputs(inputs)),
        }

    def _write_and_load(
        self,
        exporter: Exporter,
        rewrites: Sequence[Rewrite],
        example: Inputs,
        path: Path,
        watcher: Watcher,
    ) -> list[Runner]:
        """What an `OutputRecorder` records as the `watcher` becomes further outputs of the file."""
        interface = self.signature.interface
        recorded = watcher.values if isinstance(watcher, divergence.OutputRecorder) else None
        as_tuple = self.format.always_returns_tuple or recorded is not None
        tensors = tuple(each.clone() for each in tree.tensors(example))
        with refusing_failures(path.parent):
            child.heartbeat()
            # The tracer warns of whatever might be wrong. The gate finds out what is.
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                model = self.reference.model
                model = torch_compat.jit_script(model) if exporter.scripts else model
                watcher = catalog.rewriting(model, rewrites, watcher)
                module = interface.wrap(model, example, as_tuple, watcher, recorded)
                exporter.write(module, tensors, self.signature, path)
            child.heartbeat()
            metadata.refuse_leak(self.reference.builder, path.parent)
            return self.format.load(path, self.signature)

    def _locate_divergence(
        self, exporter: Exporter, rewrites: Sequence[Rewrite], inputs: Inputs
    ) -> str | None:
        """Export once more with every intermediate result as an output, and compare those."""
        self.reference.outputs(inputs, expected := divergence.OutputRecorder())
        traced = divergence.OutputRecorder(only=expected)
        try:
            with scratch_folder("divergence") as scratch:
                path = scratch / self.format.spec.file
                example = self.signature.example()
                runner = self._write_and_load(exporter, rewrites, example, path, traced)[-1]
                intermediate = runner(tree.tensors(inputs))[len(self.signature.interface.outputs) :]
        except Exception as error:  # the refusal stands without it
            log.debug("cannot locate the divergence: %s", error)
            return None
        actual = dict(zip(traced.values, intermediate, strict=False))
        return divergence.first_difference(expected.values, actual, self.format.tolerance)


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder)
    folder.mkdir()
    return folder


@contextmanager
def refusing_failures(folder: Path) -> Iterator[None]:
    """An exporter's error becomes a refusal, unless the disk of `folder` is full."""
    try:
        yield
    except (CannotShip, TrainrelayError):
        raise
    except Exception as error:
        raise_if_full(error, folder)
        log.debug("%s", error)
        place = f" {line}" if (line := failing_line(error)) else ""
        raise CannotShip(f"cannot export{place}: {last_line(error)}") from error
