"""Makes the candidates, measures them, and puts the best in the full-precision file's place."""

import logging
import math
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import torch
from torch import Tensor

from trainrelay.artifact.runner import OnnxRunner
from trainrelay.artifact.schema import CandidateReport, OptimizationReport, TrialReport
from trainrelay.checkpoint.format.manifest import finite
from trainrelay.disk.full_disk import raise_if_full
from trainrelay.disk.scratch import scratch_folder
from trainrelay.errors import Interrupted, Outage
from trainrelay.export.errors import CannotShip, last_line
from trainrelay.export.formats.base import Runner
from trainrelay.export.formats.onnx import run_on_tensors
from trainrelay.export.gate.gate import GateFindings
from trainrelay.export.local_paths import without_paths
from trainrelay.export.optimize import sensitivity, timing
from trainrelay.export.optimize.base import Calibration, Measurement, OutOfTime, Validator
from trainrelay.export.optimize.calibration import CalibrationRows
from trainrelay.export.optimize.graph import Layer, SourceGraph
from trainrelay.export.optimize.methods import METHODS, Method, without_library_logs
from trainrelay.export.optimize.validation import CandidateValidator
from trainrelay.export.signature.signature import Signature
from trainrelay.process import child
from trainrelay.recipe.sections.optimize import OptimizeConfig

log = logging.getLogger(__name__)

FULL_PRECISION = "full_precision"
# A candidate is clearly better only if it is this many times as fast, or as small.
_CLEARLY = 1.1
_MOST_CALIBRATION_ROWS = 128
# Scoring ends after this many times the plain export's seconds. The winner's last checks take no
# longer than that export did, which leaves room below 8 times.
_TIME_FACTOR, _FEWEST_SECONDS = 6, 30.0


@dataclass(eq=False)
class Candidate:
    method: Method
    kept: Sequence[Layer] = ()
    """The layers that stay in full precision."""
    folder: Path | None = None
    runner: Runner | None = None
    bytes: int | None = None
    seconds: list[float] = field(default_factory=list)
    measured: Measurement | None = None
    drop_alone: float | None = None
    problem: str | None = None
    """Why it cannot ship, however fast or small it is."""
    loses_too_much: bool = False


def optimize(
    signature: Signature,
    file: Path,
    full: Runner,
    findings: GateFindings,
    provider: str,
    plain_seconds: float,
) -> OptimizationReport:
    """`file` has passed the gate with `findings`, and `full` runs it. A winner replaces it."""
    validator = CandidateValidator(signature, full, findings)
    rows = CalibrationRows(signature, min(_MOST_CALIBRATION_ROWS, findings.rows))
    settings = signature.reference.settings.optimize
    assert settings
    return find_best(file, validator, rows, settings, provider, plain_seconds, METHODS)


def find_best(
    file: Path,
    validator: Validator,
    calibration: Calibration,
    settings: OptimizeConfig,
    provider: str,
    plain_seconds: float,
    methods: Sequence[type[Method]] = METHODS,
) -> OptimizationReport:
    """`plain_seconds` is how long it took to export `file` and put it through the gate."""
    seconds = settings.max_seconds or max(_TIME_FACTOR * plain_seconds, _FEWEST_SECONDS)
    with scratch_folder("optimize") as scratch:
        source = SourceGraph(file, scratch)
        search = CandidateSearch(source, validator, settings, provider, seconds)
        return search.run([method(source, calibration, provider) for method in methods])


