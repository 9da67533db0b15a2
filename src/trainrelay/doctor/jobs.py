"""What torch and ONNX Runtime can really use. It runs in a child process, since it may crash."""

import shutil

import onnx
import torch

from trainrelay import gpus
from trainrelay.artifact import runner
from trainrelay.doctor.finding import Finding


def check_devices() -> list[Finding]:
    found = [Finding("cpu", f"torch {torch.__version__}, {torch.get_num_threads()} threads")]
    if count := torch.cuda.device_count():
        return [*found, *map(_check_gpu, range(count))]
    if not shutil.which("nvidia-smi"):
        return [*found, Finding("gpu", "none; training and validation use the CPU")]
    remedy = "install a CUDA build of torch"
    if cuda := torch.version.cuda:
        remedy = f"check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a GPU and CUDA {cuda}"
        remedy += " or newer"
    return [*found, Finding("gpu", "NVIDIA's driver is installed, but torch sees no GPU", remedy)]


def check_onnx_runtime() -> list[Finding]:
    import onnxruntime

    text = '<ir_version: 8, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
    model = onnx.parser.parse_model(text).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=[runner.CPU])
    session.run(None, {"x": torch.ones(1).numpy()})
    found = Finding("onnxruntime", f"{onnxruntime.__version__} loads {runner.CPU}")
    try:
        runner.choose_provider("cuda", has_gpu=True)
    except runner.ProviderUnavailable as refusal:
        problem = Finding("onnxruntime", refusal.problem, refusal.advice)
        return [found, problem] if gpus.is_available() else [found]
    return [found._replace(text=f"{found.text} and {runner.CUDA}")]


def _check_gpu(index: int) -> Finding:
    try:
        ones = torch.ones(2, 2, device=gpus.start(index))
        (ones @ ones).sum().item()
        facts = torch.cuda.get_device_properties(index)
    except gpus.UnusableGpu as error:
        return Finding(f"cuda:{index}", error.problem, f"{error.advice}; or set train.device=cpu")
    except RuntimeError as error:
        remedy = "see nvidia-smi; if the GPU is free, install a torch that is built for it"
        return Finding(f"cuda:{index}", str(error).partition("\n")[0], remedy)
    return Finding(f"cuda:{index}", f"{facts.name}, {facts.total_memory / 2**30:.0f} GiB")
