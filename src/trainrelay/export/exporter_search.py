"""Tries each exporter of a format in turn, until one's file passes the gate."""

import logging
import shutil
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch

from trainrelay import tree
from trainrelay.artifact.runtime import Runner, latency_ms
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import TrainrelayError
from trainrelay.export import compat, full_disk, metadata
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.formats import exporters, onnx_file
from trainrelay.export.formats.exporters import EXPORTERS, FILES, Exporter
from trainrelay.export.gate import compare, divergence, frozen_branches
from trainrelay.export.gate.gate import Findings, Gate, NewDynamicAxis
from trainrelay.export.gate.op_watcher import failing_line
from trainrelay.export.signature.interface import Inputs, Watch, as_array, unwatched
from trainrelay.export.signature.signature import Axes, Signature
from trainrelay.process import child
from trainrelay.reproducibility.seeding import reseed

log = logging.getLogger(__name__)


@dataclass
class ExporterResult:
    exporter: str | None
    """None where no exporter was tried, because none could be right."""
    problem: str | None = None
    advice: str | None = None
    diverges_at: str | None = None
    findings: Findings | None = None
    latency_ms: dict[str, float] = field(default_factory=dict)


class ExporterSearch:
    def __init__(self, signature: Signature, format: str, provider: str, tolerance: float) -> None:
        self.signature, self.reference = signature, signature.reference
        self.format, self.provider, self.tolerance = format, provider, tolerance
        self._mismatches: list[tuple[ExporterResult, Exporter, Inputs]] = []

    def run(self, folder: Path) -> list[ExporterResult]:
        """If the last trial has no problem, its file is in `folder`."""
        if random := self._randomness():
            return [random]
        trials = []
        for exporter in EXPORTERS[self.format]:
            trials.append(self._try(exporter, folder))
            if trials[-1].problem is None:
                break
            log.debug("%s exporter: %s", exporter.name, trials[-1].problem)
        else:
            self._locate()
        return trials

    def _try(self, exporter: Exporter, folder: Path) -> ExporterResult:
        trial, path = ExporterResult(exporter.name), folder / FILES[self.format]
        while True:
            shutil.rmtree(folder)
            folder.mkdir()
            example, traced = self.signature.example(), frozen_branches.ValueReads()
            output_axes = self.signature.output_axes()
            try:
                runners = self._write(
                    exporter, example, path, traced if exporter.traces else unwatched
                )
                sites = frozen_branches.frozen_sites(self.reference, example, traced)
                gate = Gate(self.signature, runners, self.tolerance, sites)
                trial.findings = gate.findings
                gate.check()
                if self.format == "onnx":
                    self._check_stated_sizes(path, output_axes)
            except NewDynamicAxis:
                continue
            except CannotShip as refusal:
                trial.problem, trial.advice = refusal.problem, refusal.advice
                if refusal.inputs and not exporter.scripts:
                    self._mismatches.append((trial, exporter, refusal.inputs))
                if trial.findings and not refusal.inputs and (site := traced.first_number):
                    trial.diverges_at = f"{site}, where {site.operation} gives the trace a constant"
                return trial
            trial.latency_ms = self._latencies(runners[0])
            return trial

    def _check_stated_sizes(self, path: Path, exported_with: Axes) -> None:
        """Neither the file nor the signature may state a size for an output that can vary."""
        signature, stated_open = self.signature, onnx_file.open_axes(path)
        varied = signature.output_sizes.varying()
        if signature.output_axes() != exported_with and varied - stated_open:
            raise NewDynamicAxis
        if frozen_branches.selects_by_value(self.reference, signature.example()):
            signature.open_outputs = stated_open

    def _latencies(self, runner: Runner) -> dict[str, float]:
        inputs = self.signature.one_row()
        return {
            "export": latency_ms(lambda: runner(tree.tensors(inputs))),
            "pytorch": latency_ms(lambda: self.reference.outputs(inputs)),
        }

    def _write(
        self,
        exporter: Exporter,
        example: Inputs,
        path: Path,
        watch: Watch,
        taps: divergence.OutputRecorder | None = None,
    ) -> list[Runner]:
        served = self.signature.served
        returns = "tuple" if self.format == "onnx" or taps else served.returns
        tensors = tuple(each.clone() for each in tree.tensors(example))
        try:
            child.heartbeat()
            # The tracer warns of whatever might be wrong. The gate finds out what is.
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                model = compat.script(served.model) if exporter.scripts else None
                extra = (lambda: taps.values.values()) if taps else tuple
                module = served.flat(example, returns, watch, model, extra)
                exporter.write(module, tensors, self.signature, path)
            child.heartbeat()
            metadata.refuse_leak(self.reference.builder, path.parent)
            return exporters.load(self.format, path, self.signature, self.provider)
        except (CannotShip, TrainrelayError):
            raise
        except Exception as error:
            full_disk.raise_if_full(error, path.parent)
            log.debug("%s", error)
            place = f" {line}" if (line := failing_line(error)) else ""
            raise CannotShip(f"cannot export{place}: {last_line(error)}") from error

    def _randomness(self) -> ExporterResult | None:
        inputs = self.reference.inputs_of(self.signature.rows[: self.reference.data.batch_size])
        passes = []
        for number in range(2):
            reseed(0, "gate", number)
            passes.append([as_array(each) for each in tree.tensors(self.reference.outputs(inputs))])
        for name, first, second in zip(self.signature.served.outputs, *passes, strict=False):
            if (found := compare.difference(first, second)).error > self.tolerance:
                return ExporterResult(
                    None,
                    f"the PyTorch model gives two answers for the same inputs in eval mode: {name} "
                    f"differs by {found.error:.2g} of its scale, so no file can match it",
                    "Look for F.dropout without training=self.training, noise, or state that "
                    "forward changes",
                    divergence.first_random(
                        lambda taps: self.reference.outputs(inputs, taps), self.tolerance
                    ),
                )
        return None

    def _locate(self) -> None:
        """Export once more with every intermediate result as an output, and compare those."""
        for trial, exporter, inputs in self._mismatches:
            self.reference.outputs(inputs, expected := divergence.OutputRecorder())
            taps = divergence.OutputRecorder(expected)
            try:
                with scratch_folder("divergence") as scratch:
                    path = scratch / FILES[self.format]
                    runner = self._write(exporter, self.signature.example(), path, taps, taps)[-1]
                    tapped = runner(tree.tensors(inputs))[len(self.signature.served.outputs) :]
            except Exception as error:  # the refusal stands without it
                log.debug("cannot locate the divergence: %s", error)
                continue
            actual = dict(zip(taps.values, tapped, strict=False))
            trial.diverges_at = divergence.first_difference(expected, actual, self.tolerance)
            if trial.diverges_at:
                return