class CandidateSearch:
    def __init__(
        self,
        source: SourceGraph,
        validator: Validator,
        settings: OptimizeConfig,
        provider: str,
        max_seconds: float,
    ) -> None:
        self.started, self.max_seconds = time.perf_counter(), max_seconds
        self.source, self.validator, self.provider = source, validator, provider
        self.settings, self.metric = settings, validator.metric
        self.full_bytes = _bytes_in(source.file.parent)
        self.full_seconds: list[float] = []
        self.trials: list[TrialReport] = []
        self.candidates: list[Candidate] = []

    def run(self, methods: Sequence[Method]) -> OptimizationReport:
        """Those that could win are scored first, in case the time runs out."""
        self.candidates = [self._make(method) for method in methods]
        self._time()
        ranked = sorted(self.candidates, key=self._gain, reverse=True)
        for candidate in filter(self._is_clearly_better, ranked):
            self._score(candidate, alone_too=not self._contenders())
        self._mend_those_that_lose_too_much()
        for candidate in ranked:
            self._score(candidate, alone_too=False)
        winner = next(filter(self._passes_last_checks, self._contenders()), None)
        report = self._report(winner)
        if winner and winner.folder:
            shutil.rmtree(folder := self.source.file.parent)
            shutil.copytree(winner.folder, folder)
        return report

    def _make(self, method: Method, kept: Sequence[Layer] = ()) -> Candidate:
        """Write it, and load it from disk."""
        candidate, source = Candidate(method, kept), self.source
        with self._noting_failure(candidate):
            if not math.isfinite(self.validator.full_metrics.get(self.metric, math.nan)):
                raise CannotShip(f"not tried: the exported model gives no {self.metric} to keep")
            if reason := method.why_not_tried():
                raise CannotShip(f"not tried: {reason}")
            self._require_time()
            log.debug("trying %s, but for %d layers", method.name, len(kept))
            names = {each.node.name for each in kept}
            with without_library_logs():
                model = method.convert([x for x in method.layers if x.node.name not in names])
            source.restore_signature(model)
            candidate.folder = Path(mkdtemp(dir=source.scratch)) / "files"
            candidate.folder.mkdir()
            source.save(model, path := candidate.folder / source.file.name)
            child.heartbeat()
            candidate.bytes, inputs = _bytes_in(candidate.folder), self.validator.input_names
            session = OnnxRunner(path, inputs, self.provider, torch.get_num_threads())
            candidate.runner = partial(run_on_tensors, session)
        return candidate

    def _score(self, candidate: Candidate, alone_too: bool) -> None:
        """Each measurement is taken once, and only of a candidate that has no problem yet."""
        if candidate.problem or not (runner := candidate.runner):
            return

        def run_in_time(inputs: Sequence[Tensor]) -> list[Tensor]:
            self._require_time()
            return runner(inputs)

        needs_alone = candidate.method.batch_dependent and self.validator.batched
        with self._noting_failure(candidate):
            if candidate.measured is None:
                candidate.measured = self.validator.measure(run_in_time)
                log.debug("%s drops by %g", candidate.method.name, candidate.measured.drop)
                self._require_small_loss(candidate, candidate.measured, "")
            if alone_too and needs_alone and candidate.drop_alone is None:
                # Its rows are bounded, and to stop here would waste the pass above.
                candidate.drop_alone = (alone := self.validator.measure(runner, alone=True)).drop
                self._require_small_loss(candidate, alone, " on one row at a time")

    def _require_small_loss(self, candidate: Candidate, measured: Measurement, where: str) -> None:
        drop, max_drop = measured.drop, self.settings.max_drop
        changed, max_changed = measured.changed_answers, self.settings.max_changed
        if not drop <= max_drop:  # which is also the case for NaN
            problem = f"{self.metric} drops by {drop:.3g}{where}, and max_drop is {max_drop:g}"
        elif max_changed is not None and changed > max_changed:
            problem = (
                f"{changed:.3g} of the answers change{where}, and max_changed is {max_changed:g}"
            )
        elif measured.problem:
            problem = measured.problem + where
        else:
            return
        candidate.loses_too_much = True
        raise CannotShip(problem)

    def _has_time(self) -> bool:
        return time.perf_counter() - self.started < self.max_seconds

    def _require_time(self) -> None:
        if not self._has_time():
            limit = f"{self.max_seconds:.0f} s; export.optimize.max_seconds can give it more"
            raise OutOfTime(f"not scored: the search has used its {limit}")

    def _time(self) -> None:
        loaded = []
        for candidate in self.candidates:
            runner, candidate.runner = candidate.runner, None
            with self._noting_failure(candidate):
                if runner:
                    (call := self.validator.timed_call(runner))()
                    candidate.runner = runner
                    loaded.append((candidate, call))
        calls = [self.validator.timed_call(self.validator.full), *(call for _, call in loaded)]
        self.full_seconds, *others = timing.time_in_turns(calls, self.provider)
        for (candidate, _), seconds in zip(loaded, others, strict=True):
            candidate.seconds = seconds

    def _mend_those_that_lose_too_much(self) -> None:
        """Those that would otherwise win share the trials, and each passes on what it leaves."""
        bar = max(map(self._gain, self._contenders()), default=_CLEARLY)
        hopeful = [c for c in self.candidates if c.loses_too_much and self._gain(c) > bar]
        hopeful.sort(key=self._gain, reverse=True)
        for place, candidate in enumerate(hopeful):
            share = math.ceil((self.settings.trials - len(self.trials)) / (len(hopeful) - place))
            best = max(map(self._gain, self._contenders()), default=0)
            if share and self._has_time() and self._gain(candidate) > best:
                with self._noting_failure(candidate):
                    self._mend(candidate, share)

    def _mend(self, candidate: Candidate, trials: int) -> None:
        ranked = sensitivity.rank_layers(candidate.method)
        passed: list[Candidate] = []

        def is_enough(count: int) -> bool:
            if not self._has_time():
                return False
            self._score(trial := self._make(candidate.method, ranked[:count]), alone_too=True)
            drop = _finite(trial.measured.drop) if trial.measured else None
            name, fits = trial.method.name, trial.problem is None
            self.trials.append(
                TrialReport(method=name, layers=count, metric_drop=drop, passed=fits)
            )
            obsolete = [*passed] if fits else [trial]
            passed[:] = [trial] if fits else passed
            for each in obsolete:
                if each.folder:
                    shutil.rmtree(each.folder)
            return fits

        if sensitivity.fewest_layers(len(ranked), trials, is_enough):
            self.candidates.insert(self.candidates.index(candidate) + 1, passed[0])
            self._time()

    def _contenders(self) -> list[Candidate]:
        """Those that keep the metric and clearly beat the full-precision file, the best first."""
        found = [c for c in self.candidates if c.measured and not c.problem]
        return sorted(filter(self._is_clearly_better, found), key=self._gain, reverse=True)

    def _speedups(self, candidate: Candidate) -> list[float]:
        return [full / own for full, own in zip(self.full_seconds, candidate.seconds, strict=True)]

    def _gain(self, candidate: Candidate) -> float:
        """How many times as fast, or as small, as the full-precision file it is."""
        if not (candidate.runner and candidate.bytes):
            return 0
        if self.settings.goal == "size":
            return self.full_bytes / candidate.bytes
        return statistics.median(self._speedups(candidate))

    def _is_clearly_better(self, candidate: Candidate) -> bool:
        if self._gain(candidate) < _CLEARLY:
            return False
        # It must also be the faster in three rounds of four, or the gain may be noise.
        return (
            self.settings.goal == "size" or statistics.quantiles(self._speedups(candidate))[0] > 1
        )

    def _passes_last_checks(self, candidate: Candidate) -> bool:
        assert candidate.runner and candidate.measured
        self._score(candidate, alone_too=True)
        with self._noting_failure(candidate):
            if not candidate.problem:
                self.validator.check_sizes(candidate.runner, candidate.measured)
        return candidate.problem is None

    @contextmanager
    def _noting_failure(self, candidate: Candidate) -> Iterator[None]:
        """No fault of a candidate stops the export, since the full-precision file can ship."""
        child.heartbeat()
        try:
            yield
        except (Outage, Interrupted):
            raise
        except CannotShip as refusal:
            candidate.problem = candidate.problem or refusal.problem
        except Exception as error:
            raise_if_full(error, Path(mkdtemp(dir=self.source.scratch)))
            log.debug("%s failed", candidate.method.name, exc_info=True)
            failure = f"it failed: {last_line(error)}"
            candidate.problem = "; ".join(filter(None, [candidate.problem, failure]))

    def _report(self, winner: Candidate | None) -> OptimizationReport:
        settings = self.settings
        better = "faster" if settings.goal == "latency" else "smaller"
        none_wins = f"no candidate is clearly {better} and keeps {self.metric}"
        full = CandidateReport(
            method=FULL_PRECISION,
            full_precision_layers=[],
            bytes=self.full_bytes,
            latency_ms=1000 * statistics.median(self.full_seconds),
            speedup=1.0,
            metrics=finite(self.validator.full_metrics),
            metric_drop=0.0,
            metric_drop_alone=None,
            changed_answers=0.0,
            batch_dependent=False,
            ships=winner is None,
            reason=f"{winner.method.name} is {better}" if winner else none_wins,
        )
        return OptimizationReport(
            goal=settings.goal,
            max_drop=settings.max_drop,
            metric=self.metric,
            hardware=timing.describe_hardware(self.provider),
            threads=torch.get_num_threads(),
            candidates=[full, *(self._describe(each, winner, better) for each in self.candidates)],
            drop_interval=winner.measured.find_interval() if winner and winner.measured else None,
            trials=self.trials,
            max_trials=settings.trials,
            seconds=time.perf_counter() - self.started,
        )

    def _describe(self, each: Candidate, winner: Candidate | None, better: str) -> CandidateReport:
        if each is winner:
            reason = f"no other that keeps {self.metric} is {better}"
        elif each.problem:
            reason = without_paths(each.problem)
        elif winner and self._is_clearly_better(each):
            reason = f"{winner.method.name} is {better}"
        else:
            reason = f"it is not clearly {better} than full precision"
        measured = each.measured
        return CandidateReport(
            method=each.method.name,
            full_precision_layers=[layer.label for layer in each.kept],
            bytes=each.bytes,
            latency_ms=1000 * statistics.median(each.seconds) if each.runner else None,
            speedup=statistics.median(self._speedups(each)) if each.runner else None,
            metrics=finite(measured.metrics) if measured else {},
            metric_drop=_finite(measured.drop) if measured else None,
            metric_drop_alone=_finite(each.drop_alone),
            changed_answers=measured.changed_answers if measured else None,
            batch_dependent=each.method.batch_dependent,
            ships=each is winner,
            reason=reason,
        )


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
