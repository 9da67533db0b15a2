"""The gate runs an ONNX file on the provider that was asked for, or says why it cannot."""

from functools import reduce

import pytest
import torch

from tests.export import models
from tests.harness.devices import EACH_DEVICE, skip_without_cuda_provider
from trainrelay import gpus
from trainrelay.artifact import runner
from trainrelay.export.errors import CannotShip
from trainrelay.export.formats.base import create_format
from trainrelay.recipe.schema import ExportConfig

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs CUDA not to work")
NAMES_THE_CAUSE = r"fell back to the CPU: .*(cannot open shared object|CUDA failure|no CUDA build)"


def chosen_provider(setting):
    format = create_format("onnx", ExportConfig(provider=setting))
    format.choose_provider()
    return format.provider


@without_gpu
def test_auto_is_the_cpu_where_torch_sees_no_gpu(ship):
    assert ship("Linear", only="trace", provider="auto").report["provider"] == runner.CPU


@without_gpu
@pytest.mark.parametrize("setting", ["auto", "cuda"])
def test_falling_back_to_the_cpu_is_a_failure_that_names_the_cause(monkeypatch, setting):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: setting == "auto")
    with pytest.raises(CannotShip, match=NAMES_THE_CAUSE):
        chosen_provider(setting)
    assert chosen_provider("cpu") == runner.CPU


@without_gpu
def test_nothing_ships_when_cuda_was_asked_for_and_is_missing(ship):
    shipped = ship("Linear", provider="cuda")
    assert not shipped.passed
    assert "fell back to the CPU" in shipped.text and "export.provider: cpu" in shipped.text


@without_gpu
def test_a_cuda_session_with_every_operation_on_the_cpu_is_a_failure(monkeypatch):
    import onnxruntime

    providers = [runner.CUDA, runner.CPU]
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: providers)
    with pytest.raises(CannotShip, match="every operation on the CPU"):
        chosen_provider("cuda")


@without_gpu
def test_the_cpu_does_not_vouch_for_fp16_unless_it_is_chosen(ship):
    shipped = ship("Linear", provider="auto", fp16=True)
    assert not shipped.passed
    assert "there is no GPU here" in shipped.text


def test_torchs_own_formats_say_that_they_were_checked_on_the_cpu(ship):
    shipped = ship("Linear", provider="cuda", format="torchscript")
    assert shipped.report["provider"] == "cpu"
    assert "export.provider applies to ONNX only" in shipped.text


@pytest.mark.parametrize("format", ["onnx", "pt2"])
@pytest.mark.parametrize("device", EACH_DEVICE)
def test_a_model_that_asks_for_tf32_is_judged_and_exported_without(ship, device, format):
    shipped = ship("AsksForTf32", ("Rows", {"shape": [64, 8, 8]}), format=format)
    assert shipped.report["exporter"] == {"onnx": "dynamo", "pt2": "torch.export"}[format]

    shipped.model.ask()
    gpus.turn_off_tf32()
    x = torch.randn(8, 64, 8, 8, device=device)
    got = shipped.model.to(device)(x)
    assert torch.allclose(got.double(), shipped.model.double()(x.double()), atol=2e-5)


@pytest.mark.gpu_twin
@pytest.mark.parametrize("precision", ["tf32", "ieee"])
@pytest.mark.parametrize(
    "flags", ["", "cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn", "mkldnn.conv"]
)
def test_tf32_is_off_whichever_flag_was_set(ship, flags, precision):
    backends = torch.backends
    reduce(getattr, filter(None, flags.split(".")), backends).fp32_precision = precision

    gpus.turn_off_tf32()

    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    leaves = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
    assert {each.fp32_precision for each in leaves} <= {"none", "ieee"}
    assert not (cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32)  # These raise on a mixture.


common_models = pytest.mark.parametrize(
    ("model", "data", "collate"),
    [
        ("resnet18", ("Rows", {"shape": [3, 32, 32], "count": 200}), None),
        ("vit", ("Rows", {"shape": [3, 16, 16], "count": 200}), None),
        ("Lstm", ("Sentences", {"count": 200}), "pad"),
        ("Encoder", ("Sentences", {"count": 200}), "pad"),
    ],
    ids=["resnet18", "vit", "lstm", "encoder"],
)


@pytest.mark.gpu_twin
@common_models
def test_the_common_models_make_no_tensor_on_another_device(model, data, collate):
    example = torch.ones(2, 5, dtype=torch.int64) if collate else torch.ones(2, *data[1]["shape"])
    built, seen = getattr(models, model)().to("meta"), set()
    for module in built.modules():
        module.register_forward_pre_hook(lambda _, x: seen.update(t.device.type for t in x))
    built(example.to("meta"))
    assert seen == {"meta"}


@pytest.mark.gpu
@common_models
def test_the_gate_runs_common_models_on_cuda(ship, monkeypatch, model, data, collate):
    """The file runs on the CPU, so this needs no CUDA build of ONNX Runtime."""
    open_session = runner._open_session
    monkeypatch.setattr(
        runner, "_open_session", lambda file, _, *a, **k: open_session(file, runner.CPU, *a, **k)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ship(model, data, collate=collate, provider="auto").assert_right()
    assert torch.cuda.max_memory_allocated() > before


@pytest.mark.gpu
@pytest.mark.parametrize("fp16", [False, True])
@common_models
def test_common_models_pass_on_cuda(ship, model, data, collate, fp16):
    skip_without_cuda_provider()
    shipped = ship(model, data, collate=collate, provider="auto", fp16=fp16)
    assert shipped.report["provider"] == runner.CUDA
    shipped.assert_right(tolerance=1e-2 if fp16 else 1e-4)


@pytest.mark.gpu
def test_a_wrong_file_is_refused_on_cuda(ship):
    skip_without_cuda_provider()
    shipped = ship("SumPool", ("Rows", {"shape": [1, 4, 4]}), provider="cuda")
    assert shipped.report["provider"] == runner.CUDA
    assert not shipped.passed and "avg_pool2d" in shipped.text
