"""Runs an ONNX file on NumPy arrays, on the provider that was asked for or not at all."""

import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trainrelay.artifact.providers import CPU as CPU
from trainrelay.artifact.providers import CUDA as CUDA
from trainrelay.errors import UsageError


class ProviderUnavailable(UsageError):
    """ONNX Runtime would run the model on the CPU, although CUDA was asked for."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem, advice)
        self.problem, self.advice = problem, advice

    def __str__(self) -> str:
        return f"{self.problem}. {self.advice}"


class OnnxRunner:
    """Takes arrays in the order of `input_names`. With `threads` 0, ONNX Runtime chooses.

    With `spin`, its threads stay awake between operations, which pays if nothing else is running.
    """

    def __init__(
        self,
        path: Path,
        input_names: Sequence[str],
        provider: str = CPU,
        threads: int = 0,
        optimise: bool = True,
        spin: bool = False,
    ) -> None:
        self.input_names = input_names
        self._session = _open_session(str(path), provider, threads, optimise, spin)

    def __call__(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        return list(self._session.run(None, dict(zip(self.input_names, inputs, strict=True))))


def choose_provider(setting: str, has_gpu: bool) -> str:
    """The provider for `export.provider`. CUDA is tried at once, on a model of one operation."""
    if setting == "cpu" or (setting == "auto" and not has_gpu):
        return CPU
    import onnx  # here, because running a model on the CPU does not need it

    text = '<ir_version: 8, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) {y = Relu(x)}'
    _open_session(onnx.parser.parse_model(text).SerializeToString(), CUDA, 1, optimise=True)
    return CUDA


def latency_ms(run: Callable[[], object]) -> float:
    """The median of up to 30 calls, or of as many as fit in a second, after a warm-up."""
    for _ in range(3):
        run()
    times: list[float] = []
    while len(times) < 3 or (len(times) < 30 and sum(times) < 1):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def _open_session(
    model: str | bytes, provider: str, threads: int, optimise: bool, spin: bool = False
) -> Any:
    # Imported late: it starts threads, which the process that children fork from must not have.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # In the gate it takes turns with torch, whose threads would have to fight spinning ones.
    options.add_session_config_entry("session.intra_op.allow_spinning", "1" if spin else "0")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # when a call ends
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider == CPU:
        return onnxruntime.InferenceSession(model, options, [CPU])
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with _captured_output() as printed:
        onnxruntime.preload_dlls()
        # TF32 would hide errors a hundred times larger than fp32's own.
        session = onnxruntime.InferenceSession(model, options, [(CUDA, {"use_tf32": 0}), CPU])
    if CUDA not in session.get_providers():
        built = CUDA in onnxruntime.get_available_providers()
        raise ProviderUnavailable(
            "CUDA was asked for, but ONNX Runtime fell back to the CPU: "
            + (_cause(printed[0]) if built else "the installed onnxruntime has no CUDA build"),
            'Check the NVIDIA driver, and that "onnxruntime-gpu[cuda,cudnn]" is installed and '
            "onnxruntime is not. To validate on the CPU, set export.provider: cpu",
        )
    if CUDA not in {each.ep_name for each in session.get_provider_graph_assignment_info()}:
        raise ProviderUnavailable(
            "CUDA was asked for, but ONNX Runtime has put every operation on the CPU",
            "Its CUDA kernels lag behind new opsets, so try a lower export.opset. To validate on "
            "the CPU, set export.provider: cpu",
        )
    session.disable_fallback()
    return session


@contextmanager
def _captured_output() -> Iterator[list[str]]:
    """ONNX Runtime raises nothing when a provider does not load. It only prints why."""
    found: list[str] = []
    saved = os.dup(2)
    with tempfile.TemporaryFile() as file, redirect_stdout(StringIO()) as stdout:
        os.dup2(file.fileno(), 2)
        try:
            yield found
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            found.append(stdout.getvalue() + file.read().decode(errors="replace"))


def _cause(printed: str) -> str:
    causes = re.findall(r"\S+: cannot open shared object file|CUDA failure \d+: [^;\n]+", printed)
    return "; ".join(dict.fromkeys(each.strip() for each in causes)) or printed.strip()[-500:]
