"""ONNX Runtime: sessions that run where they were asked to, or say why they do not."""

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

import onnx
import torch
from torch import Tensor

from trainrelay.export.errors import CannotShip

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Runner = Callable[[Sequence[Tensor]], list[Tensor]]


def choose_provider(setting: str) -> str:
    """The provider for `export.provider`. CUDA is tried at once, before anything is exported."""
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return CPU
    text = '<ir_version: 8, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) {y = Relu(x)}'
    _session(onnx.parser.parse_model(text).SerializeToString(), CUDA, optimise=True)
    return CUDA


def onnx_runner(path: Path, names: Sequence[str], provider: str, optimise: bool = True) -> Runner:
    session = _session(str(path), provider, optimise)

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: each.contiguous().numpy() for name, each in zip(names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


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


def _session(model: str | bytes, provider: str, optimise: bool) -> Any:
    # Imported late: it starts threads, which the process that children fork from must not have.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    # It takes turns with torch, whose threads would have to fight spinning ones.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider == CPU:
        return onnxruntime.InferenceSession(model, options, [CPU])
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with _complaints() as complaints:
        onnxruntime.preload_dlls()
        # TF32 would hide errors a hundred times larger than fp32's own.
        session = onnxruntime.InferenceSession(model, options, [(CUDA, {"use_tf32": 0}), CPU])
    if CUDA not in session.get_providers():
        built = CUDA in onnxruntime.get_available_providers()
        raise CannotShip(
            "CUDA was asked for, but ONNX Runtime fell back to the CPU: "
            + (_cause(complaints[0]) if built else "the installed onnxruntime has no CUDA build"),
            'Check the NVIDIA driver, and that "onnxruntime-gpu[cuda,cudnn]" is installed and '
            "onnxruntime is not. To validate on the CPU, set export.provider: cpu",
        )
    if CUDA not in {each.ep_name for each in session.get_provider_graph_assignment_info()}:
        raise CannotShip(
            "CUDA was asked for, but ONNX Runtime has put every operation on the CPU",
            "Its CUDA kernels lag behind new opsets, so try a lower export.opset. To validate on "
            "the CPU, set export.provider: cpu",
        )
    session.disable_fallback()
    return session


@contextmanager
def _complaints() -> Iterator[list[str]]:
    """ONNX Runtime raises nothing when a provider does not load. It only prints why."""
    found: list[str] = []
    saved = os.dup(2)
    with tempfile.TemporaryFile() as file, redirect_stdout(StringIO()) as printed:
        os.dup2(file.fileno(), 2)
        try:
            yield found
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            found.append(printed.getvalue() + file.read().decode(errors="replace"))


def _cause(complaints: str) -> str:
    causes = re.findall(
        r"\S+: cannot open shared object file|CUDA failure \d+: [^;\n]+", complaints
    )
    return "; ".join(dict.fromkeys(each.strip() for each in causes)) or complaints.strip()[-500:]
